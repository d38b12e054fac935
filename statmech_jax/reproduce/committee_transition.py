"""The order and the place of the site-symmetric machine's transition, against K."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from statmech_jax.core.model import Model
from statmech_jax.phases.diagram import branches
from statmech_jax.reproduce.output import COLORS, new_figure, save_figure
from statmech_jax.scm import kernels, symmetric
from statmech_jax.scm.activations import Activation
from statmech_jax.scm.kernels import Kernel

_UNITS = (2, 3, 4, 5, 10, 25, 100, math.inf)
_INFINITY = 250  # where K = inf is drawn
_LINES = {
    "alpha_branch": ("the plateau loses stability", ":", COLORS[2]),
    "alpha_fold": ("the specialised state appears", "--", COLORS[1]),
    "alpha_transition": ("transition", "-", COLORS[0]),
}


def _mixed(erf: Any) -> Kernel:
    first, second = kernels.relu(), kernels.erf()
    mix = lambda a, b: (1 - erf) * a + erf * b
    return Kernel(
        mix(first.linear, second.linear),
        mix(first.quadratic, second.quadratic),
        mix(first.nonlinear, second.nonlinear),
        lambda c: mix(first.remainder(c), second.remainder(c)),
        lambda gap: mix(first.fall(gap), second.fall(gap)),
        lambda a, b, c: mix(first.product(a, b, c), second.product(a, b, c)),
    )


RELU_OR_ERF = Activation(_mixed, {"erf": 0.0})
"""ReLU at erf = 0 and erf at erf = 1, so that one compiled model serves both."""


@cache
def relu_or_erf() -> Model:
    """`site_symmetric` for `RELU_OR_ERF`."""
    return symmetric.build(RELU_OR_ERF)


def figure(out: Path) -> list[Path]:
    """The transition and its spinodals above, and the jump of R − S below."""
    figure, axes = new_figure(2, 2, size=(7, 5), sharex=True)
    tables = [_transitions("relu", (5, 8)), _transitions("erf", (15, 1500))]
    for table, (place, jump), title in zip(tables, axes.T, ("ReLU", "erf"), strict=True):
        x = np.minimum(table["K"], _INFINITY)
        for name, (label, style, color) in _LINES.items():
            place.plot(x[:-1], table[name][:-1], style, color=color, lw=1.2, label=label)
        place.plot(x[-1], table["alpha_fold"][-1], "_", color=COLORS[1], ms=8)
        jump.plot(x[:-1], table["jump_R_minus_S"][:-1], color=COLORS[0], lw=1.2)
        for kind, face in (("first_order", COLORS[0]), ("continuous", "white")):
            chosen = table["kind"] == kind
            marker = {
                "ls": "",
                "marker": "o",
                "ms": 4,
                "color": COLORS[0],
                "mfc": face,
                "clip_on": False,
                "zorder": 3,
            }
            place.plot(x[chosen], table["alpha_transition"][chosen], **marker)
            jump.plot(
                x[chosen], table["jump_R_minus_S"][chosen], label=kind.replace("_", " "), **marker
            )
        place.set(title=title, ylabel=r"$\alpha$")
        jump.set(xlabel="$K$", ylabel="jump of $R-S$", xscale="log")
        jump.set_ylim(bottom=0)
        jump.set_xticks([2, 5, 10, 20, 50, 100, _INFINITY], [2, 5, 10, 20, 50, 100, r"$\infty$"])
        jump.set_xticks([], minor=True)
    axes[0, 1].set_ylim(15, 100)
    axes[0, 1].legend(loc="lower right")
    axes[1, 1].legend(loc="lower right")
    _window(axes[0, 0].inset_axes((0.42, 0.14, 0.54, 0.56)), tables[0])
    for letter, ax in zip("abcd", axes.flat, strict=True):
        ax.set_title(f"({letter})", loc="left", fontsize=10)
    return save_figure(figure, out, "committee_transition", [*tables])


def _window(inset: Any, table: dict[str, np.ndarray]) -> None:
    """ReLU's spinodals, measured from the transition."""
    for name, (_, style, color) in _LINES.items():
        distance = 1e3 * (table[name] - table["alpha_transition"])
        inset.plot(table["K"][:-1], distance[:-1], style, color=color, lw=1.2)
    inset.set(xscale="log", ylabel=r"$10^3(\alpha-\alpha_c)$")
    inset.set_xticks([2, 10, 100], [2, 10, 100])
    inset.tick_params(which="both", direction="in", top=True, right=True)


def _transitions(activation: str, loads: tuple[float, float]) -> dict[str, np.ndarray]:
    rows = []
    for K in _UNITS:
        found = branches(relu_or_erf(), "alpha", loads, K=K, erf=float(activation == "erf"))
        (main,) = (t for t in found.transitions if t.kind != "spinodal")
        spinodals = [t.value for t in found.transitions if t.kind == "spinodal"]
        sharp = main.kind == "first_order"
        fold = min(spinodals) if sharp else main.value
        branch = min((a for a in spinodals if a > main.value), default=math.inf) if sharp else fold
        jump = float(main.jump["R"] - main.jump["S"])
        rows.append((activation, K, main.kind, main.value, fold, branch, jump))
    names = (
        "activation",
        "K",
        "kind",
        "alpha_transition",
        "alpha_fold",
        "alpha_branch",
        "jump_R_minus_S",
    )
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
