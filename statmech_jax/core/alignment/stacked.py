"""Arrays that meet a MultiIndex: by its levels in another order, or by some of them."""

import numpy as np
import pandas as pd
from xarray import DataArray, Variable

from statmech_jax.core.alignment.dimensions import Arrays, with_index
from statmech_jax.core.alignment.indexes import listed, require_same


def on_rows(key: str, array: DataArray, arrays: Arrays, may_repeat: bool) -> DataArray:
    """`array`, in terms of the first MultiIndex that `arrays` have for each dimension."""
    stacked = {
        dim: (owner, index)
        for owner, other in reversed(arrays.items())
        for dim in other.dims
        if (index := other.get_index(dim)).nlevels > 1
    }
    for dim, (owner, rows) in stacked.items():
        if dim in array.dims:
            if (index := array.get_index(dim)).nlevels == rows.nlevels:
                is_permuted = set(index.names) == set(rows.names)
                index = index.reorder_levels(rows.names) if is_permuted else index  # type: ignore
                array = with_index(array, dim, index.set_names(rows.names))
        elif set(array.dims) & set(rows.names):
            array = with_index(_looked_up(key, array, owner, rows, dim, may_repeat), dim, rows)
    return array


def _looked_up(
    key: str, array: DataArray, owner: str, rows: pd.Index, dim: object, may_repeat: bool
) -> DataArray:
    """The entry of `array` for each of `rows`, some of whose levels are its dimensions."""
    names, positions = [d for d in array.dims if d in rows.names], {}
    for name in names:
        labels, level = array.get_index(name), rows.get_level_values(name)
        if labels.equals(level):
            positions[name] = np.arange(len(rows))
        else:
            require_same(repr(name), (owner, level.unique()), (key, labels))
            positions[name] = labels.get_indexer(level)
    uses = np.zeros([array.sizes[name] for name in names], int)
    np.add.at(uses, tuple(positions.values()), 1)
    faults = {"has no row for": uses == 0, "has several rows for": (uses > 1) & (not may_repeat)}
    for fault, where in faults.items():
        if where.any():
            every = pd.MultiIndex.from_product([array.get_index(name) for name in names])
            raise ValueError(
                f"{owner} {fault} {listed(every.delete(np.flatnonzero(~where)))} of {key}, along "
                f"{', '.join(map(repr, names))}. Give both the same rows, or .unstack() {owner}."
            )
    bare = array.drop_vars(names, errors="ignore")
    return bare.isel({name: Variable([dim], at) for name, at in positions.items()})
