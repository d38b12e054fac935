"""A min-max of a double well, whose inner variable has bounds that move with the outer one."""

import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth
from benchmarks.correctness.roots import polynomial_roots


@sm.model(x=sm.Min(), y=sm.Max(lambda x, s, w: s * x - w, lambda x, s, w: s * x + w))
def moving_bounds(x: Array, y: Array, h: Array, b: Array, c: Array, s: Array, w: Array) -> Array:
    """y would be b + cx, but stays within w of sx."""
    return (x**2 - 1) ** 2 - h * x + (b + c * x) * y - y**2 / 2


def draw(rng: np.random.Generator, count: int) -> Controls:
    """In most equilibria, y presses against a bound."""
    h, b, c, s = rng.uniform(-1, 1, (4, count))
    return {"h": h, "b": b, "c": c, "s": s, "w": rng.uniform(0.1, 1, count)}


def truth(
    _: np.ndarray, h: np.ndarray, b: np.ndarray, c: np.ndarray, s: np.ndarray, w: np.ndarray
) -> Truth:
    """Free or on either bound, y is linear in x, which leaves a cubic for x."""
    roots = []
    for offset, slope in ((b, c), (-w, s), (w, s)):
        constant, linear = c * offset + (b - offset) * slope - h, (2 * c - slope) * slope - 4
        roots.append(polynomial_roots(np.array(np.broadcast_arrays(constant, linear, 0, 4))))
    x = np.concatenate(roots, axis=1).T
    y = np.clip(b + c * x, s * x - w, s * x + w)
    f = (x**2 - 1) ** 2 - h * x + (b + c * x) * y - y**2 / 2
    return Truth(np.stack([x.T, y.T], -1), f.T)


MOVING_BOUNDS = Family(
    name="moving-bounds",
    model=moving_bounds,
    variables=("x", "y"),
    draw=draw,
    truth=truth,
    points=10_000,
)
