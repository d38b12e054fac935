"""Makes XLA compute a shared value once, and an invariant one outside the loop.

On a CPU, XLA builds one kernel for each output and copies into it every cheap operation that leads
there, so a Newton step with twenty outputs is compiled and run many times over. It never copies a
division. Dividing a shared value by a 1 that XLA cannot see therefore stores it, exactly.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statmech_jax._jax.devices import on_accelerator
from statmech_jax._jax.graph import Operation, flatten, needed

STORE_ABOVE = 20  # operations behind a shared value

# fmt: off
_MOVES = {
    "broadcast_in_dim", "reshape", "squeeze", "slice", "split", "unstack", "convert_element_type",
    "copy", "stop_gradient", "iota", "transpose",
}
_CHEAP = {
    "add", "add_any", "sub", "mul", "neg", "max", "min", "abs", "sign", "select_n", "clamp",
    "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "xor", "is_finite", "floor",
    "integer_pow", "square", "concatenate", "stack",
}
# fmt: on


def shared(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function`, for arguments like `example`. It can no longer be differentiated.

    Its costly operations that depend only on what it closes over are done now.
    """
    graph = flatten(function, *example)
    costly = [n for n in graph.order if not n.moving and n.name not in _MOVES | _CHEAP]
    values: dict[Operation, list[Any]] = {}
    _evaluate(needed(graph.order, costly), values, set())
    for node in costly:
        node.known = values[node]
    order = needed(graph.order, [node for node, _ in graph.outputs] + graph.effects)
    stored = set() if on_accelerator() else _worth_storing(order, graph.outputs)

    def call(*given: Any) -> Any:
        values = {n: [a] for n, a in zip(graph.arguments, jax.tree.leaves(given), strict=True)}
        _evaluate(order, values, stored)
        results = ((node.known or values[node])[i] for node, i in graph.outputs)
        return jax.tree.structure(graph.shapes).unflatten(results)

    return call


def _worth_storing(order: list[Operation], outputs: list[Any]) -> set[Operation]:
    readers: dict[Operation, set[Any]] = {node: {None} for node, _ in outputs}
    for node in order:
        for source, _ in node.inputs:
            readers.setdefault(source, set()).add(node)
    behind: dict[Operation, set[Operation]] = {}
    stored = set()
    for node in order:
        if node.name not in _CHEAP and node.name not in _MOVES:
            continue
        cone = set().union(*(behind.get(source, ()) for source, _ in node.inputs))
        if node.name in _CHEAP:
            cone.add(node)
        # A concatenation inside a kernel is a branch, which stops it from being vectorised.
        branches = node.name in ("concatenate", "stack") and len(node.inputs) > 1
        if branches or (len(cone) > STORE_ABOVE and len(readers.get(node, ())) > 1):
            stored.add(node)
        else:
            behind[node] = cone
    return stored


def _evaluate(
    order: list[Operation], values: dict[Operation, list[Any]], stored: set[Operation]
) -> None:
    ones: dict[tuple[int, ...], Any] = {}

    def store(value: Any) -> Any:
        if value.dtype not in (np.float64, np.bool_):
            return value
        if value.shape not in ones:
            ones[value.shape] = jax.lax.optimization_barrier(jnp.ones(value.shape))
        kept = jax.lax.div(jax.lax.convert_element_type(value, np.float64), ones[value.shape])
        return kept if value.dtype == np.float64 else jax.lax.gt(kept, 0.5)

    for node in order:
        results = node.apply(values)
        values[node] = [store(r) for r in results] if node in stored else results
