"""Whether the points in a store are those that this sweep would compute."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from statmech_jax._jax.blocks import spread_rows
from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.progress import progress_bar
from statmech_jax.core.retracing import trace
from statmech_jax.core.solution import Status
from statmech_jax.studies.executors import compute
from statmech_jax.studies.grid import Arrays, Chunk
from statmech_jax.studies.job import Job, Points, Selector, is_dear
from statmech_jax.studies.store import Store


def verified_chunks(
    store: Store, job: Job, select: Selector, executor: Any, progress: bool | None
) -> tuple[set[Chunk], np.ndarray]:
    """The finished chunks, and how many of their points have each status.

    If the model's program has changed, it may differ in a few points only, so all are solved
    again. Otherwise a sample of each chunk is, which would show a change in the solver. A chunk
    with a point that was converged and is now in doubt does not count as finished, nor does one
    with a point that had failed and is now known to be unbounded.
    """
    problem, index = trace(job.model)[0], store.tiling.index
    done, counts = set[Chunk](), np.zeros(len(Status), np.int64)
    if not (started := store.started()):
        return done, counts
    is_same = store.group.attrs.get("fingerprint") == store.record["fingerprint"]
    quota = max(2, (64 if is_dear(problem) else 1024) // len(started))
    samples: dict[Chunk, Arrays] = {}
    tallies: dict[Chunk, np.ndarray] = {}

    def tasks() -> Iterator[tuple[Chunk, Points]]:
        for chunk in started:
            if (stored := store.read(chunk)) is None:
                continue
            tallies[chunk] = np.bincount(stored["status"].ravel(), minlength=len(Status))
            if is_same and stored["status"].size > quota:
                local = _spread(stored["status"].shape, quota)
                samples[chunk] = {name: values[local] for name, values in stored.items()}
                pairs = zip(index(chunk), local, strict=True)
                yield chunk, select(tuple(axis.ravel()[i] for axis, i in pairs))
            else:
                yield chunk, select(index(chunk))

    with (
        interruptible(),
        progress_bar(progress, len(started), "chunks checked") as bar,
        closing(compute(job, tasks(), executor)) as results,
    ):
        for chunk, fresh in results:
            sample = samples.pop(chunk, None)
            if sample is not None and any(_differences(sample, fresh)):
                # A point's neighbours can lead it to a better state than it finds alone, so only
                # the chunk as a whole can refuse a store.
                sample, fresh = None, job(select(index(chunk)))
            old = _require_same(store, chunk, fresh) if sample is None else sample
            tally, is_doubted = tallies.pop(chunk), fresh["status"] > Status.CRITICAL
            is_stale = (is_doubted & (old["status"] <= Status.CRITICAL)) | _is_explained(old, fresh)
            if not is_stale.any():
                done.add(chunk)
                counts += tally
            bar.update()
    return done, counts


def _spread(shape: tuple[int, ...], count: int) -> tuple[np.ndarray, ...]:
    """Both ends, and points spread between them."""
    size = math.prod(shape)
    return np.unravel_index(np.append(spread_rows(count - 1, size), size - 1), shape)


def _require_same(store: Store, chunk: Chunk, fresh: Arrays) -> Arrays:
    """The stored chunk, whose values must be those of `fresh`."""
    if (stored := store.read(chunk)) is None:
        raise store.refusal("was changed while it was checked")
    for name, at, old, new in _differences(stored, fresh):
        where = ", ".join(
            f"{axis} = {store.grid.labels()[axis].values[part.start + i]}"
            for axis, part, i in zip(store.grid.axes, store.tiling.region(chunk), at, strict=False)
        )
        raise store.refusal(
            f"holds points that no longer solve to the same values, as if the model had changed: "
            f"{name} is {old} there and {new} now{where and ', at '}{where}"
        )
    return stored


def _is_explained(old: Arrays, new: Arrays) -> np.ndarray:
    return (old["status"] == Status.FAILED) & (new["status"] == Status.UNBOUNDED)


def _differences(old: Arrays, new: Arrays) -> Iterator[tuple[str, tuple[int, ...], Any, Any]]:
    """For each variable that differs by more than two solves may, the first such entry."""
    vague = np.isin(old["status"], (Status.CRITICAL, Status.INEXACT, Status.AMBIGUOUS))
    # Other hardware rounds differently, and no result is better than its state.
    relative = np.where(vague, 1e-3, 1e-9)
    floor = np.nan_to_num(10 * (old["error"] + new["error"]))
    for name in [n for n in new if n not in ("status", "error")]:
        a, b = old[name], new[name]
        own = (...,) + (None,) * (a.ndim - vague.ndim)
        rounding = 1e-14 * np.max(np.abs(a), where=np.isfinite(a), initial=0)
        with np.errstate(invalid="ignore", over="ignore"):
            allowed = relative[own] * np.minimum(np.abs(a), np.abs(b)) + floor[own] + rounding
            same = np.abs(a - b) <= allowed
        same = same | (a == b) | (np.isnan(a) & np.isnan(b)) | _is_explained(old, new)[own]
        if not same.all():
            at = tuple(np.argwhere(~same)[0])
            yield name, at, a[at], b[at]
