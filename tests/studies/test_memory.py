"""Jobs that cannot fit in memory are refused before they take any, and only those."""

import tracemalloc

import jax
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import statmech_jax as sm
from statmech_jax.core import memory
from tests.studies.models import LOCAL, spring

LINE = np.linspace(1, 2, 40_000)
GRID = {"k": LINE[:, None], "h": LINE}
LABELLED = {name: xarray.DataArray(LINE, dims=f"along_{name}") for name in GRID}
SQUARE = (LINE.size, LINE.size)


@sm.model(x=sm.Min(), options=LOCAL)
def profile(x, k):
    return spring(x, k)[0], {"shape": x * np.linspace(0, 1, 5000)}


def total(k):
    return sm.solve(spring, k=k[:, None], h=LINE)["x"].sum()


TOO_LARGE = {
    "solve": lambda: sm.solve(spring, **GRID),
    "labelled": lambda: sm.solve(spring, **LABELLED),
    "labelled views": lambda: sm.solve(spring, k=xarray.broadcast(*LABELLED.values())[0]),
    "view of integers": lambda: sm.solve(spring, k=np.broadcast_to(1, SQUARE)),
    "initial": lambda: sm.solve(spring, k=LINE, options=sm.Options(initial={"x": LINE[:, None]})),
    "array-valued": lambda: sm.solve(
        profile, k=LINE[:, None], options=sm.Options(initial={"x": LINE[:10]})
    ),
    "jit": lambda: jax.jit(total)(LINE),
    "grad": lambda: jax.grad(total)(LINE),
    "sensitivity": lambda: sm.sensitivity(spring, "x", **GRID),
    "fit": lambda: sm.fit(
        spring,
        {"x": np.broadcast_to(1.0, SQUARE)},
        free={"h": 1.0},
        fixed={"k": np.broadcast_to(LINE, SQUARE)},
    ),
    "sweep": lambda: sm.sweep(spring, {"k": LINE, "h": LINE}),
}


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "available_memory", lambda: size)


@pytest.mark.parametrize("job", TOO_LARGE)
def test_a_job_that_cannot_fit_is_refused_before_it_allocates(job, free):
    free(8e9)
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=r"least [\d.]+ GB .* 8\.0 GB is free.*sweep\(.*out="):
            TOO_LARGE[job]()
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()


def test_a_chunk_that_cannot_fit_is_named_and_leaves_no_store(free, tmp_path):
    free(8e9)
    with pytest.raises(MemoryError, match="chunk = 1,000,000,000"):
        sm.sweep(spring, {"k": LINE, "h": LINE}, chunk=10**9, out=tmp_path / "run.zarr")
    assert not list(tmp_path.iterdir())


def test_a_job_that_fits_is_solved_where_its_derivatives_would_not(free, monkeypatch):
    monkeypatch.setattr(memory, "WORKING_ROOM", 0)
    k, h = LINE[:10, None], LINE[:10]
    free(100 * 8 * 7)  # at each point, two controls and five results
    assert_allclose(sm.solve(spring, k=k, h=h)["x"], h / k)
    with pytest.raises(MemoryError, match=r"^100 points"):
        sm.sensitivity(spring, "x", k=k, h=h)


def test_a_sweep_to_disk_needs_room_for_a_chunk_only(free, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "WORKING_ROOM", 0)
    grid = {"k": LINE[:10], "h": LINE[:10]}
    free(2000)
    with pytest.raises(MemoryError, match=r"^100 points"):
        sm.sweep(spring, grid, chunk=20)
    ds = sm.sweep(spring, grid, chunk=20, out=tmp_path / "run.zarr")
    assert_allclose(ds["x"], grid["h"] / grid["k"][:, None])
