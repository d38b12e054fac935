"""Derivatives of any order and in any mode, as a program that JAX can transform again."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.blocks import count_rows, map_blocks
from statmech_jax._jax.derivatives import (
    batch_like,
    nan_tangent,
    preserve_custom_jvp,
    unlike,
)
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import has_state
from statmech_jax.solver.chart import PerScalar, domains, frame_at, join, place, split
from statmech_jax.solver.implicit.iterative import respond_iteratively
from statmech_jax.solver.implicit.response import (
    derivative_level,
    derivative_position,
    is_coarse,
    perturbed,
    push,
    respond,
    steep_ends,
)
from statmech_jax.solver.landscape import equations_at, expand, is_unrolled, residual_at
from statmech_jax.solver.results import outputs
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.states import State

NEAREST = 1e-150  # the least position at which the second derivative of a power is finite
NUMBERS = 2**20  # in the largest array of one block of points


def traced_tangents(
    problem: Problem,
    varying: Values,
    shared: Values,
    found: Equilibria,
    dots: Values,
    shared_dots: Values,
) -> tuple[Array, Values]:
    """The tangents at all points: in blocks if need be, which reverse mode computes again."""

    def point(varying: Values, dots: Values, found: Equilibria) -> tuple[Array, Values]:
        quadrature = QuadratureLevel(
            derivative_level(problem, found.level), jnp.zeros_like(found.level)
        )
        return _tangents(problem, varying | shared, quadrature, found, dots | shared_dots)

    inputs, count = (varying, dots, found), count_rows(found)
    blocks = -(-count // max(NUMBERS // problem.width, 1))
    if blocks <= 1:
        return jax.vmap(point)(*inputs)
    return map_blocks(
        jax.checkpoint(lambda part: jax.vmap(point)(*part)), inputs, -(-count // blocks)
    )


def _tangents(
    problem: Problem, given: Values, quadrature: QuadratureLevel, found: Equilibria, dots: Values
) -> tuple[Array, Values]:
    """The tangents of f and of the values at one point."""
    state, bad = found.state.states, ~has_state(found.status)
    # Whatever NaN arises at a bad point stops here on its way back to the controls.
    params = {
        n: p if n in problem.constants else jnp.where(bad, jax.lax.stop_gradient(p), p)
        for n, p in given.items()
    }
    masked = {n: jnp.where(bad, 0, dot) for n, dot in dots.items()}
    r = _position(problem, state, jax.lax.stop_gradient(params))
    at = lambda v, params: outputs(problem, place(problem, r, params, v), params, quadrature)
    # Exactly on a steep end a zero tangent meets an infinite slope, so that is the last resort.
    steep = steep_ends(state, found.results.steepness)
    nearest = jnp.where(steep < 0, NEAREST, jnp.where(steep > 0, 1 / NEAREST, join(problem, r)))
    nearest, ends = split(problem, nearest), split(problem, steep * is_coarse(state.r))
    on_ends = lambda v, p: outputs(problem, place(problem, nearest, p, v, ends), p, quadrature)

    shift = _shifter(problem)
    v, v_dot = push(lambda p: shift(p, r, state.constraint, quadrature), params, masked)
    direct = push(lambda p: on_ends(v, p), params, masked)[1]
    indirect = jax.jvp(lambda v: at(v, params), (v,), (v_dot,))[1]
    f, values = jax.tree.map(jnp.add, direct, indirect)
    if not problem.is_equations:
        # f is stationary in v, so its derivative exists even where that of v does not.
        f = direct[0]

    taint = push(lambda p: nan_tangent(bad, {n: p[n] for n in dots}), given, dots)[1]
    leaves, tree = jax.tree.flatten((f, values))
    return tree.unflatten(jnp.where(bad, 0, a) + unlike(k) * taint for k, a in enumerate(leaves))


def _position(problem: Problem, state: State, params: Values) -> Values:
    r, end, constraint = (split(problem, field) for field in (state.r, state.end, state.constraint))
    frames = {name: frame_at(r[name], *ends) for name, ends in domains(problem, r, params).items()}
    return {n: derivative_position(r[n], end[n], constraint[n], frames[n]) for n in r}


def _shifter(problem: Problem) -> Callable[..., Values]:
    """The local coordinates of a state as a function of the controls: zero, with derivatives."""

    @jax.custom_jvp
    def shift(
        params: Values, r: Values, constraint: PerScalar, quadrature: QuadratureLevel
    ) -> Values:
        return {name: batch_like(jnp.zeros_like(own), params, r) for name, own in r.items()}

    def rule(primals: PyTree, dots: PyTree) -> tuple[Values, Values]:
        params, r, constraint, quadrature = primals
        v, moving = preserve_custom_jvp(shift)(*primals), perturbed(dots[0])

        def gradient(params: Values) -> Values:
            if problem.is_equations:
                own = residual_at(problem, params, quadrature, r, join(problem, v))[0]
                return split(problem, own)
            energy = lambda v: problem.evaluate(place(problem, r, params, v), params, quadrature)[0]
            return jax.grad(energy)(v)

        force = push(gradient, params, moving)[1]
        if is_unrolled(problem):
            force = [force[name] for name in problem.variables]
            named = lambda scalars: dict(zip(problem.variables, scalars, strict=True))
        else:
            force = join(problem, force)
            named = lambda scalars: split(problem, jnp.asarray(scalars))
        if problem.is_matrix_free:
            equations = lambda v: equations_at(problem, params, quadrature, r, v)[0]
            times = jax.linearize(equations, join(problem, v))[1]
            found = respond_iteratively(problem, times, jnp.asarray(force), constraint)
        else:
            hessian = expand(problem, params, quadrature, r, v).hessian
            found = respond(problem.sense, hessian, force, constraint)
        step, singular = map(named, found)
        taint = lambda p: {
            n: nan_tangent(bad, {k: p[k] for k in moving}) for n, bad in singular.items()
        }
        return v, jax.tree.map(jnp.add, step, push(taint, params, moving)[1])

    shift.defjvp(rule, symbolic_zeros=True)
    return preserve_custom_jvp(shift)
