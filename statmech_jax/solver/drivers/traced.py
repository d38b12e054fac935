"""The search at any number of points inside a transformation, with the fused driver."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array, select_rows
from statmech_jax._jax.blocks import map_blocks, take_rows
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.drivers.fused import FusedDriver
from statmech_jax.solver.drivers.plan import plan
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.search.methods import begins_plainly, full_search, plain_newton
from statmech_jax.solver.search.search import Equilibria


def locate_traced(problem: Problem, starts: int, request: Request) -> Equilibria:
    """The equilibria. Under `vmap`, the batch becomes more points."""
    count = request.count

    @jax.custom_batching.custom_vmap
    def locate(request: Request) -> Equilibria:
        sizes = plan(problem, starts, max(count, 1))
        whole = request.padded(max(math.ceil(count / sizes.points), 1) * sizes.points)
        driver = FusedDriver(sizes)
        block = lambda part: _locate(problem, driver, starts, replace(whole, points=part))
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


def _locate(problem: Problem, driver: FusedDriver, starts: int, request: Request) -> Equilibria:
    if not begins_plainly(problem, starts):
        return full_search(problem, driver, starts, request).equilibria
    found = plain_newton(problem, driver, starts, request)
    left = request.points.present & (found.status == Status.FAILED)

    def mended() -> Equilibria:
        rest = take_rows(request.points, jnp.flatnonzero(left, size=len(left)))
        rest = replace(rest, present=jnp.arange(len(left)) < left.sum())
        more = full_search(problem, driver, starts, replace(request, points=rest)).equilibria
        return select_rows(left, take_rows(more, jnp.cumsum(left) - 1), found)

    return jax.lax.cond(left.any(), mended, lambda: found)
