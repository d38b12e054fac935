"""What a step must know of rates that change abruptly: pulses in time, and jumps.

A pulse may lie between all the stages of a step, but it shows in their interval bounds.

A change of the parameters delays the time at which the path meets a jump by some δτ, and for so
long the earlier rates hold in place of the later ones. So a derivative jumps by (F⁻ − F⁺) δτ, which
is called its *saltation*. The variational equations know nothing of that.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax._jax.programs import simplified, trace_program
from statmech_jax.bounds.intervals import Interval
from statmech_jax.bounds.peaks import UNWATCHED, inner_ranges, overshoot
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.switches import SHARP, Kind, signed_switches
from statmech_jax.paths.flow import Flow, Rows, Vector

BRACKET, CLEARANCE = 1e-9, 1e-11  # shares of the time: around a jump, and beyond that on each side
LEAST_JUMP = 1e-6  # a relative change of the rates across that bracket


def hides_a_pulse(
    flow: Flow, times: Array, x: Vector, params: Values, rule: QuadratureLevel
) -> Array:
    """Whether a function of time in the rates may go far beyond its values at some even `times`.

    A bound that is merely loose tightens on each part of the step. That of a peak does not.
    """
    program = trace_program(lambda t, x: flow.motion(t, x, params, rule), times[0], x)[0]
    between = jax.vmap(lambda *ends: inner_ranges(program, [Interval(*ends), UNWATCHED]))
    # The times themselves, the parts between them, and the whole step.
    found = between(
        jnp.concatenate([times, times[:-1], times[:1]]),
        jnp.concatenate([times, times[1:], times[-1:]]),
    )
    seen = Interval(-_held(-found.low[: len(times)]), _held(found.high[: len(times)]))
    beyond = overshoot(found, seen)
    in_a_part = beyond[len(times) : -1].max(0)
    return ((in_a_part > seen.high - seen.low) & (2 * in_a_part >= beyond[-1])).any()


def _held(samples: Array) -> Array:
    """The most that the stages must see: a value at an end, or one that lasts for three samples."""
    lasting = jnp.minimum(jnp.minimum(samples[:-2], samples[1:-1]), samples[2:])
    return jnp.concatenate([samples[:1], lasting, samples[-1:]]).max(0)


def saltation(
    flow: Flow,
    curve: Callable[[Array], Rows],
    ends: tuple[Array, Array],
    params: Values,
    rule: QuadratureLevel,
    negligible: Vector,
) -> Rows | float:
    """What a jump within a step adds to the rows, unless that of the rates is `negligible`."""
    if not flow.varied:
        return 0.0
    # A kink of the rates is a jump in the equations of their first derivatives.
    kinds = SHARP if len(flow.varied) > 1 else (Kind.JUMP, Kind.STAIRS)

    def switches(t: Array, x: Vector, params: Values) -> Array:
        motion = lambda point: flow.motion(point[0], point[1:], params, rule)
        return signed_switches(motion, jnp.append(t, x), kinds)

    switches = simplified(switches, ends[0], negligible, params)
    signs = lambda t: switches(t, curve(t)[0], params) > 0
    if not (at_start := signs(ends[0])).size:
        return 0.0
    has_flipped = lambda t: (signs(t) != at_start).any()

    def halved(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_past = has_flipped(middle)
        return jnp.where(is_past, bracket[0], middle), jnp.where(is_past, middle, bracket[1])

    crosses = has_flipped(ends[1])
    is_wide = lambda bracket: crosses & (bracket[1] - bracket[0] > BRACKET * ends[1])
    bracket = jax.lax.while_loop(is_wide, halved, ends)

    def clear_of(t: Array, side: int) -> tuple[Array, Vector]:
        x, dt = curve(t)[0], side * CLEARANCE * ends[1]
        return t + dt, x + dt * flow.motion(t, x, params, rule)

    (t, x), (later, beyond) = clear_of(bracket[0], -1), clear_of(bracket[1], 1)
    which = (signs(bracket[1]) != at_start).argmax()
    jump = _Jump(lambda *point: switches(*point)[which], later - t, beyond - x, rule)
    rows = curve(bracket[0]).at[0].set(x)
    before, after = jump.rates(flow.without_last_order, t, rows, params)
    is_real = abs(after - before) > LEAST_JUMP * jnp.maximum(abs(before), abs(after)) + negligible
    return jnp.where(crosses & is_real.any(), jump.across(flow, t, rows, params) - rows, 0)


@dataclass(frozen=True)
class _Jump:
    """A jump just ahead of a point.

    Attributes:
        switch: The function of t, x and the parameters at whose zero it lies.
        dt: How much later the path is beyond it.
        dx: How much further.
    """

    switch: Callable[[Array, Vector, Values], Array]
    dt: Array
    dx: Vector
    rule: QuadratureLevel

    def rates(self, flow: Flow, t: Array, rows: Rows, params: Values) -> tuple[Rows, Rows]:
        """Those of the rows of `flow`, which come first among `rows`: before the jump and after."""
        rows = rows[: flow.count_rows(params)]
        return self._before(flow, t, rows, params), self._after(flow, t, rows, params)

    def across(self, flow: Flow, t: Array, rows: Rows, params: Values) -> Rows:
        """The rows after their saltation. Each order differentiates that of the one below."""
        if not flow.varied:
            return rows
        lower, (point, moved) = flow.without_last_order, flow.last_varied(params)
        blocks = rows.reshape(1 + len(point), -1, rows.shape[1])
        switch = lambda t, x, point: self.switch(t, x, moved(point))
        change = lambda *tangents: jax.jvp(switch, (t, rows[0], point), tangents)[1]
        before = self._before(lower, t, blocks[0], params)
        speed = change(jnp.ones_like(t), before[0], jnp.zeros_like(point))

        def along(d_rows: Rows, d_point: Array) -> tuple[Rows, Rows]:
            delay = -change(jnp.zeros_like(t), d_rows[0], d_point) / speed
            crossed = lambda t, rows, point: self.across(lower, t, rows, moved(point))
            tangents = delay, d_rows + delay * before, d_point
            value, slope = jax.jvp(crossed, (t, blocks[0], point), tangents)
            return value, slope - delay * self._after(lower, t, value, params)

        value, slopes = jax.vmap(along, out_axes=(None, 0))(blocks[1:], jnp.eye(len(point)))
        return jnp.concatenate([value, slopes.reshape(-1, rows.shape[1])])

    def _before(self, flow: Flow, t: Array, rows: Rows, params: Values) -> Rows:
        return flow.motions(t, rows, params, self.rule)

    def _after(self, flow: Flow, t: Array, rows: Rows, params: Values) -> Rows:
        return flow.motions(t + self.dt, rows.at[0].add(self.dx), params, self.rule)
