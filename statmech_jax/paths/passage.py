"""Where a result passes through its target, within one step and with what error."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from statmech_jax._jax.batches import zeros_unless
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.paths.course import Order, Readings
from statmech_jax.paths.flow import TARGET, Flow, Vector

BISECTIONS = 60
GAP_NOISE = 1e3 * EPS  # of the largest gap or of the target: a bend that may be rounding


def first_passage(
    gap: Callable[[Array], Array], times: Float[Array, " samples"], target: Array
) -> tuple[Array, Array]:
    """The first root of `gap` among evenly spaced times, or infinity, and a doubt.

    The doubt is above 1 if the gap bends enough to hide a pair of roots between two samples.
    """
    gaps = jax.vmap(gap)(times)
    gaps = jnp.where(abs(gaps) <= EPS * abs(target), 0, gaps)
    side = jnp.sign(gaps[0])
    has_passed = jnp.cumsum(side * gaps <= 0) > 0
    bend = abs(jnp.diff(gaps, 2)).max() - GAP_NOISE * jnp.maximum(abs(gaps).max(), abs(target))
    doubt = jnp.nan_to_num(bend / jnp.where(has_passed, np.inf, abs(gaps)).min())

    def halve(_: Array, bracket: Array) -> Array:
        middle = bracket.mean()
        return bracket.at[(side * gap(middle) <= 0).astype(int)].set(middle)

    after = has_passed.argmax()
    bracket = times[jnp.stack([jnp.maximum(after - 1, 0), after])]
    root = zeros_unless(has_passed[-1], lambda: jax.lax.fori_loop(0, BISECTIONS, halve, bracket)[1])
    return jnp.where(has_passed[-1], root, np.inf), doubt


def with_time_error(
    flow: Flow, order: Order, params: Values, found: Readings, size: Vector
) -> Readings:
    """The readings at a passage, with the error of its time and what that adds to the others."""
    t, x, rule = found.t, found.rows[0], order.rule(flow)
    rates = flow.motion(t, x, params, rule)
    in_t, in_x = jax.grad(flow.gap, (0, 1))(t, x, params, rule)
    averages = flow.quadrature_error(lambda rule: flow.gap(t, x, params, rule), rule.level)
    gap_error = abs(in_x) @ found.error + abs(averages) + EPS * abs(params[TARGET])
    time_error = jnp.nan_to_num(gap_error / abs(in_t + in_x @ rates), nan=np.inf, posinf=np.inf)
    time_error = jnp.where(t > 0, time_error + EPS * t, 0)
    error = found.error + jnp.where(rates == 0, 0, abs(rates) * time_error)
    relative = jnp.fmax(time_error / t, (error / size).max())
    excess = jnp.maximum(found.excess, relative / order.tolerance)
    return found._replace(error=error, time_error=time_error, excess=excess)
