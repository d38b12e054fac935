"""Nodes around one place, which show whether a peak hides there between those of a rule.

A few inner nodes close in on the place, and their values are compared with the polynomial through
the outer ones. That comparison is a weighted sum, so it joins any rule as one more chunk.
"""

from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS

# In steps of the rule. Wider nodes would misfit what the rule resolves, and closer ones would
# fit a peak that it does not.
_OUTER = np.outer([2, 1, 1.5, 0.75, 0.5, 0.25], [-1, 1]).ravel()
_INNER = np.array([0, -1 / 2000, 1 / 200, -1 / 25])  # not all central: a peak may be zero there
_ROUNDING = 16 * EPS


def misfit(outer: np.ndarray, inner: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Weights on both sets of nodes: what the polynomial through the outer misses at the inner."""

    def lagrange(i: int) -> np.ndarray:
        others = np.delete(outer, i)
        return np.prod((inner[:, None] - others) / (outer[i] - others), axis=1)

    return np.concatenate([[-shares @ lagrange(i) for i in range(len(outer))], shares])


# Unequal, so that an odd peak does not cancel.
_SHARES = np.array([1, 1 / 2, 1 / 4, 1 / 8])
STENCIL = np.concatenate([_OUTER, _INNER])
MISFIT = misfit(_OUTER, _INNER, _SHARES)
"""Weights whose sum is zero for a smooth function, and about the height of a hidden peak."""


def peak_height(values: Array) -> Array:
    """From the values on the stencil, the height of a peak that is narrower than a step, or 0.

    Such a peak stands out from the values one step away by more than they change in the next
    step. A rounded kink or jump does not, however sharp it is.
    """
    # Entry by entry, since each reduction would be one more kernel to compile.
    far_left, far_right, left, right = values[:4]
    inner = list(values[len(_OUTER) :])
    above = reduce(jnp.maximum, inner) - jnp.maximum(left, right)
    below = jnp.minimum(left, right) - reduce(jnp.minimum, inner)
    height = jnp.maximum(above, below)
    background = abs(far_left - left) + abs(far_right - right) + _ROUNDING * abs(left)
    return jnp.where((height > background) & jnp.isfinite(height), height, 0)
