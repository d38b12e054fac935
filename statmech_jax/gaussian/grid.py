"""The average of a smooth function on a Gauss–Hermite grid, with its derivatives."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import zeros_unless
from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.hermite import Derivatives, counts, partials, tensors
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.moments import Wanted, by_closed
from statmech_jax.gaussian.normal import BULK, polynomials
from statmech_jax.gaussian.tensor_grids import over_chunks, over_tiles

# Below this variance, or this share of f in its second and third moments, the Hermite
# polynomials would lose more than three digits of a slope in the covariance.
_NARROW = 1e-3


def on_grid(
    f: Integrand, wanted: Wanted, normal: Normal, closed: Closed, grid: Array
) -> Derivatives:
    """The derivatives by Hermite polynomials, or from those of f where they would lose digits."""

    def functions(depth: int, x: Array) -> list[Array]:
        some = wanted._replace(orders=wanted.orders[: depth + 1])
        return jax.vmap(lambda x: by_closed(partial(f.function, x), some, closed), -1, -1)(x)

    least, arguments = normal.variances.min(), (functions, wanted.orders, normal, grid)
    sums, share = zeros_unless(least > _NARROW, lambda: _by_parts(*arguments))
    is_wide = least > _NARROW
    if wanted.orders[0]:
        is_wide &= share * least / normal.variances.max() > _NARROW
    return select(is_wide, sums, zeros_unless(~is_wide, lambda: _direct(*arguments)))


_Functions = Callable[[int, Array], list[Array]]  # up to a depth, with the points last


def _by_parts(
    functions: _Functions, orders: tuple[int, ...], normal: Normal, grid: Array
) -> tuple[Derivatives, Array]:
    """The sums, and the least share of an output that lies in its second and third moments."""
    dim, top = len(normal.mean), max(3, *orders)

    def tile(x: Array, z: Array, w: Array) -> Any:
        bases = jnp.stack(polynomials(z, top)) * w
        weights = reduce(lambda a, b: (a[:, None] * b).ravel(), w)
        squares = reduce(lambda a, b: (a[:, None] + b).ravel(), z * z)

        def moments(order: int, values: Array) -> tuple[Array, Array]:
            values = _finite_far_out(values, squares)
            total = values.reshape(*values.shape[:-1], *z.shape[1:] * dim)
            for axis in range(dim):
                total = jnp.tensordot(total, bases[: 1 + order, axis], (total.ndim - dim, 1))
            return total, (jnp.abs(values) * weights).sum(axis=-1)

        return [*map(moments, (top, *orders[1:]), functions(len(orders) - 1, x))]

    totals, sd = over_tiles(tile, normal, grid), jnp.sqrt(normal.variances)
    inverse, values, sizes = jnp.linalg.inv(normal.axes * sd), [], []
    for order, (total, mass) in zip(orders, totals, strict=True):
        values.append(tensors(total[..., *counts(dim, order)], dim, order, inverse))
        sizes.append([mass / sd.min() ** k for k in range(order + 1)])
    total, mass = totals[0]
    curved = jnp.abs(total[..., *counts(dim, 3)[:, 1 + dim :]]).max(axis=-1)
    return Derivatives(values, sizes, jnp.array(True)), jnp.where(mass == 0, 1, curved / mass).min()


def _direct(
    functions: _Functions, orders: tuple[int, ...], normal: Normal, grid: Array
) -> Derivatives:
    """The averages of the derivatives of f, which hold for a singular covariance too."""
    dim = len(normal.mean)

    def chunk(x: Array, weights: Array, squares: Array) -> Any:
        deepest = {order: depth for depth, order in enumerate(orders)}
        found = {k: _partials(partial(functions, depth), x, k) for k, depth in deepest.items()}
        values = [[each[depth] for each in found[k]] for depth, k in enumerate(orders)]
        values = jax.tree.map(partial(_finite_far_out, squares=squares), values)
        total = lambda v: ((v * weights).sum(axis=-1), jnp.abs(v * weights).sum(axis=-1))
        return [[*map(total, each)] for each in values]

    values, sizes = [], []
    for order, totals in zip(orders, over_chunks(chunk, normal, grid), strict=True):
        values.append(tensors(jnp.concatenate([v for v, _ in totals], axis=-1), dim, order))
        sizes.append([size.max(axis=-1) for _, size in totals])
    return Derivatives(values, sizes, jnp.array(True))


def _finite_far_out(values: Array, squares: Array) -> Array:
    """The values at these squared distances, with 0 for an overflow where there is no weight."""
    return jnp.where((squares > BULK**2) & ~jnp.isfinite(values), 0, values)


def _partials(function: Callable[[Array], Any], x: Array, order: int) -> list[Any]:
    """For each order its `partials` at the points x, with the points last."""
    dim = len(x)
    highest = [p for p in partials(dim, order) if len(p) == order]

    def along(directions: Array, x: Array) -> list[Any]:
        if not len(directions):
            return [function(x)]
        step = jnp.broadcast_to(directions[-1][:, None], x.shape)
        values, slopes = jax.jvp(lambda x: along(directions[:-1], x), (x,), (step,))
        return [*values, slopes[-1]]

    chains = jax.vmap(along, (0, None), -2)(jnp.eye(dim)[np.array(highest, int)], x)
    # A lower derivative is the beginning of the highest one that goes on along the last axis.
    ends = lambda k: [i for i, p in enumerate(highest) if set(p[k:]) <= {dim - 1}]
    return [
        jax.tree.map(partial(jnp.take, indices=np.array(ends(k)), axis=-2), chain)
        for k, chain in enumerate(chains)
    ]
