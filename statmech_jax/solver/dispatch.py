"""Feeds any number of points to a kernel of fixed size."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.solution import Status
from statmech_jax.solver.blocks import Plan, plan
from statmech_jax.solver.refine import search_refining
from statmech_jax.solver.results import Results
from statmech_jax.solver.search import Request, Search, rowwise, search_once
from statmech_jax.solver.sprint import sprint

# The cores share whole calls, which is faster than sharing each kernel.
COMPILER_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
if jax.__version_info__ < (0, 12):
    # On a CPU, XLA hands some sums to a library (YNNPACK) that gets a few of them wrong.
    COMPILER_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"


class Located(NamedTuple):
    """The equilibrium at each point: see `search.Outcome`. Results are NaN where there is none."""

    results: Results
    status: Array
    state: Array
    level: Array


def shapes_at_point(request: Request) -> Values:
    """The shapes of the controls at one point."""
    own = {n: jax.ShapeDtypeStruct(v.shape[1:], v.dtype) for n, v in request.varying.items()}
    return own | {n: jax.ShapeDtypeStruct(v.shape, v.dtype) for n, v in request.shared.items()}


def sprints(problem: Problem, request: Request, starts: int) -> bool:
    """Whether `search_now` can be `quick`."""
    return _plan(problem, request, starts).sprints


def locate_one(problem: Problem, request: Request, starts: int) -> Located:
    """The equilibrium at one concrete point, without an axis of points."""
    sizes, (leaves, tree) = _plan(problem, request, starts, 1), jax.tree.flatten(request)
    flat = np.concatenate(leaves, axis=None)  # each argument costs more than a Newton step

    def build(quick: bool) -> Any:
        def one(flat: Array) -> Located:
            parts = jax.lax.split(flat, [leaf.size for leaf in leaves])
            given = tree.unflatten(p.reshape(a.shape) for p, a in zip(parts, leaves, strict=True))
            return jax.tree.map(
                lambda a: a[0], _kernel(problem, sizes, quick)(given, np.int32(1))[0]
            )

        return jax.jit(one).lower(flat).compile(COMPILER_OPTIONS)

    def run(quick: bool) -> Located:
        key = locate_one, sizes, quick, tree, jax.default_device.value
        return problem.cached(key, lambda: build(quick))(flat)

    if sizes.sprints and int(np.asarray((found := run(True)).status)) != Status.FAILED:
        return found
    return run(False)


def locate_now(
    problem: Problem, request: Request, starts: int, count: int, keep: Callable[[Located], Any]
) -> Any:
    """`keep(located)` for concrete controls, as NumPy arrays."""
    if not sprints(problem, request, starts):
        return search_now(problem, request, starts, count, lambda located, _: keep(located))
    with_status = lambda located, _: (keep(located), located.status)
    found, status = search_now(problem, request, starts, count, with_status, quick=True)
    left = np.flatnonzero(status == Status.FAILED)
    if not left.size:
        return found

    def mend(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        whole = whole if whole.flags.writeable else whole.copy()
        whole[left] = part
        return whole

    rest = request.mapped(lambda value: value[left])
    return jax.tree.map(mend, found, search_now(problem, rest, starts, left.size, with_status)[0])


def search_now(
    problem: Problem,
    request: Request,
    starts: int,
    count: int,
    keep: Callable[[Located, Any], Any],
    quick: bool = False,
) -> Any:
    """`keep(located, (table, best, distinct))` from the full search, or if `quick`, from a sprint.

    One kernel serves every number of points. On a CPU, the cores share the calls.
    """
    sizes = _plan(problem, request, starts)
    kernel = _compiled(problem, request, sizes, quick)
    workers = cores() if jax.default_backend() == "cpu" else 1
    workers = max(1, min(workers, count // sizes.block, count))
    calls = workers * math.ceil(count / (workers * sizes.points)) or 1
    edges = [count * i // calls for i in range(calls + 1)]

    def arguments(i: int) -> tuple[Request, Any]:
        def cut(value: np.ndarray) -> np.ndarray:
            chunk = np.empty((sizes.points, *value.shape[1:]), value.dtype)
            chunk[: edges[i + 1] - edges[i]] = value[edges[i] : edges[i + 1]]
            chunk[edges[i + 1] - edges[i] :] = 1  # one point must not see another's leftovers
            return chunk

        return request.mapped(cut), np.int32(edges[i + 1] - edges[i])

    if calls == 1:
        return jax.tree.map(lambda a: np.asarray(a)[:count], keep(*kernel(*arguments(0))))
    shapes = keep(*kernel.out_info)
    whole = jax.tree.map(lambda s: np.empty((count, *s.shape[1:]), s.dtype), shapes)

    def call(i: int) -> None:
        with jax.enable_x64(True):  # a setting made in a `with` block stays in its thread
            part = keep(*kernel(*arguments(i)))
        for target, source in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            target[edges[i] : edges[i + 1]] = np.asarray(source)[: edges[i + 1] - edges[i]]

    pool = ThreadPoolExecutor(workers)
    try:
        list(pool.map(call, range(calls)))
    finally:
        pool.shutdown(cancel_futures=True)
    return whole


def locate_traced(problem: Problem, request: Request, starts: int, count: int) -> Located:
    """The same inside a transformation. Under `vmap`, the batch becomes more points."""

    @jax.custom_batching.custom_vmap
    def locate(request: Request) -> Located:
        sizes = _plan(problem, request, starts, max(count, 1))
        calls = max(math.ceil(count / sizes.points), 1)

        def fold(value: Array) -> Array:
            padding = [(0, calls * sizes.points - count)] + [(0, 0)] * (value.ndim - 1)
            padded = jnp.pad(value, padding, constant_values=1)
            return padded.reshape(calls, sizes.points, *value.shape[1:])

        def call(part: tuple[Any, Array]) -> Located:
            (varying, initial), present = part
            chunk = request._replace(varying=varying, initial=initial)
            if not sizes.sprints:
                return _kernel(problem, sizes, False)(chunk, present)[0]
            found = _kernel(problem, sizes, True)(chunk, present)[0]
            left = (found.status == Status.FAILED) & (jnp.arange(sizes.points) < present)

            def mended() -> Located:
                order, rank = jnp.flatnonzero(left, size=sizes.points), jnp.cumsum(left) - 1
                rest = chunk.mapped(lambda value: value[order])
                more = _kernel(problem, sizes, False)(rest, left.sum(dtype=jnp.int32))[0]
                return jax.tree.map(lambda a, b: rowwise(left, a[rank], b), more, found)

            return jax.lax.cond(jnp.any(left), mended, lambda: found)

        present = np.clip(count - sizes.points * np.arange(calls), 0, sizes.points)
        found = jax.lax.map(call, (jax.tree.map(fold, request[:2]), present.astype(np.int32)))
        return jax.tree.map(lambda a: a.reshape(calls * sizes.points, *a.shape[2:])[:count], found)

    @locate.def_vmap
    def _(size: int, batched: list[Request], request: Request) -> tuple[Located, Any]:
        def merge(value: Array, is_batched: bool) -> Array:
            value = value if is_batched else jnp.broadcast_to(value, (size, *value.shape))
            return value.reshape(size * count, *value.shape[2:])

        varying, initial = jax.tree.map(merge, request[:2], batched[0][:2])
        moved = {
            n: jnp.repeat(v, count, 0) for n, v in request.shared.items() if batched[0].shared[n]
        }
        shared = {n: v for n, v in request.shared.items() if n not in moved}
        merged = Request(varying | moved, initial, shared, request.settings)
        found = locate_traced(problem, merged, starts, size * count)
        found = jax.tree.map(lambda a: a.reshape(size, count, *a.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return locate(request)


def _plan(problem: Problem, request: Request, starts: int, points: int | None = None) -> Plan:
    make = lambda: plan(problem, shapes_at_point(request), starts, points)
    return problem.cached((_plan, starts, points), make)


def _compiled(problem: Problem, request: Request, sizes: Plan, quick: bool) -> Any:
    """The kernel as an executable, which no transformation that is under way will trace."""

    def build() -> Any:
        chunk = lambda a: jax.ShapeDtypeStruct((sizes.points, *a.shape[1:]), a.dtype)
        lowered = _kernel(problem, sizes, quick).lower(request.mapped(chunk), np.int32(0))
        return lowered.compile(COMPILER_OPTIONS)

    names = tuple(request.varying), tuple(request.initial)
    return problem.cached((_compiled, sizes, quick, names, jax.default_device.value), build)


def _kernel(problem: Problem, sizes: Plan, quick: bool) -> Any:
    def equilibrium(request: Request, count: Array) -> tuple[Located, Any]:
        if quick:
            found, status, state = sprint(problem, sizes, request, count)
            level, rest = jnp.zeros_like(status), None
        else:
            search = Search(problem, sizes, request, count)
            outcome = (search_refining if problem.averages.probes else search_once)(search)
            (found, status, state, level), rest = outcome[:4], outcome[4:]
            found = jax.tree.map(lambda a: rowwise(status < Status.FAILED, a, jnp.nan), found)
        reparametrization = problem.model.reparametrization
        if reparametrization and reparametrization.boundary:
            on_end = (status == Status.OK) & (found.values[reparametrization.boundary] != 0)
            status = jnp.where(on_end, int(Status.BOUNDARY), status)
        return Located(found, status, state, level), rest

    return problem.cached(("kernel", sizes, quick), lambda: jax.jit(equilibrium))


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
