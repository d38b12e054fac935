"""Arguments that may come from xarray or pandas. Neither is imported unless one does."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from statmech_jax.core.controls import loaded
from statmech_jax.core.names import spelt

if TYPE_CHECKING:
    import xarray

Convert = Callable[[str, Any], Any]
"""Like `as_float`."""


class Argument(NamedTuple):
    """Values of one control or result at many points.

    Attributes:
        quantity: The name of that control or result.
        own: Its shape at one point.
        may_lack_own: Whether one number may stand for that whole shape.
        may_repeat: Whether one value may serve several rows of a MultiIndex.
        broadcasts: Whether values without labels lie along the axes of the other arguments.
    """

    quantity: str
    value: Any
    own: tuple[int, ...]
    may_lack_own: bool = False
    may_repeat: bool = True
    broadcasts: bool = True


@dataclass(frozen=True, eq=False)
class Labels:
    """The names and coordinates of the last axes of a grid. It can be static in a pytree.

    Attributes:
        sizes: The lengths of those axes, by name and in order.
        coords: Holds the coordinates, also those along the axes in `own`.
        own: The names of the axes of the array-valued quantities that came with any.
    """

    sizes: dict[str, int]
    coords: "xarray.Dataset"
    own: dict[str, tuple[str, ...]]

    def places(self, shape: tuple[int, ...]) -> np.ndarray:
        """The number, from 1, of the labels of each point of a grid.

        As a leaf beside the values it goes wherever they go, so that they keep their labels when
        they are indexed, transposed or stacked.
        """
        sizes = tuple(self.sizes.values())
        return np.broadcast_to(np.arange(1, math.prod(sizes) + 1).reshape(sizes), shape)

    def without(self, dims: Collection[str]) -> "Labels":
        """The labels of the other axes."""
        sizes = {dim: length for dim, length in self.sizes.items() if dim not in dims}
        return Labels(sizes, self.coords.drop_dims(dims, errors="ignore"), self.own)

    def __hash__(self) -> int:
        return hash(tuple(self.sizes.items()))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Labels)
            and (*self.sizes.items(), self.own) == (*other.sizes.items(), other.own)
            and self.coords.identical(other.coords)
        )


class Aligned(NamedTuple):
    """Arguments as float arrays that broadcast by position as they did by label.

    Attributes:
        dims: For those that had labels, the axes of `labels` along which they run.
    """

    values: dict[str, Any]
    dims: dict[str, tuple[str, ...]]
    labels: Labels | None


def is_labelled(value: Any) -> bool:
    """Whether `value` is an array with labelled axes, or a list that holds one."""
    if isinstance(value, float | np.ndarray):  # most are, and this test is quick
        return False
    kinds = loaded("xarray", "DataArray", "Variable")
    kinds += loaded("pandas", "Series", "DataFrame", "Index")
    leaves = jax.tree.leaves(value) if kinds and isinstance(value, list | tuple) else [value]
    return any(issubclass(kind, kinds) for kind in set(map(type, leaves))) and any(
        isinstance(leaf, kinds) and leaf.ndim for leaf in leaves
    )


def columns(table: Any, wanted: Collection[str] = ()) -> Any:
    """A Dataset, or a table or a row of pandas, as a dict. Anything else is left as it is.

    The coordinates of a Dataset and the levels of a table's index count if they are `wanted`.
    """
    if isinstance(table, loaded("pandas", "MultiIndex")):
        table = table.to_frame()
    if isinstance(table, loaded("xarray", "Dataset")):
        return {n: table[n] for n in table.coords if spelt(n, wanted) in wanted} | dict(table)
    if isinstance(table, loaded("pandas", "DataFrame")):
        levels = [n for n in table.index.names if spelt(n, wanted) in wanted]
        return (dict(table.index.to_frame()[levels]) if levels else {}) | dict(table)
    return dict(table) if isinstance(table, loaded("pandas", "Series")) else table


def own_dimensions(name: str, count: int) -> tuple[str, ...]:
    """The names of the axes of an array-valued quantity, where it comes with none."""
    return tuple(f"{name}_{axis}" for axis in range(count))
