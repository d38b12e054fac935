"""Pseudo-arclength continuation of one transition through a plane of two controls."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from statmech_jax.phases.branches.equilibrium import Event
from statmech_jax.phases.branches.starts import is_strictly_active
from statmech_jax.phases.continuation.arclength import (
    Prediction,
    cosine,
    growth,
    limits_ahead,
    predict,
)
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import CLEARLY, ON_LIMIT, Potential
from statmech_jax.phases.continuation.stability import count_growing, signature
from statmech_jax.phases.continuation.system import Root, System, is_perfect
from statmech_jax.phases.plane.junctions import (
    NEARBY,
    SAME_PLACE,
    CurvePoint,
    Junction,
    apart,
    critical_point,
    normal_to,
)

# Lengths are in the metric of the box.
FIRST_STEP, LONGEST, SHORTEST, MOST_STEPS = 2e-3, 0.04, 1e-10, 1500
LEAST_RADIUS = 1e-6  # within which the corrector may look, however short the step
STUCK = 1e-4  # a step so short that fails may have met the end of the line
MERGING = 0.08  # the distance of two coexisting states from which a critical point is sought
CROWDED = 1e-3  # a distance from the end of a line within which no more points are kept
ON_CHORD = 0.01  # how far a line may lie from the chord between two of its points
LEAST_LOOP, CLOSED = 10, 0.7  # a line of more steps is closed within this share of one
JUST_OUTSIDE = 1e-9  # a critical point so close beyond a limit lies on it
AMPLE = 1e-4  # an error, in tolerances, at which a cheaper rule is worth a try
DRIVEN = 1e-3  # a relative rate at which a coordinate moves onto its bound


Ending = Junction | Literal["limit", "closed", "unstable", "lost"]
"""Why a curve stops. "unstable" is for a state that loses its stability in another way."""


@dataclass(eq=False)
class Curve:
    """The solutions of one transition's equations, whether or not it is the equilibrium's."""

    samples: list[CurvePoint]
    endings: tuple[Ending, Ending]

    def passes(self, start: CurvePoint, fixed: int) -> bool:
        """Whether `start` or its mirror image is where the curve crosses its control `fixed`."""
        potential, place = start.system.potential, start.controls
        if len(start.root.points) != len(self.samples[0].root.points):
            return False
        kind = start.system.conditions[0].kind
        for end, ending in zip((self.samples[0], self.samples[-1]), self.endings, strict=True):
            if isinstance(ending, Junction) and end.system.conditions[0].kind == kind:
                gap = apart(potential, end.controls, ending.sample.controls)
                if apart(potential, place, ending.sample.controls) <= gap:
                    return True
        for a, b in zip(self.samples, self.samples[1:], strict=False):
            low, high = a.controls[fixed] - place[fixed], b.controls[fixed] - place[fixed]
            if low * high > 0 or low == high:
                continue
            u = a.root.u + low / (low - high) * (b.root.u - a.root.u)
            if apart(potential, u[-2:], place) > ON_CHORD:
                continue
            root = a.system.solve(u, start.root.points[0].level, axis(u.size, fixed - 2))
            if root and apart(potential, root.u[-2:], place) < ON_LIMIT + CLEARLY * (
                _uncertainty(start) + _uncertainty(CurvePoint(a.system, root))
            ):
                return True
        return False


def sample_of(potential: Potential, event: Event, fixed: int, value: float) -> CurvePoint | None:
    """The event of a slice, on which control `fixed` has `value`, as a point of the plane."""
    system = System(potential, event.conditions, axis(2, 1 - fixed))
    u = system.join([np.insert(point.z, potential.n + fixed, value) for point in event.points])
    normal = axis(u.size, fixed - 2)
    root = system.solve(u, max(point.level for point in event.points), normal)
    return root and CurvePoint(system, system.refine(root, normal))


def trace_curve(start: CurvePoint) -> Curve:
    """The curve through `start`, in both directions."""
    ahead, last = _march(start)
    if last == "closed":
        return Curve(ahead, (last, last))
    back, first = _march(CurvePoint(start.system, replace(start.root, tangent=-start.root.tangent)))
    return Curve(back[:0:-1] + ahead, (first, last))


def _uncertainty(sample: CurvePoint) -> float:
    return apart(sample.system.potential, sample.controls, sample.controls + sample.root.error[-2:])


def _march(start: CurvePoint) -> tuple[list[CurvePoint], Ending]:
    potential, samples, length = start.system.potential, [start], FIRST_STEP
    character, searched, junction, bisecting = _character(start), np.inf, None, False
    while len(samples) < MOST_STEPS and length > SHORTEST:
        here = samples[-1]
        if junction and apart(potential, here.controls, junction.sample.controls) < CROWDED:
            break
        box, u, tangent = here.system.box, here.root.u, here.root.tangent
        width, slope = box.width(u), tangent[-2:]
        if limits_ahead(box, u, tangent)[1].min() < ON_LIMIT:
            return samples, "limit"
        if len(here.root.points) == 2:
            # Coexisting states merge at a critical point, where their equations are singular.
            length = min(length, here.separation / 4)
            closing = len(samples) > 1 and here.separation < samples[-2].separation
            if closing and not junction and here.separation < min(MERGING, searched / 3):
                searched = here.separation
                junction = _ahead(here, 3 * searched)
        step = predict(box, u, tangent, length)
        length, (there, strain) = step.length, _corrected(here, step)
        # In the plane a line turns back on itself at a cusp, or into its mirror image.
        turns_back = there and cosine(slope, there.root.tangent[-2:], width[-2:]) < 0
        if (turns_back and not bisecting) or (there is None and length < STUCK < searched):
            searched = min(searched, STUCK)
            if junction := junction or _ahead(here, 3 * length + NEARBY):
                break
        if there is None or turns_back or _character(there) != character:
            bisecting |= there is not None
            length /= 2
            continue
        samples.append(there)
        length = min(LONGEST, length * (0.5 if bisecting else growth(strain)))
        if (
            len(samples) > LEAST_LOOP
            and np.linalg.norm((there.root.u - start.root.u) / width) < CLOSED * length
        ):
            return [*samples, start], "closed"
    here = samples[-1]
    if junction:
        return samples, junction
    if (
        np.abs(here.controls - potential.box.limits)
        < SAME_PLACE * np.diff(potential.box.limits, axis=0)
    ).any():
        return samples, "limit"
    here.root.error[-2:] += 4 * SHORTEST * np.abs(here.root.tangent[-2:])
    # Steps crowd where they close in on an end.
    kept = [s for s in samples[1:-1] if apart(potential, s.controls, here.controls) > CROWDED]
    return [start, *kept, here], "unstable" if bisecting else "lost"


def _ahead(here: CurvePoint, radius: float) -> Junction | None:
    """A critical or tricritical point that ends the line, within the plane."""
    if here.system.conditions[0].kind not in ("state", "fold"):
        return None
    junction = critical_point(here, radius)
    inside = junction and here.system.potential.box.contains(junction.sample.root.u, JUST_OUTSIDE)
    return junction if inside else None


def _corrected(here: CurvePoint, step: Prediction) -> tuple[CurvePoint | None, float]:
    """The next sample, if the step stands, and its strain."""
    potential, root, normal = here.system.potential, here.root, step.normal
    level = root.points[0].level
    if all(map(potential.may_coarsen, root.points)):
        level -= int(_uncertainty(here) < AMPLE * potential.tolerance)
    system = _holding(replace(here.system, across=normal_to(here)), step)
    radius = 3 * step.length + LEAST_RADIUS
    found = system.solve(step.guess, level, normal, radius)
    if found and (released := _releasing(system, found)) is not system:
        system, found = released, released.solve(found.u, level, normal, radius)
    if found is None:
        return None, np.inf
    found = system.refine(found, normal)
    if system.conditions[0].kind == "branch" and not is_perfect(system, found):
        return None, np.inf
    # Where a state meets or leaves a bound, only the line in the plane is smooth.
    part = slice(None) if system.conditions == here.system.conditions else slice(-2, None)
    strain = step.strain(found.u, found.tangent, found.error, part)
    inside = potential.box.contains(found.points[0].z, ON_LIMIT)
    return (CurvePoint(system, found) if strain < 1 and inside else None), strain


def _holding(system: System, step: Prediction) -> System:
    """`system` with the coordinates held that a step has driven onto a bound."""
    box, conditions = system.potential.box, []
    for condition, z, tangent in zip(
        system.conditions, system.split(step.guess), system.split(step.tangent), strict=True
    ):
        side = box.on_bound(z)
        driven = side * tangent[: box.n] > DRIVEN * box.size(z)[: box.n]
        driven[list(condition.pivots)] = False
        conditions.append(condition.holding(np.where(driven, side, condition.active)))
    return replace(system, conditions=tuple(conditions))


def _releasing(system: System, root: Root) -> System:
    """`system` without the holds that no longer press, or the very same if all do."""
    conditions = []
    for condition, point in zip(system.conditions, root.points, strict=True):
        leaves = point.active != 0
        if leaves.any():
            system.potential.measure_noise(point)
            leaves &= ~is_strictly_active(system.potential, point)
        leaves[list(condition.pivots)] = False
        conditions.append(condition.holding(np.where(leaves, 0, condition.active)))
    return (
        system
        if tuple(conditions) == system.conditions
        else replace(system, conditions=tuple(conditions))
    )


def _character(sample: CurvePoint) -> list[list[int]]:
    """The instabilities of each state, apart from the one that defines the line."""
    potential, character = sample.system.potential, []
    for condition, point in zip(sample.system.conditions, sample.root.points, strict=True):
        if potential.problem.is_equations:
            jacobian = point.hess[: potential.n, : potential.n]
            character.append([int(count_growing(jacobian, condition.soft_modes))])
            continue
        active = point.active.copy()
        active[list(condition.pivots)] = 1
        character.append(
            [n for n in signature(potential, replace(point, active=active)).excess if n]
        )
    return character
