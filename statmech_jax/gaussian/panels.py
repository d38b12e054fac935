"""Chooses Gauss–Legendre panels along a ray from bounds on the integrand, so that nothing can hide.

If the integrand times the density is analytic, and at most M, on a disc of K times a panel's
half-width h, then n nodes are off by at most 64 h M / (15 (ρ² - 1) ρ^(2n - 2)), with
ρ = K + √(K² - 1). A panel is narrowed until that is small, and ends where a switch flips. In the
tail, it is passed over if all that it can hold is negligible.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import while_any
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian import normal
from statmech_jax.gaussian.breaks import Break, next_break
from statmech_jax.gaussian.enclosure import WIDE
from statmech_jax.gaussian.integrand import Integrand
from statmech_jax.gaussian.rays import Rays
from statmech_jax.gaussian.switches import SHARP

ORDER = 16
TINY = 1e-300
_NEGLIGIBLE = 1e-3  # times the tolerance, for a part of the tail
_TRUSTED = 1e-4  # of what a panel seems to hold, since its centre may lie on a peak
_SHARP_BOUND = 0.25  # a width
_SAMPLED = 0.98  # of the half-width, since an edge may be a singularity
_END_OF_FORMULA = 1 / 64  # times t: how closely a place without values or bounds is approached


class Accuracy(NamedTuple):
    """How the panels of one level are chosen.

    Attributes:
        tolerance: The error of a panel, over the average of the integrand's modulus.
        stretch: K.
        width: That of the first panel to try.
        reach: How far out an exponential is looked at.
        trials: How many panels a ray may try. It then takes wide ones, and reports their error.
        fall: ρ^-n, by which the Legendre coefficients fall from the degree n to 2n.
        factor: The bound of the error, over h M.
    """

    tolerance: Array
    stretch: Array
    width: Array
    reach: Array
    trials: Array
    fall: Array
    factor: Array

    @staticmethod
    def of(quadrature: QuadratureLevel) -> "Accuracy":
        """A comparison rule is that of the next level, which has other edges."""
        row = jnp.minimum(quadrature.level + (quadrature.probe != 0), len(_LEVELS) - 1)
        return Accuracy(*jnp.take(_LEVELS.T, row, axis=1, mode="clip"))


def _level(tolerance: float, stretch: float, *others: float) -> tuple[float, ...]:
    rho = stretch + math.sqrt(stretch**2 - 1)
    factor = 64 / (15 * (rho**2 - 1) * rho ** (2 * ORDER - 2))
    return tolerance, stretch, *others, rho**-ORDER, factor


_LEVELS = np.array(
    [
        _level(1e-4, 1.1, 3.0, 1e4, 1500),  # for a search
        _level(1e-12, 1.8, 2.25, 1e8, 20_000),
        _level(1e-15, 2.2, 1.8, 1e8, 20_000),
        _level(1e-15, 2.2, 1.3, 1e8, 20_000),
    ]
)
LAST_LEVEL = len(_LEVELS) - 2


class Front(NamedTuple):
    """How far each ray has been covered.

    Attributes:
        t: The start of the next panel. It is infinite if the formula has no values beyond.
        behind: The break there.
        width: The width to try.
        trials: How many panels have been tried.
        finest: The narrowest in the bulk that the bounds have asked for.
        height: Each output times the density, on the last panel that had a value.
        seen: The most that any panel seemed to hold, from that at its centre.
    """

    t: Array
    behind: Break
    width: Array
    trials: Array
    finest: Array
    height: Array
    seen: Array

    @staticmethod
    def first(accuracy: Accuracy, outputs: int, count: int) -> "Front":
        """That at the mean."""
        zero = jnp.zeros(count)
        height = jnp.zeros((outputs, count))
        return Front(
            zero, Break(zero, zero), zero + accuracy.width, zero, zero + WIDE, height, height
        )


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


class _Verdict(NamedTuple):
    """What the bounds say of a panel."""

    is_resolved: Array
    is_negligible: Array
    has_bound: Array
    has_value: Array
    height: Array
    rounding: Array


def next_panel(
    f: Integrand, rays: Rays, accuracy: Accuracy, front: Front, mass: Array
) -> tuple[Front, Panel]:
    """The next panel that has to be summed, and the front at its start.

    `mass` is the sum so far of the modulus of each output.
    """
    reach, began = accuracy.reach if f.enclosure.grows else normal.REACH, front.t

    def trial(state: tuple[Front, Panel]) -> tuple[Front, Panel]:
        front, last = state
        t, in_tail, is_spent = front.t, front.t >= normal.BULK, front.trials > accuracy.trials
        end, ahead, front, repeats = _end_of_panel(f, rays, front, is_spent)
        width = end - t
        found = _judge(f, rays, accuracy, t, width, mass + _TRUSTED * front.seen)
        # A break counts with the panel after it, and may owe its weight to the one before.
        passes = in_tail & found.is_negligible & ((t > began) | (front.behind.margin == 0))
        is_lost = in_tail & ~found.has_bound
        is_lost &= ~found.has_value | (t > normal.REACH)
        least = jnp.maximum(
            accuracy.tolerance * (t + accuracy.tolerance) / 100, 8 * rays.resolution(t)
        )
        is_narrowest = (width <= jnp.where(is_lost, _END_OF_FORMULA * t, least)) | is_spent
        stops = (is_lost & is_narrowest & ~found.has_value) | (in_tail & is_spent)
        passes = (passes | (is_lost & is_narrowest)) & ~repeats
        is_forced = is_narrowest | (~in_tail & ~found.has_value)
        # Where the formula overflows, only a sharp bound can tell that it has weight.
        is_ready = found.is_resolved & (found.has_value | (width < _SHARP_BOUND))
        is_taken = (is_ready | is_forced) & ~(passes | stops | repeats)
        narrows = ~(is_taken | passes | repeats)
        growth = jnp.where(passes, jnp.where(last.was_narrowed, 2, 4), 1)
        height = jnp.where(found.has_value & ~narrows, found.height, front.height)
        front = Front(
            t=jnp.where(stops, jnp.inf, jnp.where(passes, end, t)),
            behind=select(passes, ahead, front.behind),
            width=jnp.where(narrows, width / 2, growth * front.width),
            trials=front.trials + 1,
            finest=jnp.where(
                narrows & ~in_tail, jnp.minimum(front.finest, width / 2), front.finest
            ),
            height=jnp.where(is_spent & (t < normal.REACH), mass, height),
            seen=jnp.maximum(front.seen, width * found.height),
        )
        was_narrowed = narrows | (last.was_narrowed & ~passes)
        width = jnp.where(is_taken, width, 0)
        return front, Panel(width, ahead, ~found.is_resolved, was_narrowed, found.rounding)

    goes_on = lambda state: (state[1].width == 0) & (state[0].t < reach)
    return while_any(goes_on, trial, (front, Panel.none(front)))


def _end_of_panel(
    f: Integrand, rays: Rays, front: Front, is_spent: Array
) -> tuple[Array, Break, Front, Array]:
    """The end to try and the break there; or else a front with a break at its very start.

    Equal panels fill the bulk.
    """
    t, room, wanted = front.t, normal.BULK - front.t, jnp.where(is_spent, 1, front.width)
    count = jnp.ceil(room / wanted - 0.01)
    end = jnp.where(room > 0, jnp.where(count > 1, t + room / count, normal.BULK), t + wanted)
    if not f.has(*SHARP):
        return end, front.behind, front, jnp.zeros_like(is_spent)
    start = t + front.behind.margin
    stretch = next_break(f, rays, start, jnp.maximum(end, start + rays.resolution(start)))
    counts = ~is_spent & (t < 2 * normal.REACH)
    repeats = counts & (stretch.end == start) & (stretch.beyond.margin > 0) & (start <= end)
    counts &= (stretch.end <= end) & ~repeats
    ahead = stretch.beyond._replace(margin=jnp.where(counts, stretch.beyond.margin, 0))
    cause = jnp.where(front.behind.margin > 0, front.behind.cause, stretch.beyond.cause)
    behind = select(
        repeats, Break(2 * front.behind.margin + stretch.beyond.margin, cause), front.behind
    )
    finest = jnp.minimum(front.finest, jnp.where(room > 0, stretch.finest, WIDE))
    return (
        jnp.where(counts, stretch.end, end),
        ahead,
        front._replace(behind=behind, finest=finest),
        repeats,
    )


def _judge(
    f: Integrand, rays: Rays, accuracy: Accuracy, t: Array, width: Array, mass: Array
) -> _Verdict:
    h, in_tail = width / 2, t >= normal.BULK
    # In the tail a disc need only show that nothing hides, and a narrow one gets further.
    strictness = select(in_tail, Accuracy(*_LEVELS[0]), accuracy)
    parts = rays.bounds(f.enclosure, t + h, strictness.stretch * h, _SAMPLED * h, ~in_tail)
    found = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    most = abs(found.centre) + found.radius

    def weighted(log_density: Array) -> Array:
        if not f.enclosure.grows:
            return most * jnp.exp(log_density)
        # Far out the integrand may overflow while the density underflows.
        return jnp.where(in_tail, 1, most) * jnp.exp(
            jnp.where(in_tail, found.logarithm, 0) + log_density
        )

    finite = lambda a: jnp.where(a < jnp.inf, a, 0)
    height, rounding = (
        finite(a * normal.density(t + h)) for a in (abs(found.centre), found.rounding)
    )
    error = strictness.factor * h * weighted(normal.log_most(t + h, strictness.stretch * h))
    holds = weighted(-t * t / 2) / t
    allowed = strictness.tolerance * (mass + width * height) + width * rounding + TINY
    return _Verdict(
        is_resolved=(error <= allowed).all(0),
        is_negligible=(
            holds <= jnp.maximum(_NEGLIGIBLE * accuracy.tolerance, EPS / 2) * mass + TINY
        ).all(0),
        has_bound=((found.logarithm if f.enclosure.grows else most) < jnp.inf).all(0),
        has_value=jnp.isfinite(found.centre).all(0),
        height=height,
        rounding=rounding,
    )
