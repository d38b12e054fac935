"""`Transition.at`: a transition at other controls, batched and differentiable."""

import math
import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.derivatives import nan_tangent
from statmech_jax.core.controls import complete, grid_shape, is_traced, why_invalid
from statmech_jax.core.problem import Values
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.phases.defining import Equations, Origin
from statmech_jax.phases.equilibrium import Event
from statmech_jax.phases.homotopy import Arrival, walk
from statmech_jax.phases.landscape import Landscape
from statmech_jax.solver.solve import solve_quietly


def follow(land: Landscape, event: Event, target: float, controls: Values) -> Array:
    """The value of the landscape's control at which `event` lies, for each of `controls`."""
    problem, name = land.chart.problem, land.names[0]
    if name in controls:
        raise TypeError(f"{name} is what .at() returns: pass the other controls only.")
    values = complete(problem.model, land.params | {name: event.value} | controls)
    dims = land.chart.controls.dims
    shape = grid_shape(values, dims)
    count = math.prod(shape)
    if not count:
        return jnp.zeros(shape)
    spread = lambda n, v: (
        v.__array_namespace__().broadcast_to(v, shape + dims[n]).reshape(count, *dims[n])
    )
    goals = {n: spread(n, value) for n, value in values.items()}
    frozen = {n: _frozen(value) for n, value in goals.items()}

    zs = [point.z for point in event.points[: len(event.conditions)]]
    origin = Origin.of(land, zs, max(point.level for point in event.points), target)
    origin = origin._replace(params=origin.params | {name: np.asarray(event.value)})
    equations = Equations(land.chart, name, event.conditions)
    walker, attach = problem.cached(
        ("follow", name, event.conditions),
        lambda: (jax.jit(partial(walk, equations)), jax.jit(partial(_attach, equations))),
    )
    if is_traced(frozen):
        arrival = jax.lax.map(lambda goal: walker(origin, goal), frozen)
    else:
        # One point a call, so that a new number of points compiles nothing.
        arrivals = [walker(origin, {n: v[i] for n, v in frozen.items()}) for i in range(count)]
        arrival = jax.tree.map(lambda *parts: np.stack(parts), *arrivals)
    if event.kind in ("continuous", "first_order"):
        arrival = arrival._replace(reached=_is_equilibrium(land, arrival, frozen))
    if not is_traced(arrival):
        _report(land, arrival, frozen)
    moving = {n: goals[n] for n in controls if is_traced(goals[n])}
    if not moving:
        return jnp.asarray(np.where(arrival.reached, arrival.u[:, -1], np.nan).reshape(shape))
    return attach(origin, moving, frozen, arrival).reshape(shape)


def _frozen(value: Any) -> Any:
    """`value` without its derivatives: a NumPy array, unless it is under jit or vmap."""
    value = jax.lax.stop_gradient(value) if is_traced(value) else value
    return value if is_traced(value) else np.asarray(value)


def _is_equilibrium(land: Landscape, arrival: Arrival, goals: Values) -> Any:
    """Where the transition was reached and no other state has overtaken its own."""
    xp = jnp if is_traced(arrival) else np
    problem, sense = land.chart.problem, land.chart.sense
    value = xp.where(arrival.reached, arrival.u[:, -1], np.nan)
    best = solve_quietly(problem.model, land.options, goals | {land.names[0]: value})
    lead = sense[0] * (arrival.f - xp.asarray(best.free_energy))
    # A state that the search missed is no reason to give up, where f alone orders the states.
    reparametrization = problem.model.reparametrization
    is_ordered = (sense == sense[0]).all() and not (
        reparametrization and reparametrization.free_energy
    )
    lead = lead if is_ordered else xp.abs(lead)
    rounding = xp.where(
        arrival.pressed.any(axis=(1, 2)), 1e-12, 1e-14
    )  # a wall is not quite its end
    noise = 10 * land.tolerance if problem.averages.probes else rounding
    return arrival.reached & ~(lead > noise * xp.maximum(1.0, xp.abs(arrival.f)))


def _report(land: Landscape, arrival: Arrival, goals: Values) -> None:
    model = land.chart.problem.model
    points = [{n: np.asarray(v[i]) for n, v in goals.items()} for i in range(len(arrival.u))]
    if not arrival.reached.any() and not any(map(land.chart.is_valid, points)):
        raise ValueError(why_invalid(model, points[0]))
    if count := int((arrival.reached & arrival.inexact).sum()):
        warnings.warn(
            f"{model.name}: at {count} of {len(points)} points, quadrature or rounding leaves the "
            f"transition's {land.names[0]} less accurate than {10 * land.tolerance:g}.",
            ConvergenceWarning,
            stacklevel=4,
        )


def _attach(
    equations: Equations, origin: Origin, moving: Values, fixed: Values, arrival: Arrival
) -> Array:
    """The values with their derivatives. Where there is none, the origin stands in for the work."""
    level = jnp.where(arrival.reached, arrival.level, origin.level).max()

    def one(moving: Values, fixed: Values, arrival: Arrival) -> Array:
        ok = arrival.reached
        safe = lambda values: {n: jnp.where(ok, v, origin.params[n]) for n, v in values.items()}
        u = jnp.where(ok, arrival.u, origin.u)
        value = equations.attach(origin, safe(moving), safe(fixed), u, arrival.pressed, level)[-1]
        return jnp.where(ok, value, jnp.nan) + nan_tangent(~ok, moving)

    return jax.vmap(one)(moving, fixed, arrival)
