"""Where a loss changes its formula, anywhere on the real line and to the last bit."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.derivatives import batch_like, preserve_custom_jvp
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.proximal.loss import Loss
from statmech_jax.gaussian.proximal.root import midpoint

_BESIDE_ZERO = 1e-40  # as good as 0, but a pole's first seven derivatives are still finite there
_FAR = np.array([-1e30, -1e15, 1e15, 1e30])
# A switch such as exp(z) - 1 rounds to zero on a whole interval, which a margin has to clear.
_EXTRA_MARGINS = np.append(0, np.logspace(-16, -9, 8))


class Kinks(NamedTuple):
    """The places where a switch flips, in rising order.

    Attributes:
        margin: A distance from each at which the loss has the formula of that side.
        used: Which entries are places.
    """

    z: Array
    margin: Array
    used: Array

    @property
    def sides(self) -> Array:
        """A point just below each and one just above, along a last axis."""
        return self.z[:, None] + self.margin[:, None] * np.array([-1.0, 1.0])


def usual_room(loss: Loss) -> int:
    """A straight switch flips once, and any other seldom more than twice."""
    f = loss.integrand
    count = len(f.is_stairs)
    return count if not count or (f.is_straight and not f.is_pieced) else 2 * count + 2


def find_kinks(
    loss: Loss, closed: Closed, centres: Array, samples: Array, room: int
) -> tuple[Kinks, Array]:
    """The first `room` kinks, and whether those are all. Not differentiable."""
    kinks = Kinks(jnp.zeros(room), jnp.zeros(room), jnp.zeros(room, bool))
    f = loss.integrand
    if not f.kinds:
        return kinks, jnp.array(True)
    values = jax.jit(lambda z: f.values(z, closed))
    labels = jax.jit(lambda z: jnp.nan_to_num(f.labels(z, closed)))
    # A straight switch flips at a centre, so its bracket is closed from the start.
    beside = centres + np.array([[-1], [0], [1]]) * (2 * EPS * abs(centres) + _BESIDE_ZERO)
    grid = jnp.concatenate([samples.ravel(), beside.ravel(), _FAR])
    scanned = jax.vmap(labels)(grid)

    def next_flip(left: Array) -> tuple[Array, Array]:
        flipped = (grid > left) & (scanned != labels(left)).any(axis=1)
        right = jnp.min(jnp.where(flipped, grid, jnp.inf))
        return jnp.max(jnp.where(grid < right, jnp.maximum(grid, left), left)), right

    def locate(low: Array, high: Array) -> Array:
        here = labels(low)

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = midpoint(*ends)
            same = (labels(middle) == here).all()
            return jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)

        def is_wide(ends: tuple[Array, Array]) -> Array:
            middle = midpoint(*ends)
            return (ends[0] < middle) & (middle < ends[1]) & (ends[1] - ends[0] > _BESIDE_ZERO)

        low, high = lax.while_loop(is_wide, halve, (low, high))
        cause = (labels(high) != here).argmax()
        return jnp.where(abs(values(low)[cause]) < abs(values(high)[cause]), low, high)

    def margin(z: Array) -> Array:
        choices = 8 * EPS * abs(z) + _BESIDE_ZERO + _EXTRA_MARGINS
        ties = jax.vmap(values)(z + jnp.concatenate([-choices, choices])) == 0
        return choices[ties.reshape(2, len(choices), -1).sum(axis=(0, 2)).argmin()]

    def record(state: tuple[Kinks, Array, Array]) -> tuple[Kinks, Array, Array]:
        kinks, low, high = state
        z = locate(low, high)
        found, is_next = Kinks(z, margin(z), jnp.array(True)), np.arange(room) == kinks.used.sum()
        kinks = jax.tree.map(lambda new, old: jnp.where(is_next, new, old), found, kinks)
        return kinks, *next_flip(z + found.margin)

    kinks, _, following = lax.while_loop(
        lambda state: ~state[0].used[-1] & jnp.isfinite(state[2]),
        record,
        (kinks, *next_flip(grid.min())),
    )
    return kinks, jnp.isinf(following)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def displacement(f: Integrand, z: Array, margin: Array, closed: Closed) -> Array:
    """How far the kink at z has moved with the closed-over values: 0, but with derivatives."""
    return batch_like(jnp.zeros_like(z), z, margin, closed)


@displacement.defjvp
def _displacement_jvp(f: Integrand, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    z, margin, closed = primals
    fixed = lax.stop_gradient(closed)
    flipped = f.labels(z - margin, fixed) != f.labels(z + margin, fixed)
    # Of several that flip together, the first in the program is the cause of the others.
    cause = lambda z, closed: f.values(z, closed)[flipped.argmax()]
    moved = preserve_custom_jvp(partial(displacement, f))(z, margin, closed)
    slope = jax.jvp(lambda z: cause(z, closed), (z + moved,), (jnp.ones_like(z),))[1]
    push = jax.jvp(lambda closed: cause(z + moved, closed), (closed,), (tangents[2],))[1]
    moves = flipped.any() & (slope != 0)
    return moved, jnp.where(moves, -push / jnp.where(moves, slope, 1), 0)
