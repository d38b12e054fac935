"""Rewrites of a traced program: its constants as arguments, and its calls written out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array

Atom = Var | Literal
# XLA runs a program in one thread only if no array exceeds 512 bytes, and for a single point
# handing its operations to other threads takes ten times as long as they do.
NUMBERS_IN_A_VECTOR = 64


@dataclass(frozen=True, eq=False)
class Program:
    """A pure function of `(constants, *arguments)`.

    Attributes:
        shapes: What it returns, as a pytree of shapes.
        fixed: For each constant of `jaxpr`, its value if it stayed inside, and else `None`.
            The literals that were taken out follow them, and arrive in vectors.
    """

    jaxpr: Jaxpr
    shapes: PyTree
    fixed: tuple[object, ...]

    def __call__(self, constants: Sequence[Array], *arguments: PyTree) -> PyTree:
        given = iter(constants)
        values = [next(given) if value is None else value for value in self.fixed]
        for vector in given:
            values += list(vector) if isinstance(vector, np.ndarray) else jnp.unstack(vector)
        outputs = eval_jaxpr(self.jaxpr, values, *jax.tree.leaves(arguments))
        return jax.tree.structure(self.shapes).unflatten(outputs)


def lift_constants(
    function: Callable[..., PyTree], *example: PyTree
) -> tuple[Program, list[Array]]:
    """Trace `function`, and take out its floats and the traced values that it closes over.

    Code that is compiled with them as arguments serves every value of them. Closure conversion, as
    JAX and Equinox have it, leaves a Python number in the program, and that is just what a
    physicist edits. What stands inside a loop, a branch or a jitted helper stays there.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    lifted = [isinstance(c, Tracer) or jax.typeof(c).dtype == np.float64 for c in traced.consts]
    pairs = list(zip(traced.consts, lifted, strict=True))
    constants = [c if isinstance(c, jax.Array) else np.array(c) for c, lifts in pairs if lifts]
    numbers: dict[Var, float] = {}

    def lift(atom: Atom) -> Atom:
        if not _is_number(atom):
            return atom
        numbers[variable := Var(atom.aval)] = float(atom.val)  # type: ignore
        return variable

    equations = [
        eqn if _has_simple_exponent(eqn) else eqn.replace(invars=list(map(lift, eqn.invars)))
        for eqn in map(_without_division, traced.jaxpr.eqns)
    ]
    outputs = list(map(lift, traced.jaxpr.outvars))
    jaxpr = traced.jaxpr.replace(
        constvars=[*traced.jaxpr.constvars, *numbers], eqns=equations, outvars=outputs
    )
    values, size = np.array(list(numbers.values())), NUMBERS_IN_A_VECTOR
    vectors = [values[first : first + size] for first in range(0, len(values), size)]
    return Program(
        jaxpr, shapes, tuple(None if lifts else c for c, lifts in pairs)
    ), constants + vectors


def simplified(function: Callable[..., PyTree], *example: PyTree) -> Callable[..., PyTree]:
    """`function` for arguments like `example`, as one flat list of the operations that it needs.

    Most functions of `jax.numpy` are jitted, and JAX takes ten times as long to differentiate such
    a call as the operations in it. Custom derivative rules are kept.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    jaxpr, equations = traced.jaxpr, []
    outputs = _inline(jaxpr, {v: v for v in (*jaxpr.constvars, *jaxpr.invars)}, equations)
    flat = pruned(jaxpr.replace(eqns=equations, outvars=outputs))
    unflatten = jax.tree.structure(shapes).unflatten
    return lambda *given: unflatten(eval_jaxpr(flat, traced.consts, *jax.tree.leaves(given)))


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """The program without the equations that neither its outputs nor an effect need."""
    needed, kept = {v for v in jaxpr.outvars if isinstance(v, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(v for v in equation.invars if isinstance(v, Var))
    return jaxpr.replace(eqns=kept[::-1])


def array_sizes(program: object, nested: bool) -> Iterator[int]:
    """The size of each array that a jaxpr computes; in loops and derivative rules if `nested`."""
    if isinstance(program, tuple | list):
        for part in program:
            yield from array_sizes(part, nested)
    for equation in getattr(program, "eqns", ()):
        yield from (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        if nested or equation.primitive.name == "jit":
            yield from array_sizes(list(equation.params.values()), nested)


def _inline(jaxpr: Jaxpr, scope: dict[Var, Atom], equations: list[JaxprEqn]) -> list[Atom]:
    """Append the equations of `jaxpr` with its jitted calls written out, and return its outputs."""
    read = lambda atoms: [scope[a] if isinstance(a, Var) else a for a in atoms]
    for equation in jaxpr.eqns:
        inputs = read(equation.invars)
        if equation.primitive.name == "jit" and not (inner := equation.params["jaxpr"]).consts:
            outputs = _inline(
                inner.jaxpr, dict(zip(inner.jaxpr.invars, inputs, strict=True)), equations
            )
        else:
            outputs = [Var(variable.aval) for variable in equation.outvars]
            equations.append(equation.replace(invars=inputs, outvars=outputs))
        scope.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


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
