"""The fused driver: the same method under a trace, compiled into one loop.

Many starts run through one block of lanes that stays in the cache. A lane that finishes is
refilled from the queue, so a slow start holds up no other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Bool, Int, PyTree

from statmech_jax._jax.arrays import Array, select
from statmech_jax._jax.blocks import map_wanted_blocks
from statmech_jax._jax.sharing import shared
from statmech_jax.solver.drivers.plan import Plan
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.local.records import Iterate, Mode, NewtonInfo
from statmech_jax.solver.local.review import review
from statmech_jax.solver.local.stages import StartState
from statmech_jax.solver.local.step import newton_step
from statmech_jax.solver.search.search import Carry, Config, PerPoint, Step
from statmech_jax.solver.search.starts import REDRAWS, StartQueue
from statmech_jax.solver.states import State, StateTable

# The share of the lanes that may still be busy when the others are reviewed and refilled. That
# costs two or three steps of a formula, and nothing beside an average.
STILL_BUSY, STILL_BUSY_WITH_AVERAGES = 1 / 2, 7 / 8


class _Lanes(eqx.Module):
    """The start in each lane, its slot in the table, and how often it has been drawn again."""

    start: StartState
    slot: Int[Array, " lanes"]
    attempt: Int[Array, " lanes"]

    @property
    def is_idle(self) -> Bool[Array, " lanes"]:
        return self.start.newton.mode == Mode.IDLE


_Pool = tuple[_Lanes, tuple[Int[Array, ""], StateTable]]
"""The lanes, then the number of starts that have been taken from the queue, and the table."""


@dataclass(frozen=True)
class FusedDriver:
    """See `search.Driver`."""

    plan: Plan

    def iterate(
        self,
        step: Step[Carry, Config],
        start: Carry,
        config: Config,
        landscape: Landscape,
        still_busy: float = 0.0,
    ) -> Carry:
        take = lambda now: step(now, config, landscape.frame(now.r), landscape.expansion(now.r))
        advance, few = shared(take, start), start.is_busy.sum() * still_busy
        repeated = partial(jax.lax.fori_loop, 0, self.plan.steps, lambda _, carry: advance(carry))
        steps = advance if self.plan.steps == 1 else repeated
        return jax.lax.while_loop(lambda now: now.is_busy.sum() > few, steps, start)

    def run_starts(self, queue: StartQueue, table: StateTable, request: Request) -> StateTable:
        length, slot_at = queue.order()
        # The first starts run first, and the others stop if they meet their point's first state.
        # In a single block of lanes, that wait would cost more than it saves.
        slots = len(table.rows)
        is_led = queue.wanted is None and queue.starts > 1 and slots > 2 * self.plan.lanes

        def cycle(pool: _Pool) -> _Pool:
            lanes, (taken, table) = pool
            vacant = lanes.is_idle & (lanes.attempt == 0)
            place = taken + jnp.cumsum(vacant, dtype=jnp.int32) - 1
            fresh = vacant & (place < length)
            if is_led:
                # Were the others let in as lanes fall free, a result would depend on timing.
                may_follow = (taken > queue.count) | ((taken == queue.count) & vacant.all())
                fresh &= may_follow | (place < queue.count)
            lanes = replace(lanes, slot=jnp.where(fresh, slot_at(place), lanes.slot))
            leader = queue.point(lanes.slot) * queue.starts
            leading = StateTable(table.rows[leader])
            known = leading.states if is_led else State.none(lanes.start.pinned)
            known = replace(known, f=jnp.where(lanes.slot == leader, jnp.nan, known.f))
            begins = fresh | (lanes.is_idle & ~vacant)
            lanes, finished, merged = self._advance(queue, request, lanes, begins, known)
            rows = StateTable.of(lanes.start.best).rows
            rows = jnp.where(merged[:, None], leading.rows, rows) if is_led else rows
            target = jnp.where(finished, lanes.slot, slots)
            rows = jnp.asarray(table.rows).at[target].set(rows, mode="drop")
            return lanes, (taken + fresh.sum(dtype=jnp.int32), StateTable(rows))

        def has_work(pool: _Pool) -> Array:
            lanes, (taken, _) = pool
            return (taken < length) | (~lanes.is_idle | (lanes.attempt > 0)).any()

        zero = jnp.zeros(self.plan.lanes, jnp.int32)
        r = jnp.ones((len(queue.first), self.plan.lanes))
        frame = queue.landscape.take(zero).frame(r)
        start = StartState.start(queue.landscape.problem, r, frame, request.max_steps)
        lanes = _Lanes(_idle(start, zero == 0), zero, zero)
        return jax.lax.while_loop(has_work, cycle, (lanes, (zero[0], table)))[1][1]

    def map_points(
        self, function: Callable[[PyTree], PyTree], inputs: PyTree, wanted: PerPoint
    ) -> PyTree:
        return map_wanted_blocks(function, inputs, wanted, self.plan.block)

    def _advance(
        self, queue: StartQueue, request: Request, lanes: _Lanes, begins: Array, known: State
    ) -> tuple[_Lanes, Array, Array]:
        """Begin some starts, step, and review. Also says which have finished, and which merged."""
        landscape = queue.landscape.take(queue.point(lanes.slot))
        problem = landscape.problem

        def refill(start: StartState, r: Array, begins: Array) -> StartState:
            new = StartState.start(problem, r, landscape.frame(r), request.max_steps)
            return select(begins, new, start)

        def conclude(start: StartState, info: NewtonInfo, attempt: Array) -> PyTree:
            again = jnp.where(start.is_undefined & (attempt < REDRAWS), attempt + 1, 0)
            settings = landscape.frame(start.newton.accepted), request.tolerance, request.max_steps
            start, finished = review(problem, start, info, *settings)
            return _idle(start, finished), finished, jnp.where(finished, again, attempt)

        given = lanes.start, queue.position(lanes.slot, lanes.attempt), begins
        start = shared(refill, *given)(*given)
        share = STILL_BUSY_WITH_AVERAGES if problem.averages.present else STILL_BUSY
        step, first = partial(newton_step, problem, queue.is_given), Iterate.before(start.newton)
        last = self.iterate(step, first, start.config(known), landscape, share)
        now = replace(start, newton=last.state), last.info, lanes.attempt
        start, finished, attempt = shared(conclude, *now)(*now)
        return _Lanes(start, lanes.slot, attempt), finished, last.state.mode == Mode.MERGED


def _idle(start: StartState, where: Array) -> StartState:
    mode = jnp.where(where, Mode.IDLE, start.newton.mode)
    return replace(start, newton=start.newton._replace(mode=mode))
