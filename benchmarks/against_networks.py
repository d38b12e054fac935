"""The committee machine's theories beside sampled students: the tables of docs/simulation.md.

This measures accuracy, not speed. Run it with `python -m benchmarks.against_networks`.
"""

import itertools
import warnings
from typing import Any

import numpy as np

import statmech_jax as sm
from statmech_jax.scm.simulate import Sampling

TEACHERS = 20
SIZES = [(1000, 20), (200, 20), (40, 20), (20, 20), (200, 10), (200, 40), (40, 80)]


def _measured(result: Sampling, name: str, i: Any = ()) -> str:
    """The mean, with one digit of its standard error in brackets, and † if not equilibrated."""
    digit, exponent = f"{result.error[name][i]:.0e}".split("e")
    flag = "" if result.equilibrated[i] else "†"
    return f"{result[name][i]:.{-int(exponent)}f}({digit}){flag}"


def _row(*cells: object) -> None:
    print("|" + "".join(" |" if cell == "" else f" {cell} |" for cell in cells), flush=True)


def _header(*cells: str) -> None:
    _row(*cells)
    print("|" + "---|" * len(cells))


def site_symmetric() -> None:
    """K = M = 5 on both sides of the transition, as N grows."""
    alpha = np.array([3.0, 5.0, 8.0, 12.0])
    theory = sm.solve(sm.scm.site_symmetric(), alpha=alpha, K=5)
    runs = {N: sm.scm.simulate(alpha=alpha, N=N, K=5, samples=6) for N in (250, 1000)}
    _header("", "N", *(f"α = {value:g}" for value in alpha))
    for name, digits in (("eps_g", 5), ("R", 4)):
        for label, (N, run) in zip((name, ""), runs.items(), strict=True):
            _row(label, N, *(_measured(run, name, i) for i in range(len(alpha))))
        _row("", "theory", *(f"{value:.{digits}f}" for value in theory[name]))


def aggregated() -> None:
    """Eq. 11, with and without its dropped term, at finite gamma and at K other than M."""
    _header("γ = M/N", "K", "α", "sampled eps_g", "Eq. 11", "corrected", "sampled r", "theory's r")
    for (N, K), alpha in itertools.product(SIZES, (2, 5, 20)):
        sizes: dict[str, Any] = {"alpha": alpha, "N": N, "K": K, "M": TEACHERS}
        theory = sm.solve(sm.scm.aggregated(), **sizes)
        run = sm.scm.simulate(**sizes, samples=4, steps=450)
        star = "" if run.equilibrated else "*"
        if star:
            run = sm.scm.simulate(**sizes, samples=4, steps=450, start="specialised")
        eps_g, dropped, r = (theory[name] for name in ("eps_g", "eps_g_dropped", "r"))
        machine = (f"{TEACHERS / N:g}", K) if alpha == 2 else ("", "")
        errors = _measured(run, "eps_g"), f"{eps_g:.4f}", f"{eps_g + dropped:.4f}"
        _row(*machine, f"{alpha}{star}", *errors, f"{run['r_tilde']:.3f}", f"{r:.3f}")


if __name__ == "__main__":
    # The tables mark these runs themselves.
    warnings.filterwarnings("ignore", "The simulation has not equilibrated", sm.ConvergenceWarning)
    site_symmetric()
    print()
    aggregated()
