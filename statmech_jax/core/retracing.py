"""When a model is traced again, and when the `Problem` that it has still serves."""

import copyreg
from dataclasses import replace
from typing import NamedTuple, NoReturn

from statmech_jax.core.model import Model, require_model
from statmech_jax.core.precision import require_float64
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.rescaling import rescaled
from statmech_jax.core.snapshot import Snapshot, take_snapshot
from statmech_jax.core.tracing import trace_afresh


class _Traced(NamedTuple):
    """A model's latest trace, and what it computed then."""

    problem: Problem
    snapshot: Snapshot | None


def trace(model: Model) -> tuple[Problem, Values]:
    """The model's `Problem`, and the traced values that it closes over, to be added to `params`.

    It holds the values that the model reads from outside as they are now. For as long as those
    stay the same, so does the problem, with all that has been compiled for it.
    """
    require_model(model)
    require_float64()
    now = take_snapshot(model)
    kind = "traced" if now and now.is_traced else "concrete"
    last = model._cache.get(kind)
    if now and last and now == last.snapshot:
        return last.problem, trace_afresh(model)[1] if now.is_traced else {}
    problem, closed = trace_afresh(model)
    if last:  # JAX traces derivative rules only later, and must not take them from its caches
        problem = replace(problem, _reading=object())
    model._cache[kind] = _Traced(problem, now)
    return problem, closed


def is_current(problem: Problem) -> bool:
    """Whether its model is still the one that it came from, and closes over no traced value."""
    return not problem._closed and rescaled(trace(problem.model)[0], problem.units) is problem


def _restored(
    model: Model, digest: bytes, folded: tuple[str, ...] = (), units: Values | None = None
) -> Problem:
    """The problem in a pickled result. It refuses to go on with another model than it had."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError(
            f"This result was pickled, and {model.name} is no longer what it was computed with: a "
            "value that it reads has changed, or the version of a library. Compute it again."
        )

    problem = rescaled(trace(model)[0], units or {})
    if problem.fingerprint.digest == digest:
        return problem.folding(folded)
    return replace(problem, evaluate=refuse, _evaluate_lean=refuse)


copyreg.pickle(Problem, lambda p: (_restored, (p.model, p.fingerprint.digest, p.folded, p.units)))
