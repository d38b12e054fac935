"""A transition, as the user sees it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array

from statmech_jax.core.complex_parts import with_wholes
from statmech_jax.core.names import by_name
from statmech_jax.core.solution import Solution
from statmech_jax.phases.branches.equilibrium import Event, Kind, is_inexact
from statmech_jax.phases.branches.unbounded import Onset, solution_at
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.phases.follow.at import follow


@dataclass(frozen=True, eq=False, repr=False)
class Transition:
    """A special value of a control.

    Attributes:
        kind: `"continuous"`, `"first_order"` or `"spinodal"` (a metastable state ends or loses
            its stability), and `"level"` for what `Diagram.where` finds.
        control: The name of the control.
        value: Its value.
        error: The estimated absolute error of the value.
        states: Scalar solutions: the equilibrium below and the one above a first-order
            transition, and else the one state concerned.
        converged: False if the value misses its accuracy, if the equilibrium there is
            `AMBIGUOUS`, or if the transition is first order with a coexistence window narrower
            than rounding, so that the jump is not resolved.
    """

    kind: Kind
    control: str
    value: float
    error: float
    states: tuple[Solution, ...]
    converged: bool
    _potential: Potential = field(repr=False)
    _event: Event | None = field(repr=False)
    _target: float = 0.0

    @property
    def jump(self) -> dict[str, Any]:
        """Each order parameter and observable above the transition, less its value below."""
        below, above = self.states[0], self.states[-1]
        pairs = {
            n: (np.asarray(below[n]), np.asarray(above[n])) for n in self._potential.problem.results
        }
        change = lambda a, b: np.subtract(b, a, out=np.zeros_like(a), where=a != b)[()]
        return by_name(with_wholes({name: change(*pair) for name, pair in pairs.items()}))

    def at(self, /, **controls: Any) -> Array:
        """The value of this transition at other values of the other controls.

        It is followed there from its own controls, beyond the range of its diagram if need be.
        The result composes with `jit`, `vmap` and derivatives of any order.

        Args:
            **controls: Numbers, lists or arrays, which broadcast as in `sm.solve`.

        Returns:
            An array that is NaN where the transition has ceased to exist on the way: from a
            critical point on, or where another state has become the equilibrium.
        """
        if self._event is None:
            raise ValueError(
                "f becomes UNBOUNDED at this transition, where there is no state to follow. Call "
                "sm.branches at each value of the other controls."
            )
        return follow(self._potential, self._event, self._target, controls)

    def __repr__(self) -> str:
        caveat = "" if self.converged else f" ± {self.error:.1g}, not converged"
        return f"<Transition {self.kind} at {self.control} = {self.value:.10g}{caveat}>"


def transition(potential: Potential, event: Event, target: float = 0.0) -> Transition:
    """The public form of an event. `target` is the value that a "level" takes."""
    states = tuple(map(potential.solution, event.points))
    converged = event.resolved and event.certain and not is_inexact(potential, event)
    return Transition(
        event.kind,
        potential.names[0],
        float(event.value),
        float(event.error),
        states,
        converged,
        potential,
        event,
        target,
    )


def takeover(potential: Potential, onset: Onset) -> Transition:
    """The transition from a state to an unbounded f, or back."""
    states = tuple(solution_at(potential, value) for value in (onset.below, onset.above))
    control = potential.names[0]
    return Transition(
        "first_order", control, onset.value, onset.error, states, False, potential, None
    )
