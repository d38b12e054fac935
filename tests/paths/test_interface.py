"""Labels, pictures, pickles, and the errors for bad input."""

import pickle
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import statmech_jax as sm
from tests.paths.models import TIMES, growth, logistic

START = {"x": 0.1}
DRIVEN = sm.dynamics(x=sm.Unknown())(lambda x, t, r: {"x": r * t})
MAP = sm.equations(x=sm.Unknown())(lambda x, t: {"x": t * x})


def test_labels_align_and_the_times_get_their_own():
    r = pd.Series([1.0, 2.0], pd.Index(["slow", "fast"], name="kind"))
    x0 = pd.Series([0.2, 0.1], r.index[::-1])
    data = sm.evolve(growth, TIMES, {"x": x0}, r=r).to_xarray()
    assert data["x"].dims == ("kind", "t")
    np.testing.assert_allclose(data["x"].sel(kind="fast", t=2), logistic(2, 0.2, 2), rtol=1e-9)
    days = xr.DataArray(TIMES, {"day": list("abcdefgh")})
    data = sm.evolve(growth, days, {"x": x0}, r=r).to_xarray()
    assert data["x"].dims == ("kind", "day") and data["t"].sel(day="b") == 2


def test_a_path_is_drawn_over_time_and_can_be_pickled():
    path = pickle.loads(pickle.dumps(sm.evolve(growth, TIMES, START, r=[1, 2])))
    assert path.to_xarray()["x"].dims == ("r", "t")
    ax = path.plot()
    assert [line.get_xdata().tolist() for line in ax.lines] == [TIMES.tolist()] * 2
    plt.close(ax.figure)
    assert pickle.loads(pickle.dumps(growth)).gives_rates


def test_an_empty_grid_gives_an_empty_solution():
    assert sm.evolve(growth, TIMES, START, r=[])["x"].shape == (0, 8)


def test_equations_may_keep_t_as_a_control():
    path = sm.iterate(MAP, 2, {"x": 1}, t=3)
    assert path["x"].tolist() == [1, 3, 9] and path["time"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("t", "initial", "more", "error", "message"),
    [
        ([0, 2, 1], START, {}, ValueError, r"t must be in ascending order, but t\[2\] = 1"),
        ([0, np.inf], START, {}, ValueError, "t holds inf"),
        ([0, np.nan], START, {}, ValueError, "t holds nan"),
        ([-1, 1], START, {}, ValueError, r"t holds -1.0.*\[0, inf\)"),
        ([[1]], START, {}, ValueError, "t has shape"),
        ([], START, {}, ValueError, "t has shape"),
        (1, {}, {}, TypeError, "initial value of 'x' is missing"),
        (1, 0.1, {}, TypeError, "initial = 0.1 must map"),
        (1, {"x": 1, "y": 1}, {}, TypeError, "initial has 'y'"),
        (1, {"x": [1, -1]}, {}, ValueError, "initial x = -1.0 is outside its range"),
        (1, {"x": np.nan}, {}, ValueError, "initial x = nan must be finite"),
        (1, START, {"x": 1}, TypeError, "'x' is an unknown"),
        (1, START, {"k": -1}, ValueError, "k = -1 is outside its range"),
        (1, START, {"until": {"y": 1}}, TypeError, "until has 'y'"),
        (1, START, {"until": 1}, TypeError, "until = 1 must map one result"),
        (1, START, {"options": sm.Options(initial=START)}, TypeError, "third argument"),
    ],
)
def test_bad_input_is_named(t, initial, more, error, message):
    with pytest.raises(error, match=message):
        sm.evolve(growth, t, initial, r=1, **more)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sm.evolve(sm.classics.curie_weiss(), 1, {"m": 0}, T=1), "is a free energy"),
        (lambda: sm.iterate(growth, 3, START, r=1), "use sm.evolve"),
        (lambda: sm.iterate(MAP, 2.5, START, t=1), "steps = 2.5"),
        (lambda: sm.evolve(DRIVEN, 1, START, r=1, t=1), "second argument"),
        (lambda: sm.solve(DRIVEN, r=1), "depends on time"),
        (lambda: sm.states(DRIVEN, r=1, t=0), "depends on time"),
        (lambda: sm.branches(DRIVEN, "r", (0, 1)), "depends on time"),
        (lambda: sm.sweep(DRIVEN, {"r": [0, 1]}), "depends on time"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.slow
def test_diffrax_loads_on_first_use_even_under_jit():
    script = """
import sys, jax, statmech_jax as sm
assert "diffrax" not in sys.modules
decay = sm.dynamics(x=sm.Unknown())(lambda x: {"x": -x})
end = lambda x: sm.evolve(decay, 1, {"x": x})["x"]
assert abs(jax.jit(end)(1.0) - end(1.0)) < 1e-12
"""
    subprocess.run([sys.executable, "-c", script], check=True)
