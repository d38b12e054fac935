import jax
import numpy as np
import pytest
from scipy.special import log_ndtr, logsumexp, softmax

import statmech_jax as sm
from statmech_jax.perceptrons import correlated, thermal
from tests.perceptrons.reference import all_signs, columns


def test_the_forward_rows_are_ground_states():
    x, mu, alpha, c1, c3 = columns("forward", "x", "mu", "alpha_c", "c1", "cK", K=3)
    sharp = x < 10  # beyond, α no longer tells x in float64
    x, mu, alpha, c1, c3 = (column[sharp] for column in (x, mu, alpha, c1, c3))
    found = sm.solve(correlated(3), alpha=alpha, mu3=mu)
    np.testing.assert_allclose(found["x"], x, rtol=1e-9)
    np.testing.assert_allclose([found["c1"], found["c3"]], [c1, c3], rtol=0, atol=1e-9)
    np.testing.assert_allclose(found["g"], alpha * (mu * c3 - 3 * c1), rtol=1e-9)


def test_below_capacity_x_is_infinite_and_every_pattern_has_the_least_energy():
    alpha = np.array([0.0, 0.66, 4.0, 3.6])
    found = sm.solve(correlated(3), alpha=alpha, mu3=[0.0, 0.5, 1.0, 1.5])
    assert np.all(found.status == sm.Status.BOUNDARY)
    assert np.all(found["x"] == np.inf)
    np.testing.assert_allclose(found["g"], alpha * [-3, -2.5, -2, -2.5], atol=1e-12)
    np.testing.assert_allclose(found["c1"], [1, 1, 5 / 12, 1 / 3], atol=1e-11)


def test_an_infinite_mu_is_refused():
    with pytest.raises(ValueError, match="saturation takes that limit"):
        sm.solve(correlated(3), alpha=1.0, mu3=np.inf)


def _by_brute_force(K, q, alpha, beta, mu):
    """βf, c1 and cK of Eqs. 32-33, from a tensor grid and a sum over all signs."""
    t = np.linspace(-7, 7, 57)
    grid = np.stack(np.meshgrid(*[t] * K), axis=-1).reshape(-1, 1, K)
    weights, (signs, V) = softmax(-(grid[:, 0] ** 2).sum(1) / 2), all_signs(K, mu)
    logs = log_ndtr(signs * grid * np.sqrt(q / (1 - q))).sum(-1) - beta * V
    p = weights @ softmax(logs, axis=1)
    entropy = (np.log(1 - q) + q / (1 - q)) / 2
    return -entropy - alpha * weights @ logsumexp(logs, axis=1), p @ signs[:, 0], p @ signs.prod(1)


@pytest.mark.slow
def test_the_thermal_state_is_a_maximum_of_the_printed_free_energy():
    found = sm.solve(thermal(2), alpha=2.0, beta=0.8, mu2=1.5)
    q = float(found["q"])
    low, (f, c1, c2), high = (
        _by_brute_force(2, q + d, 2.0, 0.8, {2: 1.5}) for d in (-1e-4, 0, 1e-4)
    )
    np.testing.assert_allclose(
        [0.8 * found.free_energy, found["c1"], found["c2"]], [f, c1, c2], atol=1e-7
    )
    assert abs(high[0] - low[0]) / 2e-4 < 1e-6
    assert low[0] + high[0] < 2 * f


@pytest.mark.slow
def test_the_thermal_state_tends_to_the_ground_state():
    x, mu, alpha, c1, c2 = (
        column[:4] for column in columns("forward", "x", "mu", "alpha_c", "c1", "cK", K=2)
    )
    found = sm.solve(thermal(2), alpha=alpha, mu2=mu, beta=1e5)
    np.testing.assert_allclose([found["x"], found["c1"], found["c2"]], [x, c1, c2], atol=1e-3)
    np.testing.assert_allclose(found.free_energy, alpha * (mu * c2 - 2 * c1), rtol=1e-3)


def test_at_a_large_beta_the_thermal_averages_are_those_of_the_ground_state():
    x, mu, alpha, c1, c2 = (
        c[:6] for c in columns("forward", "x", "mu", "alpha_c", "c1", "cK", K=2)
    )
    at = lambda x, mu, alpha: thermal(2)(odds=1e5 / x, alpha=alpha, beta=1e5, mu2=mu)
    f, found = jax.jit(jax.vmap(at))(x, mu, alpha)
    expected = [alpha * (mu * c2 - 2 * c1), c1, c2]
    np.testing.assert_allclose([f / 1e5, found["c1"], found["c2"]], expected, atol=1e-3)


@pytest.mark.parametrize(("mu", "atol"), [({3: -0.7}, 1e-7), ({2: 0.4, 3: -0.7}, 1e-4)])
def test_the_thermal_averages_hold_at_three_units(mu, atol):
    controls = {"alpha": 2.0, "beta": 1.0, **{f"mu{m}": value for m, value in mu.items()}}
    f, found = jax.jit(lambda c: thermal(3, (1, *mu))(odds=1.0, **c))(controls)
    expected = _by_brute_force(3, 0.5, 2.0, 1.0, mu)
    np.testing.assert_allclose([f, found["c1"], found["c3"]], expected, atol=atol)
