"""The two halves of each lane's line, as lanes of their own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.arrays import Tree
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.enclosure import Bounds, Enclosure
from statmech_jax.gaussian.estimates import Disc
from statmech_jax.gaussian.integrand import Closed

_NEAREST = 1e-30  # to x = 0, where floats are finer than any use


class Rays(NamedTuple):
    """x = mean + side sd t, for t ≥ 0."""

    mean: Array
    sd: Array
    closed: Closed
    side: Array

    @staticmethod
    def of(mean: Array, sd: Array, closed: Closed, lanes: int) -> "Rays":
        """Those to the left in all lanes, and then those to the right."""
        return Rays(*on_both_sides((mean, sd, closed)), jnp.asarray(np.repeat([-1.0, 1.0], lanes)))

    @property
    def step(self) -> Array:
        """dx/dt."""
        return self.side * self.sd

    def at(self, t: Array) -> Array:
        """The place x."""
        return self.mean + self.step * t

    def resolution(self, t: Array) -> Array:
        """The spacing in t of the floats near x."""
        return EPS * t + (EPS * abs(self.mean) / self.sd + _NEAREST)

    def bounds(
        self, enclosure: Enclosure, t: Array, radius: Array, spread: Array, unit: Array | int = 0
    ) -> list[Bounds]:
        """Those on a `Disc` around t, from lengths in t."""
        lengths = radius, self.resolution(t) / 2, spread, unit
        disc = Disc(self.at(t), *(self.sd * length for length in lengths))
        return enclosure.bounds(self.closed, disc)


def on_both_sides(tree: Tree) -> Tree:
    """From the lanes to their rays."""
    return jax.tree.map(lambda a: a if a.shape[-1] == 1 else jnp.concatenate([a, a], -1), tree)


def of_both_sides(tree: Tree) -> Tree:
    """The sum over the two rays of each lane."""
    return jax.tree.map(lambda a: jnp.add(*jnp.split(a, 2, -1)), tree)
