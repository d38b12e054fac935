"""Each test runs a script, since devices and `__main__` belong to a process."""

import os
import subprocess
import sys

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

MODEL = """
import os, signal, sys, warnings
import jax, jax.numpy as jnp, numpy as np
import statmech_jax as sm

POWER = 3

@sm.model(x=sm.Min(start=1.0), h=sm.Control(0), options=sm.Options(starts=1))
def root(x, h, k):
    return k * x ** (POWER + 1) / (POWER + 1) - h * x

GRID = {"h": np.linspace(-0.5, 9, 13), "k": np.linspace(1, 2, 11)}
"""

SHARDED = """
placed, given, put = set(), [], jax.device_put
def spy(tree, sharding=None):
    placed.update([len(sharding.device_set)] if sharding else [])
    given.extend([tree.controls["k"]] if sharding else [])
    return put(tree, sharding)
jax.device_put = spy
sm.sweep(root, GRID)
with jax.default_device(jax.devices()[1]):
    sm.sweep(root, GRID, chunk=50)
assert not placed, placed
sm.sweep(root, GRID, out=sys.argv[1], gradients=["x"], chunk=50)
assert placed == {3}, placed
assert np.isfinite(given).sum() == 13 * 11, "the padding must take no steps"
"""

DASK = """
from distributed import Client, LocalCluster
from statmech_jax.studies import executors
from statmech_jax.studies.store import Store

if __name__ == "__main__":
    cluster = LocalCluster(
        n_workers=0, threads_per_worker=1, host="127.0.0.1", scheduler_port=0,
        dashboard_address=None, local_directory=".",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        # The first worker comes only when the sweep has said that there is none.
        executors._PATIENCE = 0.05
        def start_worker(message, *_):
            if "no workers" in str(message):
                cluster.scale(1)
        warnings.showwarning = start_worker
        pids, write, written = {}, Store.write, []
        def write_then_kill(store, chunk, contents):
            write(store, chunk, contents)
            written.append(chunk)
            if len(written) == 2:
                pids.update(client.run(os.getpid))
                os.kill(next(iter(pids.values())), signal.SIGKILL)
        Store.write = write_then_kill
        sm.sweep(root, GRID, out=sys.argv[1], chunk=3, executor=client)
        assert len(written) == len(set(written)) == 52
        assert set(client.run(os.getpid).values()).isdisjoint(pids.values())
        assert list(client.run(lambda: executors._load.cache_info().misses).values()) == [1]
"""


def check(script, folder, **environment):
    (folder / "run.py").write_text(MODEL + script)
    command = [sys.executable, "run.py", "run.zarr"]
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True, timeout=400)
    ds = xarray.open_zarr(folder / "run.zarr").load()
    x = np.cbrt(ds["h"] / ds["k"]).where(ds["h"] > 0)
    assert_allclose(ds["x"], x, rtol=1e-10)
    return ds


def test_three_devices_share_each_chunk(tmp_path):
    ds = check(SHARDED, tmp_path, JAX_NUM_CPU_DEVICES="3")
    assert_allclose(ds["d_x_d_k"], -ds["x"] / (3 * ds["k"]), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_dask_finishes_a_model_from_main_though_a_worker_is_killed(tmp_path):
    check(DASK, tmp_path)
