import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import brentq, curve_fit

import statmech_jax as sm
from tests.studies.models import LOCAL, magnet, pair, spring

TS = np.linspace(0.0, 4, 21)
NOISE = np.random.default_rng(0).normal(size=TS.size)


@sm.model(x=sm.Min(), rate=sm.Control(0), floor=sm.Control(0, lambda height: height), options=LOCAL)
def decay(x, t, height, rate, floor=0.0, gain=1.0, size=jnp.inf):
    y = gain * (floor + (height - floor) * jnp.exp(-rate * t)) + 1 / size
    return x**2 / 2 - y * x, {"twice": 2 * x}


def curve(t, height=2.0, rate=0.7, floor=0.0):
    return floor + (height - floor) * np.exp(-rate * t)


DATA = curve(TS) + 0.02 * NOISE


def fit(data=DATA, free=None, fixed=None, **arguments):
    free = free or {"height": 1.0, "rate": 2.0}
    return sm.fit(decay, {"x": data}, free=free, fixed={"t": TS} | (fixed or {}), **arguments)


@pytest.mark.parametrize("sigma", [None, 0.02, np.linspace(0.01, 0.05, 21)])
def test_values_and_covariance_are_those_of_scipy(sigma):
    spread = None if sigma is None else sigma + 0 * TS
    values, covariance = curve_fit(curve, TS, DATA, [2, 1], spread, sigma is not None, xtol=1e-14)
    result = fit(sigma=sigma)
    assert result.converged and result.dof == 19
    assert_allclose(list(result.values.values()), values, rtol=1e-6)
    assert_allclose(result.covariance, covariance, rtol=1e-4)


@pytest.mark.parametrize("start", [(1e-3, 0.0), (1e3, 5.0), (0.0, 1.0), (50.0, 1e-6)])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_exact_data_are_met_from_far_away_in_any_units(start, unit):
    free = {"height": start[0], "rate": start[1] / unit}
    result = fit(curve(TS), free, {"t": TS * unit})
    assert result.converged
    assert_allclose([result.values["height"], result.values["rate"] * unit], [2, 0.7], rtol=1e-8)


@pytest.mark.slow
def test_errors_of_K_from_learning_curves_cover_the_truth_at_their_stated_rate():
    model, fixed = sm.scm.aggregated(), {"alpha": np.linspace(1, 12, 24), "N": 1e4, "M": 10}
    exact, rng = np.asarray(sm.solve(model, K=12, **fixed)["eps_g"]), np.random.default_rng(1)
    pulls = []
    for _ in range(100):
        data = {"eps_g": exact + 0.005 * rng.normal(size=exact.size)}
        result = sm.fit(model, data, free={"K": 8.0}, fixed=fixed, sigma=0.005)
        assert result.converged
        pulls.append(abs(result.values["K"] - 12) / result.errors["K"])
    for width in (1, 2):
        rate = 2 * stats.norm.cdf(width) - 1
        assert stats.binomtest(sum(p < width for p in pulls), 100, rate).pvalue > 0.01


@pytest.mark.parametrize("start", [1.0, 1e9])
def test_K_is_found_from_the_end_of_its_range_and_from_a_plateau(start):
    model, fixed = sm.scm.aggregated(), {"alpha": np.linspace(1, 12, 24), "N": 1e4, "M": 10}
    data = {"eps_g": sm.solve(model, K=12, **fixed)["eps_g"]}
    assert sm.fit(model, data, free={"K": start}, fixed=fixed).values["K"] == pytest.approx(12)


def test_a_control_that_the_data_allow_to_be_infinite_gets_no_finite_error():
    # With 1/size = 0.03 ± 0.02, the curvature alone would claim size = 33 ± 22.
    fixed = {"t": np.zeros(1), "rate": 1.0}
    with pytest.warns(sm.ConvergenceWarning, match="cannot determine size"):
        fit([2.03], {"size": 10.0}, fixed | {"height": 2.0}, sigma=0.02)


def test_a_start_that_puts_a_datum_on_the_critical_point_is_left_behind():
    T = np.linspace(0.5, 1.5, 11)
    m = [brentq(lambda m, t=t: np.tanh(1.25 * m / t) - m, 1e-6, 1) if t < 1.25 else 0 for t in T]
    result = sm.fit(magnet, {"m": m}, free={"J": 1.0}, fixed={"T": T})
    assert result.values["J"] == pytest.approx(1.25, rel=1e-8)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()])
def test_any_optax_optimiser_finds_the_same_minimum(optimizer):
    result = fit(optimizer=optimizer)
    assert result.converged
    assert result.values == pytest.approx(fit().values, rel=1e-4)


def test_several_results_are_weighed_by_their_own_sigma():
    data, sigma = {"x": 1.0, "energy": 0.6}, {"x": 0.1, "energy": 0.1}
    result = sm.fit(spring, data, free={"k": 3.0}, sigma=sigma)
    assert 1 / result.values["k"] == pytest.approx((1 + 0.5 * 0.6) / 1.25)


def test_repeats_and_an_array_valued_control():
    result = sm.fit(pair, {"x": [[1, 2], [3, 2]]}, free={"h": [0, 0]}, fixed={"k": 1}, sigma=1)
    assert_allclose(result.values["h"], [2, 4])
    assert_allclose(result.errors["h"], np.array([1, 2]) / np.sqrt(2))


def test_a_control_stops_at_the_end_of_its_range_and_says_so():
    data, free = curve(TS, floor=-0.1), {"rate": 1.0, "floor": 0.5}
    with pytest.warns(UserWarning, match="floor lies at an end"):
        result = fit(data, free, {"height": 2.0})
    (rate,), _ = curve_fit(lambda t, rate: curve(t, rate=rate), TS, data, xtol=1e-14, ftol=1e-14)
    assert result.converged
    assert result.values == {"rate": pytest.approx(rate, rel=1e-6), "floor": 0.0}


def test_a_range_that_moves_with_another_free_control_is_kept():
    with pytest.warns(UserWarning):
        result = fit(curve(TS, 1, 0.7, 2), {"height": 3.0, "floor": 1.0}, {"rate": 0.7})
    assert result.values["floor"] <= result.values["height"]
    assert not result.converged or result.values["floor"] == pytest.approx(
        curve(TS, 1, 0.7, 2).mean()
    )


GAP = np.arange(21) % 7 == 3


@pytest.mark.parametrize(
    "arguments",
    [
        {"data": np.where(GAP, np.nan, DATA)},
        {"data": np.ma.array(np.where(GAP, 99, DATA), mask=GAP)},
        {"data": [None if gap else value for gap, value in zip(GAP, DATA, strict=True)]},
        {"sigma": np.where(GAP, np.nan, 0.02)},
        {"fixed": {"t": np.where(GAP, np.nan, TS)}},
    ],
)
def test_missing_data_are_skipped_and_counted(arguments):
    with pytest.warns(UserWarning, match="Skipped 3 missing of 21"):
        result = fit(**arguments)
    assert result.converged and result.skipped == 3
    assert result.values == pytest.approx(fit(DATA[~GAP], fixed={"t": TS[~GAP]}).values)


@pytest.mark.parametrize(
    ("free", "fixed", "undetermined"),
    [
        ({"height": 1.0, "rate": 1.0, "gain": 1.0}, {}, ("height", "gain")),
        ({"height": 1.0, "rate": 1.0}, {"t": 0 * TS}, ("rate",)),
        ({"height": 1.0, "rate": 1.0, "size": 1e12}, {}, ("size",)),
    ],
)
def test_what_the_data_cannot_determine_is_named(free, fixed, undetermined):
    data = curve(fixed.get("t", TS)) + 0.02 * NOISE
    with pytest.warns(sm.ConvergenceWarning, match="cannot determine"):
        result = fit(data, free, fixed, sigma=0.02)
    assert result.undetermined == undetermined and not result.converged
    for name, truth in {"height": 2, "rate": 0.7}.items():
        assert abs(result.values[name] - truth) < 4 * result.errors[name]
        assert np.isinf(result.errors[name]) == (name in undetermined)


def test_a_control_in_which_the_curve_saturates_is_undetermined():
    with pytest.warns(sm.ConvergenceWarning, match="cannot determine rate"):
        fit(curve(TS, rate=100) + 0.02 * NOISE, sigma=0.02)


def test_a_fit_that_runs_out_of_steps_says_so():
    with pytest.warns(sm.ConvergenceWarning, match="No minimum was reached in 1 steps"):
        assert not fit(max_steps=1).converged


def test_a_model_that_misses_the_data_says_so():
    with pytest.warns(UserWarning, match="far too large"):
        fit(sigma=0.002)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"free": {"height": 1.0, "rate": -1.0}}, ValueError, "rate = -1 is outside its range"),
        ({"free": {"height": 1.0, "rat": 1.0}}, TypeError, "Did you mean 'rate'"),
        ({"free": {"height": [1, 2], "rate": 1}}, ValueError, "one finite number"),
        ({"fixed": {"rate": 1.0}}, ValueError, "both free and fixed"),
        ({"data": DATA[:-1]}, ValueError, r"shape \(20,\)"),
        ({"data": DATA[:, None]}, ValueError, r"shape \(21, 1\)"),
        ({"data": DATA * np.nan}, ValueError, "all of it is missing"),
        ({"data": np.where(GAP, np.inf, DATA)}, ValueError, "infinite"),
        ({"sigma": 0}, ValueError, "positive"),
        ({"sigma": [1, 2]}, ValueError, "sigma has shape"),
        ({"sigma": {"y": 1}}, ValueError, "sigma has the names"),
        ({"optimizer": optax.adam}, TypeError, "optax.adam"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fit(**arguments)


@pytest.mark.parametrize("start", [5.0, 50.0])
def test_a_far_start_does_not_leap_to_where_the_model_saturates(start):
    magnet, h = sm.classics.curie_weiss(), np.linspace(0.05, 1, 10)
    data = {"m": sm.solve(magnet, T=1.5, h=h)["m"]}
    found = sm.fit(magnet, data, free={"T": start}, fixed={"h": h})
    assert found.converged and found.values["T"] == pytest.approx(1.5, rel=1e-9)


def test_controls_may_differ_by_twenty_orders_of_magnitude():
    model = sm.model(x=sm.Min())(lambda x, k, c, h: k * x**2 / 2 - x * jnp.tanh(c * h))
    h = np.linspace(0.1, 2, 8) * 1e20
    data = {"x": np.tanh(1e-20 * h) / 2}
    found = sm.fit(model, data, free={"k": 1.0, "c": 2e-20}, fixed={"h": h})
    assert_allclose([found.values["k"], found.values["c"]], [2, 1e-20], rtol=1e-8)
