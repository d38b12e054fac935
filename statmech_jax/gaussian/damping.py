"""An integrand times the normal density, far out where one overflows and the other underflows.

exp(35 x) has its weight at 35 standard deviations, but is infinite from 21 on. So the exponent of
the density is carried down through the sums and products of the program, into its exponentials.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from statmech_jax._jax.programs import Program, variables

Damped = Callable[[Sequence[Array], Array], list[Array]]
"""Of a program's arguments and a number d ≥ 0: its results times exp(-d)."""


def _sinh(d: Array, u: Array) -> Array:
    return jnp.where(d > 0, (jnp.exp(u - d) - jnp.exp(-u - d)) / 2, jnp.sinh(u))


_EXPONENTIALS: dict[str, Callable[[Array, Array], Array]] = {
    "exp": lambda d, u: jnp.exp(u - d),
    "cosh": lambda d, u: (jnp.exp(u - d) + jnp.exp(-u - d)) / 2,
    "sinh": _sinh,
}
# A positive factor of all their floats is a factor of their result.
_HOMOGENEOUS = (
    *("add", "sub", "neg", "reduce_sum", "max", "min", "abs", "select_n", "copy", "slice"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack"),
    "convert_element_type",
)


def damped(program: Program) -> Damped | None:
    """The damped form of a program whose results hold exponentials of its last argument."""
    varying = {program.invars[-1]}
    steps: dict[Var, tuple[JaxprEqn, list[int]]] = {}
    for eqn in program.pruned().eqns:
        if _among(eqn, varying):
            varying.update(eqn.outvars)
            if (carriers := _carriers(eqn, _among(eqn, steps))) is not None:
                steps[eqn.outvars[0]] = eqn, carriers
    if variables(program.outvars).isdisjoint(steps):
        return None
    read = [v for eqn, _ in steps.values() for v in eqn.invars]
    operands = replace(program, outvars=[*read, *program.outvars])

    def evaluate(arguments: Sequence[Array], d: Array) -> list[Array]:
        plain, scaled = iter(operands.pruned()(*arguments)), {}
        for variable, (eqn, carriers) in steps.items():
            given, ready = [next(plain) for _ in eqn.invars], _among(eqn, scaled)
            for i in carriers:
                given[i] = scaled[eqn.invars[i]] if i in ready else given[i] * jnp.exp(-d)
            if exponential := _EXPONENTIALS.get(eqn.primitive.name):
                scaled[variable] = exponential(d, *given)
            else:
                scaled[variable] = eqn.primitive.bind(*given, **eqn.params)
        results = zip(program.outvars, plain, strict=True)
        return [
            scaled[v] if isinstance(v, Var) and v in scaled else a * jnp.exp(-d) for v, a in results
        ]

    return evaluate


def _among(eqn: JaxprEqn, variables: Container[Var]) -> list[int]:
    return [i for i, v in enumerate(eqn.invars) if isinstance(v, Var) and v in variables]


def _carriers(eqn: JaxprEqn, growing: list[int]) -> list[int] | None:
    """The operands to damp in place of the result, or `None` if it has to be damped itself."""
    name = eqn.primitive.name
    is_float = lambda v: v.aval.dtype == float
    if not all(map(is_float, eqn.outvars)):
        return None
    if name in _EXPONENTIALS:
        return []
    if name in _HOMOGENEOUS and growing:
        return [i for i, v in enumerate(eqn.invars) if is_float(v)]
    is_product = name in ("mul", "dot_general") and len(growing) == 1
    return growing if is_product or (name == "div" and growing == [0]) else None
