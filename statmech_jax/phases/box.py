"""The geometry of the coordinates: their ends, their scales, and how to move among them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypeVar

import numpy as np

from statmech_jax.core.precision import EPS

# An end is evaluated just inside, on a wall, where a logarithm still has derivatives.
_GAP_AT_ZERO, _RELATIVE_GAP, _WALL_AT_INFINITY = 1e-60, 256 * EPS, 1e30


_Result = TypeVar("_Result")


def _remembered(
    method: Callable[["Box", np.ndarray], _Result],
) -> Callable[["Box", np.ndarray], _Result]:
    """Keep recent results, which callers must not change: one step asks for each many times."""

    @wraps(method)
    def recall(box: "Box", z: np.ndarray) -> _Result:
        key = method, z.tobytes()
        if (result := box._recent.get(key)) is None:
            if len(box._recent) > 200:
                box._recent.clear()
            result = box._recent[key] = method(box, z)
        return result

    return recall


@dataclass(frozen=True, eq=False)
class Box:
    """The domain of z, which is the coordinates followed by the controls that vary.

    Attributes:
        ends: The lower and the upper end of each coordinate.
        gaps: The distance from each finite end to its wall.
        scale: The size of each coordinate among the states of the search.
        singular: The ends at which the curvature diverges, as an entropy's does. A state nears
            them exponentially, so steps are taken in the logarithm of the distance.
        limits: The lower and the upper limit of each control.
    """

    ends: np.ndarray
    gaps: np.ndarray
    scale: np.ndarray
    singular: np.ndarray
    limits: np.ndarray
    _recent: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def around(located: np.ndarray, limits: np.ndarray) -> "Box":
        """The box that suits some states, each as `Chart.locate` gives it."""
        y, ends, origin = located[:, 0], located[0, 1:3], located[:, 3]
        finite = np.isfinite(ends)
        magnitude = np.abs(np.where(finite, ends, 0.0) + origin[:, None]).max(axis=0)
        gaps = np.maximum(_RELATIVE_GAP * magnitude, _GAP_AT_ZERO)
        scale = np.minimum(ends[1] - ends[0], 1.0)
        for i, values in enumerate(y.T):
            values = values[np.isfinite(values)]
            if finite[:, i].any():
                reach = np.minimum(values - ends[0, i], ends[1, i] - values).max(initial=0.0)
                scale[i] = min(reach, scale[i]) if reach > 1e-13 else scale[i]
            elif values.size:
                scale[i] = max(1.0, np.median(np.abs(values)))
        return Box(ends, gaps, scale, np.zeros_like(finite), limits)

    def with_limits(self, limits: np.ndarray) -> "Box":
        """The same coordinates with other controls."""
        return replace(self, limits=limits)

    @cached_property
    def n(self) -> int:
        """The number of coordinates."""
        return self.scale.size

    @cached_property
    def walls(self) -> np.ndarray:
        """The lowest and the highest value at which each coordinate is evaluated."""
        inward = np.array([[1.0], [-1.0]])
        finite = np.isfinite(self.ends)
        return np.where(finite, self.ends + inward * self.gaps, -inward * _WALL_AT_INFINITY)

    @cached_property
    def _unbounded(self) -> np.ndarray:
        return np.isinf(self.ends[0]) & np.isinf(self.ends[1])

    @cached_property
    def _control_floor(self) -> np.ndarray:
        lower, upper = self.limits
        return np.where(lower * upper > 0, 0.0, 0.05 * (upper - lower))

    @_remembered
    def reach(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each coordinate's distance to its nearer end, whether that is the upper, and singular.

        Without a finite end the distance is that from zero.
        """
        y = z[: self.n]
        below, above = y - self.ends[0], self.ends[1] - y
        upper = above < below
        distance = np.where(self._unbounded, np.abs(y), np.minimum(below, above))
        return distance, upper, np.where(upper, self.singular[1], self.singular[0])

    @_remembered
    def width(self, z: np.ndarray) -> np.ndarray:
        """The length of a unit step in each component: the metric of the continuation."""
        coordinates = self.reach(z)[0] + np.where(self._unbounded, 1.0, 0.25) * self.scale
        span = self.limits[1] - self.limits[0]
        controls = np.minimum(span, 3 * (np.abs(z[self.n :]) + self._control_floor))
        return np.concatenate([2 * coordinates, controls])

    @_remembered
    def size(self, z: np.ndarray) -> np.ndarray:
        """What the accuracy of each component is relative to."""
        distance, _, singular = self.reach(z)
        floor = np.where(self._unbounded, 1.0, 0.05) * self.scale
        coordinates = np.where(singular, distance, np.maximum(distance, floor))
        return np.concatenate([coordinates, np.abs(z[self.n :]) + self._control_floor])

    def distance(self, a: np.ndarray, b: np.ndarray) -> float:
        """The length of the chord from `a` to `b`."""
        chord = (b - a) / self.width((a + b) / 2)
        return float(np.sqrt(chord @ chord))

    @_remembered
    def on_wall(self, z: np.ndarray) -> np.ndarray:
        """-1 for a coordinate on its lower wall, +1 on its upper wall, else 0."""
        y = z[: self.n]
        return (y >= self.walls[1]).astype(int) - (y <= self.walls[0])

    def touches(self, z: np.ndarray) -> np.ndarray:
        """Which coordinates are on a wall, or off a regular one by no more than noise."""
        distance, _, singular = self.reach(z)
        close = ~singular & ~self._unbounded & (distance < 1e-9 * self.scale)
        return close | (self.on_wall(z) != 0)

    def overshoot(self, z: np.ndarray, step: np.ndarray) -> np.ndarray:
        """How far a step may point through a wall, with the state still counting as on it.

        It may lie between the wall and the end, or beyond a regular end by a rounding bias.
        """
        side = self.on_wall(z)
        if not side.any():
            return np.zeros(z.size)
        room = 1.5 * np.where(side < 0, *self.gaps) + 1e-11 * self.scale * ~self.reach(z)[2]
        return np.append(room * (side * step[: self.n] > 0), np.zeros(z.size - self.n))

    def inward(self, z: np.ndarray) -> np.ndarray:
        """For each component, the sign of a step that stays inside."""
        high = z[self.n :] > self.limits.mean(axis=0)
        return np.where(np.concatenate([self.reach(z)[1], high]), -1.0, 1.0)

    def contains(self, z: np.ndarray, margin: float = 0.0) -> bool:
        """Whether the controls are within their limits, widened by `margin` of their size."""
        controls, slack = z[self.n :], margin * self.size(z)[self.n :]
        return bool(
            ((self.limits[0] - slack <= controls) & (controls <= self.limits[1] + slack)).all()
        )

    def move(self, z: np.ndarray, step: np.ndarray) -> np.ndarray:
        """`z + step` to first order, without passing a wall."""
        moved = z + step
        y = moved[: self.n]
        distance, upper, singular = self.reach(z)
        if singular.any():
            sign = np.where(upper, -1.0, 1.0)
            away = sign * step[: self.n]
            ratio = np.clip(away / np.where(singular, distance, 1.0), -200, 200)
            change = np.minimum(distance * np.expm1(ratio), np.abs(away) + 0.1 * self.scale)
            end = np.where(upper, self.ends[1], self.ends[0])
            curved = np.where(
                ratio < -1, end + sign * distance * np.exp(ratio), z[: self.n] + sign * change
            )
            y = np.where(singular, curved, y)
        moved[: self.n] = np.minimum(np.maximum(y, self.walls[0]), self.walls[1])
        return moved
