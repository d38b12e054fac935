"""Labelled and plain arguments on one grid.

xarray aligns the numbers of each argument's points, and its values then follow them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray

from statmech_jax.core.alignment.dimensions import (
    UNNAMED,
    Arrays,
    along_itself,
    as_coordinate,
    as_data_array,
    dimensions,
    with_names,
)
from statmech_jax.core.alignment.own import OwnAxes, axes
from statmech_jax.core.alignment.positions import Positions, require_one_order
from statmech_jax.core.alignment.stacked import on_rows
from statmech_jax.core.labels import Aligned, Argument, Convert, Labels, is_labelled


def join(arguments: Mapping[str, Argument], convert: Convert) -> Aligned:
    """`align`, where some argument has labels."""
    parts = dict(part for key, a in arguments.items() for part in _parts(key, a))
    values = {key: convert(key, part.value) for key, part in parts.items()}
    rows, numbers, own = _numbered(parts, values)
    plain = {key: values[key].shape for key in numbers if not is_labelled(parts[key].value)}
    positions = Positions(numbers, plain)
    numbers = dict(zip(numbers, xarray.align(*numbers.values(), join="left"), strict=True))
    dims: dict[str, tuple[str, ...]] = {}

    def placed(key: str, argument: Argument) -> Any:
        """The values, with an axis for each dimension if they run along any."""
        if key in numbers:
            along, at = set(numbers[key].dims), numbers[key].variable
            value = rows[key][at.set_dims(positions.sizes.keys()).values if along else 0]
        elif key in parts:
            along, value = set(), values[key]
            for length in value.shape[::-1][: len(argument.own)]:
                require_one_order(key, f"its axis of length {length}", own.reordered.get(length))
        else:
            items = dict(_items(key, argument))
            value = convert(key, [placed(*item) for item in items.items()])
            along = {dim for item in items for dim in dims.get(item, ())}
        if along:
            dims[key] = tuple(dim for dim in positions.sizes if dim in along)
        elif argument.broadcasts:
            positions.check(key, value.shape[: max(0, value.ndim - len(argument.own))])
        return value

    arrays = {key: placed(key, argument) for key, argument in arguments.items()}
    labels = _labels(positions.sizes, _coordinates(numbers), own)
    return Aligned(arrays, {key: dims[key] for key in arguments if key in dims}, labels)


def _items(key: str, argument: Argument) -> Iterator[tuple[str, Argument]]:
    return ((f"{key}[{i}]", argument._replace(value=v)) for i, v in enumerate(argument.value))


def _parts(key: str, argument: Argument) -> Iterator[tuple[str, Argument]]:
    """The argument itself, or if it is a list that holds labels, its items."""
    if isinstance(argument.value, list | tuple) and is_labelled(argument.value):
        for item in _items(key, argument):
            yield from _parts(*item)
    else:
        yield key, argument


def _numbered(
    parts: Mapping[str, Argument], values: Mapping[str, Any]
) -> tuple[dict[str, np.ndarray], Arrays, OwnAxes]:
    """Of each part with labels, its values as rows, and their numbers on the final dimensions."""
    indexes = {key: p.value for key, p in parts.items() if isinstance(p.value, pd.Index)}
    arrays = {
        key: as_data_array(part.value, values[key])
        for key, part in parts.items()
        if is_labelled(part.value) and key not in indexes
    }
    scalars = [key for key, part in parts.items() if not part.own]
    lines = [
        (UNNAMED[0] if i.name is None else i.name, i) for k, i in indexes.items() if k in scalars
    ]
    own = OwnAxes([*lines, *(axis for k in scalars if k in arrays for axis in axes(arrays[k]))])
    rows, numbers = {}, {}
    for key, array in arrays.items():
        rows[key], numbers[key] = own.split(key, array, parts[key])
    numbers = with_names(numbers)
    of_arrays = dimensions(numbers)
    for key in sorted((key for key in parts if key not in arrays), key=lambda k: k not in indexes):
        if parts[key].own or not isinstance(values[key], np.ndarray):
            continue
        known = dimensions(numbers)
        if key in indexes:
            made = {dim: labels for dim, labels in known.items() if dim not in of_arrays}
            line = along_itself(key, indexes[key], known, made)
        else:
            line = as_coordinate(key, values[key], known)
        if line is not None:
            rows[key], numbers[key] = values[key].ravel(), line
    numbers = {key: numbers[key] for key in parts if key in numbers}
    stacked = {key: on_rows(key, n, numbers, parts[key].may_repeat) for key, n in numbers.items()}
    return rows, stacked, own


def _coordinates(arrays: Arrays) -> xarray.Dataset:
    """The coordinates of aligned arrays, less those on which they disagree."""
    indexed = {dim for array in arrays.values() for dim in array.indexes}
    each: list[xarray.Dataset] = []
    first = {}
    for key, array in arrays.items():
        others = [name for name in array.coords if name not in array.indexes]
        array = array.drop_vars([name for name in others if name in indexed])
        for name, coord in array.coords.variables.items():
            owner, same = first.setdefault((name, coord.dims), (key, coord))
            if coord.dims and indexed.isdisjoint(coord.dims) and not coord.equals(same):
                raise ValueError(
                    f"{owner} and {key} differ in their coordinate {name!r}, and have no index "
                    f"along {coord.dims[0]!r} to be aligned by. Make one, as with "
                    f".swap_dims({{{coord.dims[0]!r}: {name!r}}}), or drop the coordinate."
                )
        each.append(array.coords.to_dataset())
    return xarray.merge(each, compat="minimal", join="exact").copy(deep=True)


def _labels(sizes: dict[str, int], coords: xarray.Dataset, own: OwnAxes) -> Labels:
    """An own axis keeps its name unless the points have it."""
    is_free = lambda name: name not in sizes and name not in coords.coords
    names = {quantity: dims for quantity, dims in own.names.items() if all(map(is_free, dims))}
    kept = {dim: own.coords[dim] for dims in names.values() for dim in dims if dim in own.coords}
    return Labels(sizes, coords.assign_coords(kept), names)
