"""Makes XLA compute a shared value once, and an invariant one outside the loop.

On a CPU, XLA builds one kernel for each output and copies into it every cheap operation that leads
there, so a Newton step with twenty outputs is compiled and run many times over. It never copies a
division. Dividing a shared value by a 1 that XLA cannot see therefore stores it, exactly.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

STORE_ABOVE = 20  # operations behind a shared value

# fmt: off
_CALLS = {
    "jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2",
}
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


@dataclass(eq=False)
class _Node:
    """An equation, or with none, an input or a constant. A value is a node and an index."""

    equation: Any = None
    inputs: tuple[tuple["_Node", int], ...] = ()
    moving: bool = False
    known: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name if self.equation else ""


def shared(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`function`, for arguments like `example`. It can no longer be differentiated.

    Its costly operations that depend only on what it closes over are done now.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    arguments = [_Node(moving=True) for _ in jax.tree.leaves(example)]
    nodes: dict[Hashable, _Node] = {}
    outputs = _inline(traced, [(node, 0) for node in arguments], nodes)
    effects = [node for node in nodes.values() if node.equation and node.equation.effects]
    order = _needed(nodes.values(), [node for node, _ in outputs] + effects)
    costly = [n for n in order if not n.moving and n.name not in _MOVES and n.name not in _CHEAP]
    values: dict[_Node, list[Any]] = {}
    _evaluate(_needed(order, costly), values, set())
    for node in costly:
        node.known = values[node]
    order = _needed(order, [node for node, _ in outputs] + effects)
    stored = _worth_storing(order, outputs)

    def call(*given: Any) -> Any:
        values = {n: [a] for n, a in zip(arguments, jax.tree.leaves(given), strict=True)}
        _evaluate(order, values, stored)
        return jax.tree.structure(shapes).unflatten((n.known or values[n])[i] for n, i in outputs)

    return call


def _inline(program: Any, inputs: list[Any], nodes: dict[Hashable, _Node]) -> list[Any]:
    """Add a program's equations to `nodes`, each distinct one once, and return its outputs."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = [(_Node(known=[c]), 0) for c in getattr(program, "consts", ())]
    scope = dict(zip((*jaxpr.constvars, *jaxpr.invars), constants + inputs, strict=True))

    def read(atom: Any) -> Any:
        if not isinstance(atom, Literal):
            return scope[atom]
        key = (atom.aval, np.asarray(atom.val).tobytes())
        return nodes.setdefault(key, _Node(known=[atom.val])), 0

    for equation in jaxpr.eqns:
        operands, params = [read(atom) for atom in equation.invars], equation.params
        if equation.primitive.name in _CALLS:
            results = _inline(params.get("jaxpr") or params["call_jaxpr"], operands, nodes)
        else:
            moving = bool(equation.effects) or any(node.moving for node, _ in operands)
            node = _Node(equation, tuple(operands), moving)
            key = node if equation.effects else (equation.primitive, *operands, *params.items())
            try:
                node = nodes.setdefault(key, node)
            except TypeError:  # a parameter that cannot be hashed
                nodes[node] = node
            results = [(node, i) for i in range(len(equation.outvars))]
        scope.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _needed(order: Iterable[_Node], targets: list[_Node]) -> list[_Node]:
    """The equations that must be evaluated for `targets`, in order."""
    wanted, kept = set(targets), []
    for node in reversed(list(order)):
        if node in wanted and node.equation and not node.known:
            wanted.update(source for source, _ in node.inputs)
            kept.append(node)
    return kept[::-1]


def _worth_storing(order: list[_Node], outputs: list[Any]) -> set[_Node]:
    readers: dict[_Node, set[Any]] = {node: {None} for node, _ in outputs}
    for node in order:
        for source, _ in node.inputs:
            readers.setdefault(source, set()).add(node)
    behind: dict[_Node, set[_Node]] = {}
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


def _evaluate(order: list[_Node], values: dict[_Node, list[Any]], stored: set[_Node]) -> None:
    ones: dict[tuple[int, ...], Any] = {}

    def store(value: Any) -> Any:
        if value.dtype not in (np.float64, np.bool_):
            return value
        if value.shape not in ones:
            ones[value.shape] = jax.lax.optimization_barrier(jnp.ones(value.shape))
        kept = jax.lax.div(jax.lax.convert_element_type(value, np.float64), ones[value.shape])
        return kept if value.dtype == np.float64 else jax.lax.gt(kept, 0.5)

    for node in order:
        operands = ((source.known or values[source])[i] for source, i in node.inputs)
        primitive = node.equation.primitive
        result = primitive.bind(*operands, **node.equation.params)
        results = list(result) if primitive.multiple_results else [result]
        values[node] = [store(r) for r in results] if node in stored else results
