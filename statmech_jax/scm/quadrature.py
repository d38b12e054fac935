"""The kernel of any activation, by Gauss–Legendre panels that end at its kinks.

The same code runs on NumPy, for an activation that is known at once, and on JAX, for one with
parameters: `xp` is the one or the other.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev, legendre

from statmech_jax.scm.kinks import REACH

_NODES, _WEIGHTS = legendre.leggauss(16)


class Unit(NamedTuple):
    """A function that takes arrays, and the places of its kinks."""

    g: Callable[[Any], Any]
    kinks: Any

    def scaled(self, scale: Any) -> "Unit":
        """x ↦ g(scale·x)."""
        return Unit(lambda x: self.g(scale * x), self.kinks / (scale + (scale == 0) * 1e-100))


class PanelRule(NamedTuple):
    """A size, and one of two rules of that size which share no node.

    Attributes:
        level: Each level halves the panels.
        other: 0 for the rule itself and 1 for the one that it is compared with. It may be traced.
    """

    level: int
    other: Any = 0

    def normal(self, xp: Any, kinks: Any, finer: int = 0) -> tuple[Any, Any]:
        """Nodes and weights of the standard normal along the last axis, split at `kinks`."""
        ends = np.linspace(-1, 1, round(6 * 2 ** (self.level + finer)) + 1)
        # The outermost panels are wider: they matter only where g grows fast.
        ends = 9 * ends + 3 * ends**7 + (0.37 * ends + 0.31) * self.other
        ends = xp.broadcast_to(ends, (*kinks.shape[:-1], len(ends)))
        ends = xp.sort(xp.concatenate([ends, xp.clip(kinks, -REACH, REACH)], axis=-1), axis=-1)
        half = (ends[..., 1:, None] - ends[..., :-1, None]) / 2
        nodes, weights = (np.array(a, ndmin=half.ndim) for a in (_NODES, _WEIGHTS))
        x = ends[..., :-1, None] + half * (1 + nodes)
        weights = half * weights * xp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return x.reshape(*x.shape[:-2], -1), weights.reshape(*x.shape[:-2], -1)


def moments(xp: Any, unit: Unit, rule: PanelRule) -> tuple[Any, Any, Any, Any]:
    """μ0, μ1, μ2 and E g² − μ0² − μ1²."""
    x, w = rule.normal(xp, unit.kinks, finer=2)
    g = unit.g(x)
    mean = w @ g
    slope = w @ (x * (g - mean))
    rest = g - mean - slope * x
    return mean, slope, w @ (rest * (x * x - 1)), w @ rest**2


def correlation(xp: Any, first: Unit, second: Unit, c: Any, rule: PanelRule) -> Any:
    """E first(x) second(y), for standard normal x and y with correlation c."""
    # In x = pu + qv and ±y = pu - qv, with p ≥ q, nothing gets sharper as |c| → 1.
    sign = xp.where(c < 0, -1.0, 1.0)
    p, q = xp.sqrt((1 + sign * c) / 2), xp.sqrt((1 - sign * c) / 2)
    of_x, of_y = first.kinks, sign * second.kinks
    apart = (of_x[:, None] - of_y[None, :]).ravel()
    # At q = 0 the kinks meet nowhere or everywhere, and that place must have no derivative.
    meet = xp.where(q > 0, apart, xp.sign(apart)) / xp.maximum(2 * q, 1e-100)
    v, outer = rule.normal(xp, meet)
    qv = q * v[:, None]
    u, inner = rule.normal(xp, xp.concatenate([of_x[None] - qv, of_y[None] + qv], axis=1) / p)
    return outer @ (inner * first.g(p * u + qv) * second.g(sign * (p * u - qv))).sum(axis=1)


def tabulate(xp: Any, unit: Unit, rule: PanelRule, terms: int) -> Any:
    """The Chebyshev series of remainder(c)/c² in (2/π) asin c.

    Kinks and jumps give the kernel roots of 1 − c², which are smooth in the angle.
    """
    mean, slope, _, _ = moments(xp, unit, rule)
    rest = Unit(lambda x: unit.g(x) - mean - slope * x, unit.kinks)
    at = lambda c: correlation(xp, rest, rest, c, rule) / c**2
    (c, fit), (other_c, other_fit) = _interpolation(terms, 0), _interpolation(terms, 1)
    c, fit = xp.where(rule.other, other_c, c), xp.where(rule.other, other_fit, fit)
    return fit @ (np.array([at(one) for one in c]) if xp is np else jax.lax.map(at, c))


@cache
def _interpolation(terms: int, other: int) -> tuple[np.ndarray, np.ndarray]:
    """Correlations, none of them 0, and the matrix from the values there to the series."""
    t = legendre.leggauss(terms)[0] if other else chebyshev.chebpts1(terms)
    return np.sin(np.pi / 2 * t), np.linalg.inv(chebyshev.chebvander(t, terms - 1))


def remainder(series: Any, c: Array) -> Array:
    """The kernel's remainder at one correlation, from its table."""
    return c**2 * _chebyshev(jnp.asarray(series), jnp.arcsin(c) * (2 / math.pi))


def fall(series: Any, gap: Array) -> Array:
    """remainder(1) − remainder(1 − gap), without the subtraction."""
    angle = 2 * jnp.arcsin(jnp.sqrt(gap / 2))
    halves = np.arange(len(series), dtype=float) * jnp.arcsin(jnp.sqrt(angle / math.pi))
    return jnp.sum(series * (gap * (2 - gap) + 2 * ((1 - gap) * jnp.sin(halves)) ** 2))


@jax.custom_jvp
def _chebyshev(series: Array, t: Array) -> Array:
    # Unlike a recurrence, this compiles at once, and all derivatives share the cosines.
    return series @ jnp.cos(np.arange(len(series), dtype=float) * jnp.arccos(t))


def _chebyshev_in_t(dt: Array, _: Array, series: Array, t: Array) -> Array:
    derivative = chebyshev.chebder(np.eye(len(series) + 1))[:, :-1]
    return _chebyshev(derivative @ series, t) * dt


def _chebyshev_in_series(d_series: Array, _: Array, series: Array, t: Array) -> Array:
    return d_series @ jnp.cos(np.arange(len(series), dtype=float) * jnp.arccos(t))


_chebyshev.defjvps(_chebyshev_in_series, _chebyshev_in_t)
