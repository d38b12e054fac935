"""Runs a function of small arrays in a few kernels, in place of one for each value.

Every array has the lanes along its last axis, and no lane may depend on another.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.fusion.graph import flatten
from statmech_jax._jax.fusion.packing import from_rows, is_packed, rows_of, side_by_side
from statmech_jax._jax.fusion.scalars import NotScalar, Scalar, ScalarProgram, downstream
from statmech_jax._jax.fusion.schedule import compute
from statmech_jax._jax.fusion.sharing import shared


def fused(function: Callable[[Any, Any], Any], example: Any, fixed: Any) -> Callable[[Any], Any]:
    """`function(moving, fixed)` as a function of `moving`, which is like `example`.

    What depends on `fixed` alone is computed now. The function may close over values that all
    lanes share. It can no longer be differentiated.
    """
    if is_packed(example):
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
    program = ScalarProgram(graph, jax.tree.leaves(narrow))

    def bind(scalars: list[np.ndarray], given: Any) -> dict[Scalar, Array]:
        pairs = zip(scalars, jax.tree.leaves(given), strict=True)
        return {s: row for own, a in pairs for s, row in zip(own.flat, rows_of(a), strict=True)}

    known: dict[Any, Array] = bind(program.arguments[count:], fixed)
    outputs = [scalar for array in program.outputs for scalar in array.flat]
    order = program.order
    used = set(outputs).union(*(scalar.operands for scalar in order))
    for scalars, value in program.closed:
        known |= {s: value[index] for index, s in np.ndenumerate(scalars) if s in used}
    moving = downstream(order, (s for array in program.arguments[:count] for s in array.flat))
    varies = downstream(order, known) | moving
    # The last values that do not move are computed once, and kept in one array.
    edge = [s for scalar in order if scalar in moving for s in scalar.operands] + outputs
    edge = [s for s in dict.fromkeys(edge) if s in varies and s not in moving]
    compute(order, edge, known, varies)
    stored = [s for s in edge if known[s].ndim and s.dtype != np.int64]
    known |= zip(stored, side_by_side([known[s] for s in stored]), strict=True)

    def call(given: Any) -> Any:
        values = known | bind(program.arguments[:count], given)
        compute(order, outputs, values, varies)
        row = lambda s: jnp.broadcast_to(values[s] if s.value is None else s.value, lanes)
        results = (
            from_rows([row(s) for s in a.flat], (*a.shape[:-1], lanes)) for a in program.outputs
        )
        return jax.tree.structure(graph.shapes).unflatten(results)

    return call
