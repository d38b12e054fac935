"""Many arrays with the lanes last, as the rows of one matrix.

Each array that goes into a compiled call or comes out costs as much as a hundred evaluations of a
formula.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from statmech_jax._jax.arrays import Array, Index, namespace
from statmech_jax._jax.blocks import pad_rows
from statmech_jax._jax.sharing import shared


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Layout:
    """The structure of a pytree, and for each leaf its shape in one lane and its type."""

    tree: Any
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


def map_lanes(kernel: Callable[[Rows, np.int32], Rows], lanes: PyTree, most: int) -> PyTree:
    """`kernel(rows, count)` from Python, on `most` lanes at a time, of which `count` are real."""
    rows, found = Rows.of(lanes), []
    count = rows.matrix.shape[-1]
    for first in range(0, max(count, 1), most):
        part = rows.matrix[:, first : first + most]
        padded = np.ascontiguousarray(pad_rows(part.T, most).T)
        found.append(kernel(Rows(padded, rows.layout), np.int32(part.shape[-1])))
    # Every call is under way before the first result is read.
    matrix = np.concatenate([np.asarray(part.matrix)[:, :count] for part in found], -1)
    return Rows(matrix[:, :count], found[0].layout).unpacked()


def over_blocks(function: Callable[[PyTree], PyTree], block: int, rows: Rows, count: Array) -> Rows:
    """The kernel for `map_lanes`: `function` on each block of lanes that holds a real one."""
    first = Rows(rows.matrix[:, :block], rows.layout)
    one = jax.jit(shared(lambda part: Rows.of(function(part.unpacked())), first))
    matrix, layout = one.eval_shape(first)

    def paste(i: Index, whole: Array) -> Array:
        part = Rows(jax.lax.dynamic_slice_in_dim(rows.matrix, i * block, block, 1), rows.layout)
        return jax.lax.dynamic_update_slice_in_dim(whole, one(part).matrix, i * block, 1)

    blocks = jax.lax.div(count + (block - 1), np.int32(block))
    zeros = jnp.zeros((matrix.shape[0], rows.matrix.shape[1]))
    return Rows(jax.lax.fori_loop(0, blocks, paste, zeros), layout)
