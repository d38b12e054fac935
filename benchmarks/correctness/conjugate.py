"""A magnet with its conjugate field, so cold that tanh is saturated."""

import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform, only_state
from benchmarks.correctness.roots import bisect


@sm.model(m=sm.Min(-1, 1), mh=sm.Max())
def conjugate_pair(m: Array, mh: Array, J: Array, h: Array, T: Array) -> Array:
    """The maximum over mh gives back the entropy."""
    return -J * m**2 / 2 - h * m + m * mh - T * sm.special.log2cosh(mh / T)


def draw(rng: np.random.Generator, count: int) -> Controls:
    """1 - |m| runs from 0.1 down to 1e-150."""
    return {
        "J": rng.uniform(0.5, 1.5, count),
        "h": rng.uniform(-0.3, 0.3, count),
        "T": log_uniform(rng, 0.01, 0.3, count),
    }


def truth(_: np.ndarray, J: np.ndarray, h: np.ndarray, T: np.ndarray) -> Truth:
    """m = tanh((Jm + h)/T) has one root on the side of h."""
    m = np.sign(h) * bisect(lambda m: m - np.tanh((J * m + abs(h)) / T), 0, 1)
    mh = J * m + h
    return only_state(J * m**2 / 2 - T * np.logaddexp(mh / T, -mh / T), m, mh)


CONJUGATE = Family(
    name="conjugate",
    model=conjugate_pair,
    variables=("m", "mh"),
    draw=draw,
    truth=truth,
    points=20_000,
)
