"""What the solver knows of a model in `working_variables`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Seed = Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Successors:
    """Further starts that a model builds from a state, as the names of some of its observables.

    A start that has found a state tries its successors in turn, and then those of the best of them.

    Args:
        merit: A successor replaces the state if this observable is larger there, and not NaN.
        starts: For some working variables, the observable with their value in each successor, along
            a first axis. The others keep the state's. A successor with a NaN is not tried.
        reserves: How many of the last successors are tried only while no earlier one is better.
    """

    merit: str
    starts: Mapping[str, str]
    reserves: int = 0


@dataclass(frozen=True)
class Reparametrization:
    """What a model shows in place of its working variables: see `reparametrize`.

    Attributes:
        regular_ends: The soft variables. A state within 1e-10 of their lower end is that end.
        coupled: The outermost of them. Their steps take the absolute eigenvalues of the Hessian.
        resolution: A relative step below which the solver does not go on, if the tolerance allows.
    """

    state: tuple[str, ...]
    seed: Seed | None
    free_energy: str | None
    boundary: str | None
    followers: tuple[str, ...]
    formula: Callable[..., Any] | None
    error: str | None
    successors: Successors | None
    regular_ends: tuple[str, ...]
    coupled: tuple[str, ...] = ()
    resolution: float = 0.0

    @property
    def hidden(self) -> tuple[str, ...]:
        """The observables that the solver reads, beside those of `state`."""
        later = (self.successors.merit, *self.successors.starts.values()) if self.successors else ()
        return tuple(filter(None, (self.free_energy, self.boundary, self.error, *later)))
