"""All branches of a model along one control."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.progress import showing_progress
from statmech_jax.core.solution import ConvergenceWarning, Status, draw
from statmech_jax.phases.branches.branch import Branch, join, loose_ends, unbounded_branch
from statmech_jax.phases.branches.doubts import audit, marked
from statmech_jax.phases.branches.equilibrium import Equilibrium, Event, is_inexact
from statmech_jax.phases.branches.graph import Arc
from statmech_jax.phases.branches.levels import levels
from statmech_jax.phases.branches.network import Network
from statmech_jax.phases.branches.scan import grow_from_scan, scan, spaced, stepped_over
from statmech_jax.phases.branches.seeds import Overview, Seed, search_at
from statmech_jax.phases.branches.unbounded import Onset, Unbounded, stretches, with_windows
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.phases.request import as_resolution, is_dear, open_potential
from statmech_jax.phases.transition import Transition, takeover, transition

RESOLUTIONS, FINEST = (0.002, 0.05), 1e-5  # by default, and for a model that is dear
ROUNDS = 3  # of searches in the windows between special points that no search has met
NARROWEST = 1e-7  # of such windows, relative to the control


@dataclass(frozen=True, eq=False, repr=False)
class Diagram:
    """The branches and the transitions of a model along one control. `sm.branches` makes one.

    Attributes:
        control: The name of the control.
        limits: Its range.
        branches: The curves of stationary points, stable or not. Of curves that a symmetry
            relates, only the one with the larger order parameter is listed.
        transitions: In ascending order of the control.
        resolution: The share of the range that a phase must span to be sure to be found.
    """

    control: str
    limits: tuple[float, float]
    branches: list[Branch]
    transitions: list[Transition]
    resolution: float
    _equilibrium: Equilibrium = field(repr=False)

    def where(
        self,
        name: str,
        value: float,
        /,
        *,
        among: Literal["equilibrium", "stable", "all"] = "stable",
    ) -> list[Transition]:
        """Where a result passes through a value, as transitions of the kind `"level"`.

        Args:
            name: A scalar order parameter or observable, or `"free_energy"`.
            value: The value that it takes.
            among: Which states count.
        """
        potential = self._equilibrium.potential
        events = levels(self._equilibrium, name, value, among)
        warn(potential, caveats_about(potential, events))
        return [transition(potential, event, float(value)) for event in events]

    def plot(self, /, *args: Any, **kwargs: Any) -> Any:
        """Draw the diagram: see `sm.plot`."""
        return draw(self, *args, **kwargs)

    def __repr__(self) -> str:
        count, (lower, upper) = len(self.branches), self.limits
        head = f"Diagram, {self.control} from {lower:g} to {upper:g}: "
        head += f"{count} branch{'es' * (count != 1)}, resolution {self.resolution:g}"
        return "\n  ".join(
            [head, *(map(repr, self.transitions) if self.transitions else ["no transition"])]
        )


def branches(
    model: Model,
    control: str,
    limits: tuple[float, float],
    /,
    *,
    options: Options | None = None,
    resolution: float | None = None,
    **controls: Any,
) -> Diagram:
    """Follow every branch of stationary points along one control, and find the transitions.

    Args:
        model: Any model.
        control: The name of the control that varies.
        limits: Its lower and its upper value.
        options: Those of the global search that finds the branches, and the tolerance.
        resolution: Every phase that spans more than this share of the range is found. It is 0.002
            by default, and 0.05 for a model that is dear to search, as those of replicas are.
        **controls: One value for each other control.

    Warns:
        ConvergenceWarning: If a branch could not be finished, a part of the range has no
            admissible state, an `AMBIGUOUS` one or an `UNBOUNDED` f, a result misses its
            accuracy, or a coexistence window is narrower than rounding.

    Examples:
        >>> import statmech_jax as sm
        >>> sm.branches(sm.classics.curie_weiss(), "T", (0.5, 2)).transitions
        [<Transition continuous at T = 1>]
    """
    if not isinstance(control, str):
        raise TypeError(f"control = {control!r} must be the name of a control, as in 'T'.")
    with interruptible(), showing_progress("states"):
        resolution, controls = as_resolution(model, resolution, controls, FINEST)
        potential, survey = open_potential("branches", model, {control: limits}, options, controls)
        unbounded = stretches(potential, survey.rows[:, 0], survey.is_unbounded)
        control = potential.names[0]
        resolution = resolution or RESOLUTIONS[is_dear(potential.problem)]
        fine = spaced(potential.box.limits[:, 0], resolution)
        scanned = scan(potential, [v for v in fine if not any(s.covers(v) for s in unbounded)])
        if scanned.is_unbounded.any():
            unbounded = with_windows(potential, survey, scanned)
        equilibrium = explore(potential, survey.seeds, unbounded=unbounded, scanned=scanned)
        events = equilibrium.events()
        curves = join(equilibrium, events)
        values = audit(equilibrium, events, curves)
        limiting = [unbounded_branch(potential, stretch) for stretch in unbounded]
        takeovers = [takeover(potential, onset) for onset in _jumps(equilibrium)]
    caveats = [*gaps_in(equilibrium, equilibrium.network.arcs), *caveats_about(potential, events)]
    if values:
        curves = [marked(curve, control, values) for curve in curves]
        events = [replace(e, certain=e.kind == "spinodal" or e.value not in values) for e in events]
        caveats += doubts_about(potential, values)
    if count := sum(int((np.asarray(b.status) == Status.INEXACT).sum()) for b in curves):
        caveats.append(f"{count} points on the branches are INEXACT: see their .error")
    if unbounded:
        spans = ", ".join(f"({s.values[0]:.4g}, {s.values[-1]:.4g})" for s in unbounded)
        caveats.append(f"f is UNBOUNDED for {control} in about {spans}")
    warn(potential, caveats)
    found = sorted([*(transition(potential, e) for e in events), *takeovers], key=lambda t: t.value)
    lower, upper = potential.box.limits[:, 0].tolist()
    return Diagram(control, (lower, upper), [*curves, *limiting], found, resolution, equilibrium)


def _jumps(equilibrium: Equilibrium) -> list[Onset]:
    """The ends of the unbounded stretches at which the equilibrium does not itself end."""
    onsets = (onset for stretch in equilibrium.network.unbounded for onset in stretch.onsets)
    arcs = [arc for arc in equilibrium.winners if arc]
    return [
        onset
        for onset in onsets
        if any(all(arc.covers(onset.value + s * onset.error) for s in (-1, 1)) for arc in arcs)
    ]


def explore(
    potential: Potential,
    seeds: list[Seed],
    unstable: bool = True,
    unbounded: Sequence[Unbounded] = (),
    scanned: Overview | None = None,
) -> Equilibrium:
    """Trace everything from `seeds`, and search again in the windows that their grid missed."""

    def grown(stops: Sequence[float]) -> Network:
        network = Network(potential, unbounded, stops)
        network.grow(seeds)
        if scanned:
            grow_from_scan(network, scanned)
        return network

    network = grown(())
    if scanned and (stops := stepped_over(network, scanned)):
        network = grown(stops)
    inner = sorted({seed.index for seed in seeds if seed.controls[0] not in potential.box.limits})
    for index in {inner[0], inner[len(inner) // 2], inner[-1]} if unstable and inner else ():
        network.add_unstable([seed for seed in seeds if seed.index == index])
    searched = [float(seed.controls[0]) for seed in seeds]
    for _ in range(ROUNDS):
        equilibrium = Equilibrium(network)
        missed = [
            (a + b) / 2
            for a, b in equilibrium.intervals
            if not any(a < v < b for v in searched) and b - a > NARROWEST * max(abs(a), abs(b))
        ]
        searched += missed
        if not network.grow(search_at(potential, missed)):
            return equilibrium
    return Equilibrium(network)


def gaps_in(equilibrium: Equilibrium, arcs: list[Arc]) -> list[str]:
    """Sentences on what the continuation could not cover, of `arcs` and of the range."""
    network, name = equilibrium.network, equilibrium.potential.names[0]
    caveats = []
    if ends := loose_ends(network, arcs):
        values = _listed([node.point.value for node in ends])
        caveats.append(
            f"a branch could not be followed beyond {name} = {values}, and has complete = False"
        )
    if network.missed:
        caveats.append(
            f"no branch could be started from a state at {name} = {_listed(network.missed)}"
        )
    pairs = zip(equilibrium.intervals, equilibrium.winners, strict=True)
    spans = [(a, b) for (a, b), arc in pairs if not (arc or network.is_unbounded((a + b) / 2))]
    if empty := [f"({a:.10g}, {b:.10g})" for a, b in spans]:
        caveats.append(f"no admissible state was found for {name} in {', '.join(empty[:4])}")
    return caveats


def doubts_about(potential: Potential, values: list[float]) -> list[str]:
    """A sentence on the values of the control at which the equilibrium is in doubt, if any."""
    sentence = (
        f"the equilibrium is AMBIGUOUS at {potential.names[0]} = {_listed(values)}, where sm.solve "
        "is not sure of its state or prefers another: it may lie on no branch, as a kink does"
    )
    return [sentence] if values else []


def caveats_about(potential: Potential, events: list[Event]) -> list[str]:
    """Sentences on the transitions that are not converged."""
    caveats = []
    for event in events:
        where = f"{potential.names[0]} = {event.value:.10g}"
        if not event.resolved:
            caveats.append(
                f"the coexistence window at {where} is narrower than rounding, so its spinodals "
                "and its jump are not resolved"
            )
        elif is_inexact(potential, event):
            caveats.append(
                f"quadrature or rounding leaves an error of {event.error:.1g} in {where}"
            )
    return caveats


def warn(potential: Potential, caveats: list[str]) -> None:
    """One warning for all `caveats`, attributed to the caller of a public function."""
    if caveats:
        message = f"{potential.problem.model.name}: {'; '.join(caveats)}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _listed(values: list[float]) -> str:
    texts = list(dict.fromkeys(f"{value:.10g}" for value in sorted(values)))
    return ", ".join(texts[:4]) + ", ..." * (len(texts) > 4)
