"""The check of a min–max: are a state's inner variables at their global extremum?

They are searched again with the outer ones held. A state that this beats is no equilibrium. And
where two inner extrema cross, the optimum may be a kink, at which no start converges. The starts
that it attracts end beyond it, with a better f than the winner's: at a beaten state, or nowhere.
Such a start contests the winner, unless the winner's own inner values bound f there.

A kink may also attract no start. So wherever those values fail to bound f at some samples of the
outer variables, the inner ones are searched at the most promising sample too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, Index, Scalar, cond, fori_loop, namespace, while_loop
from statmech_jax.core.problem import nesting
from statmech_jax.solver.search.selection import Mask, PerState
from statmech_jax.solver.search.starts import moderate_positions
from statmech_jax.solver.states import State

SAMPLES, INNER_SAMPLES = 48, 4  # of the outer variables, and of the inner ones at each of those
COARSE_F = 1e-3  # the relative rounding of f on its way to infinity, where its terms cancel

Position = Float[Array, "scalars points"]


class Audit(eqx.Module):
    """What the inner searches have shown, with the points first.

    Attributes:
        checked: At the outer variables of which starts they have been run.
        beaten: Where they found a better extremum than the start's.
        several: Where they found more than one.
        exposed: Which, as winners, had a sample with several that they could not rule out.
        contested: Whether the winner is beaten, or something that no start reached may be better.
    """

    checked: Bool[Array, "points starts"]
    beaten: Bool[Array, "points starts"]
    several: Bool[Array, "points starts"]
    exposed: Bool[Array, "points starts"]
    contested: Bool[Array, " points"]

    @staticmethod
    def before(like: Array) -> "Audit":
        """No check yet, for a table with statuses such as `like`."""
        none = namespace(like).zeros(like.shape, bool)
        return Audit(none, none, none, none, none[:, 0])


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
    """The state of the checks.

    Attributes:
        sample: The position at which the winner is yet to be tried, or NaN.
        is_stale: Whether a state has fallen since the winner was chosen.
    """

    audit: Audit
    best: Int[Array, " points"]
    sample: Position
    is_stale: Bool[Scalar, ""]
    goes_on: Bool[Scalar, ""]


@dataclass(frozen=True)
class Auditor:
    """The checks at some points.

    Attributes:
        sense: That of each scalar.
        states: What the starts have found, or where they gave up.
        distinct: One start for each state, and those at which f has no bound.
        choose: The equilibrium among some of the states.
        search_inner: The search at one position with its f at each point, of which some are wanted.
        free_energy: f at several positions at each point.
    """

    sense: np.ndarray
    states: State
    distinct: Mask
    choose: Callable[[Mask], Int[Array, " points"]]
    search_inner: Callable[[Position, Array, Array], InnerExtrema]
    free_energy: Callable[[Float[Array, "scalars starts points"]], PerState]

    def equilibrium(self, audit: Audit) -> tuple[Int[Array, " points"], Audit]:
        """The best state that stands the checks, or else the best of all; and the checks."""
        xp, none = namespace(self.states), self.states.r[:, 0] * np.nan
        first = _Progress(audit, xp.zeros(none.shape[1], np.int32), none, *xp.ones(2, bool))
        last = while_loop(lambda now: now.goes_on, self._check_one, first)
        return last.best, last.audit

    def _check_one(self, now: _Progress) -> _Progress:
        """One inner search at each point: for the winner, else a suspect, else the sample."""
        xp, states, distinct = namespace(self.states), self.states, self.distinct
        checked, beaten, several, exposed, _ = (field.T for field in jax.tree.leaves(now.audit))
        standing, starts = distinct & (~beaten | ~(distinct & ~beaten).any(0)), self._starts
        best = cond(now.is_stale, lambda: self.choose(standing), lambda: now.best)
        is_best = distinct & (starts == best)
        suspects = self._suspects(is_best)
        due = (is_best | suspects) & ~checked
        start = due & (starts == (due * (1 + is_best)).argmax(0))
        samples = ~start.any(0) & ~xp.isnan(now.sample[0])
        r = xp.where(start.any(0), _of(start, states.r), xp.where(samples, now.sample, 1))
        inner = self.search_inner(r, _of(start, states.f), start.any(0) | samples)

        falls, differ = self._read(start, inner)
        beaten, several = beaten | falls, several | falls | (start & differ)
        exposed |= is_best & samples & differ
        contested = ((is_best & (beaten | exposed)) | (suspects & several)).any(0)
        is_new = (start & is_best & ~falls).any(0)
        sample = xp.where(samples, np.nan, now.sample)
        drawn = lambda: xp.where(is_new, self._promising_sample(is_best, is_new), sample)
        sample = cond(is_new.any(), drawn, lambda: sample)
        after = Audit((checked | start).T, beaten.T, several.T, exposed.T, contested)
        goes_on = falls.any() | (due & ~start).any() | ~xp.isnan(sample[0]).all()
        return _Progress(after, best, sample, xp.any(falls), goes_on)

    def _read(self, start: Mask, inner: InnerExtrema) -> tuple[Mask, Bool[Array, " points"]]:
        """Whether a trial beats the state of `start`, and whether the trials differ."""
        xp, states = namespace(self.states), self.states
        # At an end the trials run at the search bound, where f is not quite the state's.
        is_inside = (_of(start, states.end) == 0).all(0)
        own = xp.where(xp.isnan(inner.f[0]) & is_inside, _of(start, states.f), inner.f[0])
        own_margin = xp.where(states.is_unbounded, COARSE_F * abs(own), states.margin)
        margin = inner.margin + _of(start, own_margin) + xp.nan_to_num(inner.margin[0])
        falls = start & self.distinct & (inner.sense * (own - inner.f) > margin).any(0)
        apart = xp.abs(inner.f[:, None] - inner.f) > margin[:, None] + margin
        return falls, apart.any((0, 1))

    def _suspects(self, is_best: Mask) -> Mask:
        """The starts that ended at a better f than the winner's, and may have passed a kink."""
        states, bar = self.states, self._bar(is_best)
        ahead = (self.distinct | ~states.exists) & is_best.any(0) & (self.sense[0] * states.f < bar)
        ahead &= ~states.is_unbounded  # it is the winner, or has been refuted
        unbounded = lambda: ahead & ~(self._bound(states.r, _of(is_best, states.r)) >= bar)
        return cond(ahead.any(), unbounded, lambda: ahead)

    def _promising_sample(self, is_best: Mask, wanted: Bool[Array, " points"]) -> Position:
        """Of the samples that the winner does not bound, the one with the best bound; else NaN."""
        xp, size, own = namespace(self.states), len(self.sense), _of(is_best, self.states.r)
        outer = xp.asarray(moderate_positions(SAMPLES, size))
        inner = xp.asarray(moderate_positions(INNER_SAMPLES, size))

        def tighten(k: Index, bound: PerState) -> PerState:
            return xp.fmax(bound, self._bound(outer[..., None], inner[:, k, None] + 0 * own))

        bound = self._bound(outer[..., None], own)
        is_open = wanted & (bound < self._bar(is_best))
        bound = fori_loop(0, INNER_SAMPLES * is_open.any(), tighten, bound)
        chosen = outer[:, xp.where(is_open, bound, np.inf).argmin(0)]
        return xp.where(is_open.any(0), xp.where(self._is_outer, chosen, own), np.nan)

    def _bound(self, outer: Float[Array, "scalars states #points"], inner: Position) -> PerState:
        """With the signs of a minimum, f at any inner values lies below their extremum."""
        r = namespace(outer, inner).where(self._is_outer[..., None], outer, inner[:, None])
        return self.sense[0] * self.free_energy(r)

    def _bar(self, is_best: Mask) -> Float[Array, " points"]:
        """What it takes to beat the winner, with the signs of a minimum."""
        return _of(is_best, self.sense[0] * self.states.f - self.states.margin)

    @property
    def _is_outer(self) -> Bool[np.ndarray, "scalars 1"]:
        return np.arange(len(self.sense))[:, None] < nesting(self.sense)[1]

    @property
    def _starts(self) -> Int[np.ndarray, "starts 1"]:
        return np.arange(len(self.distinct))[:, None]


def _of(start: Mask, field: Array) -> Array:
    """The entry of the one marked start at each point, or zero."""
    return namespace(start, field).where(start, field, 0).sum(-2)
