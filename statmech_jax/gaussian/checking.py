"""An average outside a model, where no solver compares its rules."""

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
from statmech_jax.core.abridged import is_abridged
from statmech_jax.core.refinement import (
    CHEAPEST,
    SAFETY,
    QuadratureLevel,
    QuadratureSpec,
    is_refining,
    tracing,
)
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.gaussian.joint import ADAPTIVE, NESTED

_TOLERANCE = 1e-10
_FLOOR = 1e-5  # a small integrand may carry the rounding of terms of order 1, as ln cosh x does
_TYPICAL = (-0.83, 0.61)  # in standard deviations
_ADVICE = "It may not exist. Look in fn for an overflow, a singularity or fast oscillation."


def checked(
    verb: str,
    advice: str,
    average: Callable[[QuadratureLevel], Any],
    sample: Callable[[Array], Any] | None,
    inputs: Any,
    dim: int,
) -> Any:
    """The average at the finest level, with a warning if its probes disagree.

    Args:
        verb: Its name in the warning, which ends with the `advice`.
        advice: What to look for.
        average: It takes the quadrature, which is also that of all averages that it declares.
        sample: The integrand at so many standard deviations. By default a sketch gives that.
        inputs: A NaN among these is not the average's fault.
        dim: The number of normal variables that are averaged jointly.
    """
    specs: list[QuadratureSpec] = []

    def at(lean: bool, probe: ArrayLike) -> Any:
        quadrature = QuadratureLevel(np.int32(ADAPTIVE), probe)
        with tracing(quadrature, lean) as spec:
            specs.append(spec)
            return average(quadrature)

    def sketch(z: float) -> Any:
        with tracing(CHEAPEST, sketched=(z,)):
            return average(CHEAPEST)

    def typical() -> Any:
        if sample is None:
            return jax.tree.map(lambda *each: jnp.stack(each), *map(sketch, _TYPICAL))
        with tracing(CHEAPEST):
            return jax.vmap(sample)(jnp.array(_TYPICAL))

    @partial(jax.jit, static_argnums=0)
    def compare(lean: bool) -> tuple[Any, Array]:
        # A negative probe varies the default rule, and leaves one that the user chose as it is.
        probes = -np.arange(2 if dim <= NESTED else 4, dtype=np.int32)
        values = jax.vmap(partial(at, lean))(probes)
        came_in = sum(jnp.isnan(a).sum() for a in jax.tree.leaves(inputs))
        error = jnp.where(came_in, 0, _error(values, typical()))
        return jax.tree.map(lambda v: v[0], values), largest(lax.stop_gradient(error))

    # Nested lines take seconds to compile, so in several dimensions the grids go first, alone.
    value, error = compare(lean := dim > 1)
    error = lax.stop_gradient(error)
    if lean and specs[0].grows_at and (isinstance(error, Tracer) or error > _TOLERANCE):
        value, error = compare(False)
        error = lax.stop_gradient(error)
    warn_if(error > _TOLERANCE, partial(_warn, verb, advice), error)
    return value


def checked_unless_nested(verb: str, compute: Callable[[], Any], inputs: Any, dim: int = 1) -> Any:
    """`compute()`, which is `checked` unless a solver or an average around it does that."""
    if is_refining() or is_abridged():
        return compute()
    return checked(verb, _ADVICE, lambda _: compute(), None, inputs, dim)


def _error(values: Any, typical: Any) -> Array:
    """The largest error of any output, relative to its size or to that of its integrand."""

    def relative(value: Array, sample: Array) -> Array:
        size = jnp.fmax(jnp.abs(value[0]), jnp.abs(sample).min(axis=0))
        return (SAFETY * jnp.abs(value[1:] - value[0]) / (size + _FLOOR)).ravel()

    errors = jax.tree.leaves(jax.tree.map(relative, *lax.stop_gradient((values, typical))))
    return jnp.nan_to_num(jnp.concatenate(errors), nan=jnp.inf, posinf=jnp.inf).max(initial=0)


def _warn(verb: str, advice: str, error: Any) -> None:
    found = f"is off by about {error:.1g} of its size" if np.isfinite(error) else "is not finite"
    noun = "integral" if verb == "sm.integrate" else "average"
    message = f"{verb} did not converge: the {noun} {found}. {advice}"
    warnings.warn(message, ConvergenceWarning, stacklevel=5 if verb == "sm.expect" else 6)
