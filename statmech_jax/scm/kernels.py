"""The kernel h(c) = E g(x)g(y) of an activation g at correlation c, where it has a closed form."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_Pair = tuple[Array, Array]

NEAR = 0.01


class Kernel(NamedTuple):
    """h(c) = μ0² + μ1² c + remainder(c), where μk = E[g·He_k].

    Attributes:
        linear: μ1².
        quadratic: μ2², the second derivative of the remainder at 0.
        nonlinear: The remainder at 1, which is E g² − μ0² − μ1².
        remainder: The models multiply it by K at c ~ 1/K, so its derivatives must keep their
            digits there.
        fall: `fall(gap)` is remainder(1) − remainder(1 − gap) for a gap below `NEAR`, with all
            of its digits. It is not differentiated.
        product: `product(a, b, c)` is E g(ax)g(by), for vectors that are not normalised.
        slopes: `slopes(a, b, c)` is E g′(ax)g′(by) and E g″(ax)g(by), where the derivatives of
            `product` would lose their digits at c = ±1.
        smooth: g itself, if it is a function whose Hermite series converges quickly.
    """

    linear: Any
    quadratic: Any
    nonlinear: Any
    remainder: Callable[[Array], Array]
    fall: Callable[[Array], Array]
    product: Callable[[Array, Array, Any], Array]
    slopes: Callable[[Array, Array, Array], _Pair] | None = None
    smooth: Callable[[Array], Array] | None = None

    def shortfall(self, c: Array, gap: Array) -> Array:
        """remainder(1) − remainder(c), which takes its last digits from gap = 1 − c."""
        plain = self.nonlinear - self.remainder(c)
        near = self.fall(jax.lax.stop_gradient(gap))
        return sharpened(plain, jnp.where(gap < NEAR, near, plain))


def sharpened(plain: Array, exact: Array) -> Array:
    """The value of `exact` with the derivatives of `plain`, which differs from it by rounding."""
    return jax.lax.stop_gradient(exact) + (plain - jax.lax.stop_gradient(plain))


def relu() -> Kernel:
    """max(x, 0)."""
    product = lambda a, b, c: a * b * (1 / (2 * math.pi) + c / 4 + _relu(c))
    return Kernel(1 / 4, 1 / (2 * math.pi), 1 / 4 - 1 / (2 * math.pi), _relu, _relu_fall, product)


def leaky_relu(leak: Any) -> Kernel:
    """leak·x + (1 − leak) max(x, 0)."""
    bend, plain = (1 - leak) ** 2, relu()
    return Kernel(
        (1 + leak) ** 2 / 4,
        bend * plain.quadratic,
        bend * plain.nonlinear,
        lambda c: bend * _relu(c),
        lambda gap: bend * _relu_fall(gap),
        lambda a, b, c: bend * plain.product(a, b, c) + leak * a * b * c,
    )


def erf() -> Kernel:
    """erf(x/√2), for which h = (2/π) asin(c/2)."""

    def product(a: Array, b: Array, c: Any) -> Array:
        return 2 / math.pi * jnp.arcsin(a * b * c / jnp.sqrt((1 + a**2) * (1 + b**2)))

    return Kernel(1 / math.pi, 0.0, 1 / 3 - 1 / math.pi, _erf, partial(_smooth_fall, _erf), product)


def gelu() -> Kernel:
    """xΦ(x), for which h = c/4 + [c asin(c/2) + 1/√(4 − c²)]/2π."""

    def product(a: Array, b: Array, c: Any) -> Array:
        covariance, widened = a * b * c, (1 + a**2) * (1 + b**2)
        root = jnp.sqrt(widened - covariance**2)
        even = (a * b) ** 2 * (root**2 + c**2) / (widened * root)
        return covariance / 4 + (even + covariance * jnp.arctan(covariance / root)) / (2 * math.pi)

    nonlinear = 1 / 12 + (1 / math.sqrt(3) - 1 / 2) / (2 * math.pi)
    return Kernel(
        1 / 4, 9 / (16 * math.pi), nonlinear, _gelu, partial(_smooth_fall, _gelu), product
    )


@jax.custom_jvp
def _relu(c: Array) -> Array:
    # 1 - sqrt(1 - c²) in a form that keeps its digits at c ~ 1/K.
    sag = c**2 / (1 + jnp.sqrt((1 - c) * (1 + c)))
    return (c * jnp.arcsin(c) - sag) / (2 * math.pi)


@_relu.defjvp
def _relu_jvp(c: tuple[Array], dc: tuple[Array]) -> _Pair:
    # Term by term, two infinite slopes would cancel at c = 1.
    return _relu(*c), jnp.arcsin(*c) / (2 * math.pi) * dc[0]


def _relu_fall(gap: Array) -> Array:
    # The integral of acos(1 - gap), as a series.
    series = 0.0
    for n in reversed(range(7)):
        series = series * gap + math.comb(2 * n, n) / (8**n * (2 * n + 1) * (n + 1.5))
    return gap * (1 / 4 - jnp.sqrt(2 * gap) * series / (2 * math.pi))


def _smooth_fall(remainder: Callable[[Array], Array], gap: Array) -> Array:
    """By three Gauss–Legendre nodes, which is exact to rounding where the kernel is analytic."""
    slope = lambda node: jax.grad(remainder)(1 - gap * (1 + node) / 2)
    return gap * (8 * slope(0.0) + 5 * (slope(math.sqrt(0.6)) + slope(-math.sqrt(0.6)))) / 18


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
