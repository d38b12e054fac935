"""A min-max whose optimum may be where two inner maxima cross."""

import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth
from benchmarks.correctness.roots import bisect


def free_energy(x: Array, y: Array, k: Array, a: Array, c: Array) -> Array:
    """The maximum over y jumps from -1 to 1 at x = c, which puts a kink into what is left."""
    return k * (x - a) ** 2 / 2 + (x - c) * y - (y**2 - 1) ** 2


def draw(rng: np.random.Generator, count: int) -> Controls:
    """About half of the points have their optimum on the kink."""
    return {
        "k": rng.uniform(0.5, 2, count),
        "a": rng.uniform(-1.7, 1.7, count),
        "c": rng.uniform(-0.5, 0.5, count),
    }


def truth(_: np.ndarray, k: np.ndarray, a: np.ndarray, c: np.ndarray) -> Truth:
    """The maximum over y is convex in x, with slopes -1 and 1 beside the kink.

    So the kink holds against a pull of up to 1, and there either y is right.
    """
    pull = k * (a - c)
    on_kink = abs(pull) <= 1
    size = bisect(lambda y: 4 * k * y * (y**2 - 1) + y - abs(pull), 1, 1 + abs(pull))
    y = np.where(on_kink, [[1], [-1]], np.sign(pull) * size)
    x = np.where(on_kink, c, a - y / k)
    f = k * (x - a) ** 2 / 2 + (x - c) * y - (y**2 - 1) ** 2
    return Truth(np.stack([x.T, y.T], -1), f.T, may_be_ambiguous=on_kink)


CROSSING = Family(
    name="crossing",
    model=sm.model(x=sm.Min(), y=sm.Max())(free_energy),
    variables=("x", "y"),
    draw=draw,
    truth=truth,
    points=70_000,
)
