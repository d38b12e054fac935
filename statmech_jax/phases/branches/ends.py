"""Where a curve meets an end of a domain."""

from dataclasses import replace

import numpy as np

from statmech_jax.phases.branches.graph import Node
from statmech_jax.phases.branches.starts import leave_bound
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import CLEARLY, ON_LIMIT, Point, Potential
from statmech_jax.phases.continuation.stability import signature
from statmech_jax.phases.continuation.stationary import assess, correct
from statmech_jax.phases.continuation.system import polish
from statmech_jax.solver.local.ends import LEAST_DECAY

STEPS = 20  # of Newton's method onto a bound
TOGETHER = 1e-6  # coordinates that reach their bounds within this share of the way do so at once
UNRESOLVED = 1e4  # tolerances: a meeting with a larger error is noise
POLISH_RADIUS = 1e-3
FADING = 1e-9  # how far the meeting would move in the control if the bound were at the end
TOWARD_INFINITY = 1e5  # scales, beyond which a coordinate is on its way to an infinite end
ASYMPTOTE = 1e-4  # a slope of the control at which a curve may be running out to infinity
LEADING = 0.3  # the least share of the tangent in a coordinate that runs out
INSIDE = 0.8  # a share of the horizon, from where the approach to a transition shows its power
TAIL_SHARE = 0.3  # of the rest of the way in the control, that each state of a tail leaves


def meet_bound(potential: Potential, here: Point, length: float) -> Node | None:
    """The point within about `length` at which the curve meets a finite end, if there is one."""
    box, n = potential.box, potential.n
    y, slope = here.z[:n], here.tangent[:n]
    side = np.sign(slope).astype(int)
    bound = np.where(side > 0, box.bounds[1], box.bounds[0])
    infinite = np.isinf(np.where(side > 0, box.ends[1], box.ends[0]))
    time = np.where(side != 0, (bound - y) / np.where(side != 0, slope, 1.0), np.inf)
    along = (box.on_bound(here.z) != 0) & ~box.nearest_end(here.z).is_singular
    time[infinite | along | (here.active != 0)] = np.inf
    first = int(time.argmin())
    if not time[first] <= length:
        return None
    z = box.move(here.z, time[first] * here.tangent)
    group = np.flatnonzero(time <= time[first] * (1 + TOGETHER))
    z[group] = bound[group]
    point = correct(potential, z, here.active, here.level, side[first] * axis(n + 1, first), STEPS)
    if point is None or not box.contains(point.z, ON_LIMIT):
        return None
    chord = (point.z - here.z) / box.width(here.z)
    if np.linalg.norm(chord) > 2 * length or signature(potential, point) != signature(
        potential, here
    ):
        return None
    if potential.excess(point := assess(potential, point)) > UNRESOLVED:
        return None
    node = bound_node(potential, point, group)
    # A curve that only runs along a regular bound, or touches it, does not end there.
    is_regular = not box.nearest_end(point.z).is_singular[first]
    is_pressed = any(start.active[first] for start in node.starts)
    return None if is_regular and not is_pressed else node


def meet_infinity(potential: Potential, here: Point) -> tuple[list[Point], Node] | None:
    """The states on the way to an infinite end and the node there, if the curve runs out to one."""
    box, n = potential.box, potential.n
    slope = here.tangent / box.width(here.z)
    if abs(slope[-1]) > ASYMPTOTE:
        return None
    side = np.sign(slope[:n])
    runs = (side * (here.z[:n] - box.origin) > 0) & np.isinf(np.where(side < 0, *box.ends))
    runs &= potential.unbounded | (np.abs(here.z[:n]) > TOWARD_INFINITY * box.scale)
    if not (group := np.flatnonzero(runs & (np.abs(slope[:n]) > LEADING))).size:
        return None
    z, outward = here.z.copy(), side[group[0]] * axis(n + 1, group[0])
    z[group] = np.where(side < 0, *box.bounds)[group]
    end = correct(potential, z, here.active, here.level, outward, STEPS)
    if end is None or not box.contains(end.z, ON_LIMIT):
        return None
    if potential.excess(end := assess(potential, end)) > UNRESOLVED:
        return None
    tail = _tail(potential, here, end, group)
    return None if tail is None else (tail, bound_node(potential, end, group))


def _tail(potential: Potential, here: Point, end: Point, group: np.ndarray) -> list[Point] | None:
    """States whose control closes in on that of `end`, or `None` if something lies between."""
    box, first, origin = potential.box, group[0], potential.box.origin[group]
    outward = np.sign(end.z[first]) * axis(end.z.size, first)
    horizon = abs(potential.on_horizon(end.z, end.level)[first] - origin[0])
    close = FADING * box.width(end.z)[-1] + CLEARLY * end.error[-1]
    points = [here]
    while abs(left := end.value - (last := points[-1]).value) > close:
        # The rest of the way in the control falls as this power of the coordinate.
        decay = last.tangent[-1] / last.tangent[first] * (last.z[first] - origin[0]) / left
        if not decay > LEAST_DECAY:
            return None
        z = end.z + TAIL_SHARE * (last.z - end.z)
        z[group] = origin + (last.z[group] - origin) * TAIL_SHARE ** (-1 / decay)
        if abs(z[first] - origin[0]) > horizon:
            break
        point = correct(potential, z, here.active, last.level, outward, STEPS)
        if point is None or signature(potential, point) != signature(potential, here):
            return None
        if not 0 <= (end.value - point.value) / left < (1 + TAIL_SHARE) / 2:
            return None
        points.append(assess(potential, point))
    chord = np.delete((end.z - points[-1].z) / box.width(end.z), group)
    return points[1:] if np.linalg.norm(chord) < ASYMPTOTE / LEAST_DECAY else None


def bound_node(potential: Potential, point: Point, pivots: np.ndarray) -> Node:
    """The node at a state whose `pivots` are on their bounds with a zero multiplier."""
    box, first = potential.box, pivots[0]
    active = point.active.copy()
    active[pivots] = box.on_bound(point.z)[pivots]
    condition = Condition("bound", tuple(active.tolist()), pivots=tuple(pivots.tolist()))
    point = polish(potential, point, condition, POLISH_RADIUS)
    drift = _drift(potential, point, pivots, point.z)
    if box.at_infinity(point.z)[first]:
        # No state beyond the horizon is finite, so the rest of the way is an error.
        inner = point.z.copy()
        inner[pivots] = box.origin[pivots] + INSIDE * (
            potential.on_horizon(point.z, point.level)[pivots] - box.origin[pivots]
        )
        growth = _drift(potential, point, pivots, inner) / (drift or 1.0)
        decay = max(np.log(max(growth, 1.0)) / -np.log(INSIDE), LEAST_DECAY)
        point = replace(point, error=point.error + 2 * drift / decay * axis(inner.size, -1))
    elif drift > FADING * box.width(point.z)[-1]:
        # If moving the bound would move this point, the state only fades from sight here.
        return Node("fade", point, condition, leave_bound(potential, point, pivots))
    return Node("bound", point, condition, leave_bound(potential, point, pivots))


def _drift(potential: Potential, node: Point, pivots: np.ndarray, z: np.ndarray) -> float:
    """The slope of the control in the logarithm of the pivots' distance, where they are as in z."""
    loose, first = node.active.copy(), pivots[0]
    loose[pivots] = 0
    off = correct(potential, z, loose, node.level, axis(z.size, first))
    distance = potential.box.nearest_end(z).distance[first]
    return 0.0 if off is None else abs(off.tangent[-1] / off.tangent[first] * distance)
