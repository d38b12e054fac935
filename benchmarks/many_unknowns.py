"""Models in thousands of unknowns at one point, beside the plain iteration in NumPy."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import statmech_jax as sm
from benchmarks.measure import Row, peak_memory, timed


def gap_function(size: int) -> tuple[sm.Model, Callable[..., Any]]:
    """The gap of a superconductor on so many energies, with a dense coupling."""
    energies = np.linspace(-1, 1, size)
    pairing = (0.6 + 0.4 * np.exp(-10 * (energies[:, None] - energies) ** 2)) / size

    def update(xp: Any, gap: Any) -> Any:
        energy = xp.sqrt(energies**2 + gap**2)
        return pairing @ (gap * xp.tanh(25 * energy) / (2 * energy))

    return sm.equations(x=sm.Unknown(0, shape=size))(lambda x: {"x": update(jnp, x)}), update


def chain(size: int) -> tuple[sm.Model, Callable[..., Any]]:
    """The mean-field free energy of a warm chain of spins in a varying field, which is convex."""
    h, xlogx = 0.3 * np.sin(np.arange(size)), sm.special.xlogx

    @sm.model(x=sm.Min(-1, 1, shape=size))
    def spins(x: Any) -> Any:
        return jnp.mean(xlogx((1 + x) / 2) + xlogx((1 - x) / 2) - 0.4 * x * jnp.roll(x, 1) - h * x)

    return spins, lambda xp, x: xp.tanh(0.4 * (xp.roll(x, 1) + xp.roll(x, -1)) + h)


def iterated(update: Callable[..., Any], size: int) -> np.ndarray:
    """The fixed point, to about 1e-10."""
    x = np.ones(size)
    while abs((new := update(np, x)) - x).max() > 1e-11:
        x = new
    return new


def run(quick: bool) -> Iterator[Row]:
    """The rows of this benchmark."""
    jobs = [(gap_function, 1000, None, 10), (chain, 1000, None, 10), (chain, 10_000, 1, 30)]
    for build, size, starts, most in jobs[:1] if quick else jobs:
        (model, update), options = build(size), sm.Options(starts=starts)
        ours = timed(lambda m=model, o=options: sm.solve(m, options=o)["x"], 2, 0)
        peer = timed(lambda u=update, n=size: iterated(u, n), 2, 0)
        np.testing.assert_allclose(ours.result, peer.result, atol=1e-9)
        name = f"{build.__name__} in {size:,} unknowns, starts={starts}: first call"
        detail = f"warm {ours.warm:.2f} s; NumPy {peer.warm:.3f} s"
        yield Row(name, ours.first, "s", at_most=most, detail=detail)
    yield Row("peak memory of this process", peak_memory() / 1e9, "GB", at_most=2)
