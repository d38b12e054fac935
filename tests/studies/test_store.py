import errno
import json
import os
import pickle
import re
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
from statmech_jax.studies.store import Store
from tests.studies.models import LOCAL, pair, spring

GRID = {"k": np.linspace(1, 3, 7), "h": [-1.0, 0.5, 2.0]}
ROOT = Path(__file__).parents[2]


def run(out, model=spring, grid=GRID, **arguments):
    return sm.sweep(model, grid, out=out, **{"chunk": 6} | arguments)


def stiffer(factor, where=lambda k: k > 0):
    """The spring with another constant, which a store knows of only through its program."""

    @sm.model(x=sm.Min(), k=sm.Control(0.01), options=LOCAL)
    def changed(x, k, h=1.0):
        return spring(x, jnp.where(where(k), factor * k, k), h)

    return changed


def before_each_chunk(action, monkeypatch):
    """Call `action(chunk)` in a sweep's writing thread, but not in sweeps that it starts."""
    write = Store.write

    def hooked(store, chunk, contents):
        with monkeypatch.context() as patch:
            patch.setattr(Store, "write", write)
            action(chunk)
        write(store, chunk, contents)

    monkeypatch.setattr(Store, "write", hooked)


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


def test_a_store_of_release_0_1_resumes_and_learns_the_new_statuses(unbroken, tmp_path):
    out = tmp_path / "old.zarr"
    shutil.unpack_archive(Path(__file__).with_name("release-0.1.zarr.zip"), out)
    before, chunks = xarray.open_zarr(out).load(), files(out)
    assert before["status"].values.tolist() == [[0, 0], [0, 0], [127, 127]]
    assert "AMBIGUOUS" not in before["status"].attrs["flag_meanings"]

    after = sm.sweep(spring, {"k": [1, 2, 4], "h": [1, 3]}, out=out, gradients="x")
    assert_allclose(after["x"], [[1, 3], [0.5, 1.5], [0.25, 0.75]])
    assert_allclose(after["d_x_d_h"], [[1, 1], [0.5, 0.5], [0.25, 0.25]])
    assert {f: b for f, b in chunks.items() if f.name != "zarr.json"}.items() <= files(out).items()
    for ds in (after, xarray.open_zarr(out), xarray.open_zarr(out, consolidated=False)):
        flags = ds["status"].attrs
        names = dict(zip(flags["flag_values"], flags["flag_meanings"].split(), strict=True))
        assert names == {status.value: status.name for status in sm.Status} | {127: "NOT_COMPUTED"}
        assert ds.attrs["fingerprint"] == xarray.open_zarr(unbroken).attrs["fingerprint"]


@pytest.mark.parametrize("status", [sm.Status.AMBIGUOUS, sm.Status.INEXACT])
def test_a_stored_point_that_is_now_in_doubt_does_not_stay_converged(status, store, monkeypatch):
    call = Job.__call__

    def doubting(job, points):
        results = call(job, points)
        return results | {"status": np.where(points.controls["k"] == 3, status, results["status"])}

    monkeypatch.setattr(Job, "__call__", doubting)
    with pytest.warns(sm.ConvergenceWarning, match=f"3 of 21 points are {status.name}"):
        ds = run(store)
    assert ds["status"].values.tolist() == [[0] * 3] * 6 + [[status] * 3]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("arrays_written", [0, 7, 14])
def test_a_run_that_stops_in_a_write_resumes_to_the_same_bytes(
    error, arrays_written, unbroken, tmp_path, monkeypatch
):
    out, write, count = tmp_path / "run.zarr", zarr.Array.__setitem__, iter(range(100))

    def failing(array, region, value):
        if array.ndim == len(GRID) and next(count) == arrays_written:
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
def test_a_process_holds_its_store_until_it_is_killed_and_then_it_resumes(unbroken, tmp_path):
    script = """if True:
        import sys, pathlib
        from tests.studies.test_store import run
        replace = pathlib.Path.replace
        def stalling(self, target):
            if str(target).endswith("status/c.2.0"):
                print(flush=True)
                sys.stdin.read()
            return replace(self, target)
        pathlib.Path.replace = stalling
        run(sys.argv[1])
    """
    out = tmp_path / "run.zarr"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, out], cwd=ROOT, **pipes) as process:
        try:
            assert process.stdout.readline()
            with pytest.raises(BlockingIOError, match="Another sweep"):
                run(out)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (xarray.open_zarr(out)["status"][4:] == 127).all()
    run(out)
    assert files(out) == files(unbroken)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_the_marker_of_a_killed_sweep_is_named(store, unbroken, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    marker = store / "status" / "statmech-jax.lock"
    marker.write_text("4321\nanother-host\n")
    (store / "status" / "c.1.0").unlink()
    with pytest.raises(BlockingIOError, match=f"delete {re.escape(str(marker))} "):
        run(store)
    marker.unlink()
    run(store)
    assert files(store) | {marker.relative_to(store): b""} == files(unbroken)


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


def test_points_that_an_earlier_release_left_failed_are_resumed_as_unbounded(tmp_path):
    out, grid = tmp_path / "old.zarr", {"k": [-1.0, 1.0], "h": [1.0, 1.0]}
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED"):
        sm.sweep(pair, grid, out=out)
    for name, value in dict(x=np.nan, free_energy=np.nan, error=np.nan, status=4).items():
        zarr.open_array(out / name, mode="r+")[0] = value
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED"):
        resumed = sm.sweep(pair, grid, out=out)
    assert resumed["status"].values.tolist() == [sm.Status.UNBOUNDED, sm.Status.OK]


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


@pytest.mark.parametrize("path", ["run.zarr", "link.zarr", "alias/run.zarr", "~/run.zarr/"])
def test_a_second_sweep_is_refused_by_any_name_of_the_path(path, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("link.zarr").symlink_to("run.zarr")
    Path("alias").symlink_to(".")
    refusals = []

    def second(chunk):
        if chunk == (0, 0):
            with pytest.raises(BlockingIOError, match="Another sweep is writing to out") as error:
                run(path, stiffer(2))
            refusals.append(error)

    before_each_chunk(second, monkeypatch)
    run(tmp_path / "run.zarr")
    assert len(refusals) == 1
    assert files(tmp_path / "run.zarr") == files(unbroken)


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda out: out.rename(out.with_name("moved"))])
def test_a_sweep_that_lost_its_store_does_not_write_into_the_next(remove, tmp_path, monkeypatch):
    out, others = tmp_path / "run.zarr", []

    def replace(chunk):
        remove(out)
        others.append(run(out, grid=GRID | {"h": [4, 5, 6]}))

    before_each_chunk(replace, monkeypatch)
    with pytest.raises(FileNotFoundError, match="deleted or moved"):
        run(out)
    assert_allclose(others[0]["x"], np.array([4, 5, 6]) / GRID["k"][:, None])


def test_a_model_does_not_take_back_a_store_that_another_has_finished(tmp_path):
    out, grid = tmp_path / "run.zarr", {"k": np.arange(1.0, 4000)}
    run(out, grid=grid, chunk=2000)
    (out / "status" / "c.1").unlink()
    finished = run(out, stiffer(2, lambda k: k == 3001), grid)
    assert finished["x"].sel(k=3001) == pytest.approx(1 / 6002)
    with pytest.raises(ValueError, match="k = 3001"):
        run(out, grid=grid)


def test_a_constant_that_changes_during_a_sweep_does_not_reach_its_store(tmp_path, monkeypatch):
    out, factor, call = tmp_path / "run.zarr", np.ones(()), Job.__call__
    model = stiffer(factor)

    def changing(job, points):
        factor[()] = 1 if points.controls["k"].min() == 1 else 2
        return call(job, points)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="changed during"):
        patch.setattr(Job, "__call__", changing)
        run(out, model)
    assert (xarray.open_zarr(out)["status"][2:] == 127).all()
    with pytest.raises(ValueError, match="no longer solve to the same values"):
        run(out, model)
    factor[()] = 1
    assert_allclose(run(out, model)["x"], GRID["h"] / GRID["k"][:, None])


@pytest.mark.parametrize("change", ["swept again", "deleted", "copied over", "edited"])
def test_a_dataset_never_shows_what_came_after_its_store(change, tmp_path):
    out, grid = tmp_path / "run.zarr", {"k": [1.0, 2.0], "h": 0.2}
    ds = run(out, grid=grid)
    pickled, loaded = pickle.dumps(ds), ds["energy"].load()
    if change == "copied over":
        run(tmp_path / "other.zarr", grid=grid | {"h": 0.4})
        shutil.copytree(tmp_path / "other.zarr", out, dirs_exist_ok=True)
    elif change == "edited":
        zarr.open_array(out / "x", mode="r+")[1] = 0.2
    else:
        shutil.rmtree(out)
    if change == "swept again":
        run(out, grid=grid | {"h": 0.4})
    for stale in (ds, ds.sel(k=2), ds.chunk(), pickle.loads(pickled)):
        with pytest.raises(OSError, match="deleted or changed"):
            stale["x"].load()
    assert_allclose(loaded, [0.02, 0.01])


def test_a_dataset_outlives_a_repeat_of_its_own_sweep(store):
    ds = run(store)
    shutil.rmtree(store)
    run(store)
    assert_allclose(pickle.loads(pickle.dumps(ds))["x"], GRID["h"] / GRID["k"][:, None])


def leave_free(blocks, monkeypatch):
    usage = shutil.disk_usage(ROOT)._replace(free=4096 * blocks)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@pytest.mark.parametrize(
    ("points", "chunk", "message"),
    [(10**6, None, r"needs 33\.\d TB more.* 81\.9 GB free"), (10**4, 1, r"needs 2\.0 TB")],
)
def test_a_sweep_too_large_for_the_disk_is_refused(points, chunk, message, tmp_path, monkeypatch):
    leave_free(20_000_000, monkeypatch)
    axis = np.linspace(1, 2, points)
    with pytest.raises(OSError, match=message) as error:
        run(tmp_path / "run.zarr", grid={"k": axis, "h": axis}, chunk=chunk)
    assert error.value.errno == errno.ENOSPC
    assert not list(tmp_path.iterdir())


def test_a_resumed_sweep_needs_room_only_for_what_is_missing(store, unbroken, monkeypatch):
    (store / "status" / "c.1.0").unlink()
    leave_free(4, monkeypatch)
    with pytest.raises(OSError, match="Make room"):
        run(store)
    leave_free(5, monkeypatch)  # one for each variable
    run(store)
    assert files(store) == files(unbroken)


@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_an_empty_folder_stays_itself(mode, tmp_path, monkeypatch):
    tmp_path.chmod(mode)
    before = tmp_path.stat()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="outside its range"):
        run(".", grid={"k": -1})
    assert not os.listdir(tmp_path)
    assert run(".", grid={"k": 4})["x"] == pytest.approx(0.25)
    assert (tmp_path.stat().st_mode, tmp_path.stat().st_ino) == (before.st_mode, before.st_ino)


@pytest.mark.parametrize("path", ["a::b.zarr", "a::b/run.zarr", "12:30/β [1]*.zarr"])
def test_a_path_is_taken_as_it_is_written(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert run(path, grid={"k": 4})["x"] == pytest.approx(0.25)
    assert Path(path, "zarr.json").is_file()


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("url", ["s3://bucket/run.zarr", "simplecache::gs://bucket/run.zarr"])
def test_a_url_is_refused(kind, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"out = .* not a URL"):
        run(kind(url))
    assert not os.listdir()


def test_a_store_that_was_killed_in_the_making_is_made_again(store, unbroken):
    for file in store.glob("status/c*"):
        file.unlink()
    (store / "zarr.json").rename(store / "zarr.1f.partial")
    (store / "energy").rename(store / "of_another_model")
    (store / "status" / "statmech-jax.lock").touch()
    (store / "x" / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="something other"):
        run(store)
    (store / "x" / "notes.txt").unlink()
    run(store)
    assert files(store) == files(unbroken)


def test_results_are_not_cleared_away_because_their_group_lost_its_file(store):
    (store / "zarr.json").unlink()
    before = files(store)
    with pytest.raises(FileExistsError, match="something other"):
        run(store)
    assert files(store) == before


def test_a_read_only_store_is_read_but_not_finished(store, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # a mode would not stop root
    assert_allclose(run(store)["x"], GRID["h"] / GRID["k"][:, None])
    (store / "status" / "c.1.0").unlink()
    with pytest.raises(PermissionError, match="writable copy"):
        run(store)
