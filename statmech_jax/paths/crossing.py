"""A step across a jump of the rates, taken again in two straight pieces, and the drift beyond it.

The control of the error makes such a step very short, but the method's estimate then says little
of its error. And a path that is off by δ meets the jump at another time, which changes δ.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.batches import zeros_unless
from statmech_jax._jax.programs import label, trace_program
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.switches import Kind, signed_switches
from statmech_jax.paths.flow import Flow, Vector
from statmech_jax.paths.watch import is_polynomial_in

REACH = 2.0  # steps within which a jump is sought: a stage may feel one that the path does not meet
HALVINGS = 22  # of that reach, to far below the error that is claimed
CLEAR = 0.01  # of the step: how far from the jump the rates on each side are taken
LOCATED = 1e-3  # of the step: the error that is claimed for the time of the jump
TIME_ULPS = 16  # and its rounding
MOST_RANKED = 2048  # entries of a maximum or a sort, which has a switch for each pair of them
_RANKINGS = ("reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin", "sort", "top_k")


class Crossing(NamedTuple):
    """What a jump adds to the end of a step, and to the drift there.

    Attributes:
        rates: Those at the end, of the scalars that have a shift.
    """

    shift: Vector
    drift: Vector
    rates: Vector


def crossing(
    flow: Flow,
    times: tuple[Array, Array],
    states: tuple[Vector, Vector],
    drift: Vector,
    local: Vector,
    is_accurate: Array,
    params: Values,
    rule: QuadratureLevel,
) -> Crossing:
    """That of a step that `is_accurate`. It has carried the `drift`, and adds its `local` error."""
    (t0, t1), (x0, x1) = times, states
    dt, start, stop = t1 - t0, jnp.append(t0, x0), jnp.append(t1, x1)
    rates = jax.jit(lambda point: flow.motion(point[0], point[1:], params, rule))
    if (switches := _switches(rates, start)) is None:
        return Crossing(*jnp.zeros((3, len(x0))))
    first = rates(start)
    ahead = lambda share: start + share * dt * jnp.append(1, first)
    signs = jnp.sign(switches(start))
    # At a zero itself either formula may hold, so that counts as neither side.
    flips = lambda point: ((now := jnp.sign(switches(point))) != signs) & (abs(now) > 0)

    def in_two_pieces() -> Crossing:
        def halve(_: Array, bracket: Array) -> Array:
            middle = bracket.mean()
            return bracket.at[flips(ahead(middle)).any().astype(int)].set(middle)

        below, above = jax.lax.fori_loop(0, HALVINGS, halve, jnp.array([0, REACH]))
        sides = ahead(below * (1 - CLEAR)), ahead(above + CLEAR)
        before, after, last = jax.vmap(rates)(jnp.stack([*sides, stop]))
        is_met, share = above <= 1, jnp.minimum(above, 1)
        end = ahead(share)[1:] + (1 - share) * dt * after
        bend = abs(before - first) + is_met * abs(rates(jnp.append(t1, end)) - after)
        is_straight = bend < LOCATED * abs(after - before)
        jump = jnp.where(is_straight, after, last) - first
        # A change that the method has followed to high order is no jump, and nor is a kink.
        has_jumped = (abs(local) > LOCATED * dt * abs(jump)) & (jump != 0)
        has_jumped &= (has_jumped & (abs(after - before) > abs(jump) / 4)).any()

        along = lambda *change: jax.jvp(switches, (ahead(below),), (jnp.append(*change),))[1]
        delays = jnp.nan_to_num(-along(0, drift) / along(1, first))
        delays = jnp.where(is_met & flips(ahead(1)), delays, 0)
        beyond = drift - jump * delays[abs(delays).argmax()]
        error = jnp.where(is_straight, LOCATED * dt * abs(jump), dt * abs(jump) + abs(local))
        beyond += jnp.copysign(error + TIME_ULPS * EPS * t1 * abs(jump), beyond)
        return Crossing(
            jnp.where(has_jumped & is_straight, end - x1, 0),
            jnp.where(has_jumped, beyond - (drift + local), 0),
            jnp.where(is_met, after, before),
        )

    is_needed = is_accurate & (flips(ahead(REACH)) | flips(stop)).any()
    return Crossing(*(jnp.where(is_needed, a, 0) for a in zeros_unless(is_needed, in_two_pieces)))


def _switches(rates: Callable[[Array], Vector], point: Array) -> Callable[[Array], Array] | None:
    """The values at whose zeros the rates may jump, if there are any and they are not too many."""
    program = trace_program(rates, point)[0]
    if is_polynomial_in(program, [True]):
        return None
    rankings = (e for e in program.walk() if label(e) in _RANKINGS)
    if any(np.prod(e.invars[0].aval.shape) > MOST_RANKED for e in rankings):  # type: ignore
        return None
    switches = jax.jit(lambda point: signed_switches(rates, point, (Kind.JUMP, Kind.STAIRS)))
    return switches if switches.eval_shape(point).size else None
