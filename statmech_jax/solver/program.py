"""What the solver reads off a model's traced program, to choose how to run it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from statmech_jax.core.problem import CHEAPEST, Problem, Values
from statmech_jax.solver.chart import place
from statmech_jax.solver.elimination import UNROLLED
from statmech_jax.solver.sharing import CALLS, CHEAP, MOVES

# fmt: off
_ELEMENTWISE = CALLS | CHEAP | MOVES | {
    "div", "sqrt", "rsqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p", "logistic",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh",
    "atanh", "erf", "erfc", "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or",
}
# fmt: on


def width(problem: Problem, params: Values) -> int:
    """The size of the largest array in one evaluation. `params` has the shapes at one point."""
    return _survey(problem, params)[0]


def is_light(problem: Problem, params: Values) -> bool:
    """Whether the model is a formula in a few scalars, with no average, loop or library call."""
    return _survey(problem, params)[1]


def as_one_kernel(function: Callable[[], Any]) -> Any:
    """`function()`, with its loops compiled to one CPU function and not run kernel by kernel.

    This is how XLA treats the loops that it finds small by itself, and it halves the time of a
    light model. It is only a hint, but XLA fails if the program has a scatter or a library call.
    """
    leaves, tree = jax.tree.flatten(jax.jit(function)())
    leaves[0] = set_xla_metadata(leaves[0], xla_cpu_small_call="true", inlineable="false")
    return tree.unflatten(leaves)


def _survey(problem: Problem, params: Values) -> tuple[int, bool]:
    def survey() -> tuple[int, bool]:
        r = {n: jax.ShapeDtypeStruct(v.dims, np.float64) for n, v in problem.variables.items()}
        whole = lambda r, params: problem.evaluate(place(problem, r, params)[0], params, CHEAPEST)
        cost = problem.demand.cost
        # An average that declares its cost holds tables for rules that are seldom used.
        equations = list(_equations(jax.make_jaxpr(whole)(r, params), nested=not cost))
        sizes = (math.prod(getattr(v.aval, "shape", ())) for e in equations for v in e.outvars)
        largest = max(problem.size**2, cost, *sizes)
        plain = all(e.primitive.name in _ELEMENTWISE for e in equations)
        few = problem.size <= UNROLLED and largest <= 64
        return largest, plain and few and not (cost or problem.demand.probes)

    return problem.cached(_survey, survey)


def _equations(program: Any, nested: bool) -> Iterator[Any]:
    if isinstance(program, tuple | list):
        for part in program:
            yield from _equations(part, nested)
    for equation in getattr(program, "eqns", ()):
        yield equation
        if nested or equation.primitive.name == "jit":
            yield from _equations(list(equation.params.values()), nested)
