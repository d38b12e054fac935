"""The search at any number of concrete points, with either driver."""

import math
from collections.abc import Callable
from dataclasses import replace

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
from statmech_jax.solver.search.later_starts import best_samples, next_starts
from statmech_jax.solver.search.methods import (
    Method,
    Round,
    begins_plainly,
    full_search,
    plain_newton,
)
from statmech_jax.solver.search.rounds import MOST_STATES, Tally
from statmech_jax.solver.search.search import Equilibria, PerPoint, Survey
from statmech_jax.solver.search.starts import first_start
from statmech_jax.solver.states import State

EAGER_NUMBERS = 2**22  # in the largest array of the eager driver, which bounds its memory
EAGER_LANES = 2**13  # more would only leave the cache
THREAD_NUMBERS = 2**16  # in an evaluation; with fewer, threads would only wait for each other
SETTLED_TOGETHER = 2**15  # unknowns, over all points, whose searches adapt side by side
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

    if not begins_plainly(problem, starts):
        return searched(request)
    is_done = lambda found: found.status != Status.FAILED
    found = run_now(plain_newton, problem, request, starts, fused, keep, is_done)
    if (left := np.flatnonzero(found.status == Status.FAILED)).size:
        set_rows(found, left, searched(request.take(left)))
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

    def play(request: Request, is_done: Callable[[Round], PerPoint] | None = None) -> Round:
        kept = lambda found: found._replace(survey=keep(found.survey))
        return run_now(full_search, problem, request, starts, fused, kept, is_done)

    survey, sighting = play(request, lambda found: found.is_last)
    watch(np.arange(request.count), survey)
    if sighting is None or not (points := np.flatnonzero(~sighting.is_alone)).size:
        return survey, None
    seen = np.full((request.count, MOST_STATES + 1), np.nan)
    scan = _scan_fused if fused else best_samples
    first = take_rows((survey.equilibria, sighting), points)
    with np.errstate(all="ignore"):
        tally = Tally.empty(*first).add(problem, *first)
        while True:
            closed = tally.rounds_due == 0
            set_rows(survey.equilibria, points[closed], take_rows(tally.equilibria, closed))
            seen[points[closed]] = tally.seen[closed]
            advance(int(closed.sum()))
            if closed.all():
                return survey, seen
            points, tally = take_rows((points, tally), ~closed)
            # The rounds that are due run together, as if they were more points.
            due = tally.rounds_due.clip(max=ROUNDS_TOGETHER)
            skipped, row = np.nonzero(np.arange(due.max())[:, None] < due)
            again = request.take(points[row])
            drawn = next_starts(problem, again, take_rows(tally, row), skipped, scan)
            later, sighting = play(again.drawing(drawn))
            watch(points[row], later)
            for turn in (skipped == k for k in range(due.max())):
                found = take_rows((later.equilibria, sighting), turn)
                set_rows(tally, row[turn], take_rows(tally, row[turn]).add(problem, *found))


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


def _scan_fused(
    problem: Problem, request: Request, pool: np.ndarray, number: np.ndarray
) -> np.ndarray:
    """`best_samples`, compiled as one loop."""
    request = replace(request, shared=request.shared | problem.constants).drawing(None)
    kernel, block = problem.kernel(best_samples, full=True), plan(problem, STARTS).block
    scan = lambda part: kernel(
        request.take(part).padded(block), pool, pad_rows(number[part].astype(np.int32), block)
    )
    return map_on_cores(scan, request.count, least=block, most=block)


def _compile_side_by_side(problem: Problem, request: Request) -> None:
    """Call what every eager search needs, so that one function is traced while another compiles."""
    point, r = lanes_last(request.take(slice(1)).padded(1).points), np.ones((problem.size, 1))
    landscape = Landscape(problem, point.controls, request.shared, CHEAPEST)

    def others() -> None:
        with np.errstate(all="ignore"):
            landscape.map(first_start, point.initial, point.present)
            measure_at(landscape, replace(State.none(r), f=r[0]), 0 * r)

    in_threads([lambda: landscape.expansion(r), others], workers=2)
