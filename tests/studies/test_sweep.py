import logging
import sys
import types
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax.studies import executors
from statmech_jax.studies.grid import Tiling
from tests.studies.models import magnet, pair, spring

KS, HS = np.linspace(1, 3, 7), np.array([-1.0, 0.5, 2.0])


def test_axes_are_the_lists_in_their_order_and_numbers_are_coordinates():
    ds = sm.sweep(magnet, {"h": [0.1, 0.2], "T": KS})
    assert ds["m"].dims == ("h", "T")
    assert ds["J"].item() == 1.0
    assert list(ds.data_vars) == ["m", "free_energy", "status", "error"]
    assert_allclose(ds["m"], np.tanh((ds["m"] + ds["h"]) / ds["T"]), rtol=1e-10)


@pytest.mark.parametrize("chunk", [None, 1, 2, 5, 15])
def test_values_and_gradients_match_the_closed_form_in_any_chunks(chunk):
    ds = sm.sweep(spring, {"k": KS, "h": HS}, gradients=["x", "free_energy"], chunk=chunk)
    k, h = np.meshgrid(KS, HS, indexing="ij")
    assert_allclose(ds["x"], h / k, rtol=1e-10)
    assert_allclose(ds["d_x_d_k"], -h / k**2, rtol=1e-10)
    assert_allclose(ds["d_x_d_h"], 1 / k, rtol=1e-10)
    assert_allclose(ds["d_free_energy_d_h"], -h / k, rtol=1e-10)


def test_a_sweep_finds_the_states_of_solve_across_a_first_order_line():
    T, h = np.linspace(0.2, 1.5, 30), np.linspace(-0.3, 0.3, 40)
    ds = sm.sweep(magnet, {"T": T, "h": h}, chunk=170)
    assert_allclose(ds["m"], sm.solve(magnet, T=T[:, None], h=h)["m"], rtol=1e-9)
    assert (np.sign(ds["m"]) == np.sign(ds["h"])).all()


def test_chunks_after_the_first_compile_nothing(caplog):
    sm.sweep(spring, {"k": np.linspace(1, 2, 20)}, gradients="x", chunk=10)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        sm.sweep(spring, {"k": np.linspace(1, 2, 47)}, gradients="x", chunk=10)
    assert not [r for r in caplog.records if "Compiling" in r.getMessage()]


def test_array_valued_quantities_get_their_own_dimensions():
    ds = sm.sweep(pair, {"h": [[1, 2], [3, 4], [5, 6]], "k": [1, 2]}, gradients="x", chunk=4)
    assert ds["d_x_d_h"].dims == ("h", "k", "x_0", "h_0")
    assert_allclose(ds["x"][2, 1], [2.5, 1.5])
    assert_allclose(ds["d_x_d_h"][2, 1], [[0.5, 0], [0, 0.25]], atol=1e-14)


def test_one_point_and_no_point_are_sweeps_too():
    assert sm.sweep(spring, {"k": 4}, gradients="x")["d_x_d_h"].item() == pytest.approx(0.25)
    assert sm.sweep(spring, {"k": [], "h": HS})["x"].shape == (0, 3)


def test_initial_values_broadcast_with_the_grid():
    options = sm.Options(initial={"m": [0.9, -0.9, 0.9]})
    ds = sm.sweep(magnet, {"h": [0, 0.01], "T": [0.3, 0.4, 0.5]}, options=options, chunk=2)
    assert_array_equal(np.sign(ds["m"]), [[1, -1, 1]] * 2)


def test_failed_points_give_one_warning_for_all_chunks():
    with pytest.warns(sm.ConvergenceWarning, match="3") as caught:
        ds = sm.sweep(pair, {"k": [-1, 1, -2, 2, -3, 4], "h": [1, 1]}, gradients="x", chunk=2)
    assert len(caught) == 1
    assert_array_equal(ds["status"] == sm.Status.UNBOUNDED, [1, 0, 1, 0, 1, 0])
    assert_allclose(ds["d_x_d_k"][:, 0], [np.nan, -1, np.nan, -1 / 4, np.nan, -1 / 16])


def test_a_chunk_of_invalid_points_does_not_stop_the_sweep():
    ds = sm.sweep(spring, {"k": [-2, -1, 1, 2]}, chunk=2)
    assert_allclose(ds["x"], [np.nan, np.nan, 1, 0.5])


def test_a_sweep_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match="out="):
        sm.sweep(spring, {"k": np.linspace(1, 2, 10**6), "h": np.linspace(0, 1, 10**6)})


def test_the_result_does_not_change_with_the_callers_array():
    ks = KS.copy()
    ds = sm.sweep(spring, {"k": ks})
    ks[:] = 0
    assert_array_equal(ds["k"], KS)


def test_a_standard_executor_gives_the_same_dataset():
    with ThreadPoolExecutor(2) as pool:
        ds = sm.sweep(spring, {"k": KS, "h": HS}, executor=pool, chunk=1)
    xarray.testing.assert_identical(ds, sm.sweep(spring, {"k": KS, "h": HS}, chunk=1))


class Cluster:
    """A Dask client that has these numbers of workers in turn, and ends a task if it has any."""

    status = "running"

    def __init__(self, workers):
        self.workers, self.tasks = workers, []

    def get_executor(self, pure):
        return self

    def nthreads(self):
        return dict.fromkeys(range(self.workers[0]), 1)

    def submit(self, task, points):
        self.tasks.append((Future(), task(points)))
        return self.tasks[-1][0]

    def wait(self, *_):
        self.workers = self.workers[1:] or self.workers
        if not self.workers[0]:
            return set(), None
        future, result = self.tasks.pop(0)
        future.set_result(result)
        return {future}, None


@pytest.mark.parametrize(
    ("workers", "times"), [([1, 1, 0, 0, 0, 0, 1], 1), ([0, 0, 0, 1, 0, 0, 2], 2)]
)
@pytest.mark.parametrize(
    "wrap", [lambda c: c, lambda c: SimpleNamespace(_client=c, submit=c.submit)]
)
def test_a_sweep_says_once_each_time_that_its_workers_have_gone(workers, times, wrap, monkeypatch):
    cluster = Cluster(workers)
    monkeypatch.setattr(executors, "wait", cluster.wait)
    monkeypatch.setattr(executors, "_dumps", lambda job: job)
    monkeypatch.setattr(executors, "_load", lambda job: job)
    with pytest.warns(RuntimeWarning, match="no workers") as caught:
        ds = sm.sweep(spring, {"k": KS}, executor=wrap(cluster), chunk=2)
    assert [warning.filename for warning in caught] == [__file__] * times
    assert_allclose(ds["x"], 1 / KS)


def test_a_closed_dask_client_is_named():
    cluster = Cluster([1])
    cluster.status = "closed"
    with pytest.raises(ConnectionError, match="executor= is closed"):
        sm.sweep(spring, {"k": KS}, executor=cluster)


def test_the_progress_bar_counts_points_and_stays_out_of_logs(capsys):
    sm.sweep(spring, {"k": KS, "h": HS})
    assert capsys.readouterr().err == ""
    sm.sweep(spring, {"k": KS, "h": HS}, progress=True)
    assert "21/21" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("grid", "arguments", "error", "message"),
    [
        ({"k": [-1, -2]}, {}, ValueError, "k = -1 is outside its range"),
        ({"K": KS}, {}, TypeError, "Did you mean 'k'"),
        ({"h": HS}, {}, TypeError, "missing the control 'k'"),
        ({"k": np.ones((2, 2))}, {}, ValueError, "outer product"),
        ([KS], {}, TypeError, "must map controls"),
        ({"k": KS}, {"gradients": ["enrgy"]}, ValueError, "Did you mean 'energy'"),
        ({"k": KS}, {"gradients": True}, TypeError, "gradients"),
        ({"k": KS}, {"chunk": 0}, ValueError, "chunk = 0"),
        ({"k": KS}, {"executor": "dask"}, TypeError, "Client"),
        ({"k": KS}, {"devices": 2}, TypeError, "devices"),
        ({"k": KS}, {"options": sm.Options(initial={"x": [1, 2]})}, ValueError, "initial x"),
    ],
)
def test_a_mistake_is_named(grid, arguments, error, message):
    with pytest.raises(error, match=message):
        sm.sweep(spring, grid, **arguments)


def test_chunks_cover_any_grid_once_and_keep_to_their_size():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape, points = tuple(rng.integers(1, 9, rng.integers(0, 4))), rng.integers(1, 60)
        tiling, seen = Tiling.of(shape, points), np.zeros(shape, int)
        for chunk in tiling:
            seen[tiling.region(chunk)] += 1
        assert (seen == 1).all()
        assert np.prod(tiling.tile) <= points


def test_a_worker_that_has_other_values_is_refused(monkeypatch):
    settings = sys.modules["settings_of_a_spring"] = types.ModuleType("settings_of_a_spring")
    model = sm.model(x=sm.Min())(lambda x, h: settings.k * x**2 / 2 - h * x)

    class Elsewhere(Executor):
        """It has imported the module by itself."""

        def submit(self, function, *arguments):
            with monkeypatch.context() as there, ThreadPoolExecutor(1) as pool:
                there.setattr(settings, "k", 2.0)
                return pool.submit(function, *arguments)

    settings.k = 2.0
    assert_allclose(sm.sweep(model, {"h": [1, 3]}, executor=Elsewhere())["x"], [0.5, 1.5])
    settings.k = 6.0
    with pytest.raises(RuntimeError, match="has other values than here"):
        sm.sweep(model, {"h": [1, 3]}, executor=Elsewhere())
