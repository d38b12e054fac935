"""All that decides what a program computes, as a value to compare and to hash."""

import dataclasses
import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal, Var

from statmech_jax._jax.programs import Program, has_own_rule, subprograms, trace_program

ORDERS = 4  # to which a derivative rule is followed: those of a state's second derivatives
# The derivative rules that are written here read nothing from outside.
_LIBRARIES = (
    Path(__file__).parents[1],
    *(
        Path(jax.__file__).parent / "_src" / name
        for name in ("numpy", "nn", "scipy", "lax/other.py")
    ),
)


def contents(program: Program, orders: int = ORDERS) -> Hashable:
    """Its operations, its numbers and its derivative rules. A traced value counts by its type."""
    names: dict[Var, Hashable] = {v: i for i, v in enumerate(program.opened().invars)}
    read = lambda atoms: tuple(names[a] if isinstance(a, Var) else _value(a, orders) for a in atoms)
    steps: list[Hashable] = [tuple(v.aval for v in names), _value([*program.constants.values()], 0)]
    for eqn in program.eqns:
        params = _with_rule(eqn, orders) if has_own_rule(eqn) else _value(eqn.params, orders)
        steps.append((eqn.primitive, read(eqn.invars), params))
        names.update((variable, (len(steps), i)) for i, variable in enumerate(eqn.outvars))
    return *steps, read(program.outvars)


def _with_rule(eqn: JaxprEqn, orders: int) -> Hashable:
    """A function and its derivative rule, which JAX traces only when it is asked to apply it."""
    (function,) = subprograms(eqn).values()
    rule = eqn.params.get("jvp_jaxpr_fun")
    source = Path((rule and rule.debug_info.func_filename) or "")
    if not orders or any(map(source.is_relative_to, _LIBRARIES)):
        return contents(function, orders)
    inputs = [Var(atom.aval) for atom in eqn.invars]
    call = replace(function, constants={}, invars=inputs, outvars=eqn.outvars)
    call = replace(call, eqns=[eqn.replace(invars=[*inputs])])

    def derivatives(closed: list[Any], operands: list[Any]) -> Any:
        at = lambda operands: [a for a in call(*closed, *operands) if a.dtype.kind in "fc"]
        values, pull = jax.vjp(at, operands)
        return values, pull(values)

    avals, count = [variable.aval for variable in inputs], eqn.params["num_consts"]
    return contents(trace_program(derivatives, avals[:count], avals[count:])[0], orders - 1)


def _value(value: Any, orders: int) -> Hashable:
    """A constant, or a parameter of an operation."""
    inner = partial(_value, orders=orders)
    match value:
        case Tracer():
            return jax.typeof(value)
        case Literal():
            return value.aval, np.asarray(value.val).tobytes()
        case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value.dtype, inner(jax.random.key_data(value))
        case _ if hasattr(value, "eqns"):
            return contents(Program.of(value), orders)
        case _ if hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        case tuple() | list():
            return tuple(map(inner, value))
        case Mapping():
            return inner([*value.items()])
        # A callback reads its globals when it runs, but keeps what it has closed over.
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, inner([cells, value.__defaults__, value.__kwdefaults__])
        case MethodType():
            return inner([value.__func__, value.__self__])
        case partial():
            return inner([value.func, value.args, value.keywords])
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return type(value), inner([getattr(value, f.name) for f in dataclasses.fields(value)])
    return type(value), value
