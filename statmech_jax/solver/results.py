"""What a state shows: its order parameters, observables and errors."""

from dataclasses import replace
from functools import reduce
from itertools import starmap

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Shaped

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace, select
from statmech_jax._jax.programs import simplified
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.solver.chart import PerLane, PerScalar, on_bound, place, split
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.states import RESOLVED, State

# A single probe may come close by chance, so a small error is reported as this many times larger.
CAUTION, MOST_CAUTION = 8, 1e-11


class Results(eqx.Module):
    """f, the values that a solution needs, and the errors of those that are its state.

    Attributes:
        steepness: The largest relative change of any between the limit bounds and the ends.
    """

    f: PerLane
    values: Values
    errors: Values
    steepness: PerLane


def no_results(problem: Problem, like: Shaped[Array, " lanes"]) -> Results:
    """Zeros for as many lanes as `like` has."""
    zeros = lambda dims: namespace(like).zeros((*dims, len(like)))
    named = lambda names: {name: zeros(problem.dims[name]) for name in names}
    return Results(zeros(()), named(problem.outputs), named(problem.state), zeros(()))


def outputs(
    problem: Problem, x: Values, params: Values, quadrature: QuadratureLevel
) -> tuple[Array, Values]:
    """f and `problem.outputs` at one point."""
    f, observables = problem.evaluate(x, params, quadrature)
    return f, {name: (x | observables)[name] for name in problem.outputs}


def measure(landscape: Landscape, state: State, wanted: Bool[Array, " lanes"]) -> Results:
    """The results of a state in each lane, with its variables exactly on their ends."""
    xp, at_end = namespace(state), wanted & (state.end != 0).any(0)
    ends = _with_corners(landscape, state)

    # A second turn of a loop, not a second copy of the model to compile.
    def turn(on_ends: Index, near: Results) -> Results:
        new = measure_at(landscape, state, ends * on_ends)
        # A formula may be 0 / 0 at an end, or worse, finite and wrong.
        agrees = (xp.abs(new.f - state.f) <= state.margin) & ~state.is_unbounded
        values = jax.tree.map(lambda a, b: xp.where(xp.isnan(a), b, a), new.values, near.values)
        f, pairs = xp.where(agrees, new.f, state.f), [(values[n], near.values[n]) for n in values]
        changes = agrees * _change(new.f, near.f), *starmap(_change, pairs)
        exact = Results(f, values, near.errors, reduce(xp.maximum, changes))
        return select(on_ends > 0, select(at_end, exact, near), new)

    return fori_loop(0, 1 + at_end.any(), turn, no_results(landscape.problem, state.f))


def _with_corners(landscape: Landscape, state: State) -> PerScalar:
    """The ends of a state, and those to which a constraint ties the variables beside them.

    No force holds such a variable, so it stays unresolved on its search bound. The constraint
    would break if only the others were put on their ends.
    """
    sense = landscape.problem.sense
    if sense.all() or not sense.any():
        return state.end
    frame = landscape.frame(state.r)
    side = on_bound(state.r, frame.search_low, frame.search_high)
    is_tied = (state.end == 0) & (state.error > RESOLVED) & frame.has_finite_end(side)
    return namespace(state).where(is_tied, side, state.end)


def _change(new: Array, old: Array) -> PerLane:
    xp = namespace(new, old)
    change = xp.nan_to_num(abs(new - old) / xp.maximum(1, abs(new)), posinf=0)
    return change.max(tuple(range(change.ndim - 1)), initial=0)


def results_at(landscape: Landscape, r: PerScalar) -> Results:
    """The results at any positions, from the code that `measure` has compiled."""
    return measure_at(landscape, replace(State.none(r), r=r), 0 * r)


def free_energy(landscape: Landscape, r: PerScalar) -> PerLane:
    """f at `r`, from code that is compiled anyway."""
    if landscape.shares_one_kernel(r):
        return landscape.on_ends(r, np.zeros_like(r)).f
    if landscape.problem.has_derived_state:
        return results_at(landscape, r).f
    return landscape.map(_outputs_at, r, 0 * r)[0]


def measure_at(landscape: Landscape, state: State, end: PerScalar) -> Results:
    """The results at the positions of `state`, or on the ends that `end` marks."""
    xp = namespace(state)
    error = xp.maximum(state.error, xp.minimum(CAUTION * state.error, MOST_CAUTION))
    if landscape.problem.has_derived_state:
        return landscape.map(_reparametrized, state.r, error, end)
    errors = split(landscape.problem, landscape.frame(state.r).unit * error)
    if not landscape.shares_one_kernel(state.r):
        f, values = landscape.map(_outputs_at, state.r, end)
    else:
        is_known = np.isfinite(state.f).all() and not np.any(state.end)
        f = state.f if is_known else landscape.on_ends(state.r, end * ~state.is_unbounded).f
        values = landscape.map(_values_at, state.r, end)
    return Results(f, values, errors, xp.zeros_like(f))


def _outputs_at(
    problem: Problem, params: Values, quadrature: QuadratureLevel, r: PerScalar, end: PerScalar
) -> tuple[Array, Values]:
    x = place(problem, split(problem, r), params, end=split(problem, end))
    return outputs(problem, x, params, quadrature)


def _values_at(
    problem: Problem, params: Values, quadrature: QuadratureLevel, r: PerScalar, end: PerScalar
) -> Values:
    return _outputs_at(problem, params, quadrature, r, end)[1]


def _reparametrized(
    problem: Problem,
    params: Values,
    quadrature: QuadratureLevel,
    r: PerScalar,
    error: PerScalar,
    end: PerScalar,
) -> Results:
    """The results at one point, with the error in v carried over to those of `problem.state`."""

    def at(v: Array) -> tuple[Values, tuple[Array, Values]]:
        x = place(problem, split(problem, r), params, split(problem, v), split(problem, end))
        f, observables = problem.evaluate(x, params, quadrature)
        named = x | observables
        return {n: named[n] for n in problem.state}, (f, {n: named[n] for n in problem.outputs})

    zero = np.zeros(problem.size)
    # Apart, so that an average which only f needs is not differentiated.
    slopes, (f, values) = jax.jacfwd(simplified(lambda v: at(v)[0], zero))(zero), at(zero)[1]
    finite = lambda value: jnp.where(jnp.isfinite(value), value, 0)
    errors = {name: finite(jnp.abs(slope) * error).sum(-1) for name, slope in slopes.items()}
    for name in (name for name in problem.state if name in values):
        errors[name] = jnp.maximum(errors[name], EPS * finite(abs(values[name])))
    return Results(f, values, errors, jnp.zeros(()))
