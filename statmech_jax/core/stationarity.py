"""The equations that hold in a state, in any coordinates of the order parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.problem import RESIDUALS, Problem, Values
from statmech_jax.core.refinement import QuadratureLevel


def residual(
    problem: Problem,
    place: Callable[[Array], Values],
    y: Array,
    params: Values,
    quadrature: QuadratureLevel,
) -> tuple[Array, Array]:
    """What stands for the gradient of f in self-consistent equations, and f, at `place(y)`.

    The damped iteration moves `y` against it, as descent does against a gradient. Its Jacobian is
    not symmetric, and at a stable fixed point the eigenvalues have positive real parts.
    """
    f, observables = problem.evaluate(place(y), params, quadrature)
    in_x, entries = problem.entries(observables[RESIDUALS]), lambda y: problem.entries(place(y))
    if problem.has_moving_ends and not problem.is_matrix_free:
        return jnp.linalg.solve(jax.jacfwd(entries)(y), in_x), f
    return in_x / jax.jvp(entries, (y,), (jnp.ones_like(y),))[1], f
