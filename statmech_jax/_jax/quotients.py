"""The derivative of a quotient, in a form that lasts as far as the quotient itself.

JAX's rule squares the denominator. Beyond 1e154 that gives 0, where a heavy tail still has weight.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from statmech_jax._jax.programs import Program, apply


def with_far_quotients(program: Program, *arguments: Array) -> list[Array]:
    """The results of a program whose calls are inlined."""

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        is_quotient = eqn.primitive.name == "div" and operands[1].dtype == float
        return [_quotient(*operands)] if is_quotient else apply(eqn, *operands)

    return program.interpret(step, arguments, jnp.asarray)


@jax.custom_jvp
def _quotient(a: Array, b: Array) -> Array:
    return lax.div(a, b)


_quotient.defjvps(lambda da, _, a, b: da / b, lambda db, q, a, b: -q * (db / b))
