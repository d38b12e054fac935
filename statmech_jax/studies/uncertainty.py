"""The errors of a fit, and which of its controls have none."""

import math
from dataclasses import replace

import numpy as np

from statmech_jax.studies.descent import RANK_TOLERANCE, Descent
from statmech_jax.studies.measurements import Trial


def covariance_of(descent: Descent, best: Trial, variance: float) -> np.ndarray:
    """The inverse of the Fisher information, with infinite variances for what it leaves open.

    Args:
        descent: The problem.
        best: Its minimum.
        variance: That of one residual.
    """
    count = best.theta.size
    norms = np.linalg.norm(best.jacobian, axis=0)
    norms = np.where(norms > 0, norms, 1.0)
    padded = np.vstack([best.jacobian / norms, np.zeros((count, count))])
    _, singular, directions = np.linalg.svd(padded, full_matrices=False)
    seen = singular > RANK_TOLERANCE
    with np.errstate(over="ignore", invalid="ignore"):
        root = directions[seen] / singular[seen, None] / norms
        inverse = root.T @ root
    open_ = np.linalg.norm(directions[~seen], axis=0) > 1e-5
    # Exact data have no scatter, but the solver has its tolerance.
    noise = float(np.fmax(variance, (1e-9 * descent.size) ** 2))
    for i in np.flatnonzero(~open_).tolist():
        open_[i] = not np.isfinite(inverse[i]).all() or _is_flat(descent, best, inverse, i, noise)
    with np.errstate(invalid="ignore"):
        covariance = np.where(open_[:, None] | open_, math.nan, variance * inverse)
    covariance[open_, open_] = math.inf
    return covariance


def _is_flat(descent: Descent, best: Trial, inverse: np.ndarray, i: int, noise: float) -> bool:
    """Whether ten standard errors away, where chi² should be up by 100, it is not even up by 4.

    That is a result that saturates in the control, or a range that the data exclude no part of.
    """
    along_valley = 10 * inverse[i] * math.sqrt(noise / inverse[i, i])
    flat = []
    for wanted in (best.theta + along_valley, best.theta - along_valley):
        theta = np.clip(wanted, descent.lower, descent.upper)
        flat.append(abs(_profile(descent, best, theta, i) - best.chi2) < 4 * noise)
        if flat[-1] and theta[i] == wanted[i]:
            return True
    return all(flat)


def _profile(descent: Descent, best: Trial, theta: np.ndarray, i: int) -> float:
    """About the least chi² with entry `i` held at its value in `theta`."""
    trial = descent.data(theta)
    if theta.size == 1:
        return trial.chi2
    held = np.arange(theta.size) == i
    trial = min(trial, descent.data(np.where(held, theta, best.theta)), key=lambda t: t.chi2)
    if trial.chi2 == math.inf:
        return math.inf
    lower, upper = (np.where(held, theta, end) for end in (descent.lower, descent.upper))
    return replace(descent, lower=lower, upper=upper).least_squares(trial, 6)[0].chi2
