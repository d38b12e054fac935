"""Derivatives of an average in a vector mean, as averages with Hermite polynomials.

With x = mean + axes·u for independent u of deviations σ, the derivative of orders (k, l, …) in the
means of u is the average of f He_k(u₀/σ₀) He_l(u₁/σ₁)…/σ₀ᵏσ₁ˡ…, for any f.
"""

from functools import cache
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.gaussian.moments import Moments


class Derivatives(NamedTuple):
    """What one rule gives.

    Attributes:
        sizes: Those of the terms that each tensor is a sum of, without its axes in the mean.
        complete: Whether the rule has found all kinks and jumps.
    """

    values: Moments
    sizes: Moments
    complete: Array


@cache
def partials(dim: int, order: int) -> list[tuple[int, ...]]:
    """The distinct partial derivatives up to an order, lowest first, each as its sorted axes."""
    return [p for k in range(order + 1) for p in combinations_with_replacement(range(dim), k)]


def counts(dim: int, order: int) -> np.ndarray:
    """How often each of the `partials` differentiates along each axis, with the axes first."""
    return np.array([[p.count(axis) for p in partials(dim, order)] for axis in range(dim)])


def tensors(entries: Array, dim: int, order: int, inverse: Array | None = None) -> list[Array]:
    """The derivatives of each order, from the `partials` along the last axis of `entries`.

    If those are in other coordinates than x, `inverse` is the matrix that gives them from x.
    """
    place, found = {p: i for i, p in enumerate(partials(dim, order))}, []
    for k in range(order + 1):
        index = np.array([place[tuple(sorted(p))] for p in product(range(dim), repeat=k)])
        tensor = entries[..., index.reshape((dim,) * k)]
        for _ in range(k if inverse is not None else 0):
            tensor = jnp.tensordot(tensor, inverse, (tensor.ndim - k, 0))  # type: ignore
        found.append(tensor)
    return found
