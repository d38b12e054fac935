"""Settings for all tests, made through the environment to reach the processes that they start."""

import os
from importlib.metadata import version

os.environ.setdefault("MPLBACKEND", "Agg")
# Compilation is nearly all of a test's time. Set this to 0 to test the optimised kernels.
unoptimised = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
if unoptimised and version("jax").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
