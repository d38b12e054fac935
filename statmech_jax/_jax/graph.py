"""A traced function as a flat graph, in which each distinct operation appears once."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from statmech_jax._jax.programs import Program, is_call, subprograms, trace_program


@dataclass(eq=False)
class Operation:
    """An equation, or with none, an argument or a `known` value."""

    equation: Any = None
    inputs: tuple["Value", ...] = ()
    moving: bool = False
    known: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of its primitive."""
        return self.equation.primitive.name if self.equation else ""

    def apply(self, values: dict["Operation", list[Any]]) -> list[Any]:
        """Its outputs, from those of the operations that are not `known`."""
        operands = ((source.known or values[source])[i] for source, i in self.inputs)
        result = self.equation.primitive.bind(*operands, **self.equation.params)
        return list(result) if self.equation.primitive.multiple_results else [result]


Value = tuple[Operation, int]
"""One of the outputs of a node."""


class Graph(NamedTuple):
    """A function of the leaves of its arguments.

    Attributes:
        order: The equations that the outputs and the effects need. `moving` marks those that
            depend on an argument.
        shapes: What the function returns, as a pytree of shapes.
    """

    arguments: list[Operation]
    order: list[Operation]
    outputs: list[Value]
    shapes: Any

    @property
    def effects(self) -> list[Operation]:
        """The equations that must run though nothing reads them."""
        return [node for node in self.order if node.equation.effects]


def flatten(function: Callable[..., Any], *example: Any) -> Graph:
    """The graph of `function` for arguments like `example`. It has lost its derivative rules."""
    traced, shapes = trace_program(function, *example)
    arguments = [Operation(moving=True) for _ in jax.tree.leaves(example)]
    nodes: dict[Hashable, Operation] = {}
    outputs = _inline(traced, [(node, 0) for node in arguments], nodes)
    effects = [node for node in nodes.values() if node.equation and node.equation.effects]
    order = needed(nodes.values(), [node for node, _ in outputs] + effects)
    return Graph(arguments, order, outputs, shapes)


def needed(order: Iterable[Operation], targets: list[Operation]) -> list[Operation]:
    """The equations that must be evaluated for `targets`, in order."""
    wanted, kept = set(targets), []
    for node in reversed(list(order)):
        if node in wanted and node.equation and not node.known:
            wanted.update(source for source, _ in node.inputs)
            kept.append(node)
    return kept[::-1]


def _inline(program: Program, inputs: list[Value], nodes: dict[Hashable, Operation]) -> list[Value]:
    """Add a program's equations to `nodes`, and return its outputs."""
    identify = lambda c: (
        id(c) if isinstance(c, jax.Array) else (jax.typeof(c), np.asarray(c).tobytes())
    )
    known = lambda c: (nodes.setdefault(identify(c), Operation(known=[c])), 0)
    constants = [known(value) for value in program.constants.values()]
    scope = dict(zip(program.opened().invars, constants + inputs, strict=True))

    def read(atom: Any) -> Value:
        if not isinstance(atom, Literal):
            return scope[atom]
        key = (atom.aval, np.asarray(atom.val).tobytes())
        return nodes.setdefault(key, Operation(known=[atom.val])), 0

    for equation in program.eqns:
        operands, params = [read(atom) for atom in equation.invars], equation.params
        if is_call(equation):
            (inner,) = subprograms(equation).values()
            results = _inline(inner, operands, nodes)
        else:
            moving = bool(equation.effects) or any(node.moving for node, _ in operands)
            node = Operation(equation, tuple(operands), moving)
            key = node if equation.effects else (equation.primitive, *operands, *params.items())
            try:
                node = nodes.setdefault(key, node)
            except TypeError:  # a parameter that cannot be hashed
                nodes[node] = node
            results = [(node, i) for i in range(len(equation.outvars))]
        scope.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in program.outvars]
