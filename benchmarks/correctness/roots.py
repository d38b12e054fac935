"""Roots of many functions at once, in the precision of their arguments."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

HALVINGS = 72  # take a bracket of length 100 below the rounding of extended precision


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
