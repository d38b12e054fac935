"""The committee machine's theories beside sampled students: the tables of docs/simulation.md.

This measures accuracy, not speed. Run it with `python -m benchmarks.against_networks`.
"""

import itertools
from typing import Any

import numpy as np

import statmech_jax as sm
from statmech_jax.scm.simulate import Sampling

TEACHERS = 20
SIZES = [(1000, 20), (200, 20), (40, 20), (20, 20), (200, 10), (200, 40), (40, 80)]


def _measured(result: Sampling, name: str, i: Any) -> str:
    flag = "" if result.equilibrated[i] else " (not equilibrated)"
    return f"{result[name][i]:.5f} ± {result.error[name][i]:.5f}{flag}"


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def site_symmetric() -> None:
    """K = M = 5 on both sides of the transition, as N grows."""
    alpha = np.array([3.0, 5.0, 8.0, 12.0])
    theory = sm.solve(sm.scm.site_symmetric(), alpha=alpha, K=5)
    for name in ("eps_g", "R"):
        _row(name, "inf", *(f"{value:.5f}" for value in theory[name]))
    for N in (250, 1000):
        result = sm.scm.simulate(alpha=alpha, N=N, K=5, samples=6)
        for name in ("eps_g", "R"):
            _row(name, N, *(_measured(result, name, i) for i in range(len(alpha))))


def aggregated() -> None:
    """Eq. 11, with and without its dropped term, at finite gamma and at K other than M."""
    for (N, K), alpha in itertools.product(SIZES, (2, 5, 20)):
        sizes: dict[str, Any] = {"alpha": alpha, "N": N, "K": K, "M": TEACHERS}
        theory = sm.solve(sm.scm.aggregated(), **sizes)
        result = sm.scm.simulate(**sizes, samples=4, steps=450)
        if not result.equilibrated:
            result = sm.scm.simulate(**sizes, samples=4, steps=450, start="specialised")
        eps_g, dropped, r = (theory[name] for name in ("eps_g", "eps_g_dropped", "r"))
        errors = _measured(result, "eps_g", ()), f"{eps_g:.4f}", f"{eps_g + dropped:.4f}"
        _row(N, K, alpha, *errors, f"{result['r_tilde']:.3f}", f"{r:.3f}")


if __name__ == "__main__":
    site_symmetric()
    aggregated()
