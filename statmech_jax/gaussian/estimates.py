"""Samples in place of what has no bound.

Where the interpreter leaves a `Gap`, the radius is the spread of that value over a few real points.
What goes into the gap must still be bounded, so the rest of the program keeps its guarantee.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from statmech_jax._jax.programs import label
from statmech_jax.bounds.balls import Ball, Logarithm
from statmech_jax.bounds.interpreter import Gap
from statmech_jax.gaussian.switches import is_restated

WIDE = 100.0  # in place of the finest panel of an average that has needed no narrow one
SAMPLES = "samples"  # the name of their axis
_OVERGROWN = 1e8  # a bound over the values seen, which shows a peak between the samples
_RIDGE = 0.15  # an inner panel so narrow that no single peak needs it on two distant lines
_TINY = 1e-300


class Disc(NamedTuple):
    """Where bounds are wanted, with the lanes last.

    Attributes:
        rounding: That of a point near the centre.
        spread: The samples lie this far from the centre, on both sides of each axis.
        unit: The standard deviation of a scalar x, or 0 if inner averages need no watching.
    """

    centre: Any
    radius: Any
    rounding: Any
    spread: Any
    unit: Any


def offsets(shape: tuple[int, ...], has_inner_average: bool) -> tuple[np.ndarray, np.ndarray]:
    """Those of the samples, in spreads and in units, each with an axis for the lanes.

    They are the centre and both sides of each axis, and then two distant lines if those are needed.
    """
    axes = np.eye(np.prod(shape, dtype=int)).reshape(-1, *shape, 1)
    near = np.concatenate([0 * axes[:1], axes, -axes])
    if shape or not has_inner_average:
        return near, 0 * near
    return np.vstack([near, [[-2], [2]]]), np.vstack([0 * near, [[-1], [1]]])


def is_inner_average(eqn: JaxprEqn) -> bool:
    """Whether it is the marker of one."""
    return label(eqn) == "_witnessed" and not is_restated(eqn)


def from_samples(
    disc: Disc, gap: Gap, eqn: JaxprEqn, sources: Sequence[Ball], values: Sequence[Array]
) -> list[Ball]:
    """An `Estimate`, in each member of a batch of samples. The first member is the centre."""
    is_near = lax.axis_index(SAMPLES) <= 2 * disc.centre.size
    stretch = jnp.where(disc.spread > 0, disc.radius / disc.spread, 0).sum()

    def spread(value: Array) -> Array:
        if jnp.iscomplexobj(value):
            return spread(value.real) + spread(value.imag)
        highest = lambda v: lax.pmax(jnp.where(is_near, v, -jnp.inf), SAMPLES)
        return jnp.maximum(highest(value) - value, highest(-value) + value)

    # Far in a heavy tail, loss(x + e) - loss(e) has the radius of its terms.
    is_bounded, cancelled = jnp.array(True), (disc.radius**2).sum()
    for a in (source for source in sources if not source.is_exact):
        is_tame = a.radius <= _OVERGROWN * (1 + abs(a.centre) + spread(a.centre)) + cancelled
        is_bounded &= (is_tame | ~jnp.isfinite(a.centre)).all()
    if is_inner_average(eqn) and not disc.centre.ndim:
        is_bounded &= _has_no_peak_between_lines(disc, sources[-1].centre, is_near)
    nothing = jnp.where(is_bounded, 0, jnp.inf)

    def logarithm(value: Array) -> Logarithm:
        centre, is_flipped = jnp.log(abs(value) + _TINY), spread(1.0 * (value.real < 0)) > 0
        radius = jnp.where(is_flipped, jnp.inf, stretch * spread(centre) + nothing)
        return Logarithm(centre, radius, centre + radius)

    return [Ball(v, stretch * spread(v) + nothing, partial(logarithm, v)) for v in values]


def _has_no_peak_between_lines(disc: Disc, finest: Array, is_near: Array) -> Array:
    """An inner average needs a panel about as narrow as its line is near to a peak in the plane.

    So the outer panel must be no wider, unless the inner one is as narrow on a distant line too.
    That is a ridge, which every line crosses. A peak within the outer panel is over four times as
    far from those lines as from a near one, and the panels narrow in steps of two.
    """
    near, distant = (lax.pmin(jnp.where(own, finest, WIDE), SAMPLES) for own in (is_near, ~is_near))
    is_ridge = distant <= jnp.minimum(2 * near, _RIDGE)
    return (is_ridge | (disc.spread <= near * disc.unit) | (disc.unit == 0)).all()


def witnessed(value: Array, witness: Array, finest: Array) -> Array:
    """A quadrature's `value`, as an average around it should see it.

    Args:
        value: It is returned as it is.
        witness: Something that has the kinks of `value`, and is no smoother.
        finest: The narrowest panel that the quadrature needed, in standard deviations.
    """
    return value * _witnessed(*lax.stop_gradient((witness, finest)))


@jax.custom_jvp
def _witnessed(witness: Array, finest: Array) -> Array:
    return jnp.ones(())


@partial(_witnessed.defjvp, symbolic_zeros=True)
def _witnessed_jvp(primals: tuple, _: tuple) -> tuple:
    one = _witnessed(*primals)
    return one, SymbolicZero(jax.typeof(one))
