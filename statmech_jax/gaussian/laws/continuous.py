"""Laws with a density. Each is an integral in a variable that makes its own density smooth."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import is_traced
from statmech_jax._jax.derivatives import batch_like, nan_tangent
from statmech_jax.gaussian.expect import expect
from statmech_jax.gaussian.flat import Extent
from statmech_jax.gaussian.integrate import over_range, over_ray, scaled
from statmech_jax.gaussian.laws.law import Function, Law, parameter, required, weighted_sum

_REAL = "(-inf, inf)"
_CLOSED = 1e-7  # a distance of a ratio from 1, within which second derivatives keep few digits
_AS_NORMAL = 1e30  # degrees of freedom
_BY_SERIES = 50.0  # from so many on, the difference of two log-gammas would lose digits


class Normal(Law):
    """The normal law. `var` may be 0."""

    mean: Any
    var: Any

    def __init__(self, mean: ArrayLike = 0.0, var: ArrayLike = 1.0) -> None:
        self.mean, self.var = parameter(self, "mean", mean, _REAL), parameter(self, "var", var)

    def _average(self, fn: Function) -> Any:
        return expect(fn, self.mean, self.var)


class Uniform(Law):
    """The uniform law between two finite ends, which may be equal."""

    lower: Any
    width: Any

    def __init__(self, lower: ArrayLike = 0.0, upper: ArrayLike = 1.0) -> None:
        self.lower = parameter(self, "lower", lower, _REAL)
        self.width = required(
            parameter(self, "upper", upper, _REAL) - self.lower,
            lambda width: width >= 0,
            lambda _: f"Uniform: lower = {lower} must not be above upper = {upper}.",
            "lower of Uniform is above upper",
        )

    def _average(self, fn: Function) -> Any:
        return over_range(lambda u: fn(self.lower + self.width * u), 0.0, 1.0)


class Laplace(Law):
    """The law with the density exp(−|x|/scale)/(2 scale). `scale` may be 0."""

    scale: Any

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = parameter(self, "scale", scale)

    def _average(self, fn: Function) -> Any:
        return scaled(0.5, _symmetric(fn, self.scale, lambda t: jnp.exp(-t)))


class Cauchy(Law):
    """The Cauchy or Lorentz law with the half width `scale`, which may be 0."""

    scale: Any

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = parameter(self, "scale", scale)

    def _average(self, fn: Function) -> Any:
        return scaled(1 / math.pi, _symmetric(fn, self.scale, lambda t: jnp.exp(-_log1p_square(t))))


class StudentT(Law):
    """`scale` times Student's t with `nu` degrees of freedom. At `nu = inf` it is normal."""

    nu: Any
    scale: Any

    def __init__(self, nu: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self.nu, self.scale = parameter(self, "nu", nu, "(0, inf]"), parameter(self, "scale", scale)

    def _average(self, fn: Function) -> Any:
        nu = jnp.minimum(self.nu, _AS_NORMAL)
        power, unit = (nu + 1) / 2, nu**-0.5
        shape = lambda t: jnp.exp(-power * _log1p_square(unit * t))
        return scaled(_student_peak(nu), _symmetric(fn, self.scale, shape))


class Semicircle(Law):
    """Wigner's law on [−radius, radius]. The default has the variance 1."""

    radius: Any

    def __init__(self, radius: ArrayLike = 2.0) -> None:
        self.radius = parameter(self, "radius", radius)

    def _average(self, fn: Function) -> Any:
        at = lambda angle: scaled(jnp.sin(angle) ** 2, fn(self.radius * jnp.cos(angle)))
        return scaled(2 / math.pi, over_range(at, 0.0, math.pi))


class MarchenkoPastur(Law):
    """The spectrum of a sample covariance with `ratio` dimensions for each sample.

    Its mean is 1 and its variance `ratio`. Above 1 it has the weight 1 − 1/ratio at 0.
    """

    ratio: Any

    def __init__(self, ratio: ArrayLike = 1.0) -> None:
        self.ratio = parameter(self, "ratio", ratio)

    def _average(self, fn: Function) -> Any:
        ratio, root = self.ratio, self.ratio**0.5
        gap, width = (1 - ratio) / (1 + root), 4 * root

        def at(angle: Array) -> Any:
            share = jnp.sin(angle) ** 2
            x = gap * gap + width * share
            return scaled(share * jnp.cos(angle) ** 2 / x, fn(x))

        band = scaled(16 / math.pi, over_range(at, 0.0, math.pi / 2))
        if not is_traced(ratio) and ratio <= 1:
            return band
        weight = 1 - 1 / jnp.maximum(ratio, 1)
        at_zero = jax.vmap(fn)(jnp.where(ratio < 1, 1.0, 0.0)[None])
        total = jax.tree.map(jnp.add, band, weighted_sum(weight[None], at_zero))
        if not is_traced(ratio):
            return total
        lost = lambda value: nan_tangent((ratio == 1) & ~jnp.isfinite(value[0]), ratio)
        marked = lambda total, value: total + lost(value) + _without_curvature(ratio)
        return jax.tree.map(marked, total, at_zero)


@jax.custom_jvp
def _without_curvature(ratio: Array) -> Array:
    """Zero, with a second derivative of NaN where the gap closes: there its terms cancel."""
    return batch_like(jnp.zeros(()), ratio)


_without_curvature.defjvps(lambda change, _, r: nan_tangent(abs(r - 1) < _CLOSED, r) * change)


def _symmetric(fn: Function, scale: Any, shape: Function) -> Any:
    """The integral of `fn(scale t) shape(|t|)`. The sides stay apart, since each must converge."""
    endless = Extent(jnp.array(np.inf), jnp.zeros(()), jnp.array(False))
    side = lambda step: over_ray(lambda t: scaled(shape(t), fn(step * t)), endless)
    return jax.tree.map(lambda each: each.sum(0), jax.vmap(side)(scale * jnp.array([-1.0, 1.0])))


@jax.custom_jvp
def _log1p_square(u: Array) -> Array:
    """ln(1 + u²), which has a bound of its own that allows wide panels."""
    return jnp.log1p(u * u)


_log1p_square.defjvps(lambda change, _, u: 2 * u / (1 + u * u) * change)


def _student_peak(nu: Array) -> Array:
    """The density at 0."""
    small, u = jnp.minimum(nu, 2 * _BY_SERIES) / 2, 2 / jnp.maximum(nu, _BY_SERIES / 2)
    direct = gammaln(small + 0.5) - gammaln(small) - jnp.log(small) / 2
    series = -u / 8 + u**3 / 192 - u**5 / 640 + 17 * u**7 / 14336
    return jnp.exp(jnp.where(nu < _BY_SERIES, direct, series)) / math.sqrt(2 * math.pi)
