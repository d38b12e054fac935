"""How much the free energy changes from one point of the controls to the next.

Two searches that agree say nothing of a narrow bump between them. But the formula shows one in the
values that it computes on the way, and those are cheap to watch at every point.
"""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from statmech_jax._jax.blocks import map_blocks, take_rows
from statmech_jax._jax.fusion.graph import flatten
from statmech_jax._jax.fusion.kernel import evaluate
from statmech_jax._jax.fusion.scalars import NotScalar, ScalarProgram, downstream
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.solver.chart import place, split
from statmech_jax.solver.inputs import Points, Request
from statmech_jax.solver.search.starts import declared_start

BLOCK = 4096
FIRST_POSITION, POSITION_STEP = 1.2, 1 / 7  # where no symmetry of a model makes a term vanish
# Where these pass through zero, nothing happens to the landscape.
_LINEAR = {"add", "sub", "mul", "neg", "select_n"}


def drift(
    problem: Problem, request: Request, order: Int[np.ndarray, " points"]
) -> Float[np.ndarray, " points-1"] | None:
    """The largest relative change, at most 1, between each point in `order` and the next.

    It covers every value that depends on the controls alone, and at one position, the result of
    every nonlinear operation. It is None if the formula hides some, as in a loop or an average.
    """
    kernel, shared = problem.kernel(_largest_change, full=True), request.shared | problem.constants

    def block(pairs: tuple[np.ndarray, np.ndarray]) -> Array:
        return kernel(take_rows(request.points, np.append(pairs[0], pairs[1][-1])), shared)

    try:
        return map_blocks(block, (order[:-1], order[1:]), BLOCK)
    except NotScalar:
        return None


def _largest_change(problem: Problem, points: Points, shared: Values) -> Array:
    def formula(r: Array, controls: Values, initial: Values, shared: Values) -> tuple[Array, Array]:
        params = controls | shared
        f = problem.evaluate(place(problem, split(problem, r), params), params, CHEAPEST)[0]
        return f, declared_start(problem, params, initial)  # type: ignore

    spread = lambda a: jnp.broadcast_to(a, (len(points.present), *a.shape))
    r = FIRST_POSITION + POSITION_STEP * np.arange(problem.size)
    given = spread(r), points.controls, points.initial, jax.tree.map(spread, shared)
    example = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), given)
    program = ScalarProgram(flatten(formula, *example), jax.tree.leaves(example))
    values: dict = {
        scalars[index]: array[:, *index]
        for scalars, array in zip(program.arguments, jax.tree.leaves(given), strict=True)
        for index in np.ndindex(scalars.shape)
    }
    evaluate(program.order, values)
    r_scalars, *own = program.arguments[: len(jax.tree.leaves(given[:3]))]
    placed = downstream(program.order, r_scalars.flat)
    moving = downstream(program.order, (scalar for array in own for scalar in array.flat))
    watched = (values[s] for s in values if s in moving and not (s in placed and s.name in _LINEAR))
    return reduce(jnp.maximum, (_change(value.astype(float)) for value in watched))


def _change(value: Array) -> Array:
    a, b = value[:-1], value[1:]
    same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    return jnp.where(same, 0, jnp.fmin(jnp.abs(a - b) / jnp.minimum(jnp.abs(a), jnp.abs(b)), 1))
