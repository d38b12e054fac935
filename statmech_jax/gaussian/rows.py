"""The integrand and its derivatives at the nodes of a panel.

A *row* is one entry of the integrand or of a derivative in the closed-over values, and its *depth*
is how often it is differentiated in those. The outputs themselves come first. The *order* counts
derivatives in x or in the mean, and the deeper rows need the lower orders only.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.batches import in_lanes, total
from statmech_jax._jax.programs import simplified
from statmech_jax._jax.quotients import with_far_quotients
from statmech_jax.gaussian import normal
from statmech_jax.gaussian.breaks import Break, displacement
from statmech_jax.gaussian.damping import Damped, damped
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.legendre import SIDES, gauss
from statmech_jax.gaussian.moments import Moments, Wanted, by_closed
from statmech_jax.gaussian.rays import Rays
from statmech_jax.gaussian.switches import SHARP

_ByOrder = list[list[Array]]  # for each order, pieces with the nodes first, rows, and then lanes


class Values(NamedTuple):
    """What the rows give on one panel.

    Attributes:
        derivatives: Those in x, at the nodes.
        swept: Leibniz's term, with one node, or nothing if no break moves. It is the integral with
            He_k over what the break sweeps, where one side's formula replaces the other's.
    """

    derivatives: _ByOrder
    swept: _ByOrder


@dataclass(frozen=True)
class Rows:
    """Those of the moments that are `wanted`. A ray that `is_flat` may reach a heavy tail."""

    f: Integrand
    wanted: Wanted
    is_flat: bool = False

    @property
    def top(self) -> int:
        """The highest order."""
        return self.wanted.orders[0]

    @property
    def size(self) -> int:
        """The length of the live vector."""
        return sum(self.f.program.example[i].size for i in self.wanted.live)

    @property
    def may_tie(self) -> bool:
        """Whether two switches could flip at one place and move apart."""
        return self._moves and len(self.f.is_stairs) > 1

    @cached_property
    def depths(self) -> np.ndarray:
        """That of each row, as a column."""
        return np.repeat(np.arange(len(self._shapes)), [*map(math.prod, self._shapes)])[:, None]

    def of_outputs(self, rows: Array) -> Array:
        """For each row, the entry of its output."""
        outputs = rows[: self.f.outputs]
        each = [jnp.repeat(outputs, math.prod(shape[1:]), axis=0) for shape in self._shapes]
        return outputs if self.f.outputs == 1 else jnp.concatenate(each)

    def count(self, order: int) -> int:
        """How many rows need this order."""
        return sum(map(math.prod, self._shapes[: self._depths_with(order)]))

    def tensors(self, rows: list[Array]) -> Moments:
        """The moments, from their rows of each order."""
        ends = np.cumsum([0, *map(math.prod, self._shapes)])

        def tensor(n: int, k: int) -> Array:
            part = rows[k][ends[n] : ends[n + 1]]
            return part.reshape(*self._shapes[n], *[1] * k, part.shape[-1])

        orders = enumerate(self.wanted.orders)
        return [[tensor(n, k) for k in range(order + 1)] for n, order in orders]

    @cached_property
    def damped(self) -> Damped | None:
        """The integrand's form for places far out, if it has exponentials that could overflow."""
        return damped(self.f.program)

    def at(self, rays: Rays, x: Array, damping: Array, t: Array, behind: Break) -> Values:
        """The values at the nodes x, times exp(-damping), of a panel that has a break at t."""

        def of_outputs(closed: Closed) -> Values:
            if self._moves:
                return self._with_swept(replace(rays, closed=closed), x, damping, t, behind)
            return Values(self._towers(x, damping, closed), [])

        def needed(depth: int, values: Values) -> Values:
            return Values(*(part[: self.wanted.orders[depth] + 1] for part in values))

        outputs = simplified(of_outputs, rays.closed)
        found = by_closed(outputs, self.wanted, rays.closed, needed, axis=2)

        def joined(by_depth: tuple[_ByOrder, ...]) -> _ByOrder:
            flat = lambda piece: piece.reshape(len(piece), -1, len(t))
            return [
                [flat(piece) for each in by_depth[: self._depths_with(k)] for piece in each[k]]
                for k in range(len(by_depth[0]))
            ]

        return Values(*map(joined, zip(*found, strict=True)))

    def _with_swept(self, rays: Rays, x: Array, damping: Array, t: Array, behind: Break) -> Values:
        """The strip has no width, so a rule that is exact to the depth gives its derivatives."""
        depth = len(self.wanted.orders) - 1
        nodes, weights = (a[:, None] for a in gauss(max(1, math.ceil(depth / 2))))
        beside = rays.at(t) + rays.sd * behind.margin * SIDES[:, None]
        moved = in_lanes(partial(displacement, self.f, depth), beside[0], behind.cause, rays.closed)
        extra = jnp.concatenate([side + moved * nodes for side in beside])
        found = self._towers(jnp.vstack([x, extra]), jnp.vstack([damping, 0 * extra]), rays.closed)
        drops = [jnp.subtract(*jnp.split(piece[len(x) :], 2)) for piece in found[0]]
        z = rays.side * t + moved / rays.sd * nodes
        # Where floats do not resolve the density, the margin alone would pass for a huge jump.
        weights = moved / rays.sd * weights * rays.density(z) / jnp.maximum(behind.margin, 1)
        integral = lambda drop, he: total(drop * (weights * he)[:, None])[None]
        swept = [[integral(drop, he) for drop in drops] for he in normal.polynomials(z, self.top)]
        return Values(jax.tree.map(lambda piece: piece[: len(x)], found), swept)

    @cached_property
    def _towers(self) -> Callable[[Array, Array, Closed], _ByOrder]:
        """The outputs times exp(-damping), and their derivatives in x."""
        plain = partial(with_far_quotients, self.f.program) if self.is_flat else self.f.program

        def tower(order: int, x: Array, damping: Array, closed: Closed) -> _ByOrder:
            if not order:
                given = [*closed, x]
                return [self.damped(given, damping) if self.damped else plain(*given)]
            lower = lambda x: tower(order - 1, x, damping, closed)
            values, slopes = jax.jvp(lower, (x,), (jnp.ones_like(x),))
            return [*values, slopes[-1]]

        *closed, x = self.f.program.example
        at_a_node = simplified(partial(tower, self.top), x, x, tuple(closed))
        return jax.vmap(partial(in_lanes, at_a_node), (0, 0, None))

    def _depths_with(self, order: int) -> int:
        return sum(highest >= order for highest in self.wanted.orders)

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [(self.f.outputs, *(self.size,) * n) for n in range(len(self.wanted.orders))]

    @cached_property
    def _moves(self) -> bool:
        return not self.f.movers(*SHARP).isdisjoint(self.wanted.live)
