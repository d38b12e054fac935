"""How large a model's traced program is, which decides how many points run together."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from statmech_jax.core.problem import CHEAPEST, Problem, Values


def width(problem: Problem, params: Values) -> int:
    """The size of the largest array in one evaluation. `params` has the shapes at one point."""

    def measure() -> int:
        x = {n: jax.ShapeDtypeStruct(v.dims, np.float64) for n, v in problem.variables.items()}
        traced, cost = jax.make_jaxpr(problem.evaluate)(x, params, CHEAPEST), problem.averages.cost
        # An average that declares its cost holds tables for rules that are seldom used.
        return max(1, problem.size**2 // 4, cost, *_sizes(traced, nested=not cost))

    return problem.cached(width, measure)


def _sizes(program: Any, nested: bool) -> Iterator[int]:
    if isinstance(program, tuple | list):
        for part in program:
            yield from _sizes(part, nested)
    for equation in getattr(program, "eqns", ()):
        yield from (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        if nested or equation.primitive.name == "jit":
            yield from _sizes(list(equation.params.values()), nested)
