"""Pseudo-arclength continuation of one transition through a plane of two controls."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from statmech_jax.phases.equilibrium import Event
from statmech_jax.phases.junctions import Junction, Station, apart, critical_point, normal_to
from statmech_jax.phases.landscape import Landscape
from statmech_jax.phases.newton import axis, signature
from statmech_jax.phases.ports import cosine, is_firm
from statmech_jax.phases.system import Root, System, is_perfect

_LONGEST, _SHORTEST, _MOST_STEPS = 0.04, 1e-10, 1500

Ending = Junction | Literal["limit", "closed", "unstable", "lost"]
"""Why a curve stops. "unstable" is for a state that loses its stability in another way."""


@dataclass(eq=False)
class Curve:
    """The solutions of one transition's equations, whether or not it is the equilibrium's."""

    stations: list[Station]
    endings: tuple[Ending, Ending]

    def passes(self, start: Station, fixed: int) -> bool:
        """Whether `start` or its mirror image is where the curve crosses its control `fixed`."""
        land, place = start.system.land, start.controls
        if len(start.root.points) != len(self.stations[0].root.points):
            return False
        kind = start.system.conditions[0].kind
        for end, ending in zip((self.stations[0], self.stations[-1]), self.endings, strict=True):
            if isinstance(ending, Junction) and end.system.conditions[0].kind == kind:
                gap = apart(land, end.controls, ending.station.controls)
                if apart(land, place, ending.station.controls) <= gap:
                    return True
        for a, b in zip(self.stations, self.stations[1:], strict=False):
            low, high = a.controls[fixed] - place[fixed], b.controls[fixed] - place[fixed]
            if low * high > 0 or low == high:
                continue
            u = a.root.u + low / (low - high) * (b.root.u - a.root.u)
            if apart(land, u[-2:], place) > 0.01:
                continue
            root = a.system.solve(u, start.root.points[0].level, axis(u.size, fixed - 2))
            if root and apart(land, root.u[-2:], place) < 1e-12 + 10 * _blur(start) + 10 * _blur(
                Station(a.system, root)
            ):
                return True
        return False


def station_of(land: Landscape, event: Event, fixed: int, value: float) -> Station | None:
    """The event of a slice, on which control `fixed` has `value`, as a point of the plane."""
    system = System(land, event.conditions, axis(2, 1 - fixed))
    u = system.join([np.insert(point.z, land.n + fixed, value) for point in event.points])
    normal = axis(u.size, fixed - 2)
    root = system.solve(u, max(point.level for point in event.points), normal)
    return root and Station(system, system.refine(root, normal))


def trace_curve(start: Station) -> Curve:
    """The curve through `start`, in both directions."""
    ahead, last = _march(start)
    if last == "closed":
        return Curve(ahead, (last, last))
    back, first = _march(Station(start.system, replace(start.root, tangent=-start.root.tangent)))
    return Curve(back[:0:-1] + ahead, (first, last))


def _blur(station: Station) -> float:
    return apart(station.system.land, station.controls, station.controls + station.root.error[-2:])


def _march(start: Station) -> tuple[list[Station], Ending]:
    land, stations, length = start.system.land, [start], 2e-3
    character, searched, junction, bisecting = _character(start), np.inf, None, False
    while len(stations) < _MOST_STEPS and length > _SHORTEST:
        here = stations[-1]
        if junction and apart(land, here.controls, junction.station.controls) < 1e-3:
            break
        width, slope = here.system.each(land.box.width, here.root.u), here.root.tangent[-2:]
        limit = np.where(slope > 0, *land.box.limits[::-1])
        time = np.divide(limit - here.controls, slope, out=np.full(2, np.inf), where=slope != 0)
        if time.min() < 1e-12:
            return stations, "limit"
        if len(here.root.points) == 2:
            # Coexisting states merge at a critical point, where their equations are singular.
            length = min(length, here.separation / 4)
            closing = len(stations) > 1 and here.separation < stations[-2].separation
            if closing and not junction and here.separation < min(0.08, searched / 3):
                searched = here.separation
                junction = _ahead(here, 3 * searched)
        edge = int(time.argmin()) if time.min() <= length else None
        length = min(length, time.min())
        there, strain = _step(here, length, edge, limit)
        # In the plane a line turns back on itself at a cusp, or into its mirror image.
        turns_back = there and cosine(slope, there.root.tangent[-2:], width[-2:]) < 0
        if (turns_back and not bisecting) or (there is None and length < 1e-4 < searched):
            searched = min(searched, 1e-4)
            if junction := junction or _ahead(here, 3 * length + 0.02):
                break
        if there is None or turns_back or _character(there) != character:
            bisecting |= there is not None
            length /= 2
            continue
        stations.append(there)
        length = min(_LONGEST, length * (0.5 if bisecting else min(2.5, 0.4 / max(strain, 0.01))))
        if (
            len(stations) > 10
            and np.linalg.norm((there.root.u - start.root.u) / width) < 0.7 * length
        ):
            return [*stations, start], "closed"
    here = stations[-1]
    if junction:
        return stations, junction
    if (np.abs(here.controls - land.box.limits) < 1e-5 * np.diff(land.box.limits, axis=0)).any():
        return stations, "limit"
    here.root.error[-2:] += 4 * _SHORTEST * np.abs(here.root.tangent[-2:])
    # Steps crowd where they close in on an end.
    kept = [s for s in stations[1:-1] if apart(land, s.controls, here.controls) > 1e-3]
    return [start, *kept, here], "unstable" if bisecting else "lost"


def _ahead(here: Station, radius: float) -> Junction | None:
    """A critical or tricritical point that ends the line, within the plane."""
    if here.system.conditions[0].kind not in ("state", "fold"):
        return None
    junction = critical_point(here, radius)
    inside = junction and here.system.land.box.contains(junction.station.root.u, 1e-9)
    return junction if inside else None


def _step(
    here: Station, length: float, edge: int | None, limit: np.ndarray
) -> tuple[Station | None, float]:
    """The next station, on the limit of control `edge` if given, and how hard the step was."""
    land, root = here.system.land, here.root
    system = replace(here.system, across=normal_to(here))
    width = system.each(land.box.width, root.u)
    guess, normal = (
        system.each(land.box.move, root.u, length * root.tangent),
        root.tangent / width**2,
    )
    if edge is not None:
        guess[edge - 2], normal = (
            limit[edge],
            np.sign(root.tangent[edge - 2]) * axis(guess.size, edge - 2),
        )
    level = root.points[0].level
    level -= int(level > 0 and _blur(here) < 1e-4 * land.tolerance)
    system = _holding(system, guess, root, length)
    found = system.solve(guess, level, normal, 3 * length + 1e-6)
    if found and (released := _releasing(system, found)) is not system:
        system, found = released, released.solve(found.u, level, normal, 3 * length + 1e-6)
    if found is None:
        return None, np.inf
    found = system.refine(found, normal)
    if system.conditions[0].kind == "branch" and not is_perfect(system, found):
        return None, np.inf
    # Where a state meets or leaves a wall, only the line in the plane is smooth.
    part = slice(None) if system.conditions == here.system.conditions else slice(-2, None)
    miss = (
        np.linalg.norm((np.maximum(np.abs(found.u - guess) - 10 * found.error, 0) / width)[part])
        / length
    )
    turn = np.sqrt(max(0.0, 2 - 2 * cosine(root.tangent[part], found.tangent[part], width[part])))
    strain = float(max(miss / 0.15, turn / 0.25))
    inside = land.box.contains(found.points[0].z, 1e-12)
    return (Station(system, found) if strain < 1 and inside else None), strain


def _holding(system: System, guess: np.ndarray, root: Root, length: float) -> System:
    """`system` with the coordinates held that a step has driven onto a wall."""
    box, conditions = system.land.box, []
    for condition, z, tangent in zip(
        system.conditions, system.split(guess), system.split(root.tangent), strict=True
    ):
        side = box.on_wall(z)
        driven = side * tangent[: box.n] > 1e-3 * box.size(z)[: box.n]
        driven[list(condition.pivots)] = False
        conditions.append(condition.holding(np.where(driven, side, condition.held)))
    return replace(system, conditions=tuple(conditions))


def _releasing(system: System, root: Root) -> System:
    """`system` without the holds that no longer press, or the very same if all do."""
    conditions = []
    for condition, point in zip(system.conditions, root.points, strict=True):
        leaves = point.held != 0
        if leaves.any():
            system.land.measure_noise(point)
            leaves &= ~is_firm(system.land, point)
        leaves[list(condition.pivots)] = False
        conditions.append(condition.holding(np.where(leaves, 0, condition.held)))
    return (
        system
        if tuple(conditions) == system.conditions
        else replace(system, conditions=tuple(conditions))
    )


def _character(station: Station) -> list[list[int]]:
    """The instabilities of each state, apart from the one that defines the line."""
    character = []
    for condition, point in zip(station.system.conditions, station.root.points, strict=True):
        held = point.held.copy()
        held[list(condition.pivots)] = 1
        character.append(
            [n for n in signature(station.system.land, replace(point, held=held)) if n]
        )
    return character
