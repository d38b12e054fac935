"""The limits of free variables that follow another one on its way to an end.

The conjugate of an overlap q may grow as -ln(1 - q), and is then 35 on the last float below 1. Its
positions with q at the search bound, at the limit bound and midway between them, in ln r, show
where it is heading. If the second move is as long as the first, it is *divergent*, and goes to an
end of its own. If it is much shorter, Aitken's extrapolation gives the limit.
"""

from dataclasses import replace

import numpy as np
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import namespace
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerScalar
from statmech_jax.solver.local.error import ALLOWED_ULPS
from statmech_jax.solver.local.records import Flags
from statmech_jax.solver.local.stages import EndRecord
from statmech_jax.solver.states import Constraint, State, status_of

# Relative moves between the two bounds after which something may be left beyond the limit bound:
# if that lies five decades further, and if it lies ninety.
COARSE_MOVE, FINE_MOVE = 1e-7, 0.1
NOISE_MOVES = 3  # errors of the position, within which it has not moved
AT_END = 1e-14  # an `end_distance` that needs no extrapolation
UNABATED = 0.4  # the second move over the first: 1 for a logarithm, and 0.6 for its square root
MIDWAY_ROUNDING = 1e-3  # the relative spacing of floats midway to a coarse end
NEXT_ORDER = 10  # the error of an extrapolation, over its length times the first relative move


def follows(first: PerScalar, limit: State, frame: Frame, is_coarse: ArrayLike) -> Flags:
    """The free variables that have moved too far from `first` to have reached their limits."""
    xp = namespace(first, limit)
    move = xp.maximum(limit.r / first, first / limit.r) - 1
    least = xp.maximum(xp.where(is_coarse, COARSE_MOVE, FINE_MOVE), NOISE_MOVES * limit.error)
    return (limit.end == 0) & (move > least) & (frame.end_distance > AT_END)


def extrapolated(
    first: PerScalar, midway: PerScalar, limit: State, frame: Frame, tolerance: ArrayLike
) -> tuple[State, Flags]:
    """The state `limit` with its free variables at their limits, and those that are divergent."""
    xp, side = namespace(first, limit), namespace(first, limit).sign(limit.r - first)
    rising = lambda r: xp.where(side > 0, r, 1 / r)
    early, late = rising(midway) - rising(first), rising(limit.r) - rising(midway)
    moves = (limit.end == 0) & (late > (NOISE_MOVES * limit.error + frame.ulp) * rising(limit.r))
    divergent = moves & (late > UNABATED * early) & (early + late > FINE_MOVE * rising(first))

    converges = moves & ~divergent & (late < early)
    rest = xp.where(converges, late * late / (early - late), 0) / rising(limit.r)
    doubt = rest * (MIDWAY_ROUNDING + NEXT_ORDER * early / rising(first))
    doubt = xp.where(moves & ~converges, late / rising(limit.r), doubt)
    is_finite = frame.infinite_side(limit.r) != side
    state = replace(
        limit,
        r=xp.where(side > 0, limit.r * (1 + rest), limit.r / (1 + rest)),
        error=xp.where(divergent, is_finite, limit.error + doubt),
        end=xp.where(divergent, side, limit.end),
        constraint=xp.where(divergent, Constraint.ACTIVE, limit.constraint),
    )
    inexact = ((state.end == 0) & (state.error > tolerance + ALLOWED_ULPS * frame.ulp)).any(0)
    status = status_of(True, inexact, (state.constraint == Constraint.CRITICAL).any(0))
    status = xp.where(divergent.any(0), status, xp.maximum(status, limit.status))
    return replace(state, status=xp.where(limit.exists, status, Status.FAILED)), divergent


def placed_for_derivatives(
    sense: np.ndarray, state: State, then: EndRecord, divergent: Flags
) -> State:
    """`state`, placed for its derivatives: at the search bound, where all were solved together.

    If a bound held that too, no position is known at which the two agree, and so no derivative.
    """
    xp, at_end = namespace(state), state.end != 0
    is_root = (sense == 0)[:, None] & (state.constraint == Constraint.ACTIVE) & (state.error > 0)
    is_unpressed = (state.constraint == Constraint.FREE) | is_root
    responds = at_end & divergent.any(0) & (~at_end | divergent | is_unpressed).all(0)
    was_held = (divergent & (then.active != 0)).any(0)
    constraint = xp.where(was_held, Constraint.CRITICAL, Constraint.FREE_IN_PLACE)
    nearer = xp.where(state.end > 0, then.r / state.r, state.r / then.r)
    return replace(
        state,
        r=xp.where(responds, then.r, state.r),
        error=xp.where(responds, state.error * nearer, state.error),
        constraint=xp.where(responds, constraint, state.constraint),
    )
