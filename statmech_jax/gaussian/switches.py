"""Reads from an integrand's program where it can have a kink, a jump or a narrow feature.

Nodes can miss such a place, and autodiff does not see the delta function that it hides. But each
lies where some intermediate value, a switch, passes zero: the argument of `abs`, or the
difference of the two sides of a comparison.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from statmech_jax._jax.programs import (
    Program,
    has_own_rule,
    is_call,
    is_users,
    subprograms,
    trace_program,
    variables,
)


class Kind(Enum):
    """What the integrand may do at a switch."""

    KINK = auto()
    JUMP = auto()
    STAIRS = auto()  # it jumps wherever the switch is an integer
    BEND = auto()  # it is smooth, but perhaps on a very short scale
    EXPONENT = auto()  # a bend from which it may also grow faster than any power
    HIDDEN = auto()  # a kink or a jump inside a loop, which has no value to follow
    STOPPED = auto()  # the same in a loop that no derivative passes through


SMOOTH = (Kind.BEND, Kind.EXPONENT)
LOOPED = (Kind.HIDDEN, Kind.STOPPED)


@dataclass(frozen=True)
class Switch:
    """One operation that may be rough.

    Attributes:
        inputs: The positions of the program's arguments that it depends on.
        curved: Those of them in which it may not be affine.
        value: Its value, from the program's arguments.
        equation: The operation, or the call that holds it.
    """

    kind: Kind
    inputs: frozenset[int]
    curved: frozenset[int]
    value: Callable[[Sequence[Any]], Array]
    equation: JaxprEqn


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
    *("tanh", "logistic", "erf", "erfc", "atan", "asinh", "square", "integer_pow"),
    *("_derivatives", "log_ndtr"),
)
_RULES: dict[str, tuple[Kind, Callable[..., Array]]] = {
    "abs": (Kind.KINK, _itself),
    "clamp": (Kind.KINK, lambda eqn, low, x, high: jnp.stack([x - low, x - high])),
    **dict.fromkeys(("max", "min"), (Kind.KINK, _gap)),
    **dict.fromkeys(_ORDERINGS, (Kind.KINK, _pairs)),
    "sign": (Kind.JUMP, _itself),
    "bitcast_convert_type": (Kind.JUMP, _itself),  # how signbit and copysign read a sign
    **dict.fromkeys(("lt", "le", "gt", "ge", "lt_to", "le_to"), (Kind.JUMP, _gap)),
    **dict.fromkeys(("argmax", "argmin"), (Kind.JUMP, _pairs)),
    **dict.fromkeys(("floor", "ceil", "convert_element_type"), (Kind.STAIRS, _itself)),
    "round": (Kind.STAIRS, lambda eqn, x: x + 0.5),
    "rem": (Kind.STAIRS, lambda eqn, x, y: x / y),
    **dict.fromkeys(_BENDS, (Kind.BEND, _itself)),
    **dict.fromkeys(("exp", "exp2", "expm1", "cosh", "sinh", "pow"), (Kind.EXPONENT, _itself)),
    **dict.fromkeys(("logaddexp", "_logaddexp"), (Kind.BEND, _gap)),
}
_AVERAGES = ("_moments", "_price", "_orthant")  # they restate their integrand's switches
_ROOT = "_custom_root"  # its derivative comes from the equation, and not from the loop
LINEAR = (
    *("add", "sub", "neg", "mul", "div", "dot_general", "reduce_sum", "cumsum", "copy", "slice"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack", "unstack"),
)
_NONE = frozenset[int]()
_UNSWITCHED = "statmech_jax_without_switches"


def without_switches() -> AbstractContextManager[Any]:
    """A block whose switches are passed over, also in its derivatives: its author restates them."""
    return jax.named_scope(_UNSWITCHED)


def find_switches(program: Program) -> list[Switch]:
    """The switches of a program, in the order in which it computes them."""
    depends: dict[Any, frozenset[int]] = {v: frozenset([i]) for i, v in enumerate(program.invars)}
    curves: dict[Any, frozenset[int]] = {}
    found: list[Switch] = []
    moves, behind = dict(depends), _behind_a_stop(program)
    for position, eqn in enumerate(program.eqns):
        each, bent, moved = (
            [_NONE if isinstance(v, Literal) else known.get(v, _NONE) for v in eqn.invars]
            for known in (depends, curves, moves)
        )
        depends.update(dict.fromkeys(eqn.outvars, _NONE.union(*each)))
        curves.update(dict.fromkeys(eqn.outvars, _curved(eqn, each).union(*bent)))
        moves.update(dict.fromkeys(eqn.outvars, _NONE if _stops(eqn) else _NONE.union(*moved)))
        for s in _switches_of(eqn) if any(each) else ():

            def value(args: Sequence[Any], inner: Switch = s, at: int = position) -> Array:
                return inner.value(_operands(program, at, args))

            inputs = _NONE.union(*(each[i] for i in s.inputs))
            curved = _NONE.union(*(bent[i] for i in s.inputs), *(each[i] for i in s.curved))
            if _label(eqn) not in _RULES:  # the operands of a call may multiply one another
                curved = curved.union(*(each[i] & each[j] for i, j in combinations(s.inputs, 2)))
            switch = Switch(s.kind, inputs, curved, value, eqn)
            if s.kind is Kind.HIDDEN:
                is_cut = position in behind or _label(eqn) == _ROOT
                live = _NONE if is_cut else _NONE.union(*(moved[i] for i in s.inputs))
                found += [replace(switch, inputs=live)] if live else []
                found += [replace(switch, kind=Kind.STOPPED)] if live != inputs else []
            else:
                found.append(switch)
    return found


def switch_values(function: Callable[[Array], Array], x: Array) -> Array:
    """The quantities inside `function(x)` whose signs pick its formula, in one vector.

    A kink or a jump lies where one of them is zero, so a rule of one's own can put an edge there.
    """
    values = [jnp.zeros(0)]
    for switch in find_switches(trace_program(function, x)[0]):
        if switch.kind in (Kind.KINK, Kind.JUMP):
            values.append(jnp.ravel(switch.value([x])))
        elif switch.kind is Kind.STAIRS:
            values.append(jnp.sin(np.pi * jnp.ravel(switch.value([x]))))
    return jnp.concatenate(values)


def bends_at_zero(eqn: JaxprEqn) -> bool:
    """Whether an operation is a smooth function with a switch on its first operand."""
    kind, rule = _RULES.get(_label(eqn), (None, None))
    return kind in SMOOTH and rule is _itself


def _curved(eqn: JaxprEqn, each: list[frozenset[int]]) -> frozenset[int]:
    """The arguments in which an operation on affine operands is not affine."""
    name = eqn.primitive.name
    if name in ("mul", "dot_general"):
        return each[0] & each[1]
    if name in LINEAR or (name == "convert_element_type" and _is(eqn.outvars[0], jnp.floating)):
        return each[1] if name == "div" else _NONE
    return _NONE.union(*each)


def _label(eqn: JaxprEqn) -> str:
    """The name of an operation, or of a function of JAX or of ours with its own derivative rule.

    A user's function may have any name, so it is known only by its program.
    """
    if not has_own_rule(eqn):
        return eqn.primitive.name
    source = _programs(eqn)[0].source
    return "custom" if is_users(source.func_filename) else source.func_name


def _stops(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "stop_gradient"


def _behind_a_stop(program: Program) -> set[int]:
    """The positions of the operations that reach the outputs, but only through `stop_gradient`."""
    used, followed, behind = variables(program.outvars), variables(program.outvars), set()
    for position, eqn in reversed(list(enumerate(program.eqns))):
        if used.isdisjoint(eqn.outvars):
            continue
        used |= variables(eqn.invars)
        if followed.isdisjoint(eqn.outvars):
            behind.add(position)
        elif not _stops(eqn):
            followed |= variables(eqn.invars)
    return behind


def _switches_of(eqn: JaxprEqn) -> Iterator[Switch]:
    """The switches of one operation, in terms of its operands."""
    name, label = eqn.primitive.name, _label(eqn)
    everything = frozenset(range(len(eqn.invars)))
    if _UNSWITCHED in str(eqn.source_info.name_stack):
        return
    if label in _RULES:
        kind, rule = _RULES[label]
        truncates = name != "convert_element_type" or _is(eqn.outvars[0], jnp.integer)
        if _is(eqn.invars[0], jnp.floating) and truncates:
            yield Switch(kind, everything, _NONE, lambda a: rule(eqn, *map(jnp.asarray, a)), eqn)
    elif label not in _AVERAGES:
        for program in _programs(eqn):
            skip = len(eqn.invars) - len(program.invars)  # the index of a branch
            for s in find_switches(program):
                if is_call(eqn) or name == "cond":
                    inputs, curved = (frozenset(i + skip for i in a) for a in (s.inputs, s.curved))
                    yield Switch(s.kind, inputs, curved, lambda a, s=s, n=skip: s.value(a[n:]), eqn)
                elif s.kind not in SMOOTH:
                    kind = Kind.STOPPED if s.kind is Kind.STOPPED else Kind.HIDDEN
                    yield Switch(kind, everything, everything, lambda a: jnp.zeros(0), eqn)


def _is(variable: Any, kind: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, kind)


def _programs(eqn: JaxprEqn) -> list[Program]:
    # A loop's stopping test is taken to be one of convergence.
    return [inner for (name, _), inner in subprograms(eqn).items() if name != "cond_jaxpr"]


def _operands(program: Program, position: int, args: Sequence[Any]) -> list[Any]:
    """The operands of one operation, computed with nothing that they do not need."""
    before = replace(program, eqns=program.eqns[:position], outvars=program.eqns[position].invars)
    return before.pruned()(*args)
