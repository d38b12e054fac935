"""Whether the points in a store are those that this sweep would compute."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from statmech_jax.core.problem import CHEAPEST, Problem
from statmech_jax.core.solution import Status
from statmech_jax.studies.grid import Arrays, Chunk
from statmech_jax.studies.job import Job, Selector
from statmech_jax.studies.store import Store

_SAMPLE = 1024  # points of a store that are solved again, if its model is the same program


def fingerprint(problem: Problem) -> str:
    """A hash of the model as a program, with the constants that it closes over."""

    def everything(x: Any, params: Any, effort: Any) -> Any:
        parts = (problem.lower, problem.upper, problem.start)
        ends = [f(x, params) for part in parts for f in part.values()]
        return problem.evaluate(x, params, effort), problem.is_valid(params), ends

    shapes = (
        {name: jax.ShapeDtypeStruct(d.dims, np.float64) for name, d in declared.items()}
        for declared in (problem.variables, problem.model.controls)
    )

    def digest() -> str:
        text = jax.jit(everything).lower(*shapes, CHEAPEST).as_text()
        return hashlib.sha256(text.encode()).hexdigest()

    return problem.cached(fingerprint, digest)


def verified_chunks(
    store: Store, job: Job, select: Selector, program: str
) -> tuple[set[Chunk], np.ndarray]:
    """The finished chunks, and how many of their points have each status.

    If the model's program has changed, it may differ in a few points only, so all are solved
    again. Otherwise a sample of each chunk is, which would show a change in the solver.
    """
    done, counts = set[Chunk](), np.zeros(len(Status), np.int64)
    changed = store.group.attrs.get("fingerprint") != program
    quota = max(2, _SAMPLE // max(1, store.count_finished()))
    for chunk, stored in store.finished():
        status = stored["status"]
        whole = store.tiling.index(chunk)
        if changed or status.size <= quota or not _sample_agrees(job, select, whole, stored, quota):
            # A point's neighbours in its chunk can lead it to a better state than it finds alone,
            # so only the chunk as a whole can refuse a store.
            points = select(whole)
            for name, at, old, new in _differences(stored, job(points)):
                where = ", ".join(
                    f"{axis} = {select.grid.values[axis][index.ravel()[i]]}"
                    for axis, index, i in zip(select.grid.axes, whole, at, strict=False)
                )
                raise store.refusal(
                    f"holds points that no longer solve to the same values: {name} is {old} there "
                    f"and {new} now{where and ', at '}{where}. Has the model changed?"
                )
        done.add(chunk)
        counts += np.bincount(status.ravel(), minlength=len(Status))
    return done, counts


def _sample_agrees(
    job: Job, select: Selector, whole: tuple[np.ndarray, ...], stored: Arrays, count: int
) -> bool:
    shape = stored["status"].shape
    size = stored["status"].size
    # Both ends, and steps of the golden ratio, which no length of a row is in step with.
    spread = np.arange(count - 1) * (5**0.5 - 1) / 2 % 1
    local = np.unravel_index(np.append((spread * size).astype(int), size - 1), shape)
    fresh = job(select(tuple(axis.ravel()[i] for axis, i in zip(whole, local, strict=True))))
    sample = {name: values[local] for name, values in stored.items()}
    return next(_differences(sample, fresh), None) is None


def _differences(old: Arrays, new: Arrays) -> Iterator[tuple[str, tuple[int, ...], Any, Any]]:
    """For each variable that differs by more than two solves may, the first such entry."""
    vague = np.isin(old["status"], (Status.CRITICAL, Status.INEXACT))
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
        same = same | (a == b) | (np.isnan(a) & np.isnan(b))
        if not same.all():
            at = tuple(np.argwhere(~same)[0])
            yield name, at, a[at], b[at]
