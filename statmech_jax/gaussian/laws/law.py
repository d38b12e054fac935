"""What a law is, and the checks of its parameters."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.arrays import is_traced, without_derivatives
from statmech_jax.core.controls import as_float
from statmech_jax.core.refinement import declare_hazard
from statmech_jax.gaussian.integrate import as_number

Function = Callable[[Array], Any]
_SUMS_TO_ONE = 1e-9


class Law(eqx.Module):
    """The distribution of one variable of `sm.average`. It is a pytree of its parameters."""

    @abstractmethod
    def _average(self, fn: Function) -> Any:
        """That of `fn`, by the rule that the solver or `checked` has chosen."""


def required(
    value: Any, holds: Callable[[Any], Any], fault: Callable[[Any], str], hazard: str
) -> Any:
    """`value`, if a condition holds. If not, it is refused, or is NaN where it is hidden."""
    if is_traced(plain := without_derivatives(value)):
        declare_hazard(f"sm.average is NaN where {hazard}")
        return value * jnp.where(jnp.all(holds(plain)), 1, jnp.nan)
    if not np.all(holds(plain)):
        raise ValueError(fault(plain))
    return value


def parameter(law: Law, name: str, value: Any, limits: str = "[0, inf)") -> Any:
    """One number within its limits, which are 0 or -inf, and inf."""
    where = f"{type(law).__name__}: {name}"
    lower = -np.inf if "-inf" in limits else 0
    above = lambda v: v >= lower if limits[0] == "[" else v > lower
    below = lambda v: v <= np.inf if limits[-1] == "]" else v < np.inf
    return required(
        as_number(where, value),
        lambda v: above(v) & below(v),
        lambda v: f"{where} = {v} is outside its range {limits}.",
        f"{name} of {type(law).__name__} is outside {limits}",
    )


def as_weights(law: Law, weights: Any, count: int, of: str) -> Any:
    """One probability for each of `count` things. By default they are equal."""
    if weights is None:
        return np.full(count, 1 / count)
    where = f"{type(law).__name__}: weights"
    given = as_float(where, weights)
    given = given.reshape(1) if not given.ndim else given
    if given.shape != (count,):
        raise ValueError(f"{where} has shape {given.shape}, but there are {count} {of}.")
    given = required(
        given,
        lambda w: w >= -np.finfo(float).eps,
        lambda w: f"{where} has the entry {w.min()}, which is negative or outside [0, 1].",
        f"a weight of {type(law).__name__} is negative",
    )
    return required(
        given,
        lambda w: abs(w.sum() - 1) <= _SUMS_TO_ONE,
        lambda w: f"{where} sum to {w.sum():.12g}, but must sum to 1.",
        f"the weights of {type(law).__name__} do not sum to 1",
    )


def weighted_sum(weights: Any, values: Any) -> Any:
    """Along the first axis. What has no weight need not have a value."""

    def total(value: Array) -> Array:
        w = jnp.reshape(weights, (-1, *[1] * (value.ndim - 1)))
        if is_traced(weights) or not np.all(weights):
            value = jnp.where((w == 0) & ~jnp.isfinite(value), 0, value)
        return jnp.tensordot(weights, value, 1)

    return jax.tree.map(total, values)
