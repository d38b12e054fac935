"""A Potts model of three colours in random fields, on the triangle of their shares."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform
from benchmarks.correctness.roots import polish

STARTS = np.r_[np.eye(3), (1 - np.eye(3)) / 2, np.full((1, 3), 1 / 3)]
ITERATIONS = 500  # bring even a soft state within reach of Newton's method


@sm.model(
    p1=sm.Min(0, 1), p2=sm.Min(0, lambda p1: 1 - p1), J=sm.Control(shape=3), h=sm.Control(shape=3)
)
def potts(p1: Array, p2: Array, J: Array, h: Array, T: Array) -> Array:
    """Each colour has a coupling and a field of its own."""
    p = jnp.array([p1, p2, 1 - p1 - p2])
    return (T * sm.special.xlogx(p) - J * p**2 / 2 - h * p).sum()


def draw(rng: np.random.Generator, count: int) -> Controls:
    """Both sides of the first-order transition, which lies near T = 0.36."""
    return {
        "J": rng.uniform(0.8, 1.2, (count, 3)),
        "h": rng.normal(0, 0.03, (count, 3)),
        "T": log_uniform(rng, 0.12, 0.6, count),
    }


def truth(_: np.ndarray, J: np.ndarray, h: np.ndarray, T: np.ndarray) -> Truth:
    """The mean-field iteration, under which f never rises, from the corners, sides and middle."""
    J, h, T = J[:, None], h[:, None], T[:, None, None]

    def boltzmann(p: np.ndarray) -> np.ndarray:
        weight = np.exp((J / T).astype(p.dtype) * p + (h / T).astype(p.dtype))
        return weight / weight.sum(-1, keepdims=True)

    p = STARTS
    for _iteration in range(ITERATIONS):
        p = boltzmann(p)
    p, stationary = polish(lambda p: p - boltzmann(p), p)
    f = (T * p * np.log(abs(p)) - J * p**2 / 2 - h * p).sum(-1)
    return Truth(p[..., :2], np.where(stationary, f, np.inf))


POTTS = Family(
    name="potts", model=potts, variables=("p1", "p2"), draw=draw, truth=truth, points=70_000
)
