"""Ordinary JAX in a model works, and what cannot work names its own cause and a way out."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.optimize import brentq

import statmech_jax as sm
from statmech_jax._jax.hoisting import hoisted
from statmech_jax._jax.lifting import lift_constants

LOCAL = sm.Options(starts=1)


def test_an_integrand_may_stop_the_gradient_of_a_constant():
    fn = lambda x: (lax.stop_gradient(jnp.arange(3.0)) * x**2).sum()
    assert_allclose(jax.jit(lambda mean: sm.expect(fn, mean))(0.5), 3.75, rtol=1e-12)


def test_what_stands_behind_a_stop_is_computed_once_for_all_arguments():
    table = np.array([1.0, 2.0])
    fn = lambda x: lax.stop_gradient(jnp.sin(3.0 * jnp.asarray(table))).sum() * x + 0.5
    lifted, constants = hoisted(*lift_constants(fn, 0.0))
    assert not lifted.program.differentiated("sin")
    assert_allclose(lifted(constants, 2.0), fn(2.0), rtol=1e-15)


def by_cond(m, T, h):
    return lax.cond(T > 0, lambda: T * sm.special.log2cosh((m + h) / T), lambda: abs(m + h))


def by_switch_in_a_helper(m, T, h):
    branches = lambda x: abs(x), lambda x: T * sm.special.log2cosh(x / T)
    return jax.jit(lambda x: lax.switch((T > 0).astype(int), branches, x))(m + h)


@pytest.mark.parametrize("site", [by_cond, by_switch_in_a_helper])
def test_a_model_with_branches_has_a_gradient_under_jit(site):
    model = sm.model(m=sm.Min(0, 2), options=LOCAL)(lambda m, T, h: m**2 / 2 - site(m, T, h))
    T, total = np.array([0.0, 0.8]), lambda h: sm.solve(model, T=T, h=h)["m"].sum()
    m = brentq(lambda m: m - math.tanh((m + 0.1) / 0.8), 0.1, 1, xtol=1e-15)
    chi = (1 - m**2) / (0.8 - 1 + m**2)
    assert_allclose(jax.jit(jax.grad(total))(np.full(2, 0.1)), [0, chi], atol=1e-10)


@pytest.mark.parametrize("where", ["closed over", "in an integrand"])
def test_so_it_has_in_a_value_that_chooses_the_branch(where):
    def m(T):
        site = lambda m: by_cond(m, T, 0.1)
        mean = site if where == "closed over" else lambda m: sm.expect(site, m, 0.2)
        return sm.solve(sm.model(m=sm.Min(), options=LOCAL)(lambda m: m**2 / 2 - mean(m)))["m"]

    def exact(T):
        z, w = np.polynomial.hermite_e.hermegauss(100)
        z = z * np.sqrt(0.2) * (where != "closed over")
        return brentq(lambda m: m - w @ np.tanh((m + 0.1 + z) / T) / w.sum(), 0, 1, xtol=1e-15)

    slope = (exact(1.5 + 1e-5) - exact(1.5 - 1e-5)) / 2e-5
    assert_allclose(jax.jit(jax.grad(m))(1.5), slope, rtol=1e-8)


def test_so_it_has_if_the_branches_are_functions_of_jax():
    energy = lambda x, h: x**2 / 2 - x * lax.cond(h > 0, jnp.tanh, jnp.sin, h)
    model = sm.model(x=sm.Min(), options=LOCAL)(energy)
    slopes = jax.jit(jax.grad(lambda h: sm.solve(model, h=h)["x"].sum()))(np.array([0.5, -0.5]))
    assert_allclose(slopes, [np.cosh(0.5) ** -2, np.cos(0.5)], rtol=1e-12)


def test_a_free_energy_that_is_absent_has_no_derivative():
    model = sm.equations(m=sm.Unknown(0, 1), options=LOCAL)(lambda m, a: {"m": a * (1 - m)})
    f = lambda a: sm.solve(model, a=a).free_energy
    assert np.isnan([jax.grad(f)(1.0), jax.jacfwd(f)(1.0), jax.hessian(f)(1.0)]).all()
    assert np.isnan(sm.sensitivity(model, "free_energy", a=1.0)["a"])
    assert_allclose(jax.grad(lambda a: sm.solve(model, a=a)["m"])(1.0), 0.25, rtol=1e-12)


HOPPING = -np.roll(np.eye(8), 1, 0) - np.roll(np.eye(8), -1, 0)
STAGGERED = np.diag((-1.0) ** np.arange(8))
RESPONSES = [0.430306, 0.569094, 0.549822]  # of d to U, at U = 2, 3 and 6


def ring(splitting, eigvalsh=jnp.linalg.eigvalsh):
    @sm.model(d=sm.Min(0), options=LOCAL)
    def ring(d, U, T=0.1):
        levels = eigvalsh(HOPPING + d * STAGGERED + splitting * np.diag(np.arange(8)))
        return d**2 / U - 2 * T * jnp.logaddexp(0, -levels / T).mean()

    return lambda U: sm.solve(ring, U=U)["d"].sum()


def test_a_derivative_at_equal_eigenvalues_warns_of_them():
    with pytest.warns(sm.ConvergenceWarning, match="at 3 of the points.*equal eigenvalues.*1e-8"):
        jax.grad(ring(0))(np.array([2.0, 3.0, 6.0]))


def test_with_the_matrix_in_a_loop_it_is_right_or_warns():
    """Which of the two depends on whether the levels round to the very same number."""
    in_a_loop = lambda matrix: lax.map(jnp.linalg.eigvalsh, matrix[None])
    with warnings.catch_warnings(record=True, action="always") as caught:
        slopes = jax.grad(ring(0, in_a_loop))(np.array([2.0, 3.0, 6.0]))
    has_warned = any("equal eigenvalues" in str(warning.message) for warning in caught)
    assert has_warned or np.allclose(slopes, RESPONSES, atol=1e-6, rtol=0)


def test_it_warns_under_jit_too():
    with pytest.warns(sm.ConvergenceWarning, match="equal eigenvalues"):
        jax.jit(jax.grad(ring(0)))(2.0)
        jax.effects_barrier()


def test_levels_that_are_split_as_advised_give_the_derivative():
    slopes = jax.grad(ring(1e-8))(np.array([2.0, 3.0, 6.0]))
    assert_allclose(slopes, RESPONSES, atol=1e-6)


BAND = np.linspace(-1, 1, 41)


def filling(fermi):
    return sm.equations(n=sm.Unknown(0, 1))(lambda n, T: {"n": fermi(2 * n + 0.4, T)})


def over_a_band(mu, T):
    return jnp.mean(1 / (jnp.exp((BAND + mu) / T) + 1))


def over_a_gaussian(mu, T):
    return sm.expect(lambda e: 1 / (jnp.exp((e + mu) / T) + 1))


def with_a_harmless_nan_first(mu, T):
    return jnp.where(mu < 0, jnp.sqrt(-lax.stop_gradient(mu)), 0) + jnp.log(-mu)


def with_double_levels(mu, T):
    levels, states = jnp.linalg.eigh(jnp.kron(np.eye(2), jnp.array([[mu, 1], [1, -mu]])))
    return states[0] ** 2 @ jax.nn.sigmoid(-levels / T)


@pytest.mark.parametrize(
    ("fermi", "cause"),
    [
        (over_a_band, r"exp overflows in `return jnp.mean\(1 / .*jax.nn.sigmoid"),
        (over_a_gaussian, r"exp overflows in `return sm.expect.*jax.nn.sigmoid"),
        (with_a_harmless_nan_first, "NaN at 16 of 16 trial states: log gives NaN in `return"),
        (with_double_levels, "a matrix has equal eigenvalues.*symmetry sector"),
    ],
)
def test_a_point_that_fails_on_nan_names_the_operation(fermi, cause):
    with pytest.warns(sm.ConvergenceWarning, match=cause):
        assert sm.solve(filling(fermi), T=1e-3).status == sm.Status.FAILED


def test_a_sweep_names_it_too():
    with pytest.warns(sm.ConvergenceWarning, match="1 of 4 points is FAILED.*exp overflows"):
        sm.sweep(filling(over_a_band), {"T": [1, 0.7, 0.5, 1e-3]}, chunk=2)


def test_a_point_that_has_no_state_blames_no_operation():
    with warnings.catch_warnings(record=True, action="always") as caught:
        sm.solve(sm.model(x=sm.Min(), y=sm.Max())(lambda x, y: x**2 + y))
    (warning,) = caught
    assert "FAILED" in str(warning.message) and "trial states" not in str(warning.message)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: quad(lambda t: x * t, 0, 1)[0], "scipy.integrate.quad, .*sm.expect"),
        (lambda x: quad(math.cos, 0, x)[0], "scipy.integrate.quad, .*sm.integrate"),
        (lambda x: brentq(lambda t: t - x, 0, 1), "scipy.optimize.brentq, .*variable"),
        (lambda x: (e := BAND + x)[e < 0].sum(), r"e\[e < 0\].*jnp.where"),
        (lambda x: BAND[x > BAND].sum(), r"e\[e < 0\].*jnp.where"),
        (lambda x: jnp.where(x > BAND)[0].sum(), r"e\[e < 0\].*jnp.where"),
        (lambda x: 1 / (1j - x), "complex x.*imag="),
    ],
)
def test_what_cannot_be_traced_names_its_own_cause(function, advice):
    with pytest.raises(TypeError, match=advice):
        sm.solve(sm.equations(x=sm.Unknown())(lambda x: {"x": function(x)}))
