"""Whether a grid can see all of an integrand of a vector, from bounds.

Two grids agree, and are both wrong, if a peak lies between the nodes of both. But then the
integrand is unbounded, or far larger than at any node, on the polydisc around some cell.
"""

from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.enclosure import Bounds
from statmech_jax.gaussian.estimates import Disc
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.normal import BULK

_CHUNK = 128
_TAME = 1e4  # a bound over the largest value, both with the density
_FAR = np.geomspace(BULK, 1e4, 50)


def is_visible(f: Integrand, normal: Normal, closed: Closed, spacings: Array) -> Array:
    """Whether nodes at these distances along the axes see a good part of any peak in the bulk."""
    spacings = jnp.where(normal.variances > 0, spacings, 2 * BULK)
    counts = jnp.ceil(BULK / spacings).astype(np.int32)[:, None]
    strides, radius = jnp.cumprod(counts, axis=0) // counts, BULK / counts

    def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, *tops = state
        z = (2 * ((_CHUNK * i + np.arange(_CHUNK)) // strides % counts) + 1) * radius - BULK
        found = _on_polydiscs(f, normal, closed, z, radius)
        squares = (jnp.maximum(abs(z) - radius, 0) ** 2).sum(axis=0)
        # Where a formula overflows, the sums either show it or have no weight.
        counted = jnp.isfinite(found.centre) & (squares < BULK**2)
        top = lambda a: jnp.where(counted, a * jnp.exp(-squares / 2), 0).max(axis=1)
        most = jnp.nan_to_num(found.radius, nan=jnp.inf, posinf=jnp.inf)
        seen = abs(found.centre) + found.rounding
        return i + 1, jnp.maximum(tops[0], top(seen)), jnp.maximum(tops[1], top(most))

    zero = jnp.zeros(f.outputs)
    goes_on = lambda state: (_CHUNK * state[0] < counts.prod()) & (state[2] < jnp.inf).all()
    _, seen, most = lax.while_loop(goes_on, add, (jnp.array(0), zero, zero))
    return (most <= _TAME * seen).all()


def has_far_weight(f: Integrand, normal: Normal, closed: Closed) -> Array:
    """Whether the integrand outgrows the density somewhere beyond the bulk, on one of some rays."""
    if not f.enclosure.grows:
        return jnp.array(False)
    rays = np.array([ray for ray in product((-1, 0, 1), repeat=len(normal.mean)) if any(ray)])
    z = (rays / np.linalg.norm(rays, axis=1, keepdims=True)).T[..., None] * _FAR
    found = _on_polydiscs(f, normal, closed, z.reshape(len(z), -1), np.zeros((len(z), 1)))
    weights = found.logarithm.reshape(-1, len(_FAR)) - _FAR**2 / 2
    return (jnp.diff(jnp.where(jnp.isfinite(weights), weights, jnp.nan)) > 0).any()


def _on_polydiscs(f: Integrand, normal: Normal, closed: Closed, z: Any, radius: Any) -> Bounds:
    x, spread = normal.mean[:, None] + normal.root @ z, abs(normal.root) @ radius
    disc = Disc(x, spread, 0 * spread, spread, jnp.zeros(1))
    parts = f.enclosure.bounds([value[:, None] for value in closed], disc)
    return jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
