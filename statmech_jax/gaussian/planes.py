"""The average of a function whose kinks and jumps lie on planes, by nested Gauss–Legendre panels.

Along the innermost axis the panels end on the planes, along the next where two planes meet, and
along a third where three do. The axes are turned so that each crosses these at a good angle. The
ends move with closed-over values, so plain differentiation gives the boundary terms.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.legendre import NODES, WEIGHTS
from statmech_jax.gaussian.normal import REACH, density
from statmech_jax.gaussian.switches import Kind
from statmech_jax.gaussian.ties import nudged
from statmech_jax.gaussian.widening import Weighted

# In standard deviations: a rule, its probe, the next rule.
_WIDTHS = np.array([4.3, 3.2, 2.0, 1.5, 0.8, 0.55])
_RADII = np.array([8.5, 9.0, 9.0, 9.5, 9.5, 10.0])
SPACINGS = _WIDTHS * np.diff(NODES).max()
_FINER, _FURTHER = 0.6, 3.0  # for the polynomials of high degree that undo a widening
_ROOM = {2: 12, 3: 6}  # planes, whose pairs and triples must stay few
_TURNS = 64
_SAME = 1e-12  # between the coefficients of two planes, or the values of a switch and its plane


def has_planes(f: Integrand, dim: int) -> bool:
    """Whether a few switches make all its kinks and jumps, and each is affine in pieces."""
    return not f.has(Kind.STAIRS, Kind.HIDDEN) and len(f.is_stairs) <= _ROOM[dim] and f.is_straight


def has_tie(f: Integrand, live: tuple[int, ...], normal: Normal, closed: Closed) -> Array:
    """Whether two planes are one, and part with the live values. Panels would follow only one."""

    def are_same(closed: Closed) -> Array:
        planes = _pieces(f, normal.mean, normal.root, closed).reshape(-1, len(normal.mean) + 1)
        return _are_same(planes / jnp.linalg.norm(planes[:, 1:], axis=1, keepdims=True))

    values = jnp.concatenate([closed[i] for i in live])
    nudge = _SAME**0.5 * (1 + abs(values)) * np.log(2 + np.arange(len(values)))
    return (are_same(closed) & ~are_same(nudged(closed, live, nudge))).any()


def average_on_panels(
    f: Integrand,
    mean: Array,
    grid: Array,
    function: Weighted,
    root: Array,
    closed: Closed,
    is_widened: Array,
) -> tuple[Array, Array]:
    """A `Cubature`, once the first three arguments are given."""
    dim, is_pieced = len(mean), f.is_pieced
    radius = jnp.asarray(_RADII)[grid] + _FURTHER * is_widened
    width = jnp.asarray(_WIDTHS)[grid] * jnp.where(is_widened, _FINER, 1)
    values = lambda z: f.values(mean + (root * z).sum(axis=1), closed)
    pieces = _pieces(f, mean, root, closed)
    room = min(_ROOM[dim], pieces.shape[1] * (3 if is_pieced else 1))
    planes, unseen = _distinct(pieces.reshape(-1, dim + 1), radius, room)
    turn = _best_turn(lax.stop_gradient(planes))
    ends = _eliminated(planes, turn)

    def at(u: Array) -> tuple[Array, Array]:
        z = (turn * u).sum(axis=1)
        if not is_pieced:
            return function(z, True), jnp.zeros(())
        # Every cell has nodes, so a piece that no sample met shows here.
        terms = pieces * jnp.append(1, z)
        slack = _SAME * (jnp.abs(terms).sum(axis=-1) + jnp.abs(mean).max() * _SAME**0.25)
        is_known = (jnp.abs(terms.sum(axis=-1) - values(z)) <= slack).any(axis=0).all()
        return function(z, True), 1.0 - is_known

    def given(*known: Array) -> tuple[Array, Array]:
        if len(known) == dim:
            return at(jnp.stack(known))
        rows, outer = ends[len(known)], jnp.stack([1.0, *known])
        reach = jnp.sqrt(jnp.maximum(radius**2 - lax.stop_gradient(outer[1:] ** 2).sum(), 1))
        crosses = rows[:, -1] != 0
        places = -(rows[:, :-1] * outer).sum(axis=1) / jnp.where(crosses, rows[:, -1], 1)
        places = jnp.where(crosses & (jnp.abs(places) < reach), places, reach)
        edges = jnp.concatenate([-reach[None], jnp.sort(places), reach[None]])
        return _between(partial(given, *known), edges, width)

    total, unknown = given()
    return total, unknown + unseen


def _between(function: Callable[[Array], tuple], edges: Array, width: Array) -> tuple:
    """The integral with the normal density, on equal panels between each two edges."""
    lengths = jnp.diff(edges)
    count = jnp.nan_to_num(jnp.ceil(lax.stop_gradient(lengths) / width)).astype(jnp.int32)
    stops = jnp.cumsum(count)

    @jax.jit
    def panel(i: Array) -> tuple:
        here = (stops - count <= i) & (i < stops)
        of = lambda a: jnp.where(here, a, 0).sum()
        size = of(lengths) / jnp.maximum(of(count), 1)
        u = of(edges[:-1]) + size * (i - of(stops - count) + NODES)
        weights = size * WEIGHTS * density(u)
        return jax.tree.map(lambda v: (v * weights).sum(axis=-1), jax.vmap(function, 0, -1)(u))

    zero = jax.tree.map(jnp.zeros_like, panel.eval_shape(stops[0]))
    return lax.fori_loop(0, stops[-1], lambda i, s: jax.tree.map(jnp.add, s, panel(i)), zero)


def _pieces(f: Integrand, mean: Array, root: Array, closed: Closed) -> Array:
    """At each sample and for each switch, the coefficients of 1 and of z in its piece there."""
    twice = lambda z: (f.values(mean + (root * z).sum(axis=1), closed),) * 2

    def tangent_planes(z: Array) -> Array:
        slopes, value = jax.jacfwd(twice, has_aux=True)(z)
        return jnp.concatenate([(value - (slopes * z).sum(axis=1))[:, None], slopes], axis=1)

    return jax.vmap(tangent_planes)(jnp.asarray(_samples(len(mean))[: None if f.is_pieced else 1]))


def _are_same(planes: Array) -> Array:
    """For each pair of planes with unit normals."""
    gap = lambda sign: jnp.abs(planes[:, None] + sign * planes).max(axis=-1)
    return jnp.minimum(gap(1), gap(-1)) < _SAME


def _distinct(planes: Array, radius: Array, room: int) -> tuple[Array, Array]:
    """One of each plane that cuts the ball, with a unit normal, then zeros.

    The second result is about the probability beyond the planes that are left out.
    """
    norms = jnp.sqrt(lax.stop_gradient(planes[:, 1:] ** 2).sum(axis=1))
    distance = jnp.abs(lax.stop_gradient(planes[:, 0])) / norms
    cuts = distance < radius
    # Planes that cut the ball may still meet outside it, and enclose all the weight there.
    unseen = jnp.where(distance < REACH, density(jnp.where(cuts, REACH, distance)), 0).max()
    planes = jnp.where(cuts[:, None], planes / jnp.where(cuts, norms, 1)[:, None], 0)
    cuts &= ~jnp.tril(_are_same(planes), -1).any(axis=1)
    chosen = cuts & (jnp.cumsum(cuts) == 1 + np.arange(room)[:, None])
    return jnp.where(chosen[..., None], planes, 0).sum(axis=1), jnp.where(
        cuts.sum() > room, jnp.inf, unseen
    )


def _eliminated(planes: Array, turn: Array) -> list[Array]:
    """For each turned axis, the equations of its panels' ends, in it and those outside it."""
    planes = jnp.concatenate([planes[:, :1], (planes[:, 1:, None] * turn).sum(axis=1)], axis=1)
    meet = lambda a, b: a[:, :-1] * b[:, -1:] - b[:, :-1] * a[:, -1:]
    among = lambda n: np.array([*combinations(range(len(planes)), n)], int).reshape(-1, n).T
    ends = [meet(*planes[among(2)]), planes]
    if len(turn) == 3:
        first, second, third = planes[among(3)]
        ends.insert(0, meet(meet(first, second), meet(first, third)))
    return ends


def _best_turn(planes: Array) -> Array:
    """The rotation whose axes cross the ends of their panels at the best angle."""

    def least_cosine(turn: Array) -> Array:
        rows = _eliminated(planes, turn)[1:]
        cosines = jnp.concatenate([r[:, -1] ** 2 / (r[:, 1:] ** 2).sum(axis=1) for r in rows])
        return jnp.where(jnp.isnan(cosines), 1, cosines).min()

    turns = jnp.asarray(_turns(planes.shape[1] - 1))
    return turns[jax.vmap(least_cosine)(turns).argmax()]


@cache
def _turns(dim: int) -> np.ndarray:
    return np.linalg.qr(np.random.RandomState(dim).standard_normal((_TURNS, dim, dim)))[0]


@cache
def _samples(dim: int) -> np.ndarray:
    """Points at which to meet the pieces of a switch: near the centre, and toward all sides."""
    corners = (np.indices((2,) * dim).reshape(dim, -1).T * 2 - 1) / math.sqrt(dim)
    sides = np.concatenate([np.eye(dim), -np.eye(dim)])
    tilt = _turns(dim)[0, 0] / 10  # off the planes of symmetry
    return np.concatenate([[0 * tilt], _RADII[0] * sides, 1.5 * corners]) + tilt
