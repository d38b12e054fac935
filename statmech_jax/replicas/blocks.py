"""One function on independent blocks of variables, with a Hessian that costs one block's each.

The solver would otherwise push a tangent for every variable of every block through all of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from statmech_jax.extend import preserve_custom_jvp

Function = Callable[[Array, list[Array]], Any]
"""A function of one block's variables, in a vector, and of what all blocks share."""


def map_blocks(function: Callable[[Any], Array], blocks: Any) -> Array:
    """A scalar function of each block of a pytree, whose first axes run over the blocks."""
    rows = jax.vmap(lambda block: ravel_pytree(block)[0])(blocks)
    unravel = ravel_pytree(jax.tree.map(lambda a: a[0], blocks))[1]
    # A derivative rule may close over no traced value, so all of them become arguments.
    traced = jax.make_jaxpr(lambda x: function(unravel(x)))(rows[0])
    closed = lambda x, shared: eval_jaxpr(traced, shared, x)[0]  # type: ignore
    return preserve_custom_jvp(partial(_values, closed))(rows, list(traced.consts))


def _each(function: Function, rows: Array, shared: list[Array]) -> Any:
    return jax.lax.map(lambda x: function(x, shared), rows)


def _with_shared(change: Any, function: Function, primals: Any, dots: list[Any]) -> Any:
    """`change`, with what the tangents of the shared values add to it."""
    rows, shared = primals
    moving = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)}
    if not moving:
        return change
    at = lambda some: _each(function, rows, [some.get(i, a) for i, a in enumerate(shared)])
    return jax.tree.map(
        jnp.add, change, jax.jvp(at, ({i: shared[i] for i in moving},), (moving,))[1]
    )


def _along(jacobian: Array, dot: Any) -> Array:
    if isinstance(dot, SymbolicZero):
        return jnp.zeros(jacobian.shape[:-1])
    return jnp.einsum("b...i,bi->b...", jacobian, dot)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _values(function: Function, rows: Array, shared: list[Array]) -> Array:
    return _each(function, rows, shared)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slopes(function: Function, rows: Array, shared: list[Array]) -> tuple[Array, Array]:
    return _each(jax.value_and_grad(function), rows, shared)


@partial(_values.defjvp, symbolic_zeros=True)
def _values_jvp(function: Function, primals: Any, dots: Any) -> tuple[Array, Array]:
    values, slopes = _slopes(function, *primals)
    return values, _with_shared(_along(slopes, dots[0]), function, primals, dots[1])


@partial(_slopes.defjvp, symbolic_zeros=True)
def _slopes_jvp(function: Function, primals: Any, dots: Any) -> tuple[Any, Any]:
    both = jax.value_and_grad(function)
    twice = lambda x, shared: (both(x, shared),) * 2
    jacobians, found = _each(jax.jacfwd(twice, has_aux=True), *primals)
    change = tuple(_along(jacobian, dots[0]) for jacobian in jacobians)
    return found, _with_shared(change, both, primals, dots[1])
