"""The standard normal density, as a rule on a line needs to know it."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from statmech_jax.bounds.functions import gaussian_exponent

BULK = 9.0  # the weight beyond it is lost in rounding
REACH = 38.0  # the density underflows beyond it, so only what overflows has weight there
UNDAMPED = 12.5  # up to here a function is taken as written
_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def density(z: Array, damping: ArrayLike = 0.0) -> Array:
    """The density, times exp(damping)."""
    return jnp.exp(damping - z * z / 2) / math.sqrt(2 * math.pi)


def log_most(centre: Array, radius: ArrayLike) -> Array:
    """The logarithm of its largest modulus on a complex disc."""
    return gaussian_exponent(centre, jnp.asarray(radius)) - _LOG_ROOT_2PI


def log_beyond(z: Array) -> Array:
    """A bound of the logarithm of the weight beyond a place in the tail."""
    return -z * z / 2 - math.log(BULK) - _LOG_ROOT_2PI


def polynomials(z: Array, order: int) -> list[Array]:
    """Hermite's He_0(z) to He_order(z), which give its derivatives in the mean."""
    he = [jnp.ones_like(z), z]
    for k in range(1, order):
        he.append(z * he[k] - k * he[k - 1])
    return he[: order + 1]
