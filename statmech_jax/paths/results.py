"""From the readings of paths to a `Solution`."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.arrays import is_traced
from statmech_jax._jax.derivatives import nan_tangent
from statmech_jax._jax.devices import to_host
from statmech_jax.core.labels import Labels
from statmech_jax.core.model import TIME
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import ConvergenceWarning, Solution, Status, labelled
from statmech_jax.paths.course import Order, Readings
from statmech_jax.paths.derivatives import at_each
from statmech_jax.paths.driver import compiled
from statmech_jax.paths.flow import Flow, Rows
from statmech_jax.paths.inputs import Journey
from statmech_jax.solver.solve import echo


def time_name(flow: Flow) -> str:
    """The name of the time in a solution: "t", unless the model has another use for that."""
    is_taken = TIME in flow.problem.dims and not flow.problem.model._depends_on_time
    return "time" if is_taken else TIME


def assemble(journey: Journey, found: Readings, t: Any, time_labels: Labels | None) -> Solution:
    """The solution over the grid of paths, followed by the axis of `t` if that has one."""
    flow, problem, time = journey.flow, journey.flow.problem, time_name(journey.flow)
    shape = journey.shape + t.shape
    measured = _measure(flow, found, journey.orders, journey.shared)
    if not is_traced(measured):  # NumPy reshapes without compiling
        measured = jax.device_get(measured)
    values, errors, status, error = jax.tree.map(lambda a: a.reshape(shape + a.shape[2:]), measured)
    controls = {}
    for name, value in journey.controls.items():
        dims = problem.dims[name]
        points = value.shape[: value.ndim - len(dims)]
        value = value.reshape(points + (1,) * t.ndim + dims) if points else value
        controls[name] = echo(value, dims, shape)
    results = (*[time] * bool(flow.until), *problem.results)
    controls = controls if flow.until else {time: echo(t, (), shape)} | controls
    fields = values.pop("free_energy"), status, error
    f, status, error = fields if is_traced(fields) else to_host(fields)
    solution = Solution(
        f, status, error, values | controls, results, tuple(controls), _errors=errors
    )
    labels = _labels(journey.labels, time, t, time_labels)
    return labelled(solution, labels) if labels else solution


@compiled
def _measure(
    flow: Flow, found: Readings, orders: Order, shared: Values
) -> tuple[Values, Values, Array, Array]:
    """The results, the errors of the unknowns, the status and the largest error."""
    problem = flow.problem

    def results(t: Array, rows: Rows, params: Values, rule: QuadratureLevel) -> Values:
        outputs = flow.evaluate(t, rows[0], params, rule)
        shown = problem.shown(outputs["free_energy"], outputs, params)
        return shown | {time_name(flow): t} if flow.until else shown

    values, is_missing = (
        at_each(flow, results, found, orders.params, shared),
        jnp.isnan(found.excess),
    )
    undefined = jax.vmap(lambda bad, own: nan_tangent(bad, (own, shared)))(
        is_missing, orders.params
    )
    wide = lambda a, like: a.reshape(a.shape + (1,) * (like.ndim - 2))
    blank = lambda v: jnp.where(wide(is_missing, v), jnp.nan, v) + wide(undefined, v)
    errors = jax.vmap(jax.vmap(problem.from_entries))(found.error)
    errors |= {time_name(flow): found.time_error} if flow.until else {}
    cases = {Status.INVALID: orders.steps[:, None] == 0, Status.FAILED: is_missing}
    cases[Status.INEXACT] = found.excess > 1
    status = jnp.select(
        jnp.broadcast_arrays(*cases.values()), list(map(int, cases)), int(Status.OK)
    )
    return jax.tree.map(blank, values), errors, status.astype(np.int32), found.error.max(2)


def _labels(grid: Labels | None, time: str, t: Any, times: Labels | None) -> Labels | None:
    """Those of the grid, followed by those of the times."""
    if not (grid and t.ndim):
        return grid or times
    sizes = times.sizes if times else {time: len(t)}
    if taken := set(sizes) & {*grid.sizes, *grid.coords.coords}:
        raise ValueError(
            f"The times lie along {taken.pop()!r}, and so does a control or an initial value. For "
            "one that changes in time, let the model take t."
        )
    coords = grid.coords.merge(times.coords, compat="minimal") if times else grid.coords
    return replace(grid, sizes=grid.sizes | sizes, coords=coords)


def report(flow: Flow, solution: Solution) -> None:
    """Warn once, if any point did not converge."""
    if is_traced(solution.status):
        return
    status = np.asarray(solution.status)
    causes = "blew up, met a NaN or left its domain" + ", or ran out of max_steps" * (
        not flow.is_discrete
    )
    advice = {
        Status.FAILED: f"{flow.until} did not take its value by the last time, or the path {causes}"
        if flow.until
        else f"the path {causes}, and is NaN from there on",
        Status.INEXACT: "the error of the path exceeds the tolerance, by what .error says. Chaos "
        "and a long plateau amplify rounding. Start further from an unstable state, or use a finer "
        "rule or a larger tolerance"
        + ". Or else the model returns a matrix that is not symmetric"
        * bool(flow.problem.own_error),
    }
    lines = [
        f"{n} of {status.size} points {'is' if n == 1 else 'are'} {kind.name}: {text}."
        for kind, text in advice.items()
        if (n := int((status == kind).sum()))
    ]
    if lines:
        message = f"{flow.problem.model.name}: {' '.join(lines)}"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
