"""The steps x ← F(x) of one path."""

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax._jax.arrays import select_rows
from statmech_jax.core.problem import Values
from statmech_jax.paths.course import Course, Phase, Readings, reading
from statmech_jax.paths.drift import Drift, drift_motion, slack
from statmech_jax.paths.flow import Flow, Rows

_Now = tuple[Rows, Drift, Array]  # with whether the path has stayed in its domain


def iterated(flow: Flow, course: Course, shared: Values) -> Course:
    """The course with all of its readings. Its times count the steps."""
    order, position = course.order, course.position
    params, rule = order.params | shared, order.rule(flow)

    def step(now: _Now, t: Array) -> tuple[_Now, Readings]:
        rows, drift, is_inside = now
        room = slack(drift.error, drift.size, order.tolerance)
        is_inside &= flow.are_inside(t, rows[0], room, params).all()
        rows = rows.at[0].set(flow.clipped(t, rows[0], params))
        found = reading(flow, order, params, t, rows, drift.error, drift.size)
        x, following = rows[0], flow.motions(t, rows, params, rule)
        carried = drift_motion(flow, t, x, drift.vector, params, rule)
        carried += flow.quadrature_error(lambda rule: flow.motion(t, x, params, rule), rule.level)
        drift = drift.after(flow, carried, following[0], following[0] != x)
        found = found._replace(excess=jnp.where(is_inside, found.excess, jnp.nan))
        return (following, drift, is_inside), found

    first = position.rows, position.drift, position.phase == int(Phase.EXPLICIT)
    readings = jax.lax.scan(step, first, order.times)[1]
    readings = select_rows(~jnp.isnan(readings.excess), readings, course.readings)
    done = jnp.full_like(position.phase, int(Phase.ARRIVED))
    return Course(order, position._replace(phase=done), readings)
