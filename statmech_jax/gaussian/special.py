"""Special functions whose derivatives of any order stay right in their tails and at their ends."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc
from jax.typing import ArrayLike

__all__ = ["erfcx", "log2cosh", "log_tail", "tail", "xlogx"]

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
UNDERFLOW = 40.0  # the normal density is 0 in float64 beyond this
_FAR = 5.0  # from here on, the continued fraction is exact to rounding
_DEPTH = 32
_DIVERGING = 1e100  # in place of inf, which the chain rule would turn into NaN beside a zero
_Series = Callable[[Array, int], list[Array]]  # a function and its derivatives up to an order


def tail(x: ArrayLike) -> Array:
    """H(x), the probability that a standard normal variable exceeds x."""
    return _tail(_real(x), 0)[0]


def log_tail(x: ArrayLike) -> Array:
    """ln H(x), with full relative accuracy for x of either sign and any size."""
    return _log_tail(_real(x), 0)[0]


def erfcx(x: ArrayLike) -> Array:
    """exp(x²) erfc(x), which for large x falls only as 1/x."""
    return _erfcx(_real(x), 0)[0]


def log2cosh(x: ArrayLike) -> Array:
    """ln(2 cosh x), without overflow."""
    return _log2cosh(_real(x), 0)[0]


def xlogx(x: ArrayLike) -> Array:
    """x ln x. At 0 it is 0, and its diverging slope is -1e100; below 0 it is NaN."""
    return _xlogx(_real(x))


def _real(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise TypeError("The special functions take real numbers, but x is complex.")
    return x.astype(float)


def _with_rule(series: _Series) -> _Series:
    """However often it is differentiated, it stays one call, which keeps programs small."""
    function = jax.custom_jvp(series, nondiff_argnums=(1,))

    @function.defjvp
    def _(order: int, x: tuple[Array], dx: tuple[Array]) -> tuple[list[Array], list[Array]]:
        values = function(*x, order + 1)
        return values[:-1], [slope * dx[0] for slope in values[1:]]

    return function


def _leibniz(a: list[Array], b: list[Array], n: int) -> Array:
    """The n-th derivative of a product, from those of its factors."""
    return sum((math.comb(n, k) * a[k] * b[n - k] for k in range(1, n + 1)), a[0] * b[n])


def _density(x: Array) -> Array:
    return jnp.exp(-x * x / 2 - _LOG_ROOT_2PI)


@_with_rule
def _tail(x: Array, order: int) -> list[Array]:
    near = jnp.clip(x, -UNDERFLOW, UNDERFLOW)  # at an infinite x the slopes would be inf * 0
    values = [erfc(x / math.sqrt(2)) / 2, -_density(near)]
    for k in range(1, order):
        values.append(-near * values[k] - (k - 1) * values[k - 1])
    return values[: order + 1]


def _excess(x: Array, order: int) -> list[Array]:
    """φ/H - x and its derivatives, for large x.

    It is the first of the fractions r_k = k/(x + r_(k+1)), which obey r_k' = r_k (r_k - r_(k+1)).
    """
    inverse = 1 / x
    u = inverse * inverse
    above = below = jnp.ones_like(x)
    deeper: list[Array] = []
    for k in range(_DEPTH + order, 0, -1):
        if k <= order + 1:
            r = [k * inverse * above / below]
            for n in range(len(deeper)):
                r.append(_leibniz(r, [a - b for a, b in zip(r, deeper, strict=False)], n))
            deeper = r
        above, below = below, below + k * u * above
    return deeper


@_with_rule
def _log_tail(x: Array, order: int) -> list[Array]:
    far = x > _FAR
    near = jnp.where(far, _FAR, jnp.where(x < -UNDERFLOW, -UNDERFLOW, x))
    large = jnp.where(far, x, _FAR)
    excess = _excess(large, max(order - 1, 0))
    small = erfc(jnp.where(x < 0, -near, near) / math.sqrt(2)) / 2
    logarithm = jnp.log(jnp.where(far, large + excess[0], jnp.where(x < 0, 1, small)))
    positive = jnp.where(far, -large * (large / 2) - _LOG_ROOT_2PI - logarithm, logarithm)
    value = jnp.where(x < 0, jnp.log1p(-small), positive)
    # The slope is minus the hazard h = φ/H, and h' = h (h - x), which cancels far out.
    hazard = [_density(near) / jnp.where(x < 0, 1 - small, small)]
    gap = [hazard[0] - near]
    for n in range(order - 1):
        hazard.append(_leibniz(hazard, gap, n))
        gap.append(hazard[-1] - (n == 0))
    line = [large, 1, *[0] * order]
    return [value, *(-jnp.where(far, line[n] + excess[n], hazard[n]) for n in range(order))]


@_with_rule
def _erfcx(x: Array, order: int) -> list[Array]:
    far = math.sqrt(2) * x > _FAR
    small, large = jnp.where(far, 0, x), jnp.where(far, math.sqrt(2) * x, _FAR)
    near = [jnp.exp(small * small) * erfc(small)]
    near.append(2 * small * near[0] - 2 / math.sqrt(math.pi))
    for n in range(1, order):
        near.append(2 * small * near[n] + 2 * n * near[n - 1])
    # That recurrence cancels far out. There, in u = √2 x, it is √(2/π)/(u + excess), and the slope
    # of its logarithm is minus the excess.
    excess = _excess(large, max(order - 1, 0))
    beyond = [math.sqrt(2 / math.pi) / (large + excess[0])]
    for n in range(order):
        beyond.append(-_leibniz(excess, beyond, n))
    return [jnp.where(far, 2 ** (n / 2) * beyond[n], near[n]) for n in range(order + 1)]


@_with_rule
def _log2cosh(x: Array, order: int) -> list[Array]:
    decay = jnp.exp(-2 * jnp.abs(x))
    tanh = [jnp.tanh(x), 4 * decay / (1 + decay) ** 2]  # 1 - tanh² would be 0 from x = 19 on
    for n in range(1, order - 1):
        tanh.append(-_leibniz(tanh, tanh, n))
    return [jnp.abs(x) + jnp.log1p(decay), *tanh[:order]]


@jax.custom_jvp
def _xlogx(x: Array) -> Array:
    return x * jnp.log(jnp.where(x == 0, 1.0, x))


@_xlogx.defjvp
def _xlogx_jvp(x: tuple[Array], dx: tuple[Array]) -> tuple[Array, Array]:
    at_zero = x[0] == 0
    size = jnp.where(at_zero, 1.0, x[0])
    # So scaled, the higher derivatives hold no power of a tiny x, which would overflow.
    scale = jax.lax.stop_gradient(1 / jnp.minimum(size, 1))
    slope = jnp.log(size * scale) - jax.lax.stop_gradient(jnp.log(scale)) + 1
    return _xlogx(*x), jnp.where(at_zero, _DIVERGING * (x[0] - 1), slope) * dx[0]
