"""What the Hessian of a stationary point of any index says."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from statmech_jax._jax.arrays import Array
from statmech_jax.core.problem import Problem, nesting
from statmech_jax.phases.continuation.corrector import scaled_inverse
from statmech_jax.phases.continuation.potential import Point, Potential
from statmech_jax.solver.local.pivoted import stationary_signs


class Signature(NamedTuple):
    """What stays the same along an arc.

    Attributes:
        excess: For each of the `blocks`, how many more negative curvatures it has than it declares.
            For equations, how many modes grow.
    """

    excess: tuple[int, ...]
    stable: bool


def blocks(potential: Potential, active: np.ndarray) -> Iterator[Int[np.ndarray, " block"]]:
    """The free coordinates, and then what is left as each outer run of one sense is dropped."""
    free = np.flatnonzero(active == 0)
    return (free[first:] for first in nesting(potential.problem.sense[free]))


def signature(potential: Potential, point: Point) -> Signature:
    """The signature of a state. `Extr` variables may have any curvature of their own."""
    problem, width, excess, own = potential.problem, potential.box.width(point.z), [], 0
    for block in blocks(potential, point.active):
        count = int(count_negative(problem, point.hess, width, block))
        excess.append(count - int((problem.sense[block] < 0).sum()))
        own = 0 if problem.is_equations or problem.sense[block[0]] else count
    return Signature(tuple(excess), all(count == own for count in excess))


def count_negative(
    problem: Problem, hess: Float[Array, "n n"], width: Array, block: np.ndarray
) -> Int[Any, ""]:
    """The number of negative eigenvalues of a block, whose rows may differ greatly in size."""
    xp, matrix, sense = hess.__array_namespace__(), hess[block[:, None], block], problem.sense
    if problem.is_equations:
        return count_growing(matrix)
    if block.size > 1:
        matrix = matrix * width[block] * width[block, None]
        for _ in range(2):
            rows = xp.sqrt(xp.abs(matrix).max(axis=1))
            rows = xp.where(rows == 0, 1.0, rows)
            matrix = matrix / xp.outer(rows, rows)
        matrix = xp.linalg.eigvalsh(matrix)
    if sense.any() and not sense[block].any():
        matrix = stationary_signs(
            matrix if block.size > 1 else xp.sign(matrix), sense[sense != 0][-1]
        )
    return (matrix < 0).sum()


def count_growing(jacobian: Float[Array, "n n"], soft: int = 0) -> Int[Any, ""]:
    """How many modes of the damped iteration grow, apart from the `soft` slowest."""
    xp = jacobian.__array_namespace__()
    rates = xp.real(xp.linalg.eigvals(xp.where(xp.isfinite(jacobian), jacobian, 0)))
    return (rates[xp.argsort(xp.abs(rates))][soft:] < 0).sum()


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
