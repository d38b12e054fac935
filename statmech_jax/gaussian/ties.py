"""Switches that flip at one place, but move apart with the closed-over values.

Leibniz's term follows one switch at each break, so it cannot tell what each of them contributes.
The values are therefore nudged by a few roundings, until each switch has a break of its own. Where
the average has a kink at the tie, its derivative is that on one side.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.gaussian.integrand import Closed, Integrand

_APART = 8  # margins, between the breaks that come of a tie
_ALIKE = 1e-6  # a difference of two velocities, over their size, that is rounding


def parting(f: Integrand, live: tuple[int, ...], x: Array, margin: Array, closed: Closed) -> Array:
    """The least nudge that parts the switches which vanish at x. This is for one lane."""
    values = lambda x, nudge: f.values(x, nudged(closed, live, nudge))
    zero = jnp.zeros(sum(len(closed[i]) for i in live))
    value, slope = jax.jvp(lambda x: values(x, zero), (x,), (jnp.ones(()),))
    value -= jnp.where(f.is_stairs, jnp.round(value), 0)
    is_tied = (abs(value) < 2 * margin * abs(slope))[:, None]
    velocity = jnp.where(is_tied, -jax.jacfwd(values, 1)(x, zero) / slope[:, None], 0)
    rank = np.tri(len(value), k=-1) @ is_tied
    relative = jnp.where(is_tied, velocity - jnp.where(rank == 0, velocity, 0).sum(0), 0)
    squared = lambda a: (a * a).sum(1, keepdims=True)
    parts = squared(relative) > _ALIKE**2 * squared(velocity)
    return _APART * margin * jnp.where(parts, rank * relative / squared(relative), 0).sum(0)


def nudged(closed: Closed, live: tuple[int, ...], nudge: Array) -> Closed:
    """The closed-over values, with one entry of `nudge` added to each live one."""
    ends = np.cumsum([len(closed[i]) for i in live])
    parts = dict(zip(live, jnp.split(nudge, ends[:-1]), strict=True))
    return tuple(value + parts[i] if i in parts else value for i, value in enumerate(closed))
