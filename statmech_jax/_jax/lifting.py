"""A program whose numbers are arguments, so that code which is compiled once serves all values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal, Var
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.programs import Atom, Program, trace_program

# XLA runs a program in one thread only if no array exceeds 512 bytes, and for a single point
# handing its operations to other threads takes ten times as long as they do.
NUMBERS_IN_A_VECTOR = 64


@dataclass(frozen=True, eq=False)
class Lifted:
    """A pure function of `(constants, *arguments)`.

    Attributes:
        program: Its first inputs are the `arrays`, and its next the `numbers`.
        arrays: What it closed over. They are the first constants.
        numbers: What were literals. They are the last constants, and arrive in vectors.
        shapes: What it returns, as a pytree of shapes.
    """

    program: Program
    arrays: Sequence[Var]
    numbers: Sequence[Var]
    shapes: PyTree

    def __call__(self, constants: Sequence[Array], *arguments: PyTree) -> PyTree:
        values = list(constants[: len(self.arrays)])
        for vector in constants[len(self.arrays) :]:
            values += list(vector) if isinstance(vector, np.ndarray) else jnp.unstack(vector)
        outputs = self.program(*values, *jax.tree.leaves(arguments))
        return jax.tree.structure(self.shapes).unflatten(outputs)


def lift_constants(function: Callable[..., PyTree], *example: PyTree) -> tuple[Lifted, list[Array]]:
    """Trace `function`, and take out its floats and the traced values that it closes over.

    Closure conversion, as JAX and Equinox have it, leaves a Python number in the program, and that
    is just what a physicist edits. What stands inside a loop, a branch or a jitted helper stays.
    """
    traced, shapes = trace_program(function, *example)
    arrays = {
        variable: value if isinstance(value, jax.Array) else np.array(value)
        for variable, value in traced.constants.items()
        if isinstance(value, Tracer) or jax.typeof(value).dtype == np.float64
    }
    numbers: dict[Var, float] = {}

    def lift(atom: Atom) -> Atom:
        if not _is_number(atom):
            return atom
        numbers[variable := Var(atom.aval)] = float(atom.val)  # type: ignore
        return variable

    equations = [
        eqn if _has_simple_exponent(eqn) else eqn.replace(invars=list(map(lift, eqn.invars)))
        for eqn in map(_without_division, traced.eqns)
    ]
    outputs = list(map(lift, traced.outvars))
    program = replace(
        traced,
        constants={v: value for v, value in traced.constants.items() if v not in arrays},
        invars=[*arrays, *numbers, *traced.invars],
        eqns=equations,
        outvars=outputs,
    )
    values, size = np.array(list(numbers.values())), NUMBERS_IN_A_VECTOR
    vectors = [values[first : first + size] for first in range(0, len(values), size)]
    return Lifted(program, [*arrays], [*numbers], shapes), [*arrays.values(), *vectors]


def _is_number(atom: Atom) -> bool:
    return isinstance(atom, Literal) and atom.aval.dtype == np.float64 and not atom.aval.shape  # type: ignore


def _has_simple_exponent(eqn: JaxprEqn) -> bool:
    """Whether it is a power such as x ** 2.0 or x ** 0.5, which XLA makes far cheaper."""
    is_power = eqn.primitive is jax.lax.pow_p and _is_number(eqn.invars[1])
    return is_power and float(eqn.invars[1].val) in (-1, -0.5, 0.5, 1, 2, 3)  # type: ignore


def _without_division(eqn: JaxprEqn) -> JaxprEqn:
    """A product in place of a division by a number, as XLA would have made it."""
    if eqn.primitive is not jax.lax.div_p or not _is_number(divisor := eqn.invars[1]):
        return eqn
    with np.errstate(all="ignore"):
        factor = Literal(1 / np.float64(divisor.val), divisor.aval)  # type: ignore
    return eqn.replace(
        primitive=jax.lax.mul_p, params=product_parameters(), invars=[eqn.invars[0], factor]
    )


@cache
def product_parameters() -> dict[str, object]:
    """The parameters that this version of JAX gives a plain product."""
    return jax.make_jaxpr(jax.lax.mul)(1.0, 1.0).eqns[0].params
