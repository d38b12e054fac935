"""Magnets of several species with random couplings, which have many metastable states."""

from functools import partial

import numpy as np
from jax import Array
from scipy.special import xlogy

import statmech_jax as sm
from benchmarks.correctness.family import Controls, Family, Truth, log_uniform
from benchmarks.correctness.roots import NEWTON_STEPS, STATIONARY

MOST_CORNERS = 2**14  # with more corners than this, the descent starts from a sample of them
ROUNDS = ((6, 64), (30, 8))  # sweeps of descent, and how many distinct states then go on
LAST_SWEEPS = 200  # bring even a soft state within reach of Newton's method


def magnet(species: int) -> sm.Model:
    """f = -m.Jm/2 - h.m - T entropy."""

    @sm.model(
        m=sm.Min(-1, 1, shape=species),
        J=sm.Control(shape=(species, species)),
        h=sm.Control(shape=species),
    )
    def magnet(m: Array, J: Array, h: Array, T: Array) -> Array:
        entropy = -sm.special.xlogx((1 + m) / 2) - sm.special.xlogx((1 - m) / 2)
        return -m @ J @ m / 2 - h @ m - T * entropy.sum()

    return magnet


def draw(species: int, rng: np.random.Generator, count: int) -> Controls:
    """Symmetric couplings of variance 1/species with a diagonal in (0, 1), and weak fields."""
    upper = np.triu(rng.normal(0, species**-0.5, (count, species, species)), 1)
    return {
        "J": upper + upper.mT + np.eye(species) * rng.uniform(0, 1, (count, species, 1)),
        "h": rng.normal(0, 0.1, (count, species)),
        "T": log_uniform(rng, 0.02, 1, count),
    }


def truth(found: np.ndarray, J: np.ndarray, h: np.ndarray, T: np.ndarray) -> Truth:
    """The best states of a descent from the corners, and from the solver's own state.

    Magnetisations have the axes (points, species, starts).
    """
    exact = J, h[..., None], T[:, None, None]
    rounded = tuple(control.astype(float) for control in exact)
    m = np.tile(corners(h.shape[1]), (len(T), 1, 1))
    for sweeps, kept in ROUNDS:
        m = descend(m, sweeps, *rounded)
        m = lowest_distinct(m, free_energy(m, *rounded), kept)
    m = np.concatenate([m, np.nan_to_num(found)[..., None]], axis=2)
    m, stationary = polish(descend(m, LAST_SWEEPS, *rounded), *exact)
    return Truth(m.mT, np.where(stationary, free_energy(m.astype(float), *exact), np.inf))


def corners(species: int) -> np.ndarray:
    """The corners of the cube, as columns."""
    if 2**species > MOST_CORNERS:
        return np.random.default_rng(0).choice([-1.0, 1.0], (species, MOST_CORNERS))
    return 2.0 * (np.arange(2**species) >> np.arange(species)[:, None] & 1) - 1


def free_energy(m: np.ndarray, J: np.ndarray, h: np.ndarray, T: np.ndarray) -> np.ndarray:
    """f of each column."""
    up, down = (1 + m) / 2, (1 - m) / 2
    return (T * (xlogy(up, up) + xlogy(down, down)) - m * (J @ m / 2 + h)).sum(1)


def descend(m: np.ndarray, sweeps: int, J: np.ndarray, h: np.ndarray, T: np.ndarray) -> np.ndarray:
    """Each species in turn follows its field. As J's diagonal is positive, f never rises."""
    m = m.copy()
    for _ in range(sweeps):
        for i in range(m.shape[1]):
            m[:, i, None] = np.tanh((J[:, i, None] @ m + h[:, i, None]) / T)
    return m


def lowest_distinct(m: np.ndarray, f: np.ndarray, count: int) -> np.ndarray:
    """The `count` columns of lowest f. Of those that agree to a quarter, only the lowest counts."""
    cell = np.random.default_rng(0).integers(2**52, size=m.shape[1]) @ np.rint(4 * m).astype(int)
    order = np.lexsort((f, cell))
    cell, f = np.take_along_axis(cell, order, 1), np.take_along_axis(f, order, 1)
    f[:, 1:][cell[:, 1:] == cell[:, :-1]] = np.inf
    best = np.take_along_axis(order, f.argsort()[:, :count], 1)
    return np.take_along_axis(m, best[:, None], 2)


def polish(
    m: np.ndarray, J: np.ndarray, h: np.ndarray, T: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method on m = tanh((Jm + h)/T), and which columns it has made stationary.

    With so many variables, the Jacobian is worth writing out.
    """
    step = np.zeros_like(m)
    for _ in range(NEWTON_STEPS):
        image = np.tanh((J @ m + h) / T)
        gain = ((1 - image**2) / T).mT.astype(float)
        jacobian = np.eye(m.shape[1]) - gain[..., None] * J[:, None].astype(float)
        step = np.linalg.solve(jacobian, (image - m).mT[..., None].astype(float))[..., 0].mT
        m = np.clip(m + step.astype(np.longdouble), -1, 1)
    return m, np.abs(step).max(1) < STATIONARY


def truth_or_ambiguous(found: np.ndarray, **controls: np.ndarray) -> Truth:
    """With dozens of species, a search may well say that it has not settled."""
    return truth(found, **controls)._replace(may_be_ambiguous=True)


MAGNETS_6, MAGNETS_8 = (
    Family(
        name=f"magnets-{species}",
        model=magnet(species),
        variables=("m",),
        draw=partial(draw, species),
        truth=truth,
        points=points,
        most_wrong=1e-4,
    )
    for species, points in ((6, 10_000), (8, 5_000))
)
MAGNETS_30 = Family(
    name="magnets-30",
    model=magnet(30),
    variables=("m",),
    draw=partial(draw, 30),
    truth=truth_or_ambiguous,
    points=100,
    most_wrong=0.01,
    most_missed=0.01,
)
