"""The expansion of f along a soft mode, which tells the order of a transition."""

import numpy as np
from numpy.polynomial import polynomial

from statmech_jax.core.precision import EPS
from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import axis, correct


def landau(
    land: Landscape, point: Point, condition: Condition, count: int = 11
) -> tuple[np.ndarray, np.ndarray]:
    """The second, third and fourth Taylor coefficients of f along the soft mode, and their errors.

    They are those of its curvature along the first pivot, at fixed controls and with the other
    coordinates stationary. They are NaN if those do not follow. With a `count` of more than 11
    samples, the errors cover the rounding of the Hessian too.
    """
    box, pivot, z = land.box, condition.pivots[0], point.z
    held = point.held.copy()
    held[list(condition.pivots)] = 1
    room = min(z[pivot] - box.walls[0, pivot], box.walls[1, pivot] - z[pivot])
    span = 0.02 * box.width(z)[pivot]
    nodes = np.cos(np.pi * np.arange(count) / (count - 1))
    nodes = (nodes - nodes[::-1]) / 2
    if box.reach(z)[2][pivot]:
        span = min(span, room / 10)
    elif room < span:
        nodes = box.inward(z)[pivot] * (nodes + 1) / 2
    for length in (span, span / 8, span / 64):
        curvature = []
        for node in nodes:
            moved = z + length * node * axis(z.size, pivot)
            state = correct(land, moved, held, point.level, axis(z.size, -1))
            curvature.append(np.nan if state is None else condition.reduce(state.hess)[0, pivot])
        if np.isfinite(curvature).all():
            fit, coarse = (polynomial.polyfit(nodes, curvature, degree) for degree in (10, 8))
            fine, scatter = fit[:3], np.std(polynomial.polyval(nodes, fit) - curvature)
            powers = length ** np.arange(3)
            error = np.abs(fine - coarse[:3]) + 3 * scatter + 100 * EPS * np.abs(curvature).max()
            if error.max() < (1e-7 if length == span else 1e-5) * np.abs(curvature).max():
                return fine / powers, error / powers
    return np.full(3, np.nan), np.full(3, np.nan)
