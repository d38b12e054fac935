"""Averages inside averages, and that of any function of two or three variables as such."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.estimates import witnessed
from statmech_jax.gaussian.integrand import Closed, Integrand, trace_integrand
from statmech_jax.gaussian.line import average_on_line
from statmech_jax.gaussian.moments import Moments, Wanted, by_closed
from statmech_jax.gaussian.switches import Kind, without_switches
from statmech_jax.gaussian.widening import Weighted, from_values

_OFF_CENTRE = 0.318  # in standard deviations; the mean may be a singularity

# As part of the key of JAX's caches, it reaches an average in a jitted helper too.
_depth = jax.make_user_context(0)


def outside_any_average() -> AbstractContextManager[None]:
    """A block in which the `depth` is 0."""
    return _depth(0)


def depth() -> int:
    """How many averages lie around what is being traced."""
    return _depth.value


def nestable(
    average: Callable[[Integrand, Closed], tuple[Array, Array]],
    fn: Callable[[Array], Any],
    places: Sequence[Array],
    what: str = "The function given to sm.expect",
) -> Any:
    """`average` of `fn`. An average around it gets the values at some places as a witness."""
    with _depth(depth() + 1):
        f, closed = trace_integrand(fn, places[0].shape, what)
    if not depth():
        return f.unflatten(average(f, closed)[0])
    with without_switches():
        value, finest = average(f, closed)
    witness = jnp.concatenate([f.function(x, closed) for x in places])
    return f.unflatten(witnessed(value, witness, finest))


def off_centre(mean: Array, variances: Array) -> list[Array]:
    """The place of the witness of a normal average."""
    return [mean + _OFF_CENTRE * jnp.sqrt(jax.lax.stop_gradient(variances))]


def on_lines(
    f: Integrand, wanted: Wanted, normal: Normal, closed: Closed, quadrature: QuadratureLevel
) -> Moments:
    """The moments, by the default rule on each line."""

    def lines(function: Weighted, root: Array, _: Closed, is_widened: Array) -> tuple[Array, Array]:
        zero, one = jnp.zeros(()), jnp.ones(())
        line = lambda g, inner: average_on_line(g, zero, one, inner, quadrature)

        def given(*known: Array) -> Array:
            if len(known) < len(root):
                return nestable(line, partial(given, *known), off_centre(zero, one))
            # The inner line smooths a kink, which would stay sharp if that axis were narrow.
            z = jnp.where(is_widened, jnp.stack(known[::-1]), jnp.stack(known))
            return function(z, is_widened)

        with outside_any_average():
            return given(), zero

    average = partial(
        from_values,
        normal=normal,
        closed=closed,
        cubature=lines,
        quadrature=quadrature,
    )
    if moves_kinks(f, wanted):
        return average(f.function, wanted).values
    # Derivatives of nested lines are slow to compile, so the others are taken of the integrand.
    each = lambda x, closed: by_closed(partial(f.function, x), wanted, closed)
    shapes = [s.shape for s in jax.eval_shape(each, normal.mean, closed)]
    together = lambda x, closed: jnp.concatenate([a.ravel() for a in each(x, closed)])
    (found,) = average(together, Wanted((), wanted.orders[:1])).values
    ends = np.cumsum([0, *map(math.prod, shapes)])
    return [
        [t[ends[n] : ends[n + 1]].reshape(shapes[n] + t.shape[1:]) for t in found[: order + 1]]
        for n, order in enumerate(wanted.orders)
    ]


def moves_kinks(f: Integrand, wanted: Wanted) -> bool:
    """Whether a kink or a jump may move with a value in which a derivative is wanted."""
    return not f.movers(*Kind).isdisjoint(wanted.live)
