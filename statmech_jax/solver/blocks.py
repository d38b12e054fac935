"""How work is cut into blocks that fit the cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.problem import Problem, Values
from statmech_jax.solver.elimination import UNROLLED
from statmech_jax.solver.program import width


class Plan(NamedTuple):
    """The static sizes of a kernel. `block` divides `points`.

    Attributes:
        starts: Starts for each point.
        lanes: Starts that step together.
        block: Points that are prepared and measured together.
        points: The most points in one call.
        sprints: Whether a sprint comes first.
    """

    starts: int
    lanes: int
    block: int
    points: int
    sprints: bool


def plan(problem: Problem, params: Values, starts: int, points: int | None = None) -> Plan:
    """The sizes for any number of points, or for no more than `points`.

    `params` has the shapes at one point.
    """
    on_cpu, averages = jax.default_backend() == "cpu", problem.averages.present
    most, rounds = (256, 32) if on_cpu else (2**14, 4)
    if on_cpu and not averages and (points or 0) * starts >= 2**15:
        most, rounds = 2048, 8  # inside a trace the cores share each kernel, so it must be long
    numbers = 16 * most if on_cpu else 2**22
    lanes = min(most, _power_below(numbers / width(problem, params)))
    size = _power_below(rounds * lanes / starts)
    if on_cpu and averages:
        lanes = min(lanes, 32)  # idle lanes cost as much as busy ones
    if points is not None:
        size = min(size, _power_below(2 * points - 1))
        lanes = min(lanes, _power_below(2 * size * starts - 1))
    scalars = problem.size <= UNROLLED and not any(v.dims for v in problem.variables.values())
    # A sprint saves the cost of the safeguards, which matters only beside a cheap formula.
    sprints = starts == 1 and scalars and not averages and width(problem, params) <= 16
    block = min(size, lanes, _power_below(4 * lanes / starts))
    if on_cpu and lanes >= 256:
        # Rows whose length is a power of two would all fall into the same few sets of the cache.
        if block == lanes:
            block, size = block + 8, size // block * (block + 8)
        lanes += 8
    return Plan(starts, lanes, block, size, sprints)


def blockwise(function: Callable[..., Any], inputs: Any, wanted: Array, block: int) -> Any:
    """`function` on those blocks of the inputs' first axis that hold a wanted point, else zeros."""
    function = jax.jit(function)  # so that it is traced once
    cut = lambda first: jax.tree.map(
        lambda a: jax.lax.dynamic_slice_in_dim(a, first, block), inputs
    )
    shapes = jax.eval_shape(lambda: function(*cut(0)))
    zeros = jax.tree.map(lambda s: jnp.zeros((len(wanted), *s.shape[1:]), s.dtype), shapes)
    firsts = jnp.where(
        wanted.reshape(-1, block).any(1), jnp.arange(0, len(wanted), block), len(wanted)
    )

    def one(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        first, outputs = carry
        paste = lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, first, 0)
        following = jnp.where(firsts > first, firsts, len(wanted)).min()
        return following, jax.tree.map(paste, outputs, function(*cut(first)))

    return jax.lax.while_loop(lambda carry: carry[0] < len(wanted), one, (firsts.min(), zeros))[1]


def _power_below(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)
