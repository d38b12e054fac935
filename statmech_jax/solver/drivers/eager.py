"""The eager driver: Python loops over NumPy arrays, which call the compiled model.

Only the model is compiled, so the first result comes quickly. A lane that has stopped is dropped.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.blocks import take_rows
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.local.records import Iterate
from statmech_jax.solver.local.review import review
from statmech_jax.solver.local.stages import StartState
from statmech_jax.solver.local.step import newton_step
from statmech_jax.solver.search.search import Carry, Config, PerPoint, Step
from statmech_jax.solver.search.starts import REDRAWS, StartQueue
from statmech_jax.solver.states import State, StateTable

STEPS_BETWEEN_REVIEWS = 8  # after the first, so that slow lanes run side by side and not in turn


class EagerDriver:
    """See `search.Driver`."""

    def iterate(
        self,
        step: Step[Carry, Config],
        start: Carry,
        config: Config,
        landscape: Landscape,
        most_steps: float = math.inf,
    ) -> Carry:
        steps = count(1)

        def advance(job: tuple[Carry, Config], landscape: Landscape) -> tuple[PyTree, Array]:
            now, config = job
            now = step(now, config, landscape.frame(now.r), landscape.expansion(now.r))
            return (now, config), ~now.is_busy | (next(steps) >= most_steps)

        return _until_finished(advance, (start, config), landscape, lambda job: job[0])

    def run_starts(self, queue: StartQueue, table: StateTable, request: Request) -> StateTable:
        step = partial(newton_step, queue.landscape.problem, queue.is_given)
        rows = np.array(table.rows)

        def advance(start: StartState, landscape: Landscape) -> tuple[StartState, Array]:
            first, config = Iterate.before(start.newton), start.config(State.none(start.newton.r))
            most_steps = math.inf if np.isnan(start.newton.f).all() else STEPS_BETWEEN_REVIEWS
            last = self.iterate(step, first, config, landscape, most_steps)
            start, frame = replace(start, newton=last.state), landscape.frame(last.state.accepted)
            settings = frame, request.tolerance, request.max_steps
            return review(landscape.problem, start, last.info, *settings)

        length, slot_at = queue.order()
        slots = slot_at(np.arange(int(length)))
        for attempt in range(1 + REDRAWS):
            if not slots.size:
                break
            landscape = queue.landscape.take(queue.point(slots))
            r = queue.position(slots, np.full_like(slots, attempt))
            start = StartState.start(landscape.problem, r, landscape.frame(r), request.max_steps)
            keep = lambda start: (start.best, start.is_undefined)
            best, undefined = _until_finished(advance, start, landscape, keep)
            rows[slots], slots = StateTable.of(best).rows, slots[undefined]
        return StateTable(rows)

    def map_points(
        self, function: Callable[[PyTree], PyTree], inputs: PyTree, wanted: PerPoint
    ) -> PyTree:
        index = np.flatnonzero(wanted) if wanted.any() else np.zeros(1, int)
        found = function(take_rows(inputs, index))
        return take_rows(found, np.maximum(np.cumsum(wanted) - 1, 0))


def _until_finished(
    advance: Callable[[PyTree, Landscape], tuple[PyTree, Bool[Array, " lanes"]]],
    job: PyTree,
    landscape: Landscape,
    keep: Callable[[PyTree], PyTree],
) -> PyTree:
    """`keep(job)` in each lane, once `advance` has said that the lane is finished."""
    lanes = np.arange(jax.tree.leaves(job)[0].shape[-1])
    finished: list[tuple[Int[np.ndarray, " lanes"], PyTree]] = []
    while lanes.size:
        job, done = advance(job, landscape)
        if done.any():
            finished.append(_take((lanes, keep(job)), np.flatnonzero(done)))
            left = np.flatnonzero(~done)
            (lanes, job), landscape = _take((lanes, job), left), landscape.take(left)
    lanes, kept = jax.tree.map(lambda *parts: np.concatenate(parts, -1), *finished)
    return _take(kept, np.argsort(lanes))


def _take(tree: PyTree, lanes: Int[np.ndarray, " lanes"]) -> PyTree:
    return jax.tree.map(lambda a: a.take(lanes, -1), tree)
