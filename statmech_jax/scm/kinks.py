"""Where a JAX function of one number changes from one formula to another."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.extend import switch_values

REACH = 13.0
"""The normal density is 1e-37 here."""

# An even count keeps 0, the usual kink, off the grid.
_GRID = np.linspace(-REACH, REACH, 1000)


def crossings(g: Callable[[Array], Array]) -> Array:
    """For each switch, the cells of a fine grid in which it changes sign."""
    positive = jax.vmap(lambda x: switch_values(g, x) > 0, out_axes=1)(_GRID)
    return positive[:, 1:] != positive[:, :-1]


def locate(g: Callable[[Array], Array], counts: Sequence[int]) -> Array:
    """Up to `counts[i]` roots of switch i, differentiable in what g closes over.

    A root that is not there comes out beyond `REACH`.
    """
    which = np.repeat(np.arange(len(counts)), counts)
    if not len(which):
        return jnp.zeros(0)
    rank = np.concatenate([np.arange(n) for n in counts])
    passed = jnp.cumsum(crossings(g), axis=1)[which] > rank[:, None]

    def root(i: Array, cell: Array) -> Array:
        switch = lambda x: switch_values(g, x)[i]
        lower = jnp.asarray(_GRID)[cell]
        sign = switch(lower) > 0

        def halve(n: Array, x: Array) -> Array:
            middle = x + (_GRID[1] - _GRID[0]) / 2.0 ** (n + 1)
            return jnp.where((switch(middle) > 0) == sign, middle, x)

        x = jax.lax.stop_gradient(jax.lax.fori_loop(0, 50, halve, lower))
        # These steps go nowhere, but carry the first three derivatives.
        for _ in range(2):
            value, slope = jax.jvp(switch, (x,), (jnp.ones_like(x),))
            simple = jnp.abs(value) < 1e-12 * jnp.abs(slope)
            x -= jnp.where(simple, value, 0.0) / jnp.where(simple, slope, 1.0)
        return x

    roots = jax.vmap(root)(jnp.asarray(which), jnp.argmax(passed, axis=1))
    return jnp.where(passed[:, -1], roots, 1e3 * REACH)
