"""`expect`: the average of a function over a normal variable."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from statmech_jax.core.abridged import is_abridged, omitted
from statmech_jax.core.precision import require_float64
from statmech_jax.core.refinement import (
    CHEAPEST,
    QuadratureLevel,
    declare_average,
    is_refining,
    sketched_at,
    tracing,
)
from statmech_jax.gaussian.checking import checked
from statmech_jax.gaussian.covariance import checked_moments
from statmech_jax.gaussian.default import average_by
from statmech_jax.gaussian.integrand import trace_integrand
from statmech_jax.gaussian.joint import NESTED
from statmech_jax.gaussian.rules import Rule

_ADVICE = (
    "Look in fn for an overflow, a singularity or fast oscillation. Above "
    f"{NESTED} dimensions, choose a rule, as in rule=sm.Sobol(2**16)."
)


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
        with tracing(CHEAPEST) as inside:
            jax.eval_shape(lambda: trace_integrand(fn, m.shape)[1])
        if not inside.cost:  # no default rule is nested in it, so there is nothing to check
            return average(QuadratureLevel(0, None))
    sd = jnp.sqrt(jnp.diag(v) if v.ndim == 2 else v)
    sample = lambda z: fn(m + z * sd)
    return checked("sm.expect", _ADVICE, average, sample, (m, sd), m.size)


def _abridged(fn: Callable[[Array], Any], mean: Array, var: Array, rule: Rule | None) -> Any:
    """Something of the average's shape, in which `fn`, the moments and the rule all show."""
    x = mean + jnp.sum(var) + sum(map(jnp.sum, rule.nodes(mean.size) if rule else ()))
    return jax.tree.map(lambda value: omitted("average") * value, fn(x))


def _sketch(fn: Callable[[Array], Any], mean: Array, var: Array) -> Any:
    """The mean of `fn` at a few places that move with the mean and with every entry of `var`."""
    z = np.outer(sketched_at(), 1 / np.arange(1, mean.size + 1)).reshape(-1, *mean.shape)
    x = mean + (z @ var if var.ndim == 2 else z * jnp.sqrt(var))
    return jax.tree.map(lambda values: jnp.mean(values, 0), jax.vmap(fn)(x))
