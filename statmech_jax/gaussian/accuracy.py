"""The levels of the default rule on a line, and the error bound of one panel.

If a function is analytic, and at most M, on a disc of K times a panel's half-width h, then n
Gauss–Legendre nodes are off by at most 64 h M / (15 (ρ² - 1) ρ^(2n - 2)), with ρ = K + √(K² - 1).
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from statmech_jax.core.refinement import QuadratureLevel

ORDER = 16  # n
TINY = 1e-300


class Accuracy(NamedTuple):
    """The settings of one level, or of each lane's.

    Attributes:
        tolerance: The error of a panel, over the average of the integrand's modulus.
        floor: An error that always passes, since that average is unknown on the way up to a peak.
        stretch: K.
        width: That of the first panel to try, in standard deviations.
        reach: How far out an exponential is looked at.
        far: The same for any integrand, where there is no density.
        trials: How many panels a ray may try. It then takes wide ones, and reports their error.
        factor: The bound of the error, over h M.
        fall: ρ^-n, by which the Legendre coefficients fall from the degree n to 2n.
    """

    tolerance: Any
    floor: Any
    stretch: Any
    width: Any
    reach: Any
    far: Any
    trials: Any
    factor: Any
    fall: Any

    @staticmethod
    def of(quadrature: QuadratureLevel) -> "Accuracy":
        """A comparison rule is that of the next level, which has other edges."""
        row = quadrature.level + (quadrature.probe != 0)
        return Accuracy(*jnp.take(np.array(_LEVELS).T, row, axis=1, mode="clip"))


def _level(
    tolerance: float, floor: float, stretch: float, width: float, reach: float, trials: int
) -> Accuracy:
    rho = stretch + math.sqrt(stretch**2 - 1)
    factor = 64 / (15 * (rho**2 - 1) * rho ** (2 * ORDER - 2))
    return Accuracy(
        tolerance, floor, stretch, width, reach, reach**2.5, trials, factor, rho**-ORDER
    )


LOOSE = _level(tolerance=1e-4, floor=1e-20, stretch=1.1, width=3.0, reach=1e4, trials=1500)
"""For a search. The bound is so cautious that the error is often near rounding."""

_LEVELS = (
    LOOSE,
    _level(tolerance=1e-12, floor=1e-32, stretch=1.8, width=2.25, reach=1e8, trials=20_000),
    _level(tolerance=1e-15, floor=TINY, stretch=2.2, width=1.8, reach=1e8, trials=20_000),
    _level(tolerance=1e-15, floor=TINY, stretch=2.2, width=1.3, reach=1e8, trials=20_000),
)
LAST_LEVEL = len(_LEVELS) - 2
