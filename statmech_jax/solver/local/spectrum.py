"""Wrong curvatures turned round along the Hessian's own axes, for variables that a model names.

Where soft directions mix many variables, forcing the pivots one by one divides by numbers near
zero, and the steps are wild. Absolute eigenvalues keep them as short as the mistake is large.
"""

import numpy as np
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.pivoted import as_square

NEGLIGIBLE = 1e-18  # a curvature, relative to the largest, that belongs to a variable at an end
ROUNDING = 4 * EPS  # of an eigenvalue, relative to the largest


def with_absolute_eigenvalues(
    expansion: Expansion, sense: np.ndarray, coupled: np.ndarray, lanes: Bool[Array, " lanes"]
) -> Expansion:
    """In some lanes, with the declared sign in the `coupled` scalars, as the inner ones follow."""
    xp, own = namespace(expansion), np.flatnonzero(coupled)
    whole = as_square(expansion.hessian)
    whole = xp.moveaxis(xp.where(xp.isfinite(whole), whole, 0), -1, 0)
    block, inner = whole[:, own[:, None], own], slice(own[-1] + 1, None)
    if own[-1] + 1 < len(sense):
        size = xp.sqrt(xp.abs(xp.diagonal(whole, 0, 1, 2)))[:, None, inner]
        scale = 1 / xp.where(size > 0, size, np.inf)
        link, rest = whole[:, own, inner] * scale, scale.mT * whole[:, inner, inner] * scale
        block = block - link @ xp.linalg.pinv(rest, hermitian=True) @ link.mT
    size = xp.abs(xp.diagonal(block, 0, 1, 2))
    counts = (size > NEGLIGIBLE * size.max(1, keepdims=True))[:, None]
    values, axes = xp.linalg.eigh(xp.where(counts & counts.mT, sense[own[0]] * block, 0))
    wrong = lanes[:, None] & (values < -ROUNDING * xp.abs(values).max(1, keepdims=True))
    axes = np.eye(len(sense))[:, own] @ xp.where(counts.mT, axes, 0)
    turn = -2 * sense[own[0]] * xp.where(wrong, values, 0)
    change = xp.moveaxis((axes * turn[:, None]) @ axes.mT, 0, -1)
    if not isinstance(expansion.hessian, list):
        return expansion._replace(hessian=expansion.hessian + change)
    rows = enumerate(expansion.hessian)
    return expansion._replace(
        hessian=[[h + change[i, j] for j, h in enumerate(r)] for i, r in rows]
    )
