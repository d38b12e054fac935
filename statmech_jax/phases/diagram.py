"""All branches of a model along one control."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.solution import ConvergenceWarning, Status, draw
from statmech_jax.phases.branch import Branch, join, loose_ends
from statmech_jax.phases.equilibrium import Equilibrium, Event, is_inexact
from statmech_jax.phases.graph import Arc
from statmech_jax.phases.landscape import Landscape
from statmech_jax.phases.levels import levels
from statmech_jax.phases.network import Network
from statmech_jax.phases.request import open_landscape
from statmech_jax.phases.search import Seed, position, search
from statmech_jax.phases.transition import Transition, transition


@dataclass(frozen=True, eq=False, repr=False)
class Diagram:
    """The branches and the transitions of a model along one control. `sm.branches` makes one.

    Attributes:
        control: The name of the control.
        limits: Its range.
        branches: The curves of stationary points, stable or not. Of curves that a symmetry
            relates, only the one with the larger order parameter is listed.
        transitions: In ascending order of the control.
    """

    control: str
    limits: tuple[float, float]
    branches: list[Branch]
    transitions: list[Transition]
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
        land = self._equilibrium.land
        events = levels(self._equilibrium, name, value, among)
        warn(land, doubts_about(land, events))
        return [transition(land, event, float(value)) for event in events]

    def plot(self, /, *args: Any, **kwargs: Any) -> Any:
        """Draw the diagram: see `sm.plot`."""
        return draw(self, *args, **kwargs)

    def __repr__(self) -> str:
        count, (lower, upper) = len(self.branches), self.limits
        head = f"Diagram, {self.control} from {lower:g} to {upper:g}: "
        head += f"{count} branch{'es' * (count != 1)}"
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
    **controls: Any,
) -> Diagram:
    """Follow every branch of stationary points along one control, and find the transitions.

    Args:
        model: Any model.
        control: The name of the control that varies.
        limits: Its lower and its upper value.
        options: Those of the global search that finds the branches, and the tolerance.
        **controls: One value for each other control.

    Warns:
        ConvergenceWarning: If a branch could not be finished, a part of the range has no
            admissible state, a result misses its accuracy, or a coexistence window is narrower
            than rounding.
    """
    if not isinstance(control, str):
        raise TypeError(f"control = {control!r} must be the name of a control, as in 'T'.")
    land, seeds = open_landscape("branches", model, {control: limits}, options, controls)
    equilibrium = explore(land, seeds)
    events = equilibrium.events()
    curves = join(equilibrium, events)
    doubts = [*gaps_in(equilibrium, equilibrium.network.arcs), *doubts_about(land, events)]
    if values := _disputed(equilibrium, seeds):
        doubts.append(
            f"sm.solve prefers another state at {control} = {_listed(values)}, where an inner "
            "variable has rival extrema: the true saddle point may be a kink"
        )
    if count := sum(int((np.asarray(b.status) == Status.INEXACT).sum()) for b in curves):
        doubts.append(f"{count} points on the branches are INEXACT: see their .error")
    warn(land, doubts)
    lower, upper = land.box.limits[:, 0].tolist()
    return Diagram(
        control, (lower, upper), curves, [transition(land, e) for e in events], equilibrium
    )


def explore(land: Landscape, seeds: list[Seed], unstable: bool = True) -> Equilibrium:
    """Trace everything from `seeds`, and search again in the windows that their grid missed."""
    network = Network(land)
    network.grow(seeds)
    inner = sorted({seed.index for seed in seeds if seed.controls[0] not in land.box.limits})
    for index in {inner[0], inner[len(inner) // 2], inner[-1]} if unstable and inner else ():
        network.add_unstable([seed for seed in seeds if seed.index == index])
    searched = [float(seed.controls[0]) for seed in seeds]
    for _ in range(3):
        equilibrium = Equilibrium(network)
        missed = [
            (a + b) / 2
            for a, b in equilibrium.intervals
            if not any(a < v < b for v in searched) and b - a > 1e-7 * max(abs(a), abs(b))
        ]
        searched += missed
        rows = np.array(missed)[:, None]
        if not missed or not network.grow(
            search(land.chart, land.params, land.names, rows, land.options)
        ):
            return equilibrium
    return Equilibrium(network)


def gaps_in(equilibrium: Equilibrium, arcs: list[Arc]) -> list[str]:
    """Sentences on what the continuation could not cover, of `arcs` and of the range."""
    network, name = equilibrium.network, equilibrium.land.names[0]
    doubts = []
    if ends := loose_ends(network, arcs):
        values = _listed([node.point.value for node in ends])
        doubts.append(
            f"a branch could not be followed beyond {name} = {values}, and has complete = False"
        )
    if network.missed:
        doubts.append(
            f"no branch could be started from a state at {name} = {_listed(network.missed)}"
        )
    pairs = zip(equilibrium.intervals, equilibrium.winners, strict=True)
    if empty := [f"({a:.10g}, {b:.10g})" for (a, b), arc in pairs if arc is None]:
        doubts.append(f"no admissible state was found for {name} in {', '.join(empty[:4])}")
    return doubts


def _disputed(equilibrium: Equilibrium, seeds: list[Seed]) -> list[float]:
    """Where the solver found the state that is marked as the equilibrium, but chose another."""
    land, chosen, values = equilibrium.land, {s.index: s.f for s in seeds if s.best}, []
    for seed in seeds:
        value, slack = float(seed.controls[0]), 1e3 * land.tolerance * max(1.0, abs(seed.f))
        if abs(seed.f - chosen.get(seed.index, seed.f)) > slack and np.ptp(land.chart.sense):
            pairs = zip(equilibrium.intervals, equilibrium.winners, strict=True)
            arcs = (arc for (a, b), arc in pairs if arc and a < value < b)
            if any(land.box.distance(a.guess(value), position(land, seed)) < 1e-4 for a in arcs):
                values.append(value)
    return values


def doubts_about(land: Landscape, events: list[Event]) -> list[str]:
    """Sentences on the transitions that are not converged."""
    doubts = []
    for event in events:
        where = f"{land.names[0]} = {event.value:.10g}"
        if not event.resolved:
            doubts.append(
                f"the coexistence window at {where} is narrower than rounding, so its spinodals "
                "and its jump are not resolved"
            )
        elif is_inexact(land, event):
            doubts.append(f"quadrature or rounding leaves an error of {event.error:.1g} in {where}")
    return doubts


def warn(land: Landscape, doubts: list[str]) -> None:
    """One warning for all `doubts`, attributed to the caller of a public function."""
    if doubts:
        message = f"{land.chart.problem.model.name}: {'; '.join(doubts)}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _listed(values: list[float]) -> str:
    texts = list(dict.fromkeys(f"{value:.10g}" for value in sorted(values)))
    return ", ".join(texts[:4]) + ", ..." * (len(texts) > 4)
