"""The check of a min–max: are a state's inner variables at their global extremum?

They are searched again with the outer ones held. A state that this beats is no equilibrium. And
where two inner extrema cross, the optimum may be a kink, at which no start converges. The starts
that it attracts end beyond it, with a better f than the winner's: at a beaten state, or nowhere.
Such a start contests the winner, unless the winner's own inner values bound f there.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, cond, namespace, while_loop
from statmech_jax.core.problem import nesting
from statmech_jax.solver.search.selection import Mask, PerState
from statmech_jax.solver.states import State


class Audit(eqx.Module):
    """What the inner searches have shown, with the points first.

    Attributes:
        checked: At the outer variables of which starts they have been run.
        beaten: Where they found a better extremum than the start's.
        several: Where they found more than one.
        contested: Whether the winner is beaten, or something that no start reached may be better.
    """

    checked: Bool[Array, "points starts"]
    beaten: Bool[Array, "points starts"]
    several: Bool[Array, "points starts"]
    contested: Bool[Array, " points"]

    @staticmethod
    def before(like: Array) -> "Audit":
        """No check yet, for a table with statuses such as `like`."""
        none = namespace(like).zeros(like.shape, bool)
        return Audit(none, none, none, none[:, 0])


class InnerExtrema(NamedTuple):
    """What an inner search has found. The first trial begins at the given position.

    Attributes:
        f: The value of each trial, and NaN where it reached no extremum.
        margin: A difference in it that means something.
        sense: That of the variables in which it is extreme.
    """

    f: Float[Array, "trials points"]
    margin: Float[Array, "trials points"]
    sense: Float[np.ndarray, "trials 1"]


class _Progress(NamedTuple):
    audit: Audit
    best: Int[Array, " points"]
    is_stale: Bool[Array, ""]
    goes_on: Bool[Array, ""]


def audited_equilibrium(
    sense: np.ndarray,
    states: State,
    distinct: Mask,
    audit: Audit,
    choose: Callable[[Mask], Int[Array, " points"]],
    search_inner: Callable[[Float[Array, "scalars points"], Array, Array], InnerExtrema],
    free_energy: Callable[[Float[Array, "scalars starts points"]], PerState],
) -> tuple[Int[Array, " points"], Audit]:
    """The best state that stands the check, or the best of all if none does.

    Args:
        sense: That of each scalar.
        states: What the starts have found, or where they gave up.
        distinct: One start for each state.
        audit: The checks that have been made.
        choose: The equilibrium among some of the states.
        search_inner: The search at one position with its f at each point, of which some are wanted.
        free_energy: f at a position for each start.
    """
    xp, starts = namespace(states), np.arange(len(distinct))[:, None]
    is_outer = (np.arange(len(sense)) < nesting(sense)[1])[:, None, None]
    of = lambda mask, field: xp.where(mask, field, 0).sum(-2)

    def suspects(is_best: Mask) -> Mask:
        """The starts that ended at a better f than the winner's, and may have passed a kink."""
        bar = sense[0] * of(is_best, states.f) - of(is_best, states.margin)
        ahead = (distinct | ~states.exists) & is_best.any(0) & (sense[0] * states.f < bar)
        mixed = xp.where(is_outer, states.r, of(is_best, states.r)[:, None])
        unbounded = lambda: ahead & ~(sense[0] * free_energy(mixed) >= bar)
        return cond(ahead.any(), unbounded, lambda: ahead)

    def check_one(now: _Progress) -> _Progress:
        checked, beaten, several = now.audit.checked.T, now.audit.beaten.T, now.audit.several.T
        standing = distinct & (~beaten | ~(distinct & ~beaten).any(0))
        best = cond(now.is_stale, lambda: choose(standing), lambda: now.best)
        is_best = distinct & (starts == best)
        doubtful = suspects(is_best)
        due = (is_best | doubtful) & ~checked
        start = due & (starts == (due * (1 + is_best)).argmax(0))
        r, f = xp.where(start.any(0), of(start, states.r), 1), of(start, states.f)
        inner = search_inner(r, f, start.any(0))

        is_state = (start & states.exists).any(0)
        # At an end the trials run at the search bound, where f is not quite the state's.
        is_inside = (of(start, states.end) == 0).all(0)
        own = xp.where(xp.isnan(inner.f[0]) & is_inside, f, inner.f[0])
        margin = inner.margin + of(start, states.margin) + xp.nan_to_num(inner.margin[0])
        falls = start & is_state & (inner.sense * (own - inner.f) > margin).any(0)
        apart = xp.abs(inner.f[:, None] - inner.f) > margin[:, None] + margin
        beaten, several = beaten | falls, several | falls | (start & apart.any((0, 1)))
        contested = ((is_best & beaten) | (doubtful & several)).any(0)
        after = Audit((checked | start).T, beaten.T, several.T, contested)
        return _Progress(after, best, falls.any(), falls.any() | (due & ~start).any())

    first = _Progress(audit, xp.zeros(distinct.shape[1], np.int32), *xp.ones(2, bool))
    last = while_loop(lambda now: now.goes_on, check_one, first)
    return last.best, last.audit
