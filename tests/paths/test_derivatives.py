"""Derivatives of paths, and the other transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statmech_jax as sm
from tests.paths.models import growth, logistic


def value(t, x0, r):
    return sm.evolve(growth, t, {"x": x0}, r=r)["x"]


def passage(x0, r, square):
    return sm.evolve(growth, 100, {"x": x0}, r=r, until={"square": square})["t"]


def exact_passage(x0, r, square):
    return jnp.log((1 / x0 - 1) / (square**-0.5 - 1)) / r


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
def test_the_slopes_in_the_time_the_initial_value_and_a_control(mode):
    found, exact = (mode(f, (0, 1, 2))(3.0, 0.01, 1.5) for f in (value, logistic))
    np.testing.assert_allclose(found, exact, rtol=1e-9)


def test_a_path_at_rest_has_the_slope_of_its_neighbours():
    assert abs(jax.grad(value, (0, 1, 2))(20.0, 0.0, 1.0)[1] / np.exp(20) - 1) < 1e-8


def test_a_failed_path_has_no_slope_and_spoils_no_other():
    def total(r, masked):
        path = sm.evolve(growth, [1, 10], {"x": [0.1, 1.01]}, r=r)
        return jnp.where(path.converged | (not masked), path["square"], 0).sum()

    def exact(r):
        good = logistic(np.array([1, 10]), 0.1, r[0]), logistic(1, 1.01, r[1])
        return sum((x**2).sum() for x in good)

    r = jnp.array([1.0, -1.0])
    with pytest.warns(sm.ConvergenceWarning):
        masked, whole = (jax.grad(total)(r, masked) for masked in (True, False))
    np.testing.assert_allclose(masked, jax.grad(exact)(r), rtol=1e-8)
    assert whole[0] == masked[0] and np.isnan(whole[1])


def test_the_slopes_of_the_time_of_passage():
    found, exact = (jax.grad(f, (0, 1, 2))(0.01, 2.0, 0.25) for f in (passage, exact_passage))
    np.testing.assert_allclose(found, exact, rtol=1e-8)


@pytest.mark.slow
def test_second_derivatives():
    found, exact = (jax.hessian(f, (0, 2))(3.0, 0.01, 1.5) for f in (value, logistic))
    np.testing.assert_allclose(found, exact, rtol=1e-8)
    found, exact = (jax.hessian(f, 1)(0.01, 2.0, 0.25) for f in (passage, exact_passage))
    np.testing.assert_allclose(found, exact, rtol=1e-8)


@pytest.mark.slow
def test_the_response_of_stiff_equations_at_rest_to_a_closed_over_force():
    def response(force):
        model = sm.dynamics(x=sm.Unknown())(lambda x, t: {"x": force * jnp.sin(t) - 1e5 * x})
        return sm.evolve(model, 50, {"x": 0})["x"]

    exact = (1e5 * np.sin(50) - np.cos(50)) / (1e10 + 1)
    assert abs(jax.grad(response)(0.0) / exact - 1) < 1e-6


def test_under_jit_what_is_not_valid_has_that_status():
    paths = jax.jit(lambda t, x0: sm.evolve(growth, t, {"x": x0}, r=1))
    t, x0 = np.array([1.0, 1e9]), np.array([0.01, -1.0])
    path = paths(t, x0)
    assert path.status.tolist() == [[sm.Status.OK] * 2, [sm.Status.INVALID] * 2]
    np.testing.assert_allclose(path["x"][0], logistic(t, 0.01, 1), rtol=1e-9)
    assert (paths(t[::-1], x0).status == sm.Status.INVALID).all()


@pytest.mark.slow
def test_vmap_of_grad():
    r = np.array([0.5, 1, 2])
    found, exact = (
        jax.vmap(jax.grad(f, 2), (None, None, 0))(3, 0.01, r) for f in (value, logistic)
    )
    np.testing.assert_allclose(found, exact, rtol=1e-9)
