"""Settings for all tests, made through the environment to reach the processes that they start."""

import os
from importlib.metadata import version

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# Compilation is nearly all of a test's time. Set this to 0 to test the optimised kernels.
unoptimised = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
if unoptimised and version("jax").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: compiles one more large model; run with -m slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and "slow" not in item.config.option.markexpr:
        pytest.skip("run with -m slow")
