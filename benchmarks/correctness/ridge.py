"""Ridge regression with a tiny penalty, where the order parameters lie many decades apart."""

import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform, only_state


@sm.model(m=sm.Min(), q=sm.Min(lambda m: m**2), V=sm.Max(0))
def ridge(m: Array, q: Array, V: Array, alpha: Array, lam: Array, noise: Array) -> Array:
    """Below alpha = 1, V is of the order of 1/lam."""
    return lam * q / 2 - (q - m**2) / (2 * V) + alpha * (1 + noise - 2 * m + q) / (2 * (1 + V))


def draw(rng: np.random.Generator, count: int) -> Controls:
    """Both sides of the interpolation threshold."""
    return {
        "alpha": rng.uniform(0.1, 3, count),
        "lam": log_uniform(rng, 1e-11, 1e-4, count),
        "noise": rng.uniform(0.05, 1, count),
    }


def truth(_: np.ndarray, alpha: np.ndarray, lam: np.ndarray, noise: np.ndarray) -> Truth:
    """V is the positive root of lam V² + (lam + alpha - 1) V = 1, and the rest is linear."""
    b = alpha - 1 + lam
    uncancelled = abs(b) + np.sqrt(b**2 + 4 * lam)
    V = np.where(b > 0, 2 / uncancelled, uncancelled / (2 * lam))
    m = alpha * V / (1 + V)
    gap = (1 + lam * V**2) / (1 + V)  # 1 - m²/alpha, without its cancellation
    spread = m**2 / alpha * (noise + (1 - m) ** 2) / gap
    q = m**2 + spread
    f = lam * q / 2 - spread / (2 * V) + alpha * (1 + noise - 2 * m + q) / (2 * (1 + V))
    return only_state(f, m, q, V)


RIDGE = Family(
    name="ridge", model=ridge, variables=("m", "q", "V"), draw=draw, truth=truth, points=34_900
)
