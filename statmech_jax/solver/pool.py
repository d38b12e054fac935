"""Runs many starts through one block of lanes that stays in the cache.

A lane that finishes is refilled from a queue, so a slow start holds up no other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import Effort
from statmech_jax.solver.chart import senses, turns
from statmech_jax.solver.ends import Lane, launch, review
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.newton import Mode, Reading, Walk, advance, walls
from statmech_jax.solver.sharing import shared
from statmech_jax.solver.starts import REDRAWS
from statmech_jax.solver.states import either


class Queue(NamedTuple):
    """The work. A slot is the row of the table in which a start's state is stored.

    Attributes:
        length: The number of starts to run.
        slot: `slot(i)` is the slot of the i-th of them.
        controls: `controls(slot)` are its varying controls.
        start: `start(slot, attempt)` is its position, and NaN if it has none.
    """

    length: Array
    slot: Callable[[Array], Array]
    controls: Callable[[Array], Values]
    start: Callable[[Array, Array], Array]


class _Pool(NamedTuple):
    lane: Lane
    slot: Array
    attempt: Array
    taken: Array
    table: Array


def drain(
    problem: Problem,
    lanes: int,
    queue: Queue,
    table: Array,
    constants: Values,
    effort: Effort,
    tolerance: Array,
    steps: Array,
) -> Array:
    """Run the queue, and write each packed state into its row of `table`.

    `constants` are the controls that all points share.
    """
    sense = senses(problem)[:, None]

    def cycle(pool: _Pool) -> _Pool:
        idle = pool.lane.walk.mode == Mode.IDLE
        vacant = idle & (pool.attempt == 0)
        turn = pool.taken + jnp.cumsum(vacant, dtype=jnp.int32) - 1
        fresh = vacant & (turn < queue.length)
        slot = jnp.where(fresh, queue.slot(turn), pool.slot)
        landscape = Landscape(problem, queue.controls(slot), constants, effort)

        def refill(lane: Lane, r: Array) -> Lane:
            r = jnp.clip(r, *walls(landscape.frame(r), False))
            return either(fresh | (idle & ~vacant), launch(r, steps), lane)

        def serve(lane: Lane, reading: Reading) -> tuple[Lane, Array, Array]:
            frame, stillborn = landscape.frame(lane.walk.last), lane.is_stillborn
            lane, finished = review(lane, reading, frame, sense, tolerance, steps)
            again = jnp.where(stillborn & (pool.attempt < REDRAWS), pool.attempt + 1, 0)
            walk = lane.walk._replace(mode=jnp.where(finished, Mode.IDLE, lane.walk.mode))
            return lane._replace(walk=walk), finished, jnp.where(finished, again, pool.attempt)

        start = queue.start(slot, pool.attempt)
        lane = shared(refill, pool.lane, start)(pool.lane, start)
        walk, reading = _walk(landscape, lane)
        lane = lane._replace(walk=walk)
        lane, finished, attempt = shared(serve, lane, reading)(lane, reading)
        rows = jnp.where(finished, slot, len(pool.table))
        table = pool.table.at[rows].set(lane.state.packed().T, mode="drop")
        return _Pool(lane, slot, attempt, pool.taken + fresh.sum(dtype=jnp.int32), table)

    def has_work(pool: _Pool) -> Array:
        busy = (pool.lane.walk.mode != Mode.IDLE) | (pool.attempt > 0)
        return (pool.taken < queue.length) | jnp.any(busy)

    lane = launch(jnp.ones((problem.size, lanes)), steps)
    lane = lane._replace(walk=lane.walk._replace(mode=jnp.full(lanes, float(Mode.IDLE))))
    zero = jnp.zeros(lanes, jnp.int32)
    return jax.lax.while_loop(has_work, cycle, _Pool(lane, zero, zero, zero[0], table)).table


def attainable(landscape: Landscape, turn: int, r: Array) -> Array:
    """An f that the scalars from `turn` on can reach from `r` while the others stay, or NaN."""
    if turn == turns(senses(landscape.problem))[-1]:
        return landscape.energy(r)  # they share one sense, so any value of theirs is a bound
    outer = (jnp.arange(len(r)) < turn)[:, None]
    lane = launch(r, jnp.asarray(40.0))
    orders = lane.orders._replace(deep=jnp.array(True), pinned=outer * jnp.ones_like(r))
    step = shared(lambda walk: advance(landscape, walk, orders)[0], lane.walk)
    walk = jax.lax.while_loop(lambda walk: jnp.any(walk.mode == Mode.RUN), step, lane.walk)
    return jnp.where(walk.mode <= Mode.WAIT, walk.energy, jnp.nan)


def _walk(landscape: Landscape, lane: Lane) -> tuple[Walk, Reading]:
    """Step until enough lanes have something to report."""
    orders, zero = lane.orders, jnp.zeros_like(lane.walk.r)
    # Serving the lanes costs two steps of a plain formula, and nothing beside an average.
    busy, demand = jnp.sum(lane.walk.mode <= Mode.LOOK), landscape.problem.demand
    few = busy * 7 // 8 if demand.probes or demand.cost else busy // 2

    def goes_on(carry: tuple[Walk, Any]) -> Array:
        return jnp.sum(carry[0].mode <= Mode.LOOK) > few

    start = lane.walk, Reading(zero[0], zero, zero, zero, zero, zero)
    step = shared(lambda walk: advance(landscape, walk, orders), lane.walk)
    return jax.lax.while_loop(goes_on, lambda carry: step(carry[0]), start)
