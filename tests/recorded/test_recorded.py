"""The engine gives the results on record, with either driver and under `jit`."""

import gc
import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import statmech_jax as sm
from statmech_jax.solver.drivers import choice
from tests.recorded import cases

pytestmark = pytest.mark.optimized
RECORD = json.loads(Path(__file__).with_name("results.json").read_text(encoding="utf-8"))
# Compilation decides which cases are run in which way, and which of those are `slow`.
LONG = ["correlated_rsb", "gardner", "hopfield", "krauth_mezard", "thermal"]
LONG += ["sk_rsb", "lasso", "bayes_binary"]
NEVER_FUSED = ["sk_rs", "sk_rsb", "lasso", "bayes_spherical", "bayes_binary"]
FUSED = [name for name in cases.CASES if name not in NEVER_FUSED]
QUICKLY_FUSED = ["curie_weiss", "potts", "site_symmetric", "sk", "hinge"]
JITTED = ["sk", "toggle", "hinge", "spiked_matrix"]
QUICKLY_JITTED = ["sk", "toggle"]


def marked(names, is_slow):
    return [pytest.param(n, marks=pytest.mark.slow) if is_slow(n) else n for n in names]


def assert_close(name, new, old, allowed):
    """`allowed` has the points along its axes, and is relative to max(1, |old|)."""
    new, old = np.asarray(new), np.asarray(old)
    with np.errstate(invalid="ignore"):
        close = np.abs(new - old).T <= (allowed.T * np.maximum(1, np.abs(old)).T)
    same = close.T | (new == old) | (np.isnan(new) & np.isnan(old))
    assert same.all(), f"{name} is {new[~same]}, but {old[~same]} is on record"


def accuracy(name):
    """The tolerance, or the error on record where that is larger, for each of two results."""
    tolerance = cases.call(name)[0].options.tolerance or 1e-10
    return 2 * np.fmax(tolerance, RECORD[name]["error"])


def assert_on_record(name, sol):
    assert_array_equal(sol.status, RECORD[name]["status"])
    for result, values in RECORD[name]["values"].items():
        assert_close(result, sol[result], values, accuracy(name))


@pytest.mark.parametrize("name", marked(cases.CASES, lambda name: name in LONG))
def test_statuses_values_and_derivatives_are_those_on_record(name):
    new, old = cases.results(name), RECORD[name]
    assert_array_equal(new["status"], old["status"])
    assert new["values"].keys() == old["values"].keys()
    for result in old["values"]:
        assert_close(result, new["values"][result], old["values"][result], accuracy(name))
        assert_close(f"d {result}", new["slopes"][result], old["slopes"][result], accuracy(name))


@pytest.mark.parametrize("name", marked(FUSED, lambda name: name not in QUICKLY_FUSED))
def test_the_fused_driver_gives_them_too(name, monkeypatch):
    monkeypatch.setattr(choice, "WORTH_FUSING", 0)
    model, controls = cases.call(name)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        sol = sm.solve(model, **controls)
    model._cache.clear()  # all these searches together would map more memory than Linux allows
    gc.collect()
    assert_on_record(name, sol)


@pytest.mark.parametrize("name", marked(JITTED, lambda name: name not in QUICKLY_JITTED))
def test_so_does_a_solve_under_jit(name):
    model, controls = cases.call(name)
    solve = jax.jit(lambda controls: sm.solve(model, **controls))
    assert_on_record(name, solve({n: np.asarray(value, float) for n, value in controls.items()}))
