import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import statmech_jax as sm
from statmech_jax.reproduce.committee_transition import relu_or_erf
from tests.scm import reference
from tests.scm.reference import KERNELS, columns


def solve(activation="relu", **controls):
    # Compiling takes longer than all the tests, so one model serves both activations.
    return sm.solve(relu_or_erf(), erf=activation == "erf", **controls)


def assert_rows(sol, rows):
    assert sol.converged.all()
    assert_allclose(sol["eps_g"], rows["eps_g"], rtol=0, atol=1e-11)
    for name in ("R", "S", "C"):
        assert_allclose(sol[name], rows[name], rtol=1e-9, atol=1e-25)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_the_reference_rows_hold(activation):
    rows = columns("site_symmetric", activation=activation)
    assert_rows(solve(activation, alpha=rows["alpha"], K=rows["K"]), rows)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_every_stable_branch_is_reached_from_its_own_R(activation):
    rows = columns("site_symmetric_branches", activation=activation, stable_in_ansatz=True)
    options = sm.Options(initial={"R": rows["R"], "S": rows["S"]})
    sol = solve(activation, alpha=rows["alpha"], K=rows["K"], options=options)
    assert_rows(sol, rows)
    assert_allclose(sol.free_energy, rows["f_per_K"], rtol=1e-13)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_results_are_stationary_points_of_the_printed_free_energy(activation):
    rng = np.random.default_rng(1)
    alpha, K = 10 ** rng.uniform(-3, 5, 12), np.round(2 * 10 ** rng.uniform(0, 9, 12))
    sol = solve(activation, alpha=alpha, K=K)
    assert sol.converged.all()
    for i in range(12):
        f, eps_g = reference.site_symmetric(KERNELS[activation], alpha[i], K[i])
        point = [sol[name][i] for name in "RSC"]
        exact = reference.stationary(f, point)
        found = [*point, sol["eps_g"][i], sol.free_energy[i]]
        assert_allclose(found, np.array([*exact, eps_g(*exact), f(*exact)], float), rtol=1e-8)


@pytest.mark.parametrize(
    ("activation", "K", "crossing"),
    [
        ("relu", 3, 6.2469863037978568),
        ("relu", 100, 6.2832275046965022),
        ("erf", 3, 34.431145650750355),
        ("erf", 5, 45.913720210018648),
        ("erf", 10, 56.435795785523936),
        ("erf", np.inf, 69.087482942563874),
    ],
)
def test_the_search_changes_sides_at_a_first_order_transition(activation, K, crossing):
    distance = np.geomspace(3e-8, 0.3, 40) * np.array([[-1], [1]])
    sol = solve(activation, alpha=crossing * (1 + distance), K=K)
    assert ((sol["R"] - sol["S"] > 1e-3) == (distance > 0)).all()


def test_a_trillion_units_are_as_good_as_infinitely_many():
    sol = solve(alpha=np.array([[3], [6.3], [50]]), K=[1e12, 1e40, 1e300, np.inf])
    assert sol.converged.all()
    for name in ("R", "eps_g", "free_energy"):
        assert_allclose(sol[name], np.tile(sol[name][:, -1:], 4), rtol=0, atol=1e-9)


def test_one_unit_is_a_perceptron():
    # R/(1 - R²) = alpha h'(R)
    R = brentq(lambda R: R / (1 - R**2) - 5 * math.acos(-R) / (2 * math.pi), 0, 0.999, xtol=1e-15)
    sol = solve(alpha=5, K=1)
    assert_allclose([sol["R"], sol["S"], sol["C"]], [R, 0, 0], rtol=1e-11)
    assert_allclose(sol["eps_g"], float(0.5 - KERNELS["relu"](R)), rtol=1e-11)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_of_two_mirror_images_the_one_with_R_above_S_is_reported(activation):
    sol = solve(activation, alpha=np.geomspace(70, 1e9, 100)[:, None], K=[2, 1e15, np.inf])
    assert (sol["R"] - sol["S"] > 0.1).all()


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_the_error_decays_as_one_over_twice_the_load(activation):
    sol = solve(activation, alpha=1e7, K=[1, 2, 10, 1e6, np.inf])
    assert sol.converged.all()
    assert_allclose(sol["eps_g"], 1 / 2e7, rtol=1e-3)


def test_without_data_nothing_is_learnt():
    sol = solve(alpha=0, K=[1, 2, 1e9])
    assert_allclose([sol["R"], sol["S"], sol["C"], sol.free_energy], 0, atol=1e-12)
    assert_allclose(sol["eps_g"], 1 / 2 - 1 / (2 * math.pi), rtol=1e-12)


def test_the_slope_of_the_free_energy_is_the_error():
    alpha, K = np.array([3.0, 9.0, 3.0, 9.0, 9.0]), np.array([5, 5, np.inf, np.inf, 1])
    slope = jax.grad(lambda alpha: solve(alpha=alpha, K=K).free_energy.sum())(alpha)
    assert_allclose(slope, solve(alpha=alpha, K=K)["eps_g"], rtol=1e-11)
