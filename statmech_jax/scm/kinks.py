"""Where a JAX function of one number changes from one formula to another."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

REACH = 10.0
"""The normal density is 1e-22 here."""

# An even count keeps 0, the usual kink, off the grid.
_GRID = np.linspace(-REACH, REACH, 1000)

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")
_SWITCHES: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(("max", "min", "lt", "le", "gt", "ge"), lambda a, b: (a - b,)),
    **dict.fromkeys(("abs", "sign"), lambda a: (a,)),
    **dict.fromkeys(("floor", "ceil"), lambda a: (jnp.sin(np.pi * a),)),
    **dict.fromkeys(("reduce_max", "reduce_min"), lambda a: (_differences(a.ravel()),)),
    "round": lambda a: (jnp.cos(np.pi * a),),
    "clamp": lambda lower, a, upper: (a - lower, a - upper),
}


def switches(g: Callable[[Array], Array], x: Array) -> Array:
    """The quantities inside g(x) whose signs pick its formula."""
    traced = jax.make_jaxpr(g)(x)
    found: list[Array] = [jnp.zeros(0)]
    _run(traced.jaxpr, traced.consts, [x], found)
    return jnp.concatenate(found)


def crossings(g: Callable[[Array], Array]) -> Array:
    """For each switch, the cells of a fine grid in which it changes sign."""
    positive = jax.vmap(lambda x: switches(g, x) > 0, out_axes=1)(_GRID)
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
        switch = lambda x: switches(g, x)[i]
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

    roots = jax.vmap(root)(which, jnp.argmax(passed, axis=1))
    return jnp.where(passed[:, -1], roots, 1e3 * REACH)


def _differences(a: Array) -> Array:
    first, second = np.triu_indices(len(a), 1)
    return a[first] - a[second]


def _run(
    jaxpr: Any, consts: Sequence[Any], arguments: Sequence[Any], found: list[Array]
) -> list[Any]:
    """Evaluate a jaxpr, and add its switches to `found`."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))
    read = lambda v: v.val if isinstance(v, Literal) else known[v]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inputs = [read(v) for v in equation.invars]
        if name in _SWITCHES and jnp.issubdtype(equation.invars[0].aval.dtype, np.floating):
            found += [jnp.ravel(s) for s in _SWITCHES[name](*map(jnp.asarray, inputs))]
        for branch in params.get("branches", ()):
            _run(branch.jaxpr, branch.consts, inputs[1:], found)
        if name in _CALLS or name.startswith("remat"):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            outputs = _run(
                getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), inputs, found
            )
        else:
            outputs = equation.primitive.bind(*inputs, **params)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(v) for v in jaxpr.outvars]
