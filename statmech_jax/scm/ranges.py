"""The ranges of the controls that the committee machines share."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from statmech_jax import Control
from statmech_jax.extend import as_float, is_traced

LOAD = Control(0, reason="the load is a number of examples per weight")
UNITS = Control(1, reason="a student has at least one unit")


def finite_load(alpha: Array) -> Array:
    """alpha must be finite."""
    return jnp.isfinite(alpha)


def finite_load_and_units(alpha: Array, K: Array) -> Array:
    """Both must be finite. For the limit of many units, take K = 1e15."""
    return jnp.isfinite(alpha) & jnp.isfinite(K)


def within(name: str, value: ArrayLike, lower: float, upper: float = math.inf) -> Array:
    """An argument of a plain function. Out of range it is an error, or NaN if it is traced."""
    array = as_float(name, value)
    outside = (array < lower) | (array > upper)
    if not is_traced(array) and outside.any():
        raise ValueError(f"{name} = {array[outside][0]:g} is outside its range [{lower}, {upper}].")
    return jnp.where(outside, jnp.nan, array)
