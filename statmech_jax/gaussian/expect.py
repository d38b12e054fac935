"""`expect`: the average of a function over a normal variable."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from statmech_jax.core.precision import require_float64
from statmech_jax.core.refinement import SAFETY, Effort, request, tracing
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.gaussian.covariance import checked_moments, factor
from statmech_jax.gaussian.fixed import average_on_nodes
from statmech_jax.gaussian.integrand import trace_integrand
from statmech_jax.gaussian.line import average_on_line
from statmech_jax.gaussian.nodes import ADAPTIVE
from statmech_jax.gaussian.rules import GaussHermite, Rule, Sobol

_ALONE = 1000  # the level outside the solver, at which a rule that the user chose has no probes
_TOLERANCE = 1e-10
_FLOOR = 1e-5  # a small integrand may carry the rounding of terms of order 1, as ln cosh x does
_NESTED = 3  # the most dimensions that the default rule takes one at a time
_GRIDS = {4: 16, 5: 9, 6: 6}  # Gauss–Hermite nodes along each axis, by dimension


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
            to three dimensions.

    Returns:
        The average, with the structure of `fn(x)`.

    Warns:
        ConvergenceWarning: Outside a model, if the default rule does not reach ten digits.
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
    if rule is not None:
        effort = request(probes=rule.probes, sampled=rule.sampled)
        probe = None if effort is None else jnp.where(effort.level == _ALONE, 0, effort.probe)
        return _on_rule(fn, m, v, rule, probe)
    effort = request(max_level=ADAPTIVE if m.size <= _NESTED else 0)
    return _alone(fn, m, v) if effort is None else _by_default(fn, m, v, effort)


def _by_default(fn: Callable[[Array], Any], mean: Array, var: Array, effort: Effort) -> Any:
    if mean.ndim == 0:
        f, closed = trace_integrand(fn, ())
        f.restate(mean, closed)
        return f.unflatten(average_on_line(f, mean, var, closed, effort))
    if mean.size > _NESTED:
        rule = GaussHermite(_GRIDS[mean.size]) if mean.size in _GRIDS else Sobol(2**14)
        request(probes=rule.probes)
        return _on_rule(fn, mean, var, rule, effort.probe)
    lower, pivots = factor(var) if var.ndim == 2 else (None, var)

    def given(known: list[Array], centre: Array) -> Any:
        """The average over the remaining axes, whose conditional mean is `centre`."""
        i = len(known)
        if i == len(mean):
            return fn(jnp.stack(known))
        shifted = lambda x: centre if lower is None else centre + lower[:, i] * (x - centre[i])
        return _by_default(lambda x: given([*known, x], shifted(x)), centre[i], pivots[i], effort)

    return given([], mean)


def _on_rule(
    fn: Callable[[Array], Any], mean: Array, var: Array, rule: Rule, probe: ArrayLike | None
) -> Any:
    f, closed = trace_integrand(lambda x: fn(x.reshape(mean.shape)), (mean.size,))
    if probe is None:
        z, w = map(jnp.asarray, rule.nodes(mean.size))
    else:
        z, w = (jnp.asarray(a)[jnp.minimum(probe, rule.probes)] for a in rule.stacked(mean.size))
    f.restate(mean.ravel(), closed)
    cov = var if var.ndim == 2 else jnp.diag(var.ravel())
    return f.unflatten(average_on_nodes(f, mean.ravel(), cov, closed, z, w))


def _alone(fn: Callable[[Array], Any], mean: Array, var: Array) -> Any:
    """The finest default rule, checked against its probe."""

    def at(probe: Array) -> Any:
        effort = Effort(np.int32(_ALONE), probe)
        with tracing(effort):
            return _by_default(fn, mean, var, effort)

    def checked(probes: Array) -> tuple[Any, Array]:
        values = jax.vmap(at)(probes)
        sd = jnp.sqrt(jnp.diag(var) if var.ndim == 2 else var)
        with tracing(Effort(np.int32(0), np.int32(0))):
            typical = jax.vmap(lambda z: fn(mean + z * sd))(np.array([-0.83, 0.61]))
        # A NaN that came in is not this average's fault.
        error = jnp.where(jnp.isnan(jnp.sum(mean + sd)), 0, _error(values, typical))
        return jax.tree.map(lambda v: v[0], values), _largest(lax.stop_gradient(error))

    value, error = jax.jit(checked)(np.arange(2 if mean.size <= _NESTED else 4, dtype=np.int32))
    error = lax.stop_gradient(error)
    if isinstance(error, Tracer):
        lax.cond(error > _TOLERANCE, lambda: jax.debug.callback(_warn, error), lambda: None)
    elif error > _TOLERANCE:
        _warn(error)
    return value


def _error(values: Any, typical: Any) -> Array:
    """The largest error of any output, relative to its size or to that of its integrand."""

    def relative(value: Array, sample: Array) -> Array:
        size = jnp.fmax(jnp.abs(value[0]), jnp.abs(sample).min(axis=0))
        return (SAFETY * jnp.abs(value[1:] - value[0]) / (size + _FLOOR)).ravel()

    errors = jax.tree.leaves(jax.tree.map(relative, *lax.stop_gradient((values, typical))))
    return jnp.nan_to_num(jnp.concatenate(errors), nan=jnp.inf, posinf=jnp.inf).max(initial=0)


@custom_vmap
def _largest(value: Array) -> Array:
    """The largest over a whole batch, so that the batch gives one warning."""
    return value


_largest.def_vmap(lambda size, batched, value: (_largest(value.max(initial=0)), False))


def _warn(error: Any) -> None:
    found = f"has a relative error of about {float(error):.1g}" if np.isfinite(error) else "is not finite"
    warnings.warn(
        f"sm.expect did not converge: the average {found}. Look in fn for an overflow, a "
        f"singularity or fast oscillation. Above {_NESTED} dimensions, choose a rule, as in "
        "rule=sm.Sobol(2**16).",
        ConvergenceWarning,
        stacklevel=4,
    )
