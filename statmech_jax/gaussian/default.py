"""Which rule an average gets: the user's, our own up to four dimensions, and a fixed one above."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from statmech_jax.core.refinement import QuadratureLevel, declare_average
from statmech_jax.gaussian.accuracy import LAST_LEVEL, ORDER
from statmech_jax.gaussian.estimates import WIDE
from statmech_jax.gaussian.fixed import average_on_rule
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.joint import ADAPTIVE, NESTED, average_jointly
from statmech_jax.gaussian.line import average_on_line
from statmech_jax.gaussian.nested import depth, nestable, off_centre
from statmech_jax.gaussian.rules import GaussHermite, Rule, Sobol
from statmech_jax.gaussian.switches import SHARP
from statmech_jax.gaussian.tensor_grids import SPACINGS

_GRIDS = {4: 16, 5: 9, 6: 6}  # Gauss–Hermite nodes along each axis, by dimension


def average_by(
    rule: Rule | None,
    fn: Callable[[Array], Any],
    mean: Array,
    var: Array,
    quadrature: QuadratureLevel,
) -> Any:
    """The average at this quadrature. Only a rule that we chose takes a negative probe."""
    dim, is_line = mean.size, mean.size == 1 and rule is None
    cov = var if var.ndim == 2 else jnp.diag(var.ravel())

    def average(f: Integrand, closed: Closed) -> tuple[Array, Array]:
        if is_line:
            declare_average(max_level=LAST_LEVEL)
            return average_on_line(f, mean.reshape(()), var.reshape(()), closed, quadrature)
        if rule is None and dim in SPACINGS and (dim <= NESTED or not f.has(*SHARP)):
            declare_average(max_level=ADAPTIVE)
            return average_jointly(f, mean, cov, closed, quadrature)
        fixed, probe = rule, quadrature.probe
        if fixed is None:
            fixed, probe = GaussHermite(_GRIDS[dim]) if dim in _GRIDS else Sobol(2**14), abs(probe)
            declare_average(probes=fixed.probes)
        return average_on_rule(f, mean.ravel(), cov, closed, fixed, probe), jnp.array(WIDE)

    if rule is None and dim <= max(SPACINGS):
        declare_average(cost=ORDER * (4 * ORDER) ** (depth() + dim - 1))
    shape = () if is_line else (dim,)
    moments = mean.reshape(shape), jnp.diag(cov).reshape(shape)
    return nestable(average, lambda x: fn(x.reshape(mean.shape)), off_centre(*moments))
