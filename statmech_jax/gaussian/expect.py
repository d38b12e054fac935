"""`expect`: the average of a function over a normal variable."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike

from statmech_jax._jax.batches import largest
from statmech_jax._jax.devices import warn_if
from statmech_jax.core.abridged import is_abridged, omitted
from statmech_jax.core.precision import require_float64
from statmech_jax.core.refinement import (
    SAFETY,
    QuadratureLevel,
    QuadratureSpec,
    declare_average,
    is_refining,
    sketched_at,
    tracing,
)
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.gaussian.covariance import checked_moments
from statmech_jax.gaussian.default import average_by
from statmech_jax.gaussian.integrand import trace_integrand
from statmech_jax.gaussian.joint import ADAPTIVE, NESTED
from statmech_jax.gaussian.rules import Rule

_TOLERANCE = 1e-10
_FLOOR = 1e-5  # a small integrand may carry the rounding of terms of order 1, as ln cosh x does


def expect(
    fn: Callable[[Array], Any],
    mean: ArrayLike = 0.0,
    var: ArrayLike = 1.0,
    rule: Rule | None = None,
) -> Any:
    """The average of `fn(x)` over a normal x.

    It composes with `jit`, `vmap` and derivatives of any order, which count kinks and jumps and
    hold down to `var = 0`. Inside a model the solver refines it, and its error goes into the
    solution's. Elsewhere the default rule refines itself.

    Args:
        fn: A function of one x that returns a number, an array or a pytree of them.
        mean: A number, or a vector for an average in several dimensions.
        var: The variance. With a vector mean: one for all axes, one for each, or a covariance
            matrix, which may be singular.
        rule: `GaussHermite`, `MonteCarlo` or `Sobol`. The default resolves sharp integrands in up
            to three dimensions, and smooth ones in four.

    Returns:
        The average, with the structure of `fn(x)`.

    Warns:
        ConvergenceWarning: Outside a model, if the default rule does not reach ten digits.

    Examples:
        >>> import statmech_jax as sm
        >>> print(sm.expect(lambda x: x**4, mean=0, var=2).round(10))
        12.0
    """
    require_float64()
    if not callable(fn):
        raise TypeError(f"fn = {fn!r} must be a function of x, as in sm.expect(jnp.tanh, 0.5).")
    if rule is not None and not isinstance(rule, Rule):
        raise TypeError(
            f"rule = {rule!r} must be None, sm.GaussHermite(n), sm.MonteCarlo(n, seed) or "
            "sm.Sobol(n, seed)."
        )
    m, v = checked_moments(mean, var)
    if is_abridged():
        return _abridged(fn, m, v, rule)
    if sketched_at():
        return _sketch(fn, m, v)

    average = partial(average_by, rule, fn, m, v)
    if rule is None:
        quadrature = declare_average(cost=1)
    else:
        quadrature = declare_average(probes=rule.probes, sampled=rule.sampled)
    if is_refining():
        return average(quadrature)
    if rule is not None:
        with tracing(_quadrature(0, 0)) as inside:
            jax.eval_shape(lambda: trace_integrand(fn, m.shape)[1])
        if not inside.cost:  # no default rule is nested in it, so there is nothing to check
            return average(QuadratureLevel(0, None))
    return _checked(average, fn, m, v)


def _abridged(fn: Callable[[Array], Any], mean: Array, var: Array, rule: Rule | None) -> Any:
    """Something of the average's shape, in which `fn`, the moments and the rule all show."""
    x = mean + jnp.sum(var) + sum(map(jnp.sum, rule.nodes(mean.size) if rule else ()))
    return jax.tree.map(lambda value: omitted("average") * value, fn(x))


def _sketch(fn: Callable[[Array], Any], mean: Array, var: Array) -> Any:
    """The mean of `fn` at a few places that move with the mean and with every entry of `var`."""
    z = np.outer(sketched_at(), 1 / np.arange(1, mean.size + 1)).reshape(-1, *mean.shape)
    x = mean + (z @ var if var.ndim == 2 else z * jnp.sqrt(var))
    return jax.tree.map(lambda values: jnp.mean(values, 0), jax.vmap(fn)(x))


def _quadrature(level: int, probe: int) -> QuadratureLevel:
    return QuadratureLevel(np.int32(level), np.int32(probe))


def _checked(
    average: Callable[[QuadratureLevel], Any], fn: Callable[[Array], Any], mean: Array, var: Array
) -> Any:
    """The average at the finest level, with a warning if its probes disagree."""

    specs: list[QuadratureSpec] = []

    def at(lean: bool, probe: ArrayLike) -> Any:
        quadrature = QuadratureLevel(np.int32(ADAPTIVE), probe)
        with tracing(quadrature, lean) as spec:
            specs.append(spec)
            return average(quadrature)

    @partial(jax.jit, static_argnums=0)
    def compare(lean: bool) -> tuple[Any, Array]:
        # A negative probe varies the default rule, and leaves one that the user chose as it is.
        probes = -np.arange(2 if mean.size <= NESTED else 4, dtype=np.int32)
        values = jax.vmap(partial(at, lean))(probes)
        sd = jnp.sqrt(jnp.diag(var) if var.ndim == 2 else var)
        with tracing(_quadrature(0, 0)):
            sample = lambda z: fn(mean + z * sd)
            typical = jax.vmap(sample)(np.array([-0.83, 0.61]))
        # A NaN that came in is not this average's fault.
        error = jnp.where(jnp.isnan(jnp.sum(mean + sd)), 0, _error(values, typical))
        return jax.tree.map(lambda v: v[0], values), largest(lax.stop_gradient(error))

    # Nested lines take seconds to compile, so in several dimensions the grids go first, alone.
    value, error = compare(lean := mean.size > 1)
    error = lax.stop_gradient(error)
    if lean and specs[0].grows_at and (isinstance(error, Tracer) or error > _TOLERANCE):
        value, error = compare(False)
        error = lax.stop_gradient(error)
    warn_if(error > _TOLERANCE, _warn, error)
    return value


def _error(values: Any, typical: Any) -> Array:
    """The largest error of any output, relative to its size or to that of its integrand."""

    def relative(value: Array, sample: Array) -> Array:
        size = jnp.fmax(jnp.abs(value[0]), jnp.abs(sample).min(axis=0))
        return (SAFETY * jnp.abs(value[1:] - value[0]) / (size + _FLOOR)).ravel()

    errors = jax.tree.leaves(jax.tree.map(relative, *lax.stop_gradient((values, typical))))
    return jnp.nan_to_num(jnp.concatenate(errors), nan=jnp.inf, posinf=jnp.inf).max(initial=0)


def _warn(error: Any) -> None:
    found = f"is off by about {error:.1g} of its size" if np.isfinite(error) else "is not finite"
    warnings.warn(
        f"sm.expect did not converge: the average {found}. Look in fn for an overflow, a "
        f"singularity or fast oscillation. Above {NESTED} dimensions, choose a rule, as in "
        "rule=sm.Sobol(2**16).",
        ConvergenceWarning,
        stacklevel=4,
    )
