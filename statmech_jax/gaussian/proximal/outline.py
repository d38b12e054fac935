"""What a proximal map must know of a loss, whatever x and step: its kinks, and that it is convex.

A root that is a local minimum proves nothing about a lower one elsewhere. So the slope is sampled
on all scales and on both sides of each kink, and must never fall.
"""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.integrand import Closed
from statmech_jax.gaussian.proximal.kinks import Kinks, find_kinks
from statmech_jax.gaussian.proximal.loss import Loss, ladders

_SLOPE_NOISE = 1e-10  # a relative fall of the slope that is put down to cancellation
_KINK_NOISE = 1e-13  # the same for the two formulas that meet at a kink


class Fault(IntEnum):
    """Why a loss has no proximal map here."""

    NONE = 0
    NOWHERE_FINITE = 1
    TOO_MANY_KINKS = 2
    JUMP = 3
    CONCAVE = 4
    GAP = 5


class Outline(NamedTuple):
    """A loss at given values of what it closes over.

    Attributes:
        kinks: Those with a finite loss on at least one side are used.
        walls: For each side of a kink, whether the loss is infinite there.
        corners: Where the slope jumps, and not only a higher derivative.
        anchor: A place where the loss is finite.
        fault: A `Fault`.
        fault_at: A place near it.
    """

    kinks: Kinks
    walls: Array
    corners: Array
    anchor: Array
    fault: Array
    fault_at: Array

    def trimmed(self) -> "Outline":
        """A concrete outline without its unused entries."""
        used = np.asarray(self.kinks.used)
        kinks, walls, corners = jax.tree.map(lambda a: a[used], self[:3])
        return self._replace(kinks=kinks, walls=walls, corners=corners)


def find_outline(loss: Loss, rungs: int, room: int, closed: Closed) -> Outline:
    """From `rungs` samples on each side of each centre, with `room` for kinks."""
    centres = loss.centres(closed)
    samples, offsets = ladders(centres, rungs)
    kinks, is_complete = find_kinks(loss, closed, centres, samples, room)
    sides = jnp.where(kinks.used[:, None], kinks.sides, jnp.nan)
    value, slope, curvature = jnp.vectorize(lambda z: loss.parabola(z, closed))(sides)
    value = jnp.where(kinks.used[:, None], value, jnp.nan)
    walls, is_inner = value == jnp.inf, jnp.isfinite(value).all(axis=1)
    is_edge = walls.any(axis=1) & jnp.isfinite(value).any(axis=1)

    # Across a kink the two sides differ by its margin and by rounding, even if nothing jumps.
    across = lambda a: jnp.diff(a, axis=1)[:, 0]
    size = lambda a: abs(a).sum(axis=1)
    blur = 2 * kinks.margin + _KINK_NOISE * (1 + abs(kinks.z))
    jumps = is_inner & (abs(across(value)) > blur * size(slope) + _KINK_NOISE * size(value))
    slope_noise = 2 * kinks.margin * size(curvature) + 4 * EPS * size(slope)
    corners = is_edge | (across(slope) > slope_noise)

    values, slopes = loss.tangents(samples, closed)
    # A slope may be the difference of terms as large as it is at a centre. The origin may be none.
    floor = jnp.nan_to_num(abs(slopes[:-1, rungs - 1 : rungs + 1]), posinf=0)
    floor = floor.min(axis=1).max(initial=0)
    noise = _SLOPE_NOISE + 8 * EPS * (abs(samples) + offsets**2)  # as in exp(a - b) far out
    falls = _falls(values, slopes, noise * (abs(slopes) + floor))
    noise = _SLOPE_NOISE * (abs(slope) + floor) + blur[:, None] * abs(curvature)
    kink_falls = _falls(value.ravel(), slope.ravel(), noise.ravel())

    points = jnp.concatenate([centres, kinks.z])
    dips = _dips(loss, closed, points)

    join = lambda *parts: jnp.concatenate([part.ravel() for part in parts])
    z, value, slope = join(samples, sides), join(values, value), join(slopes, slope)
    finite = jnp.isfinite(value) & jnp.isfinite(slope)
    lowest, highest = z.min(where=finite, initial=np.inf), z.max(where=finite, initial=-np.inf)
    signs = {
        Fault.NOWHERE_FINITE: jnp.where(finite.any(), jnp.nan, 0),
        Fault.TOO_MANY_KINKS: jnp.where(is_complete, jnp.nan, 0),
        Fault.JUMP: _nearest(join(kinks.z, points), join(jumps, dips)),
        Fault.CONCAVE: _nearest(z, join(falls, kink_falls)),
        Fault.GAP: _nearest(z, ~jnp.isfinite(value) & (lowest < z) & (z < highest)),
    }
    places = jnp.stack(list(signs.values()))
    first = jnp.isfinite(places).argmax()
    return Outline(
        kinks=kinks._replace(used=is_inner | is_edge),
        walls=walls,
        corners=corners,
        anchor=z[jnp.where(finite, abs(slope) + abs(z), jnp.inf).argmin()],
        fault=jnp.where(jnp.isfinite(places).any(), jnp.array(list(signs))[first], Fault.NONE),
        fault_at=places[first],
    )


def _dips(loss: Loss, closed: Closed, z: Array) -> Array:
    """Whether the loss at these very points is below the tangents beside them, as that of L0 is."""
    reach = _KINK_NOISE * (1 + abs(z))
    value, slope = loss.tangents(z + reach * np.array([[0], [-1], [1]]), closed)
    least = value - 2 * reach * abs(slope) - _SLOPE_NOISE * (1 + abs(value))
    return (value[0] < least[1:]).any(axis=0)


def _falls(value: Array, slope: Array, noise: Array) -> Array:
    """Where, along the last axis, the slope of a finite loss is less than it was just before."""
    slope = jnp.where(jnp.isfinite(value), slope, jnp.nan)
    falls = jnp.diff(slope) < -(noise[..., 1:] + noise[..., :-1])
    return jnp.concatenate([jnp.zeros_like(value[..., :1], bool), falls], axis=-1)


def _nearest(z: Array, marked: Array) -> Array:
    """The marked place that is nearest to the origin, or one that is not finite."""
    above = z.min(where=marked & (z >= 0), initial=np.inf)
    below = z.max(where=marked & (z < 0), initial=-np.inf)
    return jnp.where(above <= -below, above, below)
