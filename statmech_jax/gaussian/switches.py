"""Reads from an integrand's program where it can have a kink, a jump or a narrow feature.

Nodes can miss such a place, and autodiff does not see the delta function that it hides. But each
lies where some intermediate value, a switch, passes zero: the argument of `abs`, or the
difference of the two sides of a comparison.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal


class Kind(Enum):
    """What the integrand may do at a switch."""

    KINK = auto()
    JUMP = auto()
    STAIRS = auto()  # it jumps wherever the switch is an integer
    BEND = auto()  # it is smooth, but perhaps on a very short scale
    HIDDEN = auto()  # a kink or a jump inside a loop, which has no value to follow


@dataclass(frozen=True)
class Switch:
    """One operation that may be rough.

    Attributes:
        inputs: The positions of the program's arguments that it depends on.
        value: Its value, from the program's arguments.
    """

    kind: Kind
    inputs: frozenset[int]
    value: Callable[[Sequence[Any]], Array]


def _itself(eqn: JaxprEqn, *a: Array) -> Array:
    return a[0]


def _gap(eqn: JaxprEqn, *a: Array) -> Array:
    return a[0] - a[-1]


def _pairs(eqn: JaxprEqn, *a: Array) -> Array:
    """The differences between the entries that a sort or an extremum compares."""
    axes = eqn.params.get("axes", (eqn.params.get("dimension", eqn.params.get("axis", -1)),))
    rows = jnp.moveaxis(a[0], axes, range(len(axes)))
    rows = rows.reshape(-1, *rows.shape[len(axes) :])
    first, second = np.triu_indices(len(rows), 1)
    return rows[first] - rows[second]


_ORDERINGS = ("reduce_max", "reduce_min", "sort", "top_k", "cummax", "cummin")
_BENDS = (
    *("tanh", "logistic", "erf", "erfc", "cosh", "exp", "atan", "square", "integer_pow"),
    *("_derivatives", "log_ndtr"),
)
_RULES: dict[str, tuple[Kind, Callable[..., Array]]] = {
    "abs": (Kind.KINK, _itself),
    "clamp": (Kind.KINK, lambda eqn, low, x, high: jnp.stack([x - low, x - high])),
    **dict.fromkeys(("max", "min"), (Kind.KINK, _gap)),
    **dict.fromkeys(_ORDERINGS, (Kind.KINK, _pairs)),
    "sign": (Kind.JUMP, _itself),
    "copysign": (Kind.JUMP, lambda eqn, size, sign: sign),
    **dict.fromkeys(("lt", "le", "gt", "ge", "lt_to", "le_to"), (Kind.JUMP, _gap)),
    **dict.fromkeys(("argmax", "argmin"), (Kind.JUMP, _pairs)),
    **dict.fromkeys(("floor", "ceil", "convert_element_type"), (Kind.STAIRS, _itself)),
    "round": (Kind.STAIRS, lambda eqn, x: x + 0.5),
    "rem": (Kind.STAIRS, lambda eqn, x, y: x / y),
    **dict.fromkeys(_BENDS, (Kind.BEND, _itself)),
    **dict.fromkeys(("logaddexp", "_logaddexp"), (Kind.BEND, _gap)),
}
_AVERAGES = ("_moments", "_price")  # smooth, and they restate their integrand's switches
_CALLS = ("jit", "pjit", "closed_call", "checkpoint", "remat2", "cond")


def find_switches(program: ClosedJaxpr) -> list[Switch]:
    """The switches of a program, in the order in which it computes them."""
    jaxpr = program.jaxpr
    depends: dict[Any, frozenset[int]] = {v: frozenset([i]) for i, v in enumerate(jaxpr.invars)}
    found: list[Switch] = []
    for position, eqn in enumerate(jaxpr.eqns):
        none = frozenset[int]()
        each = [none if isinstance(v, Literal) else depends.get(v, none) for v in eqn.invars]
        depends.update(dict.fromkeys(eqn.outvars, none.union(*each)))
        for switch in _switches_of(eqn) if any(each) else ():

            def value(args: Sequence[Any], inner: Switch = switch, at: int = position) -> Array:
                return inner.value(_operands(program, at, args))

            found.append(Switch(switch.kind, none.union(*(each[i] for i in switch.inputs)), value))
    return found


def _switches_of(eqn: JaxprEqn) -> Iterator[Switch]:
    """The switches of one operation, in terms of its operands."""
    name, programs = eqn.primitive.name, list(_programs(eqn))
    custom = name.startswith(("custom_jvp", "custom_vjp"))
    label = programs[0].jaxpr.debug_info.func_name if custom else name
    everything = frozenset(range(len(eqn.invars)))
    if label in _RULES:
        kind, rule = _RULES[label]
        truncates = name != "convert_element_type" or _is(eqn.outvars[0], jnp.integer)
        if _is(eqn.invars[0], jnp.floating) and truncates:
            yield Switch(kind, everything, lambda a: rule(eqn, *map(jnp.asarray, a)))
    elif label not in _AVERAGES:
        for program in programs:
            skip = len(eqn.invars) - len(program.jaxpr.invars)  # the index of a branch
            for s in find_switches(program):
                if custom or name in _CALLS:
                    inputs = frozenset(i + skip for i in s.inputs)
                    yield Switch(s.kind, inputs, lambda a, s=s, skip=skip: s.value(a[skip:]))
                elif s.kind is not Kind.BEND:
                    yield Switch(Kind.HIDDEN, everything, lambda a: jnp.zeros(0))


def _is(variable: Any, kind: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, kind)


def _programs(eqn: JaxprEqn) -> Iterator[ClosedJaxpr]:
    for key, param in eqn.params.items():
        for p in param if isinstance(param, tuple) else (param,):
            # A loop's stopping test is taken to be one of convergence.
            if isinstance(p, ClosedJaxpr | Jaxpr) and key != "cond_jaxpr":
                yield p if isinstance(p, ClosedJaxpr) else ClosedJaxpr(p, ())


def _operands(program: ClosedJaxpr, position: int, args: Sequence[Any]) -> list[Any]:
    """The operands of one operation, computed with nothing that they do not need."""
    jaxpr = program.jaxpr
    wanted = jaxpr.eqns[position].invars
    needed = {v for v in wanted if not isinstance(v, Literal)}
    kept = []
    for eqn in reversed(jaxpr.eqns[:position]):
        if needed.intersection(eqn.outvars):
            kept.append(eqn)
            needed.update(v for v in eqn.invars if not isinstance(v, Literal))
    return eval_jaxpr(jaxpr.replace(eqns=kept[::-1], outvars=wanted), program.consts, *args)
