"""What has no labels goes by position, which is refused where the labels leave it open."""

from collections.abc import Mapping
from typing import Any

from xarray import DataArray

from statmech_jax.core.alignment.dimensions import Arrays
from statmech_jax.core.alignment.indexes import require_same


class Positions:
    """What a position means among some labelled arrays, which it checks to have the same labels.

    Attributes:
        sizes: All their dimensions in order: those of the widest, then the others as they come.
        reordered: For a dimension, two arrays that have its labels in different orders.
        layouts: The dimension at each axis of each array, as it was given.
    """

    def __init__(self, arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.arrays, self.reordered = arrays, dict[Any, tuple[str, str]]()
        self.sizes = {dim: self._length(dim) for dim in _order(arrays)}
        self.layouts = [_layout(array, shapes.get(key)) for key, array in arrays.items()]
        for key, array in arrays.items():
            for dim in set(array.dims) - set(array.indexes):
                require_one_order(key, repr(dim), self.reordered.get(dim))

    def check(self, key: str, shape: tuple[int, ...]) -> None:
        """Refuse plain values of this shape, unless it is clear how they lie."""
        width = min(len(shape), len(self.sizes))
        for back, (length, dim) in enumerate(
            zip(shape[::-1], [*self.sizes][::-1], strict=False), 1
        ):
            if 1 in (length, self.sizes[dim]):
                continue
            # NumPy would put these dimensions at the same axis.
            here = {layout[-back] for layout in self.layouts if len(layout) >= width} - {None}
            is_open = here != {dim} and [*self.sizes.values()].count(length) > 1
            if length != self.sizes[dim] or is_open:
                why = "could lie along several of" if length == self.sizes[dim] else "does not fit"
                raise ValueError(
                    f"{key} has no labels, and its shape {shape} {why} the dimensions "
                    f"{self.sizes}. Name its axes, as in xarray.DataArray(values, dims=...)."
                )
            require_one_order(key, repr(dim), self.reordered.get(dim))

    def _length(self, dim: Any) -> int:
        along = [(key, array) for key, array in self.arrays.items() if dim in array.dims]
        indexes = [(key, array.get_index(dim)) for key, array in along if dim in array.indexes]
        for key, index in indexes[1:]:
            require_same(repr(dim), indexes[0], (key, index))
            if not index.equals(indexes[0][1]):
                self.reordered[dim] = indexes[0][0], key
        lengths = {key: array.sizes[dim] for key, array in along}
        if len(set(lengths.values())) > 1:
            each = ", ".join(f"{length} in {key}" for key, length in lengths.items())
            raise ValueError(
                f"The dimension {dim!r} has different lengths: {each}. For every combination, "
                "give each its own dimension."
            )
        return along[0][1].sizes[dim]


def require_one_order(key: str, where: str, reordered: tuple[str, str] | None) -> None:
    """Refuse an argument with no labels along an axis that two others have in different orders."""
    if reordered:
        raise ValueError(
            f"{key} has no labels along {where}, and could follow either {reordered[0]} or "
            f"{reordered[1]}, which have theirs in different orders. Give it labels too."
        )


def _layout(array: DataArray, shape: tuple[int, ...] | None) -> tuple[Any, ...]:
    """The dimensions of an array, or if it was a line of plain values, its own within `shape`."""
    return array.dims if shape is None else tuple(array.dims[0] if n > 1 else None for n in shape)


def _order(arrays: Arrays) -> list[Any]:
    """The dimensions, each as far to the end as the first array that has it allows."""
    order: list[Any] = []
    for array in sorted(arrays.values(), key=lambda array: -array.ndim):
        for axis, dim in enumerate(array.dims):
            if dim not in order:
                later = [order.index(d) for d in array.dims[axis:] if d in order]
                order.insert(min(later, default=len(order)), dim)
    return order
