"""The geometry of the coordinates: their ends, their scales, and how to move among them.

Its methods take NumPy arrays, or traced ones in a box that is traced too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.precision import EPS

# An end is evaluated just inside, on a bound, where a logarithm still has derivatives.
GAP_AT_ZERO, RELATIVE_GAP, BOUND_AT_INFINITY = 1e-60, 256 * EPS, 1e70
LEAST_SCALE = 1e-13  # states that all lie closer to an end say nothing of the scale
# Shares of the scale, or of a control's range, that stand in for a distance near zero.
SIZE_FLOOR, WIDTH_FLOOR, GROWTH_FLOOR = 0.05, 0.25, 0.1
TOUCHING = 1e-9  # a share of the scale that is noise
ROUNDING_BIAS = 1e-11  # the share of the scale by which a state may seem to lie beyond its end
GAP_MARGIN = 1.5  # a step of this many gaps reaches the end
LARGEST_EXPONENT = 200  # of a step in the logarithm of a distance
REMEMBERED = 200  # results: a few steps' worth

Vector = Float[Any, " components"]
"""A z or a step: a NumPy array, or a traced one."""

_Result = TypeVar("_Result")


class NearestEnd(NamedTuple):
    """For each coordinate. Without a finite end the distance is that from zero."""

    distance: Float[Array, " coordinates"]
    is_upper: Bool[Array, " coordinates"]
    is_singular: Bool[Array, " coordinates"]


class _derived(cached_property[_Result]):
    """A property that is kept, unless it belongs to the trace that is under way."""

    def __get__(self, box: Any, owner: type | None = None) -> Any:
        is_traced = box is not None and not isinstance(box.ends, np.ndarray)
        return self.func(box) if is_traced else super().__get__(box, owner)


def _remembered(method: Callable[["Box", Vector], _Result]) -> Callable[["Box", Vector], _Result]:
    """Keep recent results, which callers must not change: one step asks for each many times."""

    @wraps(method)
    def recall(box: "Box", z: Vector) -> _Result:
        if not isinstance(z, np.ndarray):
            return method(box, z)
        key = method.__name__, z.tobytes()
        if (result := box._recent.get(key)) is None:
            if len(box._recent) > REMEMBERED:
                box._recent.clear()
            result = box._recent[key] = method(box, z)
        return result

    return recall


@dataclass(frozen=True, eq=False)
class Box:
    """The domain of z, which is the coordinates followed by the controls that vary.

    Attributes:
        ends: The lower and the upper end of each coordinate.
        gaps: The distance from each finite end to its bound.
        scale: The size of each coordinate among the states of the search.
        singular: The ends at which the curvature diverges, as an entropy's does. A state nears
            them exponentially, so steps are taken in the logarithm of the distance.
        horizons: The bounds toward infinite ends.
        limits: The lower and the upper limit of each control.
    """

    ends: Float[Any, "2 coordinates"]
    gaps: Float[Any, "2 coordinates"]
    scale: Float[Any, " coordinates"]
    singular: Bool[Any, "2 coordinates"]
    horizons: Float[Any, "2 coordinates"]
    limits: Float[Any, "2 controls"]
    _recent: dict = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def around(located: Float[np.ndarray, "states 4 coordinates"], limits: np.ndarray) -> "Box":
        """The box that suits some states, each as `Coordinates.locate` gives it."""
        y, ends, origin = located[:, 0], located[0, 1:3], located[:, 3]
        finite = np.isfinite(ends)
        magnitude = np.abs(np.where(finite, ends, 0.0) + origin[:, None]).max(axis=0)
        gaps = np.maximum(RELATIVE_GAP * magnitude, GAP_AT_ZERO)
        scale = np.minimum(ends[1] - ends[0], 1.0)
        for i, values in enumerate(y.T):
            values = values[np.isfinite(values)]
            if finite[:, i].any():
                farthest = np.minimum(values - ends[0, i], ends[1, i] - values).max(initial=0.0)
                scale[i] = min(farthest, scale[i]) if farthest > LEAST_SCALE else scale[i]
            elif values.size:
                scale[i] = max(1.0, np.median(np.abs(values)))
        horizons = np.outer([-1, 1], np.full(scale.size, BOUND_AT_INFINITY))
        return Box(ends, gaps, scale, np.zeros_like(finite), horizons, limits)

    def with_limits(self, limits: np.ndarray) -> "Box":
        """The same coordinates with other controls."""
        return replace(self, limits=limits)

    def repeated(self, count: int) -> "Box":
        """The box of `count` states that share their controls."""
        if count not in self._recent:
            fields = self.ends, self.gaps, self.scale, self.singular, self.horizons
            parts = (np.tile(field, count) for field in fields)
            self._recent[count] = self if count == 1 else Box(*parts, limits=self.limits)
        return self._recent[count]

    @cached_property
    def n(self) -> int:
        """The number of coordinates."""
        return self.scale.size

    @_derived
    def bounds(self) -> Float[Any, "2 coordinates"]:
        """The lowest and the highest value at which each coordinate is evaluated."""
        xp, inward = namespace(self.ends), np.array([[1.0], [-1.0]])
        inside = self.ends + inward * self.gaps
        return xp.where(xp.isfinite(self.ends), inside, self.horizons)

    @cached_property
    def origin(self) -> Float[np.ndarray, " coordinates"]:
        """The finite end of each coordinate, the lower of two, and zero on the whole line."""
        return np.select(list(np.isfinite(self.ends)), list(self.ends), 0.0)

    @_derived
    def _unbounded(self) -> Bool[Any, " coordinates"]:
        return namespace(self.ends).isinf(self.ends).all(axis=0)

    @_derived
    def _control_floor(self) -> Float[Any, " controls"]:
        lower, upper = self.limits
        return namespace(lower).where(lower * upper > 0, 0.0, SIZE_FLOOR * (upper - lower))

    @_remembered
    def nearest_end(self, z: Vector) -> NearestEnd:
        """Where each coordinate lies in its domain."""
        xp, y = z.__array_namespace__(), z[: self.n]
        below, above = y - self.ends[0], self.ends[1] - y
        upper = above < below
        distance = xp.where(self._unbounded, xp.abs(y), xp.minimum(below, above))
        return NearestEnd(distance, upper, xp.where(upper, self.singular[1], self.singular[0]))

    @_remembered
    def width(self, z: Vector) -> Vector:
        """The length of a unit step in each component: the metric of the continuation."""
        xp, span = z.__array_namespace__(), self.limits[1] - self.limits[0]
        floor = xp.where(self._unbounded, 1.0, WIDTH_FLOOR) * self.scale
        controls = xp.minimum(span, 3 * (xp.abs(z[self.n :]) + self._control_floor))
        return xp.concatenate([2 * (self.nearest_end(z).distance + floor), controls])

    @_remembered
    def size(self, z: Vector) -> Vector:
        """What the accuracy of each component is relative to."""
        xp, (distance, _, singular) = z.__array_namespace__(), self.nearest_end(z)
        floor = xp.where(self._unbounded, 1.0, SIZE_FLOOR) * self.scale
        coordinates = xp.where(singular, distance, xp.maximum(distance, floor))
        return xp.concatenate([coordinates, xp.abs(z[self.n :]) + self._control_floor])

    def distance(self, a: np.ndarray, b: np.ndarray) -> float:
        """The length of the chord from `a` to `b`."""
        chord = (b - a) / self.width((a + b) / 2)
        return float(np.sqrt(chord @ chord))

    @_remembered
    def on_bound(self, z: Vector) -> Int[Any, " coordinates"]:
        """-1 for a coordinate on its lower bound, +1 on its upper bound, else 0."""
        y = z[: self.n]
        return (y >= self.bounds[1]).astype(int) - (y <= self.bounds[0])

    @_remembered
    def at_infinity(self, z: Vector) -> Bool[Any, " coordinates"]:
        """Which coordinates are on the bound of an infinite end."""
        xp, side = z.__array_namespace__(), self.on_bound(z)
        return (side != 0) & xp.isinf(xp.where(side < 0, *self.ends))

    @_remembered
    def to_end(self, z: Vector) -> Float[Any, " coordinates"]:
        """The step to its end, for each coordinate on the bound of a finite one."""
        xp, side = z.__array_namespace__(), self.on_bound(z)
        end = xp.where(side < 0, *self.ends)
        return xp.where((side != 0) & xp.isfinite(end), end - z[: self.n], 0.0)

    def touches(self, z: np.ndarray) -> np.ndarray:
        """Which coordinates are on a bound, or off a regular one by no more than noise."""
        distance, _, singular = self.nearest_end(z)
        close = ~singular & ~self._unbounded & (distance < TOUCHING * self.scale)
        return close | (self.on_bound(z) != 0)

    def overshoot(self, z: Vector, step: Vector) -> Vector:
        """How far a step may point through a bound, with the state still counting as on it.

        It may lie between the bound and the end, or beyond a regular end by a rounding bias.
        """
        xp, side = z.__array_namespace__(), self.on_bound(z)
        if xp is np and not side.any():
            return np.zeros(z.size)
        room = GAP_MARGIN * xp.where(side < 0, *self.gaps)
        room += ROUNDING_BIAS * self.scale * ~self.nearest_end(z).is_singular
        return xp.append(room * (side * step[: self.n] > 0), np.zeros(z.size - self.n))

    def inward(self, z: Vector) -> Vector:
        """For each component, the sign of a step that stays inside."""
        xp, high = z.__array_namespace__(), z[self.n :] > self.limits.mean(axis=0)
        return xp.where(xp.concatenate([self.nearest_end(z).is_upper, high]), -1.0, 1.0)

    def contains(self, z: np.ndarray, margin: float = 0.0) -> bool:
        """Whether the controls are within their limits, widened by `margin` of their size."""
        controls, slack = z[self.n :], margin * self.size(z)[self.n :]
        return bool(
            ((self.limits[0] - slack <= controls) & (controls <= self.limits[1] + slack)).all()
        )

    def move(self, z: Vector, step: Vector) -> Vector:
        """`z + step` to first order, without passing a bound."""
        xp, moved = z.__array_namespace__(), z + step
        y, (distance, upper, singular) = moved[: self.n], self.nearest_end(z)
        if xp is not np or singular.any():
            sign = xp.where(upper, -1.0, 1.0)
            away = sign * step[: self.n]
            ratio = (away / xp.where(singular, distance, 1.0)).clip(
                -LARGEST_EXPONENT, LARGEST_EXPONENT
            )
            change = xp.minimum(
                distance * xp.expm1(ratio), xp.abs(away) + GROWTH_FLOOR * self.scale
            )
            from_end = xp.where(upper, self.ends[1], self.ends[0]) + sign * distance * xp.exp(ratio)
            y = xp.where(singular, xp.where(ratio < -1, from_end, z[: self.n] + sign * change), y)
        y = xp.minimum(xp.maximum(y, self.bounds[0]), self.bounds[1])
        return xp.concatenate([y, moved[self.n :]])


jax.tree_util.register_dataclass(
    Box, ("ends", "gaps", "scale", "singular", "horizons", "limits"), (), ("_recent",)
)
