"""Five Gaussian wells of random depths and widths in a plane, inside a shallow bowl."""

import jax.numpy as jnp
import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth
from benchmarks.correctness.roots import polish

WELLS, BOWL = 5, 0.1
SHIFTS = 200  # bring even a soft state within reach of Newton's method


@sm.model(
    z=sm.Min(shape=2),
    centre=sm.Control(shape=(WELLS, 2)),
    width=sm.Control(shape=WELLS),
    depth=sm.Control(shape=WELLS),
)
def plane_wells(z: Array, centre: Array, width: Array, depth: Array) -> Array:
    """The bowl keeps a slope where the wells have none."""
    return BOWL * z @ z / 2 - depth @ jnp.exp(-((z - centre) ** 2).sum(1) / (2 * width**2))


def draw(rng: np.random.Generator, count: int) -> Controls:
    """Some wells stand alone, and some overlap."""
    return {
        "centre": rng.uniform(-2, 2, (count, WELLS, 2)),
        "width": rng.uniform(0.2, 0.8, (count, WELLS)),
        "depth": rng.uniform(0.5, 1.5, (count, WELLS)),
    }


def truth(found: np.ndarray, centre: np.ndarray, width: np.ndarray, depth: np.ndarray) -> Truth:
    """From each centre, and from between each two."""
    i, j = np.triu_indices(WELLS)
    starts = (centre[:, i] + centre[:, j]) / 2, np.nan_to_num(found)[:, None]
    return mean_shift(np.concatenate(starts, 1), centre, width, depth, BOWL, SHIFTS)


def mean_shift(
    starts: np.ndarray,
    centre: np.ndarray,
    width: np.ndarray,
    depth: np.ndarray,
    bowl: float,
    steps: int,
) -> Truth:
    """The minima of Gaussian wells in a bowl, by an iteration under which f never rises."""

    def wells(z: np.ndarray) -> np.ndarray:
        c, w, d = (a[:, None].astype(z.dtype) for a in (centre, width, depth))
        return d * np.exp(-((z[:, :, None] - c) ** 2).sum(-1) / (2 * w**2))

    def shifted(z: np.ndarray) -> np.ndarray:
        pull = wells(z) / width[:, None].astype(z.dtype) ** 2
        return pull @ centre.astype(z.dtype) / (bowl + pull.sum(-1, keepdims=True))

    z = starts.astype(float)
    for _ in range(steps):
        z = shifted(z)
    z, stationary = polish(lambda z: z - shifted(z), z)
    return Truth(z, np.where(stationary, bowl * (z**2).sum(-1) / 2 - wells(z).sum(-1), np.inf))


PLANE_WELLS = Family(
    name="plane-wells",
    model=plane_wells,
    variables=("z",),
    draw=draw,
    truth=truth,
    points=10_000,
)
