"""Runs a function of small arrays in a few kernels, in place of one for each value.

Every array has the lanes along its last axis, and no lane may depend on another.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.lanes.graph import flatten
from statmech_jax.lanes.kernel import evaluate, run_together
from statmech_jax.lanes.packing import from_rows, is_packed, rows_of, side_by_side
from statmech_jax.lanes.scalars import NotScalar, Program, Scalar, downstream, needed
from statmech_jax.lanes.sharing import shared

LONGEST = 1500  # operations in a kernel; LLVM does not vectorise a much longer loop
WIDEST = 120  # inputs or outputs, likewise
SHORTEST = 16

# Any other primitive may become a library call, which would stop the whole loop's vectorisation.
# fmt: off
_INLINE = {
    "abs", "add", "add_any", "and", "ceil", "clamp", "convert_element_type", "div", "eq", "exp",
    "floor", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "lt", "max", "min",
    "mul", "ne", "neg", "not", "or", "rsqrt", "select_n", "sign", "sqrt", "square", "sub", "xor",
}
# fmt: on


def fused(function: Callable[[Any, Any], Any], example: Any, fixed: Any) -> Callable[[Any], Any]:
    """`function(moving, fixed)` as a function of `moving`, which is like `example`.

    What depends on `fixed` alone is computed now. The function may close over values that all
    lanes share. It can no longer be differentiated.
    """
    if is_packed(jax.tree.leaves(example)[0].shape[-1]):
        try:
            return _fuse(function, example, fixed)
        except NotScalar:
            pass
    return shared(lambda moving: function(moving, fixed), example)


def at_once(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, through `fused`."""
    return fused(lambda moving, _: function(*moving), arguments, ())(arguments)


def _fuse(function: Callable[[Any, Any], Any], example: Any, fixed: Any) -> Callable[[Any], Any]:
    lanes, count = jax.tree.leaves(example)[0].shape[-1], len(jax.tree.leaves(example))
    one_lane = lambda a: jax.ShapeDtypeStruct((*a.shape[:-1], 1), a.dtype)
    narrow = jax.tree.map(one_lane, (example, fixed))
    graph = flatten(function, *narrow)
    program = Program(graph, jax.tree.leaves(narrow))

    def bind(scalars: list[np.ndarray], given: Any) -> dict[Scalar, Array]:
        pairs = zip(scalars, jax.tree.leaves(given), strict=True)
        return {s: row for own, a in pairs for s, row in zip(own.flat, rows_of(a), strict=True)}

    known = bind(program.arguments[count:], fixed)
    for scalars, value in program.closed:
        known |= {scalars[index]: value[index] for index in np.ndindex(scalars.shape)}
    outputs = [scalar for array in program.outputs for scalar in array.flat]
    order = program.order
    moving = downstream(order, (s for array in program.arguments[:count] for s in array.flat))
    varies = downstream(order, known) | moving
    edge = [s for scalar in order if scalar in moving for s in scalar.operands] + outputs
    edge = [s for s in dict.fromkeys(edge) if s in varies and s not in moving]
    _compute(order, edge, known, varies)
    stored = [s for s in edge if known[s].ndim and s.dtype != np.int64]
    known |= zip(stored, side_by_side([known[s] for s in stored]), strict=True)

    def call(given: Any) -> Any:
        values = known | bind(program.arguments[:count], given)
        _compute(order, outputs, values, varies)
        row = lambda s: jnp.broadcast_to(values[s] if s.value is None else s.value, lanes)
        results = (
            from_rows([row(s) for s in a.flat], (*a.shape[:-1], lanes)) for a in program.outputs
        )
        return jax.tree.structure(graph.shapes).unflatten(results)

    return call


def _compute(
    order: list[Scalar], targets: list[Scalar], values: dict[Scalar, Any], varies: set[Scalar]
) -> None:
    """Add `targets` to `values`. What does not vary is left for XLA to fold inside each kernel."""
    while pending := [scalar for scalar in needed(order, targets, values) if scalar in varies]:
        calls = [scalar for scalar in pending if scalar.name not in _INLINE]
        later = downstream(pending, calls)
        calls = [call for call in calls if not any(s in later for s in call.operands)]
        feeding = [s for call in calls for s in call.operands]
        piece = needed(pending, feeding, values) if calls else pending
        if not piece:
            evaluate(needed(order, calls, values), values)
            continue
        piece, ready = (
            piece[: math.ceil(len(piece) / math.ceil(len(piece) / LONGEST))],
            values.keys() & varies,
        )
        while True:
            inside = set(piece)
            read = {s for scalar in pending if scalar not in inside for s in scalar.operands}
            outputs = [scalar for scalar in piece if scalar in read or scalar in targets]
            inputs = {s: values[s] for scalar in piece for s in scalar.operands if s in ready}
            if max(len(inputs), len(outputs)) <= WIDEST:
                break
            piece = piece[: len(piece) * 15 // 16]
        piece = needed(order, outputs, ready)
        if len(piece) < SHORTEST:
            evaluate(piece, values)
        else:
            values.update(zip(outputs, run_together(piece, inputs, outputs), strict=True))
    evaluate(needed(order, targets, values), values)
