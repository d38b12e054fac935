import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statmech_jax as sm
from statmech_jax.perceptrons import SphericalRadial, machine, saturation
from tests.perceptrons.reference import ROWS, columns, rows


@pytest.mark.parametrize("K", sorted({row["K"] for row in ROWS["forward"]}))
def test_the_forward_rows_hold(K):
    x, mu, alpha, c1, cK, c2 = columns("forward", "x", "mu", "alpha_c", "c1", "cK", "c2", K=K)
    found = saturation(K, x, **{f"mu{K}": mu})
    np.testing.assert_allclose(found["alpha_c"], alpha, rtol=1e-11)
    np.testing.assert_allclose([found["c1"], found[f"c{K}"]], [c1, cK], rtol=0, atol=1e-11)
    if K == 3:
        np.testing.assert_allclose(found["c2"], c2, rtol=0, atol=1e-11)


@pytest.mark.parametrize("K", [2, 3, 4, 5])
def test_the_multipliers_of_the_inverse_rows_give_their_targets(K):
    x, mu, *expected = columns("inverse", "x", "mu", "alpha_c", "c1", "cK", K=K)
    known = np.isfinite(x) & (x != 0)
    found = saturation(K, x[known], **{f"mu{K}": mu[known]})
    actual = [found["alpha_c"], found["c1"], found[f"c{K}"]]
    np.testing.assert_allclose(actual, np.array(expected)[:, known], rtol=1e-9)


def test_one_perceptron_is_gardner_and_derridas():
    x, alpha, c1 = columns("gardner_derrida", "x", "alpha_c", "c1")
    found = saturation(1, x)
    np.testing.assert_allclose([found["alpha_c"], found["c1"]], [alpha, c1], rtol=1e-11)


@pytest.mark.parametrize(("mu", "counts"), [(0.5, [0]), (1.0, [0, 1]), (1.5, [1])])
def test_infinite_x_gives_the_pure_cases_of_table_1(mu, counts):
    found, pure = saturation(7, np.inf, mu7=mu), machine(7, counts)
    for name in pure.keys() - {"error"}:
        assert found[name] == pytest.approx(pure[name], abs=1e-11)


def test_at_x_zero_nothing_is_asked_and_an_infinite_mu_is_undecided():
    found = saturation(3, [0.0, 0.0, np.nan], mu3=[2.0, np.inf, 1.0])
    np.testing.assert_array_equal(found["alpha_c"], [np.inf, np.nan, np.nan])
    np.testing.assert_array_equal(found["c3"], [0.0, np.nan, np.nan])


def test_derivatives_are_right_at_mu_zero_and_beside_the_cusp():
    results = lambda x, mu: jnp.stack([saturation(3, x, mu3=mu)[n] for n in ("c3", "alpha_c")])
    slopes = jax.jit(jax.jacrev(results, (0, 1)))
    assert slopes(0.3, 0.0)[1][0] == pytest.approx(-0.7195, abs=5e-5)
    for mu in (0.0, -0.6, 1.0, 2.0):
        by_x, by_mu = slopes(0.3, mu)
        np.testing.assert_allclose(
            by_x, (results(0.3 + 1e-6, mu) - results(0.3 - 1e-6, mu)) / 2e-6, 1e-6
        )
        if mu != 1:
            difference = (results(0.3, mu + 1e-7) - results(0.3, mu - 1e-7)) / 2e-7
            np.testing.assert_allclose(by_mu, difference, rtol=1e-5, atol=1e-6)


def test_second_derivatives_survive_the_loop_over_points():
    c2 = lambda x: saturation(2, x, mu2=0.6)["c2"]
    difference = (c2(0.3 + 1e-4) - 2 * c2(0.3) + c2(0.3 - 1e-4)) / 1e-8
    assert jax.jit(jax.hessian(c2))(0.3) == pytest.approx(float(difference), rel=1e-5)


def _general(K, rule=None):
    x, mu, alpha, c = columns("general_mu", "x", "mu", "alpha_c", "c", K=K)
    found = saturation(K, x, rule=rule, **{f"mu{m}": mu[:, m - 2] for m in range(2, K + 1)})
    c_miss = np.max([abs(found[f"c{m + 1}"] - c[:, m]) for m in range(K)], axis=0)
    alpha_err, c_err = columns("general_mu", "alpha_c_err", "c_err", K=K)
    assert np.all(abs(found["alpha_c"] - alpha) <= found["error"] + alpha_err)
    assert np.all(c_miss <= found["error"] + c_err)
    return np.maximum(abs(found["alpha_c"] / alpha - 1), c_miss), found["error"] / alpha


@pytest.mark.parametrize("K", [3, 4])
def test_the_default_rule_has_three_digits_for_any_mu(K):
    assert np.max(_general(K)) < 1e-3


@pytest.mark.parametrize(
    ("rule", "most"),
    [(sm.GaussHermite(31), 0.5), (sm.MonteCarlo(8192), 0.2), (sm.Sobol(8192), 0.1)],
)
def test_every_rule_reports_an_error_that_covers_the_truth(rule, most):
    assert np.max(_general(3, rule)) < most


@pytest.mark.parametrize(
    ("rule", "rtol"), [(sm.GaussHermite(160), 0.03), (sm.MonteCarlo(2**16), 0.05)]
)
def test_derivatives_on_a_grid_approach_the_true_ones(rule, rtol):
    c2 = lambda mu, rule=None: saturation(2, 0.3, mu2=mu, rule=rule)["c2"]
    exact = (c2(0.6 + 1e-6) - c2(0.6 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(lambda mu: c2(mu, rule)))(0.6) == pytest.approx(float(exact), rel=rtol)


def test_second_derivatives_along_rays_approach_the_true_ones():
    c3 = lambda mu, rule=None: saturation(3, 0.3, mu3=mu, rule=rule)["c3"]
    exact = (c3(-0.6 + 1e-4) - 2 * c3(-0.6) + c3(-0.6 - 1e-4)) / 1e-8
    found = jax.jit(jax.hessian(lambda mu: c3(mu, SphericalRadial(2**14))))(-0.6)
    assert found == pytest.approx(float(exact), rel=0.03)


def test_rays_take_negative_x_and_infinite_limits():
    (row,) = rows("inverse", K=3, c1=-0.3)
    found = saturation(3, [row["x"], np.inf], mu2=[1e-12, 0.5], mu3=[row["mu"], 0.0])
    np.testing.assert_allclose(found["alpha_c"], [row["alpha_c"], 4.025191880637], rtol=1e-3)
    np.testing.assert_allclose(found["c1"], [-0.3, 5 / 12], atol=1e-3)


def test_the_default_rule_warns_where_it_loses_its_digits():
    with pytest.warns(sm.ConvergenceWarning, match="1 of 2 points"):
        found = saturation(3, [0.3, 1e-7], mu2=1e-12, mu3=0.5)
    exact = saturation(3, [0.3, 1e-7], mu3=0.5)["alpha_c"]
    assert np.all(abs(found["alpha_c"] - exact) <= found["error"])


def test_spherical_radial_is_a_rule_for_any_integrand():
    points, weights = SphericalRadial(2**12).nodes(3)
    np.testing.assert_allclose(weights @ points**2, 1, atol=0.02)


@pytest.mark.parametrize(
    "make", [sm.perceptrons.correlated, sm.perceptrons.capacity, sm.perceptrons.thermal]
)
def test_a_grid_too_large_for_memory_is_refused_at_once(make):
    with pytest.raises(ValueError, match=r"20\^9 nodes.*SphericalRadial"):
        make(9, rule=sm.GaussHermite(20))


@pytest.mark.parametrize(
    ("K", "arguments", "message"),
    [
        (0, {}, "K = 0 is outside"),
        (2.5, {}, "plain integer"),
        (3, {"mu": 1.0}, "mu2 to mu3"),
        (3, {"mu3": np.nan}, "mu3 is NaN"),
        (3, {"rule": "sobol"}, "SphericalRadial"),
    ],
)
def test_bad_input_is_named(K, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        saturation(K, 0.3, **arguments)
