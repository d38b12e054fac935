"""What a family of random models is, and what is known about its points."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

import statmech_jax as sm

Controls = dict[str, np.ndarray]
"""The controls of many points, which lie along the first axis."""


class Truth(NamedTuple):
    """The candidates for the equilibrium. The lowest is right, and so is any that ties with it.

    A state holds the order parameters in their declared order. An absent one has an infinite f.
    """

    states: Float[np.ndarray, "points candidates variables"]
    free_energies: Float[np.ndarray, "points candidates"]
    may_be_ambiguous: Bool[np.ndarray, " points"] | bool = False
    """Where `AMBIGUOUS` does not count as a failure to converge. A state of NaN requires it."""
    has_free_energy: bool = True


def only_state(free_energy: np.ndarray, *variables: np.ndarray) -> Truth:
    """The truth of a model with one candidate at each point."""
    return Truth(np.stack(variables, -1)[:, None], free_energy[:, None])


@dataclass(frozen=True, kw_only=True)
class Family:
    """One model whose random coefficients are controls, so that it is compiled once.

    Attributes:
        name: What the command line calls it.
        model: The free energy, or a function that gives it for each whole number of the control
            "form".
        variables: Its order parameters, in their declared order.
        draw: The controls of so many random points.
        truth: The `Truth` at some controls, which it gets in extended precision. A truth that is
            a search itself may use the solver's states, its first argument, as one more start.
        points: Its share of a full run.
        ask: What takes the place of `sm.solve`, at one point: the values for `variables`, their
            error, and whether they are said to be complete and converged.
        most_wrong: The target for the share of points that are wrong and converged.
        most_unconverged: The target for the share that are not converged.
        most_missed: The target for the two together.
    """

    name: str
    model: sm.Model | Callable[[int], sm.Model]
    variables: tuple[str, ...]
    draw: Callable[[np.random.Generator, int], Controls]
    truth: Callable[..., Truth]
    points: int
    ask: Callable[..., tuple[list[float], float, bool]] | None = None
    most_wrong: float = 0
    most_unconverged: float = 0.01
    most_missed: float = 1


def log_uniform(rng: np.random.Generator, low: float, high: float, count: int) -> np.ndarray:
    """Numbers that give each decade the same weight."""
    return np.exp(rng.uniform(np.log(low), np.log(high), count))
