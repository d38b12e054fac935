"""`integrate`: the integral of a function of one variable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import is_traced, namespace
from statmech_jax.core.abridged import is_abridged, omitted
from statmech_jax.core.controls import as_float
from statmech_jax.core.precision import EPS, require_float64
from statmech_jax.core.refinement import declare_average, declare_hazard, sketched_at
from statmech_jax.gaussian.accuracy import LAST_LEVEL, ORDER
from statmech_jax.gaussian.checking import checked_unless_nested
from statmech_jax.gaussian.flat import Extent, integral_on_ray
from statmech_jax.gaussian.nested import depth, nestable

_LENGTH = 3.0  # of a finite ray, in the standard deviations by which the levels size their panels
# The shares of a finite range. No break should lie where its rays meet, so they are not round.
_SHARES = np.array([0.4817306219, 1 - 0.4817306219])
_WITNESSES = (0.0, 0.318)  # the integral has a kink where one of the integrand passes an end


def integrate(fn: Callable[[Array], Any], lower: ArrayLike, upper: ArrayLike) -> Any:
    """The integral of `fn(x)` from `lower` to `upper`.

    It has the accuracy and the derivatives of `expect`, in the ends too. `fn` may have kinks and
    jumps, and an integrable singularity at a finite end.

    Args:
        fn: A function of one x that returns a number, an array or a pytree of them.
        lower: A number, which may be infinite.
        upper: Likewise. If it is the smaller one, the integral changes its sign.

    Returns:
        The integral, with the structure of `fn(x)`. One that diverges is NaN.

    Warns:
        ConvergenceWarning: Outside a model, if it does not reach ten digits.

    Examples:
        >>> import jax.numpy as jnp
        >>> import statmech_jax as sm
        >>> round(float(sm.integrate(lambda x: x**3 / jnp.expm1(x), 0, jnp.inf)), 10)
        6.4939394023
    """
    require_float64()
    if not callable(fn):
        raise TypeError(f"fn = {fn!r} must be a function of x, as in sm.integrate(jnp.sin, 0, 1).")
    ends = as_number("lower", lower), as_number("upper", upper)
    return checked_unless_nested("sm.integrate", lambda: over_range(fn, *ends), ends)


def as_number(name: str, value: Any) -> Any:
    """An argument as one float64."""
    number = as_float(name, value)
    if number.ndim:
        raise ValueError(f"{name} has shape {number.shape}, but must be one number. Use jax.vmap.")
    return number


def over_range(fn: Callable[[Array], Any], lower: Any, upper: Any) -> Any:
    """The integral, on one ray from each finite end, or on two from 0."""
    xp = namespace(lower, upper)
    ends = xp.stack([xp.asarray(lower, float), xp.asarray(upper, float)])
    is_finite, sense = ~xp.isinf(ends), np.array([1.0, -1.0])
    start = xp.where(is_finite, ends, 0)
    # A ray from an infinite end is replaced by one toward it, if the other end is infinite too.
    toward = xp.where(xp.isinf(ends[::-1]), xp.sign(ends[::-1]), 1)
    step = xp.where(is_finite.all(), (start[::-1] - start) * _SHARES / _LENGTH, toward)
    is_empty = (~is_finite & is_finite[::-1]) | (~is_finite & (ends[0] == ends[1]))
    end = xp.where(is_finite.all(), _LENGTH, xp.where(is_empty, 0, np.inf))
    grain = xp.minimum(EPS * abs(start) / xp.where(step == 0, np.inf, abs(step)), 1e-2)
    rays = (
        start,
        step,
        Extent(end, grain, jnp.array([is_traced(lower), is_traced(upper)])),
        sense * step * ~is_empty,
    )
    if not is_traced(ends) and is_empty.any() and not is_empty.all():
        rays = jax.tree.map(lambda a: a[~is_empty], rays)

    def along(start: Array, step: Array, extent: Extent, weight: Array) -> Any:
        return scaled(weight, over_ray(lambda t: fn(start + step * t), extent))

    return jax.tree.map(lambda each: each.sum(0), jax.vmap(along)(*jax.tree.map(jnp.asarray, rays)))


def over_ray(fn: Callable[[Array], Any], extent: Extent) -> Any:
    """The integral over t from 0 on, by the rule that the solver or `checked` has chosen."""
    if is_abridged():
        return scaled(omitted("integral"), fn(extent.end + extent.grain))
    if sketched_at():
        t = jnp.asarray(_LENGTH / (1 + np.exp(sketched_at())))
        return jax.tree.map(lambda values: jnp.mean(values, 0), jax.vmap(fn)(t))
    declare_hazard("an average or an integral that diverges is NaN")
    quadrature = declare_average(max_level=LAST_LEVEL, cost=ORDER * (4 * ORDER) ** depth())
    integral = lambda f, closed: integral_on_ray(f, extent, closed, quadrature)
    return nestable(integral, fn, [*map(jnp.array, _WITNESSES)], "The integrand")


def scaled(factor: Any, tree: Any) -> Any:
    """What a user's function returns, times a number."""
    return jax.tree.map(lambda value: factor * value, tree)
