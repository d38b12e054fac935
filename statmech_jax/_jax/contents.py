"""All that decides what a program computes, as a value to compare and to hash."""

import dataclasses
import hashlib
from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal, Var

from statmech_jax._jax.programs import Program, has_own_rule, is_users, subprograms, trace_program

ORDERS = 3  # to which a user's derivative rule is followed
# The rules in these files of JAX run the user's: those of `defjvps`, and of `custom_root`.
_WRAPPERS = ("custom_derivatives.py", "solves.py")


def contents(program: Program, within: tuple[Hashable, ...] = ()) -> Hashable:
    """Its operations, its numbers and its derivative rules. A traced value counts by its type.

    Args:
        program: The program.
        within: The functions in whose derivative rules it lies.
    """
    names: dict[Var, Hashable] = {v: i for i, v in enumerate(program.opened().invars)}
    read = lambda atoms: tuple(names[a] if isinstance(a, Var) else _value(a) for a in atoms)
    steps: list[Hashable] = [tuple(v.aval for v in names), _value([*program.constants.values()])]
    for eqn in program.eqns:
        inner = tuple(contents(part, within) for part in subprograms(eqn).values())
        rest = _rule(eqn, inner, within) if has_own_rule(eqn) else _parameters(eqn)
        steps.append((eqn.primitive, read(eqn.invars), inner, rest))
        names.update((variable, (len(steps), i)) for i, variable in enumerate(eqn.outvars))
    return *steps, read(program.outvars)


def _parameters(eqn: JaxprEqn) -> Hashable:
    """Those that are no programs. Beside a program, a function is only what it was traced from."""
    if not (programs := {name for name, _ in subprograms(eqn)}):
        return _value(eqn.params)
    return _value({n: v for n, v in eqn.params.items() if n not in programs and not callable(v)})


def _rule(eqn: JaxprEqn, function: Hashable, within: tuple[Hashable, ...]) -> Hashable:
    """A user's derivative rule, which JAX traces only when it is asked to apply it."""
    is_forward = "jvp_jaxpr_fun" in eqn.params
    source = eqn.params["jvp_jaxpr_fun" if is_forward else "bwd"].debug_info
    is_fixed = not is_users(file := source.func_filename) and Path(file).name not in _WRAPPERS
    if is_fixed or (source.func_src_info, function) in within or len(within) == ORDERS:
        return None
    inputs = [Var(atom.aval) for atom in eqn.invars]
    call = Program({}, inputs, [eqn.replace(invars=[*inputs])], eqn.outvars, source)

    def derivatives(closed: list[Any], operands: list[Any]) -> Any:
        floats = lambda values: {i: a for i, a in enumerate(values) if a.dtype.kind in "fc"}
        at = lambda moving: floats(call(*closed, *(moving.get(*a) for a in enumerate(operands))))
        if is_forward:
            return jax.jvp(at, (floats(operands),), (floats(operands),))
        values, pull = jax.vjp(at, floats(operands))
        return values, pull(values)

    avals, count = [variable.aval for variable in inputs], eqn.params["num_consts"]
    program = trace_program(derivatives, avals[:count], avals[count:])[0]
    return contents(program, (*within, (source.func_src_info, function)))


def _value(value: Any) -> Hashable:
    """A constant, or a parameter of an operation."""
    match value:
        case Tracer():
            return jax.typeof(value)
        case Literal():
            return value.aval, np.asarray(value.val).tobytes()
        case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value.dtype, _value(jax.random.key_data(value))
        case _ if hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        case tuple() | list():
            return tuple(map(_value, value))
        case Mapping():
            return _value([*value.items()])
        case _ if hasattr(value, "eqns"):
            return contents(Program.of(value))
        case _ if isinstance(getattr(value, "params", None), dict):  # an operation, in later JAX
            return type(value), *map(_traced_already, value.params.values())
        # A callback reads its globals when it runs, but keeps what it has closed over.
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, _value([cells, value.__defaults__, value.__kwdefaults__])
        case MethodType():
            return _value([value.__func__, value.__self__])
        case partial():
            return _value([value.func, value.args, value.keywords])
        case _ if dataclasses.is_dataclass(kind := type(value)) and callable(value):
            return kind, _value([getattr(value, field.name) for field in dataclasses.fields(kind)])
    return type(value), value


def _traced_already(part: Any) -> Hashable:
    """A part of an operation. A user's function, which JAX may trace later, equals nothing."""
    is_unseen = callable(part) and not getattr(part, "__module__", "").startswith("jax.")
    return object() if is_unseen else _value(part)
