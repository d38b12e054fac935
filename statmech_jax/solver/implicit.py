"""Derivatives of an equilibrium, to any order, from the implicit function theorem."""

import math
from collections.abc import Callable
from itertools import permutations
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from statmech_jax._jax.derivatives import batch_like, nan_tangent, preserve_custom_jvp
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, join, place, split, stacked, unstacked
from statmech_jax.solver.dispatch import Located, shapes_at_point
from statmech_jax.solver.elimination import eliminate, substitute
from statmech_jax.solver.landscape import expand
from statmech_jax.solver.program import width
from statmech_jax.solver.results import shown
from statmech_jax.solver.search import Request
from statmech_jax.solver.states import Hold, State

NUMBERS = 2**20  # in the largest array of one block of points


def differentiable(problem: Problem, request: Request, located: Located) -> tuple[Array, Values]:
    """f and the results of `located`, as functions of the request's controls."""
    block = max(NUMBERS // width(problem, shapes_at_point(request)), 1)
    attach = problem.cached("attach", lambda: _attacher(problem, block))
    return preserve_custom_jvp(attach)(request.varying, request.shared, located)


def _attacher(problem: Problem, block: int) -> Callable[..., Any]:
    @jax.custom_jvp
    def attach(varying: Values, shared: Values, located: Located) -> tuple[Array, Values]:
        return located.results.f, located.results.values

    @jax.jit
    def tangents(varying: Values, shared: Values, located: Located, dots: Any) -> Any:
        def point(varying: Values, varying_dots: Values, *found: Array) -> Any:
            return _tangents(problem, varying | shared, varying_dots | dots[1], *found)

        return _map(point, (varying, dots[0], located.status, located.state, located.level), block)

    def rule(primals: Any, dots: Any) -> tuple[Any, Any]:
        # A control that is not perturbed may be infinite, so its zero tangent stays symbolic.
        moving = [_perturbed(part) for part in dots[:2]]
        return preserve_custom_jvp(attach)(*primals), tangents(*primals, moving)

    attach.defjvp(rule, symbolic_zeros=True)
    return attach


def _perturbed(dots: Values) -> Values:
    inexact = lambda dot: not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    return {name: dot for name, dot in dots.items() if inexact(dot)}


def _map(function: Callable[..., Any], inputs: Any, block: int) -> Any:
    """`vmap`, in blocks if need be, whose intermediate values are not kept for reverse mode."""
    count = len(jax.tree.leaves(inputs)[-1])
    if count <= block:
        return jax.vmap(function)(*inputs)
    blocks = math.ceil(count / block)
    size = math.ceil(count / blocks)

    def fold(value: Array) -> Array:
        padded = jnp.concatenate([value, value[: blocks * size - count]])
        return padded.reshape(blocks, size, *value.shape[1:])

    one = jax.checkpoint(lambda part: jax.vmap(function)(*part))
    parts = jax.lax.map(one, jax.tree.map(fold, inputs))
    return jax.tree.map(lambda a: a.reshape(blocks * size, *a.shape[2:])[:count], parts)


def _tangents(
    problem: Problem, given: Values, dots: Values, status: Array, row: Array, level: Array
) -> tuple[Array, Values]:
    """The tangents of f and of the results at one point."""
    state, bad = State.unpacked(row), status >= Status.FAILED
    # Whatever NaN arises at a bad point stops here on its way back to the controls.
    params = {n: jnp.where(bad, jax.lax.stop_gradient(p), p) for n, p in given.items()}
    masked = {n: jnp.where(bad, 0, dot) for n, dot in dots.items()}
    # Each derivative sharpens an integrand, so it gets a finer rule than the state needed.
    quadrature = QuadratureLevel(
        jnp.minimum(level + 1, problem.averages.max_level), jnp.zeros_like(level)
    )
    # Each variable keeps an array of its own, since XLA is slow at joining and cutting them.
    r, hold = _position(problem, state, jax.lax.stop_gradient(params)), split(problem, state.hold)

    def outputs(v: Values, params: Values) -> tuple[Array, Values]:
        x = place(problem, r, params, v)[0]
        f, observables = problem.evaluate(x, params, quadrature)
        return f, shown(problem, x, observables)

    shift = _shifter(problem)
    v, v_dot = _push(lambda p: shift(p, r, hold, quadrature), params, masked)
    moving = {n: params[n] for n in masked}
    results = lambda v, p: outputs(v, params | p)[1]
    values = jax.jvp(results, (v, moving), (v_dot, masked))[1]
    # f is stationary in v, so its derivative exists even where that of v does not.
    f = _push(lambda p: outputs(v, p)[0], params, masked)[1]

    taint = _push(lambda p: nan_tangent(bad, {n: p[n] for n in dots}), given, dots)[1]
    leaves, tree = jax.tree.flatten((f, values))
    return tree.unflatten(
        jnp.where(bad, 0, a) + (k + 2) ** 0.3 * taint for k, a in enumerate(leaves)
    )


def _push(function: Callable[[Values], Any], params: Values, dots: Values) -> tuple[Any, Any]:
    """`jvp` in those of `params` that have a tangent."""
    return jax.jvp(
        lambda moving: function(params | moving), ({n: params[n] for n in dots},), (dots,)
    )


def _position(problem: Problem, state: State, params: Values) -> Values:
    """Where to differentiate: off an end by enough for its derivatives to be finite and clean."""
    r, end, hold = (split(problem, field) for field in (state.r, state.end, state.hold))

    def one(name: str, frame: Frame) -> Array:
        wall = jnp.where(end[name] < 0, frame.shallow_low, frame.shallow_high)
        at_end = jnp.where(hold[name] == Hold.FREE, wall, jnp.clip(r[name], 1e-40, 1e40))
        return jnp.where(end[name] == 0, r[name], at_end)

    return {name: one(name, frame) for name, frame in place(problem, r, params)[1].items()}


def _shifter(problem: Problem) -> Callable[..., Values]:
    """The local coordinates of a state as a function of the controls: zero, with derivatives."""

    @jax.custom_jvp
    def shift(params: Values, r: Values, hold: Values, quadrature: QuadratureLevel) -> Values:
        return {name: batch_like(jnp.zeros_like(own), params, r) for name, own in r.items()}

    def rule(primals: Any, dots: Any) -> tuple[Values, Values]:
        params, r, hold, quadrature = primals
        v, moving = preserve_custom_jvp(shift)(*primals), _perturbed(dots[0])

        def gradient(params: Values) -> Values:
            energy = lambda v: problem.evaluate(
                place(problem, r, params, v)[0], params, quadrature
            )[0]
            return jax.grad(energy)(v)

        hessian = expand(problem, r, v, params, quadrature)[2]
        respond: Any = _respond_unrolled if isinstance(hessian, list) else _respond
        step, singular = respond(problem, hessian, _push(gradient, params, moving)[1], hold)
        taint = lambda p: {
            n: nan_tangent(bad, {k: p[k] for k in moving}) for n, bad in singular.items()
        }
        return v, jax.tree.map(jnp.add, step, _push(taint, params, moving)[1])

    shift.defjvp(rule, symbolic_zeros=True)
    return preserve_custom_jvp(shift)


def _respond(problem: Problem, hessian: Any, force: Values, hold: Values) -> tuple[Values, Values]:
    """The step that cancels `force` in the free variables, and the mask of the singular ones.

    Those are the critical variables, and the free ones that the Hessian links to them.
    """
    free, singular = (join(problem, hold) == kind for kind in (Hold.FREE, Hold.CRITICAL))
    for _ in range(min(len(free) - 1, 8)):
        singular |= free & jnp.any((hessian != 0) & singular, 1)
    free &= ~singular
    # Reverse mode through the loops of a large elimination would store every stage.
    matrix = jnp.where(free[:, None] & free, hessian, jnp.eye(len(free)))
    scale = jax.lax.stop_gradient(jnp.abs(jnp.diag(matrix)) ** -0.5)
    scale = jnp.where(jnp.isfinite(scale), scale, 1)
    pull = scale * jnp.where(free, join(problem, force), 0)
    step = -scale * jnp.linalg.solve(scale[:, None] * matrix * scale, pull)
    return split(problem, step), split(problem, singular)


def _respond_unrolled(
    problem: Problem, hessian: list[Any], force: Values, hold: Values
) -> tuple[Values, Values]:
    """`_respond` for a small system."""
    holds, scalars = unstacked(problem, hold), range(problem.size)
    singular = [own == Hold.CRITICAL for own in holds]
    for _ in scalars[1:]:
        for i, j in permutations(scalars, 2):
            singular[i] |= (
                (holds[i] == Hold.FREE) & (hessian[max(i, j)][min(i, j)] != 0) & singular[j]
            )

    def pivoting(i: int, slope: Array, pivot: Array, _: Array) -> tuple[Array, Array]:
        free = (holds[i] == Hold.FREE) & ~singular[i]
        inverse = jnp.where(free, 1 / jnp.where(free, pivot, 1), 0)
        return inverse, -inverse * jnp.where(free, slope, 0)

    held = lambda own, slope: jnp.where(own == Hold.FREE, slope, 0)
    step = substitute(
        *eliminate(list(map(held, holds, unstacked(problem, force))), hessian, pivoting)
    )
    return stacked(problem, step), stacked(problem, singular)
