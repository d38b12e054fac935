"""Keeps a custom derivative rule working inside JAX's loops and under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def sealed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `custom_jvp` function whose rule still holds for second derivatives inside a loop.

    Reverse mode through `lax.scan` inlines the functions in its body, and so drops their rules
    for the next derivative, silently. It leaves a checkpoint whole; this one recomputes nothing.
    """
    keep_all = jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(function, policy=keep_all, prevent_cse=False)


def tied(value: Array, *inputs: Any) -> Array:
    """`value`, batched wherever an input is, as JAX assumes of a `custom_jvp` and its tangent."""
    is_key = lambda leaf: jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.extended)
    anything = sum(jnp.sum(leaf != 0) for leaf in jax.tree.leaves(inputs) if not is_key(leaf))
    return jnp.where(anything >= 0, value, value)
