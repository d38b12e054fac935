"""Online learning beside the equilibrium of the same machine."""

from pathlib import Path

import numpy as np

from statmech_jax import scm
from statmech_jax.paths.verbs import evolve
from statmech_jax.reproduce.output import COLORS, new_figure, save_figure
from statmech_jax.solver.solve import solve

_K, _SEED = 3, 1e-3  # the units, and each student's first overlap with its teacher
_ETA = np.array([0.25, 0.5, 1.0])
_ALPHA, _PER_WEIGHT = np.geomspace(0.1, 300, 120), np.geomspace(0.1, 1000, 120)
_AXES = (
    r"The axes differ. In (a) every example is used again and again at a temperature "
    r"$1/\beta\to\infty$, so that $P/NK=\alpha/\beta$ is unbounded," + "\n"
    r"and the students' norms are fixed. In (b) each example is used once, $P/NK=t/K$ is the "
    r"time, and the norms move."
)


def figure(out: Path) -> list[Path]:
    """Both learning curves, for ReLU at K = M = 3 and N → ∞."""
    figure, (left, right) = new_figure(1, 2, size=(7, 3.2), sharey=True)
    settled = np.asarray(solve(scm.site_symmetric(), alpha=_ALPHA, K=_K)["eps_g"])
    initial, t = {"R": _SEED * np.eye(_K), "Q": 1.0}, _K * _PER_WEIGHT
    learning = np.asarray(evolve(scm.online(_K, _K), t, initial, eta=_ETA)["eps_g"])
    left.plot(_ALPHA, settled, color=COLORS[6], lw=1.5)
    left.set(title="(a) equilibrium", xlabel=r"$\alpha=\beta P/NK$", ylabel=r"$\varepsilon_g$")
    for eta, curve in zip(_ETA, learning, strict=True):
        right.plot(_PER_WEIGHT, curve, lw=1.5, label=rf"$\eta={eta:g}$")
    right.set(title="(b) online gradient descent", xlabel=r"$t/K=P/NK$")
    right.legend(loc="upper right")
    for ax, across in ((left, _ALPHA), (right, _PER_WEIGHT)):
        ax.set(xscale="log", xlim=across[[0, -1]], ylim=(0, 0.35))
    figure.supxlabel(_AXES, fontsize=8)
    tables = [
        {"alpha": _ALPHA, "eps_g": settled},
        {"eta": _ETA[:, None], "t": t, "eps_g": learning},
    ]
    return save_figure(figure, out, "committee_online", [*tables])
