"""The CPU seconds of `average_jobs`, as shares of those of release 0.1, which git must hold."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import average_jobs
from benchmarks.measure import Row

RELEASE, ROOT = "63022e5", Path(__file__).parents[1]
# The targets for the first call and for a later one.
SHARES: dict[str, tuple[float, float | None]] = {
    "Huber": (0.25, 0.33),
    "Huber, grad": (0.25, None),
    "Huber, jit": (0.4, None),
    "compressed sensing": (0.25, 0.33),
    "ReLU correlation": (0.6, 0.5),
    "logistic": (0.5, 0.33),
    "hinge": (0.5, 0.33),
    "LASSO": (0.5, 0.33),
    "SK": (0.6, 0.33),
}
QUICK = ("logistic", "SK")


def measured(job: str, source: Path) -> tuple[float, float, Any]:
    """The seconds of the first call and of a later one, and the result, in a fresh process."""
    command = sys.executable, average_jobs.__file__, job
    environment = os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    return tuple(json.loads(done.stdout))


def run(quick: bool) -> Iterator[Row]:
    """The rows of this benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "statmech_jax"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for job in QUICK if quick else SHARES:
            (*ours, result), (*then, expected) = (measured(job, s) for s in (ROOT, Path(folder)))
            np.testing.assert_allclose(result, expected, rtol=1e-8, atol=1e-12)
            for call, now, old, most in zip(
                ("first call", "warm"), ours, then, SHARES[job], strict=True
            ):
                detail = f"{now:.2f} s; {old:.2f} s"
                yield Row(
                    f"{job}, {call}, over release 0.1", now / old, at_most=most, detail=detail
                )
    if not quick:
        first = measured("two fields, jit", ROOT)[0]
        yield Row("a two-dimensional average, first call under jit", first, "s", at_most=30)
