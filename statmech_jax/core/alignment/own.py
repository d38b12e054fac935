"""The axes that an array-valued quantity has at one point. The model takes them by position."""

import math
from collections.abc import Iterable
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd
from xarray import DataArray

from statmech_jax.core.alignment.dimensions import UNNAMED
from statmech_jax.core.alignment.indexes import require_same, same_labels, share_labels
from statmech_jax.core.labels import Argument, own_dimensions


def axes(array: DataArray) -> list[tuple[Any, pd.Index]]:
    """The name and the labels of each axis."""
    return [(dim, array.get_index(dim)) for dim in array.dims]


class OwnAxes:
    """Finds those axes, and brings the ones that have the same labels into one order.

    Attributes:
        of_points: The names and labels of axes that are known to run over points.
        names: What each quantity calls its own axes.
        coords: The labels along them.
        reordered: By length, two arguments that gave an axis in different orders.
    """

    def __init__(self, of_points: Iterable[tuple[Any, pd.Index]]) -> None:
        self.of_points = list(of_points)
        self.seen: list[tuple[str, Any, pd.Index]] = []
        self.names: dict[str, tuple[str, ...]] = {}
        self.coords: dict[str, pd.Index] = {}
        self.reordered: dict[int, tuple[str, str]] = {}

    def split(self, key: str, array: DataArray, argument: Argument) -> tuple[np.ndarray, DataArray]:
        """The value at each point as a row, and the number of its row with the points' labels."""
        own = self._find(key, array, argument)
        usual = own_dimensions(argument.quantity, len(argument.own))[len(argument.own) - len(own) :]
        names = tuple(u if dim in UNNAMED else dim for dim, u in zip(own, usual, strict=True))
        for dim, name in zip(own, names, strict=True):
            if dim in array.indexes:
                array = self._ordered(key, array, dim)
                self.coords.setdefault(name, array.get_index(dim).to_flat_index().rename(name))
        if own and len(own) == len(argument.own):
            self.names.setdefault(argument.quantity, names)
        values = array.transpose(..., *own).values
        sizes = {dim: n for dim, n in array.sizes.items() if dim not in own}
        count, shape = math.prod(sizes.values()), values.shape[len(sizes) :]
        coords = array.coords.to_dataset().drop_dims(own, errors="ignore").coords
        numbers = DataArray(np.arange(count).reshape([*sizes.values()]), coords, tuple(sizes))
        self.of_points += axes(numbers)
        return values.reshape(count, *(shape or (1,) * len(argument.own))), numbers

    def _find(self, key: str, array: DataArray, argument: Argument) -> tuple[Any, ...]:
        """Of the dimensions with the right lengths, the last that do not run over points."""
        shape = argument.own[-array.ndim :]  # a row in a list has only the last of them
        fitting = [
            dims
            for dims in permutations(array.dims, len(shape))
            if tuple(array.sizes[dim] for dim in dims) == shape
        ]
        shared = lambda dims: sum(self._is_of_points(dim, array.get_index(dim)) for dim in dims)
        if argument.may_lack_own:
            is_own = lambda index: any(same_labels(index, seen) for *_, seen in self.seen)
            if array.ndim == 1 and fitting and shared(array.dims) and is_own(axes(array)[0][1]):
                raise ValueError(
                    f"{key} could run over the points or over the entries of {argument.quantity}, "
                    "which have the same labels. Give it in the shape of the data."
                )
            fitting = [dims for dims in fitting if not shared(dims)] or [()]
        if not fitting:
            raise ValueError(
                f"{key} has the dimensions {dict(array.sizes)}, but must have the shape "
                f"{argument.own} at each point: give it a dimension for each of those axes."
            )

        def rank(dims: tuple[Any, ...]) -> tuple[Any, ...]:
            at, usual = array.get_axis_num(dims), own_dimensions(argument.quantity, len(dims))
            return dims == usual, -shared(dims), sorted(at), list(at) == sorted(at)

        return max(fitting, key=rank)

    def _is_of_points(self, dim: Any, index: pd.Index) -> bool:
        return any(
            same_labels(index, labels)
            if dim in UNNAMED or other in UNNAMED
            else dim == other and len(index) == len(labels)
            for other, labels in self.of_points
        )

    def _ordered(self, key: str, array: DataArray, dim: Any) -> DataArray:
        """`array` in the order of the first axis that has the name or the labels of `dim`."""
        index = array.get_index(dim)
        for other, name, first in self.seen:
            if dim in UNNAMED or name in UNNAMED:
                is_same = len(index) == len(first) and share_labels(index, first)
            else:
                is_same = dim == name or same_labels(index, first)
            if is_same and index.equals(first):
                return array
            if is_same:
                require_same(repr(dim), (other, first), (key, index))
                self.reordered[len(first)] = other, key
                return array.isel({dim: index.get_indexer(first)})
        self.seen.append((key, dim, index))
        return array
