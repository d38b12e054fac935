"""Adaptive Gauss–Legendre panels for an average over one standard normal variable."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from statmech_jax.gaussian.breaks import Breaks
from statmech_jax.gaussian.stencil import misfit

ORDER = 16
_SPLITS = 110  # bisecting down to a hidden jump, or to one side of a singularity, takes about 45
NODES, WEIGHTS = legendre.leggauss(ORDER)
_TOLERANCE = 4e-15
_NEGLIGIBLE = 1e-18
_BULK = 9.0
_BESIDE = np.array([1e-3, 1e-5])  # in radii from an edge: between it and the first node
# For the rule and its probe, which share no edge and no centre on which a symmetry could hide an
# error; and for a first guess, which is used as it is.
_EDGES = np.array(
    [
        [-9.4, -3.3, 2.9, 9.3, np.inf],
        [-9.1, -2.6, 3.7, 9.7, np.inf],
        [-5.6, -2.7, 0.0, 2.7, 5.6],
    ]
)
_PROBE_REACH = 0.96  # of the rule's, so that weight which is cut off shows


def _lobatto() -> tuple[np.ndarray, np.ndarray]:
    """A second rule, with nodes at the centre and so near the edges that no jump can hide."""
    inner = legendre.Legendre.basis(ORDER).deriv().roots().real
    nodes = np.concatenate([[-1 + 1e-11], inner, [1 - 1e-11]])
    return nodes, np.linalg.solve(legendre.legvander(nodes, ORDER).T, 2 * np.eye(ORDER + 1)[0])


def _check() -> tuple[np.ndarray, np.ndarray]:
    """The gap between the rules, and a misfit beside each edge, on which a peak may be zero."""
    nodes, weights = _lobatto()
    both, beside = np.concatenate([NODES, nodes]), np.outer(1 - _BESIDE, [-1, 1]).ravel()
    misfits = misfit(both, beside, np.full(len(beside), _BESIDE[0]))
    difference = np.concatenate([WEIGHTS, -weights, 0 * beside]) + misfits
    return np.concatenate([both, beside]), difference


_CHECK_NODES, _CHECK_WEIGHTS = _check()  # Gauss's nodes come first, and the sum is its error


class Mesh(NamedTuple):
    """Panels, of which the first `used` count. A width of 0 adds nothing, and NaN spoils all."""

    centre: Array
    radius: Array
    used: Array


def build_mesh(
    weighted: Callable[[Array], Array], breaks: Breaks, reach: float, level: Array, probe: Array
) -> Mesh:
    """Panels with edges at the breaks, of which the worst is halved until all are resolved.

    `weighted(z)` is a vector of functions times the density. At level 0 the rule takes its first
    guess unseen. The probe is always allowed more splits than the rule. Not differentiable.
    """
    size = jax.eval_shape(weighted, 0.0).size
    guess = (level == 0) & ~probe
    splits = jnp.where(level > 0, _SPLITS, 0) + probe * (_SPLITS // 4)
    ends = np.outer([reach, _PROBE_REACH * reach, _BULK], [-1, 1])
    edges = jnp.asarray(np.hstack([ends, _EDGES]))[jnp.where(guess, 2, probe)]
    used = breaks.used & (~guess | (jnp.abs(breaks.z) < _BULK))
    edges = jnp.sort(jnp.concatenate([edges, jnp.where(used, breaks.z, jnp.inf)]))
    first = jnp.isfinite(edges).sum() - 1
    centre, radius = (edges[1:] + edges[:-1]) / 2, jnp.diff(edges) / 2
    # Above any real error, and highest at the centre, which sets the scale.
    unseen = jnp.where(guess, 0, 2 + reach - jnp.abs(centre))
    # A row for each panel: its centre, radius and error, and the factor of its final radius.
    table = jnp.stack([centre, radius, unseen, jnp.ones_like(centre)], axis=1)
    table = jnp.where(jnp.arange(len(table))[:, None] < first, table, 0)
    table = jnp.pad(table, ((0, len(table) + _SPLITS + _SPLITS // 4), (0, 0)))

    def halve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        table, count, worst, scale = state
        radius = table[worst, 1] / 2
        centres = table[worst, 0] + radius * np.array([-1.0, 1.0])
        z = centres[:, None] + radius * _CHECK_NODES
        values = jax.vmap(weighted)(z.ravel()).reshape(*z.shape, size)
        finite = jnp.isfinite(values)
        values = jnp.where(finite, values, 0)
        total = lambda v, weights: radius * (v * weights[:, None]).sum(axis=1)
        mass = total(jnp.abs(values), np.abs(_CHECK_WEIGHTS))
        scale = jnp.maximum(scale, jnp.maximum(*mass))
        # An output that is nothing but rounding must not draw all the splits to itself.
        unit = jnp.maximum(scale, 1e-6 * scale.max()) + 1e-300
        error = (jnp.abs(total(values, _CHECK_WEIGHTS)) / unit).max(axis=1)
        # Far out a formula may overflow, which is harmless only where it has no weight.
        far = jnp.abs(centres) - radius > _BULK
        idle = far & (mass <= _NEGLIGIBLE * radius * unit).all(axis=1)
        spoilt = far & ~idle & ~finite.all(axis=(1, 2))
        divisible = radius > 1e-15 * (1 + jnp.abs(centres))
        error = jnp.where(divisible, jnp.where(spoilt, 1, jnp.minimum(error, 1)), 0)
        factor = jnp.where(spoilt, jnp.nan, ~idle)
        halves = jnp.stack([centres, jnp.full(2, radius), error, factor], axis=1)
        table = table.at[jnp.stack([worst, count])].set(halves)
        return table, count + 1, table[:, 2].argmax(), scale

    table, count, _, _ = lax.while_loop(
        lambda s: (s[0][s[2], 2] > _TOLERANCE) & (s[1] < 2 * first + splits),
        halve,
        (table, first, table[:, 2].argmax(), jnp.zeros(size)),
    )
    return Mesh(table[:, 0], table[:, 1] * table[:, 3], count)
