"""States that a general-purpose solver gets wrong while reporting success."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax import Status
from tests.solver.models import (
    barrier,
    bcs,
    blume_capel,
    cancelling,
    corner,
    cubic,
    degenerate,
    equation_17,
    half_line,
    ledge,
    legendre,
    network,
    ridge,
    two_maxima,
    van_der_waals,
)

pytestmark = pytest.mark.optimized
LOCAL = sm.Options(starts=1)


@pytest.mark.parametrize(("K", "gamma"), [(10, 1e-11), (1e6, 1e-6)])
def test_a_free_energy_with_dependent_bounds_solves_as_printed(K, gamma):
    controls = {"alpha": np.linspace(0.5, 20, 500), "K": K, "gamma": gamma}
    sol = sm.solve(equation_17, **controls)
    assert sol.converged.all()
    reduced = sm.solve(sm.scm.realizable(), **controls)
    assert_allclose(sol["eps_g"], reduced["eps_g"], rtol=0, atol=1e-10)


def test_a_gap_of_any_size_has_ten_digits():
    g = np.append(0.02, np.geomspace(0.005, 5, 200))
    sol = sm.solve(bcs, g=g)
    assert (sol.status == Status.OK).all()
    assert_allclose(sol["gap"], 1 / np.sinh(1 / g), rtol=1e-10)
    assert_allclose(sol["gap"][0], 3.857499696e-22, rtol=1e-9)


def test_a_dilute_gas_is_found_beside_the_liquid():
    P = np.array([4.6415888336e-10, 1e-15, 1e-40])
    sol = sm.solve(van_der_waals, T=0.2, P=P)
    assert_allclose(sol["v"], [1.149031829e9, *(1.6 / 3 / P[1:])], rtol=1e-9)


def test_ridge_regression_with_little_regularisation():
    alpha, lam = np.array([2, 0.5, 2, 1]), np.array([1e-7, 1e-3, 1, 1e-7])
    sol = sm.solve(ridge, alpha=alpha, lam=lam)
    b = alpha + lam - 1
    assert sol.converged.all()
    assert_allclose(sol["chi"], 2 / (b + np.sqrt(b**2 + 4 * lam)), rtol=1e-10)
    assert_allclose(sol["chi"][0], 0.9999998000, rtol=1e-10)


def test_an_inner_variable_takes_its_highest_maximum():
    sol = sm.solve(two_maxima, tilt=[0.1, -0.1, 0.1], coupling=[0, 0, 0.05])
    assert (sol.status == Status.OK).all()
    assert_allclose(sol["q"], [1, -1, 1], atol=0.02)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_point_without_a_minimum_leaves_its_neighbours_alone(mode):
    solve = lambda a: sm.solve(cubic, a=a, options=sm.Options(initial={"x": 1}))
    a = jnp.array([4.0, -1, 9])
    assert_allclose(solve(a)["x"], [2, -5, 3], rtol=1e-13)
    assert_array_equal(solve(a).status, [Status.OK, Status.BOUNDARY, Status.OK])
    assert_allclose(mode(lambda a: solve(a)["x"])(a), np.diag([1 / 4, 0, 1 / 6]), atol=1e-13)


def test_a_root_of_the_gradient_where_f_is_nan_is_no_state():
    model = sm.model(x=sm.Min())(lambda x: x**2 / 2 + x - 0.001 * jnp.log(x))
    assert_allclose(sm.solve(model)["x"], 0.000999001995014, rtol=1e-11)


def test_a_start_of_zero_curvature_moves_on():
    sol = sm.solve(half_line, a3=1 / 3, a2=-1 / 2, options=sm.Options(initial={"x": 0.5}))
    assert_allclose(sol["x"], 1, rtol=1e-13)


@pytest.mark.parametrize(
    ("terms", "x", "status"),
    [
        ({"a1": 1}, 0, Status.BOUNDARY),
        ({"a1": 1e-20, "a2": 1e-20, "c": 1}, 0, Status.BOUNDARY),
        ({"a2": 1, "c": 1}, 0, Status.BOUNDARY),
        ({"root": 1}, 0, Status.BOUNDARY),
        ({"a3": 1}, 0, Status.CRITICAL),
        ({"a3": 1, "c": 1}, 0, Status.CRITICAL),
        ({"tail": 1, "c": 3}, np.inf, Status.BOUNDARY),
        ({"a2": 1, "a1": -2e-20}, 1e-20, Status.OK),
        ({"a2": 1, "a1": -2e-7, "c": 1e12}, 1e-7, Status.OK),
        ({"a2": 0.5, "log": -1e-30}, 1e-15, Status.OK),
        ({"a1": 1, "log": -1e-60}, 1e-60, Status.OK),
        ({"a1": 1, "root": -2e-17}, 1e-34, Status.OK),
        ({"a1": 99, "entropy": 1}, np.exp(-100), Status.OK),
        ({"a1": 1, "log": -1e13, "c": 1e20}, 1e13, Status.OK),
        ({"a1": 1e-40, "tail": 1}, 1e20, Status.OK),
        ({"a1": -1}, np.inf, Status.UNBOUNDED),
        ({"log": 1}, 0, Status.UNBOUNDED),
        ({"log": -1}, np.inf, Status.UNBOUNDED),
        ({"a2": -1, "c": 1}, np.inf, Status.UNBOUNDED),
        ({"a1": -1e-30, "tail": 1}, np.nan, Status.FAILED),
    ],
    ids=str,
)
def test_an_end_is_told_from_a_state_beside_it(terms, x, status):
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(half_line, **terms)
    assert sol.status == status
    assert_allclose(sol["x"], x, rtol=1e-10)


def test_an_end_has_the_limit_of_f():
    assert_allclose(sm.solve(half_line, tail=1, c=3).free_energy, 3, rtol=1e-15)
    assert sm.solve(half_line, root=1).free_energy == 0


def test_a_pressed_variable_is_held_and_one_with_no_gradient_is_not():
    slope = jax.jacfwd(lambda a: sm.solve(half_line, a1=a, a2=1)["x"])(jnp.array([1.0, 0, -1]))
    assert_allclose(np.diag(slope), [0, -0.5, -0.5], atol=1e-12)


def test_an_end_that_moves_carries_its_variable_along():
    sol, slope = jax.jvp(lambda a: sm.solve(corner, a=a), (1.5,), (1.0,))
    assert sol.status == Status.BOUNDARY
    assert_allclose([sol["x"], sol["y"], sol.free_energy], [1.5, 2.25, 12.75], rtol=1e-14)
    assert_allclose([slope["x"], slope["y"], slope.free_energy], [1, 3, 7], rtol=1e-12)


@pytest.mark.parametrize("flat", ["quartic", "ring", "valley"])
def test_a_flat_direction_is_critical(flat):
    sol = sm.solve(degenerate, **{flat: 1})
    assert sol.status == Status.CRITICAL
    assert_allclose(sol.free_energy, 0, atol=1e-20)


def test_only_the_critical_variable_loses_its_derivative():
    slope = jax.jacrev(lambda a: sm.solve(degenerate, a=a, quartic=1)["y"])(2.0)
    assert_allclose(slope, 1, rtol=1e-13)


def test_a_kink_is_located_but_not_converged():
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        sol = sm.solve(degenerate, kink=1, quartic=1)
    assert abs(sol["x"] - 0.3) <= sol.error < 1e-3


def test_cancelled_digits_show_in_the_status_and_the_error():
    a, big = np.random.default_rng(0).uniform(0.1, 0.9, (200, 1)), np.array([1, 1e8, 1e11])
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        sol = sm.solve(cancelling, a=a, big=big)
    wrong = np.abs(sol["x"] - a)
    assert (sol.status[:, 0] == Status.OK).all()
    assert (wrong[np.asarray(sol.converged)] < 1e-10).all()
    assert (wrong[:, 1] <= sol.error[:, 1]).all()
    assert (wrong[:, 2] <= sol.error[:, 2]).mean() > 0.9
    assert (sol.error[:, 1:] < 1e-13 * big[1:]).all()


def test_fifty_variables_with_a_vector_observable():
    rng, T = np.random.default_rng(1), np.array([1.5, 3.0])
    J, h = rng.normal(size=(50, 50)) / 20, rng.normal(size=50)
    J = J + J.T
    sol, pull = jax.vjp(lambda h: sm.solve(network, J=J, h=h, T=T)._values, h)
    assert sol["m"].shape == sol["field"].shape == (2, 50)
    assert_allclose(sol["m"], np.tanh(sol["field"] / T[:, None]), atol=1e-12)
    weights = jax.tree.map(jnp.zeros_like, sol) | {"m": jnp.zeros((2, 50)).at[0, 3].set(1)}
    response = np.linalg.inv(np.diag(T[0] / (1 - sol["m"][0] ** 2)) - J)
    assert_allclose(pull(weights)[0], response[3], atol=1e-11)


def test_mirror_images_tie_where_the_terms_of_f_cancel():
    sol = sm.solve(blume_capel, T=np.linspace(0.05, 0.75, 80)[:, None], D=np.linspace(0, 0.65, 80))
    assert (sol["m"] > -1e-10).all()


def test_a_state_that_a_finer_rule_removes_is_not_critical():
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(legendre, a=[3, 30], options=sm.Options(starts=16))
    # Near t = 30 the integrand overflows, and it depends on rounding whether a start gets through.
    assert sol.converged[0]
    assert_allclose(sol["t"][sol.converged], sol["a"][sol.converged], rtol=1e-10)


def test_f_that_falls_without_limit_toward_a_coarse_end_has_no_state():
    with pytest.warns(sm.ConvergenceWarning, match="40 of 40 points are UNBOUNDED"):
        sm.solve(equation_17, alpha=np.linspace(0.5, 20, 40), K=10, gamma=2, options=LOCAL)


def test_a_state_between_the_walls_of_a_coarse_end_is_found_with_its_partner():
    gap = np.geomspace(1e-14, 1e-9, 11)
    sol = sm.solve(barrier, gap=gap, options=LOCAL)
    assert_allclose(sol["q"], 1 - gap, rtol=0, atol=1e-15)


def test_a_start_that_leaps_past_a_well_onto_a_known_end_still_turns_back():
    # As a pure number, the scale is not brought near 1 by a choice of units.
    far = sm.model(x=sm.Min(0, start=1e13))(lambda x, decade: ledge(x, 10**decade))
    sol = sm.solve(far, decade=np.linspace(6, 10, 600), options=sm.Options(starts=3))
    assert_allclose(sol["x"], 0.01 * 10 ** sol["decade"], rtol=0.03)


def test_a_local_solve_from_a_maximum_goes_to_the_larger_value_whatever_the_rounding():
    alpha = np.linspace(8, 12, 200)
    sol = sm.solve(sm.scm.site_symmetric(), alpha=alpha, K=5, options=LOCAL)
    assert (sol["R"] > sol["S"]).all()


def test_two_wells_in_a_far_wider_domain_are_told_apart():
    tilted = lambda x, h: (x**2 - 1) ** 2 + h * x**3 - 0.3 * h * x
    h = np.linspace(-0.1, 0.1, 100)
    wide, snug = (sm.solve(sm.model(x=sm.Min(-b, b))(tilted), h=h) for b in (1e8, 2))
    assert_allclose(wide.free_energy, snug.free_energy, rtol=1e-9)
    assert_array_equal(np.sign(wide["x"]), -np.sign(h))
