"""Every state that the search finds, not just the equilibrium."""

from collections.abc import Mapping
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.blocks import join_rows, take_rows
from statmech_jax.core.options import Options
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel
from statmech_jax.core.solution import Status, has_values
from statmech_jax.solver.chart import PerScalar, place, split
from statmech_jax.solver.drivers.choice import is_large
from statmech_jax.solver.drivers.concrete import run_now, settle
from statmech_jax.solver.inputs import Call, Request, prepare
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.search.search import Driver, Search, Survey
from statmech_jax.solver.search.selection import same_state
from statmech_jax.solver.states import StateTable

COMPARED_TOGETHER = 64  # states; the comparison takes memory as the square of their number


class States(eqx.Module):
    """The distinct admissible states at some points, in one list.

    Attributes:
        point: The flat index of the point at which each lies.
        x: Its working variables.
        table: All that is known of it.
        level: The level of its averages.
        is_best: Whether it is the equilibrium there. If that is in doubt, it is `AMBIGUOUS`.
    """

    point: Int[np.ndarray, " states"]
    x: Float[np.ndarray, "states scalars"]
    f: Float[np.ndarray, " states"]
    status: Int[np.ndarray, " states"]
    table: StateTable
    level: Int[np.ndarray, " states"]
    is_best: Bool[np.ndarray, " states"]


def all_states(problem: Problem, options: Options | None, controls: Mapping[str, object]) -> States:
    """The states that the search finds at concrete controls, metastable ones too."""
    return states_of(prepare(problem, options, controls))


def states_of(call: Call) -> States:
    """`all_states` for a checked call."""
    problem, request = call.problem, replace(call.request, refine_all=np.asarray(True))
    fused, sighted = is_large(request.count, call.starts), []

    def watch(points: np.ndarray, survey: Survey) -> None:
        row, start = np.nonzero(survey.distinct & (survey.table.status < Status.FAILED))
        table = StateTable(survey.table.rows[row, start])
        sighted.append((points[row], table, survey.equilibria.level[row]))

    found = settle(problem, request, call.starts, fused, lambda survey: survey, watch)[0].equilibria
    points = np.flatnonzero(has_values(found.status))
    best = points, take_rows(found.state, points), found.level[points]
    point, table, level = join_rows(best, *sighted)
    point, table, level = take_rows((point, table, level), np.isin(point, points))
    is_best = np.arange(len(point)) < len(points)
    is_ambiguous = is_best & (found.status[point] == Status.AMBIGUOUS)
    return _distinct(problem, request, point, table, level, is_best, is_ambiguous)


def some_states(
    problem: Problem, options: Options | None, controls: Mapping[str, object]
) -> States:
    """Those that one round of starts reaches on the cheapest rule. None is checked or ranked."""
    call = prepare(problem, options, controls)
    table = run_now(_run_starts, call.problem, call.request, call.starts, False, lambda t: t)
    point, start = np.nonzero(has_values(table.status))
    table, none = StateTable(table.rows[point, start]), np.zeros(len(point), bool)
    return _distinct(call.problem, call.request, point, table, 0 * point, none, none)


def _run_starts(problem: Problem, driver: Driver, starts: int, request: Request) -> StateTable:
    search = Search(driver, problem, request, starts)
    return search.run(search.empty_table(), CHEAPEST)


def _distinct(
    problem: Problem, request: Request, point: np.ndarray, table: StateTable, *marks: np.ndarray
) -> States:
    """The first of each state. The `marks` are its level, and whether it is best and ambiguous."""
    kept = np.concatenate(
        [point[:0], *(distinct_rows(table, point == p) for p in np.unique(point))]
    )
    point, table, (level, is_best, is_ambiguous) = take_rows((point, table, marks), kept)
    shared = request.shared | problem.constants
    landscape = Landscape(problem, lanes_last(request.points.controls), shared, CHEAPEST)
    return States(
        point=point,
        x=np.asarray(landscape.take(point).map(_variables, table.states.r, table.states.end).T),
        f=np.asarray(table.states.f),
        status=np.where(is_ambiguous, Status.AMBIGUOUS, table.status),
        table=table,
        level=level,
        is_best=is_best,
    )


def distinct_rows(table: StateTable, here: Bool[np.ndarray, " states"]) -> Int[np.ndarray, " kept"]:
    """One of the rows `here` for each state, beginning with the first."""
    rows, kept = np.flatnonzero(here), np.zeros(0, int)
    for part in np.split(rows, range(COMPARED_TOGETHER, len(rows), COMPARED_TOGETHER)):
        both = np.concatenate([kept, part])
        with np.errstate(all="ignore"):
            states = StateTable(table.rows[None, both]).states
            same = same_state(states, states)[..., 0]
        kept = both[~np.tril(same, -1).any(1)]
    return kept


def _variables(
    problem: Problem, params: Values, _: QuadratureLevel, r: PerScalar, end: PerScalar
) -> jax.Array:
    """The working variables, exactly on their ends."""
    near = problem.entries(place(problem, split(problem, r), params))
    exact = problem.entries(place(problem, split(problem, r), params, end=split(problem, end)))
    return jnp.where(jnp.isnan(exact), near, exact)
