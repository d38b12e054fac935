"""Functions of the local field y, stored at points y = centre + width sinh u with even steps in u.

They bend over a short distance, such as T, and are nearly polynomials elsewhere. Nothing here is
differentiated: `recursion` gets the derivatives from the heat equation.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

STENCIL = 16  # points of an interpolation
BELOW = STENCIL // 2 - 1  # of those, how many lie below its cell
WIDTH_OF_A_BEND = 1.7  # over the spread of the third derivative: the distance to tanh's first pole
ZOOMS, SAMPLES, ZOOM_RANGE = 4, 256, 12  # of the search for a bend; its range is in widths
SMOOTH = 1e-12  # a third difference, relative to the function, that is rounding

_OFFSETS = np.arange(STENCIL) - BELOW
_BARYCENTRIC = np.array([(-1) ** i * math.comb(STENCIL - 1, i) for i in range(STENCIL)], float)


class Bend(NamedTuple):
    """Where a function bends, and over what distance."""

    centre: Array
    width: Array

    @staticmethod
    def of(y: Array, weight: Array) -> "Bend":
        """The bend that has the positive `weight` at each `y`."""
        weight /= weight.sum()
        centre = weight @ y
        return Bend(centre, WIDTH_OF_A_BEND * jnp.sqrt(weight @ (y - centre) ** 2))

    def stretch(self, y: Array) -> Array:
        """u at `y`."""
        x = (y - self.centre) / self.width
        return jnp.sign(x) * jnp.log(abs(x) + jnp.sqrt(1 + x * x))  # several times arcsinh's speed

    def at(self, u: Array) -> tuple[Array, Array]:
        """y and dy/du at `u`."""
        up = jnp.exp(u)
        return self.centre + self.width * (up - 1 / up) / 2, self.width * (up + 1 / up) / 2


def find_bend(function: Callable[[Array], Array], reach: Array) -> Bend:
    """The bend of a function within `reach` of 0, by its third derivative on shrinking ranges."""

    def zoom(_: Array, bend: Bend) -> Bend:
        span = ZOOM_RANGE * bend.width
        low, high = jnp.maximum(bend.centre - span, -reach), jnp.minimum(bend.centre + span, reach)
        y = jnp.linspace(low, high, SAMPLES)
        values = function(y)
        floor = SMOOTH * (1 + abs(values).max())
        return Bend.of((y[1:-2] + y[2:-1]) / 2, jnp.diff(values, 3) ** 2 + floor**2)

    return jax.lax.fori_loop(0, ZOOMS, zoom, Bend(0 * reach, reach))


class Grid(NamedTuple):
    """The points, with `first` and `step` in u. A function is constant beyond the last ones."""

    bend: Bend
    first: Array
    step: Array
    y: Array
    spacing: Array

    @staticmethod
    def around(bend: Bend, reach: Array, points: int) -> "Grid":
        """The grid from `-reach` to `reach`."""
        first, last = bend.stretch(-reach), bend.stretch(reach)
        step = (last - first) / (points - 1)
        y, slope = bend.at(first + step * np.arange(points))
        return Grid(bend, first, step, y, step * slope)

    def slope(self, values: Array) -> Array:
        """The derivative in y, along the last axis."""
        return values @ _differences(len(self.y)).T / self.spacing

    def stencils(self, y: Array) -> tuple[Array, Array]:
        """The cell of each `y`, and the weights of the points around it in an interpolation."""
        place = jnp.clip((self.bend.stretch(y) - self.first) / self.step, 0, len(self.y) - 1)
        cell = jnp.floor(jnp.nan_to_num(place))
        terms = _BARYCENTRIC / (jnp.maximum(place - cell, 1e-30)[..., None] - _OFFSETS)
        return cell.astype(np.int32), terms / terms.sum(-1, keepdims=True)

    def interpolate(self, values: Array, cell: Array, weights: Array) -> Array:
        """`values` at the places of some `stencils`."""
        around = values[_neighbours(len(self.y))]
        return (around.at[cell].get(mode="promise_in_bounds") * weights).sum(-1)

    def collect(self, cell: Array, weights: Array) -> Array:
        """For each row of `stencils`, the sum of their weights at each point."""
        rows, padded = len(cell), len(self.y) + STENCIL
        starts = cell + padded * np.arange(rows, dtype=np.int32)[:, None]
        sums = jax.lax.scatter_add(
            jnp.zeros(rows * padded),
            starts.reshape(-1, 1),
            weights.reshape(-1, STENCIL),
            jax.lax.ScatterDimensionNumbers((1,), (), (0,)),  # far faster than entry by entry
            mode="promise_in_bounds",
        ).reshape(rows, padded)
        below, inside, above = jnp.split(sums, [BELOW + 1, BELOW + len(self.y) - 1], 1)
        return jnp.hstack([below.sum(1, keepdims=True), inside, above.sum(1, keepdims=True)])


def _neighbours(points: int, offsets: ArrayLike = _OFFSETS) -> np.ndarray:
    return np.clip(np.arange(points)[:, None] + np.asarray(offsets), 0, points - 1)


@cache
def _differences(points: int) -> np.ndarray:
    """The matrix of central differences, of the interpolation's order."""
    half, matrix = STENCIL // 2, np.zeros((points, points))
    for j in range(1, half + 1):
        weight = (-1) ** (j + 1) * math.comb(2 * half, half + j) / math.comb(2 * half, half) / j
        for side in (-1, 1):
            matrix[np.arange(points), _neighbours(points, side * j)[:, 0]] += side * weight
    return matrix
