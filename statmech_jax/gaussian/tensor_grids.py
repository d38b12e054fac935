"""Sums over products of Gauss–Hermite rules, of which a traced index picks one.

Each level has a grid, and a finer one that reaches further as its probe. All go through one loop,
so they compile once. Nodes outside a ball are left out.
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import hermeval

from statmech_jax._jax.batches import zeros_unless
from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.rules import Nodes, hermite

# By dimension, the nodes along an axis before any are left out: a rule, its probe, the next rule.
_SIZES = {
    2: (16, 32, 192, 256, 512, 704),
    3: (16, 24, 72, 104, 200, 264),
    4: (12, 16, 28, 40, 64, 88, 128, 170),
}
SPACINGS = {dim: math.pi / np.sqrt(sizes) for dim, sizes in _SIZES.items()}
_RADII = np.array([8.5, 9.0, 9.0, 9.5, 9.5, 10.0, 9.5, 10.0])
_TILE = {2: 16, 3: 8, 4: 4}  # nodes along an edge: enough to outweigh a turn of the loop
# From this size on the trapezoid rule of the same spacing does as well, and has exact weights.
_EVEN_FROM = 64
_TERMS = 7  # of the series for a negative variance
_CHUNK = 128
_THIN_SIZES, _THIN_GRIDS = (6, 8), 4  # the nodes along a thin axis, on the first few grids
THIN_SPACING = math.pi / math.sqrt(_THIN_SIZES[0])
_THIN = 2e-3  # a variance, over the largest


class _Tables(NamedTuple):
    nodes: np.ndarray  # a row for each stretch of an axis that a tile spans
    weights: np.ndarray
    first_row: np.ndarray  # of each grid
    tiles: np.ndarray  # for each tile, its row along each axis
    first_tile: np.ndarray


def over_tiles(tile: Callable[..., Any], normal: Normal, grid: Array) -> Any:
    """The sum of `tile(x, the nodes of each axis, their weights)`, with the points of x last."""
    nodes, weights, _, tiles, first = map(jnp.asarray, _tables(len(normal.mean)))

    def term(i: Array) -> Any:
        z = nodes[tiles[i]]
        return tile(_places(normal, jnp.meshgrid(*z, indexing="ij")), z, weights[tiles[i]])

    return _sum(term, first[grid], first[grid + 1])


def thin_axes(normal: Normal, grid: Array) -> Array:
    """Those that get few nodes from `over_chunks`, although they have some variance."""
    return (normal.variances < _THIN * normal.variances.max()) & (grid < _THIN_GRIDS)


def over_chunks(chunk: Callable[..., Any], normal: Normal, grid: Array) -> Any:
    """The sum of `chunk(x, weights, squared distances)`, with few nodes along narrow axes."""
    tables = _tables(len(normal.mean))
    small = [*map(hermite, (*_THIN_SIZES, 1)), _for_negative_variance()]
    rules = [(tables.nodes, tables.weights), *small]
    nodes, weights = (
        jnp.asarray(np.concatenate(part, axis=None)) for part in zip(*rules, strict=True)
    )
    offsets = tables.first_row * tables.nodes.shape[1]
    offsets = jnp.asarray(np.append(offsets, offsets[-1] + np.cumsum([len(z) for z, _ in small])))
    thin, _, null, negative = len(tables.first_row) - 1 + np.arange(len(small))
    rule = jnp.where(thin_axes(normal, grid), thin + grid % 2, grid)
    rule = jnp.where(normal.variances == 0, null, jnp.where(normal.variances < 0, negative, rule))
    first, counts = offsets[rule], offsets[rule + 1] - offsets[rule]
    strides = jnp.cumprod(counts) // counts

    def term(i: Array) -> Any:
        node = _CHUNK * i + np.arange(_CHUNK)
        index = first[:, None] + node // strides[:, None] % counts[:, None]
        z, w = nodes[index], weights[index].prod(axis=0) * (node < counts.prod())
        squares = (z * z).sum(axis=0)
        is_inside = squares.min() < jnp.asarray(_RADII)[grid] ** 2
        return zeros_unless(is_inside, lambda: chunk(_places(normal, z), w, squares))

    return _sum(term, 0 * first[0], -(-counts.prod() // _CHUNK))


def _for_negative_variance() -> Nodes:
    """A rule that continues an average to the variance −1, by the series of exp(−∂²)."""
    z, w = hermite(2 * _TERMS + 2)
    series = [[(-1) ** j / math.factorial(j), 0] for j in range(_TERMS)]
    return z, w * hermeval(z, np.ravel(series))


def _places(normal: Normal, z: Any) -> Array:
    root = normal.root
    return sum((root[:, a, None] * u.ravel() for a, u in enumerate(z)), normal.mean[:, None])


def _sum(term: Callable[[Array], Any], first: Array, stop: Array) -> Any:
    once = jax.jit(term)
    zero = jax.tree.map(jnp.zeros_like, once.eval_shape(first))
    return lax.fori_loop(first, stop, lambda i, total: jax.tree.map(jnp.add, total, once(i)), zero)


def _axis(size: int, radius: float, edge: int) -> Nodes:
    """A rule on one axis, in whole tiles."""
    if size < _EVEN_FROM:
        return hermite(size)
    step = math.pi / math.sqrt(size)
    count = edge * math.ceil(2 * radius / step / edge)
    z = step * (np.arange(count) - (count - 1) / 2)
    return z.astype(float), step * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


@cache
def _tables(dim: int) -> _Tables:
    nodes, weights, tiles, edge = [], [], [], _TILE[dim]
    for size, radius in zip(_SIZES[dim], _RADII, strict=False):
        z, w = (a.reshape(-1, edge) for a in _axis(size, radius, edge))
        nearest = reduce(np.add.outer, [(z**2).min(axis=1)] * dim)
        inside = np.argwhere(nearest < radius**2)
        # The lightest come first, so that the sum rounds less.
        tiles.append(sum(map(len, nodes)) + inside[np.argsort(-nearest[*inside.T])])
        nodes.append(z)
        weights.append(w)
    first_row, first_tile = (np.cumsum([0, *map(len, parts)]) for parts in (nodes, tiles))
    rows = np.concatenate(tiles).astype(np.uint8)
    return _Tables(np.concatenate(nodes), np.concatenate(weights), first_row, rows, first_tile)
