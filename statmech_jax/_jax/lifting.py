"""A program whose numbers are arguments, so that code which is compiled once serves all values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal, Var
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.programs import Atom, Program, is_ours, subprograms, trace_program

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
        values += jax.tree.leaves(arguments)
        outputs = _batched(self.program, values) if self._has_branches else self.program(*values)
        return jax.tree.structure(self.shapes).unflatten(outputs)

    @cached_property
    def _has_branches(self) -> bool:
        inner = (subprograms(eqn).values() for eqn in self.program.differentiated("cond"))
        return not all(is_ours(b.source.func_filename) for branches in inner for b in branches)


def _batched(program: Program, values: list[Any]) -> list[Array]:
    """`program` on a batch of one, in which a `cond` on a float becomes a `where`.

    JAX cannot transpose the derivative of a `cond` that is batched afterwards, as ours are over the
    points. This way too, no NaN comes from the branch that is not taken.
    """
    arrays = enumerate(map(jnp.asarray, values))
    floats = {i: a[None] for i, a in arrays if jnp.issubdtype(a.dtype, jnp.inexact)}
    run = lambda floats: program(*(floats.get(*item) for item in enumerate(values)))
    return [output[0] for output in jax.vmap(run, axis_size=1)(floats)]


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
