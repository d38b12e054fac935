"""The search at any number of concrete points, with either driver."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import PyTree

from statmech_jax._jax.blocks import in_threads, map_on_cores, set_rows
from statmech_jax.core.problem import Problem
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.core.solution import Status
from statmech_jax.solver.drivers.eager import EagerDriver
from statmech_jax.solver.drivers.fused import FusedDriver
from statmech_jax.solver.drivers.plan import plan
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.results import free_energy
from statmech_jax.solver.search.methods import Method, begins_plainly, full_search, plain_newton
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.search.starts import first_start

EAGER_NUMBERS = 2**22  # in the largest array of the eager driver, which bounds its memory
EAGER_LANES = 2**13  # more would only leave the cache
THREAD_NUMBERS = 2**16  # in an evaluation; with fewer, threads would only wait for each other


def locate_now(
    problem: Problem,
    request: Request,
    starts: int,
    fused: bool,
    keep: Callable[[Equilibria], Equilibria],
) -> Equilibria:
    """`keep(equilibria)`, as NumPy arrays."""

    def searched(request: Request) -> Equilibria:
        return run_now(full_search, problem, request, starts, fused, lambda s: keep(s.equilibria))

    if not begins_plainly(problem, starts):
        return searched(request)
    found = run_now(plain_newton, problem, request, starts, fused, keep)
    if (left := np.flatnonzero(found.status == Status.FAILED)).size:
        set_rows(found, left, searched(request.take(left)))
    return found


def run_now(
    method: Method,
    problem: Problem,
    request: Request,
    starts: int,
    fused: bool,
    keep: Callable[[PyTree], PyTree],
) -> PyTree:
    """`keep` of what `method` finds, part by part."""
    request = replace(request, shared=request.shared | problem.constants)
    if fused:
        sizes = plan(problem, starts)
        kernel = problem.kernel(method, FusedDriver(sizes), starts, full=True)
        run = lambda part: keep(kernel(request.take(part).padded(sizes.points)))
        return map_on_cores(run, request.count, least=sizes.block, most=sizes.points)

    def run_eagerly(part: slice) -> PyTree:
        some = request.take(part)
        with np.errstate(all="ignore"):
            return keep(method(problem, EagerDriver(), starts, some.padded(max(some.count, 1))))

    problem.cached(_compile_side_by_side, lambda: _compile_side_by_side(problem, request))
    # A lane holds its controls, a Hessian, its results, and a comparison with every other start.
    shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(request.points)]
    shapes += problem.observables.values()
    numbers = max(problem.size * max(problem.size, starts), *map(math.prod, shapes))
    least, most = THREAD_NUMBERS // problem.width, min(EAGER_LANES, EAGER_NUMBERS // numbers)
    return map_on_cores(run_eagerly, request.count, max(least // starts, 1), max(most // starts, 1))


def _compile_side_by_side(problem: Problem, request: Request) -> None:
    """Call what every eager search needs, so that one function is traced while another compiles."""
    point, r = lanes_last(request.take(slice(1)).padded(1).points), np.ones((problem.size, 1))
    landscape = Landscape(problem, point.controls, request.shared, CHEAPEST)

    def others() -> None:
        with np.errstate(all="ignore"):
            landscape.map(first_start, point.initial, point.present)
            free_energy(landscape, r)

    in_threads([lambda: landscape.expansion(r), others], workers=2)
