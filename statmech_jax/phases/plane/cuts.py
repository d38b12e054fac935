"""The lines of a plane: found on slices, followed, and cut where the equilibrium changes."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from statmech_jax.phases.branches.crossings import difference, winner
from statmech_jax.phases.branches.doubts import doubtful
from statmech_jax.phases.branches.equilibrium import Kind
from statmech_jax.phases.branches.seeds import Seed, position, pressed, search_at
from statmech_jax.phases.continuation.potential import CLEARLY, Point, Potential
from statmech_jax.phases.continuation.system import RADIUS
from statmech_jax.phases.diagram import doubts_about, explore, gaps_in
from statmech_jax.phases.plane.junctions import (
    CurvePoint,
    Junction,
    apart,
    critical_point,
    multicritical_point,
    normal_to,
    triple_point,
)
from statmech_jax.phases.plane.lines import CROWDED, Curve, Ending, sample_of, trace_curve
from statmech_jax.phases.plane.scan import PlaneScan
from statmech_jax.phases.request import PLANE_POINTS, grid, grid_size

SLICES = (0.0073, 0.3391, 0.6733, 0.9929)  # shares of each range, which avoid round numbers
WIDE = 100  # a ratio of the limits from which the slices are spaced geometrically
AROUND, WINDOW = 0.023, 1.9  # the distance of the slices around an end, and their half-length in it
FEW_POINTS = 10  # that are searched on a cut of three cells, so that each cell has some
MOST_CURVES, MOST_ENDS = 60, 20
# Distances in the metric of the box.
STUB = 1e-4  # a piece that is shorter is part of its junction
MEETING = 2e-3  # open ends, or states, that are as close are one
SAME_JUNCTION = 1e-6
TRIPLE_RADIUS = 0.5  # a rival state may be far from its place at the triple point
BESIDE, EMERGING = 1e-5, 0.05  # a step off a bifurcation, and a state that has emerged by then
NEIGHBOURS = 8  # points on either side among which a junction is placed


@dataclass(eq=False)
class Piece:
    """A stretch of a curve along which the transition is of one kind.

    Attributes:
        certain: False if it is a phase boundary where the equilibrium is `AMBIGUOUS`.
    """

    kind: Kind
    samples: list[CurvePoint]
    endings: list[Ending]
    certain: bool


class LineFinder:
    """Every line of a potential with two controls.

    Attributes:
        caveats: Sentences on what could not be followed.
    """

    def __init__(self, potential: Potential, scan: PlaneScan) -> None:
        self.potential = potential
        self.curves: list[Curve] = []
        self.pieces: list[Piece] = []
        self.junctions: list[Junction] = []
        self.caveats: list[str] = []
        limits = potential.box.limits
        for fixed, (lower, upper) in enumerate(limits.T):
            is_wide = lower * upper > 0 and not 1 / WIDE < upper / lower < WIDE
            for share in SLICES:
                value = (
                    lower * (upper / lower) ** share if is_wide else lower + share * (upper - lower)
                )
                self._slice(fixed, value, limits[:, 1 - fixed])
        visited: list[np.ndarray] = []
        self._surround_ends(visited)
        self._scan(scan)
        self._surround_ends(visited)
        self._meet()

    def _scan(self, scan: PlaneScan) -> None:
        """Cut wherever the equilibrium is not smooth, and no line is known."""
        is_ranked, tried = self.potential.problem.is_ranked, []

        def lines() -> list[np.ndarray]:
            pieces = (p for p in self.pieces if p.kind != "spinodal" or not is_ranked)
            return [np.array([sample.controls for sample in piece.samples]) for piece in pieces]

        for place, fixed, window in scan.suspects(lines()):
            if scan.is_near(place, lines(), cells=1) or scan.is_near(place, tried, cells=3):
                continue
            if len(tried) == MOST_ENDS:
                self.caveats.append(f"lines through {place} and elsewhere may be missing")
                break
            tried.append(place[None])
            self._slice(fixed, place[fixed], window, FEW_POINTS)

    def _surround_ends(self, visited: list[np.ndarray]) -> None:
        """Lines that begin where others end may be too short to meet any other slice."""
        potential = self.potential
        while place := [
            p
            for p in self._inner_ends()
            if all(apart(potential, p, v) > AROUND / 4 for v in visited)
        ]:
            if len(visited) == MOST_ENDS:
                self.caveats.append(f"lines that begin near {place[0]} may be missing")
                break
            visited.append(place[0])
            self._surround(place[0])

    def _inner_ends(self) -> list[np.ndarray]:
        ends = ((p.samples[i], p.endings[i]) for p in self.pieces for i in (0, -1))
        return [
            sample.controls for sample, ending in ends if ending not in ("limit", "closed", "lost")
        ]

    def _surround(self, place: np.ndarray) -> None:
        box = self.potential.box
        reach = AROUND * box.width(np.append(box.bounds[0], place))[-2:]
        window = np.clip([place - WINDOW * reach, place + WINDOW * reach], *box.limits)
        for fixed in (0, 1):
            for value in place[fixed] + reach[fixed] * np.array([-1, 1]):
                if box.limits[0, fixed] < value < box.limits[1, fixed]:
                    self._slice(fixed, value, window[:, 1 - fixed], PLANE_POINTS)

    def _slice(
        self, fixed: int, value: float, limits: np.ndarray, count: int | None = None
    ) -> None:
        """Follow each new transition that lies on one straight cut."""
        name = self.potential.names[fixed]
        cut = self.potential.slice({name: value})
        cut = replace(cut, box=cut.box.with_limits(limits[:, None]))
        values = grid(limits[0], limits[1], count or grid_size(cut.coordinates) // 2)
        equilibrium = explore(cut, search_at(cut, values), unstable=False)
        caveats = doubts_about(cut, doubtful(equilibrium, equilibrium.network.seeds))
        caveats += gaps_in(equilibrium, equilibrium.stable)
        for event in equilibrium.events():
            start = sample_of(self.potential, event, fixed, value) if event.resolved else None
            if start is None or len(self.curves) >= MOST_CURVES:
                caveats.append(
                    f"the transition at {cut.names[0]} = {event.value:.10g} could not be followed"
                )
            elif not any(curve.passes(start, fixed) for curve in self.curves):
                self.curves.append(trace_curve(start))
                self._cut(self.curves[-1])
        self.caveats += [f"at {name} = {value:.6g}, {caveat}" for caveat in caveats]

    def _cut(self, curve: Curve) -> None:
        """Add the pieces of a curve, by where its states are the equilibrium."""
        samples = curve.samples
        endings: list[Ending] = [self._register(ending) for ending in curve.endings]
        problem, condition = self.potential.problem, samples[0].system.conditions[0]
        is_fold = condition.kind in ("fold", "hopf") or (
            condition.kind == "bound" and not problem.sense[condition.pivots[0]]
        )
        is_compared = problem.is_ranked and not is_fold
        seeds = search_at(self.potential, [s.controls for s in samples]) if is_compared else []
        rivals, ambiguous = self._rivals(samples, seeds), {s.index for s in seeds if s.ambiguous}
        lost = rivals if is_compared or is_fold else self._subcritical(samples)
        is_best = lambda i: not is_fold and i not in lost
        runs = [(best, list(run)) for best, run in groupby(range(len(samples)), is_best)]
        cuts, marks = [0], endings[:1]
        for (best, before), (_, after) in pairwise(runs):
            inside, outside = (before[-1], after[0]) if best else (after[0], before[-1])
            junction = self._register(
                self._overtaken(samples[inside], samples[outside], rivals.get(outside))
            )
            cuts.append(max(cuts[-1], _place(self.potential, samples, junction, after[0])))
            marks.append(junction)
        cuts.append(len(samples))
        marks.append(endings[1])
        for i, (best, run) in enumerate(runs):
            part, ends = samples[cuts[i] : cuts[i + 1]], marks[i : i + 2]
            if len(samples[0].root.points) == 2:
                kind = "first_order" if best else None
            else:
                kind = "continuous" if best else "spinodal"
            first, last = ([e.sample] if isinstance(e, Junction) else [] for e in ends)
            part = [*first, *part, *last]
            # Right at a junction the search cannot tell which state wins.
            is_stub = (
                not part
                or max(apart(self.potential, s.controls, part[0].controls) for s in part) < STUB
            )
            if kind and not is_stub:
                self.pieces.append(Piece(kind, part, ends, not best or ambiguous.isdisjoint(run)))
            elif kind and len(runs) == 1 and "lost" in ends:
                self.caveats.append(
                    f"a {kind} line through {part[0].controls} could not be followed"
                )

    def _rivals(self, samples: list[CurvePoint], seeds: list[Seed]) -> dict[int, Point]:
        """The equilibrium at each sample at which that is none of its own states."""
        potential, rivals = self.potential, {}
        for seed in seeds:
            own, z = samples[seed.index].root.points, position(potential, seed)
            if not seed.best or min(potential.box.distance(z, point.z) for point in own) < MEETING:
                continue
            rival = potential.evaluate(
                z, pressed(potential, z, seed.level), max(seed.level, own[0].level)
            )
            rival.error = np.zeros(z.size)
            for point in (rival, own[0]):
                potential.measure_noise(point)
            change, noise = difference(potential, own[0], rival)
            slack = CLEARLY * (noise + np.abs(rival.grad - own[0].grad)[-2:] @ own[0].error[-2:])
            if abs(change) > slack and winner(potential, [own[0], rival]) is rival:
                rivals[seed.index] = rival
        return rivals

    def _subcritical(self, samples: list[CurvePoint]) -> set[int]:
        """The samples of a bifurcation that have no stable state close by on one of its sides."""
        potential, found = self.potential, []
        for side in (-BESIDE, BESIDE):
            places = [s.controls + side * normal_to(s) for s in samples]
            seeds = search_at(potential, np.clip(places, *potential.box.limits))
            own = lambda seed: samples[seed.index].root.points[0].z
            gaps = (
                (s.index, potential.box.distance(own(s), position(potential, s))) for s in seeds
            )
            found.append({index for index, gap in gaps if gap < EMERGING})
        return set(range(len(samples))) - (found[0] & found[1])

    def _overtaken(self, inside: CurvePoint, outside: CurvePoint, rival: Point | None) -> Ending:
        """The point between two samples at which `rival` wins, or a bifurcation turns back."""
        step = apart(self.potential, inside.controls, outside.controls)
        found = [rival and triple_point(outside, rival, TRIPLE_RADIUS)]
        if len(inside.root.points) == 1:
            found = [critical_point(inside, RADIUS), *found]
        near = (
            j
            for j in found
            if j and apart(self.potential, j.sample.controls, inside.controls) < 2 * step + CROWDED
        )
        return next(near, None) or "lost"

    def _register(self, ending: Ending) -> Ending:
        if not isinstance(ending, Junction):
            return ending
        for known in self.junctions:
            if apart(self.potential, known.sample.controls, ending.sample.controls) < SAME_JUNCTION:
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
                end[0].samples[end[1]].root.error.max(),
            ),
        ):
            sample = piece.samples[i]
            near = [
                j
                for j in self.junctions
                if apart(self.potential, j.sample.controls, sample.controls) < MEETING
            ]
            others = [
                (p, k)
                for p, k in ends
                if p.kind != "spinodal"
                and apart(self.potential, p.samples[k].controls, sample.controls) < MEETING
            ]
            if (
                not near
                and piece.kind != "spinodal"
                and piece.endings[i] == "unstable"
                and len(others) > 1
            ):
                near = [multicritical_point(sample, [p.samples[k] for p, k in others])]
                self.junctions += near
            if near:
                piece.endings[i] = near[0]
                piece.samples[i] = near[0].sample


def _place(potential: Potential, samples: list[CurvePoint], ending: Ending, index: int) -> int:
    """The index of the first sample beyond a junction that lies near sample `index`."""
    if not isinstance(ending, Junction):
        return index

    def detour(i: int) -> float:
        a, b, c = samples[i - 1].controls, samples[i].controls, ending.sample.controls
        return apart(potential, a, c) + apart(potential, c, b) - apart(potential, a, b)

    return min(
        range(max(1, index - NEIGHBOURS), min(len(samples), index + NEIGHBOURS + 1)), key=detour
    )
