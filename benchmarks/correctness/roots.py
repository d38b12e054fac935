"""Roots of many functions at once, in the precision of their arguments."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval
from numpy.typing import ArrayLike

HALVINGS = 72  # take a bracket of length 100 below the rounding of extended precision
NEWTON_STEPS = 6  # each doubles the digits of a guess that has a few
DIFFERENCE = 1e-8  # the step for a Jacobian, whose error only slows Newton's method
STATIONARY = 1e-13  # a last Newton step longer than this has not found a root


def bisect(
    function: Callable[[np.ndarray], np.ndarray], below: ArrayLike, above: ArrayLike
) -> np.ndarray:
    """A root between `below`, where `function` is negative, and `above`, where it is positive."""
    below, above = np.asarray(below, np.longdouble), np.asarray(above, np.longdouble)
    for _ in range(HALVINGS):
        middle = (below + above) / 2
        negative = function(middle) < 0
        below, above = np.where(negative, middle, below), np.where(negative, above, middle)
    return (below + above) / 2


def polish(
    function: Callable[[np.ndarray], np.ndarray], x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method on the vectors along the last axis of `x`, and where it has found a root."""
    x, step = x.astype(np.longdouble), np.inf
    for _ in range(NEWTON_STEPS):
        value = function(x)
        columns = [function(x + shift) - value for shift in DIFFERENCE * np.eye(x.shape[-1])]
        jacobian = np.stack(columns, -1).astype(float) / DIFFERENCE
        step = np.linalg.solve(jacobian, value[..., None].astype(float))[..., 0]
        x = x - step
    return x, np.abs(step).max(-1) < STATIONARY


def polynomial_roots(c: np.ndarray) -> np.ndarray:
    """The real roots of the sum of c[k] x^k along a new last axis, among other real numbers."""
    degree, c = len(c) - 1, c[..., None]
    companion = np.tile(np.eye(degree, k=-1), (*c.shape[1:], 1))
    companion[..., -1] = np.moveaxis(-c[:-1] / c[-1], 0, -1)[..., 0, :]
    x = np.linalg.eigvals(companion).real
    for _ in range(NEWTON_STEPS):
        x = x - polyval(x, c, tensor=False) / polyval(x, polyder(c), tensor=False)
    return x
