"""Where a curve meets an end of a domain."""

import numpy as np

from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.graph import Node
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import assess, axis, correct, signature
from statmech_jax.phases.ports import leave_wall
from statmech_jax.phases.system import polish


def meet_wall(land: Landscape, here: Point, length: float) -> Node | None:
    """The point within about `length` at which the curve meets a wall, if it heads for one."""
    box, n = land.box, land.n
    y, slope = here.z[:n], here.tangent[:n]
    side = np.sign(slope).astype(int)
    wall = np.where(side > 0, box.walls[1], box.walls[0])
    infinite = np.isinf(np.where(side > 0, box.ends[1], box.ends[0]))
    time = np.where(side != 0, (wall - y) / np.where(side != 0, slope, 1.0), np.inf)
    time[infinite] = np.where(side * y > 1e5 * box.scale, 0.0, np.inf)[infinite]
    time[(here.held != 0) | ((box.on_wall(here.z) != 0) & ~box.reach(here.z)[2])] = np.inf
    first = int(time.argmin())
    if not time[first] <= length:
        return None
    z = box.move(here.z, time[first] * here.tangent)
    group = np.flatnonzero(time <= time[first] * (1 + 1e-6))
    z[group] = wall[group]
    point = correct(land, z, here.held, here.level, side[first] * axis(n + 1, first), 20)
    if point is None or not box.contains(point.z, 1e-12):
        return None
    chord = (point.z - here.z) / box.width(here.z)
    chord[:n][infinite & (box.on_wall(point.z) != 0)] = 0.0
    if np.linalg.norm(chord) > 2 * length or signature(land, point) != signature(land, here):
        return None
    if land.excess(point := assess(land, point)) > 1e4:
        return None
    node = wall_node(land, point, group)
    # A curve that only runs along a regular wall, or touches it, does not end there.
    is_regular = not (infinite[first] or box.reach(point.z)[2][first])
    is_pressed = any(port.held[first] for port in node.ports)
    return None if is_regular and not is_pressed else node


def wall_node(land: Landscape, point: Point, pivots: np.ndarray) -> Node:
    """The node at a state whose `pivots` are on their walls under no pressure."""
    box, first = land.box, pivots[0]
    held = point.held.copy()
    held[pivots] = box.on_wall(point.z)[pivots]
    condition = Condition("wall", tuple(held.tolist()), pivots=tuple(pivots.tolist()))
    point = polish(land, point, condition, 1e-3)
    # If moving the wall would move this point, the state only fades from sight here.
    loose = held.copy()
    loose[pivots] = 0
    off = correct(land, point.z, loose, point.level, axis(point.z.size, first))
    drift = (
        0.0 if off is None else off.tangent[-1] / off.tangent[first] * box.reach(point.z)[0][first]
    )
    kind = "fade" if abs(drift) > 1e-9 * box.width(point.z)[-1] else "wall"
    return Node(kind, point, condition, leave_wall(land, point, pivots))
