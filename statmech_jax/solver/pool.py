"""Runs many starts through one block of lanes that stays in the cache.

A lane that finishes is refilled from a queue, so a slow start holds up no other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from statmech_jax._jax.fusion.fuse import fused
from statmech_jax._jax.fusion.packing import while_loop
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.solver.chart import senses, turns
from statmech_jax.solver.ends import Lane, launch, review
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.newton import Mode, Reading, Walk, stepper, walls
from statmech_jax.solver.starts import REDRAWS
from statmech_jax.solver.states import State, either


class Queue(NamedTuple):
    """The work. A slot is the row of the table in which a start's state is stored.

    Attributes:
        length: The number of starts to run.
        slot: `slot(i)` is the slot of the i-th of them.
        controls: `controls(slot)` are its varying controls.
        start: `start(slot, attempt)` is its position, and NaN if it has none.
        leaders: If given, so many starts run first, and the others stop if they meet their leader.
        leader: `leader(slot)` is the slot of that leader.
    """

    length: Array
    slot: Callable[[Array], Array]
    controls: Callable[[Array], Values]
    start: Callable[[Array, Array], Array]
    leaders: Array | None
    leader: Callable[[Array], Array]


class _Busy(NamedTuple):
    lane: Lane
    slot: Array
    attempt: Array


_Pool = tuple[_Busy, tuple[Array, Array]]
"""The lanes, then the number of starts that have been taken and the table."""


def drain(
    problem: Problem,
    lanes: int,
    queue: Queue,
    table: Array,
    constants: Values,
    quadrature: QuadratureLevel,
    tolerance: Array,
    steps: Array,
) -> Array:
    """Run the queue, and write each packed state into its row of `table`.

    `constants` are the controls that all points share.
    """
    sense = senses(problem)[:, None]

    def refill(lane: Lane, fixed: tuple[Landscape, Array, Array]) -> Lane:
        landscape, r, wanted = fixed
        return either(wanted, launch(jnp.clip(r, *walls(landscape.frame(r), False)), steps), lane)

    def serve(now: tuple[Lane, Reading, Array], landscape: Landscape) -> tuple[Lane, Array, Array]:
        lane, reading, attempt = now
        frame, stillborn = landscape.frame(lane.walk.last), lane.is_stillborn
        lane, finished = review(lane, reading, frame, sense, tolerance, steps)
        finished |= lane.walk.mode == Mode.MET
        again = jnp.where(stillborn & (attempt < REDRAWS), attempt + 1, 0)
        walk = lane.walk._replace(mode=jnp.where(finished, Mode.IDLE, lane.walk.mode))
        return lane._replace(walk=walk), finished, jnp.where(finished, again, attempt)

    def cycle(pool: _Pool) -> _Pool:
        (lane, slot, attempt), (taken, table) = pool
        idle = lane.walk.mode == Mode.IDLE
        vacant = idle & (attempt == 0)
        turn = taken + jnp.cumsum(vacant, dtype=jnp.int32) - 1
        fresh = vacant & (turn < queue.length)
        if queue.leaders is not None:
            # Were the others let in as lanes fall free, a point's result would depend on timing.
            led = (taken > queue.leaders) | ((taken == queue.leaders) & jnp.all(vacant))
            fresh &= led | (turn < queue.leaders)
        slot = jnp.where(fresh, queue.slot(turn), slot)
        landscape = Landscape.of(problem, queue.controls(slot), constants, quadrature)
        job = landscape, queue.start(slot, attempt), fresh | (idle & ~vacant)
        lane = fused(refill, lane, job)(lane)
        known, leader = None, table[queue.leader(slot)]
        if queue.leaders is not None:
            known = State.unpacked(leader.T)
            known = known._replace(f=jnp.where(slot == queue.leader(slot), jnp.nan, known.f))
        walk, reading = _walk(landscape, lane, known)
        now = lane._replace(walk=walk), reading, attempt
        lane, finished, attempt = fused(serve, now, landscape)(now)
        rows = lane.state.packed().T
        if queue.leaders is not None:
            rows = jnp.where(walk.mode[:, None] == Mode.MET, leader, rows)
        table = table.at[jnp.where(finished, slot, len(table))].set(rows, mode="drop")
        return _Busy(lane, slot, attempt), (taken + fresh.sum(dtype=jnp.int32), table)

    def has_work(pool: _Pool) -> Array:
        (lane, _, attempt), (taken, _) = pool
        return (taken < queue.length) | jnp.any((lane.walk.mode != Mode.IDLE) | (attempt > 0))

    lane = launch(jnp.ones((problem.size, lanes)), steps)
    lane = lane._replace(walk=lane.walk._replace(mode=jnp.full(lanes, float(Mode.IDLE))))
    zero = jnp.zeros(lanes, jnp.int32)
    return while_loop(has_work, cycle, (_Busy(lane, zero, zero), (zero[0], table)))[1][1]


def attainable(landscape: Landscape, turn: int, r: Array) -> Array:
    """An f that the scalars from `turn` on can reach from `r` while the others stay, or NaN."""
    if turn == turns(senses(landscape.problem))[-1]:
        return landscape.energy(r)  # they share one sense, so any value of theirs is a bound
    outer = (jnp.arange(len(r)) < turn)[:, None]
    lane = launch(r, jnp.asarray(40.0))
    orders = lane.orders()._replace(
        deep=jnp.ones(r.shape[1], bool), pinned=outer * jnp.ones_like(r)
    )
    step = stepper(landscape, lane.walk, orders)
    runs = lambda carry: jnp.any(carry[0].mode == Mode.RUN)
    walk, _ = while_loop(runs, lambda carry: (step(carry[0])[0], ()), (lane.walk, ()))
    return jnp.where(walk.mode <= Mode.WAIT, walk.energy, jnp.nan)


def _walk(landscape: Landscape, lane: Lane, known: State | None) -> tuple[Walk, Reading]:
    """Step until enough lanes have something to report."""
    orders, zero = lane.orders(known), jnp.zeros_like(lane.walk.r)
    # Serving the lanes costs two or three steps of a plain formula, and nothing beside an average.
    busy, demand = jnp.sum(lane.walk.mode <= Mode.LOOK), landscape.problem.averages
    few = busy * 7 // 8 if demand.present else busy // 2

    def goes_on(carry: Any) -> Array:
        return jnp.sum(carry[0][0].mode <= Mode.LOOK) > few

    start = lane.walk, Reading(zero[0], zero, zero, zero, zero, zero)
    step = stepper(landscape, lane.walk, orders)
    return while_loop(goes_on, lambda carry: (step(carry[0][0]), ()), (start, ()))[0]
