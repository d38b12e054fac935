"""Settings for all tests, made through the environment to reach the processes that they start."""

import gc
import os
from importlib.metadata import version

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# Compilation is most of a test's time. `make test` sets this to 0 for the tests marked `optimized`,
# which then run the code that users get.
UNOPTIMIZED = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
if UNOPTIMIZED and version("jax").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
gc.set_threshold(50_000)  # tracing makes many objects that live on, and little garbage


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.option.slow:
        pytest.skip("run with --slow, or by `make test-all`")
