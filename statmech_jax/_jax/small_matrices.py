"""Linear algebra written out entry by entry, which XLA vectorises over the nodes of an average.

Its own routines would make one call for each small matrix.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.batches import total

_WRITTEN_OUT = 5  # the most rows


def product(matrix: Array, other: Array) -> Array:
    """With a vector or a matrix."""
    if len(matrix) > _WRITTEN_OUT:
        return matrix @ other
    columns = matrix.T if other.ndim == 1 else matrix.T[:, :, None]
    return total(column * row for column, row in zip(columns, other, strict=True))


def solved(matrix: Array, vector: Array) -> Array:
    """matrix⁻¹ vector, by Gaussian elimination with partial pivoting."""
    if (n := len(matrix)) > _WRITTEN_OUT:
        return jnp.linalg.solve(matrix, vector)
    rows, pivots = [[*row, entry] for row, entry in zip(matrix, vector, strict=True)], []
    for _ in range(n):
        pivot, others = rows[0], []
        for row in rows[1:]:
            swaps, pairs = abs(row[0]) > abs(pivot[0]), [*zip(row, pivot, strict=True)]
            pivot = [jnp.where(swaps, a, b) for a, b in pairs]
            others.append([jnp.where(swaps, b, a) for a, b in pairs])
        pivot = [entry / pivot[0] for entry in pivot[1:]]
        rows = [[a - row[0] * b for a, b in zip(row[1:], pivot, strict=True)] for row in others]
        pivots.append(pivot)
    found: list[Array] = []
    for *row, entry in reversed(pivots):
        found.insert(0, total([entry, *(-a * b for a, b in zip(row, found, strict=True))]))
    return jnp.stack(found)


def is_semidefinite(matrix: Array, slack: Array) -> Array:
    """Whether no eigenvalue of a symmetric matrix lies below -slack."""
    matrix += jnp.where(np.eye(len(matrix), dtype=bool), jnp.minimum(slack, 1e300), 0)
    if len(matrix) > _WRITTEN_OUT:
        return jnp.isfinite(jnp.linalg.cholesky(matrix)).all()
    rows, is_positive = [[*row] for row in matrix], jnp.array(True)
    while rows:
        (first, *top), *others = rows
        is_positive &= first > 0
        rows = [
            [a - row[0] * (b / first) for a, b in zip(row[1:], top, strict=True)] for row in others
        ]
    return is_positive
