"""The averages of online learning for g = erf(x/√2), in closed form.

Its slope √(2/π) exp(−x²/2) is a normal density. So an average with the factor g′(x_i) is one under
another normal law: that of the units given x_i plus a noise of variance 1.
"""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SERIES = [math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in range(23)]  # of arcsin(x)/x in x²


def slopes(gram: Array, K: int) -> tuple[Array, Array]:
    """E g′(x_i)g′(u) and E g″(x_i)g(u), for the first K units i and all units u."""
    widened = 1 + jnp.diag(gram)
    both = 2 / math.pi / jnp.sqrt(jnp.outer(widened[:K], widened) - gram[:K] ** 2)
    return both, -both * gram[:K] / widened[:K, None]


def squares(gram: Array, w: Array, K: int, noise: Array) -> Array:
    """E g′(x_i)g′(x_k) (Σ w_u g(u) + ζ)² for the first K units; ζ has the variance `noise`."""
    (i, k), (u, v) = np.triu_indices(K), np.triu_indices(len(gram))
    # For each pair of students, what x_i and then x_k explain of every unit.
    widened, shared = 1 + jnp.diag(gram), gram[i, k][:, None]
    first = widened[i, None]
    second = widened[k, None] - shared**2 / first
    by_i, by_k = (
        gram[i] * lax.rsqrt(first),
        (gram[k] - gram[i] * shared / first) * lax.rsqrt(second),
    )
    scales = lax.rsqrt(widened - by_i**2 - by_k**2)
    # Products with constant matrices pick the units. XLA would not vectorise after an index.
    parts, pick = (scales, scales * by_i, scales * by_k), np.eye(len(gram))
    of_u, of_v = ([part @ pick[:, units] for part in parts] for units in (u, v))
    sines = gram[u, v] * of_u[0] * of_v[0] - of_u[1] * of_v[1] - of_u[2] * of_v[2]
    total = 2 / math.pi * _arcsin(sines) @ (np.where(u == v, 1, 2) * w[u] * w[v]) + noise
    pair = np.zeros((K, K), int)
    pair[i, k] = pair[k, i] = np.arange(len(i))
    return (2 / math.pi * total * lax.rsqrt(first * second)[:, 0])[pair]


@jax.custom_jvp
def _arcsin(x: Array) -> Array:
    """By its series up to 1/2, and the half angle beyond. XLA's own is not vectorised on a CPU."""
    is_small = abs(x) <= 0.5
    square = jnp.where(is_small, x * x, (1 - abs(x)) / 2)
    series = reduce(lambda total, term: total * square + term, _SERIES[::-1])
    large = math.pi / 2 - 2 * jnp.sqrt(square) * series
    return jnp.where(is_small, x * series, jnp.where(x < 0, -large, large))


_arcsin.defjvps(lambda dx, _, x: dx * lax.rsqrt(1 - x * x))
