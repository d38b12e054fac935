"""The averages when only c1 and cK are in play: one integral (Eqs. 17-19 and 50-53).

In units of squared distance a negative output costs θ = 4x, and the wrong parity B = 4x|μ|. A unit
with field t gains y = t|t| + θ by being positive. The parity is mended, if that costs less than B,
by the unit of least |y|, the pivot. The integral runs over the pivot's field t, from -√θ to the
point where y = B; the field -ρ has the opposite y.
"""

import math
from functools import cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf, erfc

from statmech_jax.extend import declare_average, preserve_custom_jvp
from statmech_jax.perceptrons.quadrature import divided, legendre
from statmech_jax.perceptrons.states import HUGE, Orders

FAR = 9.0  # no field lies beyond this, in float64
_ROOT2, _ROOT2PI = math.sqrt(2), math.sqrt(2 * math.pi)


class Thresholds(NamedTuple):
    """The point (x, μ), in coordinates in which everything is smooth.

    Attributes:
        r: √θ. Without the parity term, the fields in (-r, 0) are made positive.
        b: The upper limit of the pivot's field: b|b| = B - θ.
        s: The sign of μ.
    """

    r: Array
    b: Array
    s: Array


def signed_root(y: Array) -> Array:
    """sgn(y) √|y|. At 0 its slope is 5e29, since an infinite one would turn other slopes to NaN."""
    sign = jnp.where(y < 0, -1.0, 1.0)
    return sign * jnp.sqrt(sign * y + 1e-60)


def thresholds(x: Array, mu: Array) -> Thresholds:
    """The coordinates of x ≥ 0 and μ, either of which may be infinite."""
    s = jnp.where(mu < 0, -1.0, 1.0)  # s * mu keeps the slope at 0, which abs would lose
    r = 2 * signed_root(jnp.minimum(x, HUGE))
    b = r * signed_root(jnp.minimum(s * mu, HUGE) - 1)
    return Thresholds(jnp.where(r > FAR, FAR, r), jnp.where(abs(b) > FAR, FAR * jnp.sign(b), b), s)


class Counts(NamedTuple):
    """Sums over the outputs of some units. No term is negative, so tiny sums keep their digits.

    Attributes:
        even: The probability of an even count n of negative outputs.
        odd: That of an odd count.
        paired: The mean of n rounded down to even, which is the slack of Eq. 14.
    """

    even: Any
    odd: Any
    paired: Any

    def join(self, other: "Counts") -> "Counts":
        """The sums for two independent groups of units together."""
        both_odd = self.odd * other.odd
        paired = self.paired * (other.even + other.odd) + other.paired * (self.even + self.odd)
        odd = self.even * other.odd + self.odd * other.even
        return Counts(self.even * other.even + both_odd, odd, paired + 2 * both_odd)

    def times(self, k: int) -> "Counts":
        """The sums for k such groups."""
        if k <= 1:
            return self if k else Counts(1.0, 0.0, 0.0)
        doubled = self.join(self).times(k // 2)
        return doubled.join(self) if k % 2 else doubled


@cache
def _rules(K: int) -> np.ndarray:
    """Gauss-Legendre rules on [0, 1] for `_nodes`, by probe, nodes or weights, and node."""
    rules = legendre(32 if K <= 5 else 64)
    return np.pad(np.tile(rules, 3), ((0, 0), (0, 0), (0, 2)))


def _nodes(K: int, r: Array, b: Array, rule: Array) -> tuple[Array, Array]:
    """Nodes and weights from -r to b, in three panels, and then -r and b with no weight."""
    from scipy.special import ndtri

    # The pivot is the least of K, so it stays below where one unit's S falls to `rare`.
    rare = math.exp(-40 / K)
    reach = -ndtri(rare / 2)
    if rare > 0.5:
        level = jnp.maximum(erf(jax.lax.stop_gradient(r) / _ROOT2) + 2 * rare - 2, -1.0)
        reach = jnp.minimum(reach, -_ROOT2 * jax.lax.erf_inv(level))
    top = jnp.minimum(b, reach)
    length, near = jnp.where(top < 0, top, 0.0) + r, jnp.where(top < 0, 0.0, top) / 8
    # Geometric nodes beside 0 keep clear of the branch point of ρ at t = i√(2θ).
    scale = _ROOT2 * r + 1e-6 * near
    span = jnp.log1p(2 * near / scale)
    (nodes, weights), panel = (
        rule,
        np.arange(3).repeat([rule.shape[1] // 3] * 2 + [rule.shape[1] // 3 + 2]),
    )
    pick = lambda *values: jnp.where(panel == 0, values[0], jnp.where(panel == 1, *values[1:]))
    grown = jnp.expm1(span * nodes)
    t = pick(length * nodes - r, scale * grown / 2, near + 7 * near * nodes)
    end = np.arange(len(panel)) - len(panel)
    t = jnp.where(end == -2, -r, jnp.where(end == -1, b, t))
    return t, weights * pick(length, scale * span * (grown + 1) / 2, 7 * near)


def _mass(t: Array, width: Array, density: Array, difference: Array) -> Array:
    """`difference` = H(t) - H(t + width), with its digits restored where the width is small."""
    a, w = t * width, width * width
    series = 1 - w / 6 + a * (w / 8 - 0.5 + a * (1 / 6 - a / 24))
    return jnp.where(width < 3e-4, density * width * series, difference)


def _second_moment(r: Array) -> Array:
    """The integral of t² Dt from -r to 0."""
    square = r * r
    series = square / 3 * (1 + square / 5 * (1 + square / 7 * (1 + square / 9 * (1 + square / 11))))
    edge = r * jnp.exp(-square / 2) / _ROOT2PI
    return jnp.where(r < 0.1, edge * series, erf(r / _ROOT2) / 2 - edge)


def _integrands(
    K: int, middle: Orders, s: Array, t: Array, P: Array, up: Array, *moving: Array
) -> list[Array]:
    """The shares of a pivot at t or -ρ in the distance, the slack and the middle correlations."""
    rho, down, Q, D = moving
    others, S = Counts(P, Q, 0.0).times(K - 1), P + Q
    # The other units' parity says whether a pivot at t, or one at -ρ, has to move.
    turns = jnp.where(s > 0, others.even, others.odd), jnp.where(s > 0, others.odd, others.even)
    moments = (
        (K - m) * D**m * S ** (K - m - 1) - m * s * S ** (m - 1) * D ** (K - m) for m in middle
    )
    return [
        K * (up * t * abs(t) * turns[0] + down * rho * rho * turns[1]),
        K * (up + down) * (others.paired + (1 - s) * others.odd),
        *((up + down) * moment for moment in moments),
    ]


def _closed(K: int, middle: Orders, s: Array, P: Array, Q: Array, D: Array, within: Array) -> Any:
    """The shares of the patterns without a pivot, in all the averages but the distance."""
    unmended, S = Counts(P, Q, 0.0).times(K), P + Q
    mended = within * divided(1.0, S, K)
    return [
        unmended.paired + jnp.zeros(()),
        *(D**m * S ** (K - m) for m in middle),
        D**K - s * mended,
        unmended.even + (1 - s) / 2 * mended,
        unmended.odd + (1 + s) / 2 * mended,
    ]


@partial(jax.jit, static_argnums=(0, 1))
def _with_slopes(K: int, middle: Orders, r: Array, b: Array, s: Array, rule: Array) -> Any:
    """The averages, and their slopes in r and in b.

    The slopes are taken at fixed nodes. At |μ| = 1 the infinite slope of b would magnify the
    rounding of moving ones.
    """
    t, dt = _nodes(K, r, b, rule)
    size = abs(t)
    rho = jnp.sqrt(2 * r * r + t * size)
    beyond, Q = erfc(size / _ROOT2) / 2, erfc(rho / _ROOT2) / 2
    up, edge = (jnp.exp(-jnp.square(z / _ROOT2)) / _ROOT2PI for z in (size, rho))
    # A unit with a larger |y| than the pivot's is positive with probability P, negative with Q.
    P, down, rho_r = jnp.where(t < 0, 1 - beyond, beyond), edge * size / rho, 2 * r / rho
    D = _mass(t, jnp.where(t < 0, rho + size, 2 * r * r / (rho + size)), up, P - Q)
    moves = rho_r, -down * (2 * r + rho_r / rho), -edge * rho_r, edge * rho_r
    inner, inner_r = jax.jvp(partial(_integrands, K, middle, s, t, P, up), (rho, down, Q, D), moves)

    width = jnp.where(b < 0, 2 * (r - b) * (r + b) / (rho[-1] + abs(b)), rho[-1] + b)
    within = _mass(-b, width, up[-1], jnp.where(b < 0, beyond[-1], 1 - beyond[-1]) - Q[-1])
    outer, change = jax.linearize(partial(_closed, K, middle, s), P[-1], Q[-1], D[-1], within)
    u, d, e = up[-1], down[-1], moves[-1][-1]
    spare = 2 * r * r / (rho[-1] + abs(b))
    excess = jnp.where(b < 0, d - u, u * (jnp.expm1(-r * r) * b - spare) / rho[-1])  # d - u
    moment, moment_r = _second_moment(r), r * r * up[-2]
    closed = (
        [K * moment, *outer],
        [K * moment_r, *change(0 * e, -e, e, e)],
        [0 * u, *change(-u, -d, excess, u + d)],
    )
    integrals = (
        [jnp.sum(dt * f) for f in inner],
        [jnp.sum(dt * f_r) + f[-2] for f, f_r in zip(inner, inner_r, strict=True)],
        [f[-1] for f in inner],
    )
    return [
        [a + b for a, b in zip_longest(*parts, fillvalue=0.0)]
        for parts in zip(closed, integrals, strict=True)
    ]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _recall(K: int, middle: Orders, slopes: bool, at: Thresholds, rule: Array, known: Any) -> Any:
    """The averages or their slopes, as functions of `at`, from what one pass has found."""
    return known[1:] if slopes else known[0]


@cache
def _recalled(K: int, middle: Orders, slopes: bool) -> Any:
    return preserve_custom_jvp(partial(_recall, K, middle, slopes))


@_recall.defjvp
def _recall_jvp(K: int, middle: Orders, slopes: bool, primals: Any, tangents: Any) -> Any:
    (at, rule, _), (dr, db, _) = primals, tangents[0]
    if slopes:
        again = lambda r, b: _with_slopes(K, middle, r, b, at.s, rule)[1:]
        change = jax.jvp(again, (at.r, at.b), (dr, db))[1]
    else:
        change = [
            p * dr + q * db for p, q in zip(*_recalled(K, middle, True)(*primals), strict=True)
        ]
    return _recalled(K, middle, slopes)(*primals), change


def declare(K: int) -> Any:
    """Declare the integral to the solver, and get the probe that it asks for."""
    return declare_average(cost=_rules(K).shape[-1]).probe


def averages(K: int, orders: Orders, at: Thresholds, probe: Any) -> dict[str, Array]:
    """The correlations of `orders` and of K, and more, each to its own relative accuracy.

    Returns:
        Beside c1 … : `distance`, the mean squared move of a pattern; `slack`, that of Eq. 14
        halved; and `even` and `odd`, which are (1 ± cK)/2.
    """
    middle, rule = tuple(m for m in orders if m < K), jnp.where(probe == 0, *_rules(K))
    known = _with_slopes(K, middle, *jax.lax.stop_gradient(at), rule)
    names = ("distance", "slack", *(f"c{m}" for m in middle), f"c{K}", "even", "odd")
    return dict(zip(names, _recalled(K, middle, False)(at, rule, known), strict=True))
