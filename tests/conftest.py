"""Settings for all tests."""

import os

# Through the environment, so that they reach the processes that tests start.
os.environ.setdefault("MPLBACKEND", "Agg")
# Compilation is nearly all of a test's time. Set this to 0 to test the optimised kernels.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
