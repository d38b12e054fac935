"""What a caller is told about points that have no good answer."""

import warnings
from typing import Any

import numpy as np

from statmech_jax._jax.arrays import is_traced, without_derivatives
from statmech_jax.core.controls import why_invalid
from statmech_jax.core.model import Model
from statmech_jax.core.problem import Values
from statmech_jax.core.retracing import trace
from statmech_jax.core.solution import ConvergenceWarning, Solution, Status
from statmech_jax.solver.diagnosis import why_nan

_DOUBT = (
    "the values are those of a state that may not be the equilibrium. The search kept finding new "
    "states, or met a better f that is no state, or nothing in the model ranks the states, or the "
    "optimum of a min–max lies where two inner extrema cross. sm.states lists the states at a point"
)


def report(model: Model, solution: Solution, doubt: str = _DOUBT, depth: int = 0) -> None:
    """Refuse a solution with no valid point, and warn of points that did not converge.

    The warning names the caller of a public function, which has called this through `depth` others.
    """
    if is_traced(solution.status):
        return
    status = np.asarray(solution.status)
    if not status.size or status.max() <= Status.CRITICAL:
        return
    if (status == Status.INVALID).all():
        raise ValueError(why_invalid(model, _first(model, solution, Status.INVALID)))
    counts = np.bincount(status.ravel(), minlength=len(Status))
    failed = _first(model, solution, Status.FAILED) if counts[Status.FAILED] else None
    warn_unconverged(model, counts, failed, stacklevel=4 + depth, doubt=doubt)


def _first(model: Model, solution: Solution, status: Status) -> Values:
    """The controls at the first point with this status."""
    index = tuple(np.argwhere(np.asarray(solution.status) == status)[0])
    return without_derivatives({name: solution[name][index] for name in model.controls})


def warn_unconverged(
    model: Model,
    counts: Any,
    failed: Values | None = None,
    stacklevel: int = 3,
    doubt: str = _DOUBT,
) -> None:
    """Warn once, if any point did not converge.

    Args:
        model: The model.
        counts: `counts[status]` is the number of points.
        failed: The controls at a `FAILED` point, whose cause is looked for.
        stacklevel: As for `warnings.warn`.
        doubt: What `AMBIGUOUS` means.
    """
    total = sum(int(counts[status]) for status in Status)
    advice = {
        Status.FAILED: "no admissible state was found, and values are NaN. Check the domains and "
        "the order of Min and Max, or give Options more starts, more max_steps or an initial state",
        Status.INEXACT: "quadrature or rounding exceeds the tolerance, by what .error says. Use a "
        "finer rule, a form of f that cancels fewer digits, or a larger tolerance",
        Status.AMBIGUOUS: doubt,
        Status.UNBOUNDED: "f improves without limit toward an end of a domain, so it is infinite, "
        "and the other values are their limits there. If that is not what you meant, check the "
        "domains and the order of Min and Max. sm.states lists the metastable states",
    }
    if model._is_equations:
        advice[Status.FAILED] = (
            "no stable fixed point was found, and values are NaN. Check the domains, or give "
            "Options more max_steps or an initial state. sm.states lists the unstable ones too"
        )
        if any(variable.matrix for variable in model.variables.values()):
            advice[Status.INEXACT] += ". Or else the new value of a matrix is not symmetric"
    lines = [
        f"{n} of {total} points {'is' if n == 1 else 'are'} {kind.name}: {text}."
        for kind, text in advice.items()
        if (n := int(counts[kind]))
    ]
    if counts[Status.FAILED]:
        problem, closed = trace(model)
        if failed is not None and (cause := why_nan(problem, closed, failed)):
            lines.append(f"At one that failed, {cause}.")
        lines += [f"Note that {text}." for text in problem.averages.hazards]
    if lines:
        warnings.warn(f"{model.name}: {' '.join(lines)}", ConvergenceWarning, stacklevel=stacklevel)
