"""How a state of many unknowns responds to a force, from products with its matrix alone."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg, gmres

from statmech_jax.core.problem import Problem
from statmech_jax.solver.local.krylov import MOST_PRODUCTS, MOST_VECTORS, Product
from statmech_jax.solver.local.matrix_free import row_sizes
from statmech_jax.solver.states import Constraint, is_free

TOLERANCE, UNSOLVED = 1e-13, 1e-8  # the share of the force that is to be left, and that gives NaN


def respond_iteratively(
    problem: Problem, times: Product, force: Array, constraint: Array
) -> tuple[Array, Array]:
    """`response.respond` at one point. If any variable is critical, none has a derivative."""
    free, sign = is_free(constraint), problem.outer_sense
    among = lambda v: jnp.where(free, sign * times(jnp.where(free, v, 0)), v)
    in_a_lane = lambda v: among(v[:, 0])[:, None]
    sizes = jax.lax.stop_gradient(row_sizes(in_a_lane, jnp.ones((len(free), 1))))[:, 0]

    def solve(matrix: Product, right: Array) -> Array:
        if problem.is_equations:
            cycles = MOST_PRODUCTS // MOST_VECTORS
            settings = {"restart": MOST_VECTORS, "maxiter": cycles, "solve_method": "incremental"}
            found = gmres(matrix, right, tol=TOLERANCE, **settings)[0]
        else:
            jacobi = lambda v: v / sizes
            found = cg(matrix, right, tol=TOLERANCE, maxiter=MOST_PRODUCTS, M=jacobi)[0]
        left = jnp.linalg.norm(matrix(found) - right)
        return jnp.where(left <= UNSOLVED * jnp.linalg.norm(right), found, jnp.nan)

    step = jax.lax.custom_linear_solve(among, jnp.where(free, -sign * force, 0), solve, solve)
    return step, (constraint == Constraint.CRITICAL).any() & (constraint != Constraint.ACTIVE)
