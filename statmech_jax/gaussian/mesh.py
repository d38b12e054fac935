"""Adaptive Gauss–Legendre panels for an average over one standard normal variable."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from statmech_jax.gaussian.breaks import REACH, Breaks

ORDER = 16
SPLITS = 120  # bisecting down to a hidden jump, or to one side of a singularity, takes about 45
NODES, WEIGHTS = legendre.leggauss(ORDER)
_TOLERANCE = 4e-15
_NEGLIGIBLE = 1e-18
_BULK = 9.0
# The rule's and the probe's share no edge, and no centre on which a symmetry could hide an error.
_EDGES = np.array([[-REACH, -9.4, -3.3, 2.9, 9.3, REACH], [-36, -9.1, -2.6, 3.7, 9.7, 36]])


def _lobatto() -> tuple[np.ndarray, np.ndarray]:
    """A second rule, with nodes so near the edges that nothing can hide there."""
    inner = legendre.Legendre.basis(ORDER - 1).deriv().roots().real
    nodes = np.concatenate([[-1 + 1e-11], inner, [1 - 1e-11]])
    return nodes, np.linalg.solve(legendre.legvander(nodes, ORDER - 1).T, 2 * np.eye(ORDER)[0])


_CHECK_NODES, _CHECK_WEIGHTS = _lobatto()


class Mesh(NamedTuple):
    """`count` panels. One of width zero adds nothing, and one of width NaN spoils the sum."""

    centre: Array
    radius: Array
    count: Array


class _State(NamedTuple):
    mesh: Mesh
    error: Array  # of each panel, relative to `scale`; above 1 until it has been looked at
    peak: Array  # of the weighted integrand in each panel, likewise
    overflows: Array
    scale: Array  # for each output, the largest mass seen in a panel


def density(z: Array) -> Array:
    """The standard normal density."""
    return jnp.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def build_mesh(
    function: Callable[[Array], Array], size: int, breaks: Breaks, probe: Array, splits: Array
) -> Mesh:
    """Panels with edges at the breaks, of which the worst is halved up to `splits` times.

    `function(z)` returns `size` numbers. Not differentiable.
    """
    edges = jnp.where(probe, _EDGES[1], _EDGES[0])
    edges = jnp.sort(jnp.concatenate([edges, jnp.where(breaks.used, breaks.z, REACH + 1)]))
    first = len(_EDGES[0]) - 1 + breaks.used.sum()
    slots = jnp.arange(2 * (len(edges) - 1) + SPLITS)
    padded = lambda a: jnp.where(slots < first, jnp.pad(a, (0, len(slots) - len(a))), 0)
    mesh = Mesh(padded(edges[1:] + edges[:-1]) / 2, padded(jnp.diff(edges)) / 2, first)

    def halve(state: _State) -> _State:
        worst = state.error.argmax()
        radius = state.mesh.radius[worst] / 2
        centres = state.mesh.centre[worst] + radius * jnp.array([-1.0, 1.0])
        z = centres[:, None] + radius * np.concatenate([NODES, _CHECK_NODES])
        values = jax.vmap(function)(z.ravel()).reshape(*z.shape, size) * density(z)[..., None]
        finite = jnp.isfinite(values)
        values = jnp.where(finite, values, 0)
        total = lambda v, *weights: radius * (v * np.concatenate(weights)[:, None]).sum(axis=1)
        scale = jnp.maximum(state.scale, total(jnp.abs(values), WEIGHTS, _CHECK_WEIGHTS).max(0))
        # An output that is nothing but rounding must not draw all the splits to itself.
        unit = jnp.maximum(scale, 1e-6 * scale.max()) + 1e-300
        error = (jnp.abs(total(values, WEIGHTS, -_CHECK_WEIGHTS)) / unit).max(axis=1)
        peak = (jnp.abs(values) / unit).max(axis=(1, 2))
        overflows = ~finite.all(axis=(1, 2)) & (jnp.abs(centres) - radius > _BULK)
        error = jnp.where(overflows & (peak > _NEGLIGIBLE), 1, jnp.minimum(error, 1))
        error = jnp.where(radius > 1e-15 * (1 + jnp.abs(centres)), error, 0)

        def put(array: Array, pair: Array) -> Array:
            new = slots == state.mesh.count
            return jnp.where(slots == worst, pair[0], jnp.where(new, pair[1], array))

        centre, radii = put(state.mesh.centre, centres), put(state.mesh.radius, jnp.full(2, radius))
        return _State(
            Mesh(centre, radii, state.mesh.count + 1),
            put(state.error, error),
            put(state.peak, peak),
            put(state.overflows, overflows),
            scale,
        )

    # The central panels come first, because they set the scale.
    unseen = jnp.where(slots < first, 2 + 2 * REACH - jnp.abs(mesh.centre), 0)
    mesh, _, peak, overflows, _ = lax.while_loop(
        lambda s: (s.error.max() > _TOLERANCE) & (s.mesh.count < 2 * first + splits),
        halve,
        _State(mesh, unseen, jnp.zeros(len(slots)), slots < 0, jnp.zeros(size)),
    )
    # Far out a formula may overflow, which is harmless only where it has no weight.
    idle = (jnp.abs(mesh.centre) - mesh.radius > _BULK) & (peak <= _NEGLIGIBLE)
    radius = jnp.where(idle, 0, jnp.where(overflows, jnp.nan, mesh.radius))
    return mesh._replace(radius=radius)
