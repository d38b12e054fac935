"""On which dimension an axis lies that does not say so: one of pandas, or a bare line of values."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray
from xarray import DataArray

from statmech_jax.core.alignment.indexes import listed, same_labels
from statmech_jax.core.names import spelt

Arrays = dict[str, DataArray]
Dimensions = dict[Any, pd.Index]

UNNAMED = ("index", "columns")
"""The dimensions of those axes of pandas that have no name. They are known by their labels."""


def as_data_array(labelled: Any, values: np.ndarray) -> DataArray:
    """`values` with the labels of an array of xarray or pandas. A MultiIndex is one dimension."""
    if isinstance(labelled, DataArray | xarray.Variable):
        return DataArray(labelled).copy(deep=False, data=values)
    array = DataArray(values, dims=UNNAMED[: values.ndim])
    for index, dim in zip(labelled.axes, UNNAMED, strict=False):
        name = dim if index.name is None or index.name in array.dims else str(index.name)
        array = with_index(array.rename({dim: name}), name, index)
    return array


def with_index(array: DataArray, dim: Any, index: pd.Index) -> DataArray:
    """`array` with the labels `index` along `dim`, in place of any that it has."""
    if dim in array.indexes:
        array = array.drop_vars(array.xindexes.get_all_coords(dim))
    if isinstance(index, pd.MultiIndex):
        return array.assign_coords(xarray.Coordinates.from_pandas_multiindex(index, dim))
    return array.assign_coords({dim: index.rename(dim)})


def dimensions(arrays: Arrays) -> Dimensions:
    """The labels of each dimension in the first array that has any, or else its positions."""
    found = {dim: pd.RangeIndex(n) for a in arrays.values() for dim, n in a.sizes.items()}
    backwards = reversed(arrays.values())
    return found | {d: a.get_index(d) for a in backwards for d in a.dims if d in a.indexes}


def levels(known: Dimensions) -> dict[Any, Any]:
    """The dimension of each level of a MultiIndex."""
    return {name: dim for dim, index in known.items() if index.nlevels > 1 for name in index.names}


def with_names(arrays: Arrays) -> Arrays:
    """The arrays, with each unnamed axis on the dimension that has its labels."""
    settled: Arrays = {}
    is_named = lambda array: [dim not in UNNAMED for dim in array.dims]
    precedence = lambda array: (not all(is_named(array)), not any(is_named(array)), -array.ndim)
    for key, array in sorted(arrays.items(), key=lambda item: precedence(item[1])):
        known = dimensions(settled)
        named = _named(key, array, settled)
        indexes = [named.get_index(dim) for dim in named.dims]
        names = {*named.dims, *(name for index in indexes for name in index.names)}
        if not known or not named.ndim or any(is_named(named)) or names & set(known):
            settled[key] = named
        else:
            others = "; ".join(f"{dim!r} has {listed(labels)}" for dim, labels in known.items())
            raise ValueError(
                f"{key} has an unnamed index with the labels {listed(indexes[0])}, and no "
                f"dimension has the same: {others}. Name it with .rename_axis(), or pass .values "
                "to go by position."
            )
    return {key: settled[key] for key in arrays}


def along_itself(
    key: str, index: pd.Index, known: Dimensions, made: Dimensions
) -> DataArray | None:
    """The positions of the values of an Index, which are also its labels, if it has a dimension.

    Of the `known` dimensions, some were `made` by another Index alone.
    """
    dim, is_usable = index.name, index.is_unique and not set(known) & set(UNNAMED)
    positions = lambda dim: DataArray(np.arange(len(index)), dims=[dim])
    if dim in known or dim in levels(known):
        # 1 / index keeps the name of the index, but is not its labels.
        if spelt(dim, [key]) != key and not (dim in known and same_labels(index, known[dim])):
            return positions(levels(known).get(dim, dim))
    elif dim is not None and is_usable:
        if twins := [other for other, labels in made.items() if len(labels) == len(index)]:
            warnings.warn(
                f"{key} and {twins[0]!r} are each an Index of the same length, and are paired by "
                "position. Pass .values to say so, or .to_series() for every combination.",
                stacklevel=2,
            )
            return positions(twins[0])
        dim = str(dim)
    elif found := _matches(index, known):
        if len(found) > 1:
            raise _undecided(key, found)
        dim = found[0]
    else:
        return None
    return with_index(positions(dim), dim, index)


def as_coordinate(key: str, values: np.ndarray, known: Dimensions) -> DataArray | None:
    """The positions of plain values, if they are the labels of the dimension of their name."""
    dim = spelt(key, [dim for dim in known if isinstance(dim, str)])
    if dim not in known or not values.size == len(known[dim]) == max(values.shape, default=0):
        return None
    index = pd.Index(values.ravel())
    return (
        along_itself(key, index.rename(dim), known, {}) if same_labels(index, known[dim]) else None
    )


def _named(key: str, array: DataArray, settled: Arrays) -> DataArray:
    known, names = dimensions(settled), {}
    unnamed = [dim for dim in array.dims if dim in UNNAMED]
    for dim in unnamed:
        taken = [*names.values(), *(d for d in array.dims if d not in unnamed)]
        found = [d for d in _matches(array.get_index(dim), known) if d not in taken]
        # Two tables with the same labels both ways can only lie as they are.
        lies_so = array.ndim > 1 and any(other.dims == (*found,) for other in settled.values())
        if len(found) > 1 and not lies_so:
            raise _undecided(key, found)
        if found:
            names[dim] = found[0]
    if left := [dim for dim in unnamed if dim not in names and dim in names.values()]:
        names[left[0]] = next(dim for dim in UNNAMED if dim != left[0])
    return array.rename(names)


def _matches(index: pd.Index, known: Dimensions) -> list[Any]:
    """The dimensions that have the levels of a MultiIndex, or else the same labels."""
    stacked = [dim for dim, other in known.items() if set(other.names) == set(index.names)]
    if index.nlevels > 1 and stacked:
        return stacked
    return [dim for dim, other in known.items() if same_labels(index, other)]


def _undecided(key: str, dims: list[Any]) -> ValueError:
    return ValueError(
        f"{key} has an unnamed index that could be any of the dimensions "
        f"{', '.join(map(repr, dims))}, which have the same labels. Name the axes with "
        ".rename_axis()."
    )
