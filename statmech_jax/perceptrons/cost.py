"""F(x, t) of Eq. 11: the cheapest way to store one pattern."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from statmech_jax.extend import as_float, grid_shape, is_traced, require_float64
from statmech_jax.perceptrons.states import HUGE, named_potentials, polynomials

_PAIRWISE_UP_TO = 12  # K² comparisons fuse into one loop, which beats a sort up to here


class LocalCost(NamedTuple):
    """The minimum of Eq. 11 and where it lies.

    Attributes:
        value: F(x, t).
        fields: The minimising λ. Each is t itself, or a zero whose sign bit is the unit's output.
    """

    value: Array
    fields: Array


def local_cost(t: ArrayLike, x: ArrayLike, **mu: ArrayLike) -> LocalCost:
    """F(x, t) = min over λ of |λ - t|²/2x + V(sgn λ), with its minimising fields (Eq. 11).

    The best state with n negative outputs gives them to the n smallest fields, so K + 1 states are
    compared and not 2^K.

    Args:
        t: The fields of the K units along the last axis. Any other axes are patterns.
        x: β(1 - q), from 0 to infinity. It broadcasts with the patterns.
        **mu: Any of the chemical potentials `mu2` … `muK`, likewise. The others are 0.
    """
    require_float64()
    fields, scale = as_float("t", t), as_float("x", x)
    if fields.ndim == 0 or fields.shape[-1] == 0:
        raise ValueError(f"t has shape {fields.shape}, but its last axis must hold the K fields.")
    potentials = named_potentials(fields.shape[-1], mu)
    named = {"x": scale, **{f"mu{m}": value for m, value in potentials.items()}}
    grid_shape({"t": fields, **named}, {"t": fields.shape[-1:], **dict.fromkeys(named, ())})
    if not is_traced(scale) and np.any(scale < 0):
        raise ValueError(f"x = {np.nanmin(scale):g} is outside its range [0, inf].")
    for m, value in potentials.items():
        if not is_traced(value) and np.isinf(value).any():
            raise ValueError(f"mu{m} must be finite, or F is not.")
    return _minimum(tuple(potentials), fields, scale, *potentials.values())


@partial(jax.jit, static_argnums=0)
def _minimum(orders: tuple[int, ...], t: Array, x: Array, *mu: Array) -> LocalCost:
    K, table = t.shape[-1], polynomials(t.shape[-1], (1, *orders))
    shape = jnp.broadcast_shapes(t.shape[:-1], x.shape, *(m.shape for m in mu))
    lift = lambda a: jnp.reshape(a, (1,) * (len(shape) - jnp.ndim(a)) + jnp.shape(a))
    x, weights = lift(x), [lift(m) for m in (-1.0, *mu)]
    V: Any = sum(jnp.tensordot(row, w, 0) for row, w in zip(table, weights, strict=True))
    t = jnp.broadcast_to(t, (*shape, K))
    # x V is measured from its least value, or at a huge x it would swallow the distances.
    price = 2 * jnp.minimum(x, HUGE)[None] * (V - jnp.min(V, axis=0, keepdims=True))
    distance, energy, negative = (_pairwise if K <= _PAIRWISE_UP_TO else _sorted)(t, V, price)
    value = energy + distance / (2 * jnp.where(x == 0, 1.0, x))
    fields = jnp.where(negative, jnp.where(t < 0, t, -0.0), jnp.where(t > 0, t, 0.0))
    bad = ~(x >= 0) | jnp.isnan(value)
    return LocalCost(jnp.where(bad, jnp.nan, value), jnp.where(bad[..., None], jnp.nan, fields))


def _pairwise(t: Array, V: Array, price: Array) -> tuple[Array, Array, Array]:
    """The best state's d², its V and which units are negative in it, with one array per unit."""
    units = [t[..., k] for k in range(t.shape[-1])]
    ordered = list(units)
    for sweep in range(len(units)):
        for k in range(sweep % 2, len(units) - 1, 2):
            low, high = ordered[k : k + 2]
            ordered[k : k + 2] = jnp.minimum(low, high), jnp.maximum(low, high)
    lowered, raised = [jnp.zeros(())], [jnp.zeros(())]
    for low, high in zip(ordered, reversed(ordered), strict=True):
        lowered.append(lowered[-1] + jnp.maximum(low, 0) ** 2)
        raised.append(raised[-1] + jnp.minimum(high, 0) ** 2)
    best = (raised[-1] + price[0], raised[-1], V[0], jnp.zeros((), float))
    for n in range(1, len(units) + 1):
        distance = lowered[n] + raised[-1 - n]
        state = (distance + price[n], distance, V[n], float(n))
        best = tuple(jnp.where(state[0] < best[0], a, b) for a, b in zip(state, best, strict=True))
    below = lambda j, k: (units[j] <= units[k] if j < k else units[j] < units[k]).astype(float)
    ranks = (sum(below(j, k) for j in range(len(units))) for k in range(len(units)))
    return best[1], best[2], jnp.stack([rank < best[3] for rank in ranks], axis=-1)


def _sorted(t: Array, V: Array, price: Array) -> tuple[Array, Array, Array]:
    """The same by a sort, in O(K log K)."""
    t = jnp.moveaxis(t, -1, 0)
    order = jnp.argsort(t, axis=0)
    ordered, zero = jnp.take_along_axis(t, order, axis=0), jnp.zeros_like(t[:1])
    lowered = jnp.cumsum(jnp.concatenate([zero, jnp.maximum(ordered, 0) ** 2]), axis=0)
    raised = jax.lax.cumsum(jnp.concatenate([jnp.minimum(ordered, 0) ** 2, zero]), reverse=True)
    n = jnp.argmin(lowered + raised + price, axis=0, keepdims=True)
    pick = lambda values: jnp.take_along_axis(jnp.broadcast_to(values, raised.shape), n, axis=0)[0]
    return pick(lowered + raised), pick(V), jnp.moveaxis(jnp.argsort(order, axis=0) < n, 0, -1)
