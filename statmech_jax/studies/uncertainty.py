"""The errors of a fit, and which of its controls have none."""

import math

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
    """Whether three standard errors away, where chi² should be up by 9, it is not even up by 1.

    That is a result that saturates in the control, or a range narrower than the error.
    """
    along_valley = 3 * inverse[i] * math.sqrt(noise / inverse[i, i])
    alone = np.where(np.arange(along_valley.size) == i, along_valley, 0)
    for step in (along_valley, alone)[: along_valley.size]:
        flat = []
        for wanted in (best.theta + step, best.theta - step):
            theta = np.clip(wanted, descent.lower, descent.upper)
            flat.append(abs(descent.data(theta).chi2 - best.chi2) < noise)
            if flat[-1] and (theta == wanted).all():
                return True
        if all(flat):
            return True
    return False
