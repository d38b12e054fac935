"""The classics with a law or an integral, and a tuned curve, beside the `scripts` of a user."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import statmech_jax as sm
from benchmarks import scripts
from benchmarks.measure import Row, timed
from benchmarks.scripts import COUPLING, LAM, NOISE
from statmech_jax import classics

ALPHAS, SPECTRUM = np.linspace(0.1, 10, 200), np.linspace(0.1, 2, 64) ** 2
RATES, TEMPERATURES = np.linspace(0.05, 1, 200), np.linspace(0.001, 0.04, 200)


class Job(NamedTuple):
    """Our call, the result to compare, the script, and the most seconds for a first call."""

    ours: Callable[[], sm.Solution]
    result: str
    script: Callable[..., np.ndarray]
    first: float = 6
    accuracy: float = 1e-8


def _curve(model: sm.Model) -> Callable[[], sm.Solution]:
    return partial(sm.solve, model, alpha=ALPHAS, lam=LAM)


JOBS = {
    "ridge on a spectrum": Job(
        _curve(classics.spectral_ridge(SPECTRUM)),
        "mse",
        partial(scripts.spectral_ridge, ALPHAS, SPECTRUM),
    ),
    "BCS gap": Job(
        partial(sm.solve, classics.bcs(), g=COUPLING, T=TEMPERATURES),
        "gap",
        partial(scripts.bcs, TEMPERATURES),
    ),
    "logistic on a spectrum": Job(
        _curve(classics.spectral_classification(SPECTRUM)),
        "q",
        partial(scripts.spectral_logistic, ALPHAS, SPECTRUM),
    ),
    "robust regression": Job(
        _curve(classics.robust_regression()), "mse", partial(scripts.robust_regression, ALPHAS)
    ),
    "compressed sensing": Job(
        partial(sm.solve, classics.compressed_sensing(), alpha=RATES, noise=NOISE),
        "mse",
        partial(scripts.compressed_sensing, RATES),
    ),
    "three clusters": Job(
        _curve(classics.three_clusters()), "q", partial(scripts.three_clusters, ALPHAS), first=20
    ),
    "tuned logistic curve": Job(
        partial(sm.tune, classics.classification(), "eps_g", {"lam": (1e-5, 10)}, alpha=ALPHAS),
        "lam",
        partial(scripts.tuned_logistic, ALPHAS),
        accuracy=1e-4,
    ),
}


def rows_of(name: str) -> list[Row]:
    """The ratio of the warm calls, and our first call."""
    job = JOBS[name]
    peer, ours = timed(job.script, repeats=1, span=1), timed(job.ours, repeats=1, span=1)
    assert ours.result.converged.all()
    np.testing.assert_allclose(peer.result, ours.result[job.result], rtol=job.accuracy)
    detail = f"{ours.warm:.3f} s warm, {peer.warm:.3f} s for the script"
    return [
        Row(name, peer.warm / ours.warm, at_least=3, detail=detail),
        Row(f"{name}, first call", ours.first, "s", at_most=job.first),
    ]


def run(quick: bool) -> list[Row]:
    """The rows of this benchmark, each on 200 points."""
    return [row for name in list(JOBS)[: 2 if quick else None] for row in rows_of(name)]
