"""The step of pseudo-arclength continuation, for a branch and for a line of transitions alike.

The predictor goes along the tangent, and the corrector solves on the plane across it. The step
stands if the corrector has moved little and the tangent has turned little. Both grow with the
step's length, so they also set the length of the next. Lengths are in the metric of the box.
"""

from typing import NamedTuple

import numpy as np

from statmech_jax.phases.continuation.box import Box
from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.potential import CLEARLY

MAX_CORRECTION = 0.15  # corrector distance over step length; beyond it the curve may have been left
MAX_TURN = 0.25  # of the tangent in one step, in radians
AIMED_STRAIN, MOST_GROWTH = 0.4, 2.5
LAST_STRETCH = 1.001  # a step that would end this close to a limit goes all the way


class Prediction(NamedTuple):
    """A step of this `length` from `start` along its `tangent`.

    Attributes:
        guess: Where the corrector begins.
        normal: That of the plane on which it stays.
        is_last: Whether that plane is a limit of a control.
    """

    box: Box
    start: np.ndarray
    tangent: np.ndarray
    length: float
    guess: np.ndarray
    normal: np.ndarray
    is_last: bool

    def strain(
        self, u: np.ndarray, tangent: np.ndarray, error: np.ndarray, part: slice = slice(None)
    ) -> float:
        """The share of what a step may bend that it took to reach `u`, in a `part` of it."""
        miss = np.maximum(abs(u - self.guess) - CLEARLY * error, 0)
        correction = np.linalg.norm((miss / self.box.width((u + self.guess) / 2))[part])
        alignment = cosine(self.tangent[part], tangent[part], self.box.width(self.start)[part])
        turn = np.sqrt(max(0.0, 2 - 2 * alignment))
        return float(max(correction / self.length / MAX_CORRECTION, turn / MAX_TURN))


def predict(box: Box, u: np.ndarray, tangent: np.ndarray, length: float) -> Prediction:
    """The step of this length, or the one onto a limit if that comes first."""
    limits, room = limits_ahead(box, u, tangent)
    if room.min() > LAST_STRETCH * length:
        guess, normal = box.move(u, length * tangent), tangent / box.width(u) ** 2
        return Prediction(box, u, tangent, length, guess, normal, False)
    length, i = float(room.min()), box.n + room.argmin()
    guess, normal = box.move(u, length * tangent), np.sign(tangent[i]) * axis(u.size, i)
    guess[i] = limits[i - box.n]
    return Prediction(box, u, tangent, length, guess, normal, True)


def limits_ahead(box: Box, u: np.ndarray, tangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The limit that each control heads for, and the length of the step that reaches it."""
    slope = tangent[box.n :]
    limits, never = np.where(slope > 0, *box.limits[::-1]), np.full(slope.size, np.inf)
    with np.errstate(over="ignore"):
        return limits, np.divide(limits - u[box.n :], slope, out=never, where=slope != 0)


def growth(strain: float) -> float:
    """The next step over the last, which had this `strain`."""
    return MOST_GROWTH if strain * MOST_GROWTH < AIMED_STRAIN else AIMED_STRAIN / strain


def cosine(a: np.ndarray, b: np.ndarray, width: np.ndarray) -> float:
    """The cosine of the angle between two steps, in the metric."""
    a, b = a / width, b / width
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1.0))
