"""The points of a plane at which lines of transitions end or meet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from statmech_jax.phases.branches.crossings import APART
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.landau import landau
from statmech_jax.phases.continuation.potential import GOLDEN, Point, Potential
from statmech_jax.phases.continuation.system import Root, System, is_perfect
from statmech_jax.solver.states import SURELY

VANISHING = 100  # errors, within which a fitted Landau coefficient is zero
NEARBY = 0.02  # how far from the end of a line the point that ends it is sought
SAME_PLACE = 1e-5  # in the plane, between a solved point and one that bisection has placed

PointKind = Literal["critical", "tricritical", "triple"]


@dataclass(frozen=True, eq=False)
class CurvePoint:
    """A solved point of a line, with the equations that it solves."""

    system: System
    root: Root

    @property
    def controls(self) -> np.ndarray:
        """Its place in the plane."""
        return self.root.u[-2:]

    @property
    def separation(self) -> float:
        """The distance between its first and its last state."""
        return self.system.potential.box.distance(self.root.points[0].z, self.root.points[-1].z)


@dataclass(frozen=True, eq=False)
class Junction:
    """A special point of the plane."""

    kind: PointKind
    sample: CurvePoint


def apart(potential: Potential, a: np.ndarray, b: np.ndarray) -> float:
    """The distance between two places in the plane, in the metric."""
    width = potential.box.width(np.append(potential.box.bounds[0], (a + b) / 2))[-2:]
    return float(np.linalg.norm((a - b) / width))


def normal_to(sample: CurvePoint) -> np.ndarray:
    """The direction in the plane that crosses the line of `sample` at a right angle."""
    width = sample.system.potential.box.width(sample.root.points[0].z)[-2:]
    along = sample.root.tangent[-2:] / width
    return np.array([-along[1], along[0]]) * width / (np.linalg.norm(along) or 1.0)


def critical_point(sample: CurvePoint, radius: float) -> Junction | None:
    """The point near `sample` at which its states merge, or its soft mode changes its order."""
    potential, level = sample.system.potential, sample.root.points[0].level
    for kind, condition, z, order in _candidates(sample):
        system = System(
            potential, (condition,), normal_to(sample), _coefficient(potential, condition, order)
        )
        root = system.solve(z, level, radius=radius)
        if root is None:
            continue
        root = system.refine(root)
        # Where more than one mode softens, the equations are singular and settle on anything.
        if (root.error[-2:] > SURELY * potential.tolerance * potential.box.size(root.u)[-2:]).any():
            continue
        if condition.kind == "branch" and not is_perfect(system, root):
            continue
        if order == 2:
            terms, errors = landau(potential, root.points[0], condition)
            if not abs(terms[1]) <= VANISHING * errors[1]:
                continue
        root.points[0].critical = True
        return Junction(kind, CurvePoint(system, root))
    return None


def triple_point(sample: CurvePoint, rival: Point, radius: float) -> Junction | None:
    """The point near `sample` at which another state has the same free energy."""
    old = sample.system
    system = replace(old, conditions=(*old.conditions, Condition.state(rival)))
    start = system.join([*(point.z for point in sample.root.points), rival.z])
    root = system.solve(start, max(rival.level, sample.root.points[0].level), radius=radius)
    if (
        root is None
        or min(old.potential.box.distance(p.z, root.points[-1].z) for p in root.points[:-1]) < APART
    ):
        return None
    root = system.refine(root)
    root.points[0].critical = old.conditions[0].kind != "state"
    return Junction("triple", CurvePoint(system, root))


def multicritical_point(sample: CurvePoint, others: list[CurvePoint]) -> Junction:
    """Where the lines of `others` meet: solved if two modes soften there, and else `sample`."""
    potential, point = sample.system.potential, sample.root.points[0]
    conditions = [c for other in others for c in other.system.conditions if c.kind == "branch"]
    pivots = tuple(sorted({pivot for c in conditions for pivot in c.pivots}))
    if len(pivots) == 2 and not point.active[list(pivots)].any():
        both = Condition("branch", tuple(point.active.tolist()), tuple(point.free.tolist()), pivots)
        second = lambda p: float(both.reduce(p.hess)[1, pivots[1]])
        across = potential.box.width(point.z)[-2:] * np.array([1.0, GOLDEN])
        system = System(potential, (both,), across, second)
        root = system.solve(point.z, point.level, radius=NEARBY)
        if root and apart(potential, root.u[-2:], sample.controls) < SAME_PLACE:
            sample = CurvePoint(system, root)
    sample.root.points[0].critical = True
    return Junction("triple", sample)


def _candidates(sample: CurvePoint) -> Iterator[tuple[PointKind, Condition, np.ndarray, int]]:
    """Kinds of point to try, the most symmetric first, each with the Landau term that vanishes."""
    points = sample.root.points
    condition, box = sample.system.conditions[0], sample.system.potential.box
    if len(points) == 2:
        chord = (points[1].z - points[0].z) / box.width(points[0].z)
        pivots = (int(np.abs(chord).argmax()),)
    else:
        pivots = condition.pivots
    for point in points:
        active, on_bound = point.active.copy(), box.touches(point.z)[pivots[0]]
        if active[pivots[0]]:
            yield (
                "tricritical",
                Condition("bound", tuple(active.tolist()), pivots=pivots),
                point.z,
                0,
            )
            continue
        branch = Condition("branch", tuple(active.tolist()), tuple(point.free.tolist()), pivots)
        # On a bound the coordinate stands for the square of an order parameter.
        yield "tricritical", branch, point.z, 1 if on_bound else 2
        if condition.kind != "branch" and not on_bound:
            yield "critical", branch, point.z, 1
    if condition.kind in ("state", "fold") and np.array_equal(points[0].active, points[-1].active):
        fold = Condition("fold", condition.active, tuple(condition.free.tolist()), pivots)
        yield "critical", fold, (points[0].z + points[-1].z) / 2, 1


def _coefficient(
    potential: Potential, condition: Condition, order: int
) -> Callable[[Point], float]:
    """A Landau coefficient of the soft mode, as a function of the state."""
    if condition.kind == "bound":
        active = np.array(condition.active)
        active[list(condition.pivots)] = 0
        freed = replace(condition, block=tuple(np.flatnonzero(active == 0).tolist()))
        return lambda point: float(freed.reduce(point.hess)[0, condition.pivots[0]])
    return lambda point: float(landau(potential, point, condition)[0][order])
