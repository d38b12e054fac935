"""Small models with known phases. The test files share them, so that each compiles once."""

from functools import cache

import jax.numpy as jnp

import statmech_jax as sm
from statmech_jax.special import log2cosh, log_tail, xlogx


@sm.model(m=sm.Min(-1, 1), T=sm.Control(0))
def blume_capel(m, T, D):
    """Continuous where D = T ln(2/T - 2), down to the tricritical point T = 1/3, D = ln(4)/3."""
    return m**2 / 2 - T * jnp.log1p(2 * jnp.exp(-D / T) * jnp.cosh(m / T))


@sm.model(v=sm.Min(1 / 3))
def van_der_waals(v, T, P):
    """In reduced units, so that the critical point is T = P = v = 1."""
    return -8 * T / 3 * jnp.log(3 * v - 1) - 3 / v + P * v, {"density": 1 / v}


@sm.model(x=sm.Min(shape=2))
def landau(x, a=1.0, b=1.0, h=0.0, c=1.0, d=1.0, g=0.0, e=0.0, t=0.0):
    """Two coupled order parameters, whose coefficients give most kinds of phase diagram."""
    u, v = x**2
    return a * u + c * u**2 + e * u**3 - h * x[0] + b * v + d * v**2 + g * u * v + t * (u + v)


THREE_WELLS = {"c": -2.0, "e": 1.0}
"""With these `landau` is x²(x² - 1)² at a = 1: three wells of equal depth."""


@sm.model(x=sm.Min(0, 1), w=sm.Max(0))
def clamped(x, w, a, b=1.0, c=0.5):
    """x = a/b within [0, 1], and 1/(1 + w) = c within [0, 1], so w is infinite for c < 0."""
    return b * x**2 / 2 - a * x - (1 / (1 + w) - c) ** 2 / 2


@sm.model(p=sm.Min(0, 1), q=sm.Min(0, lambda p: 1 - p))
def potts_simplex(p, q, T):
    """The three-state Potts model with all its shares free: three equivalent ordered states."""
    shares = jnp.stack([p, q, 1 - p - q])
    return -shares @ shares / 2 + T * jnp.sum(xlogx(shares))


@sm.model(q=sm.Min(0, 1), r=sm.Max(0))
def bayes_perceptron(q, r, alpha):
    """Bayes-optimal learning of binary weights, which is perfect at q = 1, r = inf, f = 0."""

    def entropy(x):
        log = log_tail(x / jnp.sqrt(1 - q))
        return -2 * jnp.exp(log) * log

    return r * (q + 1) / 2 - sm.expect(log2cosh, r, r) + alpha * sm.expect(entropy, 0.0, q)


@cache
def diagram(model, control, limits, **controls):
    return sm.branches(model, control, limits, **controls)


def kinds(transitions):
    return [transition.kind for transition in transitions]


def values(transitions):
    return [transition.value for transition in transitions]


@cache
def plane(model, **ranges):
    return sm.phase_diagram(model, ranges)
