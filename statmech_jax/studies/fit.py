"""Controls fitted to measured curves."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.controls import why_invalid
from statmech_jax.core.model import Model
from statmech_jax.core.names import by_name
from statmech_jax.core.options import Options
from statmech_jax.core.progress import showing_progress
from statmech_jax.core.solution import ConvergenceWarning, Solution, Status, labelled
from statmech_jax.studies.fit_inputs import make_measurements
from statmech_jax.studies.measurements import Measurements, Trial

if TYPE_CHECKING:
    import optax


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The outcome of `fit`.

    Attributes:
        values: The best value of each free control.
        errors: Their standard errors; infinite for those in `undetermined`.
        converged: Whether this is a minimum, within a hundredth of a standard error, at which
            every free control is determined and every state converged.
        covariance: Of the free controls, in their order, with arrays flattened.
        chi2: The sum of ((model - data) / sigma)².
        dof: The number of data used, less that of the fitted numbers.
        skipped: The number of missing data.
        undetermined: The free controls that the data cannot determine.
        notes: A sentence on each thing that is amiss.
        steps: The number of steps taken.
        solution: The model at `values`, over the fixed controls.
    """

    values: dict[str, Any]
    errors: dict[str, Any]
    converged: bool
    covariance: np.ndarray
    chi2: float
    dof: int
    skipped: int
    undetermined: tuple[str, ...]
    notes: tuple[str, ...]
    steps: int
    solution: Solution

    def __repr__(self) -> str:
        def shown(value: Any, digits: int) -> str:
            formatter: Any = {"float": f"{{:.{digits}g}}".format}
            return np.array2string(np.asarray(value), formatter=formatter)

        head = "converged" if self.converged else "not converged"
        rows = (f"{n} = {shown(v, 8)} ± {shown(self.errors[n], 3)}" for n, v in self.values.items())
        title = f"Fit, {head}: chi2 = {self.chi2:.4g} for {self.dof} degrees of freedom"
        return "\n  ".join((title, *rows, *self.notes))


def fit(
    model: Model,
    data: Mapping[str, Any],
    /,
    *,
    free: Mapping[str, Any],
    fixed: Mapping[str, Any] | None = None,
    sigma: Any = None,
    options: Options | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int | None = None,
) -> Fit:
    """Fit controls to measured results by least squares, within the controls' ranges.

    The search is local. Whatever is amiss goes into `.notes`, and into one warning.

    Args:
        model: The model.
        data: Measured values by result, in the broadcast shape of `fixed`; leading axes are
            repeats. NaN, NA, `None` and masked entries are missing, and are skipped. Arrays of
            xarray and pandas align by their labels, here and in the other arguments.
        free: The controls to fit, each with its starting value.
        fixed: The other controls, as for `solve`.
        sigma: The standard deviation of the data: a number, an array, or a dict of them by
            result. Without it, one for all the data is estimated from their scatter.
        options: As for `solve`.
        optimizer: An optax optimiser, in place of SciPy's `least_squares`. It sees each control in
            units of its starting value, and a loss whose curvature is about 1.
        max_steps: The most steps, by default 500, or 5,000 with an `optimizer`.

    Examples:
        >>> import statmech_jax as sm
        >>> magnet, h = sm.classics.curie_weiss(), [0.1, 0.2, 0.3]
        >>> measured = sm.solve(magnet, T=1.5, h=h)["m"]
        >>> found = sm.fit(magnet, {"m": measured}, free={"T": 2.0}, fixed={"h": h})
        >>> round(float(found.values["T"]), 6)
        1.5
    """
    from statmech_jax.studies.descent import Descent
    from statmech_jax.studies.uncertainty import covariance_of

    if max_steps is not None and (not isinstance(max_steps, Integral) or int(max_steps) < 1):
        raise ValueError(f"max_steps = {max_steps!r} must be an integer of at least 1.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer = {optimizer!r} must be of optax, as in optax.adam(0.05).")
    measured = make_measurements(model, data, free, {} if fixed is None else fixed, sigma, options)
    with interruptible(), showing_progress("states"):
        first = measured(measured.flatten(measured.start))
        _require_start(measured, first)
        size = math.hypot(*(np.linalg.norm(c.values / c.sigma) for c in measured.curves.values()))
        descent = Descent(measured, *measured.box(), size)
        if optimizer is None:
            best, steps = descent.least_squares(first, max_steps or 500)
        else:
            best, steps = descent.run(optimizer, first, max_steps or 5000)

    dof = best.residuals.size - best.theta.size
    variance = 1.0 if sigma is not None else best.chi2 / dof if dof > 0 else math.nan
    covariance = covariance_of(descent, best, variance)
    errors = measured.unflatten(np.sqrt(np.diag(covariance)))
    undetermined = tuple(name for name, error in errors.items() if np.isinf(error).any())
    at_minimum = descent.is_within(best, 1e-2, 1e-9)
    status = measured.at_data(best.solution.status)
    inexact, ambiguous = (int((status == s).sum()) for s in (Status.INEXACT, Status.AMBIGUOUS))
    pressed = [n for n, v in measured.unflatten(descent.movable(best)).items() if not v.all()]

    failures = {
        f"The data cannot determine {', '.join(undetermined)}: fix a free control, or add data "
        "that depend on it.": bool(undetermined),
        f"No minimum was reached in {steps} steps. Try other starting values, or raise max_steps; "
        "the best fit may also lie where the model jumps or ceases to be valid.": not at_minimum
        and not undetermined,
        f"The model is INEXACT at {inexact} of the data: see .solution.error.": inexact > 0,
        f"The model is AMBIGUOUS at {ambiguous} of the data: see .solution.status.": ambiguous > 0,
    }
    remarks = {
        f"Skipped {measured.skipped} missing of {measured.skipped + best.residuals.size} "
        "data.": measured.skipped > 0,
        f"{', '.join(pressed)} lies at an end of its range, where a standard error is only a "
        "guide.": bool(pressed),
        "No data are left over to estimate the errors from: give sigma.": math.isnan(variance),
        f"chi2 = {best.chi2:.4g} is far too large for {dof} degrees of freedom: this is a local "
        "minimum, sigma is too small, or the model does not describe the data.": sigma is not None
        and (at_minimum or bool(undetermined))
        and best.chi2 > 3 * dof + 40,
    }
    notes = tuple(note for note, applies in (failures | remarks).items() if applies)
    converged = not any(failures.values())
    if notes:
        category = UserWarning if converged else ConvergenceWarning
        warnings.warn(f"Fit of {model.name}: {' '.join(notes)}", category, stacklevel=2)
    typed, labels = list(dict(free)), measured.labels
    return Fit(
        values=by_name(_plain(measured.unflatten(best.theta)), typed),
        errors=by_name(_plain(errors), typed),
        converged=converged,
        covariance=covariance,
        chi2=best.chi2,
        dof=dof,
        skipped=measured.skipped,
        undetermined=undetermined,
        notes=notes,
        steps=steps,
        solution=best.solution if labels is None else labelled(best.solution, labels),
    )


def _plain(values: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: value if value.ndim else float(value) for name, value in values.items()}


def _require_start(measured: Measurements, first: Trial) -> None:
    """Refuse starting values from which there is no way to go."""
    if first.chi2 < math.inf:
        return
    model, solution = measured.model, first.solution
    status = np.asarray(solution.status)
    points = measured.at_data(np.arange(status.size))
    if (invalid := points[status.ravel()[points] == Status.INVALID]).size:
        at = np.unravel_index(invalid[0], status.shape)
        reason = why_invalid(model, {n: np.asarray(solution[n])[at] for n in model.controls})
        raise ValueError(f"The fit cannot start: {reason}")
    lost = int((~np.isfinite(first.residuals)).sum())
    what = f"no finite value at {lost} of the data" if lost else "no finite derivative"
    if (measured.at_data(status) == Status.UNBOUNDED).any():
        what += ", since f is UNBOUNDED"
    raise ValueError(
        f"At the starting values {_plain(measured.start)}, {model.name} has {what}. Start from "
        "others, inside their ranges."
    )
