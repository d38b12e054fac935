"""The move toward a nested extremum.

Forcing each pivot to its declared sign turns Newton's step toward the right kind of saddle.
"""

from functools import partial

import numpy as np

from statmech_jax._jax.arrays import Array, namespace, select
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import nesting
from statmech_jax.solver.chart import Frame, PerLane, PerScalar, step_between, to_local, to_stretch
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.caps import LONGEST, Site, own_steps
from statmech_jax.solver.local.convex import convexified
from statmech_jax.solver.local.elimination import eliminate, substitute
from statmech_jax.solver.local.pivoted import as_square, product
from statmech_jax.solver.local.records import (
    FIRST_CAP,
    Flags,
    Mode,
    Move,
    NewtonConfig,
    NewtonState,
    Pivots,
)
from statmech_jax.solver.states import SAME_F

QUADRATIC_REACH = 1e3  # a Newton step beyond which its prediction of f is all rounding
SHORT = 0.01  # a step that is never taken back, since rounding may hide its descent
INNER_SETTLED = 0.2  # the inner step above which outer variables of the other sense stand still
UPHILL = 1e-12  # a relative rise of f that rounding does not explain
UNEXPLAINED = 10  # a rise of f, over the slopes, that no step of moderate length gives
LEAP = 4  # the terms of the quadratic model over the change of f; 1 for a step onto its minimum
NEAR_END = 1e-3  # an `end_distance` below which f follows its leading power of that distance
CANCELLED_PIVOT, CANCELLED_SLOPE = 16 * EPS, 256 * EPS  # shares of the terms that are rounding
FLAT_SLOPE = 16 * EPS  # a slope that changes f by this share across the domain is none
FLAT_CURVATURE = 1e-7  # a share of f: a curvature at a search bound that may vanish at the end
PULL = 1e-100  # the curvature that draws an unidentifiable factor to zero, and adds nothing to f


def nested_move(
    sense: np.ndarray,
    state: NewtonState,
    config: NewtonConfig,
    frame: Frame,
    site: Site,
    expansion: Expansion,
    unidentifiable: Flags | None,
    waits: Array | bool = False,
    hidden_terms: PerScalar | None = None,
) -> Move:
    """The move of `Min` and `Max` variables. A lane that `waits` stands still.

    `hidden_terms` are those that have already cancelled in the curvatures of `expansion`.
    """
    xp, f = namespace(state), expansion.f
    pivoting = partial(_pivot, sense, config, frame, f, site, unidentifiable, hidden_terms)
    stepping = state.mode == Mode.STEPPING
    inside = stepping & (site.side == 0) & (config.pinned == 0) & (frame.end_distance > NEAR_END)
    convex = convexified(
        sense, expansion, inside if unidentifiable is None else inside & ~unidentifiable
    )
    multipliers, pivots = eliminate(convex.gradient, convex.hessian, pivoting)
    pivots = pivots if unidentifiable is None else centring(pivots, unidentifiable, state.r, frame)
    free = pivots.active == 0

    guarded = own_steps(state, pivots, frame, site)
    is_long = xp.maximum(guarded.proposed, abs(guarded.taken)) > INNER_SETTLED
    moves = free & _may_move(sense, free & is_long) & xp.logical_not(waits)
    guarded, own = select(moves, guarded, state), xp.where(moves, guarded.taken, 0)
    step = substitute(multipliers, xp.where(stepping, to_local(own, frame.skew), pivots.newton))
    within_reach = free & (xp.abs(pivots.newton) < QUADRATIC_REACH)
    gain = xp.where(within_reach, sense[:, None] * pivots.slope * pivots.newton, 0).sum(0) / 2
    return Move(
        state=guarded,
        pivots=pivots,
        step=step,
        stretch=xp.where(xp.abs(own) > FIRST_CAP, own, to_stretch(step, frame.skew, FIRST_CAP)),
        value=f + gain,
        is_mistaken=is_uphill_step(sense, state, f, pivots.slope),
        is_root=np.ones(1, bool),
    )


def centring(pivots: Pivots, unidentifiable: Flags, r: PerScalar, frame: Frame) -> Pivots:
    """`pivots`, with the unidentifiable factors drawn to zero, so that a state has one position."""
    pull = step_between(r, namespace(r).ones_like(r), frame.skew)
    firm = PULL + 0 * pull
    return select(unidentifiable, Pivots(-firm * pull, firm, firm, 0 * pull, pull), pivots)


def convex_curvature(curvature: Array, slope: Array, coleman_li: Array) -> Array:
    """The curvature to divide by. Coleman and Li's term is exact for a logarithmic barrier."""
    xp = namespace(curvature)
    return xp.abs(curvature) + xp.maximum(coleman_li * slope, 0)


def is_uphill(sense: np.ndarray, f: PerLane, before: PerLane) -> Array:
    """Whether f has become worse. A min–max problem has no such notion."""
    return (sense[0] * (f - before) > UPHILL * abs(f)) & (sense == sense[0]).all()


def is_uphill_step(sense: np.ndarray, state: NewtonState, f: PerLane, slope: PerScalar) -> Array:
    """Whether the last step has made f worse, and was long enough for that to be no rounding."""
    is_far, rise = (abs(state.r - state.accepted) > SHORT * state.accepted).any(0), abs(f - state.f)
    # Where terms of order 1 cancel in f, a rise that no slope accounts for is their rounding.
    # One into an underflow is real: the step has passed over a well.
    is_noise = (rise < CANCELLED_PIVOT) & (rise > UNEXPLAINED * abs(slope).sum(0))
    is_noise &= (slope != 0).any(0) | (f != 0)
    return is_far & ~is_noise & is_uphill(sense, f, state.f)


def has_leapt(expansion: Expansion, r: PerScalar, last_r: PerScalar, last_f: PerLane) -> Array:
    """Whether f has changed by far less than the terms of its expansion along the last step.

    That step may then have crossed a barrier, though it led downhill.
    """
    xp, back = namespace(expansion, r), 2 * (last_r - r) / (last_r + r)
    slope = (xp.asarray(expansion.gradient) * back).sum(0)
    times = expansion.operator or partial(product, as_square(expansion.hessian))
    curvature = (times(back) * back).sum(0)
    allowed = LEAP * abs(last_f - expansion.f) + SAME_F * xp.maximum(1, abs(last_f))
    return abs(slope) + abs(curvature) / 2 > allowed


def is_flat_at_end(slope: Array, end_distance: Array, f: Array) -> Array:
    """Whether a slope at a finite end would change f across the domain by less than rounding."""
    return (end_distance < NEAR_END) & (abs(slope) <= FLAT_SLOPE * abs(f) * end_distance)


def flat_curvature(end_distance: Array, f: Array) -> Array:
    """The curvature at a search bound below which it may be zero at the end itself."""
    return FLAT_CURVATURE * abs(f) * end_distance**2


def diagonal_pivots(
    sense: np.ndarray,
    config: NewtonConfig,
    frame: Frame,
    site: Site,
    expansion: Expansion,
    diagonal: PerScalar,
) -> Pivots:
    """The pivots of a Hessian that has only this `diagonal`."""
    given = sense[:, None], config, frame, expansion.f, site, None, None, slice(None)
    return _pivot(*given, namespace(diagonal).asarray(expansion.gradient), diagonal, abs(diagonal))[
        1
    ]


def _pivot(
    sense: np.ndarray,
    config: NewtonConfig,
    frame: Frame,
    f: PerLane,
    site: Site,
    unidentifiable: Flags | None,
    hidden_terms: PerScalar | None,
    i: int | slice,
    slope: PerLane,
    curvature: PerLane,
    terms: PerLane,
) -> tuple[PerLane, Pivots]:
    """Decide whether scalar `i` is held at a bound, and else give it the declared curvature."""
    xp, distance, side = namespace(slope), frame.end_distance[i], site.side[i]
    sign = sense[i] if isinstance(i, int) else xp.asarray(sense)[i]
    terms = terms if hidden_terms is None else terms + hidden_terms[i]
    cancelled = (xp.abs(curvature) <= CANCELLED_PIVOT * terms) & (terms < np.inf)
    curvature = xp.where(cancelled, 0, sign * curvature)
    slope = xp.where(cancelled & (xp.abs(slope) <= CANCELLED_SLOPE * terms), 0, sign * slope)
    # Where f underflows to a plateau, a variable that came downhill goes on to the end.
    plateau = (terms == 0) & (slope == 0)
    presses = (slope * side < 0) | (plateau & site.outbound[i])
    flat = is_flat_at_end(slope, distance, f) & ~config.to_limit & ~plateau
    presses = xp.where(flat, curvature >= -flat_curvature(distance, f), presses)
    active = xp.where(config.pinned[i] != 0, config.pinned[i], xp.where(presses, side, 0))
    convex = convex_curvature(curvature, slope, frame.coleman_li[i])
    # The outer variables must not count on a longer inner step than the caps allow.
    capped = xp.maximum(convex, xp.abs(slope) / FIRST_CAP)
    still = (active != 0) | (capped == 0)
    still = still if unidentifiable is None else still | unidentifiable[i]
    newton = xp.where(still, 0, xp.maximum(xp.minimum(-slope / convex, LONGEST), -LONGEST))
    return xp.where(still, 0, sign / capped), Pivots(slope, curvature, terms, active, newton)


def _may_move(sense: np.ndarray, unsettled: Flags) -> Array:
    """An outer gradient means little until the inner variables of the other sense have settled."""
    allowed = np.ones((len(sense), 1), bool)
    for first in nesting(sense)[1:]:
        allowed = allowed & ((np.arange(len(sense)) >= first)[:, None] | ~unsettled[first:].any(0))
    return allowed
