"""From the arguments of `evolve` and `iterate` to checked orders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from statmech_jax._jax.arrays import Array, is_traced, namespace, without_derivatives
from statmech_jax._jax.blocks import take_rows
from statmech_jax.core.alignment.align import align
from statmech_jax.core.complex_parts import in_parts, wholes
from statmech_jax.core.controls import every_control, grid_shape, why_invalid
from statmech_jax.core.labels import Argument, Labels
from statmech_jax.core.matrices import ASYMMETRY, asymmetry
from statmech_jax.core.memory import require_memory
from statmech_jax.core.model import TIME, Model
from statmech_jax.core.names import respelt, spelt, suggest
from statmech_jax.core.options import SAMPLED_TOLERANCE, Options, with_defaults
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.retracing import trace
from statmech_jax.paths.course import Order
from statmech_jax.paths.driver import each_path
from statmech_jax.paths.flow import TARGET, Flow, initial_key
from statmech_jax.solver.inputs import checked_initial, flattened

PATH_TOLERANCE = 1e-8  # rounding alone may exceed that of a solve on leaving a plateau
PATH_STEPS = 100_000
COPIES = 6  # of the readings, while attempts are compared


@dataclass(frozen=True)
class Journey:
    """A checked call.

    Attributes:
        orders: One for each path. A path that is not valid may take no step.
        shared: Array-valued controls that all paths share, and what the model closes over.
        controls: As they are given.
        shape: That of the grid of paths, without the times.
    """

    flow: Flow
    orders: Order
    shared: Values
    controls: Values
    shape: tuple[int, ...]
    labels: Labels | None


def flow_of(verb: str, model: Model, until: Any = None) -> tuple[Flow, Values]:
    """The model's flow, if the verb can follow it, and the traced values that it closes over."""
    problem, closed = trace(model)
    if not problem.is_equations:
        raise TypeError(
            f"{model.name} is a free energy, which does not say how its state moves. {verb} takes "
            f"a model from {'sm.dynamics or ' * (verb == 'evolve')}sm.equations."
        )
    if verb == "iterate" and model.gives_rates:
        raise TypeError(f"{model.name} gives rates of change, not new values: use sm.evolve.")
    if model.reparametrization:
        raise TypeError(f"{model.name} is reparametrized: {verb} needs the unknowns themselves.")
    return Flow(problem, verb == "iterate", _watched(problem, until)), closed


def checked_times(t: Array) -> Array:
    """`t`, which is refused unless it is in order from 0 on. Traced, it is then NaN."""
    if t.ndim > 1 or not t.size:
        raise ValueError(f"t has shape {t.shape}, but must be one time or a list of them.")
    times = without_derivatives(t).reshape(-1)
    if is_traced(times):
        is_valid = jnp.isfinite(times).all() & (jnp.diff(times, prepend=0) >= 0).all()
        return jnp.where(is_valid, t, jnp.nan)
    if (bad := ~np.isfinite(times) | (times < 0)).any():
        raise ValueError(
            f"t holds {times[bad][0]}, but times must be finite and in the range [0, inf). The "
            "initial values are those at t = 0."
        )
    if (back := np.flatnonzero(np.diff(times) < 0)).size:
        i = back[0]
        raise ValueError(
            f"t must be in ascending order, but t[{i + 1}] = {times[i + 1]} follows {times[i]}."
        )
    return t


def prepare(
    flow: Flow,
    closed: Values,
    times: Array,
    initial: Any,
    until: Mapping[str, Any] | None,
    options: Options | None,
    controls: Mapping[str, Any],
) -> Journey:
    """Check a call, whose `times` are checked and lie along one axis."""
    problem, model = flow.problem, flow.problem.model
    settings = _settings(model, options)
    arguments = _controls(problem, controls) | _initial(problem, initial)
    if until:
        arguments[TARGET] = Argument(TARGET, next(iter(until.values())), ())
    aligned = align(arguments)
    values, dims = dict(aligned.values), {key: a.own for key, a in arguments.items()}
    for name in problem.variables:
        values[initial_key(name)] = checked_initial(problem, name, values[initial_key(name)])
    shape = grid_shape(values, dims)
    count, results = math.prod(shape), sum(math.prod(problem.dims[n]) for n in problem.results)
    floats = count * len(times) * (COPIES * (2 * problem.size + 4) + results)
    require_memory(8 * floats, f"{count:,} paths at {len(times):,} times")

    given = {name: value for name, value in values.items() if name in model.controls}
    shared = {n: v for n, v in given.items() if dims[n] and v.shape == dims[n]}
    default = SAMPLED_TOLERANCE if problem.averages.sampled else PATH_TOLERANCE
    orders = Order(
        params={n: flattened(v, shape, dims[n]) for n, v in values.items() if n not in shared},
        times=namespace(times).broadcast_to(times, (count, len(times))),
        tolerance=np.full(count, settings.tolerance or default, float),
        attempt=np.zeros(count, np.int32),
        steps=np.full(count, settings.max_steps or PATH_STEPS),
    )
    orders = _without_invalid(flow, orders, shared | closed)
    if is_traced(without_derivatives((orders, shared, closed))) and not settings.nested_lines:
        flow = replace(flow, problem=problem.for_level(0))
    return Journey(flow, orders, shared | closed, given, shape, aligned.labels)


def _settings(model: Model, options: Options | None) -> Options:
    """The options. A model's `max_steps` is meant for Newton's method."""
    settings = with_defaults(options, replace(model.options, max_steps=None))
    if options and (options.initial or options.starts):
        raise TypeError(
            "A path has no search, so its options take neither starts nor initial. The initial "
            "values are the third argument."
        )
    return settings


def _watched(problem: Problem, until: Any) -> str | None:
    """The name in `until`."""
    if until is None:
        return None
    if not isinstance(until, Mapping) or len(until) != 1:
        raise TypeError(f"until = {until!r} must map one result to its value, as in {{'x': 0.5}}.")
    results = (*problem.results, *["free_energy"] * problem.has_free_energy)
    if (name := spelt(next(iter(until)), results)) not in results:
        raise TypeError(
            f"until has {name!r}, which is no result of {problem.model.name}. "
            f"{suggest(name, results)}"
        )
    if dims := problem.dims.get(name):
        raise ValueError(
            f"until has {name!r}, of shape {dims}, but needs a number. Make that an observable."
        )
    return name


def _controls(problem: Problem, controls: Mapping[str, Any]) -> dict[str, Argument]:
    model = problem.model
    for name in respelt(controls, problem.variables):
        if name in problem.variables:
            raise TypeError(
                f"{name!r} is an unknown of {model.name}, not a control. Give its initial value "
                f"in the third argument, as in {{{name!r}: ...}}."
            )
    time = {TIME: 0.0} if model._depends_on_time else {}
    if time and TIME in controls:
        raise TypeError(f"{TIME} is the time of {model.name}: give it as the second argument.")
    given = every_control(model, {**controls, **time})
    return {n: Argument(n, value, problem.dims[n]) for n, value in given.items() if n not in time}


def _initial(problem: Problem, initial: Any) -> dict[str, Argument]:
    names, model = problem.variables, problem.model.name
    if not isinstance(initial, Mapping):
        example = ", ".join(f"{name!r}: ..." for name in names)
        raise TypeError(f"initial = {initial!r} must map names to values, as in {{{example}}}.")
    complex_names = wholes(names)
    given = respelt(in_parts(respelt(initial, complex_names), complex_names), names)
    for name in given:
        if name not in names:
            raise TypeError(
                f"initial has {name!r}, which is no unknown of {model}. {suggest(name, names)}"
            )
    if missing := [name for name in names if name not in given]:
        raise TypeError(f"The initial value of {', '.join(map(repr, missing))} is missing.")
    return {initial_key(n): Argument(n, given[n], problem.dims[n]) for n in names}


def _without_invalid(flow: Flow, orders: Order, shared: Values) -> Order:
    """The orders, with no steps for those that are not valid. Concrete faults are refused."""
    params, shared = without_derivatives((orders.params, shared))
    is_valid, are_inside = each_path(flow, _checks, params, shared)
    if not is_traced(is_valid) and len(is_valid):
        model = flow.problem.model
        if not is_valid.any():
            point = flow.at(jnp.zeros(()), take_rows(params, 0) | shared)
            if np.isnan(point.get(TARGET, 0)):
                raise ValueError(f"The value of {flow.until} in until is NaN.")
            raise ValueError(why_invalid(model, {name: point[name] for name in model.controls}))
        for path, unknown in np.argwhere(is_valid[:, None] & ~are_inside)[:1]:
            name = [*flow.problem.variables][unknown]
            raise ValueError(_why_outside(flow, name, take_rows(params, path) | shared))
    has_times = abs(without_derivatives(orders.times[:, 0])) < np.inf
    steps = namespace(is_valid, has_times).where(
        is_valid & are_inside.all(1) & has_times, orders.steps, 0
    )
    times = namespace(has_times, orders.times).where(has_times[:, None], orders.times, 0)
    return orders._replace(times=times, steps=steps)


def _checks(flow: Flow, params: Values, shared: Values) -> tuple[Array, Array]:
    """Whether the controls are valid, and whether each initial value is in its domain."""
    params, zero, variables = params | shared, jnp.zeros(()), flow.problem.variables
    is_valid = flow.problem.is_valid(flow.at(zero, params)) & ~jnp.isnan(params.get(TARGET, 0.0))
    x = flow.start(params)[0]
    skews = [asymmetry(params[initial_key(n)]) if v.matrix else 0 for n, v in variables.items()]
    are_inside = flow.are_inside(zero, x, ASYMMETRY * flow.sizes(x), params)
    return is_valid, are_inside & (jnp.array(skews) == 0)


def _why_outside(flow: Flow, name: str, params: Values) -> str:
    values = {n: params[initial_key(n)] for n in flow.problem.variables}
    head = f"initial {name} = {values[name].tolist()}"
    if not np.isfinite(values[name]).all():
        return f"{head} must be finite."
    lower, upper = (np.asarray(e).tolist() for e in flow.ends(name, jnp.zeros(()), values, params))
    note = " of positive semidefinite differences" * bool(flow.problem.variables[name].matrix)
    return f"{head} is outside its range [{lower}, {upper}]{note}."
