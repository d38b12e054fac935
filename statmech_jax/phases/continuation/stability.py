"""What the Hessian of a stationary point of any index says."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from statmech_jax._jax.arrays import Array
from statmech_jax.core.problem import nesting
from statmech_jax.phases.continuation.corrector import scaled_inverse
from statmech_jax.phases.continuation.potential import Point, Potential

Signature = tuple[int, ...]


def blocks(potential: Potential, active: np.ndarray) -> Iterator[Int[np.ndarray, " block"]]:
    """The free coordinates, and then what is left as each outer run of one sense is dropped."""
    free = np.flatnonzero(active == 0)
    return (free[first:] for first in nesting(potential.problem.sense[free]))


def signature(potential: Potential, point: Point) -> Signature:
    """For each of the `blocks`, how many more negative curvatures it has than it declares."""
    width, sense = potential.box.width(point.z), potential.problem.sense
    return tuple(
        int(count_negative(point.hess, width, block) - (sense[block] < 0).sum())
        for block in blocks(potential, point.active)
    )


def count_negative(hess: Float[Array, "n n"], width: Array, block: np.ndarray) -> Int[Array, ""]:
    """The number of negative eigenvalues of a block, whose rows may differ greatly in size."""
    xp, matrix = hess.__array_namespace__(), hess[block[:, None], block]
    if block.size > 1:
        matrix = matrix * width[block] * width[block, None]
        for _ in range(2):
            rows = xp.sqrt(xp.abs(matrix).max(axis=1))
            rows = xp.where(rows == 0, 1.0, rows)
            matrix = matrix / xp.outer(rows, rows)
        matrix = xp.linalg.eigvalsh(matrix)
    return (matrix < 0).sum()


def ratios(
    potential: Potential, point: Point, other: Point, block: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The curvatures of `other` over those of `point` along their common axes, and the axes.

    Unlike eigenvalues, they do not depend on the units of the variables.
    """
    index, width = (block[:, None], block), potential.box.width(point.z)[block]
    product = scaled_inverse(point.hess[index], width) @ other.hess[index] * width / width[:, None]
    if not np.isfinite(product).all():
        return np.ones(block.size), np.eye(block.size)
    values, vectors = np.linalg.eig(product)
    # A double ratio may round to a complex pair, whose parts span the same plane.
    return np.real(values), np.where(np.imag(values) < 0, np.imag(vectors), np.real(vectors))
