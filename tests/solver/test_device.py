"""The accelerator's path, run on a CPU and lowered for CUDA."""

import os
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from benchmarks import workloads
from statmech_jax._jax import devices
from statmech_jax._jax.devices import SETTING, UNKNOWN_MEMORY
from statmech_jax._jax.sharing import shared
from statmech_jax.core import precision
from statmech_jax.core.retracing import trace
from statmech_jax.solver.drivers import concrete
from statmech_jax.solver.drivers.plan import plan

slow, LOCAL = pytest.mark.slow, sm.Options(starts=1)
T = np.linspace(0.32, 1.42, 12)  # on a critical point, rounding would decide the status
POPULATIONS = sm.equations(m=sm.Unknown(-1, 1, shape=2))(
    lambda m, J: {"m": jax.numpy.tanh(J * (np.array([[0.5, -1], [1, 0.2]]) @ m) + 0.1)}
)
# A model, its first control, the others, and a result.
CASES = {
    "search": lambda: (sm.classics.potts(), "T", {}, "s"),
    "formula": lambda: (workloads.three_variables(), "alpha", {"K": 10.0, "gamma": 0.1}, "r"),
    "average": lambda: (sm.classics.gardner(), "alpha", {}, "q"),
    "min-max": lambda: (sm.classics.sk(), "T", {"J0": 1.2}, "q"),
    "many": lambda: (workloads.species(10).model, "T", {}, "m"),
    "capacity": lambda: (sm.perceptrons.capacity(3), "c1", {"c3": 0.2}, "alpha_c"),
    "equations": lambda: (POPULATIONS, "J", {}, "m"),
    "replicas": lambda: (sm.classics.ising_glass(rsb=1), "T", {"h": 0.3}, "q_EA"),
}


def cases(*quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in CASES]


def solver(name, options=None):
    model, along, fixed, result = CASES[name]()
    return lambda values: sm.solve(model, options=options, **{along: values}, **fixed), result


@pytest.fixture
def force(monkeypatch):
    """A function that turns the setting on, and gives the list of the later calls to the driver."""
    calls, driver = [], concrete.locate_on_device
    monkeypatch.delenv(SETTING, raising=False)
    monkeypatch.setattr(concrete, "locate_on_device", lambda *a: calls.append(a) or driver(*a))
    return lambda: monkeypatch.setenv(SETTING, "1") or calls


@pytest.mark.parametrize("name", cases("search"))
def test_it_gives_the_results_and_the_derivatives_of_the_host(name, force):
    solve, result = solver(name)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        both = lambda: jax.jvp(lambda c: (s := solve(c), s[result])[::-1], (T,), (T,), True)
        host, calls, device = both(), force(), both()
    assert len(calls) == 1 and host[2].converged.any()
    assert_array_equal(device[2].status, host[2].status)
    tolerance = CASES[name]()[0].options.tolerance or 1e-10
    assert_allclose(device[:2], host[:2], rtol=10 * tolerance, atol=tolerance)


def test_a_sweep_overlaps_its_chunks_and_keeps_them_in_order(force):
    model, grid = sm.classics.potts(), {"T": np.linspace(0.25, 0.5, 60)}
    host, calls = sm.sweep(model, grid, chunk=15), force()
    device = sm.sweep(model, grid, chunk=15)
    assert len(calls) == 4
    assert_array_equal(device["status"], host["status"])
    assert_allclose(device["s"], host["s"], rtol=1e-10)


def assert_stays_on_the_card(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()
    assert "func.func public @main" in text
    assert not re.search(r"callback|lapack|hybrid|stablehlo\.(send|recv|infeed|outfeed)", text)


@pytest.mark.parametrize("name", cases("formula", "average", "many", "equations", "replicas"))
def test_the_search_and_its_gradient_lower_for_cuda_with_no_call_to_the_host(name, force):
    force()
    solve, result = solver(name, LOCAL if name == "replicas" else None)
    total = lambda c: solve(c)[result].sum()
    assert_stays_on_the_card(total if name == "replicas" else jax.grad(total), np.ones(4096))


def test_so_does_the_local_cost_of_the_perceptrons(force):
    force()
    t = np.ones((4096, 3))
    assert_stays_on_the_card(lambda t: sm.perceptrons.local_cost(t, 0.2, mu3=0.5), t)


@slow
@pytest.mark.parametrize("name", CASES)
def test_four_full_blocks_fit_into_the_memory(name, force):
    force()
    model = CASES[name]()[0]
    points = plan(trace(model)[0], model.options.starts or 16).points
    compiled = jax.jit(solver(name)[0]).lower(np.ones(points)).compile()
    assert 4 * compiled.memory_analysis().temp_size_in_bytes < UNKNOWN_MEMORY


def test_beside_a_card_a_small_job_stays_on_the_host():
    """A second CPU stands for the card."""
    script = """
import jax, statmech_jax as sm
from statmech_jax._jax import compilation, devices
host, card = jax.devices()
devices._is_accelerator = lambda device: device == card
used, run = set(), compilation.Kernel._run
def spy(*arguments):
    found = run(*arguments)
    used.update(*(leaf.devices() for leaf in jax.tree.leaves(found)))
    return found
compilation.Kernel._run = spy
with jax.default_device(card):
    model, local = sm.classics.curie_weiss(), sm.Options(starts=1)
    jax.grad(lambda T: sm.solve(model, T=T)["m"])(0.5)
    field = jax.device_put(jax.numpy.ones(2), card)
    sol = sm.solve(sm.model(x=sm.Min())(lambda x: x**2 - x * field.sum()))
    used.update(*(a.devices() for a in (sol["x"], sol.errors["x"], sol.error, sol.converged)))
    assert used == {host}
    m = sm.solve(model, T=[0.5] * 2**16, h=0.1, options=local)["m"]
    assert used == {host, card} and abs(m - jax.numpy.tanh(2 * m + 0.2)).max() < 1e-12
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_with_no_cpu_an_average_says_that_it_cannot_warn(monkeypatch):
    monkeypatch.setattr(devices, "_has_host", lambda: False)
    with pytest.warns(UserWarning, match="JAX_PLATFORMS leaves out the CPU"):
        assert_stays_on_the_card(lambda mean: sm.expect(jax.numpy.tanh, mean), 0.3)


def test_a_card_gets_no_barriers_that_only_a_cpu_needs(force):
    def function(x):
        for _ in range(30):
            x = x * x + 1
        return x + 1, x + 2

    has_barrier = lambda: "barrier" in str(jax.make_jaxpr(lambda x: shared(function, x)(x))(1.0))
    assert has_barrier() and not force() and not has_barrier()


def test_the_setting_takes_no_other_values(monkeypatch):
    monkeypatch.setenv(SETTING, "gpu")
    with pytest.raises(ValueError, match=f"{SETTING} = 'gpu' must be 0 or 1"):
        sm.solve(sm.classics.potts(), T=1.0)


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_a_device_without_float64_is_refused(platform, monkeypatch):
    monkeypatch.setattr(precision, "current", lambda: SimpleNamespace(platform=platform))
    with pytest.raises(RuntimeError, match=f"float64, which JAX's {platform} devices lack"):
        sm.solve(sm.classics.potts(), T=1.0)
