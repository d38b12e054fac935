"""The classics that have a law, an integral or a vector loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from benchmarks import scripts
from statmech_jax import classics
from tests.laws.reference import columns

slow = pytest.mark.slow
ALPHAS, SPECTRUM = np.array([0.5, 1, 4]), np.array([0.1, 0.5, 1, 3])


def test_robust_regression():
    rows = columns("huber")
    exact, sol = rows.pop("mse"), sm.solve(classics.robust_regression(), **rows)
    assert sol.converged.all()
    assert_allclose(sol["mse"], exact, rtol=1e-10)


def test_the_gap_of_bcs():
    rows = columns("bcs")
    sol = sm.solve(classics.bcs(), g=rows["g"], T=[rows["T"], [0, 0], 1.001 * rows["Tc"]])
    assert sol.converged.all()
    assert_allclose(sol["gap"], [rows["gap"], 1 / np.sinh(1 / rows["g"]), [0, 0]], rtol=1e-10)


@pytest.mark.parametrize("row", [0, 1])
@slow
def test_the_transition_of_bcs(row):
    g, Tc = (columns("bcs")[name][row] for name in ("g", "Tc"))
    (found,) = sm.branches(classics.bcs(), "T", (Tc / 3, 2 * Tc), g=g).transitions
    assert found.kind == "continuous"
    assert_allclose(found.value, Tc, rtol=1e-9)


@pytest.mark.parametrize("row", [0, 1])
@slow
def test_the_thresholds_of_noiseless_compressed_sensing(row):
    rho, alpha = (columns("amp_threshold")[name][row] for name in ("rho", "alpha"))
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED for alpha"):
        diagram = sm.branches(classics.compressed_sensing(), "alpha", (rho / 2, 0.7), rho=rho)
    found = {transition.kind: transition.value for transition in diagram.transitions}
    assert_allclose(found["spinodal"], alpha, rtol=1e-9)
    (onset,) = (t for t in diagram.transitions if t.kind == "first_order")
    assert abs(onset.value - rho) <= onset.error < 0.01


def test_compressed_sensing_with_noise():
    sol = sm.solve(classics.compressed_sensing(), alpha=ALPHAS / 8, noise=scripts.NOISE)
    assert_allclose(sol["mse"], scripts.compressed_sensing(ALPHAS / 8, fine=True), rtol=1e-9)


def test_ridge_regression_on_a_spectrum():
    sol = sm.solve(classics.spectral_ridge(SPECTRUM), alpha=ALPHAS, lam=scripts.LAM)
    assert_allclose(sol["mse"], scripts.spectral_ridge(ALPHAS, SPECTRUM, fine=True), rtol=1e-10)


def test_a_flat_spectrum_is_plain_ridge_regression():
    models = classics.spectral_ridge(sm.laws.Discrete(1)), classics.ridge()
    assert_allclose(*(sm.solve(m, alpha=ALPHAS, lam=0.3)["mse"] for m in models), rtol=1e-10)


@slow
def test_logistic_regression_on_a_spectrum():
    sol = sm.solve(classics.spectral_classification(SPECTRUM), alpha=ALPHAS, lam=scripts.LAM)
    assert_allclose(sol["q"], scripts.spectral_logistic(ALPHAS, SPECTRUM, fine=True), rtol=1e-9)


@slow
def test_three_clusters():
    sol = sm.solve(classics.three_clusters(), alpha=ALPHAS, lam=scripts.LAM)
    assert sol.converged.all()
    assert_allclose(sol["q"], scripts.three_clusters(ALPHAS, fine=True), rtol=1e-9)


@pytest.mark.parametrize("spectrum", [[1, -1], [], np.eye(2), [1, np.nan]])
def test_a_bad_spectrum_is_named(spectrum):
    with pytest.raises(ValueError, match="spectrum has"):
        classics.spectral_ridge(spectrum)
