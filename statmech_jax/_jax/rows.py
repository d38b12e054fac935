"""Many arrays with the lanes last, as the rows of one matrix.

Each array that goes into a compiled call or comes out costs as much as a hundred evaluations of a
formula.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax._jax.blocks import pad_rows


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    """The structure of a pytree, and for each leaf its shape in one lane and its type."""

    tree: jax.tree_util.PyTreeDef
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]


class Rows(NamedTuple):
    """A pytree in one matrix, which is exact for all but integers above 2^53."""

    matrix: Float[Array, "rows lanes"]
    layout: _Layout

    @staticmethod
    def of(arrays: PyTree) -> "Rows":
        """Pack a pytree."""
        leaves, tree = jax.tree.flatten(arrays)
        rows = [a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) for a in leaves]
        matrix = namespace(rows).concatenate(rows, dtype=np.float64)
        return Rows(matrix, _Layout(tree, tuple((a.shape[:-1], a.dtype) for a in leaves)))

    def unpacked(self) -> PyTree:
        """The inverse of `of`."""
        leaves, first = [], 0
        for shape, dtype in self.layout.leaves:
            rows = self.matrix[first : (first := first + math.prod(shape))]
            leaves.append(rows.reshape(*shape, rows.shape[-1]).astype(dtype, copy=False))
        return self.layout.tree.unflatten(leaves)

    def map(self, function: Callable[["Rows"], "Rows"], block: int) -> "Rows":
        """`function` on blocks of exactly `block` lanes, from Python."""
        count = self.matrix.shape[-1]
        padded = pad_rows(self.matrix.T, max(math.ceil(count / block), 1) * block).T
        parts = np.split(padded, padded.shape[-1] // block, -1)
        # Every call is under way before the first result is read.
        found = [function(Rows(np.ascontiguousarray(part), self.layout)) for part in parts]
        return Rows(np.concatenate([f.matrix for f in found], -1)[:, :count], found[0].layout)
