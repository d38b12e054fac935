"""How much the free energy changes from one point of the controls to the next.

Two searches that agree say nothing of a narrow bump between them. But the formula shows one in the
values that it computes on the way, and those are cheap to watch at every point.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.fusion.graph import flatten
from statmech_jax._jax.fusion.kernel import evaluate
from statmech_jax._jax.fusion.scalars import NotScalar, Program, downstream
from statmech_jax.core.problem import CHEAPEST, Problem, Values
from statmech_jax.solver.chart import place, split
from statmech_jax.solver.search import Request
from statmech_jax.solver.starts import first_start

BLOCK = 4096
# Where these pass through zero, nothing happens to the landscape.
_LINEAR = {"add", "sub", "mul", "neg", "select_n"}


def drift(problem: Problem, request: Request, order: np.ndarray) -> np.ndarray | None:
    """The largest relative change, at most 1, between each point in `order` and the next.

    It covers every value that depends on the controls alone, and at one position, the result of
    every nonlinear operation. It is None if the formula hides some, as in a loop or an average.
    """
    names = tuple(request.varying), tuple(request.initial)
    kernel = problem.cached((drift, names), lambda: _build(problem, request))
    if kernel is None:
        return None
    parts = []
    for first in range(0, len(order) - 1, BLOCK):
        index = order.take(np.arange(first, first + BLOCK + 1), mode="clip")
        parts.append(kernel(*request.mapped(lambda value, index=index: value[index])[:3]))
    return np.concatenate(parts)[: len(order) - 1]


def _build(problem: Problem, request: Request) -> Any:
    def formula(r: Array, varying: Values, initial: Values, shared: Values) -> Any:
        params = varying | shared
        f = problem.evaluate(place(problem, split(problem, r), params)[0], params, CHEAPEST)[0]
        return f, first_start(problem, params, initial)

    # No symmetry of the model should make a term vanish there.
    position = 1.2 + np.arange(problem.size) / 7
    example = position, *request.mapped(lambda value: value[0])[:3]
    try:
        program = Program(flatten(formula, *example), jax.tree.leaves(example))
    except NotScalar:
        return None
    placed = downstream(program.order, program.arguments[0].flat)

    def kernel(varying: Values, initial: Values, shared: Values) -> Array:
        spread = lambda a: jnp.broadcast_to(a, (BLOCK + 1, *a.shape))
        given = spread(position), varying, initial, jax.tree.map(spread, shared)
        values: dict[Any, Array] = {
            scalars[index]: array[:, *index]
            for scalars, array in zip(program.arguments, jax.tree.leaves(given), strict=True)
            for index in np.ndindex(scalars.shape)
        }
        evaluate(program.order, values)
        watched = (v for s, v in values.items() if not (s in placed and s.name in _LINEAR))
        return reduce(jnp.maximum, (_change(v.astype(float)) for v in watched if v.ndim))

    return jax.jit(kernel)


def _change(value: Array) -> Array:
    a, b = value[:-1], value[1:]
    same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    return jnp.where(same, 0, jnp.fmin(jnp.abs(a - b) / jnp.minimum(jnp.abs(a), jnp.abs(b)), 1))
