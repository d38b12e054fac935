"""An accelerator with the data on it, beside Optimistix there and beside its own limit.

Without one this group is empty, unless `STATMECH_JAX_FORCE_DEVICE=1` runs its path on the CPU.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import statmech_jax as sm
from benchmarks import peers, workloads
from benchmarks.measure import Row, Timing, timed
from benchmarks.solver import LOCAL, one_evaluation
from benchmarks.workloads import Workload
from statmech_jax._jax.devices import on_accelerator, on_host

CHECKED = 50  # points that the host solves too


def run(quick: bool) -> list[Row]:
    """The rows of this benchmark."""
    if not on_accelerator():
        return []
    points = 2**13 if quick else 2**22
    capacity = Workload(
        "capacity", sm.perceptrons.capacity(3), "c1", (0.3, 0.5), {"c3": 0.2}, "alpha_c"
    )
    return [
        *_local(workloads.headline(), points),
        _searched(workloads.headline(), points // 16),
        _searched(workloads.with_average(), points // 128),
        _searched(capacity, points // 64),
        _as_users_call_it(workloads.headline(), points // 4),
        _as_users_call_it(workloads.with_average(), points // 128),
        _small_job(),
    ]


def _on_device(workload: Workload, options: sm.Options | None, points: int) -> Timing:
    """Under `jit`, nothing is copied to the host or from it."""

    def result(values: Any) -> Any:
        controls = {workload.along: values, **workload.fixed}
        return sm.solve(workload.model, options=options, **controls)[workload.result]

    grid, compiled = jnp.linspace(*workload.span, points), jax.jit(result)
    timing, some = timed(lambda: compiled(grid), 3), slice(None, None, max(points // CHECKED, 1))
    with on_host():
        if peers.count_wrong(timing.result[some], result(np.asarray(grid)[some])):
            raise SystemExit(f"{workload.name}: the device and the host do not agree.")
    return timing


def _detail(workload: Workload, timing: Timing, points: int) -> str:
    limit = one_evaluation(workload, points).warm
    return f"as long as {timing.warm / limit:.0f} evaluations; first call {timing.first:.1f} s"


def _local(workload: Workload, points: int) -> Iterator[Row]:
    ours, name = _on_device(workload, LOCAL, points), f"{workload.name} on the device: starts=1"
    yield Row(name, points / ours.warm, "/s", at_least=1e8, detail=_detail(workload, ours, points))
    peer = peers.optimistix(workload, np.asarray(ours.result), 3)
    yield Row(
        f"{name} against Optimistix", peer.timing.warm / ours.warm, at_least=10, detail=str(peer)
    )


def _searched(workload: Workload, points: int) -> Row:
    ours, name = _on_device(workload, None, points), f"{workload.name} on the device: the search"
    return Row(name, points / ours.warm, "/s", detail=_detail(workload, ours, points))


def _as_users_call_it(workload: Workload, points: int) -> Row:
    """From NumPy arrays to NumPy arrays, with default options and no `jit`."""
    controls = workload.controls(points)
    call = lambda: np.asarray(sm.solve(workload.model, **controls)[workload.result])
    beside = timed(call, 3, 0)
    with on_host():
        alone = timed(call, 3, 0)
    detail = f"{points / beside.warm:.3g} points/s; first call {beside.first:.1f} s"
    name = f"{workload.name}: the plain call, against the host's"
    return Row(name, alone.warm / beside.warm, detail=detail)


def _small_job() -> Row:
    workload = workloads.headline()
    call = lambda: sm.solve(workload.model, **workload.controls(500))
    beside = timed(call, 3, 0)
    with on_host():
        alone = timed(call, 3, 0)
    detail = f"first call {beside.first:.1f} s"
    return Row(
        "500 points beside the device against without it", beside.warm / alone.warm, detail=detail
    )
