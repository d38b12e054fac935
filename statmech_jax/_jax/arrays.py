"""Code that runs on NumPy arrays at once, and on JAX's under a trace.

Each function here looks at its arrays: if all are NumPy's it is plain Python, and else it is the
operation of `jax.lax` with that name. The numerical method is written once in these terms.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

Array = jax.Array | np.ndarray
Scalar = Array | np.number | np.bool_
"""An array, or one of the scalars that NumPy gives in place of an array with no axes."""
Index = int | jax.Array
"""The counter of a loop, which is traced if the loop is."""
Tree = TypeVar("Tree")
"""A pytree of arrays."""


def namespace(*trees: object) -> ModuleType:
    """`jax.numpy` if any leaf is one of its arrays, and else `numpy`."""
    for leaf in jax.tree.leaves(trees):
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):  # the first test is quick
            return jnp
    return np


def is_traced(tree: object) -> bool:
    """Whether any leaf is being transformed by JAX."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def without_derivatives(tree: Tree) -> Tree:
    """The values alone: NumPy arrays, unless `jit` or `vmap` hides them."""
    tree = jax.lax.stop_gradient(tree) if is_traced(tree) else tree
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def select(condition: ArrayLike, yes: Tree, no: Tree) -> Tree:
    """`where` over two pytrees. The condition runs along the last axes of their leaves."""
    xp = namespace(condition, yes, no)
    if xp is np and (count := np.count_nonzero(condition)) in (0, np.size(condition)):
        return yes if count else no
    return jax.tree.map(lambda a, b: a if a is b else xp.where(condition, a, b), yes, no)


def select_rows(condition: Array, yes: Tree, no: Tree) -> Tree:
    """`select`, with the condition along the first axes."""
    xp = namespace(condition, yes, no)
    column = lambda a: condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim))
    return jax.tree.map(lambda a, b: xp.where(column(a), a, b), yes, no)


def if_any(wanted: ArrayLike, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()`, unless it is known now that no lane wants it."""
    return compute() if namespace(wanted) is jnp or np.count_nonzero(wanted) else otherwise


def set_at(array: Array, index: object, value: ArrayLike) -> Array:
    """`array` with `value` at `index`. A NumPy array is changed in place."""
    if isinstance(array, jax.Array):
        return array.at[index].set(value)
    array[index] = value  # type: ignore
    return array


def while_loop(
    goes_on: Callable[[Tree], ArrayLike], body: Callable[[Tree], Tree], start: Tree
) -> Tree:
    """Apply `body` for as long as `goes_on`."""
    if namespace(start) is jnp:
        return jax.lax.while_loop(goes_on, body, start)
    while goes_on(start):
        start = body(start)
    return start


def fori_loop(
    first: int, stop: ArrayLike, body: Callable[[Index, Tree], Tree], start: Tree
) -> Tree:
    """Apply `body` with each index from `first` up to `stop`."""
    if namespace(stop, start) is jnp:
        return jax.lax.fori_loop(first, stop, body, start)
    for i in range(first, int(np.asarray(stop))):
        start = body(i, start)
    return start


def cond(condition: ArrayLike, yes: Callable[[], Tree], no: Callable[[], Tree]) -> Tree:
    """Call one of two functions."""
    if namespace(condition) is jnp:
        return jax.lax.cond(condition, yes, no)
    return yes() if condition else no()
