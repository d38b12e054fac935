import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose
from xarray.testing import assert_equal

import statmech_jax as sm
from statmech_jax.studies.job import Job
from tests.studies.models import LOCAL, pair, spring

GRID = {"k": np.linspace(1, 3, 7), "h": [-1.0, 0.5, 2.0]}
ROOT = Path(__file__).parents[2]


def run(out, model=spring, grid=GRID, **arguments):
    return sm.sweep(model, grid, out=out, **{"chunk": 6} | arguments)


def files(path):
    return {f.relative_to(path): f.read_bytes() for f in path.rglob("*") if f.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "run.zarr"
    run(path)
    return path


@pytest.fixture
def store(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run.zarr")


@pytest.fixture
def solved(monkeypatch):
    """The number of points in each call of the solver."""
    sizes, call = [], Job.__call__

    def counted(job, points):
        results = call(job, points)
        sizes.append(results["status"].size)
        return results

    monkeypatch.setattr(Job, "__call__", counted)
    return sizes


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (spring, GRID),
        (spring, {"k": 2.0}),
        (spring, {"k": []}),
        (spring, {"k": [-1, np.nan, 1, 2]}),
        (pair, {"h": [[1, 2], [3, 4], [5, 6]], "k": 2}),
    ],
)
def test_plain_xarray_reads_what_a_sweep_in_memory_returns(model, grid, tmp_path):
    expected = run(None, model, grid, gradients="x", chunk=2)
    for _ in range(2):
        assert_equal(run(tmp_path / "a.zarr", model, grid, gradients="x", chunk=2), expected)
    assert_equal(xarray.open_zarr(tmp_path / "a.zarr"), expected)


def test_the_store_says_how_it_was_made(store):
    attributes = xarray.open_zarr(store).attrs
    assert attributes["format_version"] == 1
    assert "spring" in attributes["model"]
    assert attributes["options"] == {"starts": 1}
    assert attributes["versions"]["numpy"] == np.__version__


def test_a_stored_sample_of_version_1_opens_and_resumes(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-1.zarr.zip"), tmp_path / "old.zarr")
    before = xarray.open_zarr(tmp_path / "old.zarr").load()
    assert_allclose(before["x"], [[1, 3], [0.5, 1.5], [np.nan, np.nan]])
    assert before["status"].values.tolist() == [[0, 0], [0, 0], [127, 127]]
    after = sm.sweep(spring, {"k": [1, 2, 4], "h": [1, 3]}, out=tmp_path / "old.zarr")
    assert_allclose(after["x"], [[1, 3], [0.5, 1.5], [0.25, 0.75]])


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("arrays_written", [0, 7, 14])
def test_a_run_that_stops_in_a_write_resumes_to_the_same_bytes(
    error, arrays_written, unbroken, tmp_path, monkeypatch
):
    out, write, count = tmp_path / "run.zarr", zarr.Array.__setitem__, iter(range(100))

    def failing(array, region, value):
        if array.basename not in GRID and next(count) == arrays_written:
            raise error
        write(array, region, value)

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(zarr.Array, "__setitem__", failing)
        run(out)
    part = xarray.open_zarr(out).load()
    assert (part["status"] <= sm.Status.CRITICAL).sum() == 6 * (arrays_written // 5)
    run(out, chunk=100)
    assert files(out) == files(unbroken)


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_a_killed_process_resumes_to_the_same_bytes(unbroken, tmp_path):
    script = """if True:
        import os, signal, sys, pathlib
        from tests.studies.test_store import run
        replace = pathlib.Path.replace
        def dying(self, target):
            if str(target).endswith("status/c.2.0"):
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(self, target)
        pathlib.Path.replace = dying
        run(sys.argv[1])
    """
    out = tmp_path / "run.zarr"
    process = subprocess.run([sys.executable, "-c", script, out], cwd=ROOT, timeout=300)
    assert process.returncode == -signal.SIGKILL
    assert (xarray.open_zarr(out)["status"][4:] == 127).all()
    run(out)
    assert files(out) == files(unbroken)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:3]),
        lambda file: file.write_bytes(file.read_bytes()[:-9]),
        lambda file: file.write_bytes(bytes(file.stat().st_size)),
    ],
)
@pytest.mark.parametrize("name", ["x", "status"])
def test_a_damaged_chunk_is_computed_again(damage, name, store, unbroken):
    damage(store / name / "c.1.0")
    run(store)
    assert files(store) == files(unbroken)


def test_only_what_is_missing_is_computed(tmp_path, solved):
    out, grid = tmp_path / "run.zarr", {"k": np.linspace(1, 2, 40_000)}
    run(out, grid=grid, chunk=10_000)
    (out / "status" / "c.2").unlink()
    solved.clear()
    run(out, grid=grid)
    assert 10_000 < sum(solved) <= 11_024


def test_the_warning_of_a_resumed_run_counts_the_stored_points(tmp_path):
    for _ in range(2):
        with pytest.warns(sm.ConvergenceWarning):
            run(tmp_path / "run.zarr", pair, {"k": [-1, 1], "h": [1, 1]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": GRID | {"h": [-1.0, 0.5, 2.5]}}, "values of h differ"),
        ({"grid": GRID | {"h": [-1.0, 0.5]}}, "values of h differ"),
        ({"grid": dict(reversed(GRID.items()))}, "another grid"),
        ({"options": sm.Options(tolerance=1e-6)}, "other options"),
        ({"gradients": ["x"]}, "d_x_d_h, d_x_d_k differ"),
        ({"model": pair, "grid": {"k": GRID["k"], "h": [[1, 2]] * 3}}, "another"),
    ],
)
def test_the_store_of_another_sweep_is_refused_and_untouched(arguments, message, store, unbroken):
    with pytest.raises(ValueError, match=message):
        run(store, **arguments)
    assert files(store) == files(unbroken)


def test_a_model_that_changed_at_one_point_of_many_is_refused(tmp_path):
    out, grid = tmp_path / "run.zarr", {"k": np.arange(1.0, 20_000)}
    run(out, grid=grid, chunk=10_000)
    before = files(out)

    @sm.model(x=sm.Min(), k=sm.Control(0.01), options=LOCAL)
    def changed(x, k, h=1.0):
        return spring(x, k, h + jnp.where(k == 12_346, 1e-6, 0))

    with pytest.raises(ValueError, match=r"no longer solve to the same values.*k = 12346"):
        run(out, changed, grid)
    assert files(out) == before


def test_an_edited_value_is_refused(store):
    zarr.open_array(store / "energy", mode="r+")[3, 1] *= 1 + 1e-6
    with pytest.raises(ValueError, match="energy is"):
        run(store)


def test_a_later_format_is_refused(store):
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["attributes"]["format_version"] = 2
    (store / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="format version 2"):
        run(store)


@pytest.mark.parametrize("path", ["folder", "folder/notes.txt", "other.zarr"])
def test_a_path_that_holds_something_else_is_refused_and_untouched(path, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "notes.txt").write_text("mine")
    zarr.create_group(tmp_path / "other.zarr").create_array("x", data=np.ones(3))
    before = files(tmp_path)
    with pytest.raises(FileExistsError, match="something other"):
        run(tmp_path / path)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    "arguments", [{"grid": {"k": [-1, -2]}}, {"options": sm.Options(initial={"y": 1})}]
)
def test_a_mistake_leaves_no_store_in_the_way_of_its_correction(arguments, tmp_path):
    with pytest.raises((ValueError, TypeError)):
        run(tmp_path / "run.zarr", **arguments)
    assert not list(tmp_path.iterdir())
