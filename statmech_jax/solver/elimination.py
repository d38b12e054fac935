"""LDLᵀ from the innermost variable outward, whose pivots are the nested curvatures.

Entries are arrays over lanes. Small systems are unrolled into one array per entry, so that the
compiler vectorises over the lanes; large ones use a loop, so that they compile quickly.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

UNROLLED = 6

Pivoting = Callable[[Any, Array, Array, Array], tuple[Array, Any]]
"""`pivoting(i, gradient, pivot, size)` gives the inverse pivot to use, 0 to hold the variable, and
a record. Gradient and pivot have the inner variables eliminated; `size` sums the pivot's terms."""


def eliminate(gradient: Any, hessian: Any, pivoting: Pivoting) -> tuple[Any, Any]:
    """The multipliers, for `substitute`, and the records of `pivoting`: a list, or stacked."""
    if not isinstance(hessian, list):
        return _eliminate_in_loop(gradient, hessian, pivoting)
    n = len(gradient)
    g, h = list(gradient), [list(row) for row in hessian]
    size = [jnp.abs(h[i][i]) for i in range(n)]
    multipliers: list[Any] = [None] * n
    records: list[Any] = [None] * n
    for i in reversed(range(n)):
        inverse, records[i] = pivoting(i, g[i], h[i][i], size[i])
        held = inverse == 0  # its row may be infinite
        row = [jnp.where(held, 0, h[i][j]) for j in range(i)]
        multipliers[i] = [entry * inverse for entry in row]
        for j, multiplier in enumerate(multipliers[i]):
            g[j] -= multiplier * jnp.where(held, 0, g[i])
            size[j] += jnp.abs(multiplier * row[j])
            for k in range(j + 1):
                h[j][k] -= multiplier * row[k]
    return multipliers, records


def substitute(multipliers: Any, own: Any) -> Any:
    """The whole step: each variable's own, plus what it takes to follow the outer ones."""
    if not isinstance(multipliers, list):
        follow = lambda i, step: step.at[i].add(-jnp.sum(multipliers[i] * step, 0))
        return jax.lax.fori_loop(1, len(own), follow, own)
    step: list[Array] = []
    for i, row in enumerate(multipliers):
        step.append(own[i] - sum(m * outer for m, outer in zip(row, step, strict=True)))
    return step if isinstance(own, list) else jnp.stack(step)


def _eliminate_in_loop(gradient: Array, hessian: Array, pivoting: Pivoting) -> tuple[Array, Any]:
    index = jnp.arange(len(gradient))
    outer_than = lambda i: (index < i).reshape(-1, *[1] * (gradient.ndim - 1))

    def one(carry: tuple[Array, Array, Array], i: Array) -> tuple[Any, Any]:
        g, h, size = carry
        inverse, record = pivoting(i, g[i], h[i, i], size[i])
        row = jnp.where(outer_than(i) & (inverse != 0), h[i], 0)
        multiplier = row * inverse
        g -= multiplier * jnp.where(inverse == 0, 0, g[i])
        carry = g, h - multiplier[:, None] * row, size + jnp.abs(multiplier * row)
        return carry, (multiplier, record)

    start = gradient, hessian, jnp.abs(hessian[index, index])
    return jax.lax.scan(one, start, index, reverse=True)[1]
