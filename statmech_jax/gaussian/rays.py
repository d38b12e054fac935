"""The rays along which panels are laid, as lanes of their own, with the weight on them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.arrays import Tree
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian import normal
from statmech_jax.gaussian.accuracy import Accuracy
from statmech_jax.gaussian.enclosure import Bounds, Enclosure
from statmech_jax.gaussian.estimates import Disc
from statmech_jax.gaussian.integrand import Closed

_NEAREST = 1e-30  # to x = 0, where floats are finer than any use
_WAVES = 1e4  # which the trials reach through waves of a period near 1
_FARTHEST = 1e150  # whose square is still finite


@dataclass(frozen=True, eq=False)
class Rays:
    """x = mean + side sd t, for t ≥ 0, with the normal density. A lane has one on each side."""

    mean: Array
    sd: Array
    closed: Closed
    side: Array
    is_flat: ClassVar[bool] = False

    @staticmethod
    def of(mean: Array, sd: Array, closed: Closed, lanes: int) -> "Rays":
        """Those to the left in all lanes, and then those to the right."""
        return Rays(*_on_both_sides((mean, sd, closed)), jnp.asarray(np.repeat([-1.0, 1.0], lanes)))

    @property
    def step(self) -> Array:
        """dx/dt."""
        return self.side * self.sd

    def at(self, t: Array) -> Array:
        """The place x."""
        return self.mean + self.step * t

    def bounds(
        self, enclosure: Enclosure, t: Array, radius: Array, spread: Array, unit: Array | int = 0
    ) -> list[Bounds]:
        """Those on a `Disc` around t, from lengths in t."""
        lengths = radius, self.resolution(t) / 2, spread, unit
        disc = Disc(self.at(t), *(self.sd * length for length in lengths))
        return enclosure.bounds(self.closed, disc)

    def resolution(self, t: Array) -> Array:
        """The spacing in t of the floats near x."""
        return EPS * t + (EPS * abs(self.mean) / self.sd + _NEAREST)

    def narrowest(self, t: Array, tolerance: Array | float) -> Array:
        """The width below which a panel holds too little to be worth narrowing."""
        return tolerance * (t + tolerance) / 100 + 8 * self.resolution(t)

    def from_lanes(self, tree: Tree) -> Tree:
        """From the lanes to their rays."""
        return _on_both_sides(tree)

    def to_lanes(self, tree: Tree) -> Tree:
        """The sum over the rays of each lane."""
        return jax.tree.map(lambda a: jnp.add(*jnp.split(a, 2, -1)), tree)

    @property
    def bulk(self) -> Any:
        """The edge up to which panels are of equal width, if nothing narrows them."""
        return normal.BULK

    @property
    def underflow(self) -> float:
        """Where the weight does."""
        return normal.REACH

    @property
    def least_reach(self) -> float:
        """How far the trials of a ray must last, or all of its weight is in doubt."""
        return normal.REACH

    def reach(self, accuracy: Accuracy, grows: bool, lingers: Array) -> Any:
        """How far they are followed."""
        return accuracy.reach if grows else normal.REACH

    def in_tail(self, t: Array) -> Array:
        """Where a panel may be passed over, and the formula may end."""
        return t >= normal.BULK

    def is_faint(self, t: Array) -> Array:
        """Where the weight is lost in rounding."""
        return self.in_tail(t)

    def scale(self, t: Array) -> Any:
        """The length over which the weight changes."""
        return 1.0

    def density(self, t: Array, damping: Any = 0.0) -> Array:
        """The weight, times exp(damping)."""
        return normal.density(t, damping)

    def damping(self, t: Array) -> Array:
        """What the weight hands over to the exponentials of the integrand."""
        return t**2 / 2 * (t > normal.UNDAMPED)

    def log_most(self, t: Array, radius: Array) -> Any:
        """The logarithm of the weight's largest modulus on a complex disc."""
        return normal.log_most(t, radius)

    def log_held(self, t: Array, width: Array) -> Array:
        """A bound of the logarithm of the weight of a panel in the tail."""
        return normal.log_beyond(t)


@dataclass(frozen=True, eq=False)
class FlatRays(Rays):
    """x = t from 0 to `end`, with the weight 1. A lane has one. An endless one is all tail.

    Attributes:
        grain: The spacing in t of the floats that the integrand makes of t = 0.
        unit: That of t, where the integrand has a scale far below 1.
    """

    end: Array
    grain: Array
    unit: Array | float = 1.0
    is_flat: ClassVar[bool] = True

    def resolution(self, t: Array) -> Array:
        return EPS * t + (self.grain + _NEAREST * self.unit)

    def narrowest(self, t: Array, tolerance: Array | float) -> Array:
        return tolerance * (t + tolerance * self.unit) / 100 + 8 * self.resolution(t)

    def from_lanes(self, tree: Tree) -> Tree:
        return tree

    def to_lanes(self, tree: Tree) -> Tree:
        return tree

    @property
    def bulk(self) -> Any:
        return self.end

    @property
    def underflow(self) -> float:
        return np.inf

    @property
    def least_reach(self) -> float:
        return _WAVES

    def reach(self, accuracy: Accuracy, grows: bool, lingers: Array) -> Any:
        return jnp.where(self.end < np.inf, self.end, jnp.where(lingers, _FARTHEST, accuracy.far))

    def in_tail(self, t: Array) -> Array:
        return (t > 0) & (self.end == np.inf)

    def is_faint(self, t: Array) -> Array:
        return jnp.zeros_like(t, bool)

    def scale(self, t: Array) -> Any:
        return jnp.maximum(t, 1)

    def density(self, t: Array, damping: Any = 0.0) -> Array:
        return jnp.ones(t.shape)

    def damping(self, t: Array) -> Array:
        return jnp.zeros_like(t)

    def log_most(self, t: Array, radius: Array) -> Any:
        return 0.0

    def log_held(self, t: Array, width: Array) -> Array:
        return jnp.log(width)


def _on_both_sides(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: a if a.shape[-1] == 1 else jnp.concatenate([a, a], -1), tree)
