"""One safeguarded Newton step toward a nested extremum.

Forcing each pivot to its declared sign turns the step toward the right kind of saddle. A min–max
problem has no merit function, so each variable's own step has a cap, as in Rprop: it halves when
the variable turns round, which is a bisection, and grows while the variable keeps its direction.
The lengths of steps are stretches: see `chart`.
"""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace, select
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import nesting
from statmech_jax.solver.chart import (
    Frame,
    PerLane,
    PerScalar,
    stretch_size,
    stretched,
    to_local,
    to_stretch,
)
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.elimination import eliminate, substitute
from statmech_jax.solver.states import SAME_F, SAME_POSITION

FIRST_CAP = 2.0  # the first step changes a position by a factor of 3 at most
LEAST_CAP_SHARE = 1 / 8  # a variable may turn round after a tiny step only because another moved
LONGEST = 1e30  # stands for an infinite step
QUADRATIC_REACH = 1e3  # a Newton step beyond which its prediction of f is all rounding
LONG = 0.5  # a step after which a turn counts as an overshoot, however short the way back is
SHORT = 0.01  # a step that is never taken back, since rounding may hide its descent
CONVERGED = 2e-9  # a step whose square is rounding, even where f curves sharply
NOISE = 1e-14  # a step whose sign is rounding
ESCAPE = 0.25  # the least step away from a point of the wrong curvature
INNER_SETTLED = 0.2  # the inner step above which outer variables of the other sense stand still
STEADY_SHARE, STEADY_LEAST = 0.75, 1e-4  # steps that shrink no more than this follow a power law
UPHILL = 1e-12  # a relative rise of f that rounding does not explain
ON_BOUND = 1.001  # a position within this factor of a bound lies on it
OFF_CENTRE = 1e-6  # a position further from 1 has a side
NEAR_END = 1e-3  # an `end_distance` below which f follows its leading power of that distance
CANCELLED_PIVOT, CANCELLED_SLOPE = 16 * EPS, 256 * EPS  # shares of the terms that are rounding
FLAT_SLOPE = 16 * EPS  # a slope that changes f by this share across the domain is none
FLAT_CURVATURE = 1e-7  # a share of f: a curvature at a search bound that may vanish at the end
PROBE_ULPS = 4  # the least distance of a probe


class Mode(IntEnum):
    """What a lane does next."""

    STEPPING = 0
    PROBING = 1  # evaluates a probe beside its state
    PROBED = 2  # has a probe to be judged
    FAILED = 3  # has run out of steps, or began where f is not finite
    MERGED = 4  # has run into a state that is known
    IDLE = 5


class NewtonState(NamedTuple):
    """What changes from step to step.

    Attributes:
        r: The position to evaluate.
        accepted: The last good position. While a lane probes, it is the state.
        f: The free energy there; NaN before the first evaluation.
        cap: The largest own step.
        taken: The last own step, with its sign.
        proposed: The size of the last Newton step, before the safeguards.
        streak: How many steps in a row have kept their direction.
        mode: A `Mode`.
    """

    r: PerScalar
    accepted: PerScalar
    f: PerLane
    cap: PerScalar
    taken: PerScalar
    proposed: PerScalar
    streak: PerScalar
    steps_left: PerLane
    mode: PerLane

    @staticmethod
    def start(r: PerScalar, steps: ArrayLike, cap: ArrayLike = FIRST_CAP) -> "NewtonState":
        """The state before the first step from `r`."""
        zero = namespace(r).zeros_like(r)
        return NewtonState(
            r=r,
            accepted=r,
            f=zero[0] + np.nan,
            cap=zero + cap,
            taken=zero,
            proposed=zero,
            streak=zero + 1,
            steps_left=zero[0] + steps,
            mode=zero[0] + Mode.STEPPING,
        )


class NewtonConfig(NamedTuple):
    """What stays the same from a start to its state.

    Attributes:
        to_limit: Whether the bounds are the limit bounds, not those of the search.
        pinned: -1 or +1 where a variable is held at a bound whatever its gradient.
        polishing: Whether the steps go on to rounding level, and may end by running out.
        probe_offset: How far from the state the first probe lies.
        known: The position of a state that another start has found, or NaN.
        known_f: Its f.
    """

    to_limit: Bool[Array, " lanes"]
    pinned: PerScalar
    polishing: Bool[Array, " lanes"]
    probe_offset: PerLane
    known: PerScalar
    known_f: PerLane


class Pivots(NamedTuple):
    """The quadratic model, with the inner variables eliminated and the signs of a minimum.

    Attributes:
        terms: The size of the terms that make up the curvature.
        active: -1 or +1 where a variable is held at its lower or its upper bound.
        newton: Each variable's own Newton step in v.
    """

    slope: PerScalar
    curvature: PerScalar
    terms: PerScalar
    active: PerScalar
    newton: PerScalar


class NewtonInfo(NamedTuple):
    """What an evaluation has shown.

    Attributes:
        value: f at the stationary point of the quadratic model.
        step: The whole step in v. In a lane that probes, it is Newton's without the safeguards.
    """

    value: PerLane
    slope: PerScalar
    curvature: PerScalar
    terms: PerScalar
    active: PerScalar
    step: PerScalar


class Iterate(NamedTuple):
    """A state with the evaluation that led to it: what a driver carries from step to step."""

    state: NewtonState
    info: NewtonInfo

    @staticmethod
    def before(state: NewtonState) -> "Iterate":
        """`state`, with no evaluation yet."""
        zero = namespace(state).zeros_like(state.r)
        return Iterate(state, NewtonInfo(zero[0], zero, zero, zero, zero, zero))

    @property
    def r(self) -> PerScalar:
        """The position to evaluate."""
        return self.state.r

    @property
    def is_busy(self) -> Bool[Array, " lanes"]:
        """Which lanes need another evaluation."""
        return self.state.mode <= Mode.PROBING


def newton_step(
    sense: np.ndarray, now: Iterate, config: NewtonConfig, frame: Frame, expansion: Expansion
) -> Iterate:
    """Move the lanes that step, and record what the probe shows in those that probe."""
    xp, state, f = namespace(now), now.state, expansion.f
    low, high = bounds(frame, config.to_limit)
    on_bound = xp.where(
        state.r <= low * ON_BOUND, -1.0, xp.where(state.r * ON_BOUND >= high, 1.0, 0)
    )
    outbound = state.taken * (state.r - 1) > OFF_CENTRE * xp.abs(state.taken)
    pivoting = partial(_pivot, sense, config, frame, f, on_bound, outbound)
    multipliers, pivots = eliminate(expansion.gradient, expansion.hessian, pivoting)
    free, stepping = pivots.active == 0, state.mode == Mode.STEPPING

    guarded = _own_steps(state, pivots, frame, (low, high), on_bound, outbound)
    moves = free & _may_move(sense, free & (_longer(guarded) > INNER_SETTLED))
    guarded, own = select(moves, guarded, state), xp.where(moves, guarded.taken, 0)
    step = substitute(multipliers, xp.where(stepping, to_local(own, frame.skew), pivots.newton))
    stretch = xp.where(xp.abs(own) > FIRST_CAP, own, to_stretch(step, frame.skew, FIRST_CAP))
    moved = xp.clip(stretched(state.r, stretch), low, high)
    within_reach = free & (xp.abs(pivots.newton) < QUADRATIC_REACH)
    value = f + xp.where(within_reach, sense[:, None] * pivots.slope * pivots.newton, 0).sum(0) / 2

    finite = xp.isfinite(f) & (xp.isfinite(step) & (xp.isfinite(pivots.newton) | ~free)).all(0)
    far = (xp.abs(state.r - state.accepted) > SHORT * state.accepted).any(0)
    good = finite & ~(far & is_uphill(sense, f, state.f))
    small = xp.abs(stretch) < xp.where(config.polishing, NOISE, CONVERGED) + 2 * frame.ulp
    spent = state.steps_left <= 1
    converged = good & (small.all(0) | (spent & config.polishing))
    failed = ~converged & (spent | (~finite & xp.isnan(state.f)))
    # A long step, as onto a bound, may yet prove to be uphill, and be taken back.
    known = xp.abs(moved - xp.clip(config.known, low, high)) <= SAME_POSITION * moved
    merged = good & (known & (xp.abs(stretch) < SHORT)).all(0)
    merged &= xp.abs(value - config.known_f) <= SAME_F * xp.abs(value)

    probe = xp.where(free, xp.maximum(config.probe_offset, PROBE_ULPS * frame.ulp), 0)
    forward = guarded._replace(
        r=xp.where(converged, moved * (1 + probe), moved),
        accepted=xp.where(converged, moved, state.r),
        f=xp.where(converged, value, f),
    )
    mode = xp.where(converged, Mode.PROBING, xp.where(failed, Mode.FAILED, Mode.STEPPING))
    mode = xp.where(merged, Mode.MERGED, mode)
    after = select(stepping, select(good, forward, _halved_back(state)), state)._replace(
        steps_left=state.steps_left - stepping,
        mode=xp.where(stepping, mode, xp.maximum(state.mode, Mode.PROBED)),
    )
    return Iterate(
        after, NewtonInfo(value, pivots.slope, pivots.curvature, pivots.terms, pivots.active, step)
    )


def bounds(frame: Frame, to_limit: ArrayLike) -> tuple[PerScalar, PerScalar]:
    """The least and the greatest position."""
    limit, search = (frame.limit_low, frame.limit_high), (frame.search_low, frame.search_high)
    return select(to_limit, limit, search)


def convex_curvature(curvature: Array, slope: Array, coleman_li: Array) -> Array:
    """The curvature to divide by. Coleman and Li's term is exact for a logarithmic barrier."""
    xp = namespace(curvature)
    return xp.abs(curvature) + xp.maximum(coleman_li * slope, 0)


def is_uphill(sense: np.ndarray, f: PerLane, before: PerLane) -> Array:
    """Whether f has become worse. A min–max problem has no such notion."""
    return (sense[0] * (f - before) > UPHILL * abs(f)) & (sense == sense[0]).all()


def is_flat_at_end(slope: Array, end_distance: Array, f: Array) -> Array:
    """Whether a slope at a finite end would change f across the domain by less than rounding."""
    return (end_distance < NEAR_END) & (abs(slope) <= FLAT_SLOPE * abs(f) * end_distance)


def flat_curvature(end_distance: Array, f: Array) -> Array:
    """The curvature at a search bound below which it may be zero at the end itself."""
    return FLAT_CURVATURE * abs(f) * end_distance**2


def _pivot(
    sense: np.ndarray,
    config: NewtonConfig,
    frame: Frame,
    f: PerLane,
    on_bound: PerScalar,
    outbound: Bool[Array, "scalars lanes"],
    i: int,
    slope: PerLane,
    curvature: PerLane,
    terms: PerLane,
) -> tuple[PerLane, Pivots]:
    """Decide whether scalar `i` is held at a bound, and else give it the declared curvature."""
    xp, distance = namespace(slope), frame.end_distance[i]
    sign = sense[i] if isinstance(i, int) else xp.asarray(sense)[i]
    cancelled = (xp.abs(curvature) <= CANCELLED_PIVOT * terms) & (terms < np.inf)
    curvature = xp.where(cancelled, 0, sign * curvature)
    slope = xp.where(cancelled & (xp.abs(slope) <= CANCELLED_SLOPE * terms), 0, sign * slope)
    # Where f underflows to a plateau, a variable that came downhill goes on to the end.
    plateau = (terms == 0) & (slope == 0)
    presses = (slope * on_bound[i] < 0) | ((slope == 0) & (curvature > 0)) | (plateau & outbound[i])
    flat = is_flat_at_end(slope, distance, f) & ~config.to_limit & ~plateau
    presses = xp.where(flat, curvature >= -flat_curvature(distance, f), presses)
    active = xp.where(config.pinned[i] != 0, config.pinned[i], xp.where(presses, on_bound[i], 0))
    convex = convex_curvature(curvature, slope, frame.coleman_li[i])
    # The outer variables must not count on a longer inner step than the caps allow.
    capped = xp.maximum(convex, xp.abs(slope) / FIRST_CAP)
    still = (active != 0) | (capped == 0)
    newton = xp.where(still, 0, xp.maximum(xp.minimum(-slope / convex, LONGEST), -LONGEST))
    return xp.where(still, 0, sign / capped), Pivots(slope, curvature, terms, active, newton)


def _own_steps(
    state: NewtonState,
    pivots: Pivots,
    frame: Frame,
    limits: tuple[PerScalar, PerScalar],
    on_bound: PerScalar,
    outbound: Bool[Array, "scalars lanes"],
) -> NewtonState:
    """The state with the next own step of each variable, and with its cap brought up to date."""
    xp, r, (low, high) = namespace(state), state.r, limits
    size, heading = stretch_size(pivots.newton, frame.skew, LONGEST), xp.sign(pivots.newton)
    # Leave a point of the wrong curvature even if it is stationary, and a plateau for the centre.
    concave, plateau = pivots.curvature < 0, (pivots.terms == 0) & (pivots.slope == 0)
    undecided = (heading == 0) | (concave & (size < NOISE))
    heading = xp.where(undecided, xp.where(on_bound > 0, -1.0, 1.0), heading)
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
    steady = ~plateau & kept & (size > STEADY_SHARE * state.proposed) & (size > STEADY_LEAST)
    wanted, half = xp.where(steady, xp.maximum(size, _double(before)), size), _half(before)
    overshot = (heading * state.taken < 0) & ((size > half) | (before > LONG))
    cap = xp.where((streak >= 2) & (wanted > state.cap), _double(state.cap), state.cap)
    cap = xp.where(overshot, _shrunk(state.cap, half), cap)
    taken = heading * xp.minimum(xp.minimum(wanted, cap), xp.maximum(room, FIRST_CAP))
    return state._replace(cap=cap, taken=taken, proposed=size, streak=streak)


def _longer(state: NewtonState) -> PerScalar:
    return namespace(state).maximum(state.proposed, abs(state.taken))


def _may_move(sense: np.ndarray, unsettled: Bool[Array, "scalars lanes"]) -> Array:
    """An outer gradient means little until the inner variables of the other sense have settled."""
    allowed = np.ones((len(sense), 1), bool)
    for first in nesting(sense)[1:]:
        allowed = allowed & ((np.arange(len(sense)) >= first)[:, None] | ~unsettled[first:].any(0))
    return allowed


def _halved_back(state: NewtonState) -> NewtonState:
    """Halfway back to the last good position."""
    xp, half = namespace(state), _half(abs(state.taken))
    return state._replace(
        r=xp.sqrt(state.r * state.accepted),
        cap=_shrunk(state.cap, half),
        taken=xp.sign(state.taken) * half,
        streak=xp.zeros_like(state.streak),
    )


def _double(size: Array) -> Array:
    return namespace(size).minimum(size * (2 + size), LONGEST)


def _half(size: Array) -> Array:
    return size / (1 + namespace(size).sqrt(1 + size))


def _shrunk(cap: Array, half: Array) -> Array:
    xp = namespace(cap)
    return xp.maximum(half, xp.minimum(cap, FIRST_CAP) * LEAST_CAP_SHARE)
