"""An average on the nodes of a fixed rule, in any dimension, with its derivatives."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from statmech_jax._jax.batches import in_lanes, largest
from statmech_jax._jax.derivatives import batch_like
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.gaussian.covariance import factor
from statmech_jax.gaussian.estimates import WIDE
from statmech_jax.gaussian.integrand import Closed, Function, Integrand
from statmech_jax.gaussian.moments import Moments, Wanted, average, by_closed
from statmech_jax.gaussian.rules import Rule
from statmech_jax.gaussian.switches import SHARP, Kind

_SMALL = 1e-4  # below this variance, derivatives through its root lose digits
_CHUNK = 4096


def average_on_rule(
    f: Integrand, mean: Array, cov: Array, closed: Closed, rule: Rule, probe: ArrayLike | None
) -> Array:
    """The average over a vector by `rule`, or by one of its comparison rules."""
    if probe is None:
        z, w = map(jnp.asarray, rule.nodes(mean.size))
    else:
        z, w = (jnp.asarray(a)[jnp.clip(probe, 0, rule.probes)] for a in rule.stacked(mean.size))
    return _on_nodes(f, mean, cov, closed, z, w)


def _on_nodes(f: Integrand, mean: Array, cov: Array, closed: Closed, z: Array, w: Array) -> Array:
    """The sum of `f` over standard normal nodes `z` with weights `w`.

    The value is always the rule's own. So are the derivatives, except in two cases: across a
    kink or a jump the weights are differentiated in place of the nodes, and at a small variance
    Price's theorem takes the place of its root.
    """
    jumps, kinks = f.movers(Kind.JUMP, Kind.STAIRS, Kind.HIDDEN), f.movers(Kind.KINK)
    closed = tuple(
        _trusted(0 if i in jumps else 1, c) if i in jumps | kinks else c
        for i, c in enumerate(closed)
    )
    mean0, cov0, closed0 = lax.stop_gradient((mean, cov, closed))
    lower0, pivots0 = factor(cov0)
    x0 = mean0 + (z * jnp.sqrt(pivots0)) @ lower0.T
    small = (pivots0 < _SMALL).any()
    rough = jnp.array(False)
    if f.has(*SHARP):
        labels = jax.vmap(lambda x: f.labels(x, closed0))(x0)
        rough = (labels != labels[0]).any()
    if f.has(Kind.HIDDEN):
        rough |= (pivots0 > 0).all()

    if f.kinds:
        check = lambda: _is_smooth(lambda x: f.function(x, closed0), x0)
        rough &= ~(small & lax.cond(largest(small & rough), check, lambda: jnp.array(False)))

    def moving_nodes(mean: Array, cov: Array, closed: Closed) -> Array:
        lower, pivots = factor(cov)
        return _sum(f.function, mean + (z * jnp.sqrt(pivots)) @ lower.T, w, closed)

    def moving_weights(mean: Array, cov: Array, closed: Closed) -> Array:
        lower, pivots = factor(cov)
        # Along an axis of no variance there is no weight to move, so the nodes do.
        spread = pivots0 > 0
        offsets = (z * jnp.sqrt(pivots0)) @ lower0.T + (mean0 - mean)
        u = solve_triangular(lower, offsets.T, lower=True, unit_diagonal=True).T
        exponent = jnp.where(spread, -(u**2) / (2 * jnp.where(spread, pivots, 1)), 0).sum(axis=1)
        weights = w * jnp.exp(exponent - lax.stop_gradient(exponent))
        slip = jnp.where(spread, 0, lax.stop_gradient(u) - u) @ lower.T
        total = _sum(f.function, x0 + slip, weights / weights.sum(), closed)
        return total + _zero_unless(spread, pivots).sum()

    of_derivatives = lambda f, wanted, *lanes: in_lanes(partial(_price, f, wanted), *lanes)
    forms = [
        moving_nodes,
        lambda mean, cov, closed: average(of_derivatives, f, mean, cov, closed, (z, w))[0],
    ]
    forms += [moving_weights] if f.kinds else []
    index = jnp.where(rough, 2, small.astype(int))
    zero = jnp.zeros(jax.eval_shape(f.function, mean, closed).shape)
    parts = (_only_if(index == i, form, zero, mean, cov, closed) for i, form in enumerate(forms))
    return sum(parts, zero)


def _only_if(chosen: Array, form: Callable[..., Array], zero: Array, *arguments: Any) -> Array:
    """`form(*arguments)` where it is chosen, and elsewhere zero, with no NaN in any derivative.

    `lax.switch` does the same, but JAX cannot transpose a derivative of it that has been batched.
    """
    gate = lambda a: jnp.where(chosen, a, lax.stop_gradient(a))
    gated = lambda: jnp.where(chosen, form(*jax.tree.map(gate, arguments)), zero)
    return lax.cond(largest(chosen), gated, lambda: zero)


def _is_smooth(function: Callable[[Array], Array], x: Array) -> Array:
    """Whether pieces join smoothly, as those of `ndtr` do, between nodes that lie close together.

    The test is Hermite's rule for the integral of the slope, from the first node to each other.
    """

    def along(step: Array, x: Array) -> tuple[Array, Array, Array]:
        first = lambda x: jax.jvp(function, (x,), (step,))
        (value, slope), (_, bend) = jax.jvp(first, (x,), (step,))
        return value, slope, bend

    f0, g0, h0 = jax.vmap(along, (0, None))(x - x[0], x[0])
    f1, g1, h1 = jax.vmap(along)(x - x[0], x)
    top = lambda a: jnp.abs(a).max(axis=0)
    joins = top(f1 - f0 - (g1 + g0) / 2 + (h1 - h0) / 12) <= 1e-14 * (1 + top(f1)) + 1e-6 * top(h1)
    # Where rounding hides a kink in the values, the slopes still show it.
    noise = 1e-14 * (top(g1) + top(x - x[0]).max())
    return (joins & (top(g1 - g0) <= 4 * top(h1) + noise)).all()


def _zero_unless(known: Array, value: Array) -> Array:
    """0, with a derivative in `value` that is NaN where it is not `known`."""
    return _zero(jnp.where(known, 0, jnp.nan), value)


@jax.custom_jvp
def _zero(slope: Array, value: Array) -> Array:
    return batch_like(jnp.zeros_like(value), slope, value)


_zero.defjvp(lambda x, dx: (_zero(*x), x[0] * dx[1]))


def _sum(function: Function, x: Array, w: Array, closed: Closed) -> Array:
    def block(x: Array, w: Array) -> Array:
        values = jax.vmap(function, (0, None))(x, closed)
        return (w.reshape(-1, *(1,) * (values.ndim - 1)) * values).sum(axis=0)

    if len(w) <= _CHUNK:
        return block(x, w)
    # In blocks, so that memory does not grow as the nodes times the points of a grid.
    extra = -len(w) % _CHUNK
    x = jnp.concatenate([x, x[:1].repeat(extra, 0)]).reshape(-1, _CHUNK, x.shape[1])
    w = jnp.pad(w, (0, extra)).reshape(-1, _CHUNK)
    return lax.map(lambda pair: jax.checkpoint(block)(*pair), (x, w)).sum(axis=0)


def _price(
    f: Integrand, wanted: Wanted, mean: Array, cov: Array, closed: Closed, nodes: tuple
) -> tuple[Moments, Array]:
    """A `Quadrature` for one lane, which sums the derivatives of `f`."""
    (z, w), (lower, pivots) = nodes, factor(cov)
    x = mean + (z * jnp.sqrt(pivots)) @ lower.T

    def moment(depth: int, order: int) -> Array:
        some = wanted._replace(orders=wanted.orders[: depth + 1])
        function = lambda x, closed: by_closed(partial(f.function, x), some, closed)[depth]
        for _ in range(order):
            function = jax.jacfwd(function)
        return _sum(function, x, w, closed)

    found = [[moment(n, k) for k in range(order + 1)] for n, order in enumerate(wanted.orders)]
    return found, jnp.array(WIDE)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _trusted(orders: int, value: Array) -> Array:
    """`value`, with a warning once it is differentiated more than `orders` times."""
    return value


@_trusted.defjvp
def _trusted_jvp(orders: int, x: tuple[Array], dx: tuple[Array]) -> tuple[Array, Array]:
    if orders > 0:
        return _trusted(orders - 1, *x), dx[0]
    warnings.warn(
        "The integrand of sm.expect may have a kink or a jump that moves with a value it closes "
        "over, and derivatives in that value miss what the movement adds. Use the default rule, "
        "which follows it, or move the value into mean= or var=.",
        ConvergenceWarning,
        stacklevel=2,
    )
    return x[0], dx[0]
