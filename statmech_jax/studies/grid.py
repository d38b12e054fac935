"""The outer product of a sweep, and the rectangular chunks in which it is computed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from statmech_jax._jax.arrays import is_traced
from statmech_jax.core.controls import complete
from statmech_jax.core.model import Model

if TYPE_CHECKING:
    import xarray

Arrays = dict[str, np.ndarray]
Chunk = tuple[int, ...]
"""A chunk's position among the chunks."""


@dataclass(frozen=True, eq=False)
class Grid:
    """Every control of a sweep.

    Attributes:
        values: By name. The first axis of a swept control runs along the grid.
        axes: The swept controls, in the order of the grid's axes.
    """

    values: Arrays
    axes: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values of each swept control."""
        return tuple(len(self.values[name]) for name in self.axes)

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    def at(self, index: tuple[Any, ...]) -> Arrays:
        """The controls at the points that one integer array for each axis picks."""
        swept = {n: self.values[n][i] for n, i in zip(self.axes, index, strict=True)}
        return self.values | swept

    def coordinates(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """The controls with the names of their dimensions, as xarray takes them."""
        labelled = {}
        for name, value in self.values.items():
            along = (name,) if name in self.axes else ()
            labelled[name] = (along + own_dimensions(name, value.ndim - len(along)), value)
        return labelled

    def labels(self) -> "xarray.Coordinates":
        """`coordinates` with their indexes. Only an axis too long to hold twice is not copied."""
        import pandas
        import xarray

        labelled: dict[str, Any] = {}
        for name, (dimensions, value) in self.coordinates().items():
            own = value if value.size > 2**20 else value.copy()
            is_axis = dimensions == (name,)
            labelled[name] = (dimensions, pandas.Index(own, copy=False) if is_axis else own)
        return xarray.Coordinates(labelled)


def make_grid(model: Model, controls: Mapping[str, Any]) -> Grid:
    """The checked grid of `controls`, of which each is one value or a list of values."""
    if not isinstance(controls, Mapping):
        raise TypeError(
            f"grid = {controls!r} must map controls to values, as in {{'T': [0.5, 1.0], 'h': 0.1}}."
        )
    if is_traced(dict(controls)):
        raise TypeError("sweep cannot run under jit, grad or vmap: use sm.solve there.")
    values = complete(model, controls)
    axes = []
    for name in {**controls, **values}:
        shape, own = values[name].shape, model.controls[name].dims
        if shape != own and shape[1:] != own:
            each = f"an array of shape {own}" if own else "a number"
            raise ValueError(
                f"{name} has shape {shape}, but must be {each} or a list of them: sweep forms "
                "the outer product itself. For other sets of points, use sm.solve."
            )
        if shape != own:
            axes.append(name)
    return Grid(values, tuple(axes))


def own_dimensions(name: str, count: int) -> tuple[str, ...]:
    """The names of the axes of an array-valued quantity."""
    return tuple(f"{name}_{axis}" for axis in range(count))


@dataclass(frozen=True)
class Tiling:
    """A grid of `shape` cut into chunks of shape `tile`."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], points: int) -> "Tiling":
        """Chunks of at most `points` points, of even sizes, as long as can be in the last axes."""
        tile = []
        for length in reversed(shape):
            pieces = max(1, math.ceil(length / points))
            tile.append(max(1, math.ceil(length / pieces)))
            points = points // tile[-1] if pieces == 1 else 1
        return cls(shape, tuple(reversed(tile)))

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(math.ceil(n / t) for n, t in zip(self.shape, self.tile, strict=True))

    def __iter__(self) -> Iterator[Chunk]:
        return product(*map(range, self.counts))

    def region(self, chunk: Chunk) -> tuple[slice, ...]:
        """The part of the grid that a chunk covers."""
        ends = zip(chunk, self.tile, self.shape, strict=True)
        return tuple(slice(i * t, min((i + 1) * t, n)) for i, t, n in ends)

    def index(self, chunk: Chunk) -> tuple[np.ndarray, ...]:
        """`region` as integer arrays that broadcast against each other."""
        return np.ix_(*(np.arange(part.start, part.stop) for part in self.region(chunk)))
