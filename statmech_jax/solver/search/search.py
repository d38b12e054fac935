"""The search at some points: run the starts, choose the equilibrium, and measure it.

It is written once for both drivers. A driver says only how lanes and points are looped over.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, TypeVar, runtime_checkable

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from statmech_jax._jax.arrays import Array, cond, namespace, select_rows
from statmech_jax.core.problem import Problem, Values, extrema
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel
from statmech_jax.core.solution import Status, has_state
from statmech_jax.solver.chart import Frame, PerScalar
from statmech_jax.solver.inputs import Points, Request
from statmech_jax.solver.landscape import Expansion, Landscape, lanes_first, lanes_last
from statmech_jax.solver.local.joint import JointState
from statmech_jax.solver.local.plain_newton import PlainState
from statmech_jax.solver.local.records import Iterate
from statmech_jax.solver.results import Results, measure
from statmech_jax.solver.search.folding import descended, foldable
from statmech_jax.solver.search.inner import InnerSearch
from statmech_jax.solver.search.minmax import Audit, Auditor
from statmech_jax.solver.search.patterns import magnified, seeks_patterns
from statmech_jax.solver.search.repair import can_repair, needs_repair, repaired
from statmech_jax.solver.search.selection import (
    is_undercut,
    open_ends,
    ranking,
    unbounded_first,
    undecided,
)
from statmech_jax.solver.search.starts import StartQueue, first_start
from statmech_jax.solver.search.successors import Succession
from statmech_jax.solver.states import State, StateTable

Carry = TypeVar("Carry", Iterate, PlainState, JointState)
Config = TypeVar("Config")
Step = Callable[[Carry, Config, Frame, Expansion], Carry]
PerPoint = Bool[Array, " points"]


@runtime_checkable
class Driver(Protocol):
    """The loops of a search: see `drivers.eager` and `drivers.fused`."""

    def iterate(
        self, step: Step[Carry, Config], start: Carry, config: Config, landscape: Landscape
    ) -> Carry:
        """Evaluate the landscape and take `step`, until no lane is busy."""
        ...

    def run_starts(self, queue: StartQueue, table: StateTable, request: Request) -> StateTable:
        """`table`, with the state that each start in the queue finds in its slot."""
        ...

    def map_points(
        self, function: Callable[[PyTree], PyTree], inputs: PyTree, wanted: PerPoint
    ) -> PyTree:
        """`function` of inputs with the points first. Only the wanted points need to be right."""
        ...


class Equilibria(eqx.Module):
    """The equilibrium at each point, with the points first. Results are NaN where there is none.

    Attributes:
        state: What derivatives need to know of it.
        level: The level of its averages.
    """

    results: Results
    status: Int[Array, " points"]
    state: StateTable
    level: Int[Array, " points"]

    def ambiguous_where(self, condition: PerPoint) -> "Equilibria":
        """The same, with some of the states marked `AMBIGUOUS`."""
        marked = condition & has_state(self.status)
        status = namespace(self).where(marked, np.int32(Status.AMBIGUOUS), self.status)
        return replace(self, status=status)


class Survey(eqx.Module):
    """All that a search has found.

    Attributes:
        table: The state of each start.
        best: The start that found the equilibrium.
        distinct: A mask with one start for each state.
        audit: The checks of a min–max.
        arrivals: How many starts have reached a state.
    """

    equilibria: Equilibria
    table: StateTable
    best: Int[Array, " points"]
    distinct: Bool[Array, "points starts"]
    audit: Audit
    arrivals: Int[Array, " points"]


@dataclass(frozen=True)
class Search:
    """The parts of a search."""

    driver: Driver
    problem: Problem
    request: Request
    starts: int

    def landscape(self, controls: Values, quadrature: QuadratureLevel) -> Landscape:
        """The landscape at some of the points."""
        return Landscape(self.problem, lanes_last(controls), self.request.shared, quadrature)

    @cached_property
    def first_starts(self) -> Float[Array, "points scalars"]:
        """The position of the first start, and NaN where the controls are not valid."""

        def block(points: Points) -> Array:
            landscape = self.landscape(points.controls, CHEAPEST)
            return landscape.map(first_start, lanes_last(points.initial), points.present).T

        return self.driver.map_points(block, self.request.points, self.request.points.present)

    @property
    def valid(self) -> PerPoint:
        """Which points are present and have valid controls."""
        return self.first_starts[:, 0] > 0

    def empty_table(self) -> StateTable:
        """A table in which no start has found anything."""
        xp = namespace(self.first_starts)
        row = StateTable.of(State.none(np.ones(self.problem.size))).rows
        return StateTable(xp.broadcast_to(row, (self.request.count, self.starts, len(row))))

    def run(
        self,
        table: StateTable,
        quadrature: QuadratureLevel,
        wanted: Bool[Array, "points starts"] | None = None,
        resumed: Bool[Array, "points starts"] | None = None,
    ) -> StateTable:
        """The table after the `wanted` starts, or all. The `resumed` go on from their states."""
        xp, change = namespace(table), self.problem.model.reparametrization
        r = None if resumed is None else xp.where(resumed[..., None], table.states.r.T, np.nan)
        if not (change and change.successors):
            return self._run(table, quadrature, wanted, r)
        points = self.landscape(self.request.points.controls, quadrature)
        succession = Succession(change.successors, points, self.driver.map_points, self._run)
        return succession.run(table, self._ran(wanted), r)

    def _ran(self, wanted: Bool[Array, "points starts"] | None) -> Bool[Array, "points starts"]:
        return self.valid[:, None] & (np.ones(self.starts, bool) if wanted is None else wanted)

    def _run(
        self,
        table: StateTable,
        quadrature: QuadratureLevel,
        wanted: Bool[Array, "points starts"] | None,
        r: Float[Array, "points starts scalars"] | None,
    ) -> StateTable:
        """`run` without successors. A start goes on from `r`, unless that is NaN."""
        points = self.request.points
        queue = StartQueue(
            landscape=self.landscape(points.controls, quadrature),
            first=self.first_starts.T,
            count=points.present.sum(dtype=np.int32),
            wanted=wanted,
            drawn=None if points.drawn is None else points.drawn.reshape(-1, self.problem.size),
            resumed=None if r is None else r.reshape(-1, self.problem.size),
            starts=self.starts,
            is_given=bool(points.initial),
        )
        ran, resumed = self._ran(wanted), np.zeros((), bool) if r is None else r[..., 0] > 0
        fresh = ran & ~resumed
        if foldable(self.problem):
            queue = self._moved(queue, fresh, partial(descended, self.driver.iterate))
        elif (some := seeks_patterns(self.problem, self.starts)).any():
            queue = self._moved(queue, fresh & some, magnified)
        slots = StateTable(table.rows.reshape(-1, table.rows.shape[-1]))
        slots = self.driver.run_starts(queue, slots, self.request)
        table = StateTable(slots.rows.reshape(table.rows.shape))
        if not can_repair(self.problem, queue.is_given):
            return table
        lanes = needs_repair(self.problem, table.status, ran, resumed)
        return cond(lanes.any(), partial(self._repair, table, queue, lanes), lambda: table)

    def choose(
        self, table: StateTable, quadrature: QuadratureLevel, wanted: PerPoint, audit: Audit
    ) -> tuple[Int[Array, " points"], Bool[Array, "points starts"], Audit]:
        """For each wanted point: the start with the equilibrium, the distinct ones, their audit."""
        xp, problem, sense = namespace(table), self.problem, self.problem.sense
        if self.starts == 1:
            return xp.zeros(len(wanted), np.int32), table.status < Status.FAILED, audit

        def block(inputs: tuple[StateTable, Values, PerPoint, Audit]) -> tuple[Array, Array, Audit]:
            table, controls, wanted, audit = inputs
            states, landscape = table.states, self.landscape(controls, quadrature)
            inner = InnerSearch(self.driver.iterate, landscape)
            distinct, among = ranking(sense, states, wanted, inner.attainable)
            among, rivals = partial(unbounded_first, states, among), distinct | open_ends(states)
            if len(extrema(sense)) > 1:
                auditor = Auditor(sense, states, rivals, among, inner.extrema, inner.free_energy)
                best, audit = auditor.equilibrium(audit)
            else:
                best, undercut = among(rivals), wanted & False
                if sense.any():
                    undercut = is_undercut(sense[0], states, best, inner.free_energy)
                audit = replace(audit, contested=undercut)
            if not sense.all() and not (problem.is_equations and problem.is_ranked):
                best, is_open = undecided(sense, states, distinct, best)
                audit = replace(audit, contested=audit.contested | is_open)
            return best, distinct.T, audit

        inputs = table, self.request.points.controls, wanted, audit
        return self.driver.map_points(block, inputs, wanted)

    def measure(
        self, state: StateTable, quadrature: QuadratureLevel, wanted: PerPoint
    ) -> Equilibria:
        """The results of one state at each wanted point."""

        def block(inputs: tuple[StateTable, Values, PerPoint]) -> Results:
            state, controls, wanted = inputs
            return lanes_first(measure(self.landscape(controls, quadrature), state.states, wanted))

        inputs = state, self.request.points.controls, wanted
        results = self.driver.map_points(block, inputs, wanted)
        level = namespace(state).full(len(wanted), quadrature.level, np.int32)
        return Equilibria(results, state.status, state, level)

    def _moved(
        self,
        queue: StartQueue,
        lanes: Bool[Array, "points starts"],
        move: Callable[[Landscape, PerScalar], PerScalar],
    ) -> StartQueue:
        """The queue in which some starts begin where `move` takes them, unless that is NaN."""
        xp = namespace(self.first_starts, lanes)

        def moved(
            landscape: Landscape, began: PerScalar, wanted: Array, _: None
        ) -> Float[Array, "lanes scalars"]:
            return move(landscape, xp.where(wanted, began, np.nan)).T

        before = np.nan if queue.resumed is None else queue.resumed
        r = self._map_starts(moved, queue, lanes, None).reshape(lanes.size, -1)
        return replace(queue, resumed=xp.where(lanes.reshape(-1, 1), r, before))

    def _repair(
        self, table: StateTable, queue: StartQueue, lanes: Bool[Array, "points starts"]
    ) -> StateTable:
        """The table after joint steps in some of its lanes."""

        def repair(landscape: Landscape, began: PerScalar, wanted: Array, rows: Array) -> Array:
            old = StateTable(rows.reshape(len(wanted), -1)).states
            new = repaired(self.driver.iterate, landscape, self.request, old, began, wanted)
            return StateTable.of(new).rows

        return select_rows(
            lanes, StateTable(self._map_starts(repair, queue, lanes, table.rows)), table
        )

    def _map_starts(
        self,
        function: Callable[..., Float[Array, "lanes fields"]],
        queue: StartQueue,
        lanes: Bool[Array, "points starts"],
        extra: PyTree,
    ) -> Float[Array, "points starts fields"]:
        """`function(landscape, positions, wanted, extra)` for all starts at points with `lanes`."""

        def block(inputs: tuple[Values, Array, Array, PyTree]) -> Array:
            controls, slots, wanted, extra = inputs
            landscape = self.landscape(controls, queue.landscape.quadrature)
            landscape = landscape.take(np.arange(slots.size) // self.starts)
            began = queue.position(slots.ravel(), 0 * slots.ravel())
            return function(landscape, began, wanted.ravel(), extra).reshape(*slots.shape, -1)

        slots = np.arange(lanes.size, dtype=np.int32).reshape(lanes.shape)
        inputs = self.request.points.controls, slots, lanes, extra
        return self.driver.map_points(block, inputs, namespace(lanes).any(lanes, 1))


def search_once(search: Search) -> Survey:
    """The search for a model without averages."""
    table = search.run(search.empty_table(), CHEAPEST)
    best, distinct, audit = search.choose(table, CHEAPEST, search.valid, Audit.before(table.status))
    found = search.measure(table.of_start(best), CHEAPEST, search.valid)
    return Survey(found, table, best, distinct, audit, table.arrivals)
