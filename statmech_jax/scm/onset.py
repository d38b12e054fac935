"""Where the aggregated model specialises."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from statmech_jax.extend import grid_shape, require_float64, with_quadrature_error
from statmech_jax.scm.activations import (
    Activation,
    ActivationLike,
    parameters_of,
    resolve,
    vouched,
)
from statmech_jax.scm.ranges import within


def critical_load(
    K: ArrayLike, M: ArrayLike, activation: ActivationLike = "relu", **parameters: ArrayLike
) -> Array:
    """The alpha at which the aggregated model specialises, in the limit M/N → 0.

    It is [(K − 1)/μ2² + 1/(μ2² + Mμ1²)]/[K(1 − 1/M)], and tends to 2π for ReLU at large K and M.
    It is inf where there is no transition: at K = 1, at M = 1, and if μ2 = 0, as for erf.

    Args:
        K: The number of student units, from 1 to inf.
        M: The number of teacher units, likewise.
        activation: A name or a JAX function, as for the models.
        **parameters: The activation's parameters. They broadcast with K and M.
    """
    require_float64()
    resolved = resolve(activation)
    K, M, values = within("K", K, 1), within("M", M, 1), parameters_of(resolved, parameters)
    named = {"K": K, "M": M, **values}
    grid_shape(named, dict.fromkeys(named, ()))
    return vouched("critical_load", *_critical_load(resolved, K, M, values))


@partial(jax.jit, static_argnums=0)
def _critical_load(
    activation: Activation, K: Array, M: Array, values: dict[str, Array]
) -> tuple[Array, Array]:
    def moments(*one: Array) -> tuple[Array, Array]:
        kernel = activation.kernel(**dict(zip(values, one, strict=True)))
        # Quadrature leaves a rounding error where symmetry makes μ2 vanish.
        odd = kernel.quadratic <= 1e-26 * (kernel.linear + kernel.nonlinear)
        return jnp.asarray(kernel.linear), jnp.where(odd, 0.0, kernel.quadratic)

    def load() -> Array:
        pair = (
            jnp.vectorize(moments)(*jnp.broadcast_arrays(*values.values())) if values else moments()
        )
        linear, quadratic, students, teachers = jnp.broadcast_arrays(*pair, K, M)
        none = (students == 1) | (teachers == 1) | (quadratic == 0)
        quadratic, teachers = jnp.where(none, 1.0, quadratic), jnp.where(none, 2.0, teachers)
        of_sum = 1 / (quadratic + jnp.minimum(teachers, 1e150) * linear)
        finite = ((1 - 1 / students) / quadratic + of_sum / students) / (1 - 1 / teachers)
        return jnp.where(none, jnp.inf, finite)

    return with_quadrature_error(load)
