"""Random free energies, against brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm

COUNT = 400


@sm.model(x=sm.Min(), c=sm.Control(shape=6))
def polynomial(x, c, scale=1.0):
    return scale * (x**6 + sum(c[k] * x**k for k in range(6)))


def mixture_energy(x, centre, depth, width, xp=jnp):
    wells = depth * xp.exp(-(((x[..., None] - centre) / width) ** 2))
    return 0.1 * x**2 - wells.sum(-1)


@sm.model(x=sm.Min(-3, 3), **dict.fromkeys(("centre", "depth", "width"), sm.Control(shape=3)))
def mixture(x, centre, depth, width):
    return mixture_energy(x, centre, depth, width)


def coefficients():
    return np.random.default_rng(0).normal(size=(COUNT, 6)) * [1, 2, 4, 3, 4, 1]


def test_a_polynomial_has_its_lowest_minimum():
    lowest = []
    for c in coefficients():
        f = np.polynomial.Polynomial([*c, 1])
        roots = f.deriv().roots()
        lowest.append(min(roots[roots.imag == 0].real, key=f))
    sol = sm.solve(polynomial, c=coefficients())
    assert sol.converged.all()
    assert_allclose(sol["x"], lowest, rtol=1e-10, atol=1e-10)


def test_a_mixture_has_its_deepest_well():
    rng = np.random.default_rng(1)
    ranges = {"centre": (-3.2, 3.2), "depth": (0.2, 2), "width": (0.3, 1)}
    wells = {name: rng.uniform(*ends, (COUNT, 3)) for name, ends in ranges.items()}
    sol = sm.solve(mixture, **wells)
    scan = mixture_energy(np.linspace(-3, 3, 3001)[:, None], **wells, xp=np).min(0)
    assert sol.converged.all()
    assert (sol.free_energy <= scan + 1e-12).all()
    assert_allclose(sol.free_energy, scan, atol=1e-4)


def test_a_saddle_is_the_minimum_of_the_maxima():
    def energy(m, q, c):
        return (
            m**4 + c[0] * m**2 + c[1] * m + c[2] * m * q - q**4 - (1 + c[3] ** 2) * q**2 + c[4] * q
        )

    c = np.random.default_rng(2).normal(size=(60, 5)) * [3, 1, 2, 1, 2]
    sol = sm.solve(sm.model(m=sm.Min(), q=sm.Max(), c=sm.Control(shape=5))(energy), c=c)
    grid = np.linspace(-3, 3, 601)
    scan = [energy(grid[:, None], grid, row).max(1).min() for row in c]
    assert sol.converged.all()
    assert_allclose(sol.free_energy, scan, atol=1e-3)


def test_derivatives_match_finite_differences():
    c, direction = coefficients(), np.random.default_rng(3).normal(size=6)

    def results(t):
        sol = sm.solve(polynomial, c=c + t * direction)
        return jnp.stack([sol["x"], sol.free_energy])

    difference = (results(1e-6) - results(-1e-6)) / 2e-6
    assert_allclose(jax.jacfwd(results)(0.0), difference, rtol=1e-6, atol=1e-7)


def test_a_point_is_the_same_alone_and_in_a_batch():
    batch = sm.solve(polynomial, c=coefficients())
    for i in range(0, COUNT, 37):
        assert sm.solve(polynomial, c=coefficients()[i : i + 1])["x"] == batch["x"][i]


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_scale_of_f_does_not_matter(scale):
    plain, scaled = (sm.solve(polynomial, c=coefficients(), scale=s) for s in (1, scale))
    assert_array_equal(scaled.status, plain.status)
    assert_allclose(scaled["x"], plain["x"], rtol=1e-12, atol=1e-12)


def test_a_middle_variable_takes_its_own_extremum():
    def energy(x, y, z, c):
        wells = (y**2 - 1) ** 2 - (x**2 - 1) ** 2 + c[0] * x + c[1] * y + c[2] * x * y
        return wells + (c[3] * x + c[4] * y + c[5]) * z - z**2 / 2

    c = np.array([[-0.2092, 0.1169, 0.0346, -0.2564, 0.3657, -1.373], [0.2, -0.3, 0, 0.3, 0.1, 1]])
    declared = {"x": sm.Max(), "y": sm.Min(), "z": sm.Max(0), "c": sm.Control(shape=6)}
    sol = sm.solve(sm.model(**declared)(energy), c=c, options=sm.Options(starts=32))
    x, y = np.linspace(-2, 2, 801)[:, None], np.linspace(-2, 2, 801)
    scan = [energy(x, y, np.maximum(a[3] * x + a[4] * y + a[5], 0), a).min(1).max() for a in c]
    assert_allclose(sol.free_energy, scan, atol=1e-4)


def test_the_scale_of_f_does_not_matter_to_its_averages():
    @sm.model(x=sm.Min(0, 1))
    def peak(x, scale):
        height = sm.expect(lambda z: 50 * (1 - jnp.tanh(50 * z) ** 2), mean=0.3)
        return scale * (x * (height - 0.7) + x * (1 - x) + height), {"height": scale * height}

    scale = np.array([1, 1e-8, 1e-21])
    sol = sm.solve(peak, scale=scale)
    z = np.linspace(-1, 1, 2001)
    truth = np.sum(50 / np.cosh(50 * z) ** 2 * np.exp(-((z - 0.3) ** 2) / 2)) * 1e-3
    assert_array_equal(sol["x"], 0)
    assert_allclose(sol["height"] / scale, truth / np.sqrt(2 * np.pi), rtol=1e-10)
