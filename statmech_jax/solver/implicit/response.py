"""How a state responds to a force: the linear algebra that both ways of differentiating share."""

from collections.abc import Callable
from itertools import permutations

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, PyTree

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.problem import Problem, Values
from statmech_jax.solver.chart import Frame, PerScalar
from statmech_jax.solver.local.elimination import Matrix, eliminate, substitute
from statmech_jax.solver.states import Constraint

DIFFERENTIABLE = (1e-40, 1e40)  # positions at which the derivatives of a logarithm are finite
LONGEST_CHAIN = 8  # of couplings along which a zero curvature spreads in a large system

Flags = Bool[Array, "scalars *lanes"]


def derivative_level(problem: Problem, level: Array) -> Array:
    """Each derivative sharpens an integrand, so it gets a finer rule than the state needed."""
    return (level + 1).clip(max=problem.averages.max_level)


def derivative_position(r: Array, end: Array, constraint: Array, frame: Frame) -> Array:
    """Where to differentiate: off an end by enough for its derivatives to be finite and clean."""
    xp = namespace(r)
    bound = xp.where(end < 0, frame.search_low, frame.search_high)
    at_end = xp.where(constraint == Constraint.FREE, bound, xp.clip(r, *DIFFERENTIABLE))
    return xp.where(end == 0, r, at_end)


def respond(hessian: Matrix, force: PerScalar, constraint: PerScalar) -> tuple[PerScalar, Flags]:
    """The step in v that cancels `force`, and the variables that have no derivative."""
    xp, singular = namespace(hessian, force), _singular(hessian, constraint)
    free = (constraint == Constraint.FREE) & ~singular
    force = xp.where(free, force, 0)
    if xp is jnp and not isinstance(hessian, list):
        # Reverse mode through the loops of a large elimination would store every stage.
        matrix = jnp.where(free[:, None] & free, hessian, jnp.eye(len(free)))
        scale = jax.lax.stop_gradient(jnp.abs(jnp.diag(matrix)) ** -0.5)
        scale = jnp.where(jnp.isfinite(scale), scale, 1)
        return -scale * jnp.linalg.solve(scale[:, None] * matrix * scale, scale * force), singular

    def pivoting(i: int, slope: Array, pivot: Array, _: Array) -> tuple[Array, Array]:
        inverse = xp.where(free[i], 1 / xp.where(free[i], pivot, 1), 0)
        return inverse, -inverse * xp.where(free[i], slope, 0)

    step = substitute(*eliminate(force, hessian, pivoting))
    return xp.where(free, step, 0), singular


def _singular(hessian: Matrix, constraint: PerScalar) -> Flags:
    """The critical variables, and the free ones that the Hessian links to them."""
    free, singular = constraint == Constraint.FREE, constraint == Constraint.CRITICAL
    if not isinstance(hessian, list):
        for _ in range(min(len(free) - 1, LONGEST_CHAIN)):
            singular = singular | (free & ((hessian != 0) & singular).any(1))
        return singular
    flags = list(singular)
    for _ in hessian[1:]:
        for i, j in permutations(range(len(hessian)), 2):
            flags[i] = flags[i] | (free[i] & (hessian[max(i, j)][min(i, j)] != 0) & flags[j])
    return namespace(flags).stack(flags)


def push(
    function: Callable[[Values], PyTree], params: Values, dots: Values
) -> tuple[PyTree, PyTree]:
    """`jvp` in those of `params` that have a tangent."""
    moving = {name: params[name] for name in dots}
    return jax.jvp(lambda moving: function(params | moving), (moving,), (dots,))


def perturbed(dots: Values) -> Values:
    """The tangents that are not symbolic zeros. A control without one may be infinite."""
    inexact = lambda dot: not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    return {name: dot for name, dot in dots.items() if inexact(dot)}
