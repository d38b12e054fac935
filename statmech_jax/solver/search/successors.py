"""Starts that a model builds from the states that earlier ones have found.

A start that has found a state tries its successors in turn, and then those of the best of them,
until none is better. A start that has only found a copy waits. The first successors may open
basins that were not there before, so it then begins again, with the followers of the best of them.
All runs go through one loop, so that the fused driver compiles them once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from statmech_jax._jax.arrays import Array, if_any, namespace, select_rows, while_loop
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.reparametrization import Successors
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import PerScalar, join, place, position, split
from statmech_jax.solver.landscape import Landscape, lanes_first, lanes_last
from statmech_jax.solver.results import results_at
from statmech_jax.solver.search.selection import same_state
from statmech_jax.solver.search.starts import followers
from statmech_jax.solver.states import State, StateTable

SHARP = 1e-2  # an error in v at which a state is determined, though it may be inexact
STALLED = 1e-3  # a gain, relative to max(1, |f|), that Newton's step promises at no state
NOBODY = -1

PerStart = Bool[Array, "points starts"]


class _Offer(eqx.Module):
    """A state's f and merit, and the positions of its successors: NaN for those not to be tried."""

    f: Float[Array, "*lanes"]
    merit: Float[Array, "*lanes"]
    r: Float[Array, "*lanes successors scalars"] | Float[Array, "successors scalars *lanes"]

    @property
    def is_open(self) -> Bool[Array, "*lanes successors"]:
        return ~namespace(self).isnan(self.r).any(-1)

    def without(self, closed: Array) -> "_Offer":
        return replace(self, r=namespace(self).where(closed[..., None], np.nan, self.r))


class _Progress(eqx.Module):
    """The best state of each start, and what is left to try.

    Attributes:
        best: The offer of that state.
        left: The offer that is being tried, which may be an earlier state's.
        wanted: The starts that run next.
        r: Where they begin, and NaN for their usual positions.
        is_new: Those of them that have no state yet.
        has_advanced: Whether a successor has replaced the first state.
        original: For a copy, the start that it waits for.
    """

    table: StateTable
    best: _Offer
    left: _Offer
    wanted: PerStart
    r: Float[Array, "points starts scalars"]
    is_new: PerStart
    has_advanced: PerStart
    original: Int[Array, "points starts"]


@dataclass(frozen=True)
class Succession:
    """The starts at some points, with their successors.

    Attributes:
        map_points: A driver's.
        run_once: `run_once(table, quadrature, wanted, r)` runs starts without their successors.
    """

    declared: Successors
    landscape: Landscape
    map_points: Callable[..., PyTree]
    run_once: Callable[..., StateTable]

    def run(self, table: StateTable, wanted: PerStart, r: Array | None) -> StateTable:
        """The table after the wanted starts. A comparison rule only solves their states again."""
        xp, problem = namespace(table, wanted), self.landscape.problem
        count = problem.dims[next(iter(self.declared.starts.values()))][0]
        blank = lambda *dims: xp.full((*wanted.shape, *dims), np.nan)
        none = _Offer(blank(), blank(), blank(count, problem.size))
        begins = blank(problem.size) if r is None else r
        never = xp.full(wanted.shape, NOBODY, np.int32)
        first = _Progress(table, none, none, wanted, begins, wanted, wanted & False, never)
        return while_loop(lambda now: now.wanted.any(), self._turn, first).table

    def _turn(self, now: _Progress) -> _Progress:
        xp, quadrature = namespace(now), self.landscape.quadrature
        table = self.run_once(now.table, quadrature, now.wanted, now.r)
        new, old, is_solving = table.states, now.table.states, quadrature.probe == 0
        # A state that is neither sharp nor clearly another is the old one in other variables.
        is_sharp = (xp.where(new.end == 0, new.error, 0) < SHARP).all(0)
        is_sharp &= new.status != Status.CRITICAL
        counts = is_sharp | (abs(new.f - old.f) > new.margin + old.margin)
        found = now.wanted & new.exists.T & (now.is_new | counts.T) & is_solving
        same = self._originals(now, new, found)
        is_copy, is_woken = found & now.is_new & same.any(-1), now.is_new & (now.original != NOBODY)
        found &= ~is_copy
        offer = if_any(found, lambda: self._offers(table, found), now.best)
        is_stalled = found & (new.status == Status.INEXACT).T
        is_stalled &= abs(offer.f - new.f.T) > STALLED * xp.maximum(1, abs(offer.f))
        found &= ~is_stalled & ~(is_woken & xp.isnan(offer.merit))
        better = found & (now.is_new | (offer.merit > now.best.merit))

        table = select_rows(better | (now.is_new & ~is_woken), table, now.table)
        table = select_rows(
            is_copy | (is_stalled & now.is_new), StateTable.of(State.none(new.r)), table
        )
        best = select_rows(better, offer, now.best)
        is_reserve = np.arange(now.left.r.shape[2])[::-1] < self.declared.reserves
        left = now.left.without(better[..., None] & is_reserve)
        is_spent = ~xp.any(left.is_open, -1)
        left, best = select_rows(is_spent, best, left), best.without(is_spent[..., None])
        is_next = left.is_open & (xp.cumsum(left.is_open, -1) == 1)
        r = xp.where(is_next[..., None], left.r, 0).sum(-2)

        has_advanced = now.has_advanced | (better & ~now.is_new)
        original = xp.where(now.is_new & ~found & is_solving, same.argmax(-1), now.original)
        original = xp.where(is_woken, NOBODY, original).astype(np.int32)
        wakes, r = self._wake(table, original, has_advanced & is_spent, r)
        wanted, left = is_next.any(-1) | wakes, left.without(is_next)
        return _Progress(table, best, left, wanted, r, wakes, has_advanced, original)

    def _originals(
        self, now: _Progress, new: State, found: PerStart
    ) -> Bool[Array, "points starts others"]:
        """For the state of each start, the other starts that have had it first."""
        earlier = np.tri(found.shape[1], k=-1, dtype=bool)[..., None] & found.T[None]
        known = same_state(new, now.table.states) & ~now.is_new.T[None]
        return ((same_state(new, new) & earlier) | known).transpose(2, 0, 1)

    def _wake(
        self, table: StateTable, original: Array, is_ready: PerStart, r: Array
    ) -> tuple[PerStart, Array]:
        """The copies that run again, and `r` with the followers of their originals' states."""
        xp, follows = namespace(table, r), followers(self.landscape.problem)
        theirs = np.arange(len(r))[:, None], original
        wakes = (original != NOBODY) & is_ready[theirs] & ~follows.all()
        begins = xp.where(follows, table.states.r.T[theirs], np.nan)
        return wakes, xp.where(wakes[..., None], begins, r)

    def _offers(self, table: StateTable, wanted: PerStart) -> _Offer:
        def block(inputs: tuple[Array, Values]) -> _Offer:
            r, controls = lanes_last(inputs)
            landscape = replace(self.landscape, varying=controls)
            found = results_at(landscape, r)
            starts = {name: found.values[source] for name, source in self.declared.starts.items()}
            merit = found.values[self.declared.merit]
            return lanes_first(_Offer(found.f, merit, landscape.map(_positions, r, starts)))

        slots = self.landscape.take(np.arange(wanted.size) // wanted.shape[1])
        inputs = table.states.r.T.reshape(wanted.size, -1), lanes_first(slots.varying)
        found = self.map_points(block, inputs, wanted.ravel())
        return jax.tree.map(lambda a: a.reshape(*wanted.shape, *a.shape[1:]), found)


def _positions(
    problem: Problem, params: Values, _: QuadratureLevel, r: PerScalar, starts: Values
) -> Float[Array, "successors scalars"]:
    """Where the successors of the state at `r` begin."""

    def locate(start: Values) -> PerScalar:
        parts = split(problem, r)
        for name in (name for name in problem.variables if name in start):
            x = place(problem, parts, params)
            ends = problem.lower[name](x, params), problem.upper[name](x, params)
            parts[name] = position(start[name], *ends)
        return join(problem, parts)

    return jax.vmap(locate)(starts)
