"""The terms in η² of online learning for g(x) = αx + β|x|: ReLU and leaky ReLU.

With s for the sign, g′ = α + βs(x) and |x| = s(x)x. So every term is the mean of two fields times
two or four signs, and Stein's lemma reduces it to the angles between the units' vectors. Only the
mean of four signs has no elementary form. It takes one integral, by Plackett's method.

Near the teacher, terms of the size of a small angle cancel. A cosine holds too few digits of that
angle, so all geometry is done on one set of vectors that have the given overlaps.
"""

import math
from functools import cache
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.extend import declare_average
from statmech_jax.scm.kernels import Kernel
from statmech_jax.scm.overlaps import polar

JITTER = 1e-14  # added to the diagonal of the cosines, so that no two vectors are parallel
_NODES, _REACH, _STRETCH = 56, 24.0, 8.0  # of Plackett's integral: see `_rule`
# Each pair of four vectors, followed by the other two. The first three hold vector 0.
_PAIRS = np.array([(*p, *sorted({0, 1, 2, 3} - {*p})) for p in combinations(range(4), 2)])


def squares(kernel: Kernel, gram: Array, w: Array, K: int, noise: Array) -> Array:
    """E g′(x_i)g′(x_k) (Σ w_u g(u) + ζ)² for the first K units; ζ has the variance `noise`."""
    alpha2, beta2 = kernel.linear, kernel.quadratic * math.pi / 2
    is_other = declare_average().probe > 0  # the comparison has other nodes and more jitter
    norms, cosines = polar(gram)
    e, w = _unit_vectors(cosines, JITTER * (1 + is_other)), w * norms
    units, students = np.arange(len(gram)), np.arange(K)

    # E s_a s_b p q, for fields p and q given by their components along the units and the normals.
    normal, sine = _normal(e[:, None, :], e[:, :, None], np.eye(len(gram), dtype=bool))
    along, across = e.T @ e, jnp.einsum("xab,xp->abp", normal, e)
    signs = 2 / math.pi * jnp.arctan2(along, sine)

    def mean(a: np.ndarray, b: np.ndarray, p: np.ndarray, q: np.ndarray) -> Array:
        turned = along[a, p] * across[a, b, q] + along[b, p] * across[b, a, q]
        return along[p, q] * signs[a, b] + 2 / math.pi * turned

    # The error is αL + βN, with L = Σ w_u u and N = Σ w_u |u|. Odd numbers of signs have mean 0.
    i, k, u, v = np.ix_(students, students, units, units)
    LL, NN = w @ along @ w, w @ mean(u, v, u, v)[0, 0] @ w
    sLN = mean(i, v, u, v)[:, 0] @ w @ w
    ssLL = mean(i, k, u, v) @ w @ w
    # In E s_i s_k N², first the terms in which two of the four signs cancel.
    with_i = w[:K, None] * (jnp.where(v == i, 0, mean(k, v, i, v))[:, :, 0] @ w)
    ssNN = mean(i, k, v, v)[:, :, 0] @ w**2 + 2 * (with_i + with_i.T)
    ssNN += _four_units(e, w, K, is_other) - 2 * jnp.outer(w[:K], w[:K]) * along[:K, :K]
    ssNN = jnp.where(np.eye(K), NN, ssNN)
    mixed = NN + 2 * (sLN[:, None] + sLN) + ssLL
    total = alpha2**2 * LL + alpha2 * beta2 * mixed + beta2**2 * ssNN
    return (total + total.T) / 2 + noise * (alpha2 + beta2 * signs[:K, :K])


def _unit_vectors(cosines: Array, jitter: Array) -> Array:
    """Columns with these cosines. A stage of an integrator may have some that no vectors have."""
    deficit = jnp.maximum(-jnp.linalg.eigvalsh(jax.lax.stop_gradient(cosines))[0], 0)
    is_diagonal, shift = np.eye(len(cosines)), jitter + 2 * deficit
    return jnp.linalg.cholesky(jnp.where(is_diagonal, 1, cosines / (1 + shift))).T


def _normal(b: Array, a: Array, is_same: np.ndarray | bool = False) -> tuple[Array, Array]:
    """The direction and the length of the part of b that is orthogonal to the unit vector a."""
    part = jnp.where(is_same, 0, _without(a, _without(a, b)))  # twice, for b close to a
    length = jnp.sqrt(jnp.where(is_same, 1, _dot(part, part)))
    return part / length, jnp.where(is_same, 0, length)


def _without(a: Array, b: Array) -> Array:
    return b - _dot(a, b) * a


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(0)


def _four_units(e: Array, w: Array, K: int, is_other: Array) -> Array:
    """Σ w_u w_v E s_i s_k |u||v| over the u and v with which the four units all differ."""
    sets = np.array([s for s in combinations(range(len(w)), 4) if s[1] < K]).reshape(-1, 4).T
    if not sets.size:
        return jnp.zeros((K, K))
    vectors = _triangle(e[:, sets])  # by component, vector and set
    volume = math.prod(vectors[j, j] for j in range(4))
    a, b, c, d = (vectors[:, members] for members in _PAIRS.T)
    (to_b, _), (to_a, sine) = _normal(b, a), _normal(a, b)
    c_b, d_b = _without(b, c), _without(b, d)
    given_both = _dot(_without(to_a, c_b), _without(to_a, d_b))
    # E s_c s_d where a and b vanish.
    others = 2 / math.pi * jnp.arctan(given_both * sine / volume)

    # Plackett: scale the cosines of vector 0 by t, from t = 0, where the mean of the signs is 0.
    # Determinants and cofactors are linear in t², so they mix their values at the two ends.
    t2, rest, weights = (
        jnp.where(is_other, *pair) for pair in zip(*map(_rule, (1, 0)), strict=True)
    )
    mix = lambda end, start: t2 * end + rest * start
    last_three = _triangle(vectors[:, 1:])
    base = last_three[1, 1] * last_three[2, 2]
    sines = jnp.sqrt(mix(sine[:3] ** 2, 1))
    cofactor = mix((given_both * sine**2)[:3], _dot(c_b, d_b)[:3])
    angles = jnp.arctan(cofactor / (sines * jnp.sqrt(mix(volume**2, base**2))))
    signs = 4 / math.pi**2 * (weights * _dot(a, b)[:3] * angles / sines).sum((0, 1))

    # E (all four signs) ξξᵀ for the input ξ, between the vectors c and d of each pair.
    outer = lambda p, q: (others * p[:, None] * q).sum(2)
    moments = 2 / math.pi * (outer(a, to_b) + outer(b, to_a))
    means = signs * _dot(c, d) + _dot(c, _dot(d[:, None], moments[:, :, None]))
    i, k, u, v = sets[_PAIRS.T]
    upper = jnp.zeros((K, K)).at[i, k].add(2 * w[u] * w[v] * means, mode="drop")
    return upper + upper.T


def _triangle(vectors: Array) -> Array:
    """The components of a few vectors in the basis that Gram and Schmidt build from them."""
    rows = []
    for j in range(vectors.shape[1]):
        axis = vectors[:, j, None] / jnp.sqrt(_dot(vectors[:, j], vectors[:, j]))
        rows.append(_dot(axis, vectors))
        vectors = vectors - rows[-1] * axis
    return jnp.stack(rows)


@cache
def _rule(other: int) -> tuple[np.ndarray, ...]:
    """t², 1 − t² and the weights, of one of two rules on (0, 1) that share no node.

    In s = artanh t the integrand is even, and analytic within π/2 of the real axis however flat
    the four vectors lie. So the trapezoidal rule converges geometrically. Its nodes spread out
    where the integrand has decayed.
    """
    width = math.asinh(_REACH / _STRETCH) / _NODES
    x = width * (np.arange(_NODES) + (0 if other else 0.5))
    s = _STRETCH * np.sinh(x)
    weights = np.where(x == 0, 0.5, 1) * width * _STRETCH * np.cosh(x) / np.cosh(s) ** 2
    return tuple(a[:, None, None] for a in (np.tanh(s) ** 2, np.cosh(s) ** -2.0, weights))
