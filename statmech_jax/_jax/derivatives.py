"""Pieces for custom derivative rules that hold to any order, inside loops and under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import Tree


def preserve_custom_jvp(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `custom_jvp` function whose rule still holds for second derivatives inside a loop.

    Reverse mode through `lax.scan` inlines the functions in its body, and so drops their rules
    for the next derivative, silently. It leaves a checkpoint whole; this one recomputes nothing.
    """
    keep_all = jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(function, policy=keep_all, prevent_cse=False)


def batch_like(value: Tree, *inputs: Any) -> Tree:
    """`value`, batched wherever an input is, as JAX assumes of a `custom_jvp` and its tangent."""
    is_key = lambda leaf: jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.extended)
    anything = sum(jnp.sum(leaf != 0) for leaf in jax.tree.leaves(inputs) if not is_key(leaf))
    return jax.tree.map(lambda leaf: jnp.where(anything >= 0, leaf, leaf), value)


@jax.custom_jvp
def nan_tangent(bad: Array, controls: Any) -> Array:
    """Zeros in the shape of `bad`, whose derivatives of every order are NaN where it is true.

    A plain NaN in a Jacobian would spoil a loss that masks the point out, since 0 times NaN is NaN.
    """
    return batch_like(jnp.zeros(bad.shape), bad, controls)


@nan_tangent.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    bad, controls = primals
    # The exponential has no vanishing derivative, so the higher orders are NaN as well.
    pushed = jnp.broadcast_to(jnp.exp(_ramp(controls)) * _mixed(tangents[1]), bad.shape)

    return nan_tangent(bad, controls), jnp.where(bad, gated(jnp.nan, pushed), 0)


def gated(factor: ArrayLike, tangent: Array) -> Array:
    """`factor * tangent`, for a factor that is not finite, and 0 where the tangent is.

    In reverse mode a NaN counts as 0 too, since a loss that masks out a NaN value sends one back.
    """
    forward = lambda _, value: jnp.where(value != 0, factor * value, 0.0)
    reverse = lambda _, value: jnp.where(jnp.abs(value) > 0, factor * value, 0.0)
    # A linear solve is the one public way to state a linear map together with its transpose.
    return jax.lax.custom_linear_solve(lambda x: x, tangent, forward, reverse)


def unlike(index: int) -> float:
    """Weights with which tangents of opposite signs do not cancel in a sum."""
    return (index + 2) ** 0.3


@jax.custom_jvp
def _ramp(controls: Any) -> Array:
    return batch_like(jnp.zeros(()), controls)


_ramp.defjvp(lambda primals, tangents: (_ramp(*primals), _mixed(*tangents)))


def _mixed(tangents: Any) -> Array:
    floats = lambda leaf: jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
    leaves = enumerate(map(jnp.real, filter(floats, jax.tree.leaves(tangents))))
    return sum((unlike(k) * jnp.sum(leaf) for k, leaf in leaves), jnp.zeros(()))
