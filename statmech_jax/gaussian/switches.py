"""Reads from an integrand's program where it can have a kink or a jump.

Each lies where a switching function passes zero: the argument of `abs`, or the difference of the
two sides of a comparison. Autodiff does not see the delta function that it hides.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from statmech_jax._jax.programs import (
    Atom,
    Program,
    apply,
    carried,
    is_call,
    is_within,
    label,
    scan_parts,
    simplified,
    subprograms,
    trace_program,
    variables,
)
from statmech_jax.bounds.rules import RULES


class Kind(IntEnum):
    """What the integrand may do at a switch."""

    KINK = auto()
    JUMP = auto()
    STAIRS = auto()  # it jumps wherever the switch is an integer
    HIDDEN = auto()  # it has a kink or a jump inside an iteration, of which this is an operand


SHARP = (Kind.KINK, Kind.JUMP, Kind.STAIRS)
Switches = list[tuple[Kind, Array]]

_MOST_NESTED = 6  # switches that each depend on the last; more are the steps of a root search
_CONSTANT = -1  # in place of that count, for a value that does not depend on x
_ROOTS = ("_custom_root", "CustomRoot")  # differentiated by their equation, not their loop
_UNSWITCHED = "statmech_jax_without_switches"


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
_SWITCHES: dict[str, tuple[Kind, Callable[..., Array]]] = {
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
    "SearchSorted": (Kind.JUMP, lambda eqn, table, x: x.ravel()[:, None] - table.ravel()),
    "rem": (Kind.STAIRS, lambda eqn, x, y: x / y),
}


def without_switches() -> AbstractContextManager[Any]:
    """A block whose switches are passed over, also in its derivatives: its author restates them."""
    return jax.named_scope(_UNSWITCHED)


def is_restated(eqn: JaxprEqn) -> bool:
    """Whether it was traced `without_switches`."""
    return is_within(eqn, _UNSWITCHED)


def find_switches(program: Program, arguments: Sequence[Any]) -> Switches:
    """The values of the switches that depend on the last argument, in the program's order."""
    found: Switches = []
    _run(program, arguments, [*[_CONSTANT] * (len(arguments) - 1), 0], found, False)
    return found


def switch_values(function: Callable[[Array], Array], x: Array) -> Array:
    """The quantities inside `function(x)` whose signs pick its formula, in one vector.

    A kink or a jump lies where one of them is zero, so a rule of one's own can put an edge there.
    """
    return signed_switches(function, x, SHARP)


def signed_switches(function: Callable[[Array], Array], x: Array, kinds: Sequence[Kind]) -> Array:
    """`switch_values`, of some kinds only."""
    program = trace_program(function, x)[0]
    signed = lambda kind, value: jnp.sin(np.pi * value) if kind is Kind.STAIRS else value
    values = lambda x: [
        signed(*found) for found in find_switches(program, [x]) if found[0] in kinds
    ]
    return joined(simplified(values, x)(jnp.asarray(x)))


def joined(parts: Sequence[Any]) -> Array:
    """The entries of some arrays, in one vector of floats."""
    return jnp.concatenate([jnp.ravel(p).astype(float) for p in parts] or [jnp.zeros(0)])


def _run(
    program: Program,
    arguments: Sequence[Any],
    nestings: Sequence[int],
    found: Switches,
    is_stopped: bool,
) -> list[tuple[Any, int]]:
    """Each result, with how many switches lie one behind another in it."""
    known = {v: (value, _CONSTANT) for v, value in program.constants.items()}
    known |= dict(zip(program.invars, zip(arguments, nestings, strict=True), strict=True))
    read = lambda atoms: [(a.val, _CONSTANT) if isinstance(a, Literal) else known[a] for a in atoms]
    program = program.pruned(effects=False)
    stopped, makers = _behind_a_stop(program), {v: e for e in program.eqns for v in e.outvars}
    for position, eqn in enumerate(program.eqns):
        given = read(eqn.invars)
        operands, each = [value for value, _ in given], [nesting for _, nesting in given]
        before = len(found)
        results = _step(eqn, operands, each, found, is_stopped or position in stopped)
        if len(found) > before and found[-1][0] in SHARP and _tests_a_sign(eqn):
            factors = read(_factors(eqn.invars, makers))
            found[-1] = _by_factors(found[-1], [a for a, nesting in factors if nesting > _CONSTANT])
        known.update(zip(eqn.outvars, results, strict=True))
    return read(program.outvars)


def _tests_a_sign(eqn: JaxprEqn) -> bool:
    """Whether it is a switch at the zero of one operand, as `abs` and a comparison with 0 are."""
    kind, rule = _SWITCHES.get(label(eqn), (None, None))
    tested = [a for a in eqn.invars if not (isinstance(a, Literal) and a.val == 0)]
    return kind in (Kind.KINK, Kind.JUMP) and rule in (_itself, _gap) and len(tested) == 1


def _factors(atoms: Sequence[Atom], makers: dict[Var, JaxprEqn]) -> list[Atom]:
    """Those of some products. The base of a power is listed twice."""
    found: list[Atom] = []
    for atom in atoms:
        eqn = makers.get(atom) if isinstance(atom, Var) else None
        name = eqn and label(eqn)
        if eqn and (name == "square" or (name == "integer_pow" and eqn.params["y"] > 1)):
            found += 2 * _factors(eqn.invars, makers)
        else:
            found += _factors(eqn.invars, makers) if eqn and name == "mul" else [atom]
    return found


def _by_factors(switch: tuple[Kind, Array], factors: list[Array]) -> tuple[Kind, Array]:
    """A product flips with its factors, whose zeros are simple and often straight."""
    distinct = {id(factor): factor for factor in factors}
    return (switch[0], joined([*distinct.values()])) if len(factors) > 1 else switch


def _step(
    eqn: JaxprEqn, operands: list[Any], each: list[int], found: Switches, is_stopped: bool
) -> list[tuple[Any, int]]:
    name, nesting, inner = label(eqn), max(each, default=_CONSTANT), subprograms(eqn).values()
    is_stopped |= name in _ROOTS
    if nesting == _CONSTANT or is_restated(eqn) or (inner and name in RULES):
        pass
    elif _is_switch(eqn) and nesting < _MOST_NESTED:
        kind, rule = _SWITCHES[name]
        found.append((kind, rule(eqn, *map(jnp.asarray, operands))))
        nesting += 1
    elif is_call(eqn):
        return _run(next(iter(inner)), operands, each, found, is_stopped)
    elif name == "cond":
        for branch in inner:
            _run(branch, operands[1:], each[1:], found, is_stopped)
    elif name == "scan":
        _in_each_turn(eqn, operands, each, found, is_stopped)
    elif _is_switch(eqn) or _holds_a_switch(eqn):
        found += _hidden(operands, is_stopped)
    return [(value, nesting) for value in apply(eqn, *operands)]


def _hidden(operands: list[Any], is_stopped: bool) -> Switches:
    floats = [a for a in operands if jnp.issubdtype(jnp.result_type(a), jnp.floating)]
    return [(Kind.HIDDEN, lax.stop_gradient(joined(floats)) if is_stopped else joined(floats))]


def _in_each_turn(
    scan: JaxprEqn, operands: list[Any], each: list[int], found: Switches, is_stopped: bool
) -> None:
    """A float that is carried from turn to turn counts as an iteration. An index does not."""
    (body,) = subprograms(scan).values()
    (fixed, start, rows), (of_fixed, _, of_rows) = (scan_parts(scan, a) for a in (operands, each))
    varies = carried(scan, [nesting > _CONSTANT for nesting in each])
    of_carry = [
        (_MOST_NESTED if jnp.issubdtype(jnp.result_type(a), jnp.inexact) else 0) if v else _CONSTANT
        for a, v in zip(start, varies, strict=True)
    ]

    kinds: list[Kind] = []

    def turn(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Array]]:
        inside: Switches = []
        nestings = [*of_fixed, *of_carry, *of_rows]
        results = _run(body, [*fixed, *carry, *row], nestings, inside, is_stopped)
        kinds[:] = [kind for kind, _ in inside]
        return [value for value, _ in results[: len(carry)]], [value for _, value in inside]

    length, reverse = scan.params["length"], scan.params["reverse"]
    values = lax.scan(turn, start, rows, length=length, reverse=reverse)[1]
    found += [switch for switch in zip(kinds, values, strict=True) if switch[0] in SHARP]
    found += _hidden(operands, is_stopped) if Kind.HIDDEN in kinds else []


def _is_switch(eqn: JaxprEqn) -> bool:
    name = label(eqn)
    is_a = lambda atom, kind: jnp.issubdtype(atom.aval.dtype, kind)
    truncates = name != "convert_element_type" or is_a(eqn.outvars[0], jnp.integer)
    return name in _SWITCHES and truncates and is_a(eqn.invars[0], jnp.floating)


def _holds_a_switch(eqn: JaxprEqn) -> bool:
    # A loop's stopping test is taken to be one of convergence.
    inner = (part for (name, _), part in subprograms(eqn).items() if name != "cond_jaxpr")
    return any(_is_switch(e) for part in inner for e in part.walk(lambda e: label(e) not in RULES))


def _behind_a_stop(program: Program) -> set[int]:
    """The positions of the operations that reach the outputs only through `stop_gradient`."""
    followed, behind = variables(program.outvars), set()
    for position, eqn in reversed(list(enumerate(program.eqns))):
        if followed.isdisjoint(eqn.outvars):
            behind.add(position)
        elif eqn.primitive.name != "stop_gradient":
            followed |= variables(eqn.invars)
    return behind
