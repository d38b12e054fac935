"""The places on a line where an integrand's switches flip, and how they move."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.derivatives import batch_like, preserve_custom_jvp
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.integrand import REACH, SHARP, Closed, Integrand, if_any
from statmech_jax.gaussian.switches import SMOOTH, Kind, Switch

_MOST = 40
_FAR = np.geomspace(9.5, REACH, 8)
_SCAN = np.concatenate([-_FAR[::-1], 9 * np.sinh(np.linspace(-2, 2, 80)) / np.sinh(2), _FAR])


class Breaks(NamedTuple):
    """Where switches flip, in standard deviations from the mean.

    Attributes:
        z: The places. Unused entries are 0, or repeat another.
        margin: A distance from each at which the side is beyond doubt.
        used: Which entries are places.
        complete: Whether there was room for all within 9 standard deviations.
    """

    z: Array
    margin: Array
    used: Array
    complete: Array


def find_breaks(
    f: Integrand, mean: Array, sd: Array, closed: Closed, needed: Array | None = None
) -> Breaks:
    """The flips of all switches, smooth ones too, at least where `needed`. Not differentiable."""
    switches = f.along_x(*SHARP, *SMOOTH)
    values = lambda x: f.values(switches, x, closed)
    straight = all(f.arity not in s.curved and s.kind is not Kind.STAIRS for s in switches)
    if not straight or jax.eval_shape(values, mean).size > _MOST:
        search = partial(_search, f, switches, mean, sd, closed)
        return search() if needed is None else if_any(needed, search)
    value, slope = jax.jvp(values, (mean,), (jnp.ones_like(mean),))
    z = -value / slope / sd
    margin = _margin(z, mean, sd)
    repeats = jnp.tril(jnp.abs(z[:, None] - z) <= margin[:, None], -1).any(axis=1)
    near = (jnp.abs(z) < REACH) & (margin < 1)
    z, margin = jnp.where(near, z, 0), jnp.where(near, margin, 0)
    return Breaks(z, margin, near & ~repeats, jnp.array(True))


def _margin(z: Array, mean: Array, sd: Array) -> Array:
    return 1e-13 * (1 + jnp.abs(z)) + 8 * EPS * jnp.abs(mean) / sd


def _search(
    f: Integrand, switches: Sequence[Switch], mean: Array, sd: Array, closed: Closed
) -> Breaks:
    """Scan for flips, and bisect each to rounding."""
    labels = jax.jit(lambda z: jnp.nan_to_num(f.labels(switches, mean + sd * z, closed)))
    margin = lambda z: _margin(z, mean, sd)
    grid = jnp.append(_SCAN, jnp.clip(-mean / sd, -REACH, REACH))
    scanned = jax.vmap(labels)(grid)
    stairs = bool(f.along_x(Kind.STAIRS))
    room = _MOST if stairs else min(_MOST, 6 + 2 * scanned.shape[1])
    # Stairs and waves never end, and flips that carry no weight must not use up the room.
    crowded = stairs | ((scanned[1:-1] != scanned[:-2]).any(axis=1).sum() > room)
    start = jnp.where(crowded, -9.0, -REACH)

    def next_flip(left: Array) -> tuple[Array, Array]:
        here = labels(left)
        flipped = (grid > left) & (scanned != here).any(axis=1)
        return here, jnp.min(jnp.where(flipped, grid, jnp.inf))

    def record(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, places, left, here, right = state

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            same = (labels(middle) == here).all()
            return jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)

        low = jnp.max(jnp.where(grid < right, jnp.maximum(grid, left), left))
        z = lax.fori_loop(0, 54, halve, (low, right))[1]
        z = jnp.where(jnp.abs(z + mean / sd) < 1e-15, -mean / sd, z)  # keeps a symmetry exact
        left = z + margin(z)
        return count + 1, jnp.where(jnp.arange(room) == count, z, places), left, *next_flip(left)

    count, z, _, _, right = lax.while_loop(
        lambda state: (state[0] < room) & jnp.isfinite(state[-1]),
        record,
        (jnp.array(0), jnp.zeros(room), start, *next_flip(start)),
    )
    return Breaks(z, margin(z), jnp.arange(room) < count, right > 9)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def displacement(f: Integrand, x: Array, margin: Array, closed: Closed) -> Array:
    """How far the break at x has moved with the closed-over values: 0, but with derivatives."""
    return batch_like(jnp.zeros_like(x), x, margin, closed)


@displacement.defjvp
def _displacement_jvp(f: Integrand, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, margin, closed = primals
    switches: Sequence[Switch] = f.along_x(*SHARP)
    fixed = lax.stop_gradient(closed)
    flipped = f.labels(switches, x - margin, fixed) != f.labels(switches, x + margin, fixed)
    # Of several that flip together, the first in the program is the cause of the others.
    cause = lambda x, closed: f.values(switches, x, closed)[flipped.argmax()]
    moved = preserve_custom_jvp(partial(displacement, f))(x, margin, closed)
    slope = jax.jvp(lambda x: cause(x, closed), (x + moved,), (jnp.ones_like(x),))[1]
    push = jax.jvp(lambda closed: cause(x + moved, closed), (closed,), (tangents[2],))[1]
    moves = flipped.any() & (slope != 0)
    return moved, jnp.where(moves, -push / jnp.where(moves, slope, 1), 0)
