"""The phase diagram in a plane of two controls."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.model import Model
from statmech_jax.core.names import by_name, spelt, suggest
from statmech_jax.core.options import Options
from statmech_jax.core.progress import showing_progress
from statmech_jax.core.solution import Solution, draw
from statmech_jax.phases.branches.equilibrium import TOLERANCES, Kind
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.phases.diagram import warn
from statmech_jax.phases.plane.cuts import LineFinder, Piece
from statmech_jax.phases.plane.junctions import Junction, PointKind
from statmech_jax.phases.plane.scan import PlaneScan
from statmech_jax.phases.request import as_resolution, is_dear, open_potential

RESOLUTIONS, FINEST = (0.02, 0.2), 1e-3  # by default, and for a model that is dear


@dataclass(frozen=True, eq=False, repr=False)
class _Locus:
    states: tuple[Solution, ...]
    _controls: dict[str, Any]

    def keys(self) -> tuple[str, ...]:
        """The names of the two controls."""
        return tuple(self._controls)

    def __getitem__(self, name: str) -> Any:
        if (name := spelt(name, self._controls)) not in self._controls:
            raise KeyError(
                f"{name!r} is no axis of the plane. {suggest(name, self._controls)} "
                "Results are in .states."
            )
        return self._controls[name]


@dataclass(frozen=True, eq=False, repr=False)
class PhaseLine(_Locus):
    """A line of transitions. `line[name]` is an array of either control along it.

    Attributes:
        kind: `"continuous"`, `"first_order"` or `"spinodal"`.
        states: Solutions along the line: the two that coexist on a first-order line, else one.
        error: The estimated absolute error of each control along it.
        complete: False if the line goes on beyond one of its ends, but could not be followed,
            or if the equilibrium is `AMBIGUOUS` somewhere along it.
    """

    kind: Kind
    error: dict[str, np.ndarray]
    complete: bool

    def __repr__(self) -> str:
        start, end = (
            ", ".join(f"{n} = {v[i]:.6g}" for n, v in self._controls.items()) for i in (0, -1)
        )
        mark = "" if self.complete else ", incomplete"
        return f"<PhaseLine {self.kind} from {start} to {end}{mark}>"


@dataclass(frozen=True, eq=False, repr=False)
class PhasePoint(_Locus):
    """A point at which lines end or meet. `point[name]` is the value of either control.

    Attributes:
        kind: `"critical"` where a first-order line ends, `"tricritical"` where it turns
            continuous, and `"triple"` where three phases meet, on lines of either kind.
        states: The distinct states there, as scalar solutions.
        error: The estimated absolute error of each control.
    """

    kind: PointKind
    error: dict[str, float]

    def __repr__(self) -> str:
        place = ", ".join(f"{name} = {value:.10g}" for name, value in self._controls.items())
        return f"<PhasePoint {self.kind} at {place}>"


@dataclass(frozen=True, eq=False, repr=False)
class PhaseDiagram:
    """The transitions of a model in a plane. `sm.phase_diagram` makes one.

    Attributes:
        limits: The range of each of the two controls.
        lines: The phase boundaries, and after them the spinodals.
        points: Where they end or meet.
        resolution: The share of each range that a phase must span to be sure to be found.
    """

    limits: dict[str, tuple[float, float]]
    lines: list[PhaseLine]
    points: list[PhasePoint]
    resolution: float
    _potential: Potential = field(repr=False)

    def plot(self, /, *args: Any, **kwargs: Any) -> Any:
        """Draw the diagram: see `sm.plot`."""
        return draw(self, *args, **kwargs)

    def __repr__(self) -> str:
        ranges = ", ".join(f"{name} from {a:g} to {b:g}" for name, (a, b) in self.limits.items())
        rows = [*map(repr, self.lines), *map(repr, self.points)] or ["no transition"]
        return "\n  ".join([f"PhaseDiagram, {ranges}, resolution {self.resolution:g}", *rows])


def phase_diagram(
    model: Model,
    plane: Mapping[str, tuple[float, float]],
    /,
    *,
    options: Options | None = None,
    resolution: float | None = None,
    **controls: Any,
) -> PhaseDiagram:
    """The lines of transitions in a plane, with their critical, tricritical and triple points.

    Args:
        model: Any model.
        plane: The range of each of two controls, as in `{"T": (0.05, 1), "D": (0, 0.6)}`.
        options: Those of the global search, and the tolerance.
        resolution: Every phase that spans more than this share of each range is found. It is 0.02
            by default, and 0.2 for a model that is dear to search, as those of replicas are.
        **controls: One value for each other control.

    Warns:
        ConvergenceWarning: If a line could not be finished or misses its accuracy, or a part of
            the plane has no admissible state, an `AMBIGUOUS` one or an `UNBOUNDED` f.

    Examples:
        >>> import statmech_jax as sm
        >>> plane = sm.phase_diagram(sm.classics.curie_weiss(), {"T": (0.5, 1.5), "h": (-0.2, 0.2)})
        >>> [(point.kind, round(point["T"], 8)) for point in plane.points]
        [('critical', 1.0)]
    """
    if not isinstance(plane, Mapping) or len(plane) != 2:
        raise ValueError(
            f"plane = {plane!r} must give the ranges of two controls, as in "
            "{'T': (0.1, 2), 'h': (-1, 1)}. For one control, use sm.branches."
        )
    with interruptible(), showing_progress("states"):
        resolution, controls = as_resolution(model, resolution, controls, FINEST)
        potential, survey = open_potential("phase_diagram", model, plane, options, controls)
        resolution = resolution or RESOLUTIONS[is_dear(potential.problem)]
        scan = PlaneScan(potential, resolution)
        finder = LineFinder(potential, scan)
    pieces = sorted(finder.pieces, key=lambda p: p.kind == "spinodal")
    lines = [_line(potential, piece) for piece in pieces]
    points = [_point(potential, junction) for junction in _visible(finder)]
    caveats = [
        f"{line!r} {'could not be finished' if piece.certain else 'has an AMBIGUOUS equilibrium'}"
        for line, piece in zip(lines, pieces, strict=True)
        if not line.complete
    ]
    allowed = TOLERANCES * potential.tolerance * np.abs(potential.box.limits).max(axis=0)
    for line in lines:
        if worst := max(
            e[1:-1].max(initial=0) * (e[1:-1] > a).any()
            for e, a in zip(line.error.values(), allowed, strict=True)
        ):
            caveats.append(f"quadrature or rounding leaves an error of {worst:.1g} in {line!r}")
    if survey.is_unbounded.any() or scan.is_unbounded:
        caveats.append("f is UNBOUNDED in a part of the plane, where all lines are metastable")
    warn(potential, caveats + finder.caveats[:3])
    limits = {
        name: (a, b)
        for name, (a, b) in zip(potential.names, potential.box.limits.T.tolist(), strict=True)
    }
    return PhaseDiagram(by_name(limits), lines, points, resolution, potential)


def _visible(finder: LineFinder) -> list[Junction]:
    """The points of the equilibrium: spinodals alone may meet among metastable states."""
    is_ranked = finder.potential.problem.is_ranked
    ends = [e for p in finder.pieces if p.kind != "spinodal" or not is_ranked for e in p.endings]
    return sorted(
        (j for j in finder.junctions if j in ends), key=lambda j: tuple(j.sample.controls)
    )


def _line(potential: Potential, piece: Piece) -> PhaseLine:
    samples = piece.samples
    if tuple(samples[0].controls) > tuple(samples[-1].controls):
        samples = samples[::-1]
    states = []
    for index in range(2 if piece.kind == "first_order" else 1):
        points = []
        for i, sample in enumerate(samples):
            if i in (0, len(samples) - 1):
                # A junction has states of its own, of which the nearest continues this one.
                inner = samples[1 if i == 0 else -2].root.points
                near = inner[min(index, len(inner) - 1)].z
                point = min(
                    sample.root.points, key=lambda p, z=near: potential.box.distance(p.z, z)
                )
            else:
                point = sample.root.points[index]
            points.append(replace(point, critical=point.critical or piece.kind != "first_order"))
        states.append(Solution(**potential.fields(points)))
    place = np.array([sample.controls for sample in samples]).T
    error = np.array([sample.root.error[-2:] for sample in samples]).T
    named = lambda rows: by_name(dict(zip(potential.names, rows, strict=True)))
    complete = piece.certain and "lost" not in piece.endings
    return PhaseLine(tuple(states), named(place), piece.kind, named(error), complete)


def _point(potential: Potential, junction: Junction) -> PhasePoint:
    sample = junction.sample
    named = lambda row: by_name(dict(zip(potential.names, row.tolist(), strict=True)))
    states = tuple(map(potential.solution, sample.root.points))
    return PhasePoint(states, named(sample.controls), junction.kind, named(sample.root.error[-2:]))
