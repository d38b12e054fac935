"""The step function q(x), and the working variables in which the solver finds it.

Where levels merge, f no longer depends on some levels and weights, so no Newton method converges
there. The number of distinct steps is therefore a working variable of its own, with a well at each
integer, and the variables of the other steps are tied to 1/2. The unused steps come first.

Each weight is given by the share that it takes of what the one below leaves to 1. The levels are
given by the ratios of their odds q/(1 - q), and by the mean of those. Near a transition f is far
stiffer in that mean than in anything else, and in other variables it would have a narrow, curved
ridge. At T = 0 the last level is 1, and the weights are sums of increments. A conjugate's levels
stand in the place of the odds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

MERGED = 1e-7  # an increment, relative to its sum, at which two levels or weights are one
LARGEST_ODDS = 1e9  # beyond which a level or a weight has merged with 1, and with 0 for its inverse
TINY = 1e-100  # the least divisor: its square, in a derivative, is still a float
REST = 0.5  # of an unused variable
LEAST_INCREMENT = 1e-6  # of a start, relative to its sum


class Staircase(NamedTuple):
    """A function q(x). The unused steps repeat the lowest level, and have the weight 0.

    Attributes:
        steps: How many steps are in use.
        levels: A row for each level, and a column for the overlap and for each conjugate.
        weights: The value of m between each two levels.
    """

    steps: Array
    levels: Array
    weights: Array

    @property
    def q(self) -> Array:
        """The overlap's levels."""
        return self.levels[:, 0]

    @property
    def lowest(self) -> Array:
        """The index of the lowest level in use."""
        return len(self.weights) - self.steps

    def with_overlap(self, q: Array) -> Array:
        """Levels for the overlaps `q`, with conjugates that are interpolated in the odds."""
        is_finite = self.q < 1
        known = jnp.append(0, odds(jnp.where(is_finite, self.q, 1 - 1 / LARGEST_ODDS)))
        beyond = (1 + known[-1]) * jnp.log((1 + odds(q)) / (1 + known[-1])).clip(0)

        def conjugate(values: Array) -> Array:
            slope = jnp.maximum(values[-1] / (known[-1] + 1 / LARGEST_ODDS), 1)
            inside = jnp.interp(odds(q), known, jnp.append(0, values))
            return inside + jnp.where(is_finite[-1], slope * beyond, 0)

        return jnp.stack([q, *map(conjugate, self.levels.T[1:])], 1)


class Working(NamedTuple):
    """The working variables of one staircase. `conjugates` has a row for each."""

    steps: Array
    overlap: Array
    weights: Array
    conjugates: Array


@dataclass(frozen=True)
class Chart:
    """The map between working variables and staircases of up to `most_steps` steps."""

    most_steps: int
    is_frozen: bool

    @property
    def size(self) -> int:
        """The number of weights. At T = 0 replica symmetry is a step of weight 0."""
        return max(self.most_steps, int(self.is_frozen))

    def staircase(self, x: Working) -> Staircase:
        """The staircase of some working variables."""
        steps = self._steps(x)
        used = jnp.arange(self.size) >= self.size - steps
        rises = jnp.where(used, x.weights, 0)
        weights = jnp.cumsum(rises if self.is_frozen else rises * _before(1 - rises))
        q = share(self._levels(x.overlap, used, weights))
        conjugates = jax.vmap(lambda a: self._levels(a, used, weights), 0, 1)(x.conjugates)
        if self.is_frozen:
            q = jnp.append(jnp.where(steps == 0, 0.5, q), 1)
            conjugates = conjugates.at[:-1].multiply(jnp.where(steps == 0, 0.5, 1))
        return Staircase(steps, jnp.column_stack([q, conjugates]), weights)

    def working(self, stairs: Staircase) -> Working:
        """The inverse of `staircase`, which also puts levels and weights in order."""
        q, m = stairs.q[:-1] if self.is_frozen else stairs.q, stairs.weights
        used = jnp.arange(self.size) >= stairs.lowest
        sums = jnp.append(0, jnp.where(used, m, 0))
        rises = _increments(sums) / (1 if self.is_frozen else 1 - sums[:-1])
        return Working(
            steps=stairs.steps + 0.0,
            overlap=self._ratios(odds(q), used, m),
            weights=jnp.where(used, rises, REST),
            conjugates=jax.vmap(lambda a: self._ratios(a, used, m), 1)(stairs.levels[:, 1:]),
        )

    def ties(self, x: Working) -> Array:
        """What is added to f to hold `steps` at an integer, and the unused variables at rest."""
        steps = self._steps(x)
        tie = lambda a: jnp.where(np.arange(a.shape[-1]) < self.size - steps, a - REST, 0) ** 2
        overlap = tie(x.overlap).sum() + tie(x.weights).sum()
        return tie(x.conjugates).sum() - overlap - (x.steps - steps) ** 2

    def has_merged(self, x: Working) -> Array:
        """Whether a staircase has fewer distinct steps than it says."""
        stairs, used = self.staircase(x), np.arange(self.size) >= self.size - self._steps(x)
        m, most = stairs.weights, LARGEST_ODDS if self.is_frozen else 1 - 1 / LARGEST_ODDS
        levels = jnp.diff(stairs.q) < jnp.maximum(MERGED * (1 - stairs.q[:-1]), 1 / LARGEST_ODDS)
        weights = (x.weights < MERGED * m) | (m > most) | (m < 1 / LARGEST_ODDS)
        return (used & (levels | weights)).any() | (self.is_frozen & (x.overlap[-1] > LARGEST_ODDS))

    def _levels(self, x: Array, used: Array, weights: Array) -> Array:
        """Rising numbers from their ratios, and last their mean."""
        factors = jnp.where(used[: len(x) - 1], x[:-1], 1)
        shape = jax.lax.cumprod(jnp.append(factors, 1), reverse=True)
        return x[-1] * shape / self._mean(shape, weights)

    def _ratios(self, levels: Array, used: Array, weights: Array) -> Array:
        """The inverse of `_levels`."""
        ratios = share(levels[:-1] / _increments(levels))
        ratios = jnp.where(used[: len(ratios)], ratios, REST)
        return jnp.append(ratios, self._mean(levels, jnp.where(used, weights, 0)))

    def _mean(self, levels: Array, weights: Array) -> Array:
        """That of levels which lie close. One at 0 changes it neither to first nor second order."""
        if self.is_frozen:
            return levels[-1]
        return levels[-1] - weights @ (
            jnp.diff(levels) * (levels[:-1] / levels[-1].clip(TINY)) ** 3
        )

    def _steps(self, x: Working) -> Array:
        return jnp.round(stop_gradient(x.steps)).clip(0, self.most_steps).astype(np.int32)


def odds(x: Array) -> Array:
    """x/(1 - x)."""
    return x / (1 - x)


def share(odds: Array) -> Array:
    """The inverse of `odds`."""
    return jnp.where(odds < 1, odds / (1 + odds), 1 - 1 / (1 + odds))


def _before(factors: Array) -> Array:
    """The product of the earlier factors."""
    return jnp.cumprod(jnp.append(1, factors))[:-1]


def _increments(sums: Array) -> Array:
    return jnp.maximum(jnp.diff(sums), LEAST_INCREMENT * sums[1:] + 1 / LARGEST_ODDS**2)
