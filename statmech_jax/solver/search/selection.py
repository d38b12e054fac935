"""Which of several admissible states is the equilibrium.

The inner variables take their declared extremum among the states that share the outer ones, and
then the outermost decide. Ties within rounding go to the larger order parameter.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, Index, cond, fori_loop, namespace, set_at, while_loop
from statmech_jax.core.problem import extrema
from statmech_jax.core.solution import Status
from statmech_jax.solver.states import RESOLVED, SAME_F, SAME_POSITION, SURELY, Constraint, State

EXACT = 1e-12  # errors below this count as equal, so that the earlier start speaks for a state
SHARP = 1e-9  # an error at which f is as accurate as its rounding
MODERATE = (1e-6, 1e6)  # positions beyond which a variable is close to an end
SHORTLIST = 256  # the most states that are compared in pairs, which takes their square in memory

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


def ranking(
    sense: np.ndarray, states: State, wanted: Bool[Array, " points"], attainable: Attainable
) -> tuple[Mask, Callable[[Mask], Int[Array, " points"]]]:
    """One start for each state, and a function that gives the equilibrium among some of those."""
    among = lambda found, some: equilibrium(sense, replace(found, distinct=some), attainable)
    if len(states.f) <= SHORTLIST:
        found = _candidates(states, wanted)
        return found.distinct, partial(among, found)
    (starts, beyond), points = _shortlist(sense[0] or 1, states), np.arange(len(wanted))
    found = _candidates(_at(states, starts), wanted)
    # Empty places repeat a start, and as copies they do not count.
    own = namespace(states).where(found.distinct, starts, starts[found.distinct.argmax(0), points])
    distinct = set_at(beyond, (own, points), True) & found.distinct.any(0)
    return distinct, lambda some: starts[
        among(found, found.distinct & some[starts, points]), points
    ]


def equilibrium(
    sense: np.ndarray, states: Candidates, attainable: Attainable
) -> Int[Array, " points"]:
    """The index of the equilibrium at each point."""
    xp, alive, ranges = namespace(states), states.distinct, (states.low, states.high)
    overlap = _overlap(ranges, ranges)
    for first in reversed(extrema(sense) or [0]):
        if first:
            standing = alive & ~_is_only_local(states, first, sense[first], attainable)
            alive = xp.where(standing.any(0), standing, alive)
        worse = overlap[:first].all(0) & ((sense[first] or 1) * states.gap > states.gap_error)
        alive = alive & ~(alive[None] & worse).any(1)

    def keep_larger(i: Index, alive: Mask) -> Mask:
        return alive & (states.high[i] >= xp.where(alive, states.low[i], -np.inf).max(0))

    alive = fori_loop(0, len(sense), keep_larger, alive)
    return xp.where(alive, states.inaccuracy, np.inf).argmin(0).astype(np.int32)


def open_ends(states: State) -> Mask:
    """The starts at which f has no bound, unless another has found a state further out there."""
    xp, is_sound = namespace(states), states.status <= Status.CRITICAL
    lowest = xp.where(is_sound, states.r, np.inf).min(1, keepdims=True)
    highest = xp.where(is_sound, states.r, 0).max(1, keepdims=True)
    is_passed = xp.where(states.end < 0, lowest < states.r, highest > states.r)
    return states.is_unbounded & ~(is_passed & (states.constraint == Constraint.ACTIVE)).any(0)


def unbounded_first(
    states: State, among: Callable[[Mask], Int[Array, " points"]], some: Mask
) -> Int[Array, " points"]:
    """`among(some)`, unless f has no bound at one of them. The larger first variable wins a tie."""
    xp, ends = namespace(states), some & states.is_unbounded
    farthest = xp.where(ends, states.r[0], 0).argmax(0).astype(np.int32)
    return xp.where(ends.any(0), farthest, among(some & ~ends))


def undecided(
    sense: np.ndarray, states: State, distinct: Mask, best: Int[Array, " points"]
) -> tuple[Int[Array, " points"], Bool[Array, " points"]]:
    """The lowest of the states that differ from `best` only in scalars of sense 0, and if any."""
    xp, winner = namespace(states), _at(states, best[None])
    meets = _overlap(_range_to_bound(states), _range_to_bound(winner))[:, :, 0]
    is_same = meets.all(0) & (abs(states.f - winner.f) <= states.margin + winner.margin)
    rivals = distinct & meets[: np.count_nonzero(sense)].all(0) & ~is_same & winner.exists
    is_lower = rivals & (states.f < winner.f - winner.margin)
    lowest = xp.where(is_lower, states.f, np.inf).argmin(0).astype(np.int32)
    return xp.where(is_lower.any(0), lowest, best), xp.any(rivals, 0)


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


def _candidates(states: State, wanted: Bool[Array, " points"]) -> Candidates:
    """What the starts have found at the wanted points. A state's best copy speaks for it."""
    xp, (low, high), inaccuracy = namespace(states), _range(states), _inaccuracy(states)
    same, sharp, gap = (
        same_state(states, states),
        inaccuracy < SHARP,
        states.f[:, None] - states.f[None],
    )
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


def same_state(some: State, others: State) -> Bool[Array, "some others points"]:
    """Which entries are one state."""
    xp = namespace(some, others)
    # In a domain far wider than the wells, f alone tells them apart.
    margin = lambda s: xp.where((_inaccuracy(s) < SHARP) & (s.end == 0).all(0), s.margin, np.inf)
    apart = xp.abs(some.f[:, None] - others.f) > margin(some)[:, None] + margin(others)
    overlap = _overlap(_range(some), _range(others)).all(0)
    return some.exists[:, None] & others.exists & overlap & ~apart


def _shortlist(sense: float, states: State) -> tuple[Int[Array, "listed points"], Mask]:
    """A start for each of the best states, and those that have found a state beyond the list."""
    xp, (count, points) = namespace(states), states.f.shape
    merit, inaccuracy = xp.nan_to_num(sense * states.f + states.margin), _inaccuracy(states)
    least = lambda key, among: xp.where(among, xp.nan_to_num(key), np.inf).argmin(0)

    def copies(start: Int[Array, " points"]) -> Mask:
        return same_state(states, _at(states, start[None]))[:, 0] | (
            np.arange(count)[:, None] == start
        )

    def add(now: tuple[Array, Array, Mask]) -> tuple[Array, Array, Mask]:
        k, starts, left = now
        best = least(inaccuracy, left & copies(least(merit, left)))
        listed = xp.where(left.any(0), best, starts[0]).astype(np.int32)
        starts = xp.where(np.arange(SHORTLIST)[:, None] >= k, listed, starts)
        return k + 1, starts, left & ~copies(best)

    first = xp.zeros((), np.int32), xp.zeros((SHORTLIST, points), np.int32), states.exists
    return while_loop(lambda now: (now[0] < SHORTLIST) & now[2].any(), add, first)[1:]


def _at(states: State, starts: Int[Array, "some points"]) -> State:
    return jax.tree.map(lambda field: field[..., starts, np.arange(starts.shape[1])], states)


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


def _range_to_bound(states: State) -> tuple[Array, Array]:
    """`_range`, where an end reaches as far inside as its error."""
    xp, (low, high), reach = namespace(states), _range(states), 1 + states.error
    low = xp.where(states.end > 0, states.r / reach, low)
    return low, xp.where(states.end < 0, states.r * reach, high)


def _inaccuracy(states: State) -> PerState:
    xp = namespace(states)
    error = xp.where(states.end == 0, xp.maximum(states.error, EXACT), 0).max(0)
    # Among copies that leave a variable open, only f tells which is better.
    error = xp.where(error > RESOLVED, RESOLVED + xp.fmin(states.f_error, RESOLVED), error)
    return error + (states.status == Status.INEXACT)


def _overlap(
    some: tuple[Array, Array], others: tuple[Array, Array]
) -> Bool[Array, "scalars some others points"]:
    """Which ranges of positions meet."""
    return (some[0][:, :, None] <= others[1][:, None]) & (others[0][:, None] <= some[1][:, :, None])


def _is_only_local(states: Candidates, first: int, sense: float, attainable: Attainable) -> Mask:
    """Where another state's scalars from `first` on do better at a state's outer ones."""
    xp, distinct = namespace(states), states.distinct
    count, rank = distinct.sum(0), xp.cumsum(distinct, 0) - 1
    most = count.max()
    others = xp.maximum(most - 1, 1)

    def try_pair(k: Index, beaten: Mask) -> Mask:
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
