"""Many lanes along a last axis, of length 1 for what they share, and branches under `vmap`."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from statmech_jax._jax.arrays import Tree, select
from statmech_jax._jax.sharing import shared


def count_lanes(tree: Any) -> int:
    """How many the arrays have together."""
    return np.broadcast_shapes((1,), *(a.shape[-1:] for a in jax.tree.leaves(tree)))[0]


def in_lanes(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function` of one lane, in each."""
    axes = jax.tree.map(lambda a: None if a.shape[-1] == 1 else -1, arguments)
    given = jax.tree.map(lambda a: a[..., 0] if a.shape[-1] == 1 else a, arguments)
    return jax.vmap(function, axes, -1, axis_size=count_lanes(arguments))(*given)


def total(terms: Iterable[Array]) -> Array:
    """A short sum, written out, so that XLA vectorises it over the lanes."""
    return reduce(jnp.add, terms)


def while_any(goes_on: Callable[[Tree], Array], body: Callable[[Tree], Tree], start: Tree) -> Tree:
    """Apply `body` in each lane, for as long as it `goes_on` there."""
    step = shared(lambda now: select(goes_on(now), body(now), now), start)
    return lax.while_loop(lambda now: goes_on(now).any(), step, start)


@custom_vmap
def largest(value: Array) -> Array:
    """A scalar, or under `vmap` the largest of the batch, on which `lax.cond` still branches."""
    return value


largest.def_vmap(lambda size, batched, value: (largest(value.max(initial=0)), False))


def zeros_unless(needed: Array, compute: Callable[[], Tree]) -> Tree:
    """`compute()`, or zeros if no member of a batch needs it."""
    once = jax.jit(compute)
    return lax.cond(largest(needed), once, lambda: jax.tree.map(jnp.zeros_like, once.eval_shape()))
