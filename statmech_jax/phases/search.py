"""States to start from: the solver's global search, and plain Newton for unstable ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from statmech_jax.core.options import Options
from statmech_jax.core.problem import Values
from statmech_jax.core.solution import Status
from statmech_jax.phases.box import Box
from statmech_jax.phases.chart import Chart
from statmech_jax.phases.landscape import Gauge, Landscape, Point
from statmech_jax.phases.newton import assess, axis, correct
from statmech_jax.phases.ports import is_firm, is_state
from statmech_jax.solver.search.survey import all_states


@dataclass(frozen=True, eq=False)
class Seed:
    """An admissible state that the solver found.

    Attributes:
        index: The row of the controls at which it lies.
        located: As `Chart.locate` gives it.
        best: Whether it is the equilibrium there.
    """

    index: int
    located: np.ndarray
    controls: np.ndarray
    f: float
    level: int
    best: bool
    critical: bool


def search(
    chart: Chart, params: Values, names: tuple[str, ...], rows: np.ndarray, options: Options
) -> list[Seed]:
    """The distinct states at each row of values of the controls `names`."""
    found = all_states(chart.problem.model, options, params | dict(zip(names, rows.T, strict=True)))
    seeds = []
    for i, point in enumerate(found.point.tolist()):
        controls = chart.controls.join(params | dict(zip(names, rows[point], strict=True)))
        seed = Seed(
            index=point,
            located=chart.locate(found.x[i], controls),
            controls=rows[point],
            f=float(found.f[i]),
            level=int(found.level[i]),
            best=bool(found.is_best[i]),
            critical=bool(found.status[i] == Status.CRITICAL),
        )
        seeds.append(seed)
    return seeds


def position(land: Landscape, seed: Seed) -> np.ndarray:
    """The z of a seed."""
    return np.append(np.clip(seed.located[0], *land.box.walls), seed.controls)


def fit_landscape(
    chart: Chart,
    params: Values,
    limits: dict[str, tuple[float, float]],
    options: Options,
    seeds: list[Seed],
) -> Landscape:
    """The landscape whose scales suit `seeds`, with its singular ends found out."""
    box = Box.around(np.array([s.located for s in seeds]), np.array(list(limits.values())).T)
    land = Landscape(chart, box, params, tuple(limits), tuple(limits), options)
    singular, free = np.zeros_like(box.singular), np.zeros(box.n, int)
    inner = [seed for seed in seeds if not (seed.controls == box.limits).any()] or seeds
    for side, i in np.argwhere(np.isfinite(box.ends)):
        # An end may be singular in places only: what counts is where states come close to it.
        for seed in sorted(inner, key=lambda s: abs(s.located[0, i] - box.ends[side, i]))[:2]:
            on, near = position(land, seed), position(land, seed)
            on[i] = box.walls[side, i]
            near[i] = on[i] + (1 - 2 * side) * max(1e-7 * box.scale[i], 1e3 * box.gaps[side, i])
            a, b = (np.abs(land.evaluate(z, free, 0).hess[i, : box.n]).max() for z in (on, near))
            singular[side, i] |= not a <= 10 * b
    land = replace(land, box=replace(box, singular=singular))
    return replace(land, gauge=_gauge(land, [seed for seed in seeds if seed.critical]))


def _gauge(land: Landscape, critical: list[Seed]) -> Gauge | None:
    """A well for the directions in which f is flat at many controls, not just at a transition."""
    if len({seed.index for seed in critical}) < 3:
        return None
    box, n, seed = land.box, land.n, critical[len(critical) // 2]
    z = position(land, seed)
    width = box.width(z)[:n]
    hess = land.evaluate(z, np.zeros(n, int), seed.level).hess[:n, :n] * np.outer(width, width)
    if not np.isfinite(hess).all():
        return None
    values, vectors = np.linalg.eigh(hess)
    null = vectors[:, np.abs(values) <= 1e-9 * np.abs(values).max()]
    fixed: list[int] = []
    # The last coordinates are fixed, since ties go to the larger first one.
    for i in reversed(range(n)):
        if null.size and np.linalg.matrix_rank(null[[*fixed, i]], 1e-3) > len(fixed):
            fixed.append(i)
    stiffness = np.zeros(n)
    stiffness[fixed] = (1e6 * (np.abs(values).max() or 1.0) * land.chart.sense / width**2)[fixed]
    anchor = np.where((box.ends[0] < 0) & (box.ends[1] > 0), 0.0, z[:n])
    return Gauge(stiffness, anchor) if fixed else None


def _into_gauge(land: Landscape, gauge: Gauge, z: np.ndarray, level: int) -> np.ndarray:
    """The point of the orbit of `z` at which the well lies, reached in small steps."""
    fixed, start = np.flatnonzero(gauge.stiffness), z
    plain, held = replace(land, gauge=None), (gauge.stiffness != 0).astype(int)
    for share in (0.98, 0.9, 0.7, 0.4, 0.0):
        z = z.copy()
        z[fixed] = gauge.anchor[fixed] + share * (start[fixed] - gauge.anchor[fixed])
        point = correct(plain, z, held, level, axis(z.size, -1), 30)
        z = z if point is None else point.z
    return z


def pressed(land: Landscape, z: np.ndarray, level: int) -> np.ndarray:
    """What to hold at `z`: the coordinates on a wall whose pressure is more than noise."""
    side = land.box.on_wall(z)
    if not side.any():
        return side
    point = land.evaluate(z, 0 * side, level)
    land.measure_noise(point)
    return side * is_firm(land, replace(point, held=side))


def settle(land: Landscape, seed: Seed) -> Point | None:
    """A seed as a state of the landscape, with what presses against a wall held there."""
    z = position(land, seed)
    z = _into_gauge(land, land.gauge, z, seed.level) if land.gauge else z
    firm = pressed(land, z, seed.level)
    for held in (firm, 0 * firm)[: 1 + firm.any()]:
        point = correct(land, z, held, seed.level, axis(z.size, -1), 30)
        if point and is_state(land, point):
            return assess(land, point)
    return None


def unstable_states(land: Landscape, seeds: list[Seed]) -> Iterator[Point]:
    """Stationary points of any index at the controls that `seeds` share.

    A pass lies between two valleys, and a symmetric state at a centre or on an end.
    """
    box, n = land.box, land.n
    zs = [position(land, seed) for seed in seeds]
    zs = [z for z in zs if np.abs(z).max() < 1e29][:5]
    if not zs:
        return
    starts = [a + t * (b - a) for a, b in combinations(zs, 2) for t in (0.5, 0.25, 0.75)]
    for i in range(min(n, 8)):
        lower, upper = box.walls[:, i]
        special = [*box.walls[np.isfinite(box.ends[:, i]) & ~box.singular[:, i], i]]
        special += (
            [0.0]
            if lower < 0 < upper
            else [(lower + upper) / 2] * bool(np.isfinite(box.ends[:, i]).all())
        )
        starts += [np.where(np.arange(n + 1) == i, value, zs[0]) for value in special]
    origin = np.where(box.singular[0] & (box.ends[0] >= 0), zs[0][:n], np.clip(0.0, *box.walls))
    starts.append(np.append(origin, zs[0][n]))
    reach = 1e3 * (np.abs(zs).max(axis=0) + np.append(box.scale, 1.0))
    for z in starts:
        point = correct(land, z, np.zeros(n, int), seeds[0].level, axis(n + 1, -1), 25)
        # Far away, or at a singular end, a gradient may vanish only by underflow.
        if (
            point
            and is_state(land, point)
            and (np.abs(point.z) < reach).all()
            and not (box.on_wall(point.z) * box.reach(point.z)[2]).any()
        ):
            yield point
