"""Averages of a step and a peak, of any place and width, over random laws."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betaln
from scipy import stats

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform, only_state
from statmech_jax import laws


def _beta(p: Array, s: Array) -> laws.Law:
    return laws.Density(lambda x: x ** (p - 1) * (1 - x) ** (s - 1) / jnp.exp(betaln(p, s)), 0, 1)


class _MarchenkoPastur(stats.rv_continuous):
    def _get_support(self, ratio: Any) -> Any:
        return (1 - ratio**0.5) ** 2, (1 + ratio**0.5) ** 2

    def _pdf(self, x: Any, ratio: Any) -> Any:
        lower, upper = self._get_support(ratio)
        return np.sqrt(abs((upper - x) * (x - lower))) / (2 * np.pi * ratio * x)


LAWS: list[tuple[Callable[..., laws.Law], Callable[..., Any]]] = [
    (laws.StudentT, lambda p, s: stats.t(p, scale=s)),
    (_beta, stats.beta),
    (lambda p, s: laws.Cauchy(s), lambda p, s: stats.cauchy(scale=s)),
    (lambda p, s: laws.MarchenkoPastur(p), lambda p, s: _MarchenkoPastur()(p)),
    (lambda p, s: laws.Laplace(s), lambda p, s: stats.laplace(scale=s)),
    (lambda p, s: laws.Semicircle(s), lambda p, s: stats.semicircular(scale=s)),
    (lambda p, s: laws.Uniform(-p, s), lambda p, s: stats.uniform(-p, p + s)),
    (lambda p, s: laws.Poisson(p * s), lambda p, s: stats.poisson(p * s)),
]
"""Ours, and that of SciPy, from a shape and a scale."""

SHAPES = [
    lambda xp, u, v: (2 + xp.tanh(u), 1 / (1 + v * v)),
    lambda xp, u, v: (xp.where(u > 0, 2.0, 1.0), xp.exp(-v * v)),
    lambda xp, u, v: (2 + xp.clip(u, -1, 1), xp.maximum(1 - abs(v), 0)),
]
"""A step and a peak. The lists have coprime lengths, so all forms differ."""

FORMS = len(LAWS) * len(SHAPES)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)
_GRADED = np.concatenate([np.arange(0, 3, 0.5), np.geomspace(3, 3e20, 100)])
_TO_AN_END = np.geomspace(1e-17, 0.5, 70)


def integrand(form: int, xp: Any, u: Any, width: Any) -> Any:
    """At the two scaled distances `u`."""
    step, peak = SHAPES[form % len(SHAPES)](xp, *u)
    return step * (1 + peak / width[1])


@cache
def model_of(form: int) -> sm.Model:
    """A model whose one state is the average."""
    pair = sm.Control(shape=2)

    @sm.model(m=sm.Min(), centre=pair, width=pair, options=sm.Options(starts=1))
    def average(m: Array, shape: Array, scale: Array, centre: Array, width: Array) -> Array:
        at = lambda x: integrand(form, jnp, (x - centre) / width, width)
        return m**2 / 2 - m * sm.average(at, LAWS[form % len(LAWS)][0](shape, scale))

    return average


def draw(rng: np.random.Generator, count: int) -> Controls:
    """Each form gets an equal run of points, but at least 100, since it has to be compiled."""
    return {
        "form": (rng.integers(FORMS) + np.arange(count) // max(count // FORMS, 100)) % FORMS,
        "shape": log_uniform(rng, 0.3, 10, count),
        "scale": log_uniform(rng, 0.3, 10, count),
        "centre": rng.uniform(-1, 2, (count, 2)) * log_uniform(rng, 0.1, 30, count)[:, None],
        "width": log_uniform(rng, 1e-4, 10, 2 * count).reshape(count, 2),
    }


def reference(form: float, shape: float, scale: float, centre: Any, width: Any) -> float:
    """By Gauss–Legendre panels in x that are graded toward each centre and each end.

    What lies beyond them counts with the value at their last edge.
    """
    ours, theirs = LAWS[int(form) % len(LAWS)]
    law = theirs(float(shape), float(scale))
    scaled = lambda x: [((x - c) / w).astype(float) for c, w in zip(centre, width, strict=True)]
    at = lambda x: integrand(int(form), np, scaled(x), width.astype(float))
    if hasattr(law, "pmf"):
        return law.pmf(counts := np.arange(400)) @ at(counts)
    lower, upper = np.clip(law.support(), -1e20, 1e20)
    around = np.append(centre, 0)[:, None] + np.append(width, 0.1)[:, None] * [*-_GRADED, *_GRADED]
    near = np.longdouble(upper - lower) * _TO_AN_END[1e-12 * (ours is _beta) < _TO_AN_END]
    edges = np.unique([*around.ravel(), *lower + near, *upper - near])
    edges = edges[(edges > lower) & (edges < upper)]
    half = np.diff(edges)[:, None] / 2
    x = edges[:-1, None] + half * (1 + _NODES)
    if ours is _beta:  # whose distance from 1 needs the extended precision
        density = law.pdf(0.5) * (2 * x) ** (shape - 1) * (2 - 2 * x) ** (scale - 1)
        below = law.cdf(float(edges[0]))
        above = stats.beta.cdf(float(1 - edges[-1]), float(scale), float(shape))
    else:
        density, is_heavy = law.pdf(x.astype(float)), upper == 1e20
        above = law.sf(float(edges[-1])) if is_heavy else 0
        below = (
            above if is_heavy else isinstance(law.dist, _MarchenkoPastur) * max(1 - 1 / shape, 0)
        )
    first = edges[0] if below == above or ours is _beta else 0 * edges[0]
    return (half * _WEIGHTS * density * at(x)).sum() + below * at(first) + above * at(edges[-1])


def truth(_: np.ndarray, **controls: np.ndarray) -> Truth:
    """The state is the average."""
    m = np.array([reference(*point) for point in zip(*controls.values(), strict=True)])
    return only_state(-(m**2) / 2, m)


RANDOM_LAWS = Family(
    name="laws", model=model_of, variables=("m",), draw=draw, truth=truth, points=2_400
)
