"""Any number of rows through code that is compiled for a fixed number of them.

The inputs and the outputs are pytrees whose leaves have the rows along their first axis.
"""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree

from statmech_jax._jax.arrays import Array, Index, namespace
from statmech_jax._jax.devices import on_accelerator, with_this_placement

PARTS = 16  # in which a trace works through some of its rows
IN_FLIGHT = 2  # calls to an accelerator


def count_rows(tree: PyTree) -> int:
    """The length of the first axis."""
    return len(jax.tree.leaves(tree)[0])


def take_rows(tree: PyTree, index: object) -> PyTree:
    """Some of the rows."""
    return jax.tree.map(lambda a: a[index], tree)


def set_rows(tree: PyTree, index: object, rows: PyTree) -> None:
    """Write `rows` into a pytree of NumPy arrays."""
    for whole, part in zip(jax.tree.leaves(tree), jax.tree.leaves(rows), strict=True):
        whole[index] = part


def join_rows(*trees: PyTree) -> PyTree:
    """The rows of several pytrees of NumPy arrays, one after another."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def spread_rows(count: int, among: int) -> np.ndarray:
    """Indices at steps of the golden ratio, with which no axis of a flattened grid is in step."""
    return (np.arange(count) * (5**0.5 - 1) / 2 % 1 * among).astype(int)


def blank_rows(like: PyTree, count: int) -> PyTree:
    """NumPy arrays of `count` rows, to be written before they are read."""
    return jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), like)


def pad_rows(tree: PyTree, count: int) -> PyTree:
    """`count` rows, of which the added ones repeat the last, so that they add no NaN."""

    def pad(a: Array) -> Array:
        xp, extra = namespace(a), count - len(a)
        last = a[-1:] if len(a) else xp.ones((1, *a.shape[1:]), a.dtype)
        return xp.concatenate([a, xp.repeat(last, extra, 0)]) if extra else a

    return jax.tree.map(pad, tree)


def map_blocks(function: Callable[[PyTree], PyTree], inputs: PyTree, block: int) -> PyTree:
    """`function` on blocks of exactly `block` rows: from Python on NumPy arrays, else in a loop."""
    count = count_rows(inputs)
    blocks = max(math.ceil(count / block), 1)
    fold = lambda a: a.reshape(blocks, block, *a.shape[1:])
    folded = jax.tree.map(fold, pad_rows(inputs, blocks * block))
    if namespace(inputs) is jnp:
        unfold = lambda a: a.reshape(blocks * block, *a.shape[2:])[:count]
        return jax.tree.map(unfold, jax.lax.map(function, folded))
    parts = [function(take_rows(folded, i)) for i in range(blocks)]
    return jax.tree.map(lambda *part: np.concatenate(part)[:count], *parts)


def map_wanted_blocks(
    function: Callable[[PyTree], PyTree], inputs: PyTree, wanted: Bool[Array, " rows"], block: int
) -> PyTree:
    """`map_blocks` under a trace, with zeros for the blocks that hold no wanted row.

    `block` must divide the number of rows.
    """
    function, count = jax.jit(function), len(wanted)  # jitted, so that it is traced once
    cut = lambda first: jax.tree.map(
        lambda a: jax.lax.dynamic_slice_in_dim(a, first, block), inputs
    )
    shapes = jax.eval_shape(lambda: function(cut(0)))
    zeros = jax.tree.map(lambda s: jnp.zeros((count, *s.shape[1:]), s.dtype), shapes)
    firsts = jnp.where(wanted.reshape(-1, block).any(1), jnp.arange(0, count, block), count)

    def one(carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        first, outputs = carry
        paste = lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0)
        following = jnp.where(firsts > first, firsts, count).min()
        return following, jax.tree.map(paste, outputs, function(cut(first)))

    return jax.lax.while_loop(lambda carry: carry[0] < count, one, (firsts.min(), zeros))[1]


def update_rows(
    function: Callable[[PyTree], PyTree], rows: PyTree, wanted: Bool[Array, " rows"]
) -> PyTree:
    """`rows`, with `function` of the wanted ones in their place. It is spent on few others."""
    if namespace(rows, wanted) is np:
        if wanted.any():
            rows = jax.tree.map(np.copy, rows)
            set_rows(rows, wanted, function(take_rows(rows, wanted)))
        return rows
    count, size = len(wanted), math.ceil(len(wanted) / PARTS)
    order = jnp.flatnonzero(wanted, size=PARTS * size, fill_value=count).reshape(PARTS, size)

    def update(k: Index, rows: PyTree) -> PyTree:
        new = function(take_rows(rows, jnp.minimum(order[k], count - 1)))
        return jax.tree.map(lambda a, b: a.at[order[k]].set(b, mode="drop"), rows, new)

    return jax.lax.fori_loop(0, (wanted.sum() + size - 1) // size, update, rows)


def map_on_cores(function: Callable[[slice], PyTree], count: int, least: int, most: int) -> PyTree:
    """`function` on equal parts of `count` rows, from a thread for each core of a CPU.

    An accelerator gets two threads, so that one part is copied while another is computed. No part
    is longer than `most`, and no thread gets fewer than `least` rows. `function` may return more
    rows than it was asked for.
    """
    workers = max(1, min(IN_FLIGHT if on_accelerator() else cores(), count // least))
    calls = workers * math.ceil(count / (workers * most)) or 1
    parts = [slice(count * i // calls, count * (i + 1) // calls) for i in range(calls)]
    whole: list[PyTree] = []

    def call(part: slice) -> None:
        found = jax.tree.map(np.asarray, function(part))
        if not whole:  # of two threads that come here at once, the first one's counts
            whole.append(blank_rows(found, count))
        set_rows(whole[0], part, take_rows(found, slice(part.stop - part.start)))

    in_threads([partial(call, part) for part in parts], workers)
    return whole[0]


def in_threads(tasks: Sequence[Callable[[], object]], workers: int) -> None:
    """Run the tasks with this thread's context, and with its settings of JAX."""
    context = copy_context()
    run = with_this_placement(lambda task: context.copy().run(task))
    pool = ThreadPoolExecutor(workers)
    try:
        list((map if workers == 1 else pool.map)(run, tasks))
    finally:
        pool.shutdown(cancel_futures=True)


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def power_of_two_below(value: float) -> int:
    """The largest power of two that does not exceed `value`, and at least 1."""
    return 1 << max(int(value).bit_length() - 1, 0)
