"""A sweep to disk: its peak memory as it grows, and its rate against a sweep in memory.

Each run has a process of its own, since a process's peak memory never falls.
"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import statmech_jax as sm
from benchmarks.measure import Row, peak_memory


class Run(NamedTuple):
    """Points a second, peak resident megabytes, and a sample of the results."""

    rate: float
    peak: float
    sample: np.ndarray


def _sweep(points: int, to_disk: bool) -> Run:
    model, fixed = sm.scm.aggregated(), {"N": 1e12, "M": 1e6}
    grid = {"K": np.geomspace(10, 1e6, points // 10_000), "alpha": np.linspace(0.5, 20, 10_000)}
    with tempfile.TemporaryDirectory() as folder:

        def sweep(name: str, controls: dict[str, np.ndarray]) -> Any:
            out = Path(folder, name) if to_disk else None
            return sm.sweep(model, controls | fixed, out=out, progress=False)

        sweep("warm.zarr", grid | {"K": grid["K"][:10]})
        start = time.perf_counter()
        dataset = sweep("run.zarr", grid)
        rate = points / (time.perf_counter() - start)
        peak = peak_memory() / 1e6
        if (dataset["status"] > sm.Status.CRITICAL).any():
            raise AssertionError("Some points did not converge.")
        return Run(rate, peak, dataset["eps_g"][::7, ::101].values)


def _apart(points: int, to_disk: bool) -> Run:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_sweep, points, to_disk).result()


def run(quick: bool) -> list[Row]:
    """Sweep the aggregated committee machine."""
    few, many = 10**6, 2 * 10**6 if quick else 10**7
    small, large, in_memory = _apart(few, True), _apart(many, True), _apart(many, False)
    np.testing.assert_array_equal(large.sample, in_memory.sample)
    return [
        Row(f"peak memory, {many:,} points to disk", large.peak, "MB", at_most=1000),
        Row(
            f"peak memory, {many:,} points to disk against {few:,}",
            large.peak / small.peak,
            at_most=1.2,
            detail=f"{large.peak:.0f} MB against {small.peak:.0f} MB",
        ),
        Row(
            "rate to disk against the rate in memory",
            large.rate / in_memory.rate,
            at_least=0.6,
            detail=f"{large.rate:.3g} against {in_memory.rate:.3g} points a second",
        ),
    ]
