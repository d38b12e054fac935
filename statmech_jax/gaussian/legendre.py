"""The Gauss–Legendre nodes of one panel, and the matrices that act on the values there."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from statmech_jax.gaussian.accuracy import ORDER

SIDES = np.array([-1.0, 1.0])


def gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The Gauss–Legendre nodes and weights on (0, 1)."""
    nodes, weights = legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


NODES, WEIGHTS = gauss(ORDER)


class PanelRule(NamedTuple):
    """After Gauss's nodes may come its two ends, and then the two sides of the break at its start.

    Attributes:
        widths: The distance of each node from the start, in widths of the panel.
        margins: And in margins of the break.
        powers: The integrals with each power of the distance from the centre, in half-widths.
        last: The value at the outermost node.
        nulls: The two highest Legendre coefficients, and what a jump beside an end could add.
        sides: The values beside the break.
    """

    widths: np.ndarray
    margins: np.ndarray
    powers: np.ndarray
    last: np.ndarray
    nulls: np.ndarray
    sides: np.ndarray

    @staticmethod
    def of(degree: int, has_ends: bool, has_sides: bool) -> "PanelRule":
        """That with powers up to this degree."""
        ends, sides = 2 * has_ends, 2 * has_sides
        unit = np.eye(ORDER + ends + sides)
        inner, u = unit[:ORDER], 2 * NODES - 1
        coefficients = np.linalg.solve(legendre.legvander(u, ORDER - 1), inner)
        misfits = unit[ORDER:][:ends] - legendre.legvander(SIDES[:ends], ORDER - 1) @ coefficients
        return PanelRule(
            widths=np.concatenate([NODES, [0, 1][:ends], [0, 0][:sides]]),
            margins=np.concatenate([0 * NODES, [1, 0][:ends], SIDES[:sides]]),
            powers=WEIGHTS * u ** np.arange(degree + 1)[:, None] @ inner,
            last=inner[-1:],
            nulls=np.vstack([coefficients[-2:], NODES[0] * misfits]),
            sides=unit[ORDER + ends :],
        )

    @property
    def is_beside(self) -> np.ndarray:
        """Which nodes are the sides of the break."""
        return self.sides.sum(axis=0) > 0
