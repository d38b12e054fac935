"""Derivatives of paths, from their variational equations.

Those are followed beside the path, under the same control of the error, for each number that is
being differentiated. The rule then only multiplies by their solution, so it serves both modes. It
calls itself for higher orders.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import PyTree

from statmech_jax._jax.arrays import is_traced, select
from statmech_jax._jax.derivatives import gated
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.paths.course import Order, Readings
from statmech_jax.paths.driver import compiled, follow
from statmech_jax.paths.flow import Flow
from statmech_jax.paths.jumps import JUST_BEFORE

ERRORS_EARLIER, EARLIER = 10.0, (1e-11, 1e-7)  # than a passage; the least and most of its time


def readings_of(flow: Flow, orders: Order, shared: Values) -> Readings:
    """`follow`, with derivatives."""
    if not is_traced((orders, shared)):
        return follow(flow, orders, shared)
    return (_at_passage if flow.until else _at_times)(flow, orders, shared)


def at_each(
    flow: Flow, function: Callable[..., PyTree], found: Readings, params: Values, shared: Values
) -> PyTree:
    """`function(t, rows, params, rule)` at every reading. No derivative enters those with none."""
    paths, times = found.excess.shape

    def one(point: tuple[Array, Readings]) -> PyTree:
        path, found = point
        given = found.t, found.rows, {name: value[path] for name, value in params.items()} | shared
        given = select(jnp.isnan(found.excess), jax.lax.stop_gradient(given), given)
        return function(*given, QuadratureLevel(jnp.nan_to_num(found.level).astype(np.int32), 0))

    if not paths * times:
        params = {name: jnp.ones((1, *value.shape[1:])) for name, value in params.items()}
    params = jax.tree.map(jnp.asarray, params)
    flat = jax.tree.map(lambda a: a.reshape(paths * times, *a.shape[2:]), found)
    results = flow.map(one, (jnp.arange(paths * times) // max(times, 1), flat))
    return jax.tree.map(lambda a: a.reshape(paths, times, *a.shape[1:]), results)


def _plain(flow: Flow, orders: Order, shared: Values) -> Readings:
    return jax.tree.map(jnp.asarray, follow(flow, orders, shared))


_at_times, _at_passage = (jax.custom_jvp(_plain, nondiff_argnums=(0,)) for _ in range(2))


@partial(_at_times.defjvp, symbolic_zeros=True)
def _(flow: Flow, primals: tuple[Order, Values], tangents: tuple) -> tuple[Readings, Readings]:
    orders, shared = primals
    own, common = _moving(tangents[0].params), _moving(tangents[1])
    wide = _at_times(flow.varying((*own, *common)) if own or common else flow, orders, shared)
    dt = None if isinstance(tangents[0].times, SymbolicZero) else tangents[0].times
    found, d_rows = _contracted(flow, wide, orders.params, shared, own, common, dt)
    d_found = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), found)
    return found, d_found._replace(rows=d_rows, t=d_found.t if dt is None else dt)


@compiled
def _contracted(
    flow: Flow,
    wide: Readings,
    params: Values,
    shared: Values,
    own: Values,
    common: Values,
    dt: Array | None,
) -> tuple[Readings, Array]:
    """The readings without the rows of the last derivatives, and the tangent that those give."""
    (paths, times), scalars = wide.excess.shape, wide.rows.shape[-1]
    parts = [own[name].reshape(paths, np.prod(own[name].shape[1:], dtype=int)) for name in own]
    parts += [jnp.broadcast_to(v.ravel(), (paths, v.size)) for v in common.values()]
    direction = jnp.concatenate([jnp.zeros((paths, 0)), *parts], 1)
    count = 1 + direction.shape[1]
    blocks = wide.rows.reshape(paths, times, count, wide.rows.shape[2] // count, scalars)
    found, slopes = wide._replace(rows=blocks[:, :, 0]), blocks[:, :, 1:]
    d_rows = _along(slopes, direction[:, None])
    if dt is not None:
        rates = lambda t, *rest: flow.motions(JUST_BEFORE * t, *rest)
        d_rows += _along(at_each(flow, rates, found, params, shared)[:, :, None], dt[..., None])
    return found, d_rows


def _along(slopes: Array, direction: Array) -> Array:
    """The sum over the third axis of their product. A slope that is NaN spoils no other."""
    direction, is_finite = direction[..., None, None], jnp.isfinite(slopes)
    spread = jnp.broadcast_to(direction, slopes.shape)
    return (
        jnp.where(is_finite, slopes, 0) * direction + gated(np.nan, jnp.where(is_finite, 0, spread))
    ).sum(2)


@partial(_at_passage.defjvp, symbolic_zeros=True)
def _(flow: Flow, primals: tuple[Order, Values], tangents: tuple) -> tuple[Readings, Readings]:
    """The gap stays 0, so the time makes up for its change at a fixed time.

    That time is a little earlier, since the rates often jump at the very event.
    """
    orders, shared = primals
    found = _at_passage(flow, orders, shared)
    is_found, t = ~jnp.isnan(found.excess), jax.lax.stop_gradient(found.t)
    earlier = jnp.clip(ERRORS_EARLIER * found.time_error, EARLIER[0] * t, EARLIER[1] * t)
    there = orders._replace(times=jnp.where(is_found, found.t - earlier, 0))
    moving = _moving(tangents[0].params), _moving(tangents[1])

    def rows_and_gap(own: Values, common: Values) -> tuple[tuple[Array, Array], Readings]:
        params, others = orders.params | own, shared | common
        now = _at_times(replace(flow, until=None), there._replace(params=params), others)
        now = now._replace(t=there.times)
        return (now.rows, _gaps(flow, now, params, others)), now

    given = (
        {n: part[n] for n in names}
        for part, names in zip((orders.params, shared), moving, strict=True)
    )
    _, (d_rows, d_gap), now = jax.jvp(rows_and_gap, tuple(given), moving, has_aux=True)
    rates, speed = _speeds(flow, now._replace(excess=found.excess), orders.params, shared)
    slowness = jnp.where(is_found, -1 / speed, np.nan)[..., None, None, None]
    dt = _along(slowness, jnp.where(is_found, d_gap, 0)[..., None])[..., 0, 0]
    d_found = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), found)
    return found, d_found._replace(t=dt, rows=d_rows + _along(rates[:, :, None], dt[..., None]))


@compiled
def _gaps(flow: Flow, found: Readings, params: Values, shared: Values) -> Array:
    return at_each(flow, lambda t, rows, *rest: flow.gap(t, rows[0], *rest), found, params, shared)


@compiled
def _speeds(flow: Flow, found: Readings, params: Values, shared: Values) -> tuple[Array, Array]:
    """The rates of the unknowns and of the gap."""

    def speeds(t: Array, rows: Array, params: Values, rule: QuadratureLevel) -> tuple[Array, Array]:
        rates, gap = (
            flow.motions(t, rows, params, rule),
            partial(flow.gap, params=params, rule=rule),
        )
        return rates, jax.jvp(gap, (t, rows[0]), (jnp.ones_like(t), rates[0]))[1]

    return at_each(flow, speeds, found, params, shared)


def _moving(tangents: Values) -> Values:
    """Those that are not known to be zero, in the order in which JAX keeps a dict."""
    return {n: t for n, t in sorted(tangents.items()) if not isinstance(t, SymbolicZero)}
