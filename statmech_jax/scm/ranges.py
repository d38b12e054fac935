"""The ranges of the controls that the committee machines share."""

import jax.numpy as jnp
from jax import Array

from statmech_jax.core.domains import Control

LOAD = Control(0, reason="the load is a number of examples per weight")
UNITS = Control(1, reason="a student has at least one unit")


def finite_load(alpha: Array) -> Array:
    """alpha must be finite."""
    return jnp.isfinite(alpha)


def finite_load_and_units(alpha: Array, K: Array) -> Array:
    """Both must be finite. For the limit of many units, take K = 1e15."""
    return jnp.isfinite(alpha) & jnp.isfinite(K)
