"""The cap on each variable's own step.

A min–max problem has no merit function, so steps are capped as in Rprop: a cap halves when its
variable turns round, which is a bisection, and grows while the variable keeps its direction.
"""

from typing import NamedTuple

import numpy as np

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.solver.chart import Frame, PerScalar, on_bound, stretch_size
from statmech_jax.solver.local.records import (
    FIRST_CAP,
    Flags,
    NewtonConfig,
    NewtonState,
    Pivots,
    bounds,
)

LEAST_CAP_SHARE = 1 / 8  # a variable may turn round after a tiny step only because another moved
LONGEST = 1e30  # stands for an infinite step
LONG = 0.5  # a step after which a turn counts as an overshoot, however short the way back is
NOISE = 1e-14  # a step whose sign is rounding
ESCAPE = 0.25  # the least step away from a point of the wrong curvature
STEADY_SHARE = 0.75  # steps that shrink no more than this follow a power law
ROOT_LEAP, ALIKE = 1e3, 0.07  # steps toward a root are doubled up to this, if they differ so little
OFF_CENTRE = 1e-6  # a position further from 1 has a side


class Site(NamedTuple):
    """Where each scalar lies between the bounds of its stage.

    Attributes:
        side: -1 or +1 on the lower or the upper bound, else 0.
        outbound: Whether its last step led away from the centre.
    """

    low: PerScalar
    high: PerScalar
    side: PerScalar
    outbound: Flags

    @staticmethod
    def of(state: NewtonState, config: NewtonConfig, frame: Frame) -> "Site":
        """The site of the position to evaluate."""
        low, high = bounds(frame, config.to_limit)
        outbound = state.taken * (state.r - 1) > OFF_CENTRE * abs(state.taken)
        return Site(low, high, on_bound(state.r, low, high), outbound)


def own_steps(state: NewtonState, pivots: Pivots, frame: Frame, site: Site) -> NewtonState:
    """The state with the next own step of each variable, and with its cap brought up to date."""
    xp, r, (low, high, side, outbound) = namespace(state), state.r, site
    size, heading = stretch_size(pivots.newton, frame.skew, LONGEST), xp.sign(pivots.newton)
    # Leave a point of the wrong curvature even if it is stationary, and a plateau for the centre.
    concave, plateau = pivots.curvature < 0, (pivots.terms == 0) & (pivots.slope == 0)
    undecided = (heading == 0) | (concave & (size < NOISE))
    heading = xp.where(undecided, xp.where(side > 0, -1.0, 1.0), heading)
    heading = xp.where(plateau, xp.where(outbound == (r > 1), 1.0, -1.0), heading)
    size = xp.where(concave, xp.maximum(size, ESCAPE), size)
    size = xp.where(plateau, xp.where(outbound, LONGEST, xp.maximum(r, 1 / r) - 1), size)
    size = xp.where(pivots.active == 0, size, 0)
    # A leap from far out ends near the centre, where most states lie, and none ends past a bound.
    ceiling, floor = xp.where(r < 1, 1 + FIRST_CAP, high), xp.where(r > 1, 1 / (1 + FIRST_CAP), low)
    room = xp.where(heading > 0, ceiling, r) / xp.where(heading > 0, r, floor) - 1

    before, kept = xp.abs(state.taken), heading * state.taken > 0
    streak = xp.where(kept, state.streak + 1, xp.where(before == 0, state.streak, 0))
    # Newton's method crosses a power law only slowly, so such steps are doubled.
    steady = kept & (size > STEADY_SHARE * state.proposed)
    wanted, half = xp.where(steady, xp.maximum(size, doubled(before)), size), halved(before)
    overshot = (heading * state.taken < 0) & ((size > half) | (before > LONG))
    cap = xp.where((streak >= 2) & (wanted > state.cap), doubled(state.cap), state.cap)
    cap = xp.where(overshot, shrunk(state.cap, half), cap)
    taken = heading * xp.minimum(xp.minimum(wanted, cap), xp.maximum(room, FIRST_CAP))
    return state._replace(cap=cap, taken=taken, proposed=size, streak=streak)


def root_steps(state: NewtonState, pivots: Pivots, has_passed: Flags) -> NewtonState:
    """`own_steps` for variables that Newton's method moves together, with no sign forced.

    Their steps also turn round where the Hessian is singular, and a bisection would end there. So a
    cap shrinks only once a variable `has_passed` its root. The steps are taken in ln r. In r most
    would cross an end and be cut to one length, which loses their direction.
    """
    xp, r, before = namespace(state), state.r, abs(state.taken)
    is_blind = pivots.terms == 0  # f has underflowed, and the way back leads to the centre
    step = xp.where(is_blind & (pivots.active == 0), -xp.log(r), pivots.newton)
    size, turn = xp.expm1(xp.minimum(abs(step), np.log(LONGEST))), step * state.taken
    streak = xp.where(turn > 0, state.streak + 1, 0)
    overshot = has_passed & (turn < 0) & (size > halved(before))
    cap = xp.where((streak >= 2) & (size > state.cap), doubled(state.cap), state.cap)
    cap = xp.where(overshot, shrunk(state.cap, halved(before)), cap)
    steady = (turn > 0) & (abs(size - state.proposed) < ALIKE * size)
    leap = xp.where(steady, xp.minimum(doubled(before), ROOT_LEAP), 0)
    taken = xp.sign(step) * xp.maximum(xp.minimum(size, cap), leap)
    return state._replace(cap=cap, taken=taken, proposed=size, streak=streak)


def halfway_back(state: NewtonState) -> NewtonState:
    """Halfway back to the last good position."""
    xp, half = namespace(state), halved(abs(state.taken))
    return state._replace(
        r=xp.sqrt(state.r * state.accepted),
        cap=shrunk(state.cap, half),
        taken=xp.sign(state.taken) * half,
        streak=xp.zeros_like(state.streak),
    )


def doubled(size: Array) -> Array:
    """The stretch of two such steps."""
    return namespace(size).minimum(size * (2 + size), LONGEST)


def halved(size: Array) -> Array:
    """The inverse of `doubled`."""
    return size / (1 + namespace(size).sqrt(1 + size))


def shrunk(cap: Array, half: Array) -> Array:
    """A cap after an overshoot, of which `half` is half."""
    xp = namespace(cap)
    return xp.maximum(half, xp.minimum(cap, FIRST_CAP) * LEAST_CAP_SHARE)
