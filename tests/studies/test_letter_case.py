"""Stores with names that differ only in case, on file systems that tell them apart or do not."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose
from xarray.testing import assert_equal, assert_identical

import statmech_jax as sm
from tests.studies.models import LOCAL

GRID = {"K": [1, 2, 4], "k": [3, 5]}
RIGHT = {"R": [[1, 1], [2, 2], [4, 4]], "r": [[3, 5], [6, 10], [12, 20]]}
# Each was written by the commit in its name, and lacks its last chunk.
OLD = pytest.mark.parametrize("name", ["twins-3efe701.zarr.zip", "twins-63022e5.zarr.zip"])


@sm.model(R=sm.Min(), r=sm.Min(), options=LOCAL)
def twins(R, r, K, k):
    return (R - K) ** 2 / 2 + (r - K * k) ** 2 / 2


def run(out, model=twins, grid=GRID, **arguments):
    return sm.sweep(model, grid, out=out, chunk=2, **arguments)


def assert_right(ds, rows=slice(None)):
    assert {name: ds[name].values.tolist() for name in GRID} == GRID
    for name, values in RIGHT.items():
        assert_allclose(ds[name][rows], values[rows])


def copy_ignoring_case(store, copy):
    """As to a disk of macOS: the directories merge, and either name leads to the one left."""
    copy.mkdir()
    shutil.copy(store / "zarr.json", copy)
    for folder in sorted(entry for entry in store.iterdir() if entry.is_dir()):
        if twin := [name for name in os.listdir(copy) if name.lower() == folder.name.lower()]:
            (copy / folder.name).symlink_to(twin[0])
        shutil.copytree(folder, copy / folder.name, dirs_exist_ok=True)
    return copy


@pytest.fixture
def telling_case(tmp_path):
    if tmp_path.with_name(tmp_path.name.upper()).exists():
        pytest.skip("this file system ignores case")


@pytest.fixture
def ignoring_case(monkeypatch):
    def exists(path, **_):
        names = os.listdir(path.parent) if path.parent.is_dir() else []
        return path.name.lower() in map(str.lower, names)

    monkeypatch.setattr(Path, "exists", exists)


@pytest.mark.parametrize("grid", [GRID, {"K": [1, 2], "k": 3}, {"K": 2, "k": 3}])
def test_where_case_is_ignored_each_variable_has_its_own_directory(grid, ignoring_case, tmp_path):
    out, expected = tmp_path / "run.zarr", run(None, grid=grid, gradients=["R", "r"])
    run(out, grid=grid, gradients=["R", "r"])
    next(out.glob("r_/c*")).unlink()
    resumed = run(out, grid=grid, gradients=["R", "r"])
    assert_identical(resumed, expected.assign_attrs(fingerprint=resumed.attrs["fingerprint"]))
    assert len({name.lower() for name in os.listdir(out)}) == len(os.listdir(out))
    stored = xarray.open_zarr(out)
    assert_equal(stored.rename(stored.attrs["renamed"]), expected)


def test_a_new_name_is_none_of_the_models_own(ignoring_case, tmp_path):
    @sm.model(R=sm.Min(), r=sm.Min(), options=LOCAL)
    def crowded(R, r, K, k):
        return twins(R, r, K, k), {"r_": 2 * r, "Status": 3 * r}

    ds = run(tmp_path / "run.zarr", crowded)
    assert_right(ds)
    assert_allclose([ds["r_"] / 2, ds["Status"] / 3], [RIGHT["r"]] * 2)
    renamed = xarray.open_zarr(tmp_path / "run.zarr").attrs["renamed"]
    assert renamed == {"k_": "k", "r__": "r", "Status_": "Status"}


def test_a_store_from_where_case_is_ignored_resumes_elsewhere(ignoring_case, monkeypatch, tmp_path):
    run(out := tmp_path / "run.zarr")
    monkeypatch.undo()
    (out / "status" / "c.2.0").unlink()
    assert_right(run(out))


@pytest.mark.parametrize("grid", [GRID, {"K": 2, "k": 3}])
def test_where_case_is_told_plain_xarray_reads_the_models_names(grid, telling_case, tmp_path):
    out, expected = tmp_path / "run.zarr", run(None, grid=grid, gradients=["R", "r"])
    for _ in range(2):
        ds = run(out, grid=grid, gradients=["R", "r"])
    for consolidated in (True, False):
        assert_equal(xarray.open_zarr(out, consolidated=consolidated), expected)
    assert_allclose(ds["R"], expected["R"])
    shutil.rmtree(out / "r")
    with pytest.raises(OSError, match="no longer holds its r"):
        ds["r"].load()


def test_a_copy_to_where_case_is_ignored_opens_whole_and_resumes(telling_case, tmp_path):
    @sm.model(R=sm.Min(), r=sm.Min(), options=LOCAL)
    def rewritten(R, r, K, k):
        return (r - K * k) ** 2 / 2 + (R - K) ** 2 / 2

    run(tmp_path / "run.zarr")
    copy = copy_ignoring_case(tmp_path / "run.zarr", tmp_path / "copy.zarr")
    before = xarray.open_zarr(copy).load()
    assert_right(before)
    for file in copy.glob("*/*2.0"):
        file.unlink(missing_ok=True)
    assert_right(run(copy, rewritten))
    assert_right(after := xarray.open_zarr(copy))
    assert after.attrs["fingerprint"] != before.attrs["fingerprint"]


@OLD
def test_an_older_store_opens_whole_and_resumes(name, telling_case, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(name), out := tmp_path / "old.zarr")
    assert_right(before := xarray.open_zarr(out).load(), slice(2))
    assert np.all(before["status"][2] == 127)
    kept = (out / "r" / "c.0.0").stat()
    assert_right(run(out))
    assert_right(xarray.open_zarr(out))
    assert (out / "r" / "c.0.0").stat().st_mtime_ns == kept.st_mtime_ns


@OLD
def test_an_older_store_that_a_copy_has_spoilt_is_refused(name, telling_case, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(name), tmp_path / "old.zarr")
    with pytest.raises(ValueError, match="one has overwritten the other"):
        run(copy_ignoring_case(tmp_path / "old.zarr", tmp_path / "copy.zarr"))
