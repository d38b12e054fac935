"""States to start from: the solver's global search, and plain Newton for unstable ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from statmech_jax.core.options import Options
from statmech_jax.core.problem import Values
from statmech_jax.core.solution import Status
from statmech_jax.phases.branches.graph import find_zero
from statmech_jax.phases.branches.starts import MOST_AXES, is_state, is_strictly_active
from statmech_jax.phases.continuation.box import BOUND_AT_INFINITY, Box
from statmech_jax.phases.continuation.coordinates import Coordinates
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import Gauge, Point, Potential
from statmech_jax.phases.continuation.stationary import MANY_STEPS, assess, correct
from statmech_jax.solver.search.all_states import States, all_states
from statmech_jax.solver.search.folding import foldable

# An end is singular if the curvature at its bound is so many times that a little way inside.
DIVERGING, BESIDE_END, BESIDE_GAPS = 10, 1e-7, 1e3
CLOSING = 1e-3  # the least distance of the states from an end, over their scale
FLAT = 1e-9  # an eigenvalue, over the largest, that belongs to a continuous symmetry
INDEPENDENT = 1e-3  # the share of a flat direction that a coordinate needs in order to fix it
GAUGE_STIFFNESS = 1e6  # over the largest curvature, so that the well changes no other
INTO_GAUGE = (0.98, 0.9, 0.7, 0.4, 0.0)  # what is left of the way along the orbit, step by step
MOST_STATES, BETWEEN = 5, (0.5, 0.25, 0.75)  # where on the lines between states to look for a pass
ON_MATRIX_BOUND = 1e-9  # a distance from it, and a Newton step, that are none
FAR = 1e3  # times the largest state


@dataclass(frozen=True, eq=False)
class Seed:
    """An admissible state that the solver found.

    Attributes:
        index: The row of the controls at which it lies.
        located: As `Coordinates.locate` gives it.
        best: Whether it is the equilibrium there.
        ambiguous: Whether the search is not sure of that.
    """

    index: int
    located: np.ndarray
    controls: np.ndarray
    f: float
    level: int
    best: bool
    critical: bool
    ambiguous: bool


class Overview(NamedTuple):
    """The states at some `rows` of the controls, and at which of those f is unbounded."""

    seeds: list[Seed]
    rows: np.ndarray
    is_unbounded: np.ndarray


def search(
    coordinates: Coordinates,
    params: Values,
    names: tuple[str, ...],
    rows: np.ndarray,
    options: Options,
    method: Callable[..., States] = all_states,
) -> Overview:
    """The distinct states at each row of the controls `names`."""
    found = method(coordinates.problem, options, params | dict(zip(names, rows.T, strict=True)))
    seeds, is_unbounded = [], found.status == Status.UNBOUNDED
    for i in np.flatnonzero(~is_unbounded):
        point = int(found.point[i])
        controls = coordinates.controls.join(params | dict(zip(names, rows[point], strict=True)))
        seed = Seed(
            index=point,
            located=coordinates.locate(found.x[i], controls),
            controls=rows[point],
            f=float(found.f[i]),
            level=int(found.level[i]),
            best=bool(found.is_best[i]),
            critical=bool(found.status[i] == Status.CRITICAL),
            ambiguous=bool(found.status[i] == Status.AMBIGUOUS),
        )
        seeds.append(seed)
    return Overview(seeds, rows, np.isin(np.arange(len(rows)), found.point[is_unbounded]))


def overview(
    potential: Potential, controls: ArrayLike, method: Callable[..., States] = all_states
) -> Overview:
    """That at some values of the controls of a potential, or at none."""
    rows = np.reshape(controls, (-1, len(potential.names)))
    if not rows.size:
        return Overview([], rows, np.zeros(0, bool))
    given = potential.coordinates, potential.params, potential.names
    return search(*given, rows, potential.options, method)


def search_at(potential: Potential, controls: ArrayLike) -> list[Seed]:
    """The seeds at some values of the controls of a potential."""
    return overview(potential, controls).seeds


def position(potential: Potential, seed: Seed) -> np.ndarray:
    """The z of a seed."""
    return np.append(np.clip(seed.located[0], *potential.box.bounds), seed.controls)


def fit_potential(
    coordinates: Coordinates,
    params: Values,
    limits: dict[str, tuple[float, float]],
    options: Options,
    seeds: list[Seed],
) -> Potential:
    """The potential whose scales suit `seeds`, with its singular ends found out."""
    box = Box.around(np.array([s.located for s in seeds]), np.array(list(limits.values())).T)
    potential = Potential(coordinates, box, params, tuple(limits), tuple(limits), options)
    singular, free = np.zeros_like(box.singular), np.zeros(box.n, int)
    inner = [seed for seed in seeds if not (seed.controls == box.limits).any()] or seeds
    for side, i in np.argwhere(np.isfinite(box.ends)):
        # An end may be singular in places only: what counts is where states come close to it.
        for seed in sorted(inner, key=lambda s: abs(s.located[0, i] - box.ends[side, i]))[:2]:
            on, near = position(potential, seed), position(potential, seed)
            on[i] = box.bounds[side, i]
            near[i] = on[i] + (1 - 2 * side) * max(
                BESIDE_END * box.scale[i], BESIDE_GAPS * box.gaps[side, i]
            )
            a, b = (
                np.abs(potential.evaluate(z, free, seed.level).hess[i, : box.n]).max()
                for z in (on, near)
            )
            singular[side, i] |= not a <= DIVERGING * b
    # A root that comes ever closer to an end without reaching it is followed in a logarithm too.
    gaps = abs(np.array([position(potential, seed)[: box.n] for seed in seeds])[:, None] - box.ends)
    least = np.where(np.isfinite(box.ends), gaps.min(0), np.inf)
    singular |= (coordinates.sense == 0) & (least > 2 * box.gaps) & (least < CLOSING * box.scale)
    unbounded = np.isinf([seed.located[0] for seed in seeds]).any(axis=0)
    potential = replace(potential, box=replace(box, singular=singular), unbounded=unbounded)
    return replace(potential, gauge=_gauge(potential, [seed for seed in seeds if seed.critical]))


def pressed_matrices(potential: Potential, seeds: list[Seed]) -> tuple[str, ...]:
    """The matrices that f presses against a bound in one of the states."""
    problem, slices, names = potential.problem, potential.coordinates.variables.slices, set()
    for seed in seeds:
        if potential.coordinates.margin(z := position(potential, seed)) < ON_MATRIX_BOUND:
            _, grad, hess = potential.derivatives(z, seed.level)
            is_free = abs(grad) <= ON_MATRIX_BOUND * abs(hess) @ potential.box.size(z)
            names |= {n for n in slices if not is_free[slices[n]].all()}
    return tuple(name for name in foldable(problem) if name in names)


def _gauge(potential: Potential, critical: list[Seed]) -> Gauge | None:
    """A well for the directions in which f is flat at many controls, not just at a transition."""
    if len({seed.index for seed in critical}) < 3 or potential.problem.is_equations:
        return None
    box, n, seed = potential.box, potential.n, critical[len(critical) // 2]
    z = position(potential, seed)
    width = box.width(z)[:n]
    hess = potential.evaluate(z, np.zeros(n, int), seed.level).hess[:n, :n] * np.outer(width, width)
    if not np.isfinite(hess).all():
        return None
    values, vectors = np.linalg.eigh(hess)
    null = vectors[:, np.abs(values) <= FLAT * np.abs(values).max()]
    fixed: list[int] = []
    # The last coordinates are fixed, since ties go to the larger first one.
    for i in reversed(range(n)):
        if null.size and np.linalg.matrix_rank(null[[*fixed, i]], INDEPENDENT) > len(fixed):
            fixed.append(i)
    stiffness, sense = np.zeros(n), potential.problem.sense
    stiffness[fixed] = (
        GAUGE_STIFFNESS * (np.abs(values).max() or 1.0) * np.where(sense, sense, 1) / width**2
    )[fixed]
    anchor = np.where((box.ends[0] < 0) & (box.ends[1] > 0), 0.0, z[:n])
    return Gauge(stiffness, anchor) if fixed else None


def _into_gauge(potential: Potential, gauge: Gauge, z: np.ndarray, level: int) -> np.ndarray:
    """The point of the orbit of `z` at which the well lies, reached in small steps."""
    fixed, start = np.flatnonzero(gauge.stiffness), z
    plain, active = replace(potential, gauge=None), (gauge.stiffness != 0).astype(int)
    for share in INTO_GAUGE:
        z = z.copy()
        z[fixed] = gauge.anchor[fixed] + share * (start[fixed] - gauge.anchor[fixed])
        point = correct(plain, z, active, level, axis(z.size, -1), MANY_STEPS)
        z = z if point is None else point.z
    return z


def pressed(potential: Potential, z: np.ndarray, level: int) -> np.ndarray:
    """What to hold at `z`: the coordinates on a bound whose multiplier is more than noise."""
    side = potential.box.on_bound(z)
    if not side.any():
        return side
    # What holds a flat regular end stops right beside it, and that jump is no noise.
    point = potential.evaluate(z, side * potential.problem.regular_ends, level)
    potential.measure_noise(point)
    return side * is_strictly_active(potential, replace(point, active=side))


def settle(potential: Potential, seed: Seed) -> Point | None:
    """A seed as a state of the potential, with what presses against a bound held there."""
    z = position(potential, seed)
    z = _into_gauge(potential, potential.gauge, z, seed.level) if potential.gauge else z
    if (finite := _with_dragged(potential, z, seed.level)) is not None:
        point = _settle_at(potential, finite, seed.level)
        if point and potential.excess(point) <= 1:
            return point
    return _settle_at(potential, z, seed.level)


def _settle_at(potential: Potential, z: np.ndarray, level: int) -> Point | None:
    strict = pressed(potential, z, level)
    for active in (strict, 0 * strict)[: 1 + strict.any()]:
        point = correct(potential, z, active, level, axis(z.size, -1), MANY_STEPS)
        if point and is_state(potential, point):
            return assess(potential, point)
    return None


def _with_dragged(potential: Potential, z: np.ndarray, level: int) -> np.ndarray | None:
    """`z` with finite values for what is infinite only once the others are exactly on their ends.

    Such a coordinate stays free, so that the force on those others is right.
    """
    box, placed, finite = potential.box, potential.on_horizon(z, level), z.copy()

    def at(i: int, share: float) -> float:
        inner = np.copysign(box.scale[i], z[i])
        return box.origin[i] + inner * ((placed[i] - box.origin[i]) / inner) ** share

    def outward_force(i: int, share: float) -> float:
        moved = np.where(np.arange(z.size) == i, at(i, share), placed)
        slope = potential.derivatives(moved, level)[1][i]
        return -potential.problem.sense[i] * np.sign(z[i] * slope)

    for i in np.flatnonzero(box.at_infinity(z)).tolist():
        if outward_force(i, 1.0) < 0 < outward_force(i, 0.0):
            finite[i] = at(i, find_zero(partial(outward_force, i)))
    return finite if (finite != z).any() else None


def unstable_states(potential: Potential, seeds: list[Seed]) -> Iterator[Point]:
    """Stationary points of any index at the controls that `seeds` share.

    A pass lies between two valleys, and a symmetric state at a centre or on an end.
    """
    box, n = potential.box, potential.n
    zs = [position(potential, seed) for seed in seeds]
    zs = [z for z in zs if np.abs(z).max() < BOUND_AT_INFINITY / 2][:MOST_STATES]
    if not zs:
        return
    starts = [a + t * (b - a) for a, b in combinations(zs, 2) for t in BETWEEN]
    for i in range(min(n, MOST_AXES)):
        lower, upper = box.bounds[:, i]
        special = [*box.bounds[np.isfinite(box.ends[:, i]) & ~box.singular[:, i], i]]
        special += (
            [0.0]
            if lower < 0 < upper
            else [(lower + upper) / 2] * bool(np.isfinite(box.ends[:, i]).all())
        )
        starts += [np.where(np.arange(n + 1) == i, value, zs[0]) for value in special]
    origin = np.where(box.singular[0] & (box.ends[0] >= 0), zs[0][:n], np.clip(0.0, *box.bounds))
    starts.append(np.append(origin, zs[0][n]))
    farthest = FAR * (np.abs(zs).max(axis=0) + np.append(box.scale, 1.0))
    for z in starts:
        point = correct(potential, z, np.zeros(n, int), seeds[0].level, axis(n + 1, -1), MANY_STEPS)
        # Far away, or at a singular end, a gradient may vanish only by underflow.
        if (
            point
            and is_state(potential, point)
            and (np.abs(point.z) < farthest).all()
            and not (box.on_bound(point.z) * box.nearest_end(point.z).is_singular).any()
        ):
            yield point
