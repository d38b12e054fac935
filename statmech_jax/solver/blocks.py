"""How work is cut into blocks that fit the cache."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.problem import CHEAPEST, Problem, Values


class Plan(NamedTuple):
    """The static sizes of a kernel, all powers of two but the first.

    Attributes:
        starts: Starts for each point.
        lanes: Starts that step together.
        block: Points that are prepared and measured together.
        points: The most points in one call.
    """

    starts: int
    lanes: int
    block: int
    points: int


def plan(problem: Problem, params: Values, starts: int, points: int | None = None) -> Plan:
    """The sizes for any number of points, or for no more than `points`."""
    on_cpu = jax.default_backend() == "cpu"
    most, numbers, rounds = (256, 2**12, 32) if on_cpu else (2**14, 2**22, 4)
    lanes = min(most, _power_below(numbers / width(problem, params)))
    size = _power_below(rounds * lanes / starts)
    if points is not None:
        size = min(size, _power_below(2 * points - 1))
        lanes = min(lanes, _power_below(2 * size * starts - 1))
    return Plan(starts, lanes, min(size, lanes, _power_below(4 * lanes / starts)), size)


def width(problem: Problem, params: Values) -> int:
    """The size of the largest array in one evaluation. `params` has the shapes at one point."""

    def measure() -> int:
        x = {n: jax.ShapeDtypeStruct(v.dims, np.float64) for n, v in problem.variables.items()}
        traced = jax.make_jaxpr(problem.evaluate)(x, params, CHEAPEST)
        return max(problem.size**2, problem.demand.cost, *_sizes(traced))

    return problem.cached("width", measure)


def blockwise(
    function: Callable[..., Any], inputs: Any, wanted: Array, block: int, previous: Any = None
) -> Any:
    """`function` on those blocks of the inputs' first axis that hold a wanted point.

    The other rows of the result are those of `previous`, or zero.
    """
    function = jax.jit(function)  # so that it is traced once
    cut = lambda first: jax.tree.map(
        lambda a: jax.lax.dynamic_slice_in_dim(a, first, block), inputs
    )
    if previous is None:
        shapes = jax.eval_shape(lambda: function(*cut(0)))
        previous = jax.tree.map(lambda s: jnp.zeros((len(wanted), *s.shape[1:]), s.dtype), shapes)
    firsts = jnp.where(
        wanted.reshape(-1, block).any(1), jnp.arange(0, len(wanted), block), len(wanted)
    )

    def one(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        first, outputs = carry
        paste = lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0)
        following = jnp.where(firsts > first, firsts, len(wanted)).min()
        return following, jax.tree.map(paste, outputs, function(*cut(first)))

    return jax.lax.while_loop(lambda carry: carry[0] < len(wanted), one, (firsts.min(), previous))[
        1
    ]


def _power_below(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)


def _sizes(program: Any) -> Iterator[int]:
    if isinstance(program, tuple | list):
        for part in program:
            yield from _sizes(part)
    for equation in getattr(program, "eqns", ()):
        yield from (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        yield from _sizes(list(equation.params.values()))
