"""The default rule in any dimension: nested lines up to three, and fixed rules above."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from statmech_jax._jax.derivatives import batch_like, preserve_custom_jvp
from statmech_jax.core.refinement import QuadratureLevel, declare_average, is_traced_for
from statmech_jax.gaussian.covariance import factor
from statmech_jax.gaussian.fixed import average_on_rule
from statmech_jax.gaussian.integrand import Closed, by_closed, trace_integrand
from statmech_jax.gaussian.line import average_on_line
from statmech_jax.gaussian.mesh import ORDER
from statmech_jax.gaussian.nodes import ADAPTIVE, ADAPTIVE_NESTED
from statmech_jax.gaussian.rules import GaussHermite, Sobol

NESTED = 3
_GRIDS = {4: 16, 5: 9, 6: 6}  # Gauss–Hermite nodes along each axis, by dimension
# For each average whose integrand is being traced, whether another has turned up inside it.
_enclosing = ContextVar[tuple[list[bool], ...]]("enclosing", default=())

_Average = Callable[
    [Array, Closed, Array, QuadratureLevel], Array
]  # of a mean, and with a covariance


def average_by_default(
    fn: Callable[[Array], Any], mean: Array, var: Array, quadrature: QuadratureLevel
) -> Any:
    """The average at this quadrature. A negative probe stands for the positive one."""
    if mean.ndim == 0:
        return _on_line(fn, mean, var, quadrature)
    if mean.size > NESTED:
        rule = GaussHermite(_GRIDS[mean.size]) if mean.size in _GRIDS else Sobol(2**14)
        declare_average(probes=rule.probes)
        return average_on_rule(fn, mean, var, rule, jnp.abs(quadrature.probe))
    if var.ndim == 1:
        return _axis_by_axis(fn, mean, var, quadrature)
    f, closed = trace_integrand(fn, mean.shape)

    def average(mean: Array, closed: Closed, cov: Array, quadrature: QuadratureLevel) -> Array:
        lower, pivots = factor(cov)
        at = lambda u: f.function(mean + (lower * u).sum(axis=1), closed)
        return _axis_by_axis(at, jnp.zeros(len(mean)), pivots, quadrature)

    f.restate(mean, closed)
    return f.unflatten(
        preserve_custom_jvp(partial(_correlated, average))(mean, closed, var, quadrature)
    )


def _on_line(
    fn: Callable[[Array], Any], mean: Array, var: Array, quadrature: QuadratureLevel
) -> Any:
    enclosing, inner = _enclosing.get(), []
    declare_average(cost=ORDER * (4 * ORDER) ** len(enclosing))
    for marks in enclosing:
        marks.append(True)
    token = _enclosing.set((*enclosing, inner))
    try:
        f, closed = trace_integrand(fn, ())
    finally:
        _enclosing.reset(token)
    level = ADAPTIVE_NESTED if enclosing or inner else ADAPTIVE
    f = replace(f, adaptive_from=level if is_traced_for(level) else None)
    f.restate(mean, closed)
    return f.unflatten(average_on_line(f, mean, var, closed, quadrature))


def _axis_by_axis(
    fn: Callable[[Array], Any], mean: Array, var: Array, quadrature: QuadratureLevel
) -> Any:
    means, variances = list(mean), list(var)

    def given(*known: Array) -> Any:
        i = len(known)
        if i == len(means):
            return fn(jnp.stack(known))
        return average_by_default(partial(given, *known), means[i], variances[i], quadrature)

    return given()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _correlated(
    average: _Average, mean: Array, closed: Closed, cov: Array, quadrature: QuadratureLevel
) -> Array:
    """`average`, with d/dcov = ½ d²/dmean²: the factors of a singular `cov` have no derivative."""
    return batch_like(average(mean, closed, cov, quadrature), mean, closed, cov)


@partial(_correlated.defjvp, symbolic_zeros=True)
def _correlated_jvp(average: _Average, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    def by_value(i: int) -> _Average:
        return lambda mean, closed, *rest: by_closed(lambda m, c: average(m, c, *rest), i)(
            mean, closed
        )

    parts = [(jax.jacfwd(average), tangents[0], 1.0)]
    parts += [(by_value(i), t, 1.0) for i, t in enumerate(tangents[1])]
    parts += [(jax.jacfwd(jax.jacfwd(average)), tangents[2], 0.5)]
    value = preserve_custom_jvp(partial(_correlated, average))(*primals)
    change = jnp.zeros_like(value)
    for derivative, t, weight in parts:
        if not isinstance(t, SymbolicZero):
            slopes = preserve_custom_jvp(partial(_correlated, derivative))(*primals)
            change += weight * jnp.tensordot(slopes, t, t.ndim)
    return value, change
