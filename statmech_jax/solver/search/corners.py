"""Starts at the corners of the domain, for ordered states of many variables.

The basin of a pattern among fifty spins holds no scattered start, but it holds the corner at which
the pattern is saturated. This is decimation. Some scalars are put on random sides, which favours
one pattern over the others. The rest are open, and one group after another takes the sides on which
the lower bound of f rests. Then each group in turn is opened, and chooses again.

Groups can end in a mixture of patterns. So half of the corners choose with noise at first,
which makes a side linear in its field, and lets the strongest pattern outgrow the others.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int, PyTree

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.search.enclosure import Bounds

CORNERS = 8
POSITION = 40.0  # that of an upper corner: a spin of 0.95
MOST_SINGLE, GROUPS = 50, 12  # the scalars that choose one by one, and the groups of any more
RANDOM_SHARE, SWEEPS = 1 / 3, 3
IS_NOISY = np.arange(CORNERS)[:, None] % 2 == 1
DRAWS = 16  # the rounds take them in turn

Sides = Float[Array, "scalars corners points"]
"""-1 or +1, and 0 for a scalar that is still open."""


def find_corners(
    landscape: Landscape, bounds: Bounds, number: Int[Array, " points"]
) -> Float[Array, "points corners scalars"]:
    """The positions for the round with this `number`."""
    xp, size, points = namespace(number), landscape.problem.size, len(number)
    turns = size if size <= MOST_SINGLE else GROUPS
    ranks, noise = (xp.asarray(table)[..., number % DRAWS] for table in _draws(size))
    groups, first = ranks * turns // size, int(RANDOM_SHARE * turns)

    def on_boxes(function: Callable[..., PyTree], sides: Array) -> PyTree:
        flat = sides.reshape(size, -1)
        ends = (xp.where(flat == far, POSITION**far, POSITION**-far) for far in (1.0, -1.0))
        return landscape.take(xp.arange(flat.shape[1]) % points).map(function, *ends)

    def lean(sides: Sides, is_due: Array) -> Array:
        """By how much the bound favours the upper sides. A whole group goes by its slopes."""
        if turns < size:
            return on_boxes(bounds.lean, xp.where(is_due, 0, sides)).reshape(sides.shape)
        both = xp.stack([xp.where(is_due, side, sides) for side in (1.0, -1.0)], 1)
        up, down = on_boxes(bounds.enclosure, both).f.low.reshape(2, 1, CORNERS, points)
        return down - up

    def choose(k: Index, sides: Sides) -> Sides:
        is_due = groups == k % turns
        field = xp.where(is_due, xp.nan_to_num(lean(sides, is_due)), 0)
        heat = xp.where(IS_NOISY & (k < (SWEEPS - 1) * turns), abs(field).max(0), 0)
        return xp.where(is_due, xp.sign(xp.where(field == 0, noise, field + heat * noise)), sides)

    sweeps = SWEEPS if turns < size else SWEEPS - 1  # noise below the field turns no single scalar
    sides = fori_loop(first, sweeps * turns, choose, xp.where(groups < first, xp.sign(noise), 0))
    return (POSITION**sides).T


@lru_cache
def _draws(size: int) -> tuple[Int[np.ndarray, "scalars corners draws"], np.ndarray]:
    """The rank of each scalar in a sweep, and its noise, which also decides a tie."""
    random, shape = np.random.RandomState(size), (size, CORNERS, DRAWS)
    return random.random_sample(shape).argsort(0), random.uniform(-1, 1, shape)
