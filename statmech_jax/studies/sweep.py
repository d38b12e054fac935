"""A model over the outer product of its controls."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.controls import why_invalid
from statmech_jax.core.memory import require_memory
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.progress import progress_bar
from statmech_jax.core.retracing import trace
from statmech_jax.core.solution import Status
from statmech_jax.solver.neighbours.grid import FEWEST
from statmech_jax.solver.report import warn_unconverged
from statmech_jax.studies.executors import compute, require_executor
from statmech_jax.studies.grid import Arrays, Chunk, Grid, Tiling, make_grid
from statmech_jax.studies.job import Job, Selector, checked_devices, is_dear, make_selector
from statmech_jax.studies.layout import Column, gradient_pairs, make_columns, make_record

if TYPE_CHECKING:
    import xarray

    from statmech_jax.studies.store import Store

LIGHT_AVERAGE = 64  # the `Problem.width` up to which a point takes milliseconds at most


def sweep(
    model: Model,
    grid: Mapping[str, Any],
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    gradients: Iterable[str] = (),
    options: Options | None = None,
    executor: Any = None,
    devices: Sequence[Any] | None = None,
    chunk: int | None = None,
    progress: bool | None = None,
) -> "xarray.Dataset":
    """Solve a model at every combination of its controls, in chunks.

    Args:
        model: The model.
        grid: For each control, one value or a list of them. Each list is an axis, in this order.
        out: A Zarr store to stream the results into. If it holds a part of the same sweep, only
            the rest is computed. One sweep at a time can write to it.
        gradients: Results to differentiate in every control, as `d_<result>_d_<control>`.
        options: As for `solve`. Arrays in `initial` broadcast with the grid.
        executor: A `dask.distributed.Client` or a `concurrent.futures.Executor` to run the chunks.
        devices: The devices of this machine that share each chunk; by default all of them for a
            large sweep, unless `jax.default_device` is set.
        chunk: The most points in a chunk. A store keeps the chunks that it was made with.
        progress: Whether to show a progress bar; by default in terminals and notebooks, after 3 s.

    Returns:
        The results, `free_energy`, `status` and `error`, with the controls as coordinates. With
        `out`, values are read from the store when they are used, and are an `OSError` if it
        no longer holds them.

    Raises:
        MemoryError: If a chunk would not fit in memory, or without `out` all the results.
        OSError: If they would not fit on the disk of `out`.
        BlockingIOError: If another sweep is writing to `out`.
        FileExistsError: If `out` holds something other than a sweep.
        ValueError: If `out` holds a different sweep, or no point is valid.

    Examples:
        >>> import statmech_jax as sm
        >>> data = sm.sweep(sm.classics.curie_weiss(), {"T": [0.5, 0.9, 2], "h": [0, 0.1]})
        >>> data["m"].dims, round(data["m"].sel(T=0.5, h=0).item(), 6)
        (('T', 'h'), 0.957504)
    """
    problem, closed = trace(model)
    if closed:
        raise TypeError("sweep cannot run under jit, grad or vmap: use sm.solve there.")
    require_executor(executor)
    if executor is not None and devices is not None:
        raise ValueError("Give executor or devices, not both: each worker uses all of its devices.")
    points = make_grid(model, grid)
    pairs = gradient_pairs(problem, gradients)
    columns = make_columns(problem, pairs)
    tiling = Tiling.of(points.shape, _chunk_size(problem, points, columns, chunk))
    select = make_selector(problem, options, points)
    settings = replace(select.options, initial=None)
    job = Job(model, settings, pairs, math.prod(tiling.tile), points.size, checked_devices(devices))
    record = make_record(problem, select.options, points)

    if out is None:
        target, counts = _InMemory(points, tiling, columns, record), np.zeros(len(Status), np.int64)
        failed = _fill(target, set(), counts, problem, job, select, executor, progress)
        dataset = target.dataset()
    else:
        from statmech_jax.studies.folder import Folder
        from statmech_jax.studies.resume import verified_chunks
        from statmech_jax.studies.store import Store

        record["fingerprint"] = problem.fingerprint.digest.hex()
        with Folder(out) as folder:
            store = Store(folder, points, tiling, columns, record)
            job = replace(job, length=math.prod(store.tiling.tile))
            done, counts = verified_chunks(store, job, select, executor, progress)
            store.adopt(done)
            try:
                failed = _fill(store, done, counts, problem, job, select, executor, progress)
            except (TypeError, ValueError, MemoryError):
                # A store with no result would only stand in the way of the corrected call.
                if store.is_new and counts.sum() == counts[Status.INVALID]:
                    folder.clear()
                raise
            dataset = store.dataset()
    warn_unconverged(model, counts, failed)
    return dataset


def _fill(
    target: "Store | _InMemory",
    done: set[Chunk],
    counts: np.ndarray,
    problem: Problem,
    job: Job,
    select: Selector,
    executor: Any,
    progress: bool | None,
) -> Values | None:
    """Solve and write the chunks that are not `done`, and add their statuses to `counts`.

    Returns:
        The controls at a point that failed, if one did.
    """
    grid, failed = target.grid, None
    tasks = ((c, select(target.tiling.index(c))) for c in target.tiling if c not in done)
    with (
        interruptible(),
        progress_bar(progress, grid.size, "points", int(counts.sum())) as bar,
        closing(compute(job, tasks, executor)) as results,
        ThreadPoolExecutor(1) as writer,
    ):
        # A chunk is written while the next one is solved.
        written = writer.submit(lambda: None)
        for position, contents in results:
            written.result()
            _require_unchanged(problem)
            written = writer.submit(target.write, position, contents)
            counts += np.bincount(contents["status"].ravel(), minlength=len(Status))
            bar.update(contents["status"].size)
            if len(offsets := np.argwhere(contents["status"] == Status.FAILED)):
                corner = [part.start for part in target.tiling.region(position)]
                failed = grid.at(tuple(corner + offsets[0]))
        written.result()
    if grid.size and counts[Status.INVALID] == grid.size:
        raise ValueError(why_invalid(job.model, grid.at((0,) * len(grid.axes))))
    return failed


def _require_unchanged(problem: Problem) -> None:
    """Each chunk reads the model's outside values anew, and another thread can change them."""
    now = trace(problem.model)[0]
    if (
        now is not problem
        and now.fingerprint.is_complete
        and now.fingerprint != problem.fingerprint
    ):
        raise RuntimeError(
            f"A value that {problem.model.name} reads from outside changed during its sweep. Leave "
            "it as it is until the sweep ends, or make it a control."
        )


def _bytes_per_point(columns: Mapping[str, Column]) -> int:
    return sum(math.prod(c.shape) * c.fill.itemsize for c in columns.values())


def _chunk_size(problem: Problem, grid: Grid, columns: Mapping[str, Column], chunk: Any) -> int:
    """It does not depend on the hardware, so that neither do the results."""
    if chunk is not None:
        if not isinstance(chunk, Integral) or isinstance(chunk, bool) or int(chunk) < 1:
            raise ValueError(f"chunk = {chunk!r} must be an integer of at least 1.")
        needed = min(int(chunk), grid.size) * _bytes_per_point(columns)
        require_memory(needed, f"chunk = {chunk:,} points", "Give a smaller chunk, and out=.")
        return int(chunk)
    least, most = (2**6, 2**12) if is_dear(problem) else (2**16, 2**17)
    if is_dear(problem) and problem.width <= LIGHT_AVERAGE and grid.size >= FEWEST:
        least = most = 2**13  # so that points can learn from their neighbours
    size = min(max(math.ceil(grid.size / 8), least), most)
    return max(1, min(size, 2**25 // _bytes_per_point(columns)))


class _InMemory:
    """Collects the chunks where there is no store."""

    def __init__(
        self, grid: Grid, tiling: Tiling, columns: Mapping[str, Column], record: dict[str, Any]
    ) -> None:
        require_memory(grid.size * _bytes_per_point(columns), f"{grid.size:,} points")
        self.grid, self.tiling, self.columns, self.record = grid, tiling, columns, record
        self.arrays = {n: np.empty(grid.shape + c.shape, c.fill.dtype) for n, c in columns.items()}

    def write(self, chunk: Chunk, contents: Arrays) -> None:
        for name, array in self.arrays.items():
            array[self.tiling.region(chunk)] = contents[name]

    def dataset(self) -> "xarray.Dataset":
        import xarray

        variables = {
            name: (self.grid.axes + column.dimensions, self.arrays[name], column.attributes)
            for name, column in self.columns.items()
        }
        return xarray.Dataset(variables, self.grid.labels(), self.record)
