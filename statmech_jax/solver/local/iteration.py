"""The step of self-consistent equations: their damped iteration, linearised and run for long.

After a time t, the linearised iteration has moved by −Φ G, where G is the residual, J its Jacobian,
and Φ = (1 − exp(−tJ))/J. The map Φ → 2Φ − ΦJΦ doubles t. The step is taken at the last time at
which it is short enough to trust. So it follows the iteration from afar, leaves an unstable fixed
point, and becomes Newton's step beside a stable one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, Index, Scalar, fori_loop, namespace, select, while_loop
from statmech_jax.solver.chart import PerLane, PerScalar
from statmech_jax.solver.local.pivoted import Square, product

FIRST_TIME = 2.0**-10  # over the fastest rate; the error of a real part is an eighth of its cube
DOUBLINGS = 60  # to a time of 1e15, beyond which a rate is rounding
POWER_STEPS = 6  # toward a bound on the fastest rate
DISTURBANCE = 1e-13  # shows that a fixed point is unstable, even from exactly on it
DECAYED, QUIET_DOUBLINGS = 1e-8, 3  # the square of what is left of a disturbance, and for how long
DIVERGED = 1e120  # a step beyond which the next doubling may overflow
WORTHWHILE = 0.25  # the share of the room below which a step is stretched to fill it


class Flow(NamedTuple):
    """Where the linearised iteration goes.

    Attributes:
        step: As far as there is room.
        response: Φ at that time.
        limit: Where it ends, or something far off if it diverges.
        inverse: Φ at that time, which is the inverse of the Jacobian if it ends.
    """

    step: PerScalar
    response: Float[Array, "rank rank lanes"]
    limit: PerScalar
    inverse: Float[Array, "rank rank lanes"]


class _Doubling(NamedTuple):
    flow: Flow
    used: PerLane  # the share of the room that the step takes
    has_room: Bool[Array, " lanes"]
    quiet: PerLane
    left: Scalar


def follow_iteration(
    force: Array,
    jacobian: Float[Array, "rank rank lanes"],
    down: PerScalar,
    up: PerScalar,
    as_step: Callable[[Array], Array],
) -> Flow:
    """The flow with so much room `down` and `up`. `as_step` turns Φ times `force` into a step."""
    xp = namespace(force, jacobian)
    identity, time = np.eye(len(force))[..., None], FIRST_TIME / _fastest_rate(jacobian)

    def double(now: _Doubling) -> _Doubling:
        old = now.flow
        rest = identity - product(jacobian, old.inverse)
        inverse = old.inverse + product(old.inverse, rest)
        limit = as_step(product(inverse, force))
        used = (xp.abs(limit) / xp.where(limit < 0, down, up)).max(0)
        fits = now.has_room & (used <= 1)
        fills = now.has_room & ~fits & (now.used < WORTHWHILE)
        step = limit / xp.maximum(used, 1), inverse / xp.maximum(used, 1)
        flow = Flow(*select(fits | fills, step, old[:2]), limit, inverse)
        quiet = _has_decayed(rest) * (now.quiet + 1)
        quiet = xp.where(xp.abs(limit).max(0) < DIVERGED, quiet, np.inf)
        goes_on = (now.quiet < QUIET_DOUBLINGS) & (xp.isfinite(used) | (now.left == DOUBLINGS))
        before = old, now.used, now.has_room, xp.full_like(quiet, np.inf)
        return _Doubling(*select(goes_on, (flow, used, fits, quiet), before), now.left - 1)

    first, zero = time * (identity - time * jacobian / 2), xp.zeros_like(down)
    flow, left = Flow(zero, first, zero, first), xp.asarray(DOUBLINGS)
    start = _Doubling(flow, zero[0], zero[0] == 0, zero[0], left)
    goes_on = lambda now: (now.left > 0) & (now.quiet < QUIET_DOUBLINGS).any()
    return while_loop(goes_on, double, start).flow


def is_attracting(jacobian: Square) -> Bool[Array, " lanes"]:
    """Whether the iteration returns to a fixed point. A card has no batched `eigvals` to ask."""
    zero = namespace(jacobian).zeros_like(jacobian[0])
    inverse = follow_iteration(zero, jacobian, zero + 1, zero + 1, abs).inverse
    return _has_decayed(np.eye(len(zero))[..., None] - product(jacobian, inverse))


def _has_decayed(rest: Square) -> Bool[Array, " lanes"]:
    """Whether exp(−tJ) is all but zero, whatever the units of the unknowns."""
    return abs(rest * rest.swapaxes(0, 1)).sum((0, 1)) < DECAYED


def _fastest_rate(jacobian: Square) -> PerLane:
    """A bound on the eigenvalues, whatever the units of the unknowns. It is 1 at least."""
    xp = namespace(jacobian)
    sizes = xp.abs(jacobian) + np.eye(len(jacobian))[..., None]

    def improve(_: Index, weights: PerScalar) -> PerScalar:
        weights = product(sizes, weights)
        return weights / weights.max(0)

    weights = fori_loop(0, POWER_STEPS, improve, xp.ones_like(sizes[0]))
    return (product(sizes, weights) / weights).max(0)
