"""Which of the states found is the equilibrium. Arrays are ([scalars,] starts, points)."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import turns
from statmech_jax.solver.states import SAME, SAME_F, State


def choose(
    states: State, sense: np.ndarray, energy: Callable[[int, Array], Array]
) -> tuple[Array, Array]:
    """The start that found the equilibrium at each point, and a mask with one start for each state.

    Args:
        states: What each start found.
        sense: +1 or -1 for each scalar.
        energy: `energy(turn, r)` is an f that the scalars from `turn` on can reach from one
            position for each point, or NaN.
    """
    starts = len(states.f)
    if starts == 1:
        return jnp.zeros(states.f.shape[1], jnp.int32), states.exists
    low, high = _extent(states)
    overlap = (low[:, :, None] <= high[:, None]) & (low[:, None] <= high[:, :, None])
    both = states.exists[:, None] & states.exists[None]
    # The most accurate copy speaks for a state.
    fault = jnp.where(states.end != 0, 0, jnp.maximum(states.error, 1e-12)).max(0)
    fault += states.status == Status.INEXACT
    # In a domain far wider than the wells, f alone tells them apart.
    sharp = (fault < 1e-9) & jnp.all(states.end == 0, 0)
    margin = jnp.where(sharp, 1e3 * states.blur + SAME_F * jnp.abs(states.f), jnp.inf)
    differ = jnp.abs(states.f[:, None] - states.f[None]) > margin[:, None] + margin[None]
    same = both & jnp.all(overlap, 0) & ~differ
    earlier = np.tri(starts, k=-1, dtype=bool)[:, :, None]
    ahead = (fault[None] < fault[:, None]) | ((fault[None] == fault[:, None]) & earlier)
    distinct = states.exists & ~jnp.any(same & ahead, 1)
    blur = jnp.where(same & (fault[None] < 1e-9), states.blur[None], states.blur[:, None]).max(1)

    alive = distinct
    levels = turns(sense)
    for turn in reversed(levels):
        beaten = _dethroned(states, distinct, blur, turn, sense[turn], partial(energy, turn))
        alive = _prefer(alive, ~beaten)
        lead = sense[turn] * (states.f[:, None] - states.f[None]) - blur[:, None] - blur[None]
        alive &= ~jnp.any(alive[None] & jnp.all(overlap[:turn], 0) & (lead > 0), 1)
    f = sense[0] * states.f
    alive &= f - blur <= jnp.where(alive, f + blur, jnp.inf).min(0)

    def larger(alive: Array, extent: tuple[Array, Array]) -> tuple[Array, None]:
        return alive & (extent[1] >= jnp.where(alive, extent[0], 0).max(0)), None

    alive = jax.lax.scan(larger, alive, (low, high))[0]
    return jnp.argmin(jnp.where(alive, fault, jnp.inf), 0).astype(jnp.int32), distinct


def _extent(states: State) -> tuple[Array, Array]:
    """The least and the greatest position that each state may have."""
    share = jnp.maximum(1 - SAME - states.error, 0)
    at_end = jnp.where(states.end < 0, 0, jnp.inf)
    inside = states.end == 0
    return jnp.where(inside, states.r * share, at_end), jnp.where(inside, states.r / share, at_end)


def _prefer(alive: Array, wanted: Array) -> Array:
    """The wanted ones among the living, unless there is none."""
    return alive & (wanted | ~jnp.any(alive & wanted, 0))


def _dethroned(
    states: State,
    distinct: Array,
    blur: Array,
    turn: int,
    sense: float,
    energy: Callable[[Array], Array],
) -> Array:
    """Where another state's inner variables do better, which shows a merely local extremum."""
    count, rank = distinct.sum(0), jnp.cumsum(distinct, 0) - 1
    most = count.max()

    def pair(k: Array, beaten: Array) -> Array:
        a = k // jnp.maximum(most - 1, 1)
        b = (a + 1 + k % jnp.maximum(most - 1, 1)) % most
        host, guest = distinct & (rank == a), distinct & (rank == b)
        of = lambda mask, field: jnp.where(mask, field, 0).sum(-2)
        real = (a < count) & (b < count)
        r = jnp.concatenate([of(host, states.r)[:turn], of(guest, states.r)[turn:]])
        f = of(host, states.f)
        gain = sense * (f - energy(jnp.where(real, r, 1)))
        # The margin is wide, since f has not been checked for rounding at this position.
        wins = real & jnp.isfinite(gain) & (gain > 1e3 * of(host, blur) + 1e-9 * jnp.abs(f))
        return beaten | (host & wins)

    return jax.lax.fori_loop(0, most * (most - 1), pair, jnp.zeros_like(distinct))
