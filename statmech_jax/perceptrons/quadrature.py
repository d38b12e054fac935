"""Small pieces of the one-dimensional rules."""

from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


@cache
def legendre(n: int) -> np.ndarray:
    """Gauss-Legendre nodes and weights on [0, 1], and then a comparison rule of one node less."""
    rules = np.zeros((2, 2, n))
    for probe in range(2):
        nodes, weights = np.polynomial.legendre.leggauss(n - probe)
        rules[probe, :, : n - probe] = (1 + nodes) / 2, weights / 2
    return rules


def panels(edges: Array, n: int, probe: Any) -> tuple[Array, Array]:
    """Nodes and weights, n between each two edges along the last axis."""
    nodes, weights = jnp.where(probe == 0, *legendre(n)).reshape(2, *(1,) * edges.ndim, n)
    first, width = edges[..., :-1, None], jnp.diff(edges)[..., None]
    shape = (*edges.shape[:-1], -1)
    return (first + width * nodes).reshape(shape), (width * weights).reshape(shape)


def divided(a: Any, b: Any, m: int) -> Any:
    """(a^m - b^m)/(a - b), without the cancellation."""
    if m == 1:
        return 1.0
    halved = (a + b) * divided(a * a, b * b, m // 2)
    return a * halved + b ** (m - 1) if m % 2 else halved
