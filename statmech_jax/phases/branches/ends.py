"""Where a curve meets an end of a domain."""

import numpy as np

from statmech_jax.phases.branches.graph import Node
from statmech_jax.phases.branches.starts import TOWARD_INFINITY, leave_bound
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import ON_LIMIT, Point, Potential
from statmech_jax.phases.continuation.stability import signature
from statmech_jax.phases.continuation.stationary import assess, correct
from statmech_jax.phases.continuation.system import polish

STEPS = 20  # of Newton's method onto a bound
TOGETHER = 1e-6  # coordinates that reach their bounds within this share of the way do so at once
UNRESOLVED = 1e4  # tolerances: a meeting with a larger error is noise
POLISH_RADIUS = 1e-3
FADING = 1e-9  # how far the meeting would move in the control if the bound were at the end


def meet_bound(potential: Potential, here: Point, length: float) -> Node | None:
    """The point within about `length` at which the curve meets a bound, if it heads for one."""
    box, n = potential.box, potential.n
    y, slope = here.z[:n], here.tangent[:n]
    side = np.sign(slope).astype(int)
    bound = np.where(side > 0, box.bounds[1], box.bounds[0])
    infinite = np.isinf(np.where(side > 0, box.ends[1], box.ends[0]))
    time = np.where(side != 0, (bound - y) / np.where(side != 0, slope, 1.0), np.inf)
    time[infinite] = np.where(side * y > TOWARD_INFINITY * box.scale, 0.0, np.inf)[infinite]
    time[
        (here.active != 0) | ((box.on_bound(here.z) != 0) & ~box.nearest_end(here.z).is_singular)
    ] = np.inf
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
    chord[:n][infinite & (box.on_bound(point.z) != 0)] = 0.0
    if np.linalg.norm(chord) > 2 * length or signature(potential, point) != signature(
        potential, here
    ):
        return None
    if potential.excess(point := assess(potential, point)) > UNRESOLVED:
        return None
    node = bound_node(potential, point, group)
    # A curve that only runs along a regular bound, or touches it, does not end there.
    is_regular = not (infinite[first] or box.nearest_end(point.z).is_singular[first])
    is_pressed = any(start.active[first] for start in node.starts)
    return None if is_regular and not is_pressed else node


def bound_node(potential: Potential, point: Point, pivots: np.ndarray) -> Node:
    """The node at a state whose `pivots` are on their bounds with a zero multiplier."""
    box, first = potential.box, pivots[0]
    active = point.active.copy()
    active[pivots] = box.on_bound(point.z)[pivots]
    condition = Condition("bound", tuple(active.tolist()), pivots=tuple(pivots.tolist()))
    point = polish(potential, point, condition, POLISH_RADIUS)
    # If moving the bound would move this point, the state only fades from sight here.
    loose = active.copy()
    loose[pivots] = 0
    off = correct(potential, point.z, loose, point.level, axis(point.z.size, first))
    drift = (
        0.0
        if off is None
        else off.tangent[-1] / off.tangent[first] * box.nearest_end(point.z).distance[first]
    )
    kind = "fade" if abs(drift) > FADING * box.width(point.z)[-1] else "bound"
    return Node(kind, point, condition, leave_bound(potential, point, pivots))
