"""Runs the search on any number of points: now, with either driver, or inside a trace."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array, namespace, select_rows
from statmech_jax._jax.blocks import (
    in_threads,
    map_blocks,
    map_on_cores,
    pad_rows,
    set_rows,
    take_rows,
)
from statmech_jax.core.problem import FORMULA_WIDTH, Problem
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.core.solution import Status
from statmech_jax.solver.drivers.eager import EagerDriver
from statmech_jax.solver.drivers.fused import FusedDriver
from statmech_jax.solver.drivers.plan import plan
from statmech_jax.solver.inputs import Points, Request
from statmech_jax.solver.landscape import Landscape, is_unrolled, lanes_last
from statmech_jax.solver.results import free_energy
from statmech_jax.solver.search.refinement import search_refining
from statmech_jax.solver.search.search import Driver, Equilibria, Search, Survey, search_once
from statmech_jax.solver.search.starts import first_start

EAGER_NUMBERS = 2**22  # in the largest array of the eager driver, which bounds its memory
EAGER_LANES = 2**13  # more would only leave the cache
THREAD_NUMBERS = 2**16  # in an evaluation; with fewer, threads would only wait for each other


def begins_plainly(problem: Problem, starts: int) -> bool:
    """Whether plain Newton steps come first. They save only beside a cheap formula."""
    is_formula = not problem.averages.present and problem.width <= FORMULA_WIDTH
    return starts == 1 and is_formula and is_unrolled(problem)


def locate_now(
    problem: Problem,
    request: Request,
    starts: int,
    fused: bool,
    keep: Callable[[Equilibria], Equilibria],
) -> Equilibria:
    """`keep(equilibria)` at concrete controls, as NumPy arrays."""
    searched = lambda request: run_now(
        search, problem, request, starts, fused, lambda s: keep(s.equilibria)
    )
    if not begins_plainly(problem, starts):
        return searched(request)
    found = run_now(plain_newton, problem, request, starts, fused, keep)
    if (left := np.flatnonzero(found.status == Status.FAILED)).size:
        set_rows(found, left, searched(request.with_points(lambda points: take_rows(points, left))))
    return found


def locate_traced(problem: Problem, starts: int, request: Request) -> Equilibria:
    """The equilibria inside a transformation. Under `vmap`, the batch becomes more points."""
    count = request.count

    @jax.custom_batching.custom_vmap
    def locate(request: Request) -> Equilibria:
        driver = FusedDriver(plan(problem, starts, max(count, 1)))

        def block(points: Points) -> Equilibria:
            searched = lambda points: (
                search(problem, driver, starts, replace(request, points=points)).equilibria
            )
            if not begins_plainly(problem, starts):
                return searched(points)
            found = plain_newton(problem, driver, starts, replace(request, points=points))
            left = points.present & (found.status == Status.FAILED)

            def mended() -> Equilibria:
                order = jnp.flatnonzero(left, size=len(left))
                rest = replace(take_rows(points, order), present=jnp.arange(len(left)) < left.sum())
                return select_rows(left, take_rows(searched(rest), jnp.cumsum(left) - 1), found)

            return jax.lax.cond(left.any(), mended, lambda: found)

        whole = max(-(-count // driver.plan.points), 1) * driver.plan.points
        found = map_blocks(block, _padded(request.points, whole), driver.plan.points)
        return take_rows(found, slice(count))

    @locate.def_vmap
    def _(size: int, batched: list[Request], request: Request) -> tuple[Equilibria, PyTree]:
        def merge(value: Array, is_batched: bool) -> Array:
            value = value if is_batched else jnp.broadcast_to(value, (size, *value.shape))
            return value.reshape(size * count, *value.shape[2:])

        points, varies = jax.tree.map(merge, request.points, batched[0].points), batched[0].shared
        moved = {n: jnp.repeat(v, count, 0) for n, v in request.shared.items() if varies[n]}
        merged = replace(
            request,
            points=replace(points, controls=points.controls | moved),
            shared={n: v for n, v in request.shared.items() if n not in moved},
        )
        found = locate_traced(problem, starts, merged)
        found = jax.tree.map(lambda a: a.reshape(size, count, *a.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return locate(request)


def run_now(
    method: Callable[[Problem, Driver, int, Request], PyTree],
    problem: Problem,
    request: Request,
    starts: int,
    fused: bool,
    keep: Callable[[PyTree], PyTree],
) -> PyTree:
    """`keep` of what `search` or `plain_newton` finds at concrete controls, part by part."""
    request = replace(request, shared=request.shared | problem.constants)
    if fused:
        sizes = plan(problem, starts)
        kernel = problem.kernel(method, FusedDriver(sizes), starts, full=True)
        run = lambda points: kernel(replace(request, points=_padded(points, sizes.points)))
        least, most = sizes.block, sizes.points
    else:
        problem.cached(_compile_side_by_side, lambda: _compile_side_by_side(problem, request))

        def run(points: Points) -> PyTree:
            with np.errstate(all="ignore"):
                points = _padded(points, max(len(points.present), 1))
                return method(problem, EagerDriver(), starts, replace(request, points=points))

        lanes = min(EAGER_LANES, EAGER_NUMBERS // (problem.size * max(problem.size, starts)))
        least, most = (max(n // starts, 1) for n in (THREAD_NUMBERS // problem.width, lanes))
    return map_on_cores(
        lambda part: keep(run(take_rows(request.points, part))), request.count, least, most
    )


def search(problem: Problem, driver: Driver, starts: int, request: Request) -> Survey:
    """The whole search."""
    parts = Search(driver, problem, request, starts)
    survey = (search_refining if problem.averages.probes else search_once)(parts)
    status = namespace(survey).where(
        parts.valid, survey.equilibria.status, np.int32(Status.INVALID)
    )
    return replace(survey, equilibria=_finished(problem, replace(survey.equilibria, status=status)))


def plain_newton(problem: Problem, driver: Driver, starts: int, request: Request) -> Equilibria:
    """The states that need no safeguards. The others are `FAILED`."""
    return _finished(problem, Search(driver, problem, request, starts).by_plain_newton())


def _compile_side_by_side(problem: Problem, request: Request) -> None:
    """Call what every eager search needs, so that one function is traced while another compiles."""
    points, r = _padded(take_rows(request.points, slice(0)), 1), np.ones((problem.size, 1))
    landscape = Landscape(problem, lanes_last(points.controls), request.shared, CHEAPEST)

    def others() -> None:
        with np.errstate(all="ignore"):
            landscape.map(first_start, lanes_last(points.initial), points.present)
            free_energy(landscape, r)

    in_threads([lambda: landscape.expansion(r), others], 2)


def _finished(problem: Problem, found: Equilibria) -> Equilibria:
    """With NaN where there is no state, and `BOUNDARY` on an end that only an observable shows."""
    xp, status, change = namespace(found), found.status, problem.model.reparametrization
    results = select_rows(
        status < Status.FAILED, found.results, jax.tree.map(lambda _: np.nan, found.results)
    )
    if change and change.boundary:
        on_end = (status == Status.OK) & (results.values[change.boundary] != 0)
        status = xp.where(on_end, np.int32(Status.BOUNDARY), status)
    return replace(found, results=results, status=status)


def _padded(points: Points, count: int) -> Points:
    present = namespace(points).pad(points.present, (0, count - len(points.present)))
    return replace(pad_rows(points, count), present=present)
