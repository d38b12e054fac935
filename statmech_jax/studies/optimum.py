"""The least value of an `Objective` in a box: a lattice, and then Newton's method from its minima.

Each value costs a search of the model, so few are taken, and bounds find the `wells` between them.
The steps are projected on the box and kept in a trust region. Gradients are exact, and Hessians
are their differences.
"""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, namespace, select_rows, while_loop
from statmech_jax._jax.blocks import join_rows, take_rows
from statmech_jax.core.options import SAMPLED_TOLERANCE
from statmech_jax.core.solution import Status
from statmech_jax.studies.objective import ROUGH, Evaluation, Objective, Places
from statmech_jax.studies.wells import find_wells

# The lattice's nodes along an axis, by the number of controls: for a formula, and with an average.
NODES = {1: (33, 13), 2: (13, 7), 3: (7, 5), 4: (5, 4), 5: (4, 3), 6: (3, 3)}
_LOOSER = 100.0  # the tolerance of an optimum, over that of the states whose slopes locate it
_CANDIDATES = 4  # minima of the lattice that are followed
_POSITIONS, _LEAP = (1e-12, 1e12), 10.0  # of a predicted state, and its most from the last one
_DIFFERENCE = 1e-6  # of a range, between two gradients
_FIRST_IN_A_WELL = 1e-5  # the trust radius there
_MOST_STEPS = 80
_FLAT = 1e-8  # a curvature that counts as none, over the lattice's median value less its least
_NEAR = 1e-6  # a step that is too short for values to judge it
_NOISE = 1e-11  # a relative change of the value that may be rounding


class Optimum(NamedTuple):
    """At each point.

    Attributes:
        error: That of each place.
        is_free: Which places are held by their slope, and not by an end of their range.
        is_regular: Whether the optimum has derivatives.
        most: The value, with room for its error.
    """

    u: Places
    error: Places
    is_free: Bool[Array, "lanes tuned"]
    is_regular: Bool[Array, " lanes"]
    status: Int[Array, " lanes"]
    most: Float[Array, " lanes"]


class _Descent(NamedTuple):
    """The best place so far in each lane, with Newton's step from it.

    Attributes:
        r: The position of the model's state.
        curvature: The least, along the free controls.
        trial: The next place, within the trust `radius`.
        turns: Whether the slope had turned round at the last trial that was worse.
    """

    u: Places
    r: Array
    value: Array
    slopes: Places
    step: Places
    curvature: Array
    trial: Places
    radius: Array
    turns: Array
    is_busy: Array
    steps: Array


def minimise(objective: Objective, xp: ModuleType) -> Optimum:
    """The optimum at each point. `xp` is NumPy, or `jax.numpy` if anything is hidden."""
    (count, size), problem = objective.lower.shape, objective.call.problem
    nodes = NODES[size][problem.averages.present]
    lattice = np.indices((nodes,) * size).reshape(size, -1).T / (nodes - 1)
    scan = _scan(objective, xp.asarray(lattice), nodes)
    values = scan.value.reshape(count, -1)
    starts, node, exists, hope = _minima(values.reshape(count, *(nodes,) * size))
    median = xp.sort(values, 1)[np.arange(count), (values < np.inf).sum(1) // 2]
    spread = xp.nan_to_num(median - values.min(1), posinf=0)

    wells = find_wells(objective, lattice, scan.x.reshape(count, len(lattice), scan.x.shape[1]))
    nearest = xp.round(wells.u * (nodes - 1)).astype(int) @ nodes ** np.arange(size)[::-1]
    radius = np.repeat([1 / (nodes - 1), _FIRST_IN_A_WELL], [node.shape[1], nearest.shape[1]])
    pairs = (starts, wells.u), (node, nearest), (exists, wells.exist)
    starts, node, exists = (xp.concatenate(pair, 1) for pair in pairs)

    point = np.repeat(np.arange(count), starts.shape[1])
    u, zero = starts.reshape(-1, size), xp.zeros(len(point))
    radius, is_busy = xp.tile(radius, count), exists.ravel()
    r = scan.r[point * len(lattice) + node.ravel()]
    first = _Descent(u, r, zero + np.inf, 0 * u, 0 * u, zero, u, radius, zero > 0, is_busy, zero)
    ends = while_loop(lambda now: now.is_busy.any(), partial(_advance, objective, point), first)
    winner = ends.value.reshape(count, -1).argmin(1) + starts.shape[1] * np.arange(count)
    best = take_rows(ends, winner)

    # A hole in the lattice may hide the optimum, and so may a minimum that was not followed.
    is_inside = ((lattice > 0) & (lattice < 1)).all(1)
    is_doubtful = ((scan.status.reshape(count, -1) == Status.FAILED) & is_inside).any(1)
    is_lost = (ends.value == np.inf) | (ends.steps > _MOST_STEPS)
    is_doubtful |= (exists & is_lost.reshape(count, -1)).any(1) | wells.are_many
    slack = ROUGH * (spread + abs(best.value))
    is_doubtful |= _zigzags(values.reshape(count, *(nodes,) * size), slack)
    is_doubtful |= xp.minimum(values.min(1), hope) < best.value - slack
    return _verdict(objective, best, spread, is_doubtful)


def _scan(objective: Objective, lattice: Places, nodes: int) -> Evaluation:
    """The rough values on the lattice of each point. A single state is continued along one axis."""
    xp, count = namespace(lattice), len(objective.lower)
    point, u = np.repeat(np.arange(count), len(lattice)), xp.tile(lattice, (count, 1))
    everywhere = xp.ones(len(point), bool)
    if xp is not np or not (objective.has_one_state and objective.call.problem.averages.present):
        return objective.at(point, u, everywhere, None, is_rough=True)
    planes = np.arange(len(point)).reshape(count, nodes, -1).swapaxes(0, 1).reshape(nodes, -1)[::-1]
    found: list[Evaluation] = []
    for lanes in planes:
        r = [np.nan_to_num(plane.r, nan=1).clip(*_POSITIONS) for plane in found[-2:]]
        near = r[-1] * (r[-1] / r[0]).clip(1 / _LEAP, _LEAP) if r else None
        found.append(objective.at(point[lanes], u[lanes], everywhere[lanes], near, is_rough=True))
    scan = take_rows(join_rows(*found), np.argsort(planes.ravel()))
    if (is_lost := scan.value == np.inf).any():
        scan = select_rows(is_lost, objective.at(point, u, is_lost, None, is_rough=True), scan)
    return scan


def _minima(values: Array) -> tuple[Array, Array, Array, Array]:
    """Starts at the lowest minima of the lattice, their nodes, which exist, and the others' hope.

    A start is the vertex of the parabola through its neighbours along each axis.
    """
    xp, (count, nodes, *_), size = namespace(values), values.shape, values.ndim - 1
    is_minimum, rise, places = values < np.inf, 0 * xp.isfinite(values), []
    for axis, index in enumerate(np.indices(values.shape[1:]), 1):
        below = xp.where(index > 0, xp.roll(values, 1, axis), np.inf) - values
        above = xp.where(index < nodes - 1, xp.roll(values, -1, axis), np.inf) - values
        is_minimum &= (below > 0) & (above >= 0)
        rise = xp.maximum(rise, xp.nan_to_num(xp.maximum(below, above), posinf=0))
        shift = xp.nan_to_num((below - above) / (below + above) / 2).clip(-0.5, 0.5)
        places.append(((index + shift) / (nodes - 1)).reshape(count, -1))
    ranked = xp.where(is_minimum, values, np.inf).reshape(count, -1)
    order = xp.argsort(ranked, 1)
    followed, others = order[:, :_CANDIDATES], order[:, _CANDIDATES:]
    hopes = xp.take_along_axis(ranked - rise.reshape(count, -1), others, 1)
    starts = xp.stack([xp.take_along_axis(place, followed, 1) for place in places], -1)
    exists = xp.take_along_axis(is_minimum.reshape(count, -1), followed, 1)
    return starts.reshape(count, -1, size), followed, exists, hopes.min(1, initial=np.inf)


def _zigzags(values: Array, noise: Array) -> Array:
    """Where three nodes in a row are extrema, so that the lattice does not resolve the result."""
    xp, found = namespace(values), noise < 0
    for axis in range(1, values.ndim):
        rises = xp.diff(xp.moveaxis(values, axis, -1)).reshape(len(values), -1, values.shape[1] - 1)
        counts = (abs(rises) > noise[:, None, None]) & xp.isfinite(rises)
        signs = xp.where(counts, xp.sign(rises), 0)
        turns = signs[..., 1:] * signs[..., :-1] < 0
        found |= xp.any(turns[..., 2:] & turns[..., 1:-1] & turns[..., :-2], (1, 2))
    return found


def _advance(objective: Objective, point: Array, now: _Descent) -> _Descent:
    """Evaluate the trial, accept it or shrink the radius, and choose the next."""
    xp, u, size = namespace(now), now.trial, now.u.shape[1]
    h = xp.where(u > 0.5, -_DIFFERENCE, _DIFFERENCE)
    places = (u[:, None] + np.eye(size + 1, size, -1) * h[:, None]).reshape(-1, size)
    each = lambda a: a.repeat(size + 1, 0)
    found = objective.at(each(point), places, each(now.is_busy), each(now.r))
    value, gradients = found.value[:: size + 1], found.slopes.reshape(-1, size + 1, size)
    slopes, hessian = gradients[:, 0], (gradients[:, 1:] - gradients[:, :1]) / h[:, :, None]
    step, curvature = _newton(u, slopes, hessian)

    # A change that is lost in the rounding of the values follows from the slopes.
    moved, change = _length(u - now.u), ((slopes + now.slopes) * (u - now.u)).sum(1) / 2
    is_tied = abs(value - now.value) <= _NOISE * abs(value) + 10 * (moved < _NEAR) * abs(change)
    is_better = xp.where(is_tied & (now.steps > 0), change < 0, value < now.value)
    is_better &= value < np.inf
    radius = xp.where(is_better, xp.maximum(now.radius, 2 * moved), moved / 3)
    turns = ((slopes * now.slopes).sum(1) < 0) & (found.status[:: size + 1] <= Status.CRITICAL)
    onward = _Descent(u, found.r[:: size + 1], value, slopes, step, curvature, *now[6:])
    new = select_rows(is_better, onward, now._replace(turns=turns))

    accuracy = _accuracy(objective, point, new.u)
    share = xp.minimum(1, radius / xp.maximum(_length(new.step), 1e-300))
    is_done = (abs(new.step) * share[:, None] <= accuracy).all(1) | (now.steps >= _MOST_STEPS)
    new = new._replace(
        trial=(new.u + share[:, None] * new.step).clip(0, 1),
        radius=radius,
        is_busy=~is_done & xp.isfinite(_length(new.step) + new.value),
        steps=now.steps + 1,
    )
    return select_rows(now.is_busy, new, now)


def _is_free(u: Places, slopes: Places) -> Array:
    """Where no end of a range is an active constraint."""
    return ~(((u <= 0) & (slopes > 0)) | ((u >= 1) & (slopes < 0)))


def _newton(u: Places, slopes: Places, hessian: Array) -> tuple[Places, Array]:
    """The step of the free controls with the moduli of the curvatures, and the least curvature."""
    xp, free, unit = namespace(u, slopes), _is_free(u, slopes), np.eye(u.shape[1])
    hessian = xp.nan_to_num(hessian + hessian.mT, posinf=0, neginf=0) / 2
    hessian = xp.where(free[:, None] & free[:, :, None], hessian, 0)
    stiff = 2 * abs(hessian).sum((1, 2), keepdims=True) + 1e-300
    curvatures, axes = xp.linalg.eigh(hessian + stiff * unit * ~free[:, None])
    along = (axes * xp.where(free, slopes, 0)[:, :, None]).sum(1)
    along = -along / xp.maximum(abs(curvatures), abs(along) + 1e-300)
    # At a maximum or a saddle the gradient gives no direction, but the curvature does.
    along = xp.where((curvatures < 0) & (abs(along) < _NEAR), xp.where(along < 0, -1, 1), along)
    step = xp.where(free, (axes * along[:, None]).sum(2), 0)
    return step, xp.where(free.any(1), curvatures[:, 0], np.inf)


def _accuracy(objective: Objective, point: Array, u: Places) -> Places:
    """That asked of each place: relative to its control, or where that passes 0, to its range."""
    xp, (controls, scale) = namespace(u), objective.controls(point, u)
    size = xp.clip(xp.nan_to_num(abs(controls / scale), nan=1), 1e-3, 1)
    return xp.minimum(_LOOSER * objective.call.request.tolerance, SAMPLED_TOLERANCE) * size


def _verdict(objective: Objective, best: _Descent, spread: Array, is_doubtful: Array) -> Optimum:
    xp, (count, size) = namespace(best), best.u.shape
    accuracy, free = _accuracy(objective, np.arange(count), best.u), _is_free(best.u, best.slopes)
    is_stationary = (abs(best.step) <= accuracy).all(1)
    is_flat = best.curvature <= _FLAT * spread
    is_near = _length(best.step) < _NEAR
    is_steep = _length(best.slopes) > _NEAR * spread
    is_kink = ~is_stationary & is_steep & best.turns & (best.steps <= _MOST_STEPS) & (size == 1)
    verdicts = {
        Status.FAILED: best.value == np.inf,
        Status.AMBIGUOUS: is_doubtful | ~(is_stationary | is_near | is_kink),
        Status.CRITICAL: is_kink | (is_stationary & is_flat),
        Status.INEXACT: ~is_stationary,
        Status.BOUNDARY: ~free.all(1),
    }
    status = xp.select([*verdicts.values()], [*map(int, verdicts)], int(Status.OK))
    error = xp.where(is_kink[:, None], 3 * accuracy, xp.maximum(abs(best.step), accuracy / _LOOSER))
    error = xp.where((is_flat & ~is_kink)[:, None], xp.maximum(error, 10 * _DIFFERENCE), error)
    u = select_rows(xp.asarray(is_stationary), (best.u + best.step).clip(0, 1), best.u)
    most = best.value + ROUGH * (spread + abs(best.value))
    is_regular = (is_stationary | is_near) & ~(is_flat | is_kink)
    return Optimum(u, xp.where(free, error, 0), free, is_regular, status, most)


def _length(vectors: Places) -> Array:
    return abs(vectors).max(1)
