"""`Transition.at`: a transition at other controls, batched and differentiable."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_context

from statmech_jax._jax.arrays import Array, is_traced, namespace, without_derivatives
from statmech_jax._jax.blocks import take_rows
from statmech_jax._jax.derivatives import nan_tangent
from statmech_jax.core.alignment.align import align
from statmech_jax.core.controls import as_controls, grid_shape, why_invalid
from statmech_jax.core.memory import require_memory
from statmech_jax.core.problem import FREE_ENERGY, Problem, Values
from statmech_jax.core.retracing import trace
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.phases.branches.equilibrium import TOLERANCES, Event
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.coordinates import Coordinates
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.phases.follow.equations import Equations, Origin
from statmech_jax.phases.follow.homotopy import Arrival, walk
from statmech_jax.solver.inputs import arguments_of, flattened, prepare, split
from statmech_jax.solver.solve import solve_quietly

ROUNDING, ROUNDING_ON_BOUND = 1e-14, 1e-12  # of f; a bound is not quite its end


def follow(potential: Potential, event: Event, target: float, controls: Values) -> jax.Array:
    """The value of the potential's control at which `event` lies, for each of `controls`."""
    problem, name = potential.problem, potential.names[0]
    controls = as_controls(problem.model, controls)
    if name in controls:
        raise TypeError(f"{name} is what .at() returns: pass the other controls only.")
    if trace(problem.model)[1]:
        raise TypeError(
            f"{problem.model.name} reads a traced value from outside, but a transition keeps the "
            "values that it was found with. Make that value a control, and pass it to .at()."
        )
    held = {n: v for n, v in (potential.params | {name: event.value}).items() if n not in controls}
    values, _ = split(problem, align(arguments_of(problem, controls | held)))
    dims = potential.coordinates.controls.dims
    shape = grid_shape(values, dims)
    count = math.prod(shape)
    if not count:
        return jnp.zeros(shape)
    numbers = sum(math.prod(dims[n]) for n in values) + problem.size
    require_memory(8 * count * numbers, f".at() on {count:,} points", "Take fewer at a time.")
    goals = {n: flattened(value, shape, dims[n]) for n, value in values.items()}
    frozen = {n: without_derivatives(value) for n, value in goals.items()}

    zs = [point.z for point in event.points[: len(event.conditions)]]
    origin = Origin.of(potential, zs, max(point.level for point in event.points), target)
    origin = replace(origin, params=origin.params | {name: np.asarray(event.value)})
    kind = name, event.conditions
    jitted = lambda function: problem.cached(
        (function, *kind), lambda: jax.jit(problem.bind(function, *kind))
    )
    if is_traced(frozen):
        arrival = jax.lax.map(partial(jitted(_walk), origin), frozen)
    else:
        # One point a call, so that a new number of points compiles nothing.
        kernel = problem.kernel(_walk, *kind)
        arrivals = [kernel(origin, take_rows(frozen, i)) for i in range(count)]
        arrival = jax.tree.map(lambda *parts: np.stack(parts), *arrivals)
    if event.kind in ("continuous", "first_order") and problem.is_ranked:
        # Inside a `jit`, concrete controls must still give a concrete answer.
        with nullcontext() if is_traced(arrival) else eval_context():
            arrival = replace(arrival, reached=_is_equilibrium(potential, event, arrival, frozen))
    if not is_traced(arrival):
        _report(potential, arrival, frozen)
    moving = {n: goals[n] for n in controls if is_traced(goals[n])}
    if not moving:
        return jnp.asarray(np.where(arrival.reached, arrival.u[:, -1], np.nan).reshape(shape))
    return jitted(_attach)(origin, moving, frozen, arrival).reshape(shape)


def _walk(
    problem: Problem, name: str, conditions: tuple[Condition, ...], origin: Origin, goal: Values
) -> Arrival:
    return walk(Equations(Coordinates.of(problem), name, conditions), origin, goal)


def _is_equilibrium(potential: Potential, event: Event, arrival: Arrival, goals: Values) -> Array:
    """Where the transition was reached and no other state has overtaken its own."""
    xp = namespace(arrival)
    problem, sense = potential.problem, potential.problem.sense
    value = xp.where(arrival.reached, arrival.u[:, -1], np.nan)
    best = solve_quietly(prepare(problem, potential.options, goals | {potential.names[0]: value}))
    lead = problem.outer_sense * (
        arrival.f - xp.asarray(best.free_energy) / problem.unit(FREE_ENERGY, {})
    )
    # A state that the search missed is no reason to give up, where f alone orders the states.
    reparametrization = problem.model.reparametrization
    is_ordered = (sense == sense[0]).all() and not (
        reparametrization and reparametrization.free_energy
    )
    lead = lead if is_ordered else xp.abs(lead)
    rounding = xp.where(arrival.active.any(axis=(1, 2)), ROUNDING_ON_BOUND, ROUNDING)
    noise = TOLERANCES * potential.tolerance if problem.averages.probes else rounding
    noise += max(point.f_noise * potential.is_limit(point) for point in event.points)
    return arrival.reached & ~(lead > noise * xp.maximum(1.0, xp.abs(arrival.f)))


def _report(potential: Potential, arrival: Arrival, goals: Values) -> None:
    model = potential.problem.model
    points = [{n: np.asarray(v[i]) for n, v in goals.items()} for i in range(len(arrival.u))]
    if not arrival.reached.any() and not any(map(potential.coordinates.is_valid, points)):
        raise ValueError(why_invalid(model, points[0]))
    if count := int((arrival.reached & arrival.inexact).sum()):
        warnings.warn(
            f"{model.name}: at {count} of {len(points)} points, quadrature or rounding leaves the "
            f"transition's {potential.names[0]} less accurate than "
            f"{TOLERANCES * potential.tolerance:g}.",
            ConvergenceWarning,
            stacklevel=4,
        )


def _attach(
    problem: Problem,
    name: str,
    conditions: tuple[Condition, ...],
    origin: Origin,
    moving: Values,
    fixed: Values,
    arrival: Arrival,
) -> Array:
    """The values with their derivatives. Where there is none, the origin stands in for the work."""
    equations = Equations(Coordinates.of(problem), name, conditions)
    level = jnp.where(arrival.reached, arrival.level, origin.level).max()

    def one(moving: Values, fixed: Values, arrival: Arrival) -> Array:
        ok = arrival.reached
        safe = lambda values: {n: jnp.where(ok, v, origin.params[n]) for n, v in values.items()}
        u = jnp.where(ok, arrival.u, origin.u)
        value = equations.attach(origin, safe(moving), safe(fixed), u, arrival.active, level)[-1]
        return jnp.where(ok, value, jnp.nan) + nan_tangent(~ok, moving)

    return jax.vmap(one)(moving, fixed, arrival)
