"""The ways out of a branch point, and out of a point on a bound."""

from itertools import combinations

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.phases.branches.asymptotes import from_end, from_infinity
from statmech_jax.phases.continuation.arclength import cosine
from statmech_jax.phases.continuation.box import LEAST_SCALE
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import Point, Potential
from statmech_jax.phases.continuation.stability import ratios
from statmech_jax.phases.continuation.stationary import MANY_STEPS, assess, correct
from statmech_jax.phases.continuation.system import Root

LENGTHS = 3e-7 * 4.0 ** np.arange(8)  # of the first step from a branch point, until one resolves
OFF_BOUND = (1e-6, 1e-4)  # likewise, from a point on a bound
SHOOTING_STEPS = 14  # Newton's method is slow beside a branch point
FARTHER = 1e-3  # a step at which a curve that leaves through a bound has done so
STEADY = 0.1  # the most that a state's own error may change its curvatures
ALONG_BOUND = 1e-4  # a component of a unit direction that does not leave a bound
NEGLIGIBLE = 1e-6  # the length of a direction that has cancelled
SAME_DIRECTION = 1 - 1e-6  # a cosine
MOST_AXES = 8  # coordinates along which symmetric states are tried
FINITE_DROP = 1e-6  # the share of f by which it may still fall between a bound and its end
OUTSIDE = 1e-9  # how far beyond its bound the eigenvalue of a matrix is no longer noise
FORCE_ROUNDING = 1e-14  # of a gradient, over its curvature times its size


def is_state(potential: Potential, point: Point) -> bool:
    """Whether it is in the domain, and each held coordinate presses on an end with a finite f."""
    if potential.coordinates.margin(point.z) < -OUTSIDE:
        return False
    if gauge := potential.gauge:
        offset = np.abs(point.z[: potential.n] - gauge.anchor) / potential.box.scale
        if (offset[gauge.stiffness != 0] > LEAST_SCALE).any():
            return False
    active = point.active != 0
    if not active.any():
        return True
    multiplier, distance = (
        potential.bound_multiplier(point)[active],
        potential.box.nearest_end(point.z).distance[active],
    )
    has_limit = multiplier * distance < FINITE_DROP * max(1.0, abs(point.f))
    has_limit |= np.broadcast_to(point.extrapolation, active.shape)[active] != 0
    return bool(((multiplier > 0) & has_limit).all())


def is_strictly_active(potential: Potential, point: Point) -> np.ndarray:
    """Which held coordinates are pressed by more than noise, or than the gaps of regular bounds."""
    box, n = potential.box, potential.n
    gaps = (
        np.where(point.active < 0, *box.gaps)
        * (point.active != 0)
        * ~box.nearest_end(point.z).is_singular
    )
    stiffness = np.abs(np.diag(point.hess)) * box.size(point.z)
    from_gaps = 2 * np.abs(point.hess[:n, :n]) @ gaps * ~box.at_infinity(point.z)
    uncertainty = (4 * point.noise + FORCE_ROUNDING * stiffness)[:n] + from_gaps
    return potential.bound_multiplier(point) > uncertainty


def leave_branch_point(
    potential: Potential, condition: Condition, root: Root, incoming: np.ndarray
) -> list[Point]:
    """The nearest state that rounding resolves on each curve through a branch point."""
    node, starts = root.points[0], []
    width, side = potential.box.width(node.z), potential.box.on_bound(node.z)
    for line in _directions(potential, condition, root, incoming):
        for direction in (line, -line):
            direction = direction / np.linalg.norm(direction / width)
            if (side * direction[:-1] > ALONG_BOUND * width[:-1]).any():
                continue
            start = _shoot(potential, node, direction, node.active)
            loose = (side != node.active) & (np.abs(direction[:-1]) < ALONG_BOUND * width[:-1])
            if start is None and loose.any():
                start = _shoot(potential, node, direction, np.where(loose, side, node.active))
            if start and all(
                cosine(start.z - node.z, p.z - node.z, width) < SAME_DIRECTION for p in starts
            ):
                starts.append(start)
    return starts


def leave_bound(potential: Potential, node: Point, pivots: np.ndarray) -> list[Point]:
    """A state on the bound and one off it, next to where the multiplier on `pivots` vanishes."""
    box, side, starts = potential.box, potential.box.on_bound(node.z), []
    width, first = box.width(node.z), pivots[0]
    pressed, released = node.active.copy(), node.active.copy()
    pressed[pivots], released[pivots] = side[pivots], 0
    along = correct(potential, node.z, pressed, node.level, axis(node.z.size, -1))
    if along is None:
        return starts
    rising = -potential.problem.sense[first] * side[first] * (along.hess[first] @ along.tangent)
    forward = along.tangent * np.sign(rising)
    if start := _step_off(potential, node, forward, pressed):
        starts.append(start)
    if box.at_infinity(node.z)[first]:
        start = from_infinity(potential, node, pivots, released)
        return [*starts, start] if start else starts
    off = correct(potential, node.z, released, node.level, -side[first] * axis(width.size, first))
    if off and (dragged := np.flatnonzero(potential.dragged(node))).size:
        start = from_end(potential, off, np.concatenate([pivots, dragged]))
    else:
        start = off and _step_off(potential, node, off.tangent, released)
    return [*starts, start] if start else starts


def _step_off(
    potential: Potential, node: Point, tangent: np.ndarray, active: np.ndarray
) -> Point | None:
    normal = tangent / potential.box.width(node.z) ** 2
    for length in OFF_BOUND:
        start = correct(
            potential,
            potential.box.move(node.z, length * tangent),
            active,
            node.level,
            normal,
            2 * MANY_STEPS,
        )
        if (
            start
            and is_state(potential, start)
            and is_strictly_active(potential, start := assess(potential, start))[active != 0].all()
        ):
            return start
    return None


def _shoot(
    potential: Potential, node: Point, direction: np.ndarray, active: np.ndarray
) -> Point | None:
    box = potential.box
    normal = direction / box.width(node.z) ** 2
    for length in LENGTHS:
        start = correct(
            potential,
            box.move(node.z, length * direction),
            active,
            node.level,
            normal,
            SHOOTING_STEPS,
        )
        if (
            start is None
            or box.distance(node.z, start.z) > 3 * length
            or not is_state(potential, start)
        ):
            continue
        start = assess(potential, start)
        if not is_strictly_active(potential, start)[active != 0].all():
            continue
        # So close, a curve that bends out through a bound would pass for one that runs along it.
        farther = box.move(node.z, FARTHER * direction)
        if (box.on_bound(start.z) != active).any() and not correct(
            potential, farther, active, start.level, normal, SHOOTING_STEPS
        ):
            return None
        uncertainty = 3 * (start.error + node.error) + 4 * EPS * np.abs(start.z)
        # Its stability must not hang on its own error, in the control or in the coordinates.
        parts = (
            uncertainty * axis(uncertainty.size, -1),
            np.append(uncertainty[:-1] * (active == 0), 0.0),
        )
        others = [
            potential.evaluate(box.move(start.z, box.inward(start.z) * p), active, start.level)
            for p in parts
        ]
        if all(
            np.abs(ratios(potential, start, o, start.free)[0] - 1).max() < STEADY for o in others
        ):
            return start
    return None


def _directions(
    potential: Potential, condition: Condition, root: Root, incoming: np.ndarray
) -> list[np.ndarray]:
    """Lines along which curves may leave, each up to its sign."""
    node, rest = root.points[0], condition.rest
    width = potential.box.width(node.z)
    lead = np.array([*condition.pivots, potential.n])
    basis = np.eye(width.size)[:, lead]
    if rest.size:
        basis[rest] = -np.linalg.solve(node.hess[np.ix_(rest, rest)], node.hess[np.ix_(rest, lead)])
    basis = basis / np.linalg.norm(basis / width[:, None], axis=0)
    *soft, steady = basis.T
    if len(soft) == 1:
        # The reduced gradient is a quadratic form to lowest order, and vanishes along two lines.
        drift, curvature = root.jacobian[-2:] @ basis[np.append(condition.free, potential.n)]
        scale = np.array([soft[0][lead[0]], steady[-1]])
        cross = curvature[1] * scale[0]
        form = np.array([[curvature[0] * scale[0], cross], [cross, drift[1] * scale[1]]])
        (low, high), vectors = np.linalg.eigh(form)
        if low < 0 < high:
            return [basis @ vectors @ [np.sqrt(high), s * np.sqrt(-low)] for s in (1, -1)]
        return [incoming, soft[0]]
    # Symmetry decides where curves leave: along single coordinates, or along several alike.
    null = np.array(soft).T
    axes = list((null @ np.linalg.pinv(null / width[:, None])).T[condition.free][:MOST_AXES])
    axes = [a for a in axes if np.linalg.norm(a / width) > NEGLIGIBLE]
    sums = list(np.cumsum(axes, axis=0)[1:])
    lines = [*axes, *sums, *(a - b for a, b in combinations(axes[:3], 2))]
    return [incoming, steady, *(v for v in lines if np.linalg.norm(v / width) > NEGLIGIBLE)]
