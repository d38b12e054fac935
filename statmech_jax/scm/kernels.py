"""The kernel h(c) = E g(x)g(y) of an activation g at correlation c, where it has a closed form."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_Pair = tuple[Array, Array]


class Kernel(NamedTuple):
    """h(c) = μ0² + μ1² c + remainder(c), where μk = E[g·He_k].

    Attributes:
        linear: μ1².
        quadratic: μ2², the second derivative of the remainder at 0.
        nonlinear: The remainder at 1, which is E g² − μ0² − μ1².
        remainder: The models multiply it by K at c ~ 1/K, so its derivatives must keep their
            digits there.
        product: `product(a, b, c)` is E g(ax)g(by), for vectors that are not normalised.
    """

    linear: Any
    quadratic: Any
    nonlinear: Any
    remainder: Callable[[Array], Array]
    product: Callable[[Array, Array, Any], Array]


def relu() -> Kernel:
    """max(x, 0)."""
    product = lambda a, b, c: a * b * (1 / (2 * math.pi) + c / 4 + _relu(c))
    return Kernel(1 / 4, 1 / (2 * math.pi), 1 / 4 - 1 / (2 * math.pi), _relu, product)


def leaky_relu(leak: Any) -> Kernel:
    """leak·x + (1 − leak) max(x, 0)."""
    bend, plain = (1 - leak) ** 2, relu()
    return Kernel(
        (1 + leak) ** 2 / 4,
        bend * plain.quadratic,
        bend * plain.nonlinear,
        lambda c: bend * _relu(c),
        lambda a, b, c: bend * plain.product(a, b, c) + leak * a * b * c,
    )


def erf() -> Kernel:
    """erf(x/√2), for which h = (2/π) asin(c/2)."""

    def product(a: Array, b: Array, c: Any) -> Array:
        return 2 / math.pi * jnp.arcsin(a * b * c / jnp.sqrt((1 + a**2) * (1 + b**2)))

    return Kernel(1 / math.pi, 0.0, 1 / 3 - 1 / math.pi, _erf, product)


def gelu() -> Kernel:
    """xΦ(x), for which h = c/4 + [c asin(c/2) + 1/√(4 − c²)]/2π."""

    def product(a: Array, b: Array, c: Any) -> Array:
        covariance, widened = a * b * c, (1 + a**2) * (1 + b**2)
        root = jnp.sqrt(widened - covariance**2)
        even = (a * b) ** 2 * (root**2 + c**2) / (widened * root)
        return covariance / 4 + (even + covariance * jnp.arctan(covariance / root)) / (2 * math.pi)

    nonlinear = 1 / 12 + (1 / math.sqrt(3) - 1 / 2) / (2 * math.pi)
    return Kernel(1 / 4, 9 / (16 * math.pi), nonlinear, _gelu, product)


@jax.custom_jvp
def _relu(c: Array) -> Array:
    # 1 - sqrt(1 - c²) in a form that keeps its digits at c ~ 1/K.
    sag = c**2 / (1 + jnp.sqrt((1 - c) * (1 + c)))
    return (c * jnp.arcsin(c) - sag) / (2 * math.pi)


@_relu.defjvp
def _relu_jvp(c: tuple[Array], dc: tuple[Array]) -> _Pair:
    # Term by term, two infinite slopes would cancel at c = 1.
    return _relu(*c), jnp.arcsin(*c) / (2 * math.pi) * dc[0]


@jax.custom_jvp
def _erf(c: Array) -> Array:
    return (2 * jnp.arcsin(c / 2) - c) / math.pi


@_erf.defjvp
def _erf_jvp(cs: tuple[Array], dc: tuple[Array]) -> _Pair:
    (c,) = cs
    root = jnp.sqrt(4 - c**2)
    return _erf(c), c**2 / (math.pi * root * (2 + root)) * dc[0]


def _gelu(c: Array) -> Array:
    root = jnp.sqrt(4 - c**2)
    return (c * jnp.arcsin(c / 2) + c**2 / (2 * root * (2 + root))) / (2 * math.pi)
