"""The next place on a ray where a switch flips, by interval Newton steps.

A switch g cannot vanish within |g| over its largest slope toward zero. Such steps never pass a
root, converge to it quadratically, and are exact for a straight switch.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import while_any
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.estimates import WIDE
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.rays import Rays

_MOST_STEPS = 200  # in one search, after which the stretch so far makes a panel
_BLIND_STEP = 0.25  # beside a switch that is not finite, of which only the sign can be watched


class Break(NamedTuple):
    """A flip.

    Attributes:
        margin: A distance from it at which the side is beyond doubt. It is 0 for no flip.
        cause: The switch. Of several that flip together, the first is the cause of the others.
    """

    margin: Array
    cause: Array


class Stretch(NamedTuple):
    """Where no switch flips.

    Attributes:
        end: The place t up to which that is known.
        beyond: The flip there.
        finest: The shortest step past a switch that turns round without flipping.
    """

    end: Array
    beyond: Break
    finest: Array


class _Outlook(NamedTuple):
    """For each switch at one place. Its `sign` is 0 where that is rounding, and 2 for NaN."""

    sign: Array
    safe: Array
    margin: Array
    turns: Array


class _Search(NamedTuple):
    """The next `step` from the end of what is `known`, and the radius to `look` over from there."""

    known: Stretch
    signs: Array
    step: Array
    look: Array
    tries: Array


def next_break(f: Integrand, rays: Rays, start: Array, limit: Array) -> Stretch:
    """The stretch from `start` on. Curved switches are followed only as far as `limit`."""
    zero = jnp.zeros_like(start)
    if f.is_straight:
        ahead = _outlook(f, rays, start, zero)
        return Stretch(start + ahead.safe.min(0), _first(f, ahead), zero + WIDE)

    def advance(now: _Search) -> _Search:
        known, look = now.known, now.look
        t, least = known.end + now.step, 4 * rays.resolution(known.end)
        ahead = _outlook(f, rays, t, look)
        # A step may pass a flip only where a bound was an estimate, or there was none.
        flipped = (ahead.sign != now.signs) & (ahead.sign * now.signs != 0)
        is_found = jnp.where(flipped.any(0), now.step <= least, (ahead.safe == 0).any(0))
        there = ahead._replace(safe=zero, margin=2 * least)
        found = select(is_found, _first(f, select(flipped, there, ahead)), known.beyond)
        step = jnp.clip(ahead.safe.min(0), jnp.where(look <= least, least, 0), look)
        turns = (ahead.turns & (ahead.safe < look)).any(0)
        onward = _Search(
            known=Stretch(t, found, jnp.minimum(known.finest, jnp.where(turns, look, WIDE))),
            signs=jnp.where(ahead.sign == 0, now.signs, ahead.sign),
            step=jnp.minimum(step, limit - t),
            look=jnp.maximum(jnp.clip(4 * step, look / 8, limit - start), least),
            tries=now.tries + 1,
        )
        back = now._replace(step=now.step / 2, look=now.step, tries=now.tries + 1)
        return select(flipped.any(0) & ~is_found, back, onward)

    def goes_on(now: _Search) -> Array:
        return (now.known.beyond.margin == 0) & (now.known.end < limit) & (now.tries < _MOST_STEPS)

    signs = jnp.zeros((len(_with_stairs(f)), len(start)))
    first = _Search(
        Stretch(start, Break(zero, zero), zero + WIDE), signs, zero, limit - start, zero
    )
    return while_any(goes_on, advance, first).known


def _with_stairs(f: Integrand) -> np.ndarray:
    """Each switch, and again those that jump at the integers: one lies below, and one above."""
    return np.append(np.arange(len(f.is_stairs)), np.flatnonzero(f.is_stairs))


def _outlook(f: Integrand, rays: Rays, t: Array, look: Array) -> _Outlook:
    g, slope = rays.bounds(f.switch_enclosure, t, look, look)
    if f.is_stairs.any():
        g = g._replace(centre=g.centre - jnp.where(f.is_stairs[:, None], jnp.floor(g.centre), 0))
        g, slope = jax.tree.map(lambda a: a[_with_stairs(f)], (g, slope))
        g = g._replace(centre=g.centre.at[len(f.is_stairs) :].add(-1))
    size, rate = abs(g.centre), rays.sd * abs(slope.centre)
    toward = -rays.step * jnp.sign(g.centre) * slope.centre
    if f.is_straight:
        safe, blind = jnp.where(toward > 0, size / toward, jnp.inf), jnp.inf
        is_flat = rate == 0
    else:
        toward += rays.sd * slope.radius
        # The least step keeps a root apart from a place that has no bound.
        safe, blind = jnp.fmax(size / toward, 1e-300), _BLIND_STEP
        safe = jnp.where((toward <= 0) | (size > g.radius), jnp.inf, safe)
        if f.switch_enclosure.grows:
            blind = jnp.where(jnp.isinf(g.centre), jnp.where(g.may_vanish, 1e-300, jnp.inf), blind)
        is_flat = abs(slope.centre) <= 2 * slope.rounding
    # Two formulas that are equal, with equal slopes, make no break.
    is_root, is_finite = size <= 2 * g.rounding, size + g.rounding < jnp.inf
    safe = jnp.where(is_finite, jnp.where(is_root, jnp.where(is_flat, jnp.inf, 0), safe), blind)
    margin = jnp.where(is_finite & (rate > 0), 8 * (g.rounding + EPS * size) / rate, 0)
    sign = jnp.where(is_root & is_finite, 0, jnp.nan_to_num(jnp.sign(g.centre), nan=2))
    return _Outlook(sign, safe, margin + 4 * rays.resolution(t), slope.radius >= abs(slope.centre))


def _first(f: Integrand, ahead: _Outlook) -> Break:
    is_there = (ahead.safe <= ahead.safe.min(0) + ahead.margin) & (ahead.safe < jnp.inf)
    cause = jnp.where(is_there, _with_stairs(f)[:, None], np.inf).min(0)
    return Break(jnp.where(is_there, ahead.margin, 0).max(0), cause)


def displacement(f: Integrand, order: int, x: Array, cause: Array, closed: Closed) -> Array:
    """How far a break beside x moves with the closed-over values: 0, but with derivatives.

    Each Newton step doubles the order up to which those are right. This is for one lane.
    """
    switch = lambda x: jnp.where(np.arange(len(f.is_stairs)) == cause, f.values(x, closed), 0).sum()
    moved = jnp.zeros(())
    for _ in range(1 if f.is_straight else math.ceil(math.log2(order + 1))):
        value, slope = jax.jvp(switch, (x + moved,), (jnp.ones(()),))
        moved -= (value - lax.stop_gradient(value)) / jnp.where(slope == 0, jnp.inf, slope)
    return moved
