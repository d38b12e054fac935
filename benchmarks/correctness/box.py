"""A quadratic form of mixed curvature in a box, whose states lie on faces, edges and corners."""

from itertools import product

import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth

SIDES = 4
FACES = np.array(list(product((0, 1, np.nan), repeat=SIDES)))  # NaN marks a free variable


@sm.model(
    x=sm.Min(0, 1, shape=SIDES), A=sm.Control(shape=(SIDES, SIDES)), b=sm.Control(shape=SIDES)
)
def box(x: Array, A: Array, b: Array) -> Array:
    """Measured from the middle of the box."""
    return (x - 0.5) @ A @ (x - 0.5) / 2 - b @ x


def draw(rng: np.random.Generator, count: int) -> Controls:
    """Most forms curve down in one or two directions."""
    A = rng.normal(0, 0.5, (count, SIDES, SIDES))
    return {"A": A + A.mT + np.eye(SIDES), "b": rng.normal(0, 0.3, (count, SIDES))}


def truth(_: np.ndarray, A: np.ndarray, b: np.ndarray) -> Truth:
    """The stationary point within each face, if it lies in the box."""
    free = np.isnan(FACES)
    jacobian = np.where(free[..., None], A[:, None], np.eye(SIDES)).astype(float)
    x = np.nan_to_num(FACES).astype(np.longdouble)
    for _refinement in range(2):  # the second step removes the rounding of the first
        gradient = np.where(free, (x - 0.5) @ A - b[:, None], 0).astype(float)
        x = x - free * np.linalg.solve(jacobian, gradient[..., None])[..., 0]
    f = ((x - 0.5) @ A * (x - 0.5) / 2 - b[:, None] * x).sum(-1)
    return Truth(x, np.where(((x >= 0) & (x <= 1)).all(-1), f, np.inf))


BOX = Family(name="box", model=box, variables=("x",), draw=draw, truth=truth, points=10_000)
