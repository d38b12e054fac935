"""A search that adapts: rounds of starts, for as long as they keep finding new states.

With w states from N starts, the expected share of the domain in basins not yet seen is
w(w + 1)/(N(N − 1)) (Boender and Rinnooy Kan, 1987). States count by their free energies, so the
images of one state under a symmetry count once. Each later round begins with the best state so
far, and so its equilibrium is that of all rounds. Starts that fail tell nothing, so a round in
which most of them do counts only those that arrive.

A state that is about to vanish has a small basin. It is seldom the equilibrium, but where nothing
ranks the states it matters as much as any. There a round counts for less, so that several run.
"""

from dataclasses import replace

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace, select_rows
from statmech_jax.core.options import STARTS
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.search.boxes import Incumbent, Leads
from statmech_jax.solver.search.search import Equilibria, PerPoint, Survey
from statmech_jax.solver.states import SAME_F, SURELY, State, pick

UNSEEN = 0.005  # the share of the domain at which a search that has several states is settled
MOST_ROUNDS = 128
MOST_STATES = int(UNSEEN**0.5 * MOST_ROUNDS * STARTS)  # with more, it could never settle
LEAST_WEIGHT = 3  # of a round, so that a state which only its declared start reaches is accepted
UNRANKED_WEIGHT = 6  # of a round at most, where nothing ranks the states
UNDERFLOW = 1e-280  # a difference in f below which its error would be flushed to zero
WIDEST = (1e-4, 1e4)  # positions: starts further out take longer, and find the same states


class Sighting(eqx.Module):
    """What one round passes on to the next, with the points first.

    Attributes:
        r: The position of its equilibrium.
        f: The free energy there.
        margin: A difference from it that means something.
        contested: See `minmax`.
        weight: For how many starts it counts.
        first_f: The free energy that its first start found.
        all_f: That of each distinct state, and NaN for the other starts.
        margins: Their margins.
        all_r: Their positions, likewise.
    """

    r: Float[Array, "points scalars"]
    f: Float[Array, " points"]
    margin: Float[Array, " points"]
    contested: PerPoint
    weight: Int[Array, " points"]
    first_f: Float[Array, " points"]
    all_f: Float[Array, "points starts"]
    margins: Float[Array, "points starts"]
    all_r: Float[Array, "points starts scalars"]

    @staticmethod
    def of(problem: Problem, survey: Survey) -> "Sighting":
        """The sighting of a round."""
        xp, states, best = namespace(survey), survey.table.states, survey.equilibria.state.states
        distinct = survey.distinct.T
        is_thin = best.exists & (2 * survey.arrivals < STARTS)
        weight = xp.where(is_thin, xp.maximum(survey.arrivals, LEAST_WEIGHT), STARTS)
        return Sighting(
            r=best.r.T,
            f=xp.where(best.exists, best.f, np.nan),
            margin=_margin(best),
            contested=survey.audit.contested,
            weight=weight
            if problem.is_ranked or problem.is_matrix_free
            else xp.minimum(weight, UNRANKED_WEIGHT),
            first_f=xp.where(states.exists[0], states.f[0], np.nan),
            all_f=xp.where(distinct, states.f, np.nan).T,
            margins=_margin(states).T,
            all_r=xp.where(distinct, states.r, np.nan).T,
        )

    def incumbent(self, problem: Problem) -> Incumbent:
        """What a box has to beat."""
        f = namespace(self).nan_to_num(problem.outer_sense * self.f, nan=np.inf)
        return Incumbent(self.r, f, namespace(self).nan_to_num(self.margin), self.all_r)

    @property
    def is_alone(self) -> PerPoint:
        """Where no state but the equilibrium showed, so that only boxes may call for more."""
        other = abs(self.all_f - self.f[:, None]) > self.margins + self.margin[:, None]
        return ~other.any(1) & ~self.contested & (self.weight == STARTS)


class Tally(eqx.Module):
    """What the rounds so far have found, with the points first.

    Attributes:
        found: The equilibrium.
        best: The sighting of the round that found it.
        seen: The free energies of the states, and then NaN.
        low: The least position of any state.
        high: The greatest.
        weight: For how many starts the rounds count.
        is_new: Whether the equilibrium has changed since the boxes last looked for a better one.
        leads: What they found then, if no round has followed that up.
    """

    found: Equilibria
    best: Sighting
    seen: Float[Array, "points states"]
    low: Float[Array, "points scalars"]
    high: Float[Array, "points scalars"]
    rounds: Int[Array, " points"]
    weight: Int[Array, " points"]
    is_new: PerPoint
    leads: Leads

    @staticmethod
    def empty(found: Equilibria, sighting: Sighting) -> "Tally":
        """The tally before the first round, for results of these shapes."""
        xp, count = namespace(found), len(found.status)
        seen = xp.full((count, MOST_STATES + 1), np.nan)
        none, zero = xp.full(sighting.r.shape, np.nan), xp.zeros(count, np.int32)
        return Tally(found, sighting, seen, none, none, zero, zero, zero == 0, Leads.none(none))

    def add(self, problem: Problem, found: Equilibria, sighting: Sighting) -> "Tally":
        """The tally with one more round."""
        xp, old = namespace(found), self.best
        margin = old.margin + sighting.margin
        is_tied = xp.abs(sighting.f - old.f) <= margin
        # Begun again, a state that barely stands may be lost, or come out less accurately.
        is_found_again = xp.abs(sighting.first_f - old.f) <= margin
        is_better = (problem.outer_sense * (old.f - sighting.f) > margin) | is_found_again
        wins = xp.where(is_tied, found.status <= self.found.status, is_better)
        wins |= (self.rounds == 0) | (found.status == Status.UNBOUNDED)
        wins &= (self.rounds == 0) | (self.found.status != Status.UNBOUNDED)
        contested = xp.where(wins, sighting.contested, old.contested)
        contested |= is_tied & (self.rounds > 0) & (old.contested | sighting.contested)
        seen = _with_new(self.seen, sighting)
        if not problem.is_ranked:
            contested |= old.contested | sighting.contested | ~xp.isnan(seen[:, 1])
        r, is_state = xp.clip(sighting.all_r, *WIDEST), sighting.all_r > 0
        return Tally(
            found=select_rows(wins, found, self.found),
            best=replace(select_rows(wins, sighting, old), contested=contested),
            seen=seen,
            low=xp.fmin(self.low, xp.where(is_state, r, np.inf).min(1)),
            high=xp.fmax(self.high, xp.where(is_state, r, 0).max(1)),
            rounds=self.rounds + 1,
            weight=self.weight + sighting.weight,
            is_new=self.is_new | (wins & ~is_tied),
            leads=self.leads._replace(r=self.leads.r + np.nan),
        )

    def led_by(self, problem: Problem, leads: Leads) -> "Tally":
        """The tally with the leads for its next round. They force one only beside a new state."""
        xp, old = namespace(leads), self.leads.f
        # A better point refutes any state, but a better inner extremum only the one that it beat.
        kept = old if problem.is_plain_extremum else xp.where(self.is_new, np.inf, old)
        r = xp.where(self.is_new[:, None, None], leads.r, np.nan)
        leads = Leads(
            r, xp.minimum(kept, leads.f), self.leads.is_proof | leads.is_proof & self.is_new
        )
        return replace(self, is_new=self.is_new & False, leads=leads)

    @property
    def count(self) -> Int[Array, " points"]:
        """How many states have been seen. One that is contested shows that there is another."""
        xp = namespace(self)
        return xp.maximum((~xp.isnan(self.seen)).sum(1), 2 * self.best.contested)

    @property
    def rounds_missing(self) -> Int[Array, " points"]:
        """How many more rounds like the others settle the search, if they find no other state."""
        xp, w = namespace(self), self.count
        needed = xp.where(w > 1, 0.5 + xp.sqrt(0.25 + w * (w + 1) / UNSEEN), STARTS)
        fresh = self.weight - self.rounds  # a later round begins with the best state
        missing = xp.ceil((needed - 1 - fresh) * self.rounds / fresh).clip(0).astype(np.int32)
        return xp.maximum(missing, self.leads.exist) * (self.found.status != Status.UNBOUNDED)

    @property
    def rounds_due(self) -> Int[Array, " points"]:
        """How many more to run. A search that cannot settle in time only follows its leads."""
        xp, missing, left = namespace(self), self.rounds_missing, MOST_ROUNDS - self.rounds
        return xp.where(missing <= left, missing, self.leads.exist & (left > 0))

    def equilibria(self, problem: Problem) -> Equilibria:
        """`found`, and `AMBIGUOUS` where it may not be the equilibrium."""
        is_refuted = self.leads.f < problem.outer_sense * self.best.f - self.best.margin
        is_unsettled = (self.rounds_missing > 0) & ~self.leads.is_proof
        return self.found.ambiguous_where(is_unsettled | self.best.contested | is_refuted)


def _margin(state: State) -> Array:
    """`State.margin`, but such that a large constant in f does not make all states one."""
    return SURELY * state.f_error + SAME_F * namespace(state).minimum(abs(state.f), 1) + UNDERFLOW


def _with_new(seen: Float[Array, "points states"], sighting: Sighting) -> Array:
    """`seen`, with those of the sighted free energies that it lacks."""
    xp, sighted = namespace(seen), ~namespace(seen).isnan(sighting.all_f)
    rank = xp.cumsum(sighted, 1) - 1

    def insert(k: Index, seen: Array) -> Array:
        start = (sighted & (rank == k)).argmax(1)
        f, margin = (pick(field, start)[:, None] for field in (sighting.all_f, sighting.margins))
        is_new = (k <= rank[:, -1:]) & ~(xp.abs(seen - f) <= margin).any(1, keepdims=True)
        is_next = np.arange(seen.shape[1]) == (~xp.isnan(seen)).sum(1, keepdims=True)
        return xp.where(is_new & is_next, f, seen)

    return fori_loop(0, rank.max() + 1, insert, seen)
