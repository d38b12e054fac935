"""Random integrands: a function of a step, times a peak, plus a ramp, each on its own scale."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform, only_state

FORMS = 40
Piece = Callable[[Any, Any], Any]
"""Of a namespace of functions, and of u. Any kink lies at u = 0 or ±1."""

STEPS: list[Piece] = [
    lambda f, u: f.tanh(u),
    lambda f, u: f.erf(u),
    lambda f, u: f.arctan(u) / 2,
    lambda f, u: f.expit(u),
    lambda f, u: f.tail(u),
    lambda f, u: u / f.sqrt(1 + u * u),
    lambda f, u: f.sign(u),
    lambda f, u: f.clip(u, -1, 1),
]
OUTER: list[Piece] = [
    lambda f, s: s,
    lambda f, s: f.sin(3 * s),
    lambda f, s: f.expm1(s),
    lambda f, s: f.sinh(s) / f.cosh(2 * s),
    lambda f, s: f.tan(s),
    lambda f, s: f.arcsin(s / 2) + f.arctanh(s / 2),
    lambda f, s: f.log(1.1 + s),
    lambda f, s: 1 / (2 + s) ** 2,
    lambda f, s: f.erfc(s),
    lambda f, s: f.exp2(s) * f.arccos(s / 2),
    lambda f, s: (2 + s) ** s,
]
PEAKS: list[Piece] = [
    lambda f, u: f.exp(-u * u / 2),
    lambda f, u: f.expit(u) * f.expit(-u),
    lambda f, u: 1 / (1 + u**2),
    lambda f, u: u**2 * f.exp(-(u**4)),
    lambda f, u: f.maximum(1 - f.abs(u), 0),
    lambda f, u: f.exp(-f.abs(u)),
    lambda f, u: (1 + u * u) ** -1.5,
    lambda f, u: f.cos(3 * u) * f.exp(-(u**2)),
    lambda f, u: f.where(f.abs(u) < 1, 0.5, 0.0),
    lambda f, u: f.tail(u) * f.tail(-u),
    lambda f, u: f.erfcx(f.abs(u)) ** 3,
    lambda f, u: f.exp(-f.log2cosh(u)),
    lambda f, u: f.exp(f.log_tail(u) + f.log_tail(-u)),
]
RAMPS: list[Piece] = [
    lambda f, u: f.abs(u),
    lambda f, u: f.minimum(u, 1),
    lambda f, u: f.logaddexp(0, u),
    lambda f, u: f.log2cosh(u),
    lambda f, u: f.hypot(u, 1),
    lambda f, u: f.arcsinh(u),
    lambda f, u: f.log1p(u**2),
    lambda f, u: f.cbrt(1 + u * u),
    lambda f, u: f.sqrt(1 - f.log_tail(u)),
]

_JAX = {name: getattr(jax.scipy.special, name) for name in ("erf", "erfc", "expit")}
OURS = SimpleNamespace(
    **{**vars(jnp), **_JAX, **{n: getattr(sm.special, n) for n in sm.special.__all__}}
)
SCIPY = SimpleNamespace(
    **{**vars(np), **{name: getattr(special, name) for name in (*_JAX, "erfcx")}},
    tail=lambda u: special.ndtr(-u),
    log_tail=lambda u: special.log_ndtr(-u),
    log2cosh=lambda u: np.logaddexp(u, -u),
)

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_GRADED = np.concatenate([np.arange(0, 3, 0.25), np.geomspace(3, 3e7, 48)])  # edges in u
_REACH = 10.0


def integrand(form: int, f: Any, u: Any, width: Any) -> Any:
    """At the three scaled distances `u`. The lists have coprime lengths, so all forms differ."""
    step, outer, peak, ramp = (p[form % len(p)] for p in (STEPS, OUTER, PEAKS, RAMPS))
    return outer(f, step(f, u[0])) * (1 + peak(f, u[1]) / width[1]) + width[2] * ramp(f, u[2])


@cache
def model_of(form: int) -> sm.Model:
    """A model whose one state is the average."""

    @sm.model(
        m=sm.Min(),
        centre=sm.Control(shape=3),
        width=sm.Control(shape=3),
        options=sm.Options(starts=1),
    )
    def average(m: jax.Array, mean: jax.Array, centre: jax.Array, width: jax.Array) -> jax.Array:
        at = lambda x: integrand(form, OURS, (x - centre) / width, width)
        return m**2 / 2 - m * sm.expect(at, mean)

    return average


def draw(rng: np.random.Generator, count: int) -> Controls:
    """Each form gets an equal run of points, but at least 500, since it has to be compiled."""
    return {
        "form": (rng.integers(FORMS) + np.arange(count) // max(count // FORMS, 500)) % FORMS,
        "mean": rng.uniform(-1, 1, count),
        "centre": rng.uniform(-4, 4, (count, 3)),
        "width": log_uniform(rng, 1e-6, 10, 3 * count).reshape(count, 3),
    }


def reference(form: float, mean: Any, centre: np.ndarray, width: np.ndarray) -> float:
    """By Gauss–Legendre panels that are graded toward each centre, placed in extended precision."""
    around = centre[:, None] + width[:, None] * np.append(-_GRADED, _GRADED)
    edges = np.append(around, mean + np.arange(-_REACH, _REACH + 0.1, 0.5))
    edges = np.unique(edges.clip(mean - _REACH, mean + _REACH))
    half = np.diff(edges)[:, None] / 2
    x = edges[:-1, None] + half * (1 + _NODES)
    u = [((x - c) / w).astype(float) for c, w in zip(centre, width, strict=True)]
    density = np.exp(-((x - mean).astype(float) ** 2) / 2) / np.sqrt(2 * np.pi)
    return (half * (_WEIGHTS * density * integrand(int(form), SCIPY, u, width.astype(float)))).sum()


def truth(_: np.ndarray, **controls: np.ndarray) -> Truth:
    """The state is the average."""
    m = np.array([reference(*point) for point in zip(*controls.values(), strict=True)])
    return only_state(-(m**2) / 2, m)


INTEGRANDS = Family(
    name="integrands",
    model=model_of,
    variables=("m",),
    draw=draw,
    truth=truth,
    points=100_000,
)
