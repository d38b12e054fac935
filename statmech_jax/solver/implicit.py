"""Derivatives of an equilibrium, to any order, from the implicit function theorem."""

from collections.abc import Callable
from functools import partial
from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, PyTree

from statmech_jax._jax.arrays import Array, is_traced
from statmech_jax._jax.blocks import count_rows, map_blocks
from statmech_jax._jax.derivatives import (
    batch_like,
    gated,
    nan_tangent,
    preserve_custom_jvp,
    unlike,
)
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import PerScalar, domains, frame_at, join, place, split
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape, expand, lanes_first, lanes_last
from statmech_jax.solver.local.elimination import Matrix, eliminate, substitute
from statmech_jax.solver.results import outputs
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.states import Constraint, State

NUMBERS = 2**20  # in the largest array of one block of points
FEW_CONTROLS = 4  # up to so many, one forward pass for each is quicker than a reverse pass
FEW_POINTS = 2**14  # up to so many, quickly compiled code is done before optimised code would be
DIFFERENTIABLE = (1e-40, 1e40)  # positions at which the derivatives of a logarithm are finite
LONGEST_CHAIN = 8  # of couplings along which a zero curvature spreads in a large system


def differentiable(problem: Problem, request: Request, found: Equilibria) -> tuple[Array, Values]:
    """f and the values of `found`, as functions of the request's controls."""
    attach = problem.cached(differentiable, lambda: _attacher(problem))
    return attach(request.points.controls, request.shared, found)


def _attacher(problem: Problem) -> Callable[..., tuple[Array, Values]]:
    traced_tangents = jax.jit(partial(_traced_tangents, problem))

    @jax.custom_jvp
    def values(varying: Values, shared: Values, found: Equilibria) -> tuple[Array, Values]:
        return found.results.f, found.results.values

    def attach(varying: Values, shared: Values, found: Equilibria) -> tuple[Array, Values]:
        # Only a trace can hold a loop, and concrete equilibria have come from none.
        return (preserve_custom_jvp(values) if is_traced(found) else values)(varying, shared, found)

    def rule(primals: PyTree, dots: PyTree) -> tuple[PyTree, PyTree]:
        # A control that is not perturbed may be infinite, so its zero tangent stays symbolic.
        varying, shared = _perturbed(dots[0]), _perturbed(dots[1])
        is_scalar = [d.ndim == 1 for d in varying.values()] + [not d.ndim for d in shared.values()]
        is_small = len(is_scalar) <= FEW_CONTROLS and len(primals[2].status) <= FEW_POINTS
        if all(is_scalar) and is_small and not is_traced(primals):
            return attach(*primals), _eager_tangents(problem, *primals, varying | shared)
        return attach(*primals), traced_tangents(*primals, varying, shared)

    values.defjvp(rule, symbolic_zeros=True)
    return attach


def _perturbed(dots: Values) -> Values:
    inexact = lambda dot: not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    return {name: dot for name, dot in dots.items() if inexact(dot)}


def _traced_tangents(
    problem: Problem,
    varying: Values,
    shared: Values,
    found: Equilibria,
    dots: Values,
    shared_dots: Values,
) -> tuple[Array, Values]:
    """The tangents at all points: in blocks if need be, which reverse mode computes again."""

    def point(varying: Values, dots: Values, found: Equilibria) -> tuple[Array, Values]:
        quadrature = QuadratureLevel(_finer(problem, found.level), jnp.zeros_like(found.level))
        state = found.state.states
        return _tangents(
            problem, varying | shared, quadrature, state, found.status, dots | shared_dots
        )

    inputs, count = (varying, dots, found), count_rows(found)
    blocks = -(-count // max(NUMBERS // problem.width, 1))
    if blocks <= 1:
        return jax.vmap(point)(*inputs)
    return map_blocks(
        jax.checkpoint(lambda part: jax.vmap(point)(*part)), inputs, -(-count // blocks)
    )


def _eager_tangents(
    problem: Problem, varying: Values, shared: Values, found: Equilibria, dots: Values
) -> tuple[Array, Values]:
    """First derivatives at concrete controls, from compiled slopes that serve any grid."""
    varying, shared, found = jax.tree.map(np.asarray, (varying, shared, found))
    levels = _finer(problem, found.level)
    total = jax.tree.map(np.zeros_like, (found.results.f, found.results.values))
    for name, dot in dots.items():
        slopes = jax.tree.map(np.zeros_like, (found.results.f, found.results.values))
        for level in np.unique(levels):
            lanes, quadrature = np.flatnonzero(levels == level), QuadratureLevel(level, np.int32(0))
            landscape = Landscape(
                problem, lanes_last(varying), shared | problem.constants, quadrature
            )
            state = jax.tree.map(lambda a, lanes=lanes: a[..., lanes], found.state.states)
            unit = {name: np.ones(len(lanes))}
            part = landscape.take(lanes).map(_tangents, state, found.status[lanes], unit)
            for whole, values in zip(
                jax.tree.leaves(slopes), jax.tree.leaves(lanes_first(part)), strict=True
            ):
                whole[lanes] = values
        total = jax.tree.map(
            lambda before, slope, dot=dot: before + _times(slope, dot), total, slopes
        )
    return total


def _times(slope: np.ndarray, dot: Array) -> Array:
    """`slope * dot`, where a slope that is not finite counts only for those who ask for it."""
    dot = dot.reshape(dot.shape + (1,) * (slope.ndim - dot.ndim)) if dot.ndim else dot
    return (
        slope * dot
        if np.isfinite(slope).all()
        else gated(slope, jnp.broadcast_to(dot, slope.shape))
    )


def _finer(problem: Problem, level: Array) -> Array:
    """Each derivative sharpens an integrand, so it gets a finer rule than the state needed."""
    return (level + 1).clip(max=problem.averages.max_level)


def _tangents(
    problem: Problem,
    given: Values,
    quadrature: QuadratureLevel,
    state: State,
    status: Array,
    dots: Values,
) -> tuple[Array, Values]:
    """The tangents of f and of the values at one point."""
    bad = status >= Status.FAILED
    # Whatever NaN arises at a bad point stops here on its way back to the controls.
    params = {
        n: p if n in problem.constants else jnp.where(bad, jax.lax.stop_gradient(p), p)
        for n, p in given.items()
    }
    masked = {n: jnp.where(bad, 0, dot) for n, dot in dots.items()}
    r = _position(problem, state, jax.lax.stop_gradient(params))
    at = lambda v, params: outputs(problem, place(problem, r, params, v), params, quadrature)

    shift = _shifter(problem)
    v, v_dot = _push(lambda p: shift(p, r, state.constraint, quadrature), params, masked)
    moving = {n: params[n] for n in masked}
    values = jax.jvp(lambda v, p: at(v, params | p)[1], (v, moving), (v_dot, masked))[1]
    # f is stationary in v, so its derivative exists even where that of v does not.
    f = _push(lambda p: at(v, p)[0], params, masked)[1]

    taint = _push(lambda p: nan_tangent(bad, {n: p[n] for n in dots}), given, dots)[1]
    leaves, tree = jax.tree.flatten((f, values))
    return tree.unflatten(jnp.where(bad, 0, a) + unlike(k) * taint for k, a in enumerate(leaves))


def _push(
    function: Callable[[Values], PyTree], params: Values, dots: Values
) -> tuple[PyTree, PyTree]:
    """`jvp` in those of `params` that have a tangent."""
    moving = {name: params[name] for name in dots}
    return jax.jvp(lambda moving: function(params | moving), (moving,), (dots,))


def _position(problem: Problem, state: State, params: Values) -> Values:
    """Where to differentiate: off an end by enough for its derivatives to be finite and clean."""
    r, end, constraint = (split(problem, field) for field in (state.r, state.end, state.constraint))

    def one(name: str, lower: Array, upper: Array) -> Array:
        frame = frame_at(r[name], lower, upper)
        bound = jnp.where(end[name] < 0, frame.search_low, frame.search_high)
        held = jnp.clip(r[name], *DIFFERENTIABLE)
        return jnp.where(
            end[name] == 0, r[name], jnp.where(constraint[name] == Constraint.FREE, bound, held)
        )

    return {name: one(name, *ends) for name, ends in domains(problem, r, params).items()}


def _shifter(problem: Problem) -> Callable[..., Values]:
    """The local coordinates of a state as a function of the controls: zero, with derivatives."""

    @jax.custom_jvp
    def shift(
        params: Values, r: Values, constraint: PerScalar, quadrature: QuadratureLevel
    ) -> Values:
        return {name: batch_like(jnp.zeros_like(own), params, r) for name, own in r.items()}

    def rule(primals: PyTree, dots: PyTree) -> tuple[Values, Values]:
        params, r, constraint, quadrature = primals
        v, moving = preserve_custom_jvp(shift)(*primals), _perturbed(dots[0])

        def gradient(params: Values) -> Values:
            energy = lambda v: problem.evaluate(place(problem, r, params, v), params, quadrature)[0]
            return jax.grad(energy)(v)

        hessian = expand(problem, params, quadrature, r, v).hessian
        singular = _singular(hessian, constraint)
        force = join(problem, _push(gradient, params, moving)[1])
        step = _respond(hessian, force, (constraint == Constraint.FREE) & ~singular)
        taint = lambda p: nan_tangent(singular, {name: p[name] for name in moving})
        return v, split(problem, step + _push(taint, params, moving)[1])

    shift.defjvp(rule, symbolic_zeros=True)
    return preserve_custom_jvp(shift)


def _singular(hessian: Matrix, constraint: PerScalar) -> Bool[Array, " scalars"]:
    """The critical variables, and the free ones that the Hessian links to them."""
    free, singular = constraint == Constraint.FREE, constraint == Constraint.CRITICAL
    if not isinstance(hessian, list):
        for _ in range(min(len(free) - 1, LONGEST_CHAIN)):
            singular |= free & ((hessian != 0) & singular).any(1)
        return singular
    flags = list(singular)
    for _ in hessian[1:]:
        for i, j in permutations(range(len(hessian)), 2):
            flags[i] |= free[i] & (hessian[max(i, j)][min(i, j)] != 0) & flags[j]
    return jnp.stack(flags)


def _respond(hessian: Matrix, force: PerScalar, free: Bool[Array, " scalars"]) -> PerScalar:
    """The step of the free variables that cancels `force`."""
    force = jnp.where(free, force, 0)
    if isinstance(hessian, list):

        def pivoting(i: int, slope: Array, pivot: Array, _: Array) -> tuple[Array, Array]:
            inverse = jnp.where(free[i], 1 / jnp.where(free[i], pivot, 1), 0)
            return inverse, -inverse * jnp.where(free[i], slope, 0)

        return substitute(*eliminate(list(force), hessian, pivoting))
    # Reverse mode through the loops of a large elimination would store every stage.
    matrix = jnp.where(free[:, None] & free, hessian, jnp.eye(len(free)))
    scale = jax.lax.stop_gradient(jnp.abs(jnp.diag(matrix)) ** -0.5)
    scale = jnp.where(jnp.isfinite(scale), scale, 1)
    return -scale * jnp.linalg.solve(scale[:, None] * matrix * scale, scale * force)
