"""Which of several admissible states is the equilibrium.

The inner variables take their declared extremum among the states that share the outer ones, and
then the outermost decide. Ties within rounding go to the larger order parameter.
"""

from collections.abc import Callable

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, cond, fori_loop, namespace
from statmech_jax.core.problem import nesting
from statmech_jax.core.solution import Status
from statmech_jax.solver.states import SAME_F, SAME_POSITION, SURELY, Constraint, State

EXACT = 1e-12  # errors below this count as equal, so that the earlier start speaks for a state
SHARP = 1e-9  # an error at which f is as accurate as its rounding
MODERATE = (1e-6, 1e6)  # positions beyond which a variable is close to an end

PerState = Float[Array, "states points"]
Mask = Bool[Array, "states points"]
Attainable = Callable[[int, Float[Array, "scalars points"]], Float[Array, " points"]]
"""`attainable(first, r)` is an f that the scalars from `first` on can reach from `r`, or NaN."""


class Candidates(eqx.Module):
    """The states to choose from, in any coordinates that rise with the order parameters.

    Attributes:
        distinct: Which entries count: one for each state.
        low: The least position that a state may have, within its error.
        high: The greatest.
        gap: `gap[i, j]` is the f of state i less that of state j.
        gap_error: Its error.
        inaccuracy: Among states that nothing else tells apart, the least wins.
    """

    distinct: Mask
    r: Float[Array, "scalars states points"]
    low: Float[Array, "scalars states points"]
    high: Float[Array, "scalars states points"]
    f: PerState
    f_error: PerState
    gap: Float[Array, "states states points"]
    gap_error: Float[Array, "states states points"]
    inaccuracy: PerState


def equilibrium(
    sense: np.ndarray, states: Candidates, attainable: Attainable
) -> Int[Array, " points"]:
    """The index of the equilibrium at each point."""
    xp, alive, overlap = namespace(states), states.distinct, _overlap(states.low, states.high)
    for first in reversed(nesting(sense)):
        if first:
            standing = alive & ~_is_only_local(states, first, sense[first], attainable)
            alive = xp.where(standing.any(0), standing, alive)
        worse = overlap[:first].all(0) & (sense[first] * states.gap > states.gap_error)
        alive = alive & ~(alive[None] & worse).any(1)

    def keep_larger(i: int, alive: Mask) -> Mask:
        return alive & (states.high[i] >= xp.where(alive, states.low[i], -np.inf).max(0))

    alive = fori_loop(0, len(sense), keep_larger, alive)
    return xp.where(alive, states.inaccuracy, np.inf).argmin(0).astype(np.int32)


def is_undercut(
    sense: float, states: State, best: Int[Array, " points"], free_energy: Callable[[Array], Array]
) -> Bool[Array, " points"]:
    """Where a start ran out of steps at a better f than the winner's, in a problem of one sense."""
    xp, is_best = namespace(states), np.arange(len(states.f))[:, None] == best
    is_best &= states.status <= Status.CRITICAL
    bar = xp.where(is_best, sense * states.f - states.margin, -np.inf).max(0)
    is_moderate = ((states.r > MODERATE[0]) & (states.r < MODERATE[1])).all(0)
    ahead = ~states.exists & is_moderate & (sense * states.f < bar)
    # Its f may come from a coarser rule than the winner's.
    again = lambda: ahead & (sense * free_energy(states.r) < bar)
    return cond(ahead.any(), again, lambda: ahead).any(0)


def candidates(states: State, wanted: Bool[Array, " points"]) -> Candidates:
    """What the starts have found at the wanted points. A state's best copy speaks for it."""
    xp, (low, high), inaccuracy = namespace(states), _range(states), _inaccuracy(states)
    same, sharp, gap = same_state(states), inaccuracy < SHARP, states.f[:, None] - states.f[None]
    earlier = np.tri(len(gap), k=-1, dtype=bool)[:, :, None]
    mine, other = inaccuracy[:, None], inaccuracy[None]
    outranked = (same & ((other < mine) | ((other == mine) & earlier))).any(1)
    f_error = xp.where(same & sharp[None], states.f_error[None], states.f_error[:, None]).max(1)
    # Far out in a narrow valley f is all rounding, and would tie with every state.
    distinct = wanted & states.exists & ~outranked
    is_noise = (states.status == Status.INEXACT) & (states.margin > xp.maximum(1, abs(states.f)))
    return Candidates(
        distinct=distinct & ~(is_noise & (distinct & ~is_noise).any(0)),
        r=states.r,
        low=low,
        high=high,
        f=states.f,
        f_error=f_error,
        gap=gap,
        gap_error=f_error[:, None] + f_error[None],
        inaccuracy=inaccuracy,
    )


def same_state(states: State) -> Bool[Array, "states states points"]:
    """Which entries are one state."""
    xp = namespace(states)
    # In a domain far wider than the wells, f alone tells them apart.
    sharp = (_inaccuracy(states) < SHARP) & (states.end == 0).all(0)
    margin, gap = xp.where(sharp, states.margin, np.inf), states.f[:, None] - states.f[None]
    same = states.exists[:, None] & states.exists[None] & _overlap(*_range(states)).all(0)
    return same & ~(xp.abs(gap) > margin[:, None] + margin[None])


def _range(states: State) -> tuple[Array, Array]:
    """The least and the greatest position that each state may have."""
    xp, inside = namespace(states), states.end == 0
    share = xp.maximum(1 - SAME_POSITION - states.error, 0)
    # A few floats from an end, the error may exceed the distance, yet it reaches no further inside.
    inward = xp.maximum(share, 1 / (1 + SAME_POSITION + states.error) ** 2)
    inward = xp.where(states.constraint == Constraint.CRITICAL, share, inward)
    low = states.r * xp.where(states.r > MODERATE[1], inward, share)
    high = states.r / xp.where(states.r < MODERATE[0], inward, share)
    at_end = xp.where(states.end < 0, 0, np.inf)
    return xp.where(inside, low, at_end), xp.where(inside, high, at_end)


def _inaccuracy(states: State) -> PerState:
    xp = namespace(states)
    error = xp.where(states.end == 0, xp.maximum(states.error, EXACT), 0).max(0)
    return error + (states.status == Status.INEXACT)


def _overlap(low: Array, high: Array) -> Bool[Array, "scalars states states points"]:
    return (low[:, :, None] <= high[:, None]) & (low[:, None] <= high[:, :, None])


def _is_only_local(states: Candidates, first: int, sense: float, attainable: Attainable) -> Mask:
    """Where another state's scalars from `first` on do better at a state's outer ones."""
    xp, distinct = namespace(states), states.distinct
    count, rank = distinct.sum(0), xp.cumsum(distinct, 0) - 1
    most = count.max()
    others = xp.maximum(most - 1, 1)

    def try_pair(k: int, beaten: Mask) -> Mask:
        a = k // others
        b = (a + 1 + k % others) % most
        host, guest = distinct & (rank == a), distinct & (rank == b)
        real = (a < count) & (b < count)
        of = lambda mask, field: xp.where(mask, field, 0).sum(-2)
        r = xp.concatenate([of(host, states.r)[:first], of(guest, states.r)[first:]])
        f = of(host, states.f)
        gain = sense * (f - attainable(first, xp.where(real, r, 1)))
        # The margin is wide, since f has not been checked for rounding at this position.
        margin = SURELY * of(host, states.f_error) + SAME_F * xp.abs(f)
        return beaten | (host & real & xp.isfinite(gain) & (gain > margin))

    return fori_loop(0, most * (most - 1), try_pair, xp.zeros_like(distinct))
