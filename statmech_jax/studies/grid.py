"""The outer product of a sweep, and the rectangular chunks in which it is computed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import TYPE_CHECKING, Any

import numpy as np

from statmech_jax._jax.arrays import is_traced
from statmech_jax.core.alignment.align import align
from statmech_jax.core.controls import as_float, every_control, loaded
from statmech_jax.core.labels import Argument, Labels, columns, is_labelled, own_dimensions
from statmech_jax.core.model import Model, require_autonomous
from statmech_jax.core.names import respelt
from statmech_jax.core.problem import Problem
from statmech_jax.core.retracing import trace

if TYPE_CHECKING:
    import xarray

Arrays = dict[str, np.ndarray]
Chunk = tuple[int, ...]
"""A chunk's position among the chunks."""


@dataclass(frozen=True, eq=False)
class Grid:
    """Every control of a sweep.

    Attributes:
        values: By name. The first axes of a swept control run along the grid.
        axes: The names of the grid's axes. That of a list is the name of its control.
        along: The axes of each swept control.
        given: The labels that came with the controls.
    """

    values: Arrays
    axes: tuple[str, ...]
    along: dict[str, tuple[str, ...]]
    given: Labels | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        pairs = (zip(axes, self.values[n].shape, strict=False) for n, axes in self.along.items())
        lengths = dict(chain.from_iterable(pairs))
        return tuple(lengths[axis] for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of points."""
        return math.prod(self.shape)

    def at(self, index: tuple[Any, ...]) -> Arrays:
        """The controls at the points that one integer array for each axis picks."""
        picks = dict(zip(self.axes, index, strict=True))
        swept = {n: self.values[n][*map(picks.get, axes)] for n, axes in self.along.items()}
        return self.values | swept

    def coordinates(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """The controls with the names of their dimensions, as xarray takes them."""
        labelled = {}
        for name, value in self.values.items():
            along = self.along.get(name, ())
            labelled[name] = (along + own_dimensions(name, value.ndim - len(along)), value)
        return labelled

    def labels(self) -> "xarray.Coordinates":
        """`coordinates` with their indexes, and the labels `given`.

        Only an axis too long to hold twice is not copied.
        """
        import pandas
        import xarray

        labelled: dict[str, Any] = {}
        for name, (dimensions, value) in self.coordinates().items():
            own = value if value.size > 2**20 else value.copy()
            is_axis = dimensions == (name,)
            labelled[name] = (dimensions, pandas.Index(own, copy=False) if is_axis else own)
        if self.given is None:
            return xarray.Coordinates(labelled)
        given = self.given.coords
        for name, dims in self.given.own.items():
            for dim, usual in zip(dims, own_dimensions(name, len(dims)), strict=True):
                if dim in given.coords:
                    labelled.setdefault(dim, (usual, given[dim].values))
        given = given.drop_dims([dim for dim in given.dims if dim not in self.axes])
        return given.assign_coords({n: v for n, v in labelled.items() if n not in given}).coords

    def starts(self, problem: Problem, initial: Mapping[str, Any]) -> Arrays:
        """`initial=` as arrays that broadcast with the grid as they did by their labels."""
        return {
            name: self._start(Argument(name, _as_given(name, value), problem.dims.get(name, ())))
            for name, value in respelt(initial, problem.state).items()
        }

    def _start(self, argument: Argument) -> np.ndarray:
        key = f"initial {argument.quantity}"
        if not is_labelled(argument.value):
            return as_float(key, argument.value)
        coords = self.labels().to_dataset()
        zeros = lambda line: line.copy(data=np.zeros(line.shape))
        lines = {f"the grid's {a}": Argument(a, zeros(coords[a]), ()) for a in self.axes}
        own = self.given.coords if self.given else coords
        for dim in (dim for dim in own.indexes if dim in own.dims and dim not in self.axes):
            lines[f"the grid's {dim}"] = Argument(str(dim), zeros(own[dim]), own[dim].shape)
        values, dims, labels = align(lines | {key: argument})
        if labels is None or key not in dims:
            return values[key]
        if foreign := [dim for dim in dims[key] if dim not in self.axes]:
            if len(foreign) == len(dims[key]):
                return as_float(key, argument.value)
            raise ValueError(
                f"{key} has the dimension {foreign[0]!r}, but the grid has only {self.axes}. "
                "Select one entry along it, or rename it."
            )
        places = [[*labels.sizes].index(axis) - len(labels.sizes) for axis in self.axes]
        own_axes = range(-len(argument.own), 0)
        extra = range(values[key].ndim - len(places) - len(own_axes))
        return values[key].transpose(*extra, *(p - len(own_axes) for p in places), *own_axes)


def make_grid(model: Model, controls: Mapping[str, Any]) -> Grid:
    """The checked grid of `controls`: each list is an axis, and so is each labelled dimension."""
    require_autonomous(model)
    is_table, controls = not isinstance(controls, Mapping), columns(controls, model.controls)
    if not isinstance(controls, Mapping):
        raise TypeError(
            f"grid = {controls!r} must map controls to values, as in {{'T': [0.5, 1.0], 'h': 0.1}}."
        )
    if is_traced(dict(controls)):
        raise TypeError("sweep cannot run under jit, grad or vmap: use sm.solve there.")
    arguments = {
        n: Argument(n, v if is_table else _as_given(n, v), model.controls[n].dims, broadcasts=False)
        for n, v in every_control(model, controls).items()
    }
    values, along, labels = align(arguments)
    sizes = labels.sizes if labels else {}
    for name, (_, _, own, *_) in arguments.items():
        shape, dims = values[name].shape, along.get(name)
        if dims and len(shape) == len(sizes) + len(own):
            values[name] = values[name].reshape(*(sizes[dim] for dim in dims), *own)
        elif shape != own and (dims or shape[1:] != own):
            each = f"an array of shape {own}" if own else "a number"
            raise ValueError(
                f"{name} has shape {shape}, but must be {each} or a list of them: sweep forms "
                "the outer product itself. For other sets of points, use sm.solve."
            )
        elif shape != own:
            if name in sizes:
                raise ValueError(
                    f"{name} is a list, but another control has a dimension {name!r} with other "
                    f"labels. Give {name} as that coordinate, or rename the dimension."
                )
            along[name] = (name,)
    along = {name: along[name] for name in arguments if name in along}
    axes = tuple(dict.fromkeys(chain.from_iterable(along.values())))
    for name, dims in along.items():
        order = sorted(range(len(dims)), key=lambda i, dims=dims: axes.index(dims[i]))
        values[name] = np.moveaxis(values[name], order, range(len(dims)))
        along[name] = tuple(dims[i] for i in order)
    grid = Grid({name: values[name] for name in model.controls}, axes, along)
    return _with_labels(grid, labels, trace(model)[0]) if labels else grid


def _as_given(name: str, value: Any) -> Any:
    """`value`, but a list if it has a first axis with neither a name nor labels of its own."""
    if isinstance(value, loaded("xarray", "DataArray")):
        return value.values if value.dims == ("dim_0",) and not value.coords else value
    is_pandas = isinstance(value, loaded("pandas", "Series", "DataFrame"))
    if is_pandas and value.index.name is None and value.index.dtype.kind == "i":
        return value.to_numpy() if value.ndim == 1 else value.rename_axis(index=name)
    return value


def _with_labels(grid: Grid, labels: Labels, problem: Problem) -> Grid:
    from xarray import Variable

    from statmech_jax.core.dataset import beside

    controls = {name: Variable(*coordinate) for name, coordinate in grid.coordinates().items()}
    results = (*problem.results, "free_energy", "status", "error")
    coords, renamed = beside(labels.coords, labels.sizes, controls, results)

    def rename(dims: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed.get(dim, dim) for dim in dims)

    along = {name: rename(dims) for name, dims in grid.along.items()}
    own = {name: rename(dims) for name, dims in labels.own.items()}
    return Grid(grid.values, rename(grid.axes), along, replace(labels, coords=coords, own=own))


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
