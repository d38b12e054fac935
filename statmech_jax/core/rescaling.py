"""A problem in other units. Whoever solves it sees order parameters and an f of order 1."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from statmech_jax.core.problem import FREE_ENERGY, RESIDUALS, Evaluate, Problem, Values
from statmech_jax.core.refinement import QuadratureLevel

End = Callable[[Values, Values], Any]


def rescaled(problem: Problem, units: Mapping[str, float | None]) -> Problem:
    """`problem` with these `Problem.units`."""
    if not units:
        return problem
    return problem.cached((rescaled, *units.items()), partial(_rescaled, problem, units))


def _rescaled(problem: Problem, units: Mapping[str, float | None]) -> Problem:
    unit = replace(problem, units=units).unit
    original = lambda x, params: {n: x[n] * unit(n, params) for n in x if n in problem.variables}

    def evaluate(
        inner: Evaluate, x: Values, params: Values, quadrature: QuadratureLevel
    ) -> tuple[Array, Values]:
        f, observables = inner(original(x, params), params, quadrature)
        if residuals := observables.get(RESIDUALS):
            observables[RESIDUALS] = {n: value / unit(n, params) for n, value in residuals.items()}
        return f / unit(FREE_ENERGY, params), observables

    def in_units(which: str, name: str, end: End) -> End:
        declared = getattr(problem.variables[name], which)
        if isinstance(declared, int | float) and declared in (0, np.inf, -np.inf):
            return end
        return lambda x, params: end(original(x, params), params) / unit(name, params)

    def part(which: str) -> dict[str, End]:
        return {name: in_units(which, name, end) for name, end in getattr(problem, which).items()}

    lower, upper = part("lower"), part("upper")
    is_kept = lambda n: lower[n] is problem.lower[n] and upper[n] is problem.upper[n]
    moves = any(units.get(n, 1.0) is None and not is_kept(n) for n in problem.variables)
    return replace(
        problem,
        evaluate=partial(evaluate, problem.evaluate),
        lower=lower,
        upper=upper,
        start=part("start"),
        units=units,
        _evaluate_lean=partial(evaluate, problem._evaluate_lean),
        _ends_move_with_units=moves,
    )
