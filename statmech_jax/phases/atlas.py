"""The lines of a plane: found on slices, followed, and cut where the equilibrium changes."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from statmech_jax.phases.crossings import difference, winner
from statmech_jax.phases.diagram import explore, gaps_in
from statmech_jax.phases.equilibrium import Kind
from statmech_jax.phases.junctions import (
    Junction,
    Station,
    apart,
    critical_point,
    multicritical_point,
    triple_point,
)
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.lines import Curve, Ending, station_of, trace_curve
from statmech_jax.phases.request import grid, grid_size
from statmech_jax.phases.search import position, pressed, search

_SLICES = (0.0073, 0.3391, 0.6733, 0.9929)
_AROUND, _MOST_CURVES, _MOST_ENDS = 0.023, 60, 20


@dataclass(eq=False)
class Piece:
    """A stretch of a curve along which the transition is of one kind."""

    kind: Kind
    stations: list[Station]
    endings: list[Ending]


class Atlas:
    """Every line of a landscape with two controls.

    Attributes:
        doubts: Sentences on what could not be followed.
    """

    def __init__(self, land: Landscape) -> None:
        self.land = land
        self.curves: list[Curve] = []
        self.pieces: list[Piece] = []
        self.junctions: list[Junction] = []
        self.doubts: list[str] = []
        limits = land.box.limits
        for fixed, (lower, upper) in enumerate(limits.T):
            is_wide = lower * upper > 0 and not 0.01 < upper / lower < 100
            for share in _SLICES:
                value = (
                    lower * (upper / lower) ** share if is_wide else lower + share * (upper - lower)
                )
                self._slice(fixed, value, limits[:, 1 - fixed])
        # Lines that begin where others end may be too short to meet any of those slices.
        visited: list[np.ndarray] = []
        while place := [
            p for p in self._inner_ends() if all(apart(land, p, v) > _AROUND / 4 for v in visited)
        ]:
            if len(visited) == _MOST_ENDS:
                self.doubts.append(f"lines that begin near {place[0]} may be missing")
                break
            visited.append(place[0])
            self._surround(place[0])
        self._meet()

    def _inner_ends(self) -> list[np.ndarray]:
        ends = ((p.stations[i], p.endings[i]) for p in self.pieces for i in (0, -1))
        return [
            station.controls
            for station, ending in ends
            if ending not in ("limit", "closed", "lost")
        ]

    def _surround(self, place: np.ndarray) -> None:
        box = self.land.box
        reach = _AROUND * box.width(np.append(box.walls[0], place))[-2:]
        window = np.clip([place - 1.9 * reach, place + 1.9 * reach], *box.limits)
        for fixed in (0, 1):
            for value in place[fixed] + reach[fixed] * np.array([-1, 1]):
                if box.limits[0, fixed] < value < box.limits[1, fixed]:
                    self._slice(fixed, value, window[:, 1 - fixed], 6)

    def _slice(
        self, fixed: int, value: float, limits: np.ndarray, count: int | None = None
    ) -> None:
        """Follow each new transition that lies on one straight cut."""
        name = self.land.names[fixed]
        cut = self.land.slice({name: value})
        cut = replace(cut, box=cut.box.with_limits(limits[:, None]))
        rows = grid(limits[0], limits[1], count or grid_size(cut.chart) // 2)[:, None]
        seeds = search(cut.chart, cut.params, cut.names, rows, cut.options)
        equilibrium = explore(cut, seeds, unstable=False)
        doubts = gaps_in(equilibrium, equilibrium.stable)
        for event in equilibrium.events():
            start = station_of(self.land, event, fixed, value) if event.resolved else None
            if start is None or len(self.curves) >= _MOST_CURVES:
                doubts.append(
                    f"the transition at {cut.names[0]} = {event.value:.10g} could not be followed"
                )
            elif not any(curve.passes(start, fixed) for curve in self.curves):
                self.curves.append(trace_curve(start))
                self._cut(self.curves[-1])
        self.doubts += [f"at {name} = {value:.6g}, {doubt}" for doubt in doubts]

    def _cut(self, curve: Curve) -> None:
        """Add the pieces of a curve, by where its states are the equilibrium."""
        stations = curve.stations
        endings: list[Ending] = [self._register(ending) for ending in curve.endings]
        is_fold = stations[0].system.conditions[0].kind == "fold"
        rivals = {} if is_fold else self._rivals(stations)
        is_best = lambda i: not is_fold and i not in rivals
        runs = [(best, list(run)) for best, run in groupby(range(len(stations)), is_best)]
        cuts, marks = [0], endings[:1]
        for (best, before), (_, after) in pairwise(runs):
            inside, outside = (before[-1], after[0]) if best else (after[0], before[-1])
            junction = self._register(
                self._overtaken(stations[inside], stations[outside], rivals[outside])
            )
            cuts.append(max(cuts[-1], _place(self.land, stations, junction, after[0])))
            marks.append(junction)
        cuts.append(len(stations))
        marks.append(endings[1])
        for i, (best, _) in enumerate(runs):
            part, ends = stations[cuts[i] : cuts[i + 1]], marks[i : i + 2]
            if len(stations[0].root.points) == 2:
                kind = "first_order" if best else None
            else:
                kind = "continuous" if best else "spinodal"
            first, last = ([e.station] if isinstance(e, Junction) else [] for e in ends)
            part = [*first, *part, *last]
            # Right at a junction the search cannot tell which state wins.
            is_stub = (
                not part or max(apart(self.land, s.controls, part[0].controls) for s in part) < 1e-4
            )
            if kind and not is_stub:
                self.pieces.append(Piece(kind, part, ends))
            elif kind and len(runs) == 1 and "lost" in ends:
                self.doubts.append(
                    f"a {kind} line through {part[0].controls} could not be followed"
                )

    def _rivals(self, stations: list[Station]) -> dict[int, Point]:
        """The equilibrium at each station at which that is none of its own states."""
        land, rivals = self.land, {}
        rows = np.array([station.controls for station in stations])
        for seed in search(land.chart, land.params, land.names, rows, land.options):
            own, z = stations[seed.index].root.points, position(land, seed)
            if not seed.best or min(land.box.distance(z, point.z) for point in own) < 2e-3:
                continue
            rival = land.evaluate(z, pressed(land, z, seed.level), max(seed.level, own[0].level))
            rival.error = np.zeros(z.size)
            for point in (rival, own[0]):
                land.measure_noise(point)
            change, noise = difference(land, own[0], rival)
            slack = 10 * noise + 10 * np.abs(rival.grad - own[0].grad)[-2:] @ own[0].error[-2:]
            if abs(change) > slack and winner(land, [own[0], rival]) is rival:
                rivals[seed.index] = rival
        return rivals

    def _overtaken(self, inside: Station, outside: Station, rival: Point) -> Ending:
        """The point between two stations at which `rival` becomes the equilibrium."""
        step = apart(self.land, inside.controls, outside.controls)
        found = [triple_point(outside, rival, 0.5)]
        if len(inside.root.points) == 1:
            found = [critical_point(inside, 0.3), *found]
        near = (
            j
            for j in found
            if j and apart(self.land, j.station.controls, inside.controls) < 2 * step + 1e-3
        )
        return next(near, None) or "lost"

    def _register(self, ending: Ending) -> Ending:
        if not isinstance(ending, Junction):
            return ending
        for known in self.junctions:
            if apart(self.land, known.station.controls, ending.station.controls) < 1e-6:
                return known
        self.junctions.append(ending)
        return ending

    def _meet(self) -> None:
        """Join open ends to the point at which they stop, which for continuous lines may be new."""
        ends = [
            (p, i) for p in self.pieces for i in (0, -1) if p.endings[i] in ("unstable", "lost")
        ]
        # A line that ran into another instability has placed its end by bisection.
        for piece, i in sorted(
            ends,
            key=lambda end: (
                end[0].endings[end[1]] == "lost",
                end[0].stations[end[1]].root.error.max(),
            ),
        ):
            station = piece.stations[i]
            near = [
                j
                for j in self.junctions
                if apart(self.land, j.station.controls, station.controls) < 2e-3
            ]
            others = [
                (p, k)
                for p, k in ends
                if p.kind != "spinodal"
                and apart(self.land, p.stations[k].controls, station.controls) < 2e-3
            ]
            if (
                not near
                and piece.kind != "spinodal"
                and piece.endings[i] == "unstable"
                and len(others) > 1
            ):
                near = [multicritical_point(station, [p.stations[k] for p, k in others])]
                self.junctions += near
            if near:
                piece.endings[i] = near[0]
                piece.stations[i] = near[0].station


def _place(land: Landscape, stations: list[Station], ending: Ending, index: int) -> int:
    """The index of the first station beyond a junction that lies near station `index`."""
    if not isinstance(ending, Junction):
        return index

    def detour(i: int) -> float:
        a, b, c = stations[i - 1].controls, stations[i].controls, ending.station.controls
        return apart(land, a, c) + apart(land, c, b) - apart(land, a, b)

    return min(range(max(1, index - 8), min(len(stations), index + 9)), key=detour)
