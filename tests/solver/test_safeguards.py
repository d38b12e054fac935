"""Safeguards that no other test needs. Most name the constant or the mask that they need."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax import Status
from tests.solver.models import half_line, ridge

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


def test_a_start_where_f_underflows_heads_for_the_centre_and_stops_there():
    well = sm.model(x=sm.Min())(lambda x, a: -jnp.exp(-((x - a) ** 2)))
    sol = sm.solve(well, a=[1, -3, 15], options=sm.Options(initial={"x": 1e9}))
    assert_allclose(sol["x"], [1, -3, 15], rtol=1e-10)


def test_is_blind_keeps_underflow_from_rivalling_a_stationary_point():
    well = sm.model(x=sm.Extr())(lambda x, a: -jnp.exp(-((x - a) ** 2)))
    sol = sm.solve(well, a=1, options=sm.Options(starts=16))
    assert sol.status == Status.OK
    assert_allclose(sol["x"], 1, rtol=1e-10)


def test_alike_carries_an_extr_variable_down_an_exponential():
    steep = sm.model(x=sm.Extr())(lambda x, a: jnp.exp(x) - a * x)
    a = np.geomspace(1e-30, 1e30, 15)
    assert_allclose(sm.solve(steep, a=a, options=LOCAL)["x"], np.log(a), rtol=0, atol=1e-10)


def test_stalled_pushes_many_variables_off_a_saddle():
    wells = sm.model(x=sm.Min(shape=12))(lambda x, a: (x @ x) ** 2 + x @ x - a * x.sum() ** 2)
    assert_allclose(abs(sm.solve(wells, a=0.25, options=LOCAL)["x"]), 12**-0.5, rtol=1e-10)


def test_largest_aim_keeps_a_faint_slope_at_an_end_from_being_critical():
    sol = sm.solve(half_line, c=1e6, a1=1e-12, a3=1)
    assert sol.status == Status.BOUNDARY
    assert sol["x"] == 0


def test_an_overflowing_curvature_is_not_taken_for_a_cancelled_one():
    steep = sm.model(x=sm.Min())(lambda x, a: jnp.cosh(a * (x - 1)))
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(steep, a=[700, 703, 706, 709], options=LOCAL)
    assert sol.converged[2:].all()
    assert_allclose(sol["x"][sol.converged], 1, rtol=1e-10)


def test_is_flat_keeps_a_start_far_out_in_a_narrow_valley_from_being_critical():
    valley = sm.model(x=sm.Min(), y=sm.Min())(lambda x, y, a: (1 - x) ** 2 + a * (y - x * x) ** 2)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(valley, a=[1e4, 1e5], options=sm.Options(initial={"x": -1e5, "y": 1e10}))
    assert_allclose(sol["x"][sol.converged], 1, rtol=1e-10)


def test_overflow_contrast_keeps_the_edge_of_a_formula_from_passing_for_infinity():
    edge = sm.model(x=sm.Min())(lambda x, a: (a - x) ** 4.5)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(edge, a=[3, 50], options=sm.Options(starts=4))
    assert not (sol.converged & np.isinf(sol["x"])).any()


def test_fine_move_and_midway_rounding_keep_a_slow_follower_from_a_wrong_limit():
    @sm.model(x=sm.Min(0, 1), y=sm.Min())
    def follower(x, y, a, p):
        return (1 - x) ** 0.5 + (y - 1 - a * (1 - x) ** p) ** 2

    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(follower, a=[1e-4, 1], p=0.1)
    assert (abs(sol["y"] - 1) <= sol.error).all()


def test_unexplained_lets_steps_reach_an_end_through_the_rounding_of_f():
    magnet = sm.model(m=sm.Min(0, 1))(lambda m, T: m * m / 2 - T * jnp.log(jnp.cosh(m / T)))
    assert sm.solve(magnet, T=1 + 1e-6).status == Status.BOUNDARY


def test_unchecked_lets_the_iteration_close_in_on_a_critical_point():
    magnet = sm.equations(m=sm.Unknown())(lambda m, beta: {"m": jnp.tanh(beta * m)})
    assert (
        sm.solve(magnet, beta=1, options=sm.Options(initial={"m": 0.5})).status == Status.CRITICAL
    )


def test_on_end_takes_an_unknown_to_its_end_with_the_one_that_feeds_it():
    @sm.equations(x=sm.Unknown(0), y=sm.Unknown(0))
    def chain(x, y, a, b):
        return {"x": a * x / (1 + x), "y": y / 2 + b * x}

    sol = sm.solve(chain, a=0.3, b=[3, 100, 1e4])
    assert_array_equal(sol.status, Status.BOUNDARY)
    assert_array_equal(sol["y"], 0)


def test_rounding_ulps_accepts_a_point_on_a_line_of_fixed_points():
    @sm.equations(x=sm.Unknown(), y=sm.Unknown())
    def line(x, y, a):
        return {"x": x - (x + a * y - 1) / 3, "y": y - (x + a * y - 1) / 7}

    a = np.linspace(0.3, 3, 6)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(line, a=a, options=LOCAL)
    assert (abs(sol["x"] + a * sol["y"] - 1) < 1e-10).sum() >= 3


def test_at_end_spares_a_follower_that_has_arrived_the_extrapolation():
    corner = sm.model(x=sm.Min(0, 1), y=sm.Min(0, 1))(lambda x, y, a: a * x + y * y + x * x / y)
    assert_array_equal(sm.solve(corner, a=[0.5, 2]).status, Status.BOUNDARY)
