"""What a driver is asked to run at some points."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array, namespace, select_rows
from statmech_jax.core.problem import Problem
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.core.solution import Status, has_state, has_values
from statmech_jax.solver.inputs import Points, Request
from statmech_jax.solver.landscape import Landscape, is_unrolled, lanes_first, lanes_last
from statmech_jax.solver.local.plain_newton import PlainState, plain_step
from statmech_jax.solver.results import measure_at
from statmech_jax.solver.search.refinement import search_refining
from statmech_jax.solver.search.rounds import Sighting
from statmech_jax.solver.search.search import (
    Driver,
    Equilibria,
    PerPoint,
    Search,
    Survey,
    search_once,
)
from statmech_jax.solver.search.starts import POSITION, first_start
from statmech_jax.solver.states import StateTable

Method = Callable[[Problem, Driver, int, Request], PyTree]


class Round(NamedTuple):
    """What one round of starts has found, and in a search that adapts, what it passes on."""

    survey: Survey
    sighting: Sighting | None

    @property
    def is_last(self) -> PerPoint:
        """Where a first round needs no other."""
        status = self.survey.equilibria.status
        return self.sighting.is_alone if self.sighting else np.ones(len(status), bool)


def full_search(problem: Problem, driver: Driver, starts: int, request: Request) -> Round:
    """One round of starts, with all safeguards."""
    search = Search(driver, problem, request, starts)
    survey = search_refining(search) if problem.averages.probes else search_once(search)
    found = survey.equilibria
    status = namespace(found).where(search.valid, found.status, np.int32(Status.INVALID))
    found = _finished(problem, replace(found, status=status), request.tolerance)
    if request.points.drawn is None:
        return Round(
            replace(survey, equilibria=found.ambiguous_where(survey.audit.contested)), None
        )
    return Round(replace(survey, equilibria=found), Sighting.of(problem, survey))


def begins_plainly(problem: Problem, starts: int) -> bool:
    """Whether `plain_newton` comes first. It saves time only beside a cheap formula."""
    if (change := problem.model.reparametrization) and change.successors:
        return False
    return starts == 1 and problem.is_formula and is_unrolled(problem) and all(problem.sense)


def plain_newton(problem: Problem, driver: Driver, starts: int, request: Request) -> Equilibria:
    """The states that plain steps reach from the first start. The other points are `FAILED`."""
    step = partial(plain_step, problem.sense, request.tolerance)
    # A position comes from neighbours on a grid, which check where it leads.
    keeps_basin = problem.is_plain_extremum and bool(request.points.initial.keys() - {POSITION})

    def block(points: Points) -> Equilibria:
        lanes = lanes_last(points)
        landscape = Landscape(problem, lanes.controls, request.shared, CHEAPEST)
        r = landscape.map(first_start, lanes.initial, lanes.present)
        first = PlainState.start(r, request.max_steps, keeps_basin)
        last = driver.iterate(step, first, None, landscape)
        state = last.found(landscape.frame(last.r))
        status: Array = namespace(last).where(last.r[0] > 0, state.status, Status.INVALID)
        table = StateTable.of(replace(state, status=status))
        results = lanes_first(measure_at(landscape, state, state.end))
        return Equilibria(results, table.status, table, level=0 * table.status)

    found = driver.map_points(block, request.points, request.points.present)
    return _finished(problem, found, request.tolerance)


def with_own_error(found: Equilibria, gap: Array, tolerance: Array) -> Equilibria:
    """With an error that only the model knows, and `INEXACT` where that exceeds the tolerance."""
    xp = namespace(found)
    is_inexact = (gap > tolerance) & has_state(found.status)
    status = xp.where(is_inexact, np.int32(Status.INEXACT), found.status)
    errors = {name: xp.maximum(error.T, gap).T for name, error in found.results.errors.items()}
    return replace(found, results=replace(found.results, errors=errors), status=status)


def _finished(problem: Problem, found: Equilibria, tolerance: Array) -> Equilibria:
    """With NaN where there is no state, and with the statuses that only an observable shows."""
    status, change = found.status, problem.model.reparametrization
    missing = jax.tree.map(lambda _: np.nan, found.results)
    results = select_rows(has_values(status), found.results, missing)
    if change and change.boundary:
        on_end = (status == Status.OK) & (results.values[change.boundary] != 0)
        status = namespace(status).where(on_end, np.int32(Status.BOUNDARY), status)
    found = replace(found, results=results, status=status)
    name = problem.own_error
    return with_own_error(found, results.values[name], tolerance) if name else found
