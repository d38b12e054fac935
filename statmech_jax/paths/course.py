"""The record of one path under way, which any number of calls may take further."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from statmech_jax.core.problem import ASYMMETRY, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.paths.drift import Drift
from statmech_jax.paths.flow import Flow, Rows, Vector


class Phase(IntEnum):
    """What a path needs next."""

    EXPLICIT = 0
    IMPLICIT = 1
    ARRIVED = 2
    """It has reached its last time, or the target of `until=`."""
    ENDED = 3
    """It has blown up, left its domain or run out of steps."""


class Order(NamedTuple):
    """What is asked of one path.

    Attributes:
        params: Its own controls and initial values.
        attempt: How often it has been followed before. Each time the steps and rules are finer.
        steps: How many it may take.
    """

    params: Values
    times: Float[Array, " times"]
    tolerance: Any
    attempt: Any
    steps: Any

    def rule(self, flow: Flow) -> QuadratureLevel:
        """That of the averages."""
        return QuadratureLevel(jnp.minimum(self.attempt, flow.problem.averages.max_level), 0)


class Position(NamedTuple):
    """Where a path stands.

    Attributes:
        dt: The length of its last step.
        slopes: The rates of the rows and of the drift, as that step left them.
        peaks: The largest magnitude that each row has had.
        stiff_steps: How many of the steps were as long as stability allows.
    """

    t: Array
    dt: Array
    rows: Rows
    drift: Drift
    slopes: Float[Array, "rows+1 scalars"]
    peaks: Float[Array, " rows"]
    phase: Array
    steps: Array
    stiff_steps: Array


class Readings(NamedTuple):
    """A path at its times. With `until=` there is one, which is that of the passage.

    Attributes:
        excess: The largest error over what the tolerance allows. NaN where there is no value.
        level: That of the averages.
    """

    t: Float[Array, "*paths times"]
    rows: Float[Array, "*paths times rows scalars"]
    error: Float[Array, "*paths times scalars"]
    time_error: Float[Array, "*paths times"]
    excess: Float[Array, "*paths times"]
    level: Float[Array, "*paths times"]


class Course(NamedTuple):
    """An order, and how far it has been carried out."""

    order: Order
    position: Position
    readings: Readings


def begin(flow: Flow, order: Order, shared: Values) -> Course:
    """The course at time 0, with no readings."""
    rows, zero, count = flow.start(order.params | shared), jnp.zeros(()), jnp.zeros((), int)
    slopes, drift = jnp.zeros((len(rows) + 1, rows.shape[1])), Drift.at_start(flow, rows[0])
    phase = jnp.where(order.steps > 0, int(Phase.EXPLICIT), count + int(Phase.ENDED))
    position = Position(zero, zero, rows, drift, slopes, abs(rows).max(1), phase, count, count)
    none = lambda *shape: jnp.full((len(order.times), *shape), np.nan)
    readings = Readings(none(), none(*rows.shape), none(rows.shape[1]), none(), none(), none())
    return Course(order, position, readings)


def reading(
    flow: Flow, order: Order, params: Values, t: Array, rows: Rows, error: Vector, size: Vector
) -> Readings:
    """The readings at one time. Their excess also covers the model's averages and its symmetry."""
    rule, problem = order.rule(flow), flow.problem

    def observables(rule: QuadratureLevel) -> Array:
        found = flow.evaluate(t, rows[0], params, rule)
        names = ("free_energy", *problem.observables)
        return jnp.concatenate([found[name].ravel() for name in names])

    errors = [error / size]
    if problem.averages.probes and (problem.has_free_energy or problem.observables):
        doubt = abs(flow.quadrature_error(observables, rule.level))
        errors.append(jnp.nan_to_num(doubt / jnp.maximum(1, abs(observables(rule)))))
    if problem.own_error:
        errors.append(jnp.nan_to_num(flow.evaluate(t, rows[0], params, rule)[ASYMMETRY] / size))
    excess = jnp.concatenate(errors).max() / order.tolerance
    return Readings(t, rows, error, jnp.zeros(()), excess, rule.level.astype(float))
