"""The derivatives of a path across a jump of its rates.

A change of the parameters delays the time at which the path meets a jump by some δτ, and for so
long the earlier rates hold in place of the later ones. So a derivative jumps by (F⁻ − F⁺) δτ, which
is called its *saltation*. The variational equations know nothing of that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from statmech_jax._jax.programs import simplified
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.switches import SHARP, Kind, signed_switches
from statmech_jax.paths.flow import Flow, Rows, Vector

JUST_BEFORE = 1 - 4 * EPS  # times a time: a jump that lies exactly there has not yet happened
CLEARANCE = 1e-11  # of the time: the width of a bracket around a jump, and the room on each side
PARTED = 1e-9  # of the time, between two jumps that coincide, in order to see the rates between
LEAST_JUMP = 1e-6  # a relative change of the rates across a bracket, or between two delays
MOST_JUMPS = 4  # in a step; true ones make it short, so more are the signs of rounding


class _Crossed(NamedTuple):
    """What the jumps up to a time have added to the rows, and the signs of the switches there."""

    t: Array
    signs: Bool[Array, " switches"]
    added: Rows
    jumps: Array


def saltation(
    flow: Flow,
    curve: Callable[[Array], Rows],
    ends: tuple[Array, Array],
    params: Values,
    rule: QuadratureLevel,
    negligible: Vector,
) -> Rows | float:
    """What the jumps within a step add to the rows, unless those of the rates are `negligible`."""
    if not flow.varied:
        return 0.0
    # A kink of the rates is a jump in the equations of their first derivatives.
    kinds = SHARP if len(flow.varied) > 1 else (Kind.JUMP, Kind.STAIRS)

    def switches(t: Array, x: Vector, params: Values) -> Array:
        motion = lambda point: flow.motion(point[0], point[1:], params, rule)
        return signed_switches(motion, jnp.append(t, x), kinds)

    switches, (t0, t1) = simplified(switches, ends[0], negligible, params), ends
    signs = lambda t: switches(JUST_BEFORE * t, curve(t)[0], params) > 0
    if not (at_start := signs(t0)).size:
        return 0.0
    at_end = signs(t1)

    def clear_of(t: Array, side: int) -> tuple[Array, Vector]:
        x, dt = curve(t)[0], side * CLEARANCE * t1
        return t + dt, x + dt * flow.motion(t, x, params, rule)

    def cross(now: _Crossed) -> _Crossed:
        below, above = _bisected(lambda t: (signs(t) != now.signs).any(), now.t, t1)
        (t, x), (later, beyond) = clear_of(below, -1), clear_of(above, 1)
        flipped = (switches(later, beyond, params) > 0) != now.signs
        flipped |= signs(above) != now.signs
        jump = _Jump(switches, flipped, later - t, beyond - x, rule)
        rows = (curve(below) + now.added).at[0].set(x)
        before, after = jump.rates(flow.without_last_order, t, rows, params)
        least = LEAST_JUMP * jnp.maximum(abs(before), abs(after)) + negligible
        added = jump.across(flow, t, rows, params) - rows
        added = jnp.where((abs(after - before) > least).any(), added, 0)
        return _Crossed(later, now.signs ^ flipped, now.added + added, now.jumps + 1)

    goes_on = lambda now: (now.signs != at_end).any() & (now.t < t1) & (now.jumps < MOST_JUMPS)
    first = _Crossed(t0, at_start, jnp.zeros_like(curve(t0)), jnp.zeros((), int))
    return jax.lax.while_loop(goes_on, cross, first).added


def _bisected(is_past: Callable[[Array], Array], t0: Array, t1: Array) -> tuple[Array, Array]:
    def halved(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        past = is_past(middle := (bracket[0] + bracket[1]) / 2)
        return jnp.where(past, bracket[0], middle), jnp.where(past, middle, bracket[1])

    return jax.lax.while_loop(lambda now: now[1] - now[0] > CLEARANCE * t1, halved, (t0, t1))


@dataclass(frozen=True)
class _Jump:
    """A jump just ahead of a point.

    Attributes:
        switches: Functions of t, x and the parameters. It lies at the zero of those that `flip`.
        dt: How much later the path is beyond it.
        dx: How much further.
    """

    switches: Callable[[Array, Vector, Values], Array]
    flip: Bool[Array, " switches"]
    dt: Array
    dx: Vector
    rule: QuadratureLevel

    def rates(self, flow: Flow, t: Array, rows: Rows, params: Values) -> tuple[Rows, Rows]:
        """Those of the rows of `flow`, which come first among `rows`: before the jump and after."""
        rows = rows[: flow.count_rows(params)]
        return self._before(flow, t, rows, params), self._after(flow, t, rows, params)

    def across(self, flow: Flow, t: Array, rows: Rows, params: Values) -> Rows:
        """The rows after their saltation. Each order differentiates that of the one below.

        Switches that coincide may be delayed unequally. A first derivative can follow two delays.
        """
        if not flow.varied:
            return rows
        lower, (point, moved) = flow.without_last_order, flow.last_varied(params)
        blocks = rows.reshape(1 + len(point), -1, rows.shape[1])
        switches = lambda t, x, point: self.switches(t, x, moved(point))
        change = lambda *tangents: jax.jvp(switches, (t, rows[0], point), tangents)[1]
        before = self._before(lower, t, blocks[0], params)
        speeds = change(jnp.ones_like(t), before[0], jnp.zeros_like(point))

        def along(d_rows: Rows, d_point: Array) -> tuple[Rows, Rows]:
            delays = -change(jnp.zeros_like(t), d_rows[0], d_point) / speeds
            delay, lag, are_two = self._two_of(delays)
            crossed = lambda t, rows, point: self.across(lower, t, rows, moved(point))
            tangents = delay, d_rows + delay * before, d_point
            value, slope = jax.jvp(crossed, (t, blocks[0], point), tangents)
            after = self._after(lower, t, value, params)
            slope -= delay * after
            if lower.varied:
                return value, jnp.where(lag == 0, slope, np.nan)

            def between(side: Array) -> Vector:
                """The rates once the switches that lag have been moved behind or ahead."""
                size = side * PARTED * t / jnp.where(lag == 0, np.inf, lag)
                dt = size * (delay + lag / 2)
                x = rows[0] + dt * before[0] + size * d_rows[0]
                return flow.motion(t + dt, x, moved(point + size * d_point), self.rule)

            behind, ahead = jax.vmap(between)(jnp.array([1.0, -1.0]))
            their_jump = (behind - after + before - ahead) / 2
            return value, jnp.where(are_two, slope + lag * their_jump, np.nan)

        value, slopes = jax.vmap(along, out_axes=(None, 0))(blocks[1:], jnp.eye(len(point)))
        return jnp.concatenate([value, slopes.reshape(-1, rows.shape[1])])

    def _two_of(self, delays: Array) -> tuple[Array, Array, Array]:
        """The delay of one switch, the lag of another behind it, and whether there is no third."""
        delay = delays[self.flip.argmax()]
        lags = jnp.where(self.flip, delays - delay, 0)
        lag = lags[abs(lags).argmax()]
        least = LEAST_JUMP * (abs(delay) + abs(lag))
        are_two = (jnp.minimum(abs(lags), abs(lags - lag)) <= least).all()
        return delay, jnp.where(abs(lag) > least, lag, 0), are_two

    def _before(self, flow: Flow, t: Array, rows: Rows, params: Values) -> Rows:
        return flow.motions(t, rows, params, self.rule)

    def _after(self, flow: Flow, t: Array, rows: Rows, params: Values) -> Rows:
        return flow.motions(t + self.dt, rows.at[0].add(self.dx), params, self.rule)
