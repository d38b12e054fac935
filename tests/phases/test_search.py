"""The equilibrium of a diagram is that of `sm.solve`, or is marked."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from statmech_jax.special import xlogx


@sm.model(x=sm.Min(), y=sm.Max())
def kinked(x, y, h, k=1.0):
    """For |h| < 1 the optimum is x = 0, where the inner maxima at y = ±1 cross."""
    return k * x**2 / 2 + x * y - (y**2 - 1) ** 2 - h * x


def test_an_optimum_on_a_kink_is_ambiguous():
    with pytest.warns(sm.ConvergenceWarning, match="AMBIGUOUS"):
        found = sm.branches(kinked, "h", (-2, 2))
    (branch,) = found.branches
    held = np.asarray(branch.equilibrium)
    ambiguous = np.asarray(branch.status) == sm.Status.AMBIGUOUS
    np.testing.assert_array_equal(ambiguous, held & (np.abs(branch["h"]) < 1))
    assert not branch.complete
    assert [t.converged for t in found.transitions if t.kind == "first_order"] == [False]


@pytest.mark.slow
def test_a_line_through_ambiguous_states_is_incomplete():
    with pytest.warns(sm.ConvergenceWarning, match="AMBIGUOUS"):
        plane = sm.phase_diagram(kinked, {"h": (-2, 2), "k": (0.5, 1.5)})
    assert [line.complete for line in plane.lines if line.kind == "first_order"] == [False]


@pytest.mark.slow
def test_the_deepest_of_four_wells_is_the_equilibrium():
    terms = np.array([0.125, -0.192493, -0.400883, 0.709887, 0.24159, -0.768316, 0.308132, 0, 0])
    wells = sm.model(x=sm.Min())(lambda x, h: jnp.polyval(terms, x) - h * x)
    for branch in sm.branches(wells, "h", (0, 0.07)).branches:
        held = np.asarray(branch.equilibrium)
        for h, f in zip(*np.array([branch["h"], branch.free_energy])[:, held], strict=True):
            tilted = np.polysub(terms, [h, 0])
            lowest = np.polyval(tilted, np.roots(np.polyder(tilted)).real).min()
            assert_allclose(f, lowest, atol=1e-12)


@pytest.mark.slow
def test_a_magnet_of_six_species_has_the_equilibrium_of_solve():
    @sm.model(m=sm.Min(-1, 1, shape=6), J=sm.Control(shape=(6, 6)), h=sm.Control(shape=6))
    def magnet(m, J, h, T):
        return -m @ J @ m / 2 - h @ m + T * (xlogx((1 + m) / 2) + xlogx((1 - m) / 2)).sum()

    random = np.random.default_rng(1)
    J = np.triu(random.normal(size=(6, 6)) / np.sqrt(6), 1)
    controls = {"J": J + J.T + np.diag(random.uniform(0, 1, 6)), "h": 0.1 * random.normal(size=6)}
    found = sm.branches(magnet, "T", (0.3, 1.5), **controls).branches
    T, f = np.hstack([np.array([b["T"], b.free_energy])[:, b.equilibrium] for b in found])
    assert np.diff([0.3, *np.sort(T), 1.5]).max() < 0.1
    assert_allclose(f, sm.solve(magnet, T=T, **controls).free_energy, atol=1e-12)
