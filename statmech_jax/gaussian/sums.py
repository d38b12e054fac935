"""The sums over one panel, for all moments at once, with the terms of a break at its start.

A *row* is one entry of the integrand or of a derivative in the closed-over values. The outputs
themselves come first.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

from statmech_jax._jax.batches import in_lanes
from statmech_jax._jax.programs import simplified
from statmech_jax.bounds.interpreter import Gap
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian import normal
from statmech_jax.gaussian.accuracy import ORDER
from statmech_jax.gaussian.breaks import displacement
from statmech_jax.gaussian.damping import Damped, damped
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.moments import Moments, Wanted, by_closed
from statmech_jax.gaussian.panels import Front, Panel
from statmech_jax.gaussian.rays import Rays
from statmech_jax.gaussian.switches import SHARP, Kind

_UNDAMPED = 12.5  # up to here a function is taken as written
_SIDES = np.array([-1.0, 1.0])


def gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The Gauss–Legendre nodes and weights on (0, 1)."""
    nodes, weights = legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


NODES, WEIGHTS = gauss(ORDER)


class Sums(NamedTuple):
    """Integrals with the density.

    Attributes:
        weight: Of 1.
        mass: About that of the modulus of each row.
        by_parts: For each order k in the mean from 0 on, of the rows that need it, times He_k.
        direct: For each from 1 on, of their k-th derivatives in x, with the delta functions.
    """

    weight: Array
    mass: Array
    by_parts: list[Array]
    direct: list[Array]


@dataclass(frozen=True)
class PanelSums:
    """How the moments that are `wanted` are summed."""

    f: Integrand
    wanted: Wanted

    @property
    def may_jump(self) -> bool:
        """Whether a jump may lie away from any break, and so between an edge and its node."""
        return self.f.has(Kind.HIDDEN) or bool(self.f.enclosure.gaps - {Gap.POLE})

    @property
    def is_strict(self) -> bool:
        """Whether the null rules are all that is known of the error."""
        return self.may_jump or bool(self.f.enclosure.gaps)

    @cached_property
    def depth_of(self) -> np.ndarray:
        """For each row, how often it is differentiated, as a column."""
        return np.repeat(np.arange(len(self._shapes)), [*map(math.prod, self._shapes)])[:, None]

    def of_outputs(self, rows: Array) -> Array:
        """For each row, the entry of its output."""
        outputs = rows[: self.f.outputs]
        each = [jnp.repeat(outputs, math.prod(shape[1:]), axis=0) for shape in self._shapes]
        return outputs if self.f.outputs == 1 else jnp.concatenate(each)

    def zeros(self, count: int) -> Sums:
        """Those over nothing."""
        rows = lambda k: sum(map(math.prod, self._shapes[: self._depths(k)]))
        each = [jnp.zeros((rows(k), count)) for k in range(self._top + 1)]
        return Sums(jnp.zeros(count), each[0], each, each[1:])

    def tensors(self, rows: list[Array]) -> Moments:
        """The moments, from their rows of each order."""
        ends = np.cumsum([0, *map(math.prod, self._shapes)])

        def tensor(n: int, k: int) -> Array:
            part = rows[k][ends[n] : ends[n + 1]]
            return part.reshape(*self._shapes[n], *[1] * k, part.shape[-1])

        orders = enumerate(self.wanted.orders)
        return [[tensor(n, k) for k in range(order + 1)] for n, order in orders]

    def on(self, rays: Rays, front: Front, panel: Panel) -> tuple[Sums, Array, Array]:
        """The sums over a panel; and for each row its null rules, and its last node's term."""
        t, margin, width, rule = front.t, front.behind.margin, panel.width, self._rule
        places = t + width * rule.widths[:, None] + margin * rule.margins[:, None]
        if self.may_jump:
            places -= panel.ahead.margin * (rule.widths == 1)[:, None]
        far = places**2 / 2 * (places > _UNDAMPED) if self._damped else jnp.zeros_like(places)
        values, swept = self._values(rays, front, rays.at(places), far)
        density = jnp.where(rule.is_beside[:, None], 1, normal.density(places, far))
        # On a singularity a node may meet it exactly.
        may_be_pole = (width <= 64 * rays.resolution(t)) | (np.arange(len(places)) >= ORDER)[
            :, None
        ]

        def product(matrix: np.ndarray, pieces: list[Array]) -> Array:
            """XLA vectorises a product of matrices, but neither a sum nor what is joined first."""
            found = []
            for piece in (a.reshape(len(a), -1, len(t)) for a in pieces):
                is_void = may_be_pole[:, None] & ~jnp.isfinite(piece)
                terms = jnp.where(is_void, 0, piece * density[:, None])
                found.append(jnp.tensordot(matrix, terms, 1))
            return jnp.concatenate(found, axis=1)

        matrices = rule.powers, rule.last, rule.nulls, rule.sides
        plain = product(np.vstack(matrices), values[0])
        powers, (last,), nulls, _ = jnp.split(plain, np.cumsum([*map(len, matrices[:-1])]))
        higher = [product(np.vstack([rule.powers[:1], rule.sides]), v) for v in values[1:]]
        # Hermite's polynomials about the centre of the panel, by their addition formula.
        he, half = normal.polynomials(rays.side * (t + width / 2), self._top), rays.side * width / 2
        term = lambda k, j, rows: math.comb(k, j) * he[k - j] * half**j * powers[j, :rows]
        by_parts = [
            width * _total(term(k, j, a.shape[1]) for j in range(k + 1))
            for k, a in enumerate([plain, *higher])
        ]
        direct = [width * a[0] for a in higher]

        # A break at the mean lies behind both rays.
        counted = lambda term: jnp.where(margin > 0, jnp.where(t == 0, 0.5, 1) * term, 0)
        if len(rule.sides):
            deltas = _deltas([a[-2:] for a in (plain, *higher)], rays, t, margin)
            direct = [a + counted(b) for a, b in zip(direct, deltas, strict=True)]
        for k, strip in enumerate(map(counted, swept)):
            by_parts[k] += strip
            if k:
                direct[k - 1] += over_power(strip, rays.sd, k)
        weight = width * jnp.tensordot(rule.powers[0], jnp.where(far > 0, 0, density), 1)
        mass, null = (width * _total(abs(parts)) for parts in (powers[:2], nulls))
        return Sums(weight, mass + null, by_parts, direct), null, abs(last)

    def _values(
        self, rays: Rays, front: Front, x: Array, damping: Array
    ) -> tuple[list[list[Array]], list[Array]]:
        """For each order, the derivatives in x as pieces with the nodes first, and Leibniz's term.

        That is the integral over what a break sweeps as it moves, where one side's formula
        replaces the other's.
        """
        orders, depth = self.wanted.orders, len(self.wanted.orders) - 1
        nodes, weights = (a[:, None] for a in gauss(max(1, math.ceil(depth / 2))))
        towers = jax.vmap(partial(in_lanes, self._tower), (0, 0, None))

        def at_nodes(closed: Closed) -> tuple[list[list[Array]], list[list[Array]]]:
            if not self._moves:
                return towers(x, damping, closed), []
            beside = rays.at(front.t) + rays.sd * front.behind.margin * _SIDES[:, None]
            move = partial(displacement, self.f, depth)
            moved = in_lanes(move, beside[0], front.behind.cause, closed)
            extra = jnp.concatenate([side + moved * nodes for side in beside])
            found = towers(jnp.vstack([x, extra]), jnp.vstack([damping, 0 * extra]), closed)
            drops = [jnp.subtract(*jnp.split(part[len(x) :], 2)) for part in found[0]]
            z = rays.side * front.t + moved / rays.sd * nodes
            strip = moved / rays.sd * weights * normal.density(z)
            strips = [strip * he for he in normal.polynomials(z, self._top)]
            swept = [[_total(drop * strip[:, None])[None] for drop in drops] for strip in strips]
            return jax.tree.map(lambda part: part[: len(x)], found), swept

        needed = lambda n, pair: tuple(each[: orders[n] + 1] for each in pair)
        found = by_closed(simplified(at_nodes, rays.closed), self.wanted, rays.closed, needed, 2)
        pieces = lambda i, k: [piece for each in found[: self._depths(k)] for piece in each[i][k]]
        rows = lambda pieces: jnp.concatenate([a.reshape(-1, x.shape[1]) for a in pieces])
        each = range(self._top + 1)
        return [pieces(0, k) for k in each], [rows(pieces(1, k)) for k in each if self._moves]

    def _depths(self, order: int) -> int:
        """How many derivatives in the closed-over values, from none on, need this order."""
        return sum(highest >= order for highest in self.wanted.orders)

    @cached_property
    def _rule(self) -> "_Rule":
        return _Rule.of(max(self._top, 1), self.may_jump, self._top > 0 and self.f.has(*SHARP))

    @cached_property
    def _tower(self) -> Callable[[Array, Array, Closed], list[list[Array]]]:
        """The outputs times exp(-damping), and their derivatives in x, at one node."""

        def tower(order: int, x: Array, damping: Array, closed: Closed) -> list[list[Array]]:
            if not order:
                damp = self._damped
                return [damp([*closed, x], damping) if damp else self.f.program(*closed, x)]
            lower = lambda x: tower(order - 1, x, damping, closed)
            values, slopes = jax.jvp(lower, (x,), (jnp.ones_like(x),))
            return [*values, slopes[-1]]

        *closed, x = self.f.program.example
        return simplified(partial(tower, self._top), x, x, tuple(closed))

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        size = sum(self.f.program.example[i].size for i in self.wanted.live)
        return [(self.f.outputs, *(size,) * n) for n in range(len(self.wanted.orders))]

    @property
    def _top(self) -> int:
        return self.wanted.orders[0]

    @cached_property
    def _moves(self) -> bool:
        return not self.f.movers(*SHARP).isdisjoint(self.wanted.live)

    @cached_property
    def _damped(self) -> Damped | None:
        return damped(self.f.program)


class _Rule(NamedTuple):
    """The nodes of a panel, and matrices that act on the values there.

    After Gauss's nodes may come its two ends, and then the two sides of the break at its start.

    Attributes:
        widths: The distance of each node from the start, in widths of the panel.
        margins: And in margins of the break.
        powers: The integrals with each power of the distance from the centre, in half-widths.
        last: The value at the outermost node.
        nulls: The two highest Legendre coefficients, and what a jump beside an end could add.
        sides: The values beside the break.
    """

    widths: np.ndarray
    margins: np.ndarray
    powers: np.ndarray
    last: np.ndarray
    nulls: np.ndarray
    sides: np.ndarray

    @staticmethod
    def of(degree: int, has_ends: bool, has_sides: bool) -> "_Rule":
        ends, sides = 2 * has_ends, 2 * has_sides
        unit = np.eye(ORDER + ends + sides)
        inner, u = unit[:ORDER], 2 * NODES - 1
        coefficients = np.linalg.solve(legendre.legvander(u, ORDER - 1), inner)
        misfits = unit[ORDER:][:ends] - legendre.legvander(_SIDES[:ends], ORDER - 1) @ coefficients
        return _Rule(
            widths=np.concatenate([NODES, [0, 1][:ends], [0, 0][:sides]]),
            margins=np.concatenate([0 * NODES, [1, 0][:ends], _SIDES[:sides]]),
            powers=WEIGHTS * u ** np.arange(degree + 1)[:, None] @ inner,
            last=inner[-1:],
            nulls=np.vstack([coefficients[-2:], NODES[0] * misfits]),
            sides=unit[ORDER + ends :],
        )

    @property
    def is_beside(self) -> np.ndarray:
        return self.sides.sum(axis=0) > 0


def _total(terms: Iterable[Array]) -> Array:
    """Their sum, written out, so that XLA vectorises it."""
    return reduce(jnp.add, terms)


def over_power(value: Array, sd: Array, k: int) -> Array:
    """value/sd^k, which is 0 with the value even if the power underflows."""
    return jnp.where(value == 0, 0, value / sd**k)


def _deltas(sides: list[Array], rays: Rays, t: Array, margin: Array) -> list[Array]:
    """What a break adds to each order from 1 on, from the derivatives on its two sides.

    A jump in one of them is a delta function in the next, and its derivatives in the later ones.
    """

    def jump(value: Array, slope: Array) -> Array:
        before, after = value[:, : slope.shape[1]]
        noise = 4 * rays.sd * margin * _total(abs(slope)) + 4 * EPS * (abs(before) + abs(after))
        return (
            jnp.where(abs(after - before) > noise, after - before, 0)
            * rays.side
            * normal.density(t)
        )

    jumps = [jump(*pair) for pair in pairwise(sides)]
    he = normal.polynomials(rays.side * t, len(jumps) - 1)
    return [
        _total(
            over_power(jumps[j][: len(own)] * he[k - j], rays.sd, k - j + 1) for j in range(k + 1)
        )
        for k, own in enumerate(jumps)
    ]
