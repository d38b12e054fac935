"""A law from the user's own density."""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import eval_context
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import is_traced
from statmech_jax.core.abridged import in_full
from statmech_jax.core.refinement import (
    declare_average,
    declare_hazard,
    outside_any_model,
    sketched_at,
)
from statmech_jax.core.snapshot import NUMBER, snapshot
from statmech_jax.gaussian.integrate import as_number, integrate, over_range, scaled
from statmech_jax.gaussian.laws.law import Function, Law
from statmech_jax.gaussian.memory import remembered
from statmech_jax.gaussian.nested import outside_any_average
from statmech_jax.gaussian.switches import without_switches

_NORMALISED = 1e-6  # as by a constant that is printed with seven digits
_ON_LOOSE_PANELS = 1e-2
_NEGATIVE = 1e-12  # a weight that is more than rounding


class Density(Law):
    """The law with the density `pdf` between two ends, at which that may be singular.

    Args:
        pdf: A function of one x, written with `jax.numpy`. It must not be negative, and its
            integral must be 1 to six digits. The average is divided by that integral.
        lower: A number, which may be infinite.
        upper: Likewise.
    """

    pdf: Function = eqx.field(static=True)
    lower: Any
    upper: Any

    def __init__(
        self, pdf: Function, lower: ArrayLike = -np.inf, upper: ArrayLike = np.inf
    ) -> None:
        if not callable(pdf):
            raise TypeError(f"Density: pdf = {pdf!r} must be a function of x.")
        ends = as_number("Density: lower", lower), as_number("Density: upper", upper)
        if not is_traced(ends):
            if not ends[0] < ends[1]:
                raise ValueError(f"Density: lower = {lower} must be below upper = {upper}.")
            _require_density(pdf, *map(float, ends))
        self.pdf, (self.lower, self.upper) = pdf, ends

    def _average(self, fn: Function) -> Any:
        def terms(x: Array) -> tuple[Any, Array]:
            density = _one_number(self.pdf, x)
            with without_switches():  # a density has no such kink, and any other is refused
                weights = jnp.stack([density, abs(density)])
            return scaled(density, fn(x)), weights

        total, (norm, modulus) = over_range(terms, self.lower, self.upper)
        declare_hazard("sm.average is NaN where the pdf of Density is negative or not normalised")
        slack = jnp.where(declare_average().level > 0, _NORMALISED, _ON_LOOSE_PANELS)
        is_density = (
            (abs(norm - 1) <= slack) & (modulus - norm <= slack) & (self.lower < self.upper)
        )
        return scaled(jnp.where(is_density | bool(sketched_at()), 1, jnp.nan) / norm, total)


def _one_number(pdf: Function, x: Array) -> Array:
    density = jnp.asarray(pdf(x))
    if density.ndim or jnp.iscomplexobj(density):
        raise TypeError(f"Density: pdf must return one real number for one x, not {density!r}.")
    return density.astype(float)


def _require_density(pdf: Function, lower: float, upper: float) -> None:
    """Refuse what is no density, unless it closes over a traced value."""
    jax.eval_shape(lambda x: _one_number(pdf, x), NUMBER)
    if not (record := snapshot(pdf, NUMBER)):
        return

    def weights() -> list[float]:
        both = lambda x: (pdf(x), jnp.maximum(-pdf(x), 0))
        quietly = warnings.catch_warnings(action="ignore")
        with in_full(), outside_any_model(), outside_any_average(), eval_context(), quietly:
            return [*map(float, integrate(both, lower, upper))]

    norm, negative = remembered((record, lower, upper), weights)
    if negative > _NEGATIVE:
        raise ValueError(f"Density: pdf is negative on a part of [{lower}, {upper}].")
    if not abs(norm - 1) <= _NORMALISED:
        raise ValueError(
            f"Density: pdf is not normalised. Its integral over [{lower}, {upper}] is "
            f"{norm:.10g}, but must be 1."
        )
