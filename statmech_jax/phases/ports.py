"""The ways out of a branch point, and out of a point on a wall."""

from itertools import combinations

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import assess, axis, correct, ratios
from statmech_jax.phases.system import Root

_RUNGS = 3e-7 * 4.0 ** np.arange(8)


def cosine(a: np.ndarray, b: np.ndarray, width: np.ndarray) -> float:
    """The cosine of the angle between two steps, in the metric."""
    a, b = a / width, b / width
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1.0))


def is_state(land: Landscape, point: Point) -> bool:
    """Whether each held coordinate is pressed against an end at which f has a finite limit."""
    if gauge := land.gauge:
        offset = np.abs(point.z[: land.n] - gauge.anchor) / land.box.scale
        if (offset[gauge.stiffness != 0] > 1e-13).any():
            return False
    held = point.held != 0
    if not held.any():
        return True
    pressure, distance = land.pressure(point)[held], land.box.reach(point.z)[0][held]
    return bool(((pressure > 0) & (pressure * distance < 1e-6 * max(1.0, abs(point.f)))).all())


def is_firm(land: Landscape, point: Point) -> np.ndarray:
    """Which held coordinates are pressed by more than noise, or than the gaps of regular walls."""
    box, n = land.box, land.n
    gaps = np.where(point.held < 0, *box.gaps) * (point.held != 0) * ~box.reach(point.z)[2]
    stiffness = np.abs(np.diag(point.hess)) * box.size(point.z)
    blur = (4 * point.noise + 1e-14 * stiffness)[:n] + 2 * np.abs(point.hess[:n, :n]) @ gaps
    return land.pressure(point) > blur


def leave_branch_point(
    land: Landscape, condition: Condition, root: Root, incoming: np.ndarray
) -> list[Point]:
    """The nearest state that rounding resolves on each curve through a branch point."""
    node, ports = root.points[0], []
    width, side = land.box.width(node.z), land.box.on_wall(node.z)
    for line in _directions(land, condition, root, incoming):
        for direction in (line, -line):
            direction = direction / np.linalg.norm(direction / width)
            if (side * direction[:-1] > 1e-4 * width[:-1]).any():
                continue
            port = _shoot(land, node, direction, node.held)
            loose = (side != node.held) & (np.abs(direction[:-1]) < 1e-4 * width[:-1])
            if port is None and loose.any():
                port = _shoot(land, node, direction, np.where(loose, side, node.held))
            if port and all(cosine(port.z - node.z, p.z - node.z, width) < 1 - 1e-6 for p in ports):
                ports.append(port)
    return ports


def leave_wall(land: Landscape, node: Point, pivots: np.ndarray) -> list[Point]:
    """A state on the wall and one off it, next to where the pressure on `pivots` vanishes."""
    box, side, ports = land.box, land.box.on_wall(node.z), []
    width, first = box.width(node.z), pivots[0]
    pressed, released = node.held.copy(), node.held.copy()
    pressed[pivots], released[pivots] = side[pivots], 0
    along = correct(land, node.z, pressed, node.level, axis(node.z.size, -1))
    if along is None:
        return ports
    rising = -land.chart.sense[first] * side[first] * (along.hess[first] @ along.tangent)
    forward = along.tangent * np.sign(rising)
    if port := _step_off(land, node, forward, pressed):
        ports.append(port)
    if np.isinf(box.ends[int(side[first] > 0), first]):
        z = node.z.copy()
        z[pivots] = side[pivots] * 1e5 * box.scale[pivots]
        port = correct(land, z, released, node.level, -side[first] * axis(z.size, first), 30)
        return [*ports, assess(land, port)] if port else ports
    off = correct(land, node.z, released, node.level, -side[first] * axis(width.size, first))
    if port := off and _step_off(land, node, off.tangent, released):
        ports.append(port)
    return ports


def _step_off(land: Landscape, node: Point, tangent: np.ndarray, held: np.ndarray) -> Point | None:
    normal = tangent / land.box.width(node.z) ** 2
    for length in (1e-6, 1e-4):
        port = correct(land, land.box.move(node.z, length * tangent), held, node.level, normal, 60)
        if (
            port
            and is_state(land, port)
            and is_firm(land, port := assess(land, port))[held != 0].all()
        ):
            return port
    return None


def _shoot(land: Landscape, node: Point, direction: np.ndarray, held: np.ndarray) -> Point | None:
    box = land.box
    normal = direction / box.width(node.z) ** 2
    for length in _RUNGS:
        port = correct(land, box.move(node.z, length * direction), held, node.level, normal, 14)
        if port is None or box.distance(node.z, port.z) > 3 * length or not is_state(land, port):
            continue
        port = assess(land, port)
        if not is_firm(land, port)[held != 0].all():
            continue
        # So close, a curve that bends out through a wall would pass for one that runs along it.
        farther = box.move(node.z, 1e-3 * direction)
        if (box.on_wall(port.z) != held).any() and not correct(
            land, farther, held, port.level, normal, 14
        ):
            return None
        blur = 3 * (port.error + node.error) + 4 * EPS * np.abs(port.z)
        # Its stability must not hang on its own error, in the control or in the coordinates.
        parts = (blur * axis(blur.size, -1), np.append(blur[:-1] * (held == 0), 0.0))
        others = [
            land.evaluate(box.move(port.z, box.inward(port.z) * p), held, port.level) for p in parts
        ]
        if all(np.abs(ratios(land, port, o, port.free)[0] - 1).max() < 0.1 for o in others):
            return port
    return None


def _directions(
    land: Landscape, condition: Condition, root: Root, incoming: np.ndarray
) -> list[np.ndarray]:
    """Lines along which curves may leave, each up to its sign."""
    node, rest = root.points[0], condition.rest
    width = land.box.width(node.z)
    lead = np.array([*condition.pivots, land.n])
    basis = np.eye(width.size)[:, lead]
    if rest.size:
        basis[rest] = -np.linalg.solve(node.hess[np.ix_(rest, rest)], node.hess[np.ix_(rest, lead)])
    basis = basis / np.linalg.norm(basis / width[:, None], axis=0)
    *soft, steady = basis.T
    if len(soft) == 1:
        # The reduced gradient is a quadratic form to lowest order, and vanishes along two lines.
        drift, curvature = root.jacobian[-2:] @ basis[np.append(condition.free, land.n)]
        scale = np.array([soft[0][lead[0]], steady[-1]])
        cross = curvature[1] * scale[0]
        form = np.array([[curvature[0] * scale[0], cross], [cross, drift[1] * scale[1]]])
        (low, high), vectors = np.linalg.eigh(form)
        if low < 0 < high:
            return [basis @ vectors @ [np.sqrt(high), s * np.sqrt(-low)] for s in (1, -1)]
        return [incoming, soft[0]]
    # Symmetry decides where curves leave: along single coordinates, or along several alike.
    null = np.array(soft).T
    axes = list((null @ np.linalg.pinv(null / width[:, None])).T[condition.free][:8])
    axes = [a for a in axes if np.linalg.norm(a / width) > 1e-6]
    sums = list(np.cumsum(axes, axis=0)[1:])
    lines = [*axes, *sums, *(a - b for a, b in combinations(axes[:3], 2))]
    return [incoming, steady, *(v for v in lines if np.linalg.norm(v / width) > 1e-6)]
