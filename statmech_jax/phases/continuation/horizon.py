"""Where f is evaluated for a coordinate that is at an infinite end.

At the bound itself e^-x has underflowed and 1 - tanh x is rounding, so the gradient could not say
whether the state is stable. Its *horizon* is the farthest place at which float64 still resolves
that gradient. It depends on the formula, and may depend on the controls and the other coordinates.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from statmech_jax.phases.continuation.box import BOUND_AT_INFINITY, Box

# The distances to try, from the finite end or from zero. They are close where exponentials fade.
LADDER = np.concatenate([np.geomspace(1e-6, 1e8, 232), np.geomspace(1e10, BOUND_AT_INFINITY, 31)])
STEPS = (1e-3, 1e-2, 1e-1)  # relative: a long one rises above rounding, and a steep f needs a short
MISMATCH = 0.02  # between the change of the slope over one of them and what the curvature says
LEAST_CURVATURE = 1e-80  # in ln x: f has long reached its limit, and nothing underflows yet
CELL = 0.03  # a relative change of z within which a horizon is kept
OFF_SPECIAL = 1e-3  # a relative step off the values at which the leading term of f vanishes

Derivatives = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]
"""f, its gradient and its Hessian at a z."""


class Horizons:
    """The horizons of one potential, each found when it is first needed."""

    def __init__(self, box: Box) -> None:
        self.box = box
        self._cells: dict[bytes, np.ndarray] = {}
        self._last_rung: dict[tuple[int, bool], int] = {}

    def place(self, z: np.ndarray, derivatives: Derivatives) -> np.ndarray:
        """`z`, with each coordinate that is at infinity on its horizon."""
        box, far = self.box, np.flatnonzero(self.box.at_infinity(z))
        floor = np.maximum(box.size(z) - np.abs(z), np.append(box.scale, z[box.n :] * 0))
        cell = np.round(np.arcsinh(z / (floor + 1 / BOUND_AT_INFINITY)) / CELL).tobytes()
        if cell not in self._cells:
            inside = np.append(box.on_bound(z) == 0, np.ones(z.size - box.n))
            near = box.move(z, OFF_SPECIAL * inside * box.inward(z) * box.size(z))
            sides = np.sign(z[far])
            near[far] = box.origin[far] + sides * box.scale[far]
            for i, side in zip(far.tolist(), sides, strict=True):
                near[i] = self._search(near, i, side, derivatives)
            self._cells[cell] = near[far]
        placed = z.copy()
        placed[far] = self._cells[cell]
        return placed

    def _search(self, z: np.ndarray, i: int, side: float, derivatives: Derivatives) -> float:
        """The horizon of one coordinate, looked for from where it was the last time."""
        origin, last = self.box.origin[i], len(LADDER) - 1

        def along(distance: float) -> tuple[float, float]:
            f, grad, hess = derivatives(
                np.where(np.arange(z.size) == i, origin + side * distance, z)
            )
            return (side * grad[i], hess[i, i]) if np.isfinite(f) else (np.nan, np.nan)

        @cache
        def is_resolved(rung: int) -> bool:
            distance = LADDER[rung]
            slope, curvature = along(distance)
            if not LEAST_CURVATURE < abs(curvature) * distance**2 < np.inf:
                return False
            for step in distance * np.array(STEPS):
                next_slope, next_curvature = along(distance + step)
                expected = step * (curvature + next_curvature) / 2
                if abs(next_slope - slope - expected) < MISMATCH * abs(expected):
                    return True
            return False

        start = self._last_rung.get((i, side > 0), last)
        rung = next(filter(is_resolved, range(start, -1, -1)), last)
        while rung < last and is_resolved(rung + 1):
            rung += 1
        self._last_rung[i, side > 0] = rung
        return origin + side * LADDER[rung]
