"""The march along each ray: choose a panel, sum it, and accept it or try a narrower one.

The bounds that choose a panel hold for the integrand. Its derivatives have the same singularities
but other sizes, and a part of it may have no bound. So the sums are checked too, by the highest
Legendre coefficients of each row (null rules).
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import in_lanes
from statmech_jax._jax.sharing import shared
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.accuracy import LOOSE, TINY, Accuracy
from statmech_jax.gaussian.normal import REACH
from statmech_jax.gaussian.panels import Front, Owed, Panel, next_panel
from statmech_jax.gaussian.rays import Rays
from statmech_jax.gaussian.rows import Rows
from statmech_jax.gaussian.sums import Sums, sum_panel
from statmech_jax.gaussian.ties import nudged, parting

_UNBOUNDED = 100.0  # times the tolerance, for a null rule that no bound backs and that so overrates
_NOISE = 1e-8  # an error, over the mass, that is put down to rounding once it stops falling
_PATIENCE = 0.02  # the share of its trials that a ray may reject before its tolerance grows
_SLIVER = 1e-4  # a width on which the density is as good as straight
_FORCED = 30.0  # the error of a panel on a singularity, over what its null rules show
_JUMP_WIDTH, _JUMP_SIZE = 1e-7, 1e-6  # a panel that holds a jump, and its height over the mass


class March(NamedTuple):
    """The state on each ray.

    Attributes:
        doubt: For each row, the error that no finer panel has removed.
        rounding: That of each output.
        rejected: The error over the mass of the last panel, if that was rejected.
        jumps: The rows in which a jump has turned up away from any break.
        lingers: Whether a row still had weight at the end of the last panel.
        nudge: What parts the ties so far, for each live value.
    """

    front: Front
    sums: Sums
    doubt: Array
    rounding: Array
    rejected: Array
    rejections: Array
    jumps: Array
    lingers: Array
    nudge: Array

    @staticmethod
    def first(rows: Rows, accuracy: Accuracy, count: int) -> "March":
        """That at the start of so many rays."""
        front, sums = Front.first(accuracy, rows.f.outputs, count), Sums.zeros(rows, count)
        by_row, zero, nudge = sums.mass, front.t, jnp.zeros((rows.size, count))
        return March(
            front, sums, by_row, front.height, zero + jnp.inf, zero, by_row != 0, zero != 0, nudge
        )


def _tolerance(rows: Rows, accuracy: Accuracy) -> Array:
    """That of the null rules."""
    factor = 1 if rows.f.is_bounded else _UNBOUNDED
    return jnp.minimum(factor * accuracy.tolerance, 10 * LOOSE.tolerance)


def march(rows: Rows, rays: Rays, accuracy: Accuracy, start: March) -> March:
    """The state once all rays have ended. If one has met a tie, they all go a second time."""
    if not rows.may_tie:
        return _to_the_end(rows, rays, accuracy, start)

    def again(state: tuple[Array, March]) -> tuple[Array, March]:
        closed = nudged(
            rays.closed, rows.wanted.live, rays.from_lanes(rays.to_lanes(state[1].nudge))
        )
        return state[0] + 1, _to_the_end(rows, replace(rays, closed=closed), accuracy, start)

    goes_on = lambda state: state[0] < jnp.where((state[1].nudge != 0).any(), 2, 1)
    return lax.while_loop(goes_on, again, (jnp.array(0), start))[1]


def _to_the_end(rows: Rows, rays: Rays, accuracy: Accuracy, start: March) -> March:
    """Choose a panel and sum it, over and over."""
    f = rows.f
    has_breaks = _is_tight(accuracy) & (rows.wanted.orders != (0,))

    def add_where_open(now: March, panel: Panel) -> March:
        return select(panel.width > 0, _add(rows, rays, accuracy, now, panel), now)

    add = shared(add_where_open, start, Panel.none(start.front))

    def step(state: tuple[March, Array]) -> tuple[March, Array]:
        now = state[0]
        mass = now.sums.mass[: f.outputs] + now.rounding / accuracy.tolerance
        owes = Owed(now.lingers, has_breaks, rows.wanted.live, len(rows.wanted.orders) - 1)
        front, panel = next_panel(f, rays, accuracy, now.front, mass, owes)
        is_open = (panel.width > 0).any()  # the last turn only passes over the tails
        return lax.cond(is_open, add, lambda now, _: now, now._replace(front=front), panel), is_open

    return lax.while_loop(lambda state: state[1], step, (start, jnp.array(True)))[0]


def _add(rows: Rows, rays: Rays, accuracy: Accuracy, now: March, panel: Panel) -> March:
    """The state after a panel has been summed, and accepted or rejected."""
    front, (sums, null, last) = now.front, sum_panel(rows, rays, now.front, panel)
    mass = now.sums.mass + sums.mass + TINY
    # An edge on a break is itself known only to rounding.
    blur = jnp.minimum((front.behind.margin + panel.ahead.margin) / 8, panel.width * (front.t > 0))
    rounding = panel.width * panel.rounding + blur * front.height
    # A tail that has cancelled to 0, as that of ln(1 - exp(-x)) does, would round without end.
    rounding *= ~rays.in_tail(front.t) | (sums.mass[: len(rounding)] != 0)
    grain = rays.resolution(front.t) / panel.width
    error, matters = _errors(rows, accuracy, sums.mass + TINY, null, rounding, grain)
    # A higher derivative needs fewer digits.
    relative = jnp.where(matters, error / mass * 0.1**rows.depths, 0).max(0)
    impatience = jnp.maximum(now.rejections - _PATIENCE * accuracy.trials, 0)
    excess = relative / _tolerance(rows, accuracy) * jnp.exp(-impatience / 8)
    is_noise = (relative > now.rejected) & (relative < _NOISE) & (not rows.f.may_jump)
    # Where floats do not resolve x, a narrower panel still resolves the density.
    is_singular = panel.is_forced | (panel.width <= 8 * rays.resolution(front.t))
    is_narrowest = is_singular & ((panel.width < _SLIVER) | (front.trials > accuracy.trials))

    is_doubtful = (impatience > 0) | is_noise | (not rows.f.is_bounded)
    doubt = jnp.where(is_narrowest, _FORCED * null, jnp.where(is_doubtful, error, 0))
    is_jump = (panel.width < _JUMP_WIDTH) & (null > _JUMP_SIZE * panel.width * mass)
    is_jump &= (is_singular | rows.f.may_jump) & (null > _NOISE * sums.mass)
    has_values = jnp.isfinite(sums.mass[: rows.f.outputs]).any(0)
    nudge = now.nudge
    if rows.may_tie:
        at_the_break = rays.at(front.t), rays.sd * front.behind.margin, rays.closed
        nudge += in_lanes(partial(parting, rows.f, rows.wanted.live), *at_the_break)
    accepted = March(
        front=_beyond(rays, now, panel, excess, has_values),
        sums=jax.tree.map(jnp.add, now.sums, sums),
        doubt=now.doubt + doubt,
        rounding=now.rounding + rounding,
        rejected=jnp.full_like(relative, jnp.inf),
        rejections=now.rejections,
        jumps=now.jumps | is_jump,
        lingers=(last * rays.scale(front.t + panel.width) > accuracy.tolerance * mass).any(0),
        nudge=nudge,
    )
    narrower = front._replace(width=panel.width * jnp.where(excess < 1e3, 0.6, 0.35))
    rejected = now._replace(front=narrower, rejected=relative, rejections=now.rejections + 1)
    return select(~(excess > 1) | is_noise | is_narrowest, accepted, rejected)


def _is_tight(accuracy: Accuracy) -> Array:
    """Whether the derivatives are watched. A search can do with the panels of the integrand."""
    return accuracy.tolerance < LOOSE.tolerance


def _errors(
    rows: Rows, accuracy: Accuracy, mass: Array, null: Array, rounding: Array, grain: Array
) -> tuple[Array, Array]:
    """The error of each row on one panel, and whether it is a reason to narrow that.

    `grain` is the spacing of the floats over its width, which limits the digits of every row.
    """
    # Where the integrand is known to be analytic, the coefficients go on falling as they have.
    error = null * jnp.clip(null / mass, accuracy.fall, 1) if rows.f.is_bounded else null
    share = jnp.minimum(rounding / mass[: len(rounding)], jnp.clip(100 * grain, 1e-6, 1))
    noise = 16 * (rows.of_outputs(rounding) + (rows.of_outputs(share) + EPS) * mass)
    # A derivative that cancels to nothing is left with the rounding of the others.
    noise += (rows.depths > 0) * 64 * EPS * mass.max(0)
    is_watched = (rows.depths == 0) | _is_tight(accuracy) | (not rows.f.is_bounded)
    return error, is_watched & (error > noise + accuracy.floor)


def _beyond(rays: Rays, now: March, panel: Panel, excess: Array, has_values: Array) -> Front:
    """The front after a panel. The first candidate in the tail is all of it."""
    front, end = now.front, now.front.t + panel.width
    was_easy = ~panel.was_narrowed & (now.rejected == jnp.inf) & (panel.ahead.margin == 0)
    growth = jnp.where(excess < 1e-6, 3, jnp.where(excess < 1e-2, 2, 1.25))
    growth = jnp.where(was_easy, growth, 1) * rays.scale(end) / rays.scale(front.t)
    leaves_bulk = (front.t < rays.bulk) & (end > rays.bulk * (1 - 4 * EPS))
    return front._replace(
        t=jnp.where(has_values, jnp.where(leaves_bulk, rays.bulk, end), jnp.inf),
        behind=panel.ahead,
        width=jnp.where(leaves_bulk, REACH, growth * front.width),
    )
