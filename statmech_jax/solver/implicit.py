"""Derivatives of an equilibrium, to any order, from the implicit function theorem."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import Effort
from statmech_jax.core.sealing import sealed
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import join, place, split
from statmech_jax.solver.dispatch import Located, shapes_at_point
from statmech_jax.solver.elimination import eliminate, substitute
from statmech_jax.solver.landscape import expand
from statmech_jax.solver.poison import batched_zero, poison
from statmech_jax.solver.program import width
from statmech_jax.solver.results import shown
from statmech_jax.solver.search import Request
from statmech_jax.solver.states import Hold, State

NUMBERS = 2**20  # in the largest array of one block of points


def differentiable(problem: Problem, request: Request, located: Located) -> tuple[Array, Values]:
    """f and the results of `located`, as functions of the request's controls."""
    block = max(NUMBERS // width(problem, shapes_at_point(request)), 1)
    attach = problem.cached("attach", lambda: _attacher(problem, block))
    return sealed(attach)(request.varying, request.shared, located)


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
        return sealed(attach)(*primals), tangents(*primals, moving)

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
    effort = Effort(jnp.minimum(level + 1, problem.demand.max_level), jnp.zeros_like(level))
    r = _position(problem, state, jax.lax.stop_gradient(params))

    def outputs(v: Array, params: Values) -> tuple[Array, Values]:
        x = place(problem, split(problem, r), params, split(problem, v))[0]
        f, observables = problem.evaluate(x, params, effort)
        return f, shown(problem, x, observables)

    shift = _shifter(problem)
    v, v_dot = _push(lambda p: shift(p, r, state.hold, effort), params, masked)
    moving = {n: params[n] for n in masked}
    results = lambda v, p: outputs(v, params | p)[1]
    values = jax.jvp(results, (v, moving), (v_dot, masked))[1]
    # f is stationary in v, so its derivative exists even where that of v does not.
    f = _push(lambda p: outputs(v, p)[0], params, masked)[1]

    taint = _push(lambda p: poison(bad, {n: p[n] for n in dots}), given, dots)[1]
    leaves, tree = jax.tree.flatten((f, values))
    return tree.unflatten(
        jnp.where(bad, 0, a) + (k + 2) ** 0.3 * taint for k, a in enumerate(leaves)
    )


def _push(function: Callable[[Values], Any], params: Values, dots: Values) -> tuple[Any, Any]:
    """`jvp` in those of `params` that have a tangent."""
    return jax.jvp(
        lambda moving: function(params | moving), ({n: params[n] for n in dots},), (dots,)
    )


def _position(problem: Problem, state: State, params: Values) -> Array:
    """Where to differentiate: off an end by enough for its derivatives to be finite and clean."""
    frames = place(problem, split(problem, state.r), params)[1]
    low = join(problem, {n: frame.shallow_low for n, frame in frames.items()})
    high = join(problem, {n: frame.shallow_high for n, frame in frames.items()})
    wall = jnp.where(state.end < 0, low, high)
    at_end = jnp.where(state.hold == Hold.FREE, wall, jnp.clip(state.r, 1e-40, 1e40))
    return jnp.where(state.end == 0, state.r, at_end)


def _shifter(problem: Problem) -> Callable[..., Array]:
    """The local coordinates of a state as a function of the controls: zero, with derivatives."""

    @jax.custom_jvp
    def shift(params: Values, r: Array, hold: Array, effort: Effort) -> Array:
        return jnp.zeros_like(r) + batched_zero((params, r))

    def rule(primals: Any, dots: Any) -> tuple[Array, Array]:
        params, flat, hold, effort = primals
        v, moving, r = sealed(shift)(*primals), _perturbed(dots[0]), split(problem, flat)

        def gradient(params: Values) -> Array:
            x = lambda v: place(problem, r, params, split(problem, v))[0]
            return jax.grad(lambda v: problem.evaluate(x(v), params, effort)[0])(v)

        hessian = expand(problem, r, split(problem, v), params, effort)[2]
        force = jnp.where(hold == Hold.FREE, _push(gradient, params, moving)[1], 0)
        singular = _coupled(jax.lax.stop_gradient(hessian), hold)
        taint = _push(lambda p: poison(singular, {n: p[n] for n in moving}), params, moving)[1]
        return v, _solve(hessian, force, (hold == Hold.FREE) & ~singular) + taint

    shift.defjvp(rule, symbolic_zeros=True)
    return sealed(shift)


def _solve(hessian: Any, force: Array, free: Array) -> Array:
    """The step that cancels `force` in the free variables."""

    def pivoting(i: Any, slope: Array, pivot: Array, _: Array) -> tuple[Array, Array]:
        inverse = jnp.where(free[i], 1 / jnp.where(free[i], pivot, 1), 0)
        return inverse, -inverse * jnp.where(free[i], slope, 0)

    if isinstance(hessian, list):
        return jnp.stack(substitute(*eliminate(list(force), hessian, pivoting)))
    # Reverse mode through the loops of a large elimination would store every stage.
    matrix = jnp.where(free[:, None] & free, hessian, jnp.eye(len(free)))
    scale = jax.lax.stop_gradient(jnp.abs(jnp.diag(matrix)) ** -0.5)
    scale = jnp.where(jnp.isfinite(scale), scale, 1)
    return -scale * jnp.linalg.solve(
        scale[:, None] * matrix * scale, scale * jnp.where(free, force, 0)
    )


def _coupled(hessian: Any, hold: Array) -> Array:
    """The critical variables, and the free ones that the Hessian links to them."""
    if isinstance(hessian, list):
        n = len(hessian)
        hessian = jnp.array([[hessian[max(i, j)][min(i, j)] for j in range(n)] for i in range(n)])
    linked = (hessian != 0) & (hold == Hold.FREE)[:, None]
    singular = hold == Hold.CRITICAL
    for _ in range(min(len(hold) - 1, 8)):
        singular |= jnp.any(linked & singular, 1)
    return singular
