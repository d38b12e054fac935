"""The factors of a matrix beside its bounds: see `core.matrices`.

A factor counts only in proportion to the pivot of its column, and between two bounds also to the
distance of the pivot of its row from the upper end. With either on its end the factor is
*unidentifiable*.
"""

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Int

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import ON_BOUND, Frame, PerScalar, split

BOUND_ULP = 1e-5  # of a factor at a search bound, where the gradient may have six digits left
LOOSEST = 1e-3  # the error of a pivot or a factor, however little of its matrix it is


def are_unidentifiable(problem: Problem, side: PerScalar) -> Bool[Array, "scalars *#lanes"]:
    """Which scalars do not matter, if each is at the end on its `side`."""
    if not problem.factorised:
        return np.zeros((len(side), 1), bool)
    return _of_pivots(problem, side < 0, side > 0) > 0


def with_coarse_factors(problem: Problem, r: PerScalar, frame: Frame) -> Frame:
    """`frame`, in which a factor is resolved no better than its pivots."""
    xp = namespace(r, frame)
    # A pivot that lies beyond its search bound may be small because the whole matrix is.
    is_at = lambda bound: (r <= bound * ON_BOUND) & (bound <= r * ON_BOUND)
    ulp = xp.maximum(frame.ulp, BOUND_ULP * (is_at(frame.search_low) | is_at(frame.search_high)))
    inherited = _of_pivots(problem, ulp * (r < 1), ulp * (r > 1))
    return frame._replace(ulp=xp.maximum(frame.ulp, inherited))


def tolerance_of_scalars(problem: Problem, frame: Frame, tolerance: ArrayLike) -> ArrayLike:
    """The error in v that is allowed. That of a matrix is relative to its largest entries."""
    if not problem.factorised:
        return tolerance
    xp = namespace(frame)
    relaxed = xp.maximum(tolerance, xp.minimum(frame.ulp / EPS * tolerance, LOOSEST))
    return xp.where(in_matrices(problem), relaxed, tolerance)


def in_matrices(problem: Problem) -> Bool[np.ndarray, "scalars 1"]:
    """Which scalars are pivots or factors."""
    return problem.per_scalar(lambda name, _: name in problem.factorised)[:, None]


def are_factors(problem: Problem) -> Bool[np.ndarray, " scalars"]:
    """Which scalars are factors."""
    return _pivots(problem)[0] >= 0


def _of_pivots(problem: Problem, at_lower: Array, at_upper: Array) -> Array:
    """For each factor, the larger of its column's `at_lower` and its row's `at_upper`; else 0."""
    xp, (columns, rows) = namespace(at_lower, at_upper), _pivots(problem)
    pick = lambda values, index: xp.stack([values[i] * (i >= 0) for i in index.tolist()])
    return xp.maximum(pick(at_lower, columns), pick(at_upper, rows))


def _pivots(problem: Problem) -> Int[np.ndarray, "2 scalars"]:
    """The index of the pivot of each factor's column, and of its row's if that counts; else -1."""
    places, pivots = split(problem, np.arange(problem.size)), np.full((2, problem.size), -1)
    for name, domain in problem.factorised.items():
        (rows, columns), own = domain.below, places[name]
        pivots[0, own[domain.n :]] = own[domain.pivots[columns]]
        pivots[1, own[domain.n :]] = own[domain.pivots[rows]] if domain.is_interval else -1
    return pivots
