"""Special functions whose derivatives of any order stay right in their tails and at their ends."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc
from jax.typing import ArrayLike

__all__ = ["log2cosh", "log_tail", "tail", "xlogx"]

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_UNDERFLOW = 40.0  # the normal density is 0 in float64 beyond this
_FAR = 6.0  # from here on, 24 terms of the continued fraction are exact to rounding
_Pair = tuple[Array, Array]


def tail(x: ArrayLike) -> Array:
    """H(x), the probability that a standard normal variable exceeds x."""
    return _tail(_real(x))


def log_tail(x: ArrayLike) -> Array:
    """ln H(x), with full relative accuracy for x of either sign and any size."""
    return _log_tail(_real(x))


def log2cosh(x: ArrayLike) -> Array:
    """ln(2 cosh x), without overflow."""
    return _log2cosh(_real(x))


def xlogx(x: ArrayLike) -> Array:
    """x ln x. At 0 it is 0 and its slope is -inf; below 0 it is NaN."""
    return _xlogx(_real(x))


def _real(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise TypeError("The special functions take real numbers, but x is complex.")
    return x.astype(float)


def _density(x: Array) -> Array:
    # At an infinite x the derivatives would be inf * 0.
    x = jnp.where(jnp.abs(x) > _UNDERFLOW, _UNDERFLOW, x)
    return jnp.exp(-x * x / 2 - _LOG_ROOT_2PI)


@jax.custom_jvp
def _tail(x: Array) -> Array:
    return erfc(x / math.sqrt(2)) / 2


@_tail.defjvp
def _tail_jvp(x: tuple[Array], dx: tuple[Array]) -> _Pair:
    return _tail(*x), -_density(*x) * dx[0]


def _excess(x: Array) -> Array:
    """φ/H - x = 1/(x + 2/(x + 3/(x + ...))) for large x, as a ratio of polynomials in 1/x²."""
    inverse = 1 / x
    u = inverse * inverse
    above, below = jnp.ones_like(x), jnp.ones_like(x)
    for k in range(24, 1, -1):
        above, below = below, below + k * u * above
    return inverse * above / below


@jax.custom_jvp
def _log_tail(x: Array) -> Array:
    small = _tail(jnp.abs(x))
    far = x > _FAR
    logarithm = jnp.log(jnp.where(far, x + _excess(jnp.where(far, x, _FAR)), small))
    positive = jnp.where(far, -x * (x / 2) - _LOG_ROOT_2PI - logarithm, logarithm)
    return jnp.where(x < 0, jnp.log1p(-small), positive)


@_log_tail.defjvp
def _log_tail_jvp(x: tuple[Array], dx: tuple[Array]) -> _Pair:
    return _log_tail(*x), -_hazard(*x) * dx[0]


@jax.custom_jvp
def _hazard(x: Array) -> Array:
    """φ/H."""
    far = x > _FAR
    near = jnp.where(far, _FAR, x)
    return jnp.where(far, x + _excess(jnp.where(far, x, _FAR)), _density(near) / _tail(near))


@_hazard.defjvp
def _hazard_jvp(xs: tuple[Array], dx: tuple[Array]) -> _Pair:
    (x,) = xs
    far = x > _FAR
    near = jnp.where(far | (x < -_UNDERFLOW), -_UNDERFLOW, x)
    hazard = _hazard(x)
    bounded = jnp.where(far, 0.0, hazard)
    # Far out the slope is 1 - 1/x² + ..., which hazard * (hazard - x) would lose to cancellation.
    slope = jnp.where(far, 1 - _variance(jnp.where(far, x, _FAR)), bounded * (bounded - near))
    return hazard, slope * dx[0]


def _variance(x: Array) -> Array:
    """The variance of a standard normal variable that is known to exceed a large x."""
    return -jax.jvp(_excess, (x,), (jnp.ones_like(x),))[1]


@jax.custom_jvp
def _log2cosh(x: Array) -> Array:
    return jnp.abs(x) + jnp.log1p(jnp.exp(-2 * jnp.abs(x)))


@_log2cosh.defjvp
def _log2cosh_jvp(x: tuple[Array], dx: tuple[Array]) -> _Pair:
    return _log2cosh(*x), _tanh(*x) * dx[0]


@jax.custom_jvp
def _tanh(x: Array) -> Array:
    return jnp.tanh(x)


@_tanh.defjvp
def _tanh_jvp(x: tuple[Array], dx: tuple[Array]) -> _Pair:
    return _tanh(*x), _sech2(*x) * dx[0]


@jax.custom_jvp
def _sech2(x: Array) -> Array:
    """1 - tanh², which as written is 0 from x = 19 on."""
    decay = jnp.exp(-2 * jnp.abs(x))
    return 4 * decay / (1 + decay) ** 2


@_sech2.defjvp
def _sech2_jvp(x: tuple[Array], dx: tuple[Array]) -> _Pair:
    value = _sech2(*x)
    return value, -2 * value * _tanh(*x) * dx[0]


@jax.custom_jvp
def _xlogx(x: Array) -> Array:
    return x * jnp.log(jnp.where(x == 0, 1.0, x))


@_xlogx.defjvp
def _xlogx_jvp(x: tuple[Array], dx: tuple[Array]) -> _Pair:
    return _xlogx(*x), (jnp.log(*x) + 1) * dx[0]
