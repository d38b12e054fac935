"""The kernel: the global search at a fixed number of points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.problem import CHEAPEST, Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver import results
from statmech_jax.solver.blocks import Plan, blockwise
from statmech_jax.solver.chart import join, senses
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.pool import Queue, attainable, drain
from statmech_jax.solver.results import Results
from statmech_jax.solver.selection import choose
from statmech_jax.solver.starts import first_start, followers, spread
from statmech_jax.solver.states import State, either


class Request(NamedTuple):
    """The input of a search.

    Attributes:
        varying: Controls with the points along their first axis.
        initial: Values for the first start, likewise.
        shared: Array-valued controls that all points share.
        settings: The tolerance, the most steps, and 1 to refine every state, not just the best.
    """

    varying: Values
    initial: Values
    shared: Values
    settings: Any

    def mapped(self, function: Callable[[Any], Any]) -> "Request":
        """The request with `function` applied to each array that has an axis of points."""
        varying, initial = ({n: function(v) for n, v in part.items()} for part in self[:2])
        return Request(varying, initial, self.shared, self.settings)


@dataclass(frozen=True)
class Search:
    """The steps of a search. A table holds a packed state for each point and start."""

    problem: Problem
    plan: Plan
    request: Request
    count: Array

    @cached_property
    def present(self) -> Array:
        """Which points are not padding."""
        return jnp.arange(self.plan.points) < self.count

    @cached_property
    def _prepared(self) -> tuple[Array, Array]:
        def prepare(varying: Values, initial: Values, _: Array) -> tuple[Array, Array]:
            params = {**varying, **self.request.shared}
            first = first_start(self.problem, params, initial)
            return self.problem.is_valid(params), join(self.problem, first)

        inputs = self.request.varying, self.request.initial, self.present
        return blockwise(jax.vmap(prepare), inputs, self.present, self.plan.block)

    @property
    def valid(self) -> Array:
        """Which points have valid controls."""
        return self._prepared[0] & self.present

    def empty_table(self) -> Array:
        """A table of shape (points, starts, fields), whose rows are to be written before use."""
        return jnp.zeros((self.plan.points, self.plan.starts, 4 * self.problem.size + 3))

    def run(
        self, table: Array, quadrature: QuadratureLevel, todo: Any = None, resume: Any = None
    ) -> Array:
        """The table after the starts in `todo`, or all. Those in `resume` go from their states."""
        starts, points, size = self.plan.starts, self.plan.points, self.problem.size
        rows, valid, first = table.reshape(points * starts, -1), self.valid, self._prepared[1]
        # The same start at neighbouring points takes about as many steps, so they queue together.
        if todo is None:
            length, count = self.count * starts, jnp.maximum(self.count, 1)
            slot = (lambda i: i % count * starts + i // count) if starts > 1 else (lambda i: i)
        else:
            order = jnp.flatnonzero(todo.T, size=todo.size).astype(jnp.int32)
            length = todo.sum(dtype=jnp.int32)
            slot = lambda i: order[i] % points * starts + order[i] // points

        def start(slot: Array, attempt: Array) -> Array:
            point, k = jax.lax.div(slot, jnp.int32(starts)), jax.lax.rem(slot, jnp.int32(starts))
            drawn = jnp.asarray(spread(size, starts))[:, attempt, k]
            own = (k == 0) & ((attempt == 0) | bool(self.request.initial))
            own |= followers(self.problem)[:, None] & (attempt == 0)
            r = jnp.where(own, first[point].T, drawn)
            if resume is not None:
                r = jnp.where(resume[point, k], rows[slot, :size].T, r)
            return jnp.where(valid[point], r, jnp.nan)

        def controls(slot: Array) -> Values:
            point = jax.lax.div(slot, jnp.int32(starts))
            return {name: value[point] for name, value in self.request.varying.items()}

        # In a single block of lanes, waiting for the first start would cost more than it saves.
        led = todo is None and starts > 1 and points > 2 * self.plan.lanes // starts
        leader = lambda slot: slot - jax.lax.rem(slot, jnp.int32(starts))
        queue = Queue(length, slot, controls, start, self.count if led else None, leader)
        tolerance, steps, _ = self.request.settings
        shared = self.request.shared
        rows = drain(
            self.problem, self.plan.lanes, queue, rows, shared, quadrature, tolerance, steps
        )
        return rows.reshape(table.shape)

    def select(
        self, table: Array, quadrature: QuadratureLevel, wanted: Array
    ) -> tuple[Array, Array]:
        """For each wanted point, the start with the equilibrium and the mask of distinct states."""
        if self.plan.starts == 1:
            return jnp.zeros(len(table), jnp.int32), table[..., -1] < Status.FAILED

        def one(table: Array, varying: Values, wanted: Array) -> tuple[Array, Array]:
            states = State.unpacked(table.T)
            states = states._replace(status=jnp.where(wanted, states.status, Status.FAILED))
            landscape = Landscape.of(self.problem, varying, self.request.shared, quadrature)
            best, distinct = choose(states, senses(self.problem), partial(attainable, landscape))
            return best, distinct.T

        return blockwise(one, (table, self.request.varying, wanted), wanted, self.plan.block)

    def measure(self, rows: Array, quadrature: QuadratureLevel, wanted: Array) -> Results:
        """The results of one packed state at each wanted point."""

        def one(rows: Array, varying: Values, wanted: Array) -> Results:
            state = State.unpacked(rows.T)
            at_end = wanted & jnp.any(state.end != 0, 0)

            def point(row: Array, varying: Values, on_ends: Array) -> Results:
                params = {**varying, **self.request.shared}
                return results.measure(
                    self.problem, State.unpacked(row), params, quadrature, on_ends
                )

            # A second turn of a loop, not a second copy of the model to compile.
            def turn(second: Array, near: Results) -> Results:
                new = evaluate(second > 0)
                use = lambda a, b: rowwise(at_end, jnp.where(jnp.isnan(a), b, a), b)
                # A formula may be 0 / 0 at an end, or worse, finite and wrong.
                agrees = jnp.abs(new.f - state.f) <= 1e3 * state.blur + 1e-9 * jnp.abs(state.f)
                f = jnp.where(at_end, jnp.where(agrees, new.f, state.f), near.f)
                exact = Results(f, jax.tree.map(use, new.values, near.values), near.error)
                return either(second > 0, exact, new)

            evaluate = jax.jit(
                lambda on_ends: jax.vmap(point, (0, 0, None))(rows, varying, on_ends)
            )
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, jnp.array(False)))
            return jax.lax.fori_loop(0, 1 + jnp.any(at_end), turn, blank)

        return blockwise(one, (rows, self.request.varying, wanted), wanted, self.plan.block)


class Outcome(NamedTuple):
    """The output of a search, with the points along each first axis.

    Attributes:
        results: The equilibrium's. They mean nothing where its status is `FAILED` or `INVALID`.
        status: Its status.
        state: Its packed state.
        level: The level of the averages.
        table: The states of all starts.
        best: The start that found the equilibrium.
        distinct: A mask with one start for each state.
    """

    results: Results
    status: Array
    state: Array
    level: Array
    table: Array
    best: Array
    distinct: Array


def search_once(search: Search) -> Outcome:
    """The search for a model without averages."""
    valid = search.valid
    table = search.run(search.empty_table(), CHEAPEST)
    best, distinct = search.select(table, CHEAPEST, valid)
    state = row_of(table, best)
    status = jnp.where(valid, state[:, -1], Status.INVALID).astype(jnp.int32)
    found = search.measure(state, CHEAPEST, valid)
    return Outcome(found, status, state, jnp.zeros_like(best), table, best, distinct)


def row_of(table: Array, best: Array) -> Array:
    """One start's entry at each point."""
    return table[:, 0] if table.shape[1] == 1 else table[jnp.arange(len(table)), best]


def rowwise(condition: Array, yes: Array, no: Any) -> Array:
    """`where`, with the condition along the first axes."""
    return jnp.where(
        condition.reshape(condition.shape + (1,) * (yes.ndim - condition.ndim)), yes, no
    )
