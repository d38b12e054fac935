"""What a state shows: its order parameters, observables and errors, at one point."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.solver.chart import place, split
from statmech_jax.solver.states import State


class Results(NamedTuple):
    """f, the values that a solution shows, and the largest error of those that are its state."""

    f: Array
    values: Values
    error: Array


def state_names(problem: Problem) -> tuple[str, ...]:
    """The results that `initial=` and `.error` speak of."""
    reparametrization = problem.model.reparametrization
    return reparametrization.state if reparametrization else tuple(problem.variables)


def shown(problem: Problem, x: Values, observables: Values) -> Values:
    """The results by name, with the observables that a reparametrization shows in other ways."""
    reparametrization = problem.model.reparametrization
    private = (
        [name for name in (reparametrization.free_energy, reparametrization.boundary) if name]
        if reparametrization
        else []
    )
    return {name: {**x, **observables}[name] for name in (*problem.results, *private)}


def variables(problem: Problem, state: State, params: Values) -> Values:
    """The working variables, exactly on their ends."""
    r, end = split(problem, state.r), split(problem, state.end)
    exact, near = place(problem, r, params, end=end)[0], place(problem, r, params)[0]
    fill = lambda a, b: jnp.where(state.exists, jnp.where(jnp.isnan(a), b, a), jnp.nan)
    return jax.tree.map(fill, exact, near)


def measure(
    problem: Problem,
    state: State,
    params: Values,
    quadrature: QuadratureLevel,
    on_ends: Array | None = None,
) -> Results:
    """The results of a state: at its walls, or where `on_ends`, exactly on its ends."""
    r = split(problem, state.r)
    end = None if on_ends is None else split(problem, jnp.where(on_ends, state.end, 0))

    def at(v: Array) -> tuple[Values, tuple[Array, Values]]:
        x = place(problem, r, params, split(problem, v), end)[0]
        f, observables = problem.evaluate(x, params, quadrature)
        named = {name: {**x, **observables}[name] for name in state_names(problem)}
        return named, (f, shown(problem, x, observables))

    zero = jnp.zeros(problem.size)
    if problem.model.reparametrization:
        slopes, (f, values) = jax.jacfwd(at, has_aux=True)(zero)
        errors = [_finite(jnp.abs(s) * state.error).sum(-1).max() for s in slopes.values()]
        names = (name for name in state_names(problem) if name in values)
        errors += [EPS * _finite(jnp.abs(values[name])).max() for name in names]
    else:
        f, values = at(zero)[1]
        frames = place(problem, r, params)[1]
        errors = [jnp.max(frames[n].unit * e) for n, e in split(problem, state.error).items()]
    return Results(f, values, reduce(jnp.maximum, errors))


def _finite(value: Array) -> Array:
    return jnp.where(jnp.isfinite(value), value, 0)
