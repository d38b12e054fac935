"""A leg of a path: one call of Diffrax's loop, with one method."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax._jax.arrays import select, select_rows
from statmech_jax.core.problem import Values
from statmech_jax.paths.course import Course, Phase, Position, Readings, reading
from statmech_jax.paths.drift import slack
from statmech_jax.paths.flow import Flow
from statmech_jax.paths.passage import with_time_error
from statmech_jax.paths.step import Doubled, Point

LEG_STEPS = 1000  # then slow paths are regrouped, and an interrupt is heard
FIRST_STEP = 1e-5  # of the last time
GROWTH = 5.0  # of a step over the last
LEAST_STEPS = 16  # of rates that depend on time


def leg(flow: Flow, phase: Phase, course: Course, shared: Values) -> Course:
    """The course some steps later, if it is in this phase."""
    order, now = course.order, course.position
    params, is_due, last = order.params | shared, now.phase == int(phase), order.times[-1]
    t1, first = jnp.where(is_due, last, now.t), Point(now.rows, now.drift.error, now.drift.size)
    controller = diffrax.PIDController(
        rtol=0.0,
        atol=1.0,
        norm=lambda error: error.rows[0, 0],
        factormax=GROWTH,
        safety=0.85,
        dtmax=last / LEAST_STEPS if flow.problem.model._depends_on_time else None,
    )
    solution: Any = diffrax.diffeqsolve(
        terms=diffrax.ODETerm(lambda t, point, args: point),
        solver=Doubled(flow, phase, order, params),
        t0=now.t,
        t1=t1,
        dt0=jnp.where(now.dt > 0, now.dt, FIRST_STEP * last),
        y0=first,
        saveat=diffrax.SaveAt(
            ts=None if flow.until else order.times.clip(now.t, t1),
            t1=bool(flow.until),
            solver_state=True,
        ),
        stepsize_controller=controller,
        solver_state=now,
        adjoint=diffrax.ForwardMode(),  # the plainest loop: nothing is differentiated through it
        max_steps=LEG_STEPS,
        throw=False,
    )
    new: Position = solution.solver_state
    is_over = (new.phase < int(Phase.ARRIVED)) & (new.t >= last)  # with no time for a step
    new = new._replace(phase=jnp.where(is_over, int(Phase.ENDED), new.phase))
    if flow.until:
        readings = _at_passage(flow, course._replace(position=new), params, solution.ys)
    else:
        points = select_rows(order.times == 0, jax.tree.map(lambda a: a[None], first), solution.ys)
        readings = _at_times(flow, course._replace(position=new), params, points)
    return select(is_due, Course(order, new, readings), course)


def _at_times(flow: Flow, course: Course, params: Values, points: Point) -> Readings:
    """The readings, with those added that the leg has reached."""
    order, known = course.order, ~jnp.isnan(course.readings.excess)

    def read(when: tuple[Array, Point]) -> tuple[Readings, Array]:
        t, (rows, error, size) = when
        room = slack(error, size, order.tolerance)
        is_inside = flow.are_inside(t, rows[0], room, params).all()
        rows = rows.at[0].set(flow.clipped(t, rows[0], params))
        return reading(flow, order, params, t, rows, error, size), is_inside

    found, is_inside = flow.map(read, (order.times, points))
    is_good = known | (is_inside & (order.times <= course.position.t))
    return select_rows(~known & (jnp.cumsum(~is_good) == 0), found, course.readings)


def _at_passage(flow: Flow, course: Course, params: Values, points: Point) -> Readings:
    """The one reading, if the leg has found the passage."""
    order, now, error, size = course.order, course.position, points.error[0], points.size[0]
    found = reading(flow, order, params, now.t, now.rows, error, size)
    found = jax.tree.map(lambda a: a[None], with_time_error(flow, order, params, found, size))
    return select(now.phase == int(Phase.ARRIVED), found, course.readings)
