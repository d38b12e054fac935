"""Gaussian averages that a coarse rule gets wrong, and that have closed forms."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform, only_state
from benchmarks.correctness.roots import bisect


@sm.model(m=sm.Min())
def narrow_peak(m: Array, weight: Array, centre: Array, width: Array) -> Array:
    """A narrow normal density, averaged around m."""
    peak = lambda x: jnp.exp(-(((x - centre) / width) ** 2) / 2) / (width * jnp.sqrt(2 * jnp.pi))
    return m**2 / 2 - weight * sm.expect(peak, mean=m)


def draw_peak(rng: np.random.Generator, count: int) -> Controls:
    """With a weight below 5, f is convex."""
    return {
        "weight": rng.uniform(0.5, 2, count),
        "centre": rng.uniform(-2, 2, count),
        "width": log_uniform(rng, 1e-3, 0.1, count),
    }


def peak_truth(_: np.ndarray, weight: np.ndarray, centre: np.ndarray, width: np.ndarray) -> Truth:
    """The average is the normal density of variance 1 + width²."""
    var = 1 + width**2
    average = lambda m: np.exp(-((m - centre) ** 2) / (2 * var)) / np.sqrt(2 * np.pi * var)
    m = bisect(lambda m: m + weight * (m - centre) / var * average(m), -2, 2)
    return only_state(m**2 / 2 - weight * average(m), m)


@sm.model(m=sm.Min())
def far_weight(m: Array, b: Array, c: Array) -> Array:
    """The second term of the integrand has its weight b deviations from the mean."""
    return m**2 / 2 - jnp.log(sm.expect(lambda x: 1 + jnp.exp(b * x - b**2 / 2 + c), mean=m)) / b


def draw_far(rng: np.random.Generator, count: int) -> Controls:
    """With c above -2, f has one minimum."""
    return {"b": rng.uniform(8, 25, count), "c": rng.uniform(-2, 2, count)}


def far_truth(_: np.ndarray, b: np.ndarray, c: np.ndarray) -> Truth:
    """The average is 1 + exp(bm + c)."""
    m = bisect(lambda m: m - 1 / (1 + np.exp(-b * m - c)), 0, 1)
    return only_state(m**2 / 2 - np.logaddexp(0, b * m + c) / b, m)


NARROW_PEAK = Family(
    name="narrow-peak",
    model=narrow_peak,
    variables=("m",),
    draw=draw_peak,
    truth=peak_truth,
    points=3_000,
)
FAR_WEIGHT = Family(
    name="far-weight",
    model=far_weight,
    variables=("m",),
    draw=draw_far,
    truth=far_truth,
    points=3_000,
)
