"""The root of z + step loss'(z) = x between two kinks, by Newton's method within a bracket."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import largest
from statmech_jax._jax.sharing import shared
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.integrand import Closed
from statmech_jax.gaussian.proximal.loss import Loss

MOST_STEPS = 200  # bisection alone crosses the whole range of float64 in about 80
_SMALLEST, _LARGEST = 1e-300, 1e300


class _Search(NamedTuple):
    """The state of the search.

    Attributes:
        z: The next point to try.
        stride: The length of the step before the last, of which a Newton step may take half.
        root: The best point so far, or NaN if none had a finite loss.
        low_is_known: Whether the slope at `low` is a number, so that the root is surely above it.
    """

    z: Array
    low: Array
    high: Array
    last_stride: Array
    stride: Array
    root: Array
    low_is_known: Array
    high_is_known: Array
    is_busy: Array


def midpoint(low: Array, high: Array) -> Array:
    """A point that halves a bracket's orders of magnitude, and then its length."""
    near, far = jnp.minimum(abs(low), abs(high)), jnp.maximum(abs(low), abs(high))
    far = jnp.minimum(far, _LARGEST)
    floor = jnp.clip(far * far / 16, _SMALLEST, 1)  # stands for an end at zero
    geometric = jnp.sqrt(jnp.maximum(near, floor)) * jnp.sqrt(far)
    middle = jnp.where(far > 4 * near, jnp.where(high > 0, geometric, -geometric), (low + high) / 2)
    return jnp.where((low < 0) & (high > 0), 0, middle)


def find_root(
    loss: Loss, x: Array, step: Array, closed: Closed, piece: tuple[Array, Array], anchor: Array
) -> Array:
    """The root to rounding, or the nearer end of the `piece`. Not differentiable.

    Where the loss is NaN, the search turns towards `anchor`, where it is finite. If the root may
    lie in such a region, the result is NaN.
    """
    if loss.is_quadratic:
        z = jnp.clip(0, *piece)  # no larger than the root, so it costs no digits
        _, slope, curvature = loss.parabola(z, closed)
        return jnp.clip((x + step * (curvature * z - slope)) / (1 + step * curvature), *piece)

    def advance(now: _Search) -> _Search:
        z = now.z
        value, slope, curvature = loss.parabola(z, closed)
        is_finite = jnp.isfinite(value) & jnp.isfinite(slope)
        is_known = is_finite | (jnp.isinf(slope) & ~jnp.isnan(value))
        push = jnp.where(step == 0, 0, step * slope)
        residual = jnp.where(is_known, z - x + push, jnp.where(z < anchor, -jnp.inf, jnp.inf))
        # The residual rises at least as fast as z, which bounds the root on the other side too.
        above, bound = residual > 0, z - 2 * residual
        low = jnp.where(above, jnp.maximum(now.low, bound), z)
        high = jnp.where(above, z, jnp.minimum(now.high, bound))

        change = residual / (1 + jnp.where(step * curvature > 0, step * curvature, 0))
        is_solved = jnp.isfinite(residual) & (abs(residual) <= 2 * EPS * (abs(x) + abs(push)))
        # A short step proves nothing beside a pole, so it is made long enough to cross a root.
        newton = z - jnp.where(above, 1, -1) * jnp.maximum(abs(change), EPS * abs(z))
        newton = jnp.clip(newton, *piece)
        is_useful = (low <= newton) & (newton <= high) & (abs(change) < now.stride / 2)
        following = jnp.where(is_useful, newton, midpoint(low, high))
        is_closed = ~(high - low > 2 * EPS * abs(z) + _SMALLEST)
        return _Search(
            z=following,
            low=low,
            high=high,
            last_stride=abs(following - z),
            stride=now.last_stride,
            root=jnp.where(is_solved, z - change, jnp.where(is_finite, z, now.root)),
            low_is_known=is_solved | jnp.where(above, now.low_is_known, is_known),
            high_is_known=is_solved | jnp.where(above, is_known, now.high_is_known),
            is_busy=~is_solved & ~is_closed,
        )

    yes, far = jnp.array(True), jnp.array(jnp.inf)
    first = _Search(jnp.clip(x, *piece), *piece, far, far, far * jnp.nan, yes, yes, yes)
    turn = shared(lambda now: select(now.is_busy, advance(now), now), first)
    _, last = lax.while_loop(
        lambda state: largest(state[1].is_busy) & (state[0] < MOST_STEPS),
        lambda state: (state[0] + 1, turn(state[1])),
        (0, first),
    )
    is_found = last.low_is_known & last.high_is_known & ~last.is_busy
    return jnp.where(is_found, jnp.clip(last.root, *piece), jnp.nan)
