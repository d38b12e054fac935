"""Starts at the corners of the domain, for ordered states of many variables.

The basin of a pattern among fifty spins holds no scattered start, but it holds the corner at which
the pattern is saturated. Some scalars are put on random sides, which favours one pattern over the
others. Each of the rest takes the side with the lower bound of f, while the later ones are still
open. Then each is flipped if that lowers f.
"""

from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.search.enclosure import Bounds

CORNERS = 8
POSITION = 40.0  # that of an upper corner: a spin of 0.95
RANDOM_SHARE = 1 / 3
DRAWS = 16  # the rounds take them in turn

Sides = Float[Array, "scalars corners points"]
"""-1 or +1, and 0 for a scalar that is still open."""


def find_corners(
    landscape: Landscape, bounds: Bounds, number: Int[Array, " points"]
) -> Float[Array, "points corners scalars"]:
    """The positions for the round with this `number`."""
    xp, size, points = namespace(number), landscape.problem.size, len(number)
    lanes = landscape.take(xp.arange(2 * CORNERS * points) % points)
    turns, drawn = (xp.asarray(table)[..., number % DRAWS] for table in _draws(size))

    def choose(k: Index, sides: Sides) -> Sides:
        is_due = turns == k % size
        both = xp.stack([xp.where(is_due, side, sides) for side in (1.0, -1.0)], 1).reshape(
            size, -1
        )
        ends = (xp.where(both == far, POSITION**far, POSITION**-far) for far in (1.0, -1.0))
        up, down = lanes.map(bounds.enclosure, *ends).f.low.reshape(2, CORNERS, points)
        return xp.where(is_due, xp.where(up < down, 1, xp.where(down < up, -1, drawn)), sides)

    first = int(RANDOM_SHARE * size)
    sides = fori_loop(first, 2 * size, choose, xp.where(turns < first, drawn, 0))
    return (POSITION**sides).T


@lru_cache
def _draws(size: int) -> tuple[Int[np.ndarray, "scalars corners draws"], np.ndarray]:
    """When each scalar has its turn, and the side that it takes if nothing else decides."""
    random, shape = np.random.RandomState(size), (size, CORNERS, DRAWS)
    return random.random_sample(shape).argsort(0), random.choice([-1.0, 1.0], shape)
