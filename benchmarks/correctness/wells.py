"""Four wells in one variable: a polynomial whose seven stationary points are random."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.polynomial import polyder, polyval

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth
from benchmarks.correctness.roots import polynomial_roots

DEGREE = 8


@sm.model(x=sm.Min(), c=sm.Control(shape=DEGREE + 1))
def polynomial(x: Array, c: Array) -> Array:
    """The sum of c[k] x^k."""
    return jnp.polyval(c[::-1], x)


def draw(rng: np.random.Generator, count: int) -> Controls:
    """The integral of the product of x - root."""
    slope = np.eye(1, DEGREE).repeat(count, 0)
    for root in rng.uniform(-1.5, 1.5, (DEGREE - 1, count, 1)):
        slope = np.roll(slope, 1, axis=1) - root * slope
    return {"c": np.pad(slope / np.arange(1, DEGREE + 1), ((0, 0), (1, 0)))}


def truth(_: np.ndarray, c: np.ndarray) -> Truth:
    """Every root of f'."""
    x = polynomial_roots(polyder(c.T))
    return Truth(x[..., None], polyval(x, c.T[..., None], tensor=False))


WELLS = Family(
    name="wells",
    model=polynomial,
    variables=("x",),
    draw=draw,
    truth=truth,
    points=750_000,
)
