"""The points of a plane at which lines of transitions end or meet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.landau import landau
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.system import Root, System, is_perfect

PointKind = Literal["critical", "tricritical", "triple"]


@dataclass(frozen=True, eq=False)
class Station:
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
        return self.system.land.box.distance(self.root.points[0].z, self.root.points[-1].z)


@dataclass(frozen=True, eq=False)
class Junction:
    """A special point of the plane."""

    kind: PointKind
    station: Station


def apart(land: Landscape, a: np.ndarray, b: np.ndarray) -> float:
    """The distance between two places in the plane, in the metric."""
    width = land.box.width(np.append(land.box.walls[0], (a + b) / 2))[-2:]
    return float(np.linalg.norm((a - b) / width))


def normal_to(station: Station) -> np.ndarray:
    """The direction in the plane that crosses the line of `station` at a right angle."""
    width = station.system.land.box.width(station.root.points[0].z)[-2:]
    along = station.root.tangent[-2:] / width
    return np.array([-along[1], along[0]]) * width / (np.linalg.norm(along) or 1.0)


def critical_point(station: Station, radius: float) -> Junction | None:
    """The point near `station` at which its states merge, or its soft mode changes its order."""
    land, level = station.system.land, station.root.points[0].level
    for kind, condition, z, order in _candidates(station):
        system = System(
            land, (condition,), normal_to(station), _coefficient(land, condition, order)
        )
        root = system.solve(z, level, radius=radius)
        if root is None:
            continue
        root = system.refine(root)
        # Where more than one mode softens, the equations are singular and settle on anything.
        if (root.error[-2:] > 1e3 * land.tolerance * land.box.size(root.u)[-2:]).any():
            continue
        if condition.kind == "branch" and not is_perfect(system, root):
            continue
        if order == 2:
            terms, errors = landau(land, root.points[0], condition)
            if not abs(terms[1]) <= 100 * errors[1]:
                continue
        root.points[0].critical = True
        return Junction(kind, Station(system, root))
    return None


def triple_point(station: Station, rival: Point, radius: float) -> Junction | None:
    """The point near `station` at which another state has the same free energy."""
    old = station.system
    system = replace(old, conditions=(*old.conditions, Condition.state(rival)))
    start = system.join([*(point.z for point in station.root.points), rival.z])
    root = system.solve(start, max(rival.level, station.root.points[0].level), radius=radius)
    if (
        root is None
        or min(old.land.box.distance(p.z, root.points[-1].z) for p in root.points[:-1]) < 1e-3
    ):
        return None
    root = system.refine(root)
    root.points[0].critical = old.conditions[0].kind != "state"
    return Junction("triple", Station(system, root))


def multicritical_point(station: Station, others: list[Station]) -> Junction:
    """Where the lines of `others` meet: solved if two modes soften there, and else `station`."""
    land, point = station.system.land, station.root.points[0]
    conditions = [c for other in others for c in other.system.conditions if c.kind == "branch"]
    pivots = tuple(sorted({pivot for c in conditions for pivot in c.pivots}))
    if len(pivots) == 2 and not point.held[list(pivots)].any():
        both = Condition("branch", tuple(point.held.tolist()), tuple(point.free.tolist()), pivots)
        second = lambda p: float(both.reduce(p.hess)[1, pivots[1]])
        across = land.box.width(point.z)[-2:] * np.array([1.0, 0.618])
        system = System(land, (both,), across, second)
        root = system.solve(point.z, point.level, radius=0.02)
        if root and apart(land, root.u[-2:], station.controls) < 1e-5:
            station = Station(system, root)
    station.root.points[0].critical = True
    return Junction("triple", station)


def _candidates(station: Station) -> Iterator[tuple[PointKind, Condition, np.ndarray, int]]:
    """Kinds of point to try, the most symmetric first, each with the Landau term that vanishes."""
    points = station.root.points
    condition, box = station.system.conditions[0], station.system.land.box
    if len(points) == 2:
        chord = (points[1].z - points[0].z) / box.width(points[0].z)
        pivots = (int(np.abs(chord).argmax()),)
    else:
        pivots = condition.pivots
    for point in points:
        held, on_wall = point.held.copy(), box.touches(point.z)[pivots[0]]
        if held[pivots[0]]:
            yield "tricritical", Condition("wall", tuple(held.tolist()), pivots=pivots), point.z, 0
            continue
        branch = Condition("branch", tuple(held.tolist()), tuple(point.free.tolist()), pivots)
        # On a wall the coordinate stands for the square of an order parameter.
        yield "tricritical", branch, point.z, 1 if on_wall else 2
        if condition.kind != "branch" and not on_wall:
            yield "critical", branch, point.z, 1
    if condition.kind in ("state", "fold") and np.array_equal(points[0].held, points[-1].held):
        fold = Condition("fold", condition.held, tuple(condition.free.tolist()), pivots)
        yield "critical", fold, (points[0].z + points[-1].z) / 2, 1


def _coefficient(land: Landscape, condition: Condition, order: int) -> Callable[[Point], float]:
    """A Landau coefficient of the soft mode, as a function of the state."""
    if condition.kind == "wall":
        held = np.array(condition.held)
        held[list(condition.pivots)] = 0
        freed = replace(condition, block=tuple(np.flatnonzero(held == 0).tolist()))
        return lambda point: float(freed.reduce(point.hess)[0, condition.pivots[0]])
    return lambda point: float(landau(land, point, condition)[0][order])
