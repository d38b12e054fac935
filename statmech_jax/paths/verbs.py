"""`evolve` and `iterate`: from initial values to a `Solution` over time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from statmech_jax._jax.blocks import count_rows
from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.abridged import in_full
from statmech_jax.core.alignment.align import align
from statmech_jax.core.controls import as_integer
from statmech_jax.core.labels import Argument, Labels
from statmech_jax.core.memory import require_memory
from statmech_jax.core.model import TIME, Model
from statmech_jax.core.options import Options
from statmech_jax.core.progress import showing_progress
from statmech_jax.core.solution import Solution
from statmech_jax.paths.derivatives import readings_of
from statmech_jax.paths.inputs import Journey, checked_times, flow_of, prepare
from statmech_jax.paths.pulses import warn_of_callbacks
from statmech_jax.paths.results import assemble, report


def evolve(
    model: Model,
    t: Any,
    initial: Mapping[str, Any],
    /,
    *,
    until: Mapping[str, Any] | None = None,
    options: Options | None = None,
    **controls: Any,
) -> Solution:
    """The paths of `model` from their initial values at time 0.

    There is one path for each point of the controls and the initial values, and the times are the
    last axis of the grid. `.error` is that of the whole path up to each time. The result composes
    with `jit`, `vmap` and derivatives of any order, in the controls, the initial values and `t`.

    Args:
        model: From `sm.dynamics`, or from `sm.equations`, which then move as dx/dt = F(x) − x.
        t: One time, or a list of them in ascending order, from 0 on.
        initial: The value of each unknown at time 0. They broadcast with the controls.
        until: One result with a value, which broadcasts too. Each path then ends where that result
            first takes the value, and the solution has that time as `"t"`, and no axis of times.
            A path that has not got there by the last of `t` is `FAILED`.
        options: `tolerance` is by default 1e-8, relative to the largest magnitude that an unknown
            has had so far. `max_steps` is by default 100,000.
        **controls: As for `sm.solve`.

    Raises:
        TypeError: A control or an initial value is missing or unknown.
        ValueError: The times are not finite or not in order, or an initial value is outside its
            domain.

    Warns:
        ConvergenceWarning: Some points are `FAILED`, because their path has blown up or left its
            domain, or `INEXACT`. Not inside `jit`. Or the model holds a callback.

    Examples:
        >>> import statmech_jax as sm
        >>> @sm.dynamics(x=sm.Unknown(0))
        ... def growth(x, r):
        ...     return {"x": r * x * (1 - x)}
        >>> print(sm.evolve(growth, [1, 5], {"x": 0.01}, r=1)["x"].round(6))
        [0.026724 0.59986 ]
        >>> print(sm.evolve(growth, 100, {"x": 0.01}, r=1, until={"x": 0.5})["t"].round(6))
        4.59512
    """
    flow, closed = flow_of("evolve", model, until)
    aligned = align({TIME: Argument(TIME, t, ())})
    t, labels = checked_times(aligned.values[TIME]), aligned.labels
    if until:
        t, labels = t.reshape(-1)[-1:].reshape(()), None
    journey = prepare(flow, closed, t.reshape(-1), initial, until, options, controls)
    warn_of_callbacks(flow)
    return _travel(journey, t, labels)


def iterate(
    model: Model,
    steps: int,
    initial: Mapping[str, Any],
    /,
    *,
    options: Options | None = None,
    **controls: Any,
) -> Solution:
    """The iterates x ← F(x) of self-consistent equations, as in state evolution.

    The last axis of the grid holds the initial values and the iterates, and `"t"` counts them. All
    unknowns are updated at once. Grids, errors, statuses and derivatives are those of `sm.evolve`.

    Args:
        model: From `sm.equations`.
        steps: How many to take.
        initial: The first value of each unknown. They broadcast with the controls.
        options: Its `tolerance` is that of `sm.evolve`.
        **controls: As for `sm.solve`.

    Examples:
        >>> import statmech_jax as sm
        >>> @sm.equations(x=sm.Unknown(0))
        ... def heron(x, a):
        ...     return {"x": (x + a / x) / 2}
        >>> print(sm.iterate(heron, 3, {"x": 1}, a=2)["x"].round(6))
        [1.       1.5      1.416667 1.414216]
    """
    flow, closed = flow_of("iterate", model)
    steps = as_integer("steps", steps, 0)
    require_memory(8 * steps, f"{steps:,} steps")
    t = np.arange(steps + 1.0)
    return _travel(prepare(flow, closed, t, initial, None, options, controls), t, None)


def _travel(journey: Journey, t: Any, time_labels: Labels | None) -> Solution:
    with in_full(), interruptible(), showing_progress("paths", count_rows(journey.orders)):
        found = readings_of(journey.flow, journey.orders, journey.shared)
        solution = assemble(journey, found, t, time_labels)
    report(journey.flow, solution)
    return solution
