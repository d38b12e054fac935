"""The averages of online learning for g = erf(x/√2), in closed form.

Its slope √(2/π) exp(−x²/2) is a normal density. So an average with the factor g′(x_i) is one under
another normal law: that of the units given x_i plus a noise of variance 1.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array


def slopes(gram: Array, K: int) -> tuple[Array, Array]:
    """E g′(x_i)g′(u) and E g″(x_i)g(u), for the first K units i and all units u."""
    widened = 1 + jnp.diag(gram)
    both = 2 / math.pi / jnp.sqrt(jnp.outer(widened[:K], widened) - gram[:K] ** 2)
    return both, -both * gram[:K] / widened[:K, None]


def squares(gram: Array, w: Array, K: int, noise: Array) -> Array:
    """E g′(x_i)g′(x_k) (Σ w_u g(u) + ζ)² for the first K units, where ζ has the variance `noise`."""
    (i, k), (u, v) = np.triu_indices(K), np.triu_indices(len(gram))
    # The columns of a Cholesky factor, with which x_i and then x_k are given.
    first = 1 + gram[i, i]
    second = 1 + gram[k, k] - gram[i, k] ** 2 / first
    on_i = gram[:, i] / jnp.sqrt(first)
    on_k = (gram[:, k] - gram[:, i] * gram[i, k] / first) / jnp.sqrt(second)
    scales = 1 / jnp.sqrt(1 + jnp.diag(gram)[:, None] - on_i**2 - on_k**2)
    given = gram[u, v][:, None] - on_i[u] * on_i[v] - on_k[u] * on_k[v]
    products = 2 / math.pi * jnp.arcsin(given * scales[u] * scales[v])
    total = (np.where(u == v, 1, 2) * w[u] * w[v]) @ products + noise
    pair = np.zeros((K, K), int)
    pair[i, k] = pair[k, i] = np.arange(len(i))
    return (2 / math.pi * total / jnp.sqrt(first * second))[pair]
