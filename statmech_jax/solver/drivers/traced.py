"""The search at any number of points inside a transformation, with the fused driver."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array, select_rows
from statmech_jax._jax.blocks import map_blocks, take_rows
from statmech_jax._jax.compilation import without_collections
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.drivers.fused import FusedDriver
from statmech_jax.solver.drivers.plan import plan
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.search.later_starts import leads_of, next_starts
from statmech_jax.solver.search.methods import begins_plainly, full_search, plain_newton
from statmech_jax.solver.search.rounds import Sighting, Tally
from statmech_jax.solver.search.search import Equilibria, PerPoint


@without_collections()
def locate_traced(problem: Problem, starts: int, request: Request) -> Equilibria:
    """The equilibria. Under `vmap`, the batch becomes more points."""
    count = request.count

    @jax.custom_batching.custom_vmap
    def locate(request: Request) -> Equilibria:
        sizes = plan(problem, starts, max(count, 1))
        whole = request.padded(max(math.ceil(count / sizes.points), 1) * sizes.points)
        driver = FusedDriver(sizes)
        block = lambda part: locate_block(problem, driver, starts, replace(whole, points=part))
        return take_rows(map_blocks(block, whole.points, sizes.points), slice(count))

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


def locate_block(
    problem: Problem, driver: FusedDriver, starts: int, request: Request
) -> Equilibria:
    """The equilibria at as many points as the driver's plan has, with all their rounds."""

    def play(request: Request) -> tuple[Equilibria, Sighting | None]:
        survey, sighting = full_search(problem, driver, starts, request)
        return survey.equilibria, sighting

    if request.points.drawn is not None:
        return _settle(problem, jax.jit(play), request)
    if not begins_plainly(problem, starts):
        return play(request)[0]
    found = plain_newton(problem, driver, starts, request)
    left = request.points.present & (found.status == Status.FAILED)
    mended = lambda: select_rows(left, _only_at(left, play, request)[0], found)
    return jax.lax.cond(left.any(), mended, lambda: found)


def _settle(problem: Problem, play: Callable[[Request], PyTree], request: Request) -> Equilibria:
    """Run rounds at each point until its search has settled. The search is compiled once."""

    def add_round(now: tuple[Tally, PerPoint, Array]) -> tuple[Tally, PerPoint, Array]:
        tally, wanted, drawn = now
        after = tally.add(problem, *_only_at(wanted, play, request.drawing(drawn)))
        leads = leads_of(problem, request, after.best.incumbent(problem), after.rounds)
        after = after.led_by(problem, leads)
        tally = select_rows(wanted | (tally.rounds == 0), after, tally)
        wanted &= tally.rounds_due > 0
        later = partial(next_starts, problem, request, tally, leads)
        return tally, wanted, jax.lax.cond(wanted.any(), later, lambda: drawn)

    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(play, request))
    points = request.points
    first = Tally.empty(*blank), jnp.asarray(points.present), jnp.asarray(points.drawn)
    return jax.lax.while_loop(lambda now: now[1].any(), add_round, first)[0].equilibria(problem)


def _only_at(wanted: PerPoint, play: Callable[[Request], PyTree], request: Request) -> PyTree:
    """`play(request)`, which is right only at the wanted points. They are moved to the front."""
    some = take_rows(request.points, jnp.flatnonzero(wanted, size=len(wanted)))
    some = replace(some, present=jnp.arange(len(wanted)) < wanted.sum())
    return take_rows(play(replace(request, points=some)), jnp.cumsum(wanted) - 1)
