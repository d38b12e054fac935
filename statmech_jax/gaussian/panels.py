"""Chooses the panels of a ray from bounds on the integrand, so that nothing can hide in one.

A panel ends where a switch flips, and is halved until the error bound of `accuracy` is small. In
the tail it is passed over if all that it can hold is negligible.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import while_any
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.accuracy import LOOSE, TINY, Accuracy
from statmech_jax.gaussian.breaks import Break, next_break
from statmech_jax.gaussian.estimates import WIDE
from statmech_jax.gaussian.integrand import Integrand
from statmech_jax.gaussian.rays import Rays
from statmech_jax.gaussian.switches import SHARP

_NEGLIGIBLE = 1e-3  # times the tolerance, for a part of the tail
_TRUSTED = 1e-4  # of what a panel seems to hold, since its centre may lie on a peak
_SAMPLED = 0.98  # of the half-width, since an edge may be a singularity
_CANCELLED = 1e36  # a radius over the rounding, as of the square of such terms; a peak's is more
_SHARP_BOUND = 0.25  # a width at which a bound can tell that an overflow has weight
_NEAR_ZERO = 1e-80  # whose third power is still above `TINY`
_FAR_WIDTH = 5.0  # times t; the weight of exp(b x) lies twice as far out as its overflow
_END_OF_FORMULA = 1 / 64  # times t: how closely the end of its values is approached


class Front(NamedTuple):
    """How far each ray has been covered.

    Attributes:
        t: The start of the next panel. It is infinite if the formula has no values beyond.
        behind: The break there.
        width: The width to try.
        trials: How many panels have been tried.
        finest: The narrowest in the bulk that the bounds have asked for.
        height: Each output times the density, on the last panel that had a value.
        rest: About what each holds beyond that panel.
        seen: The most that any panel seemed to hold, from that at its centre.
    """

    t: Array
    behind: Break
    width: Array
    trials: Array
    finest: Array
    height: Array
    rest: Array
    seen: Array

    @staticmethod
    def first(accuracy: Accuracy, outputs: int, count: int) -> "Front":
        """That at the mean."""
        zero = jnp.zeros(count)
        heights = [jnp.zeros((outputs, count))] * 3
        return Front(zero, Break(zero, zero), zero + accuracy.width, zero, zero + WIDE, *heights)


class Panel(NamedTuple):
    """A panel from the front on. There is none if its `width` is 0.

    Attributes:
        ahead: The break at its end.
        is_forced: Whether it has no bound, and cannot be narrowed.
        was_narrowed: Whether a wider one had no bound.
        rounding: A bound on that of each output times the density, at its centre.
    """

    width: Array
    ahead: Break
    is_forced: Array
    was_narrowed: Array
    rounding: Array

    @staticmethod
    def none(front: Front) -> "Panel":
        """No panel."""
        zero, no = jnp.zeros_like(front.t), jnp.zeros_like(front.t, bool)
        return Panel(zero, Break(zero, zero), no, no, jnp.zeros_like(front.height))


class Owed(NamedTuple):
    """What has to be summed in the tail, even where the integrand itself is negligible.

    Attributes:
        panel: The next panel, since the integrand or a derivative had weight up to its start.
        breaks: The panel after each break, which holds its delta functions.
        live: The closed-over values that are differentiated, up to `depth` times.
    """

    panel: Array
    breaks: Array
    live: tuple[int, ...]
    depth: int


class _Candidate(NamedTuple):
    """A panel to try.

    Attributes:
        is_empty: Whether a break lies at its very start.
        finest: See `Stretch`.
    """

    end: Array
    ahead: Break
    is_empty: Array
    finest: Array


class _Verdict(NamedTuple):
    """What the bounds say of a candidate.

    Attributes:
        has_value: Whether the formula is finite at its centre.
        is_lost: Whether it lies in the tail, and has no bound, and no value but the 0 of exp(-inf).
    """

    is_resolved: Array
    is_negligible: Array
    has_value: Array
    is_lost: Array
    height: Array
    rounding: Array


def next_panel(
    f: Integrand, rays: Rays, accuracy: Accuracy, front: Front, mass: Array, owes: Owed
) -> tuple[Front, Panel]:
    """The next panel that has to be summed, and the front at its start.

    `mass` is the sum so far of the modulus of each output.
    """
    reach, began = rays.reach(accuracy, f.enclosure.grows, owes.panel), front.t
    judged, share = _with_small_factors(rays, owes) if f.enclosure.grows else (rays, 1.0)

    def trial(state: tuple[Front, Panel]) -> tuple[Front, Panel]:
        front, last = state
        t, in_tail, is_spent = front.t, rays.in_tail(front.t), front.trials > accuracy.trials
        candidate = _candidate(f, rays, front, is_spent)
        width = candidate.end - t
        found = _judge(f, judged, accuracy, t, width, mass + _TRUSTED * front.seen, share)
        is_owed = owes.breaks & (front.behind.margin > 0) & (t < rays.underflow)
        may_pass = in_tail & ~(is_owed | (owes.panel & (t == began)))
        least = rays.narrowest(t, accuracy.tolerance)
        is_forced = (width <= least) | is_spent | (~in_tail & ~found.has_value)
        gives_up, merges, passes, stops, takes, narrows = _first_of(
            in_tail & is_spent,
            candidate.is_empty,
            may_pass & found.is_negligible,
            found.is_lost & (width <= _END_OF_FORMULA * t),
            found.is_resolved | is_forced,
        )
        merged = _merged(front.behind, candidate.ahead)
        growth = jnp.where(passes, jnp.where(last.was_narrowed, 2, 4), 1)
        finest = jnp.minimum(candidate.finest, jnp.where(narrows, width / 2, WIDE))
        is_measured = found.has_value & ~narrows
        rest = jnp.where(is_measured, found.height * rays.scale(candidate.end), front.rest)
        if rays.is_flat:  # a factor that underflows, as in x³/(1 + x⁴), hides the rest of a tail
            is_hidden = (found.height + found.rounding == 0) & (front.behind.margin == 0)
            rest = jnp.where(is_hidden & in_tail, front.rest, rest)
        front = Front(
            t=jnp.where(gives_up | stops, jnp.inf, jnp.where(passes, candidate.end, t)),
            behind=select(merges, merged, select(passes, candidate.ahead, front.behind)),
            width=jnp.where(narrows, width / 2, growth * front.width),
            trials=front.trials + 1,
            finest=jnp.where(rays.is_faint(t), front.finest, jnp.minimum(front.finest, finest)),
            height=jnp.where(is_measured, found.height, front.height),
            rest=jnp.where(gives_up & (t < rays.least_reach), mass, rest),
            seen=jnp.maximum(front.seen, width * found.height),
        )
        return front, Panel(
            width=jnp.where(takes, width, 0),
            ahead=candidate.ahead,
            is_forced=~found.is_resolved,
            was_narrowed=narrows | (last.was_narrowed & ~passes),
            rounding=found.rounding,
        )

    goes_on = lambda state: (state[1].width == 0) & (state[0].t < reach)
    return while_any(goes_on, trial, (front, Panel.none(front)))


def _with_small_factors(rays: Rays, owes: Owed) -> tuple[Rays, Array | float]:
    """Rays whose bounds speak for the derivatives too, and the least share that these may have.

    The derivative of a exp(b x) in a has weight far out even if a is small. By Cauchy's estimate it
    is at most the integrand over |a|. An `a` of 0 would hide it, so that is moved a little.
    """
    closed, least = list(rays.closed), 1.0
    for i in owes.live:
        closed[i] = jnp.where(abs(closed[i]) < _NEAR_ZERO, _NEAR_ZERO, closed[i])
        least = jnp.minimum(least, abs(closed[i]).min(0))
    return replace(rays, closed=tuple(closed)), least**owes.depth


def _first_of(*conditions: Array) -> list[Array]:
    """Where each condition is the first that holds, and then where none does."""
    chosen, left = [], jnp.ones_like(conditions[0])
    for condition in conditions:
        chosen.append(left & condition)
        left &= ~condition
    return [*chosen, left]


def _merged(first: Break, second: Break) -> Break:
    """Two breaks that rounding cannot tell apart, as one."""
    cause = jnp.where(first.margin > 0, first.cause, second.cause)
    return Break(2 * first.margin + second.margin, cause)


def _candidate(f: Integrand, rays: Rays, front: Front, is_spent: Array) -> _Candidate:
    """The first of equal panels that fill the bulk, cut short at the next break."""
    t, room, wanted = front.t, rays.bulk - front.t, jnp.where(is_spent, 1, front.width)
    count = jnp.ceil(room / wanted - 0.01)
    end = jnp.where(rays.in_tail(t) | (room == jnp.inf), t + wanted, t + room / count)
    end = jnp.where((room > 0) & (count <= 1), rays.bulk, end)
    if not f.has(*SHARP):
        return _Candidate(end, front.behind, jnp.zeros_like(is_spent), front.finest)
    start = t + front.behind.margin
    stretch = next_break(f, rays, start, jnp.maximum(end, start + rays.resolution(start)))
    is_cut = (stretch.end <= end) & ~is_spent & (t < 2 * rays.underflow)
    ahead = stretch.beyond._replace(margin=jnp.where(is_cut, stretch.beyond.margin, 0))
    is_empty = (stretch.end == start) & (ahead.margin > 0)
    return _Candidate(jnp.where(is_cut, stretch.end, end), ahead, is_empty, stretch.finest)


def _judge(
    f: Integrand,
    rays: Rays,
    accuracy: Accuracy,
    t: Array,
    width: Array,
    mass: Array,
    share: Array | float,
) -> _Verdict:
    h, in_tail, is_faint = width / 2, rays.in_tail(t), rays.is_faint(t)
    # Under a faint weight a disc need only show that nothing hides, and a narrow one gets further.
    asked = select(is_faint, LOOSE, accuracy)
    unit = ~is_faint * rays.scale(t)
    parts = rays.bounds(f.enclosure, t + h, asked.stretch * h, _SAMPLED * h, unit)
    found = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    # The bound is most exp(exponent), since far out it may overflow while the density underflows.
    most, exponent = abs(found.centre) + found.radius, 0.0
    if f.enclosure.grows:
        most, exponent = jnp.where(in_tail, 1, most), jnp.where(in_tail, found.logarithm, 0)

    at_centre = lambda a: jnp.where(a < jnp.inf, a, 0) * rays.density(t + h)
    height, rounding = at_centre(abs(found.centre)), at_centre(found.rounding)
    error = asked.factor * h * most * jnp.exp(exponent + rays.log_most(t + h, asked.stretch * h))
    # A search goes by the size of the terms, which bounds a tiny imaginary part no more closely.
    noise = rounding * jnp.where(accuracy.tolerance < LOOSE.tolerance, 1, LOOSE.tolerance / EPS)
    allowed = asked.tolerance * (mass + width * height) + width * noise + accuracy.floor
    # Terms that cancel exactly, as prox - x does where the loss is flat, leave no mass to go by.
    has_cancelled = (found.centre == 0) & (found.radius < _CANCELLED * found.rounding)
    holds = most * jnp.exp(exponent + rays.log_held(t, width))
    negligible = jnp.maximum(_NEGLIGIBLE * accuracy.tolerance, EPS / 2) * mass * share + TINY
    has_value = jnp.isfinite(found.centre).all(0)
    has_bound = ((most + exponent < jnp.inf) & ~jnp.isnan(found.centre)).all(0)
    has_ended = ~has_value
    if rays.is_flat:
        has_ended |= ((found.centre == 0) & ~(found.rounding < jnp.inf)).any(0)
    # Where the density underflows, only what overflows has weight.
    is_weightless = (t > rays.underflow) & has_value & (width < _FAR_WIDTH * t)
    return _Verdict(
        is_resolved=((error <= allowed) | has_cancelled).all(0)
        & (has_value | (width < _SHARP_BOUND)),
        is_negligible=(holds <= negligible).all(0) | is_weightless,
        has_value=has_value,
        is_lost=in_tail & has_ended & ~has_bound,
        height=height,
        rounding=rounding,
    )
