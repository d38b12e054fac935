"""The theory of Bardeen, Cooper and Schrieffer."""

from functools import cache

import jax.numpy as jnp
from jax import Array

from statmech_jax import Control, Min, Model, Options, integrate, model
from statmech_jax.special import log2cosh


@cache
def bcs() -> Model:
    """A superconductor with the coupling `g`, in units of the Debye energy.

    Below the transition the `gap` solves 1 = g ∫ tanh(E/2T)/E dξ over (0, 1), with E² = ξ² + gap².
    f is convex in gap², so the default is one start.
    """

    @model(gap=Min(0), g=Control(0), T=Control(0), options=Options(starts=1))
    def bcs(gap: Array, g: Array, T: Array) -> Array:
        T = jnp.maximum(T, 1e-100)
        pairs = integrate(lambda xi: log2cosh(jnp.sqrt(xi**2 + gap**2) / (2 * T)), 0, 1)
        return gap**2 / g - 4 * T * pairs

    return bcs
