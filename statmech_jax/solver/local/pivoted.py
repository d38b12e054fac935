"""Linear algebra for a Hessian whose nested pivots may vanish, as a Lagrange multiplier's does."""

import jax
import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, fori_loop, namespace
from statmech_jax.core.problem import nesting
from statmech_jax.solver.chart import PerScalar
from statmech_jax.solver.landscape import UNROLLED
from statmech_jax.solver.local.elimination import Matrix

Square = Float[Array, "scalars scalars *lanes"]

SCALINGS = 12  # each takes the square root of an imbalance, which may be 1e200
# Of a matrix whose rows have been scaled to 1: an eigenvalue of the whole that is surely not zero,
# and one of an inner block that may be.
REGULAR, NEGLIGIBLE = 1e-13, 1e-10


def among(
    free: Bool[Array, "scalars *lanes"], hessian: Matrix, diagonal: Array | float = 1.0
) -> Square:
    """The Hessian of the free variables as one array, with `diagonal` for the others."""
    xp, n = namespace(free, hessian), len(free)
    if isinstance(hessian, list):
        row = lambda i: xp.stack([hessian[max(i, j)][min(i, j)] for j in range(n)])
        hessian = xp.stack([row(i) for i in range(n)])
    identity = (np.eye(n) * diagonal).reshape(n, n, *[1] * (free.ndim - 1))
    return xp.where(free[:, None] & free, hessian, identity)


def solve_pivoted(matrix: Square, right: PerScalar) -> PerScalar:
    """Gauss–Jordan elimination with scaled partial pivoting, in every lane at once."""
    xp, n = namespace(matrix, right), len(right)
    index = np.arange(n).reshape(n, *[1] * (right.ndim - 1))
    scale = 1 / xp.abs(matrix if xp is np else jax.lax.stop_gradient(matrix)).max(1)

    def clear(k: int, now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, right, solved_by = now
        chosen = index == xp.where(solved_by < 0, xp.abs(matrix[:, k]) * scale, -1).argmax(0)
        row, value = xp.where(chosen[:, None], matrix, 0).sum(0), xp.where(chosen, right, 0).sum(0)
        row, value = row / row[k], value / row[k]
        return (
            xp.where(chosen[:, None], row, matrix - matrix[:, k, None] * row),
            xp.where(chosen, value, right - matrix[:, k] * value),
            xp.where(chosen, k, solved_by),
        )

    now = matrix, right, xp.full(right.shape, -1)
    if n > UNROLLED:
        now = fori_loop(0, n, clear, now)
    else:
        for k in range(n):
            now = clear(k, now)
    _, values, solved_by = now
    return xp.where(solved_by == index[:, None], values, 0).sum(1)


def has_declared_curvature(sense: np.ndarray, matrix: Square) -> Bool[Array, " lanes"]:
    """Whether a stationary point is the nested extremum, or the limit of one.

    By Haynsworth's theorem the nested curvatures have their signs if each trailing block has as
    many negative eigenvalues as `Max` variables. An inner block may be singular, the whole not.
    """
    xp = namespace(matrix)
    matrix = xp.moveaxis(matrix, -1, 0)

    def balance(_: int, matrix: Array) -> Array:
        scale = xp.abs(matrix).max(1) ** -0.5
        return matrix * scale[:, None] * scale[..., None]

    matrix = fori_loop(0, SCALINGS, balance, matrix)
    declared = xp.isfinite(matrix).all((1, 2))
    matrix = xp.where(declared[:, None, None], matrix, 0)
    for first in nesting(sense):
        values = xp.linalg.eigvalsh(matrix[:, first:, first:])
        ordered = values * np.sort(sense[first:])
        declared &= (ordered > (-NEGLIGIBLE if first else REGULAR)).all(1)
    return declared
