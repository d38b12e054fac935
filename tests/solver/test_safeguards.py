"""Safeguards that no other test needs. Each test names the constant without which it fails."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax import Status
from tests.solver.models import ridge

LOCAL = sm.Options(starts=1)


def test_least_cap_share_keeps_a_variable_moving_along_a_curved_valley():
    valley = sm.model(x=sm.Min(), y=sm.Min())(lambda x, y, a: (1 - x) ** 2 + a * (y - x * x) ** 2)
    assert_allclose(sm.solve(valley, a=np.geomspace(1, 1e3, 7), options=LOCAL)["x"], 1, rtol=1e-10)


def test_long_makes_a_min_max_problem_settle_instead_of_circling():
    sol = sm.solve(ridge, alpha=1, lam=1e-7, options=LOCAL)
    assert_allclose(sol["chi"], 2 / (1e-7 + np.sqrt(1e-14 + 4e-7)), rtol=1e-10)


def test_short_lets_the_last_steps_close_in_on_a_kink():
    kink = sm.model(x=sm.Min())(lambda x, a: abs(x - 0.3) + a * x * x)
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        sol = sm.solve(kink, a=np.linspace(0, 0.8, 6), options=LOCAL)
    assert (abs(sol["x"] - 0.3) <= sol.error).all()


def test_off_centre_carries_a_variable_across_underflow_to_its_infinite_end():
    sol = sm.solve(sm.model(x=sm.Min(0))(lambda x, a: jnp.exp(-a * x)), a=[0.01, 1, 100])
    assert_array_equal(sol.status, Status.BOUNDARY)
    assert_array_equal(sol["x"], np.inf)


def test_cancelled_tells_a_flat_valley_whose_curvature_is_rounding_from_a_failure():
    valley = sm.model(x=sm.Min(), y=sm.Min())(lambda x, y, a: (x + a * y - 1) ** 2)
    sol = sm.solve(valley, a=np.linspace(0.3, 3, 12))
    assert_array_equal(sol.status, Status.CRITICAL)
    assert_allclose(sol.free_energy, 0, atol=1e-20)


def test_mismatch_noise_lets_mirror_images_tie_though_large_terms_of_f_cancel():
    wells = sm.model(x=sm.Min())(lambda x, a: ((x * x - 1) ** 2 + a * (x + 3)) - a * x - 3 * a)
    assert_allclose(sm.solve(wells, a=np.geomspace(0.1, 5, 60))["x"], 1, rtol=1e-10)


def test_faded_keeps_a_corner_at_which_the_gradient_vanishes_from_being_critical():
    bowl = sm.model(x=sm.Min(0), y=sm.Min(0))(lambda x, y, a: x * x + y * y + a * x * y)
    assert_array_equal(sm.solve(bowl, a=[-1.5, -1, -0.5]).status, Status.BOUNDARY)


def test_resolved_keeps_rounding_noise_from_replacing_an_end():
    noisy = sm.model(x=sm.Min(0))(lambda x, a: (x + 1) ** 2 / 2 - x - a * x)
    a = np.geomspace(2e-16, 2e-15, 8)
    sol = sm.solve(noisy, a=a)
    assert sol.converged.all()
    assert (abs(sol["x"] - a) <= np.maximum(sol.error, 1e-15)).all()


def test_redraws_replace_a_start_at_which_f_is_not_defined():
    shifted = sm.model(x=sm.Min())(lambda x, a: x - a * jnp.log(x - a))
    assert_allclose(sm.solve(shifted, a=[0.1, 0.3], options=LOCAL)["x"], [0.2, 0.6], rtol=1e-12)


def test_matters_keeps_the_far_end_of_a_narrow_valley_from_passing_for_a_state():
    valley = sm.model(x=sm.Min(), y=sm.Min())(lambda x, y, a: (1 - x) ** 2 + a * (y - x * x) ** 2)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(valley, a=np.geomspace(1, 1e6, 40))
    assert sol.converged.any()
    assert_allclose(sol["x"][sol.converged], 1, rtol=1e-10)
