"""How much the free energy changes from one point of a grid to the next.

Two searches that agree say nothing of a narrow bump between them. But the formula shows one in the
values that it computes on the way, and those are cheap to watch at every point.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from statmech_jax._jax.blocks import map_on_cores, pad_rows, take_rows
from statmech_jax._jax.devices import on_host
from statmech_jax._jax.graph import Graph, Operation, flatten
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import AVERAGE, CHEAPEST
from statmech_jax.core.retracing import is_current
from statmech_jax.core.sketch import sketch_of
from statmech_jax.solver.chart import place, split
from statmech_jax.solver.inputs import Call
from statmech_jax.solver.search.starts import declared_start

BLOCK, NUMBERS = 2**13, 2**16  # the most points in one call, and the most numbers in an array
FIRST_POSITION, POSITION_STEP = 1.2, 1 / 7  # where no symmetry of a model makes a term vanish
BREAK = 1.0  # a change that no cell may hold
UNEVEN = 0.5  # the share by which one step of a smooth value may differ from the next
ROUNDING = 16 * EPS

# Where these pass through zero, nothing happens to the landscape.
# fmt: off
_LINEAR = {
    "add", "add_any", "sub", "mul", "neg", "select_n", "dot_general", "reduce_sum", "cumsum",
    "broadcast_in_dim", "reshape", "squeeze", "slice", "dynamic_slice", "gather", "split", "stack",
    "unstack", "concatenate", "pad", "rev", "transpose", "convert_element_type", "copy",
    "stop_gradient",
}
# fmt: on
_HIDING = {AVERAGE, "while", "scan", "cond", "pure_callback", "io_callback", "ffi_call"}


class _Hidden(Exception):
    """A formula computes values that cannot be watched."""


@on_host()
def drift(call: Call, axis: int) -> Float[np.ndarray, "lines length"] | None:
    """The largest relative change from each point to the next along an axis, up to `BREAK`.

    It covers every value that depends on the controls alone, and at one position, the result of
    every nonlinear operation. The first kind must also move evenly, or else the points between
    two others need not resemble them. It is None if the formula hides some values, as in a loop.
    """
    if call.problem.averages.present and not is_current(call.problem):
        return None
    problem, own = sketch_of(call.problem)
    order = np.moveaxis(np.arange(call.request.count).reshape(call.shape), axis, -1).ravel()
    order, points = np.pad(order, 1, mode="edge"), call.request.points
    lines = lambda a: np.moveaxis(a.reshape(call.shape + a.shape[1:]), axis, 0)
    given = map(lines, jax.tree.leaves((points.controls, points.initial)))
    moves = tuple(bool((a != a[0]).any()) for a in given)
    kernel, block = (
        problem.kernel(_changes, moves, full=True),
        min(BLOCK, NUMBERS // problem.width + 1),
    )
    shared = call.request.shared | own

    def run(part: slice) -> Array:
        some = pad_rows(order[part.start : part.stop + 2], block + 2)
        return kernel(*take_rows((points.controls, points.initial), some), shared)

    try:
        steps = map_on_cores(run, call.request.count, block, block).reshape(-1, call.shape[axis])
    except _Hidden:
        return None
    steps[:, -1] = BREAK
    return steps


def _changes(
    problem: Problem, moves: tuple[bool, ...], controls: Values, initial: Values, shared: Values
) -> Array:
    """The drift from each point but the first and the last, from the inputs that move."""

    def formula(r: Array, controls: Values, initial: Values) -> tuple[Array, Array]:
        params = controls | shared
        f = problem.evaluate(place(problem, split(problem, r), params), params, CHEAPEST)[0]
        return f, declared_start(problem, params, initial)  # type: ignore

    r = FIRST_POSITION + POSITION_STEP * np.arange(problem.size)
    graph = flatten(formula, r, *take_rows((controls, initial), 0))
    given = jax.tree.leaves((controls, initial))
    own, nonlinear = jax.vmap(partial(_watched, graph, moves, r), out_axes=-1)(*given)
    changes = [*map(_change, own + nonlinear), *map(_unevenness, own)]
    largest = (change.reshape(-1, change.shape[-1]).max(0) for change in changes)
    return reduce(jnp.maximum, largest, jnp.zeros(len(given[0]) - 2))


def _watched(
    graph: Graph, moves: tuple[bool, ...], r: np.ndarray, *controls: Array
) -> tuple[list[Array], list[Array]]:
    """At one point, the values that depend on its controls alone, and the nonlinear others."""
    values = {node: [a] for node, a in zip(graph.arguments, (r, *controls), strict=True)}
    placed, moving = set(graph.arguments[:1]), set(compress(graph.arguments[1:], moves))
    for node in graph.order:
        sources = [source for source, _ in node.inputs]
        for reached in (placed, moving):
            if not reached.isdisjoint(sources):
                reached.add(node)
        if node in moving and node.name in _HIDING:
            raise _Hidden
        values[node] = node.apply(values)

    def numbers(nodes: Iterator[Operation]) -> list[Array]:
        found = (a for node in nodes for a in values[node] if math.prod(a.shape))
        return [
            jnp.multiply(1.0, a) for a in found if not jnp.issubdtype(a.dtype, jax.dtypes.prng_key)
        ]

    others = (n for n in values if n in moving and n in placed and n.name not in _LINEAR)
    return numbers(n for n in values if n in moving and n not in placed), numbers(others)


def _change(value: Array) -> Array:
    a, b = value[..., 1:-1], value[..., 2:]
    same = (a == b) | (jnp.isnan(a) & jnp.isnan(b))
    return jnp.where(same, 0, jnp.fmin(abs(a - b) / jnp.minimum(abs(a), abs(b)), BREAK))


def _unevenness(value: Array) -> Array:
    here = value[..., 1:-1]
    before, after = here - value[..., :-2], value[..., 2:] - here
    allowed = UNEVEN * jnp.maximum(abs(before), abs(after)) + ROUNDING * abs(here)
    return jnp.where(abs(after - before) > allowed, BREAK, 0)
