"""The radii of elementary and special functions of a ball with a real centre.

Most are the radius of the argument times a bound of the slope on its disc.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.bounds.balls import (
    Ball,
    Logarithm,
    Radius,
    exponential,
    natural_power,
    power,
    product,
    total,
)

_ROOT_2 = math.sqrt(2)
# Up to this modulus H has no zero, and |φ/H| exceeds |u| by less than the second number.
_ZERO_FREE, _HAZARD_EXCESS = 2.8, 5.0


def gaussian_exponent(centre: Array, radius: Array) -> Array:
    """The largest real part of -u²/2 on a disc."""
    c = abs(centre)
    return jnp.where(c > 2 * radius, -((c - radius) ** 2) / 2, radius**2 / 2 - c**2 / 4)


def exp(a: Ball) -> Radius:
    return exponential(a.centre.real, a.radius)


def expm1(a: Ball) -> Radius:
    return total([Ball(jnp.exp(a.centre), *exp(a)), Ball.of(-1.0)])


def log(a: Ball) -> Radius:
    most = lambda: jnp.log(abs(a.logarithm.centre) + a.logarithm.radius)
    return Radius(a.logarithm.radius, lambda: _vanishing(jnp.log(abs(a.logarithm.centre)), most()))


def log1p(a: Ball) -> Radius:
    return log(Ball(1 + a.centre, *total([a, Ball.of(1.0)])))


def real_power(a: Ball, b: Ball) -> Radius:
    if not b.is_exact:
        ln = Ball.of(a.logarithm.centre) if a.is_exact else Ball(*a.logarithm[:2])
        return exponential(ln.centre * b.centre, product(ln, b).radius)
    general, is_natural = power(a, b.centre), (b.centre >= 0) & (b.centre % 1 == 0)
    natural = jnp.where(b.centre == 0, 0, natural_power(a, b.centre).radius)
    return general._replace(radius=jnp.where(is_natural, natural, general.radius))


def hypot(a: Ball, b: Ball) -> Radius:
    squares = [Ball(v.centre**2, *natural_power(v, 2)) for v in (a, b)]
    return power(Ball(squares[0].centre + squares[1].centre, *total(squares)), 1 / 2)


def _least_cosh(a: Ball) -> Array:
    """|cosh u| is at least sinh |Re u|, and 2/π times the distance from its nearest zero."""
    distance = jnp.sqrt(a.centre**2 + math.pi**2 / 4) - a.radius
    rise = jnp.exp(abs(a.centre) - a.radius)
    return jnp.maximum(jnp.maximum(2 / math.pi * distance, (rise - 1 / rise) / 2), 0)


def tanh(a: Ball) -> Radius:
    return Radius(a.radius / _least_cosh(a) ** 2)


def log2cosh(a: Ball) -> Radius:
    return Radius(a.radius * jnp.sqrt(1 + 1 / _least_cosh(a) ** 2))


def cosh(a: Ball) -> Radius:
    def logarithm() -> Logarithm:
        centre = jnp.logaddexp(a.centre, -a.centre) - math.log(2)
        return Logarithm(centre, log2cosh(a).radius, a.most)

    return Radius(a.radius * jnp.sinh(a.most), logarithm)


def sinh(a: Ball) -> Radius:
    def logarithm() -> Logarithm:
        c = abs(a.centre)
        spread = jnp.where(c > a.radius, a.radius / jnp.tanh(c - a.radius), jnp.inf)
        return Logarithm(c + jnp.log(-jnp.expm1(-2 * c) / 2), spread, a.most)

    return Radius(a.radius * jnp.cosh(a.most), logarithm)


def logistic(a: Ball) -> Radius:
    def logarithm() -> Logarithm:
        centre, spread = -jax.nn.softplus(-a.centre), _softplus(a.scaled(-1))
        return Logarithm(centre, spread, centre + spread)

    return Radius(tanh(a.scaled(0.5)).radius / 2, logarithm)


def _softplus(a: Ball) -> Array:
    return a.radius * (jax.nn.sigmoid(a.centre) + logistic(a).radius)


def logaddexp(a: Ball, b: Ball) -> Radius:
    """The larger of the two, plus the softplus of minus their distance."""
    gap = Ball(-abs(a.centre - b.centre), a.radius + b.radius)
    return Radius(jnp.where(a.centre > b.centre, a.radius, b.radius) + _softplus(gap))


def sin(a: Ball) -> Radius:
    return _wave(a, jnp.sin(a.centre), jnp.cos(a.centre))


def cos(a: Ball) -> Radius:
    return _wave(a, jnp.cos(a.centre), jnp.sin(a.centre))


def _wave(a: Ball, value: Array, slope: Array) -> Radius:
    radius = abs(slope) * jnp.sinh(a.radius) + abs(value) * 2 * jnp.sinh(a.radius / 2) ** 2
    return Radius(radius, lambda: _vanishing(jnp.log(abs(value)), a.radius))


def tan(a: Ball) -> Radius:
    least = abs(jnp.cos(a.centre)) - cos(a).radius
    return Radius(a.radius / jnp.maximum(least, 0) ** 2)


def _from_poles(a: Ball, squared_distance: Array) -> Array:
    return jnp.maximum(jnp.sqrt(squared_distance) - a.radius, 0)


def atan(a: Ball) -> Radius:
    return Radius(a.radius / _from_poles(a, 1 + a.centre**2) ** 2)


def asinh(a: Ball) -> Radius:
    return Radius(a.radius / _from_poles(a, 1 + a.centre**2))


def log1p_square(a: Ball) -> Radius:
    """ln(1 + u²) is ln(u + i) + ln(u - i), and its slope is also 2u/(1 + u²)."""
    distance = _from_poles(a, 1 + a.centre**2)
    by_slope = a.radius * a.most / distance**2
    return Radius(2 * jnp.fmin(by_slope, jnp.log1p(a.radius / distance)))


def _from_ends(a: Ball) -> Array:
    """A lower bound of |1 - u²|."""
    return _from_poles(a, (1 - a.centre) ** 2) * _from_poles(a, (1 + a.centre) ** 2)


def atanh(a: Ball) -> Radius:
    return Radius(a.radius / _from_ends(a))


def asin(a: Ball) -> Radius:
    """It serves acos and acosh too."""
    return Radius(a.radius / jnp.sqrt(_from_ends(a)))


def _most_density(a: Ball) -> Array:
    return jnp.exp(gaussian_exponent(a.centre, a.radius)) / math.sqrt(2 * math.pi)


def tail(a: Ball) -> Radius:
    def logarithm() -> Logarithm:
        centre, spread = jax.scipy.special.log_ndtr(-a.centre), log_tail(a).radius
        return Logarithm(centre, spread, centre + spread)

    return Radius(a.radius * _most_density(a), logarithm)


def log_tail(a: Ball) -> Radius:
    """The slope is -φ/H. Right of the imaginary axis |φ/H - u| < 1, and |H/φ| ≤ √(π/2).

    Left of it H(u) = 1 - H(-u), which gives a bound wherever φ is small.
    """
    c, r, density = a.centre, a.radius, _most_density(a)
    left = density / jnp.maximum(1 - math.sqrt(math.pi / 2) * density, 0)
    is_near = jnp.where(c > 0, r**2 - c**2, a.most**2) < _ZERO_FREE**2
    hazard = jnp.where(c + r > 0, jnp.maximum(left, a.most + 1), left)
    return Radius(r * jnp.fmin(hazard, jnp.where(is_near, a.most + _HAZARD_EXCESS, jnp.inf)))


def erf(a: Ball) -> Radius:
    return Radius(2 * tail(a.scaled(_ROOT_2)).radius)


def erfc(a: Ball) -> Radius:
    u = a.scaled(_ROOT_2)
    return product(Ball.of(2.0), Ball(jax.lax.erfc(a.centre) / 2, *tail(u)))


def erfcx(a: Ball) -> Radius:
    """Its slope falls as 1/(Re u)² on the right, and erfcx(u) = 2 exp(u²) - erfcx(-u)."""
    left = a.radius - a.centre
    slope = 2 / math.sqrt(math.pi) / jnp.maximum(1, 2 * jnp.minimum(left, 0) ** 2)
    return Radius(a.radius * (slope + jnp.where(left > 0, 4 * a.most * jnp.exp(left**2), 0)))


def _vanishing(centre: Array, most: Array) -> Logarithm:
    return Logarithm(centre, jnp.full_like(most, jnp.inf), most)
