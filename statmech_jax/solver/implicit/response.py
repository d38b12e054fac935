"""How a state responds to a force: the linear algebra that both ways of differentiating share."""

from collections.abc import Callable
from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, PyTree

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.problem import Problem, Values, nesting
from statmech_jax.solver.chart import Frame
from statmech_jax.solver.local.elimination import Matrix, Vector, eliminate, substitute
from statmech_jax.solver.local.pivoted import free_block, solve_pivoted
from statmech_jax.solver.states import Constraint, State, is_free

DIFFERENTIABLE = (1e-40, 1e40)  # positions at which the derivatives of a logarithm are finite
STEEP = (1e-6, 1e-13)  # a `steepness` at a limit bound that `is_coarse`, and at any other
LONGEST_CHAIN = 8  # of couplings along which a zero curvature spreads in a large system

Marks = list[Bool[Array, "*lanes"]] | Bool[Array, "scalars *lanes"]


def derivative_level(problem: Problem, level: Array) -> Array:
    """Each derivative sharpens an integrand, so it gets a finer rule than the state needed."""
    return (level + 1).clip(max=problem.averages.max_level)


def derivative_position(r: Array, end: Array, constraint: Array, frame: Frame) -> Array:
    """Where to differentiate: off an end by enough for its derivatives to be finite and clean."""
    xp = namespace(r)
    bound = xp.where(end < 0, frame.search_low, frame.search_high)
    at_end = xp.where(constraint == Constraint.FREE, bound, xp.clip(r, *DIFFERENTIABLE))
    return xp.where(end == 0, r, at_end)


def steep_ends(state: State, steepness: Array) -> Array:
    """The ends that hold a variable, where no `derivative_position` is close enough to them."""
    least = namespace(state, steepness).where(is_coarse(state.r), *STEEP)
    is_finite = state.error > 0
    return state.end * ((state.constraint == Constraint.ACTIVE) & is_finite & (steepness > least))


def is_coarse(r: Array) -> Array:
    """Whether a limit bound at r lies among the `DIFFERENTIABLE` positions."""
    return (r > DIFFERENTIABLE[0]) & (r < DIFFERENTIABLE[1])


def respond(
    sense: np.ndarray, hessian: Matrix, force: Vector, constraint: Vector
) -> tuple[Vector, Marks]:
    """The step in v that cancels `force`, and the variables that have no derivative.

    Those are the critical ones, and the free ones that the Hessian links to them. A small system
    gives lists, since XLA is slow at joining and cutting arrays. All but a plain extremum need
    pivoting, since an inner curvature may vanish by itself.
    """
    is_nested = len(nesting(sense)) > 1 or not sense.all()
    if isinstance(hessian, list) and not is_nested:
        return _respond_unrolled(hessian, list(force), list(constraint))
    xp = namespace(hessian, force)
    kinds = xp.asarray(constraint)
    free, singular = is_free(kinds), kinds == Constraint.CRITICAL
    linked = free_block(free | singular, hessian) != 0
    for _ in range(min(len(free) - 1, LONGEST_CHAIN)):
        singular |= free & (linked & singular).any(1)
    free &= ~singular
    force, matrix = xp.where(free, xp.asarray(force), 0), free_block(free, hessian)
    if is_nested and (xp is np or isinstance(hessian, list)):
        return -solve_pivoted(matrix, xp.asarray(force)), singular
    if xp is np:
        pivoting = lambda i, slope, pivot, _: _own_response(free[i], slope, pivot)
        return substitute(*eliminate(force, hessian, pivoting)), singular
    # Reverse mode through the loops of a large elimination would store every stage.
    scale = jax.lax.stop_gradient(
        jnp.abs(matrix).max(1) ** -0.5 if is_nested else jnp.abs(jnp.diag(matrix)) ** -0.5
    )
    scale = jnp.where(jnp.isfinite(scale), scale, 1)
    return -scale * jnp.linalg.solve(scale[:, None] * matrix * scale, scale * force), singular


def _own_response(moves: Array, slope: Array, pivot: Array) -> tuple[Array, Array]:
    """The inverse pivot of one scalar, and its own step."""
    xp = namespace(slope, pivot)
    inverse = xp.where(moves, 1 / xp.where(moves, pivot, 1), 0)
    return inverse, -inverse * xp.where(moves, slope, 0)


def _respond_unrolled(
    hessian: list[list[Array]], force: list[Array], constraint: list[Array]
) -> tuple[list[Array], list[Array]]:
    xp, free = namespace(hessian, force), [*map(is_free, constraint)]
    singular, own = [own == Constraint.CRITICAL for own in constraint], list(force)
    for _ in hessian[1:]:
        for i, j in permutations(range(len(hessian)), 2):
            singular[i] = singular[i] | (
                free[i] & (hessian[max(i, j)][min(i, j)] != 0) & singular[j]
            )

    def pivoting(i: int, slope: Array, pivot: Array, _: Array) -> tuple[Array, None]:
        inverse, own[i] = _own_response(free[i] & ~singular[i], slope, pivot)
        return inverse, None

    force = [xp.where(moves, part, 0) for moves, part in zip(free, force, strict=True)]
    return substitute(eliminate(force, hessian, pivoting)[0], own), singular


def push(
    function: Callable[[Values], PyTree], params: Values, dots: Values
) -> tuple[PyTree, PyTree]:
    """`jvp` in those of `params` that have a tangent."""
    moving = {name: params[name] for name in dots}
    return jax.jvp(lambda moving: function(params | moving), (moving,), (dots,))


def perturbed(dots: Values) -> Values:
    """The tangents that are not symbolic zeros. A control without one may be infinite."""
    inexact = lambda dot: (
        not isinstance(dot, SymbolicZero) and jax.typeof(dot).dtype != jax.dtypes.float0
    )
    return {name: dot for name, dot in dots.items() if inexact(dot)}
