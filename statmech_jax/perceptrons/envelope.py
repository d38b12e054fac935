"""The average of min_n [d²(t, n) + v_n] for any costs v of the states, along rays.

Its gradient is p, the probabilities of the states. Along a ray each d² is proportional to |t|², so
a state wins on one interval, and the value, the gradient and the Hessian are in closed form.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc

from statmech_jax.extend import QuadratureLevel, declare_average, preserve_custom_jvp
from statmech_jax.perceptrons.rays import BEYOND, Rays


def declare(rays: Rays) -> QuadratureLevel:
    """Declare the average to the solver, and get the quadrature that it asks for."""
    return declare_average(
        max_level=len(rays.chunks) - 1,
        probes=rays.probes,
        sampled=rays.sampled,
        cost=int(rays.chunks[0, 0]) * rays.table[0, 0].size * 8,
    )


def averages(rays: Rays, v: Array, quadrature: QuadratureLevel) -> tuple[Array, Array]:
    """The mean squared move of a pattern, and the probabilities of the states."""
    probe = jnp.minimum(quadrature.probe, rays.probes)
    chunks = jnp.asarray(rays.chunks)[jnp.minimum(quadrature.level, len(rays.chunks) - 1), probe]
    v = jnp.minimum(v - v[jnp.argmin(v)], 10 * BEYOND)
    distance, *known = _moments(rays, jax.lax.stop_gradient(v), (probe, chunks))
    p = preserve_custom_jvp(partial(_derivative, rays, 1))(v, (probe, chunks), known)
    return preserve_custom_jvp(_distance)(distance, v, p), p


def _chi_squared(K: int, y: Array) -> tuple[Array, Array, Array]:
    """For |t|² in K dimensions: P(|t|² > y), the mean of |t|² over that tail, and the density."""
    z = jnp.minimum(y / 2, 700.0)
    term = jnp.exp(-z) * (2 * jnp.sqrt(z / math.pi) if K % 2 else 1.0)
    above = erfc(jnp.sqrt(z)) if K % 2 else jnp.zeros_like(z)
    for k in range(K % 2 + 2, K + 1, 2):
        above, term = above + term, term * z / (k / 2)
    return above, K * (above + term), term * K / (4 * jnp.maximum(z, 1e-300))


def sums(K: int, shells: bool, rows: Array, v: Array) -> tuple[Array, Array, Array, Array]:
    """Weighted sums over some rays: of 1, d², each state, and the flux between states."""
    signed = jnp.concatenate([rows[:K], -rows[:K][::-1]], axis=1)
    weight, *shell = (jnp.tile(row[None], 2) for row in rows[K:])
    inner, outer = shell if shells else (0.0, BEYOND)
    smallest = np.tri(K + 1, K, -1)  # state n makes the n smallest fields negative
    slope = smallest @ jnp.maximum(signed, 0) + (1 - smallest) @ jnp.maximum(-signed, 0)
    untied = slope + 1e-14 * np.arange(K + 1)[:, None]
    gap = untied[:, None] - untied[None]
    crossing = (v[None] - v[:, None])[..., None] / jnp.where(gap == 0, 1.0, gap)
    leaves = jnp.min(jnp.where(gap > 0, crossing, BEYOND), axis=1)
    enters = jnp.maximum(jnp.max(jnp.where(gap < 0, crossing, 0.0), axis=1), inner)
    last = jnp.minimum(leaves, outer)
    wins = last > enters
    start, end = _chi_squared(K, enters), _chi_squared(K, jnp.maximum(last, 0.0))
    total = jnp.sum(weight)
    if shells:
        likely = _chi_squared(K, jnp.asarray(inner))[0] - _chi_squared(K, jnp.asarray(outer))[0]
        weight = weight / jnp.maximum(likely, 1e-300)
    weight = jnp.where(wins, weight, 0.0)
    crowd = jnp.where(leaves < outer, weight * end[2], 0.0)
    successor = (gap > 0) & (crossing <= leaves[:, None] * (1 + 1e-12))
    flux = jnp.sum(jnp.where(successor, crowd[:, None] / gap, 0.0), axis=2)
    distance = jnp.sum(weight * slope * (start[1] - end[1]))
    return total, distance, jnp.sum(weight * (start[0] - end[0]), axis=1), flux


def _moments(rays: Rays, v: Array, which: Any) -> tuple[Array, Array, Array]:
    """The mean d², p, and ∂p/∂v. Memory stays that of one chunk."""
    (probe, chunks), K = which, len(v) - 1
    table = jnp.asarray(rays.table)

    def add(i: Array, before: Any) -> Any:
        found = sums(K, rays.shells, table[probe, i].astype(float), v)
        return jax.tree.map(jnp.add, before, found)

    zeros = (jnp.zeros(()), jnp.zeros(()), jnp.zeros(K + 1), jnp.zeros((K + 1, K + 1)))
    total, distance, p, flux = jax.lax.fori_loop(0, chunks, add, zeros)
    flux = flux + flux.T
    return distance / total, p / total, (flux - jnp.diag(flux.sum(axis=1))) / total


def _differenced(rays: Rays, order: int, v: Array, which: Any) -> Array:
    """A derivative of the average, from the third on by central differences.

    One ray's Hessian jumps where a state leaves its envelope, which autodiff would miss.
    """
    if order == 2:
        return _moments(rays, v, which)[2]
    count = which[1] * rays.table.shape[-1]
    step = 0.3 * count.astype(float) ** (-1 / 6) * jnp.clip(jnp.sort(v)[1], 1e-3, 1.0)
    shifted = v[None] + step * np.r_[np.eye(len(v)), -np.eye(len(v))]
    lower = jax.lax.map(lambda v: _differenced(rays, order - 1, v, which), shifted)
    return jnp.moveaxis(lower[: len(v)] - lower[len(v) :], 0, -1) / (2 * step)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _derivative(rays: Rays, order: int, v: Array, which: Any, known: list[Array]) -> Array:
    """The derivative of an order, as a function of v. The first two are `known` from one pass."""
    return known[order - 1] if order <= 2 else _differenced(rays, order, v, which)


@_derivative.defjvp
def _derivative_jvp(rays: Rays, order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, slope = (
        preserve_custom_jvp(partial(_derivative, rays, k))(*primals) for k in (order, order + 1)
    )
    return value, slope @ tangents[0]


@jax.custom_jvp
def _distance(known: Array, v: Array, p: Array) -> Array:
    return known


@_distance.defjvp
def _distance_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A pattern changes state where its cost is the same in both.
    return preserve_custom_jvp(_distance)(*primals), -primals[1] @ tangents[2]
