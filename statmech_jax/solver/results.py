"""What a state shows: its order parameters, observables and errors."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, fori_loop, namespace, select
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.solver.chart import PerLane, PerScalar, domains, frame_at, place, split
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.states import SAME_F, SURELY, State


class Results(eqx.Module):
    """f, the values that a solution needs, and the largest error of those that are its state."""

    f: PerLane
    values: Values
    error: PerLane


def no_results(problem: Problem, like: PerLane) -> Results:
    """Zeros for as many lanes as `like` has."""
    zeros = lambda dims: namespace(like).zeros((*dims, len(like)))
    return Results(zeros(()), {n: zeros(problem.dims[n]) for n in problem.outputs}, zeros(()))


def outputs(
    problem: Problem, x: Values, params: Values, quadrature: QuadratureLevel
) -> tuple[Array, Values]:
    """f and `problem.outputs` at one point."""
    f, observables = problem.evaluate(x, params, quadrature)
    return f, {name: (x | observables)[name] for name in problem.outputs}


def measure(landscape: Landscape, state: State, wanted: Bool[Array, " lanes"]) -> Results:
    """The results of a state in each lane, with its variables exactly on their ends."""
    xp, at_end = namespace(state), wanted & (state.end != 0).any(0)

    # A second turn of a loop, not a second copy of the model to compile.
    def turn(on_ends: int, near: Results) -> Results:
        new = landscape.map(measure_at, state.r, state.error, state.end * on_ends)
        # A formula may be 0 / 0 at an end, or worse, finite and wrong.
        agrees = xp.abs(new.f - state.f) <= SURELY * state.f_error + SAME_F * xp.abs(state.f)
        values = jax.tree.map(lambda a, b: xp.where(xp.isnan(a), b, a), new.values, near.values)
        exact = Results(xp.where(agrees, new.f, state.f), values, near.error)
        return select(on_ends > 0, select(at_end, exact, near), new)

    return fori_loop(0, 1 + at_end.any(), turn, no_results(landscape.problem, state.f))


def free_energy(landscape: Landscape, r: PerScalar) -> PerLane:
    """f at `r`, from the code that `measure` has compiled."""
    zero = namespace(r).zeros_like(r)
    return landscape.map(measure_at, r, zero, zero).f


def measure_at(
    problem: Problem,
    params: Values,
    quadrature: QuadratureLevel,
    flat: PerScalar,
    error: PerScalar,
    end: PerScalar | None = None,
) -> Results:
    """The results at one position, which has an `error` in v."""
    r, ends = split(problem, flat), None if end is None else split(problem, end)
    if not problem.model.reparametrization:
        units = {n: frame_at(r[n], *pair).unit for n, pair in domains(problem, r, params).items()}
        errors = [jnp.max(units[name] * part) for name, part in split(problem, error).items()]
        found = outputs(problem, place(problem, r, params, end=ends), params, quadrature)
        return Results(*found, jnp.stack(errors).max())

    def at(v: Array) -> tuple[Values, tuple[Array, Values]]:
        x = place(problem, r, params, split(problem, v), ends)
        f, observables = problem.evaluate(x, params, quadrature)
        named = x | observables
        return {n: named[n] for n in problem.state}, (f, {n: named[n] for n in problem.outputs})

    slopes, (f, values) = jax.jacfwd(at, has_aux=True)(jnp.zeros(problem.size))
    finite = lambda value: jnp.where(jnp.isfinite(value), value, 0)
    errors = [finite(jnp.abs(slope) * error).sum(-1).max() for slope in slopes.values()]
    errors += [EPS * finite(jnp.abs(values[n])).max() for n in problem.state if n in values]
    return Results(f, values, jnp.stack(errors).max())
