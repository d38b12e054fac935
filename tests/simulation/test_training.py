import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom, chi2, norm

import statmech_jax as sm


def separable(patterns, weights):
    """Cover's probability that random patterns can be stored."""
    return binom.cdf(weights - 1, patterns - 1, 0.5)


def test_one_perceptron_follows_covers_count_and_has_capacity_two():
    result = sm.perceptrons.simulate(1, alpha=[1.5, 2, 2.5], N=20, samples=400, steps=1)
    assert result.exact
    exact = separable(np.array([30, 40, 50]), 20)
    assert (abs(result["solved"] - exact) < 4 * result.error["solved"]).all()
    assert abs(result["alpha_c"][0] - 2) < 4 * result.error["alpha_c"][0] < 0.07


def test_the_and_machine_fails_with_its_first_unit_just_below_two_over_k():
    result = sm.perceptrons.simulate(3, alpha=0.3, N=180, decoder="and", samples=60)
    exact = (1 + (separable(np.arange(1, 400), 60) ** 3).sum()) / 180
    assert abs(result["alpha_c"] - exact) < 4 * result.error["alpha_c"] < 0.03
    assert result["stored"] == result["c1"] == result["c3"] == 1


def test_above_capacity_training_comes_near_gardner_and_derridas_bound():
    result = sm.perceptrons.simulate(1, alpha=4, N=50)
    bound = norm.sf(np.sqrt(chi2.ppf(2 / 4, 3)))
    assert bound < 1 - result["stored"] < 2 * bound
    assert result["c1"] == pytest.approx(2 * result["stored"] - 1)


def test_a_committee_stores_more_than_a_perceptron_and_says_that_this_is_a_bound():
    result = sm.perceptrons.simulate(3, alpha=[1.5, 2.2], N=90, decoder="committee", samples=6)
    assert result["solved"][0] == 1 and result["stored"][1] > 0.99
    # No pattern has two or three negative units, which leaves one free share.
    assert_allclose([result["c2"][0], result["c3"][0]], np.array([2, 3]) * result["c1"][0] - [1, 2])
    assert not result.exact and "alpha_c" not in result and "lower bound" in repr(result)


def test_a_chemical_potential_steers_its_correlation():
    result = sm.perceptrons.simulate(2, alpha=0.5, N=40, mu2=3, samples=4, steps=300)
    assert (result["c2"], result["c1"], result["energy"], result["stored"]) == (-1, 0, -3, 1)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"N": 31}, ValueError, "multiple of K"),
        ({"alpha": 0}, ValueError, "no pattern"),
        ({"alpha": []}, ValueError, "one or more"),
        ({"mu4": 1}, TypeError, "mu2 to mu3"),
        ({"mu3": np.inf}, ValueError, "finite"),
        ({"mu3": 1, "decoder": "and"}, TypeError, "not both"),
    ],
)
def test_bad_input_gets_a_clear_error(settings, error, message):
    with pytest.raises(error, match=message):
        sm.perceptrons.simulate(3, **{"alpha": 1, "N": 30, **settings})
