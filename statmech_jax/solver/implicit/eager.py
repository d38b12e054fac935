"""First derivatives at concrete controls, with the Hessian that the search has compiled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.blocks import set_rows, take_rows
from statmech_jax._jax.derivatives import gated
from statmech_jax._jax.programs import simplified
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import has_state
from statmech_jax.solver.chart import PerScalar, join, place, split
from statmech_jax.solver.implicit.response import derivative_level, derivative_position, respond
from statmech_jax.solver.landscape import Landscape, lanes_first, lanes_last, residual_at
from statmech_jax.solver.results import outputs
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.states import State


def eager_tangents(
    problem: Problem, varying: Values, shared: Values, found: Equilibria, dots: Values
) -> tuple[Array, Values]:
    """The tangents of f and of the values, for tangents `dots` of scalar controls.

    No variable may be critical.
    """
    varying, shared, found = jax.tree.map(np.asarray, (varying, shared, found))
    levels, results = (
        derivative_level(problem, found.level),
        (found.results.f, found.results.values),
    )
    slopes = {name: jax.tree.map(lambda a: np.full_like(a, np.nan), results) for name in dots}
    for level in np.unique(levels[has_state(found.status)]):
        points = np.flatnonzero((levels == level) & has_state(found.status))
        controls, quadrature = take_rows(varying, points), QuadratureLevel(level, np.int32(0))
        landscape = Landscape(problem, lanes_last(controls), shared | problem.constants, quadrature)
        with np.errstate(all="ignore"):
            part = _slopes(landscape, take_rows(found.state, points).states, [*dots])
        set_rows(slopes, points, lanes_first(part))
    terms = [jax.tree.map(partial(_times, dot=dot), slopes[name]) for name, dot in dots.items()]
    return jax.tree.map(lambda first, *others: sum(others, first), *terms)


def _slopes(
    landscape: Landscape, state: State, names: list[str]
) -> dict[str, tuple[Array, Values]]:
    """The derivatives of f and of the values in each of some controls."""
    r = derivative_position(state.r, state.end, state.constraint, landscape.frame(state.r))
    problem, hessian = landscape.problem, landscape.expansion(r).hessian

    def along(name: str, among: list[str]) -> tuple[Array, Values]:
        unit = {other: np.full(r.shape[-1], float(other == name)) for other in among}
        force, (f, _) = landscape.map(_changes, r, np.zeros_like(r), unit)
        step, _ = respond(problem.sense, hessian, force, state.constraint)
        total, values = landscape.map(_changes, r, np.asarray(step), unit)[1]
        return total if problem.is_equations else f, values

    # One kernel serves all controls, unless an infinite slope in one spoils those in the others.
    found = {name: along(name, names) for name in names}
    if len(names) > 1 and any(np.isnan(slope).any() for slope in jax.tree.leaves(found)):
        return {name: along(name, [name]) for name in names}
    return found


def _changes(
    problem: Problem,
    params: Values,
    quadrature: QuadratureLevel,
    r: PerScalar,
    step: PerScalar,
    dots: Values,
) -> tuple[PerScalar, tuple[Array, Values]]:
    """The tangents of the gradient, of f and of the values at one point."""

    def at(v: Values, moving: Values) -> tuple[Array, tuple[Array, Values]]:
        given = params | moving
        found = outputs(problem, place(problem, split(problem, r), given, v), given, quadrature)
        return found[0], found

    def equations(v: Values, moving: Values) -> tuple[Values, tuple[Array, Values]]:
        own = residual_at(problem, params | moving, quadrature, split(problem, r), join(problem, v))
        return split(problem, own[0]), at(v, moving)[1]

    here = split(problem, np.zeros(problem.size)), {name: params[name] for name in dots}
    if problem.is_equations:
        gradient = simplified(equations, *here)
    else:
        gradient = jax.grad(simplified(at, *here), has_aux=True)
    force, changes = jax.jvp(gradient, here, (split(problem, step), dots))[1]
    return join(problem, force), changes


def _times(slope: np.ndarray, dot: Array) -> Array:
    """`slope * dot`, where a slope that is not finite counts only for those who ask for it."""
    dot = jnp.expand_dims(dot, range(1, slope.ndim)) if jnp.ndim(dot) else dot
    if (finite := np.isfinite(slope)).all():
        return slope * dot
    spread = jnp.broadcast_to(dot, slope.shape)
    return jnp.where(
        finite, np.where(finite, slope, 0) * dot, gated(np.where(finite, 0, slope), spread)
    )
