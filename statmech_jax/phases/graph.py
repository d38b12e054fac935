"""Arcs of constant stability, and the special points at which they meet."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import scipy  # its submodules load on first use

from statmech_jax.core.precision import EPS
from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import Signature, assess, axis, correct, signature


@dataclass(eq=False)
class Node:
    """Where an arc ends.

    Attributes:
        kind: "fold", where a curvature changes sign on a smooth curve; "pinch", where one only
            touches zero; "branch", where curves cross; "wall", where a coordinate meets its end;
            "fade", where one just gets too close to its end to tell; "limit", at a limit of the
            control; "lost", where the curve could not be followed.
        ports: A nearby state on each arc that may start here, heading outward.
    """

    kind: Literal["fold", "pinch", "branch", "wall", "fade", "limit", "lost"]
    point: Point
    condition: Condition | None = None
    ports: list[Point] = field(default_factory=list)


@dataclass(eq=False)
class Arc:
    """States of one signature, in ascending order of the control, from one node to the next."""

    land: Landscape
    points: list[Point]
    nodes: tuple[Node, Node]
    signature: Signature
    held: np.ndarray

    @property
    def stable(self) -> bool:
        """Whether its states have the declared curvature."""
        return not any(self.signature)

    @cached_property
    def values(self) -> np.ndarray:
        """The control at each point. Rounding may not undo the order."""
        return np.maximum.accumulate([p.value for p in self.points])

    def covers(self, value: float) -> bool:
        """Whether the arc has a state at this value of the control."""
        return bool(self.values[0] <= value <= self.values[-1])

    def segment(self, value: float) -> tuple[Point, Point]:
        """The neighbouring points on either side of a value of the control."""
        i = int(np.clip(np.searchsorted(self.values, value), 1, len(self.points) - 1))
        return self.points[i - 1], self.points[i]

    def guess(self, value: float) -> np.ndarray:
        """z at a value of the control, by interpolation."""
        a, b = self.segment(value)
        curve = spline(self.land, a, b)
        inside = a.value < value < b.value
        z = curve(
            find_zero(lambda t: curve(t)[-1] - value, 1e-9) if inside else float(value > a.value)
        )
        z[-1] = value
        return z

    def at(self, value: float) -> Point:
        """The state at a value of the control."""
        land, (a, b) = self.land, self.segment(value)
        if not a.value < value < b.value:
            return a if value <= a.value else b
        z, level = self.guess(value), max(a.level, b.level)
        point = correct(land, z, self.held, level, axis(z.size, -1))
        if (
            point is None
            or land.box.distance(z, point.z) > 0.1 * land.box.distance(a.z, b.z)
            or signature(land, point) != self.signature
        ):
            point = root_between(land, a, b, self.held, lambda p: p.value - value)
        if point is None:
            point = land.evaluate(z, self.held, level)
            point.tangent, point.error = a.tangent, np.abs(b.z - a.z)
            land.measure_noise(point)
            return point
        return assess(land, point)


def spline(land: Landscape, a: Point, b: Point) -> Callable[[float], np.ndarray]:
    """The cubic from `a` to `b` along their tangents, over the unit interval."""
    chord, length = b.z - a.z, land.box.distance(a.z, b.z)
    start, end = length * a.tangent - chord, length * b.tangent - chord
    distance, _, singular = land.box.reach(a.z)
    # Near a singular end the distance may change many times over, which no cubic follows.
    steep = np.append(
        singular & (np.abs(chord[:-1]) > 0.3 * np.minimum(distance, land.box.reach(b.z)[0])), False
    )
    origin = np.append(np.where(land.box.reach(a.z)[1], *land.box.ends[::-1]), 0.0)[steep]

    def curve(t: float) -> np.ndarray:
        z = a.z + t * chord + t * (1 - t) * ((1 - t) * start - t * end)
        if origin.size:
            z[steep] = (
                origin
                + (a.z[steep] - origin) * ((b.z[steep] - origin) / (a.z[steep] - origin)) ** t
            )
        z[:-1] = np.minimum(np.maximum(z[:-1], land.box.walls[0]), land.box.walls[1])
        return z if t < 1 else b.z.copy()

    return curve


def find_zero(function: Callable[[float], float], tolerance: float = 4 * EPS) -> float:
    """A zero of a function that changes sign over the unit interval."""
    return float(
        scipy.optimize.brentq(function, 0.0, 1.0, xtol=tolerance, rtol=4 * EPS, disp=False)
    )  # type: ignore


def root_between(
    land: Landscape, a: Point, b: Point, held: np.ndarray, test: Callable[[Point], float]
) -> Point | None:
    """The state between two neighbours at which `test` changes sign."""
    curve, level = spline(land, a, b), max(a.level, b.level)
    normal = (b.z - a.z) / land.box.width(a.z) ** 2
    found: dict[float, Point] = {0.0: a, 1.0: b}

    def function(t: float) -> float:
        if t not in found:
            if (point := correct(land, curve(t), held, level, normal, steps=15)) is None:
                raise FloatingPointError
            found[t] = point
        if np.isnan(value := test(found[t])):
            raise FloatingPointError
        return value

    try:
        if function(0.0) * function(1.0) > 0:
            return None
        return found[find_zero(function, 1e-15 / max(land.box.distance(a.z, b.z), 1e-12))]
    except FloatingPointError:
        return None
