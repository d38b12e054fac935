"""Averages over two fields of a smooth activation, by Mehler's formula.

E f(x)g(y) = Σ f_k g_k c^k, where c is the correlation and f_k a coefficient in the orthonormal
Hermite polynomials. So all pairs of units together cost one integral for each unit and term.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.extend import declare_average
from statmech_jax.scm.kinks import REACH

_SIDE = 20  # the terms are summed as a square of this side, which takes few powers
_TERMS, _COMPARED = _SIDE**2, 300  # the comparison rule stops early
_NODES = np.linspace(-REACH, REACH, 400)  # of the trapezoidal rule
_TESTED_NORM, _NEGLIGIBLE = 1.5, 1e-6  # the square of that coefficient enters an average


@cache
def _projection() -> np.ndarray:
    """From values at the nodes to coefficients."""
    weights = (_NODES[1] - _NODES[0]) * np.exp(-(_NODES**2) / 2) / math.sqrt(2 * math.pi)
    columns = [weights, _NODES * weights]
    for k in range(1, _TERMS - 1):
        columns.append((_NODES * columns[k] - math.sqrt(k) * columns[k - 1]) / math.sqrt(k + 1))
    return np.stack(columns, 1)


def converges(g: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether the terms suffice for a function of NumPy arrays, at the usual norms."""
    coefficients = abs(g(_TESTED_NORM * _NODES) @ _projection())
    return bool(coefficients[_COMPARED:].max() <= _NEGLIGIBLE * coefficients.max())


def products(f: Callable[[Array], Any], g: Callable[[Array], Any], norms: Array, c: Array) -> Array:
    """E f(u)g(v) for all pairs of normal fields with these deviations and correlations."""
    is_kept = (np.arange(_TERMS) < _COMPARED) | (declare_average().probe == 0)
    first, second = (jnp.vectorize(h)(norms[:, None] * _NODES) @ _projection() for h in (f, g))
    terms = (jnp.where(is_kept, first, 0)[:, None] * second).reshape(*c.shape, _SIDE, _SIDE)
    low = _powers(c)
    high = _powers(low[..., -1] * c)
    return ((terms * low[..., None, :]).sum(-1) * high).sum(-1)


def _powers(c: Array) -> Array:
    return jnp.stack([jax.lax.integer_pow(c, k) for k in range(_SIDE)], -1)
