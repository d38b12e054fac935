"""The first steps of a start whose `Min` or `Max` variables include a matrix with a bound.

On its way, a matrix may have to pass where its pivots and factors are singular. So it first
descends in its folded form, and the usual steps begin where that ends.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from statmech_jax._jax.arrays import Index, fori_loop, namespace
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.solver.chart import PerScalar, join, matrix_position, split, unit_matrix
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.local.records import Iterate, NewtonConfig, NewtonState, bounds
from statmech_jax.solver.local.step import newton_step

# The folded form repeats itself, and is singular between its copies, so each leg starts afresh.
LEGS, STEPS = 2, 25


def foldable(problem: Problem) -> tuple[str, ...]:
    """The matrices that descend in their folded form."""
    return tuple(name for name in problem.factorised if problem.variables[name].sense)


def descended(iterate: Callable[..., Iterate], landscape: Landscape, r: PerScalar) -> PerScalar:
    """Where some steps lead from `r`, and NaN where f is not finite there."""
    xp, problem = namespace(r), landscape.problem.folding(foldable(landscape.problem))
    folded, config = replace(landscape, problem=problem), NewtonConfig.plain(xp.zeros_like(r))

    def leg(_: Index, r: PerScalar) -> PerScalar:
        r = landscape.map(_folded, xp.clip(r, *bounds(landscape.frame(r), False)))
        start = Iterate.before(NewtonState.start(problem, r, STEPS))
        last = iterate(partial(newton_step, problem, False), start, config, folded).state
        return xp.where(xp.isnan(last.f), np.nan, folded.map(_unfolded, last.accepted))

    return fori_loop(0, LEGS, leg, r)


def _folded(problem: Problem, params: Values, _: QuadratureLevel, r: PerScalar) -> PerScalar:
    return _converted(problem, problem.folding(foldable(problem)), r)


def _unfolded(problem: Problem, params: Values, _: QuadratureLevel, r: PerScalar) -> PerScalar:
    return _converted(problem, problem.folding(()), r)


def _converted(old: Problem, new: Problem, r: PerScalar) -> PerScalar:
    parts = split(old, r)
    for name in (*old.folded, *new.folded):
        unit = unit_matrix(old.matrices[name], parts[name])
        parts[name] = matrix_position(new.matrices[name], unit)
    return join(new, parts)
