"""The search at any number of concrete points, with either driver."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from statmech_jax._jax.blocks import in_threads, map_on_cores, pad_rows, set_rows, take_rows
from statmech_jax._jax.devices import on_host
from statmech_jax.core.options import STARTS
from statmech_jax.core.problem import Problem
from statmech_jax.core.progress import advance
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.core.solution import Status
from statmech_jax.solver.drivers.choice import is_for_accelerator
from statmech_jax.solver.drivers.device import locate_on_device
from statmech_jax.solver.drivers.eager import EagerDriver
from statmech_jax.solver.drivers.fused import FusedDriver
from statmech_jax.solver.drivers.plan import plan
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.results import measure_at
from statmech_jax.solver.search.boxes import Leads
from statmech_jax.solver.search.later_starts import best_samples, is_led, leads_of, next_starts
from statmech_jax.solver.search.methods import (
    Method,
    Round,
    begins_plainly,
    full_search,
    plain_newton,
)
from statmech_jax.solver.search.rounds import MOST_STATES, Sighting, Tally
from statmech_jax.solver.search.search import Equilibria, PerPoint, Survey
from statmech_jax.solver.search.starts import first_start
from statmech_jax.solver.states import State

EAGER_NUMBERS = 2**22  # in the largest array of the eager driver, which bounds its memory
EAGER_LANES = 2**13  # more would only leave the cache
THREAD_NUMBERS = 2**16  # in an evaluation; with fewer, threads would only wait for each other
SETTLED_TOGETHER = 2**15  # unknowns, over all points, whose searches adapt side by side
MOST_FACTORISED = 512  # unknowns, up to which a dense matrix is the last resort
ROUNDS_TOGETHER = 8  # at one point; with the number above, it bounds the memory of their starts


def locate_now(
    problem: Problem,
    request: Request,
    starts: int,
    fused: bool,
    keep: Callable[[Equilibria], Equilibria],
) -> Equilibria:
    """`keep(equilibria)`, as NumPy arrays."""
    if is_for_accelerator(problem, request.count, starts, fused):
        return locate_on_device(problem, request, starts, keep)

    def bare(survey: Survey) -> Survey:
        emptied = jax.tree.map(lambda _: None, survey)  # so that nothing else is copied out
        return replace(emptied, equilibria=keep(survey.equilibria))

    def searched(request: Request) -> Equilibria:
        part = lambda some: settle(problem, request.take(some), starts, fused, bare)[0].equilibria
        most = max(SETTLED_TOGETHER // problem.size, 1)
        if request.points.drawn is None or request.count <= most:
            return part(slice(None))
        return map_on_cores(part, request.count, least=request.count, most=most)

    if begins_plainly(problem, starts):
        is_done = lambda found: found.status != Status.FAILED
        found = run_now(plain_newton, problem, request, starts, fused, keep, is_done)
        return _mended(found, request, searched)
    found = searched(request)
    # Krylov methods fail on an ill-conditioned matrix. Dense equations are too dear for a search.
    is_affordable = problem.size <= MOST_FACTORISED and (starts == 1 or not problem.is_equations)
    if not (problem.is_matrix_free and is_affordable):
        return found
    return _mended(
        found, request, lambda left: locate_now(problem.dense, left, starts, False, keep)
    )


def _mended(
    found: Equilibria, request: Request, solve: Callable[[Request], Equilibria]
) -> Equilibria:
    """`found`, with the points that have failed solved in another way."""
    if (left := np.flatnonzero(found.status == Status.FAILED)).size:
        set_rows(found, left, solve(request.take(left)))
    return found


@on_host()
def settle(
    problem: Problem,
    request: Request,
    starts: int,
    fused: bool,
    keep: Callable[[Survey], Survey],
    watch: Callable[[Int[np.ndarray, " points"], Survey], None] = lambda points, survey: None,
) -> tuple[Survey, Float[np.ndarray, "points states"] | None]:
    """Run rounds at each point until its search has settled.

    Args:
        problem: The model.
        request: The points.
        starts: The number in each round.
        fused: Which driver runs them.
        keep: What is wanted of a survey.
        watch: Is shown each round: the points that had it, and their survey.

    Returns:
        The survey of the first round with the equilibria of all. And if later rounds have run, the
        free energy of each state at their points, with NaN for the rest.
    """

    rounds = _Rounds(problem, starts, fused, keep)
    led = request.points.drawn is not None and is_led(problem, request)
    survey, sighting = rounds.play(request, lambda found: found.is_last & (not led))
    watch(np.arange(request.count), survey)
    if sighting is None:
        return survey, None
    leads = rounds.look(request, sighting, np.ones(request.count, np.int32))
    points = np.flatnonzero(~sighting.is_alone | leads.exist)
    advance((request.count - points.size) * led)
    if not points.size:
        return survey, None
    seen = np.full((request.count, MOST_STATES + 1), np.nan)
    *first, leads = take_rows((survey.equilibria, sighting, leads), points)
    with np.errstate(all="ignore"):
        tally = Tally.empty(*first).add(problem, *first).led_by(problem, leads)
        while True:
            closed = tally.rounds_due == 0
            found = take_rows((tally.equilibria(problem), tally.seen), closed)
            set_rows((survey.equilibria, seen), points[closed], found)
            advance(int(closed.sum()))
            if closed.all():
                return survey, seen
            points, tally = take_rows((points, tally), ~closed)
            rows, later = rounds.add_due(request.take(points), tally)
            watch(points[rows], later)


@dataclass(frozen=True)
class _Rounds:
    """How `settle` runs them."""

    problem: Problem
    starts: int
    fused: bool
    keep: Callable[[Survey], Survey]

    def play(self, request: Request, is_done: Callable[[Round], PerPoint] | None = None) -> Round:
        """One at each point."""
        kept = lambda found: found._replace(survey=self.keep(found.survey))
        return run_now(full_search, self.problem, request, self.starts, self.fused, kept, is_done)

    def look(self, request: Request, best: Sighting, number: np.ndarray) -> Leads:
        """Where boxes lead the round with this `number`."""
        if not (request.count and is_led(self.problem, request)):
            return Leads.none(best.r)
        incumbent = best.incumbent(self.problem)
        return _on_points(self.fused, leads_of, self.problem, request, incumbent, number)

    def add_due(self, request: Request, tally: Tally) -> tuple[Int[np.ndarray, " rounds"], Survey]:
        """Run those that are due together, as if they were more points, and add them to `tally`.

        Returns the point of each, and their survey.
        """
        problem, due = self.problem, np.minimum(tally.rounds_due, ROUNDS_TOGETHER)
        skipped, row = np.nonzero(np.arange(due.max())[:, None] < due)
        again, each = request.take(row), take_rows(tally, row)
        unled = np.flatnonzero((skipped > 0) | (each.rounds > 1) & ~each.leads.exist)
        best, number = take_rows((each.best, each.rounds + skipped), unled)
        set_rows(each.leads, unled, self.look(again.take(unled), best, number))
        scan = partial(_on_points, self.fused, best_samples)
        drawn = next_starts(problem, again, each, each.leads, skipped, scan)
        survey, sighting = self.play(again.drawing(drawn))
        for turn in (skipped == k for k in range(due.max())):
            found = take_rows((survey.equilibria, sighting), turn)
            set_rows(tally, row[turn], take_rows(tally, row[turn]).add(problem, *found))
        new = take_rows(tally, changed := np.flatnonzero(tally.is_new))
        leads = self.look(request.take(changed), new.best, new.rounds)
        set_rows(tally, changed, new.led_by(problem, leads))
        return row, survey


@on_host()
def run_now(
    method: Method,
    problem: Problem,
    request: Request,
    starts: int,
    fused: bool,
    keep: Callable[[PyTree], PyTree],
    is_done: Callable[[PyTree], PerPoint] | None = None,
) -> PyTree:
    """`keep` of what `method` finds, part by part. Points that are done count as progress."""
    request = replace(request, shared=request.shared | problem.constants)

    def kept(found: PyTree, part: slice) -> PyTree:
        found = jax.tree.map(np.asarray, keep(found))
        if is_done:
            advance(int(is_done(found)[: part.stop - part.start].sum()))
        return found

    if fused:
        sizes = plan(problem, starts)
        kernel = problem.kernel(method, FusedDriver(sizes), starts, full=True)
        run = lambda part: kept(kernel(request.take(part).padded(sizes.points)), part)
        return map_on_cores(run, request.count, least=sizes.block, most=sizes.points)

    def run_eagerly(part: slice) -> PyTree:
        some = request.take(part)
        with np.errstate(all="ignore"):
            return kept(
                method(problem, EagerDriver(), starts, some.padded(max(some.count, 1))), part
            )

    problem.cached(_compile_side_by_side, lambda: _compile_side_by_side(problem, request))
    # A lane holds its controls, a Hessian, its results, and a comparison with every other start.
    shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(request.points)]
    shapes += problem.observables.values()
    numbers = max(problem.size * max(problem.size, starts), *map(math.prod, shapes))
    least, most = THREAD_NUMBERS // problem.width, min(EAGER_LANES, EAGER_NUMBERS // numbers)
    return map_on_cores(run_eagerly, request.count, max(least // starts, 1), max(most // starts, 1))


def _on_points(
    fused: bool, function: Callable[..., PyTree], problem: Problem, request: Request, *more: PyTree
) -> PyTree:
    """`function(problem, request, *more)`, whose arrays have the points first, part by part."""
    request = replace(request, shared=request.shared | problem.constants).drawing(None)
    block = plan(problem, STARTS).block

    def run(part: slice) -> PyTree:
        some, given = request.take(part), take_rows(more, part)
        if not fused:
            with np.errstate(all="ignore"):
                return function(problem, some, *given)
        given = jax.tree.map(lambda a: a.astype(np.int32) if a.dtype == int else a, given)
        return problem.kernel(function, full=True)(some.padded(block), *pad_rows(given, block))

    return map_on_cores(run, request.count, *(2 * [block if fused else EAGER_LANES // STARTS]))


def _compile_side_by_side(problem: Problem, request: Request) -> None:
    """Call what every eager search needs, so that one function is traced while another compiles."""
    point, r = lanes_last(request.take(slice(1)).padded(1).points), np.ones((problem.size, 1))
    landscape = Landscape(problem, point.controls, request.shared, CHEAPEST)

    def others() -> None:
        with np.errstate(all="ignore"):
            landscape.map(first_start, point.initial, point.present)
            measure_at(landscape, replace(State.none(r), f=r[0]), 0 * r)

    in_threads([lambda: landscape.expansion(r), others], workers=2)
