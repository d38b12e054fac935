"""The sums over one panel, for all moments at once, with the terms of a break at its start."""

import math
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.batches import total
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian import normal
from statmech_jax.gaussian.accuracy import ORDER
from statmech_jax.gaussian.legendre import PanelRule
from statmech_jax.gaussian.panels import Front, Panel
from statmech_jax.gaussian.rays import Rays
from statmech_jax.gaussian.rows import Rows
from statmech_jax.gaussian.switches import SHARP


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

    @staticmethod
    def zeros(rows: Rows, lanes: int) -> "Sums":
        """Those over nothing."""
        each = [jnp.zeros((rows.count(k), lanes)) for k in range(rows.top + 1)]
        return Sums(jnp.zeros(lanes), each[0], each, each[1:])


def sum_panel(rows: Rows, rays: Rays, front: Front, panel: Panel) -> tuple[Sums, Array, Array]:
    """The sums over a panel; and for each row its null rules, and its last node's term."""
    t, margin, width, f = front.t, front.behind.margin, panel.width, rows.f
    rule = PanelRule.of(max(rows.top, 1), f.may_jump, rows.top > 0 and f.has(*SHARP))
    places = t + width * rule.widths[:, None] + margin * rule.margins[:, None]
    if f.may_jump:
        places -= panel.ahead.margin * (rule.widths == 1)[:, None]
    far = rays.damping(places) if rows.damped else jnp.zeros_like(places)
    values = rows.at(rays, rays.at(places), far, t, front.behind)
    density = jnp.where(rule.is_beside[:, None], 1, rays.density(places, far))
    # An edge may lie on a singularity, and so may a node of a sliver around one.
    is_on_an_edge = np.arange(len(places))[:, None] >= ORDER
    may_be_pole = (is_on_an_edge | (width <= 64 * rays.resolution(t)))[:, None]

    def products(pieces: list[Array], *matrices: np.ndarray) -> list[Array]:
        """XLA vectorises a product of matrices, but neither a sum nor what is joined first."""
        terms = (jnp.where(may_be_pole & ~jnp.isfinite(a), 0, a * density[:, None]) for a in pieces)
        found = jnp.concatenate([jnp.tensordot(np.vstack(matrices), a, 1) for a in terms], axis=1)
        return jnp.split(found, np.cumsum([*map(len, matrices[:-1])]))

    plain, *higher = values.derivatives
    powers, (last,), nulls, sides = products(plain, rule.powers, rule.last, rule.nulls, rule.sides)
    of_higher = [products(pieces, rule.powers[:1], rule.sides) for pieces in higher]
    direct = [width * integral for (integral,), _ in of_higher]
    # Hermite's polynomials about the centre of the panel, by their addition formula.
    he, half = normal.polynomials(rays.side * (t + width / 2), rows.top), rays.side * width / 2
    term = lambda k, j: math.comb(k, j) * he[k - j] * half**j * powers[j, : rows.count(k)]
    by_parts = [width * total(term(k, j) for j in range(k + 1)) for k in range(rows.top + 1)]

    # A break at the mean lies behind both rays.
    counted = lambda term: jnp.where(margin > 0, jnp.where(t == 0, 0.5, 1) * term, 0)
    if len(sides):
        deltas = _deltas([sides, *(own for _, own in of_higher)], rays, t, margin)
        direct = [a + counted(b) for a, b in zip(direct, deltas, strict=True)]
    for k, pieces in enumerate(values.swept):
        swept = counted(jnp.concatenate([piece[0] for piece in pieces]))
        by_parts[k] += swept
        if k:
            direct[k - 1] += over_power(swept, rays.sd, k)
    weight = width * jnp.tensordot(rule.powers[0], jnp.where(far > 0, 0, density), 1)
    null = width * total(abs(nulls))
    mass = width * total(abs(powers[:2])) + null
    return Sums(weight, mass, by_parts, direct), null, abs(last)


def over_power(value: Array, sd: Array, k: int) -> Array:
    """value/sd^k, which is 0 with the value even if the power underflows."""
    return jnp.where(value == 0, 0, value / sd**k)


def _deltas(sides: list[Array], rays: Rays, t: Array, margin: Array) -> list[Array]:
    """What a break adds to each order from 1 on, from the derivatives on its two sides.

    A jump in one of them is a delta function in the next, and its derivatives in the later ones.
    """

    def jump(value: Array, slope: Array) -> Array:
        before, after = value[:, : slope.shape[1]]
        noise = 4 * rays.sd * margin * total(abs(slope)) + 4 * EPS * (abs(before) + abs(after))
        return jnp.where(abs(after - before) > noise, after - before, 0) * weight

    weight = rays.side * rays.density(t)
    jumps = [jump(*pair) for pair in pairwise(sides)]
    he = normal.polynomials(rays.side * t, len(jumps) - 1)
    term = lambda k, j: over_power(jumps[j][: len(jumps[k])] * he[k - j], rays.sd, k - j + 1)
    return [total(term(k, j) for j in range(k + 1)) for k in range(len(jumps))]
