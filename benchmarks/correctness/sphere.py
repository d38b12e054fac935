"""A spherical model in a field, with a Lagrange multiplier for its constraint."""

import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform, only_state
from benchmarks.correctness.roots import bisect

MODES = 3


@sm.model(x=sm.Min(shape=MODES), mu=sm.Max(), a=sm.Control(shape=MODES), h=sm.Control(shape=MODES))
def sphere(x: Array, mu: Array, a: Array, h: Array) -> Array:
    """The energies of the modes have either sign."""
    return a @ x**2 / 2 - h @ x + mu * (x @ x - 1) / 2


def draw(rng: np.random.Generator, count: int) -> Controls:
    """In a weak field, a metastable state lies opposite the equilibrium."""
    strength = log_uniform(rng, 0.03, 1, count)[:, None]
    return {"a": rng.normal(0, 1, (count, MODES)), "h": strength * rng.normal(0, 1, (count, MODES))}


def truth(_: np.ndarray, a: np.ndarray, h: np.ndarray) -> Truth:
    """x = h/(a + mu), where mu is the one root of |x| = 1 that makes every a + mu positive."""
    softest = a.min(1)
    x_at = lambda log_gap: h / (a - softest[:, None] + np.exp(log_gap)[..., None])
    log_gap = bisect(lambda log_gap: 1 - (x_at(log_gap) ** 2).sum(1), -40, 5)
    x = x_at(log_gap)
    return only_state((a * x**2 / 2 - h * x).sum(1), *x.T, np.exp(log_gap) - softest)


SPHERE = Family(
    name="sphere", model=sphere, variables=("x", "mu"), draw=draw, truth=truth, points=4_000
)
