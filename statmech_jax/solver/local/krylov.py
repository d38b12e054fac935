"""Krylov methods, which know a matrix only by its products with vectors, in all lanes at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, Scalar, namespace, select, set_at, while_loop
from statmech_jax.solver.chart import PerLane, PerScalar

# Of Arnoldi's basis. Compiled code pays for all at each product, and NumPy for those that it uses.
MOST_VECTORS, MOST_EAGER_VECTORS = 128, 320
MOST_PRODUCTS = 5000  # of conjugate gradients, which store none

Product = Callable[[PerScalar], PerScalar]
PerLaneFlag = Bool[Array, " lanes"]


class Subspace(NamedTuple):
    """Arnoldi's orthonormal basis, which begins with a given vector, and a matrix within it.

    Attributes:
        norm: That of the vector.
        residual: The share of it that the best solution in the subspace leaves as a residual.
    """

    basis: Float[Array, "lanes vectors scalars"]
    matrix: Float[Array, "vectors vectors lanes"]
    norm: PerLane
    residual: PerLane

    def combined(self, coefficients: Float[Array, "vectors lanes"]) -> PerScalar:
        """The vector with these coefficients."""
        return (coefficients.T[:, None] @ self.basis)[:, 0].T

    def projected(self, vector: PerScalar) -> Float[Array, "vectors lanes"]:
        """The coefficients of the nearest vector in the subspace."""
        return (self.basis @ vector.T[..., None])[..., 0].T


def arnoldi(times: Product, first: PerScalar, tolerance: PerLane) -> Subspace:
    """The Krylov subspace in which GMRES reduces `first` to the share `tolerance`."""
    xp, (size, lanes) = namespace(first), first.shape
    most = min(size + 1, MOST_EAGER_VECTORS if xp is np else MOST_VECTORS)
    unit = lambda vector, norm: xp.where(norm > 0, vector / norm, 0)
    # A compiled loop needs fixed shapes, and there the vectors to come are zero.
    so_far = lambda k: slice(k if xp is np else most + 1)

    def extend(now: tuple[Any, Subspace, Array]) -> tuple[Any, Subspace, Array]:
        k, space, null = now
        known, rows = space._replace(basis=space.basis[:, so_far(k + 1)]), so_far(k + 1)
        new, column = times(space.basis[:, k].T), 0.0
        for _ in range(2):  # once more, for what rounding has left
            column, new = column + (part := known.projected(new)), new - known.combined(part)
        norm = xp.where(space.residual > tolerance, xp.linalg.norm(new, axis=0), 0)
        is_used = space.residual > tolerance
        matrix = set_at(space.matrix, (rows, k), xp.where(is_used, column, space.matrix[rows, k]))
        # The left null vector of the Hessenberg matrix gives the residual of GMRES.
        null = set_at(null, k + 1, xp.where(is_used, -(null[rows] * column).sum(0) / norm, 0))
        left = xp.where(is_used, xp.nan_to_num(1 / xp.linalg.norm(null, axis=0)), space.residual)
        norm = xp.where(left > tolerance, norm, 0)
        basis = set_at(space.basis, (slice(None), k + 1), unit(new, norm).T)
        return k + 1, Subspace(basis, set_at(matrix, (k + 1, k), norm), space.norm, left), null

    norm = xp.linalg.norm(first, axis=0)
    basis = set_at(xp.zeros((lanes, most + 1, size)), (slice(None), 0), unit(first, norm).T)
    identity = np.eye(most + 1)[..., None] + xp.zeros(lanes)
    start = (
        xp.zeros((), np.int32),
        Subspace(basis, identity, norm, 1.0 * (norm > 0)),
        1 * identity[0],
    )
    goes_on = lambda now: (now[0] < most) & (now[1].residual > tolerance).any()
    count, space, _ = while_loop(goes_on, extend, start)
    kept = slice(max(count, 1) if xp is np else most)
    return space._replace(basis=space.basis[:, kept], matrix=space.matrix[kept, kept])


class Descent(NamedTuple):
    """The state of conjugate gradients on a quadratic form.

    Attributes:
        step: Its minimum so far.
        force: Minus its gradient there.
        direction: The next one. If the form `is_concave` along it, the iteration has stopped.
    """

    step: PerScalar
    force: PerScalar
    direction: PerScalar
    is_concave: PerLaneFlag
    is_solved: PerLaneFlag


def conjugate_gradients(
    times: Product, force: PerScalar, diagonal: PerScalar, tolerance: PerLane
) -> Descent:
    """Truncated as by Steihaug, with a `diagonal` that stands in for the matrix."""
    xp = namespace(force)
    enough = tolerance * abs(force / diagonal).max(0)
    is_busy = lambda now: ~now.is_solved & ~now.is_concave & xp.isfinite(now.force).all(0)

    def improve(counted: tuple[Scalar, Descent]) -> tuple[Scalar, Descent]:
        count, now = counted
        change, weight = times(now.direction), (now.force**2 / diagonal).sum(0)
        curvature = (now.direction * change).sum(0)
        force = now.force - weight / curvature * change
        after = Descent(
            step=now.step + weight / curvature * now.direction,
            force=force,
            direction=force / diagonal + (force**2 / diagonal).sum(0) / weight * now.direction,
            is_concave=now.is_concave,
            is_solved=abs(force / diagonal).max(0) <= enough,
        )
        after = select(curvature <= 0, now._replace(is_concave=curvature <= 0), after)
        return count + 1, select(is_busy(now), after, now)

    first = Descent(0 * force, force, force / diagonal, enough < 0, enough == 0)
    goes_on = lambda counted: (counted[0] < MOST_PRODUCTS) & is_busy(counted[1]).any()
    return while_loop(goes_on, improve, (xp.zeros((), np.int32), first))[1]
