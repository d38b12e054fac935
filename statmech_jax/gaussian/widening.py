"""The derivatives of an average from values of its integrand alone, which may have kinks and jumps.

They are averages with Hermite polynomials. Along a narrow axis those would be all rounding. There
the variance is widened by t, and the widening is undone by the series of exp(−t ∂²/2), which only
changes the polynomials. t falls until two widths agree within rounding.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import select
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.hermite import Derivatives, counts, tensors
from statmech_jax.gaussian.integrand import Closed, Function
from statmech_jax.gaussian.moments import Wanted, by_closed
from statmech_jax.gaussian.normal import polynomials

_NARROW = 1e-4  # a variance, over the largest or 1, that would cost more than four digits
_WIDEST, _WIDEST_PROBE = 1e-2, 7e-3  # the first widened variance, in the same unit
_FALL, _MOST_WIDTHS = 20.0, np.array([1, 2, 13])  # by level
_SERIES = 7  # terms, after which that of the first width is rounding
_ROUNDING = 16 * EPS
_NEGLIGIBLE = 1e-13  # a probability, over the root mean square of an output

Weighted = Callable[[Array, ArrayLike], Array]
"""Of a standard normal z, and of whether to add the squares that gauge the rounding."""

Cubature = Callable[[Weighted, Array, Closed, Array], tuple[Array, Array]]
"""`cubature(g, root, closed, is_widened)` is the average of g, and the probability of the pieces
of the integrand that it may have missed. The integrand's argument is mean + root·z."""


class _Partials(NamedTuple):
    """For each output the `partials` along the axes, and the sizes of the terms of their sums."""

    values: Array
    sizes: Array
    complete: Array


class _Descent(NamedTuple):
    """The widths so far. `width` is the next, and 0 stands for the true variances."""

    tried: Array
    width: Array
    found: _Partials
    stands: Array
    done: Array


def from_values(
    function: Function,
    wanted: Wanted,
    normal: Normal,
    closed: Closed,
    cubature: Cubature,
    quadrature: QuadratureLevel,
) -> Derivatives:
    """The derivatives that are `wanted`. A low level tries only a few widths."""
    dim, order, inverse = len(normal.mean), wanted.orders[0], jnp.linalg.inv(normal.axes)

    def at(closed: Closed) -> tuple[Array, Array, Array]:
        at_width = jax.jit(partial(_widened, function, order, normal, closed, cubature))
        found = _descend(at_width, normal, quadrature) if order else at_width(0.0)
        return found.values, found.sizes, 1.0 * found.complete

    found = by_closed(at, wanted, closed, lambda _, parts: parts[:1])
    _, plain_sizes, complete = found[0]
    values, sizes, degree = [], [], counts(dim, order).sum(axis=0)
    for depth, highest in enumerate(wanted.orders):
        entries = jnp.moveaxis(found[depth][0], 1, -1)
        size = jnp.abs(entries) + jnp.expand_dims(plain_sizes, range(1, 1 + depth))
        values.append(tensors(entries, dim, highest, inverse))
        sizes.append([size[..., degree == k].max(axis=-1) for k in range(highest + 1)])
    return Derivatives(values, sizes, complete > 0)


def _descend(
    at_width: Callable[[Array], _Partials], normal: Normal, quadrature: QuadratureLevel
) -> _Partials:
    is_probe = quadrature.probe != 0
    most = jnp.take(_MOST_WIDTHS, quadrature.level + is_probe, mode="clip")
    least, unit = normal.variances.min(), jnp.maximum(normal.variances.max(), 1)

    def descend(now: _Descent) -> _Descent:
        old, new = now.found, at_width(now.width)
        is_true, has_old = now.width == 0, now.tried > 0
        agree = (jnp.abs(new.values - old.values) <= _ROUNDING * new.sizes).all()
        # With no variance at all, a derivative that diverges stays at that of the last width.
        keeps = now.stands | (has_old & jnp.where(is_true, least == 0, agree))
        found = select(keeps, old, new)
        values = found.values.at[:, 0].set(new.values[:, 0])
        stands, width = keeps | (now.tried + 1 >= most), now.width / _FALL
        width = jnp.where(~stands & (width > least), width, 0)
        found = _Partials(values, found.sizes, found.complete & new.complete)
        return _Descent(now.tried + 1, width, found, stands, is_true)

    width = jnp.where(least < _NARROW * unit, unit * jnp.where(is_probe, _WIDEST_PROBE, _WIDEST), 0)
    none = jax.tree.map(jnp.zeros_like, jax.eval_shape(at_width, width))
    start = _Descent(jnp.array(0), width, none, jnp.array(False), jnp.array(False))
    return lax.while_loop(lambda now: ~now.done, descend, start).found


def _widened(
    function: Function, order: int, normal: Normal, closed: Closed, cubature: Cubature, width: Array
) -> _Partials:
    """The partial derivatives from variances of at least `width`."""
    variances = jnp.maximum(normal.variances, width)
    root, sd = normal.axes * jnp.sqrt(variances), jnp.sqrt(jnp.where(variances == 0, 1, variances))
    added = (variances - normal.variances) / sd**2
    series = jnp.stack([(-added / 2) ** j / math.factorial(j) for j in range(_SERIES)])
    degrees = np.arange(order + 1) + 2 * np.arange(_SERIES)[:, None]
    each, axis = counts(len(sd), order), np.arange(len(sd))[:, None]

    def weighted(z: Array, with_squares: ArrayLike) -> Array:
        value = function(normal.mean + (root * z).sum(axis=1), closed)[:, None]
        size = jnp.where(with_squares, value, 0)
        if not order:
            return jnp.concatenate([value, size * size], axis=1)
        he = jnp.stack(polynomials(z, degrees.max()))
        kernels = reduce(
            jnp.add, (he[row] * term for row, term in zip(degrees, series, strict=True))
        )
        return jnp.concatenate([value * math.prod(kernels[each, axis]), size * size], axis=1)

    total, unseen = cubature(weighted, root, closed, width > 0)
    squares = np.vectorize(math.factorial, [float])(degrees).T @ series**2
    units = (sd[:, None] ** each).prod(axis=0)
    sizes = jnp.sqrt(lax.stop_gradient(total[:, -1:]) * squares[each, axis].prod(axis=0))
    return _Partials(
        total[:, :-1] / units, sizes / units, unseen <= _NEGLIGIBLE * sizes[:, 0].min()
    )
