"""The global error of a path: local errors, carried along by the variational equation.

A step adds its own error to a vector δ, the *drift*, which then moves as a small perturbation of
the path does. So it grows where the path leaves a plateau, and fades where the path settles.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.paths.flow import Flow, Vector

NONLINEAR = 0.01  # a drift, over the size of its unknown, that may have changed the path's fate
ROUNDING_ULPS = 4  # of the size of an unknown: the least error of a value
DOMAIN_ERRORS = 4  # a value may lie outside its domain by so many errors


class Drift(NamedTuple):
    """The error of a path so far.

    Attributes:
        vector: δ.
        size: For each scalar, the largest magnitude that its unknown has had. The tolerance is
            relative to it.
        is_lost: Whether δ has been too large to be linear. The error is infinite from then on.
    """

    vector: Vector
    size: Vector
    is_lost: Array

    @staticmethod
    def at_start(flow: Flow, x: Vector) -> "Drift":
        """No error yet. An unknown that starts from 0 takes its size from the others, up to 1."""
        size = flow.sizes(x)
        other = jnp.where(size.max() > 0, jnp.minimum(size.max(), 1), 1)
        return Drift(jnp.zeros_like(x), jnp.where(size > 0, size, other), jnp.array(False))

    def after(self, flow: Flow, carried: Vector, x: Vector, has_moved: Array) -> "Drift":
        """The drift at `x`, the end of a step that has taken δ to `carried`.

        Rounding is added in the direction in which δ already points, so that it never cancels, and
        with unequal weights, so that it breaks every symmetry.
        """
        weights = (0.5 + np.arange(1, len(x) + 1) ** 2 * 0.5**0.5 % 1) / 2
        vector = carried + jnp.where(has_moved, jnp.copysign(EPS * weights * x, carried), 0)
        size = jnp.maximum(self.size, flow.sizes(x))
        is_lost = self.is_lost | ~(abs(vector) <= NONLINEAR * size).all()
        return Drift(jnp.where(is_lost, 0, vector), size, is_lost)

    @property
    def error(self) -> Vector:
        """The absolute error of each scalar."""
        return jnp.where(self.is_lost, jnp.inf, abs(self.vector) + ROUNDING_ULPS * EPS * self.size)


def slack(error: Vector, size: Vector, tolerance: Array) -> Vector:
    """How far outside its domain a value may lie and still count as inside."""
    return jnp.maximum(DOMAIN_ERRORS * jnp.minimum(error, NONLINEAR * size), tolerance * size)


def drift_motion(
    flow: Flow, t: Array, x: Vector, drift: Vector, params: Values, rule: QuadratureLevel
) -> Vector:
    """Jδ. An infinite slope, as that of √x at 0, counts as none."""
    change = jax.jvp(lambda x: flow.motion(t, x, params, rule), (x,), (drift,))[1]
    return jnp.where(jnp.isfinite(change), change, 0)
