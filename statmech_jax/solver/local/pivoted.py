"""Linear algebra for a Hessian whose nested pivots may vanish, as a Lagrange multiplier's does."""

import jax
import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import extrema
from statmech_jax.solver.chart import PerScalar
from statmech_jax.solver.landscape import UNROLLED
from statmech_jax.solver.local.elimination import Matrix

Square = Float[Array, "scalars scalars *lanes"]

SCALINGS = 12  # each takes the square root of an imbalance, which may be 1e200
# Of a matrix whose rows have been scaled to 1: an eigenvalue of the whole that is surely not zero,
# and one of an inner block that may be.
REGULAR, NEGLIGIBLE = 1e-13, 1e-10
PERTURBATION, TINY = 4 * EPS, 1e-250  # of a diagonal entry: relative, and in an empty row


def as_square(hessian: Matrix) -> Square:
    """A Hessian as one array, if it was kept as the entries of its lower triangle."""
    xp, n = namespace(hessian), len(hessian)
    if not isinstance(hessian, list):
        return hessian
    row = lambda i: xp.stack([hessian[max(i, j)][min(i, j)] for j in range(n)])
    return xp.stack([row(i) for i in range(n)])


def free_block(
    free: Bool[Array, "scalars *lanes"], hessian: Matrix, diagonal: Array | float = 1.0
) -> Square:
    """The Hessian of the free variables. The others are uncoupled, with only a `diagonal`."""
    xp, n = namespace(free, hessian), len(free)
    identity = (np.eye(n) * diagonal).reshape(n, n, *[1] * (free.ndim - 1))
    return xp.where(free[:, None] & free, as_square(hessian), identity)


def solve_pivoted(matrix: Square, right: PerScalar) -> PerScalar:
    """Gauss–Jordan elimination with scaled partial pivoting, in every lane at once.

    The lanes of `matrix` broadcast to those of `right`.
    """
    xp, n = namespace(matrix, right), len(right)
    index = np.arange(n).reshape(n, *[1] * (right.ndim - 1))
    scale = 1 / xp.abs(matrix if xp is np else jax.lax.stop_gradient(matrix)).max(1)

    def clear(k: Index, now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, right, solved_by = now
        chosen = index == xp.where(solved_by < 0, xp.abs(matrix[:, k]) * scale, -1).argmax(0)
        row, value = xp.where(chosen[:, None], matrix, 0).sum(0), xp.where(chosen, right, 0).sum(0)
        row, value = row / row[k], value / row[k]
        return (
            xp.where(chosen[:, None], row, matrix - matrix[:, k, None] * row),
            xp.where(chosen, value, right - matrix[:, k] * value),
            xp.where(chosen, k, solved_by),
        )

    now = matrix, right, xp.full(matrix[:, 0].shape, -1)
    if n > UNROLLED:
        now = fori_loop(0, n, clear, now)
    else:
        for k in range(n):
            now = clear(k, now)
    _, values, solved_by = now
    return xp.where(solved_by == index[:, None], values, 0).sum(1)


def inverse_of(matrix: Square) -> Square:
    """The inverse in every lane. A last digit is changed, so that a singular one is just huge."""
    xp, identity = namespace(matrix), np.eye(len(matrix))[..., None]
    is_empty = ~(matrix != 0).any(1) | ~(matrix != 0).any(0)
    matrix = matrix + identity * (PERTURBATION * matrix + TINY * is_empty)
    return solve_pivoted(matrix[:, :, None], xp.broadcast_to(identity, matrix.shape))


def product(left: Square, right: Array) -> Array:
    """A matrix times a matrix or a vector, in every lane."""
    if right.ndim < left.ndim:
        return (left * right).sum(1)
    if len(right) <= UNROLLED:
        return sum(left[:, k, None] * right[k] for k in range(len(right)))  # type: ignore
    xp = namespace(left, right)
    return xp.moveaxis(xp.moveaxis(left, -1, 0) @ xp.moveaxis(right, -1, 0), 0, -1)


def has_declared_curvature(sense: np.ndarray, matrix: Square) -> Bool[Array, " lanes"]:
    """Whether a stationary point is the nested extremum, or the limit of one.

    By Haynsworth's theorem the nested curvatures have their signs if each trailing block has as
    many negative eigenvalues as `Max` variables, beside those that the `Extr` block has by itself.
    An inner block may be singular, the whole not.
    """
    xp = namespace(matrix)
    matrix = xp.moveaxis(matrix, -1, 0)

    def balance(_: Index, matrix: Array) -> Array:
        scale = xp.abs(matrix).max(1) ** -0.5
        return matrix * scale[:, None] * scale[..., None]

    matrix = fori_loop(0, SCALINGS, balance, matrix)
    declared = xp.isfinite(matrix).all((1, 2))
    matrix, outer = xp.where(declared[:, None, None], matrix, 0), np.count_nonzero(sense)
    signs = xp.broadcast_to(sense, matrix.shape[:2])
    if 0 < outer < len(sense):
        own = stationary_signs(xp.linalg.eigvalsh(matrix[:, outer:, outer:]), sense[outer - 1])
        signs = xp.concatenate([signs[:, :outer], own], 1)
    for first in extrema(sense):
        values = xp.linalg.eigvalsh(matrix[:, first:, first:])
        ordered = values * xp.sort(signs[:, first:], 1)
        declared &= (ordered > (-NEGLIGIBLE if first else REGULAR)).all(1)
    return declared


def stationary_signs(values: Array, innermost: float) -> Array:
    """The signs of the scaled eigenvalues of an `Extr` block.

    One that vanishes is a multiplier's, which opposes the `innermost` extremum.
    """
    xp = namespace(values)
    return xp.where(abs(values) > NEGLIGIBLE, xp.sign(values), -innermost)
