"""The expansion of f along a soft mode, which tells the order of a transition."""

import numpy as np
from numpy.polynomial import polynomial

from statmech_jax.core.precision import EPS
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import Point, Potential
from statmech_jax.phases.continuation.stationary import correct

DEGREES, SAMPLES = (10, 8), 11  # of the fit and of the one that it is compared with
SPAN, SHORTENINGS = 0.02, (1, 1 / 8, 1 / 64)  # of the samples, in the metric, until a fit is good
SINGULAR_SHARE = 0.1  # of the distance to a singular end, within which a polynomial holds
FIT_ROUNDING = 100 * EPS
GOOD_FIT, FAIR_FIT = 1e-7, 1e-5  # relative errors; a shorter span shows more rounding


def landau(
    potential: Potential, point: Point, condition: Condition, count: int = SAMPLES
) -> tuple[np.ndarray, np.ndarray]:
    """The second, third and fourth Taylor coefficients of f along the soft mode, and their errors.

    They are those of its curvature along the first pivot, at fixed controls and with the other
    coordinates stationary. They are NaN if those do not follow. With a `count` of more than
    `SAMPLES`, the errors cover the rounding of the Hessian too.
    """
    box, pivot, z = potential.box, condition.pivots[0], point.z
    active = point.active.copy()
    active[list(condition.pivots)] = 1
    room = min(z[pivot] - box.bounds[0, pivot], box.bounds[1, pivot] - z[pivot])
    span = SPAN * box.width(z)[pivot]
    nodes = np.cos(np.pi * np.arange(count) / (count - 1))
    nodes = (nodes - nodes[::-1]) / 2
    if box.nearest_end(z).is_singular[pivot]:
        span = min(span, SINGULAR_SHARE * room)
    elif room < span:
        nodes = box.inward(z)[pivot] * (nodes + 1) / 2
    for length in span * np.array(SHORTENINGS):
        curvature = []
        for node in nodes:
            moved = z + length * node * axis(z.size, pivot)
            state = correct(potential, moved, active, point.level, axis(z.size, -1))
            curvature.append(np.nan if state is None else condition.reduce(state.hess)[0, pivot])
        if np.isfinite(curvature).all():
            fit, coarse = (polynomial.polyfit(nodes, curvature, degree) for degree in DEGREES)
            fine, scatter = fit[:3], np.std(polynomial.polyval(nodes, fit) - curvature)
            powers = length ** np.arange(3)
            error = np.abs(fine - coarse[:3]) + 3 * scatter + FIT_ROUNDING * np.abs(curvature).max()
            if error.max() < (GOOD_FIT if length == span else FAIR_FIT) * np.abs(curvature).max():
                return fine / powers, error / powers
    return np.full(3, np.nan), np.full(3, np.nan)
