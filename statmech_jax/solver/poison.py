"""Derivatives that are NaN at bad points, and only for those who ask for them.

A plain NaN in a Jacobian would spoil a loss that masks the point out, since 0 times NaN is NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.sealing import tied


@jax.custom_jvp
def poison(bad: Array, controls: Any) -> Array:
    """Zeros in the shape of `bad`, whose derivatives of every order are NaN where it is true."""
    return tied(jnp.zeros(bad.shape), bad, controls)


@poison.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    bad, controls = primals
    # The exponential has no vanishing derivative, so the higher orders are NaN as well.
    pushed = jnp.broadcast_to(jnp.exp(_ramp(controls)) * _mixed(tangents[1]), bad.shape)

    def gate(_: Any, value: Array) -> Array:
        return jnp.where(jnp.abs(value) > 0, jnp.nan, 0.0)

    # A linear solve is the one public way to state a linear map together with its transpose.
    gated = jax.lax.custom_linear_solve(lambda x: x, pushed, gate, gate)
    return poison(bad, controls), jnp.where(bad, gated, 0)


@jax.custom_jvp
def _ramp(controls: Any) -> Array:
    return tied(jnp.zeros(()), controls)


_ramp.defjvp(lambda primals, tangents: (_ramp(*primals), _mixed(*tangents)))


def _mixed(tangents: Any) -> Array:
    """A sum in which tangents of opposite signs do not cancel."""
    floats = lambda leaf: jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
    leaves = enumerate(map(jnp.real, filter(floats, jax.tree.leaves(tangents))))
    return sum(((k + 2) ** 0.3 * jnp.sum(leaf) for k, leaf in leaves), jnp.zeros(()))
