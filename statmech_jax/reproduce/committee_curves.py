"""Figs. 2 to 6 of the committee paper: learning curves of the aggregated model.

All come from Eq. 15, which compiles once. Eq. 23 is its case M = N, and Eq. 17 differs from it by
terms of order M/N, far below the width of a line.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from statmech_jax import scm
from statmech_jax.reproduce.committee_transition import relu_or_erf
from statmech_jax.reproduce.output import COLORS, new_figure, save_figure
from statmech_jax.solver.solve import solve

Curve = dict[str, np.ndarray]

N = 1e12
SMALL = 0.1
"""A curve is faint where the term that Eq. 11 drops exceeds this share of eps_g."""

_END = 20.0
# Dense where the curves bend: at the start, and around the transition.
_ALPHA = np.unique(
    np.r_[np.geomspace(0.02, 1, 40), np.linspace(1, _END, 191), np.linspace(6, 6.7, 71)]
)
_LABELS = {"eps_g": r"$\varepsilon_g$", "Q": r"$\tilde Q$", "R": r"$\tilde R$", "r": r"$\tilde r$"}
_FAINT = 0.4


def figure_2(out: Path) -> list[Path]:
    """More and more students for the same teacher."""
    figure, ax = new_figure(size=(4.2, 3.4))
    sizes = {"$K=M/2$": 5e5, "$K=M$": 1e6, "$K=2M$": 2e6, "$K=N$": N}
    curves = [_aggregated(K, 1e6) for K in sizes.values()]
    for label, curve, color in zip(
        sizes, curves, (*COLORS[:1], *COLORS[2:4], COLORS[1]), strict=True
    ):
        _draw(ax, curve, "eps_g", color, label)
    ax.axhline(0, color="0.5", lw=0.5)
    _frame(ax, "eps_g", ylim=(-0.015, 0.19))
    ax.text(0.7, 0.165, "$N=10^{12}$\n$M=10^6$", va="center", fontsize=9)
    _legend(ax, ncols=2, loc="upper right")
    return save_figure(figure, out, "committee_fig2", [*curves])


def figure_3(out: Path) -> list[Path]:
    """The transition fades as the teacher fills the input space."""
    figure, ax = new_figure(size=(4.2, 3.4))
    shares = {"10^{-11}": 1e-11, "10^{-6}": 1e-6, "0.1": 0.1, "0.5": 0.5, "1": 1.0}
    curves = [_aggregated(round(share * N), round(share * N)) for share in shares.values()]
    for label, curve, color in zip(
        shares, curves, (COLORS[1], COLORS[0], *COLORS[2:5]), strict=True
    ):
        _draw(ax, curve, "eps_g", color, f"$M/N={label}$")
    _frame(ax, "eps_g", ylim=(0, 0.16))
    ax.text(1.6, 0.142, "$N=10^{12}$\n$K=M$", va="center", fontsize=9)
    _legend(ax, loc="upper right")
    return save_figure(figure, out, "committee_fig3", [*curves])


def figure_4(out: Path) -> list[Path]:
    """Ten units, beside the site-symmetric model."""
    figure, panels, tables = _realizable(10, 10, r"$K=M=10$, $\gamma=10^{-11}$")
    panels["eps_g"].set_ylim(0, 0.2)
    inset = _inset(panels["R"], (0.47, 0.17, 0.48, 0.5), tables[0], "R", 6.0, 6.7)
    inset.set_yticks([0.997, 0.998, 0.999, 1])
    return save_figure(figure, out, "committee_fig4", [*tables])


def figure_5(out: Path) -> list[Path]:
    """A million units, beside the site-symmetric model of infinitely many."""
    figure, panels, tables = _realizable(1e6, math.inf, r"$K=M=10^6$, $\gamma=10^{-6}$")
    panels["eps_g"].set_ylim(0, 0.14)
    panels["R"].set_ylim(0, 1.2)
    panels["Q"].set_ylim(0, 1.2)
    scaled = tables[0] | {"Q": 1e6 * (tables[0]["Q"] - 1)}
    inset = _inset(panels["Q"], (0.47, 0.17, 0.48, 0.5), scaled, "Q", 3, 14)
    inset.set_ylabel(r"$K(\tilde Q-1)$")
    return save_figure(figure, out, "committee_fig5", [*tables])


def figure_6(out: Path) -> list[Path]:
    """As many units as inputs: nothing depends on the load."""
    figure, panels = _four_panels("Q", "R", "r", "eps_g")
    curve = _aggregated(N, N)
    for name, ax in panels.items():
        _draw(ax, curve, name, COLORS[0], "Eq. 11")
        _frame(ax, name, transition=False, ylim=(0, 0.08 if name == "eps_g" else 1.2))
    whole = curve["eps_g"] + curve["eps_g_dropped"]
    panels["eps_g"].plot(_ALPHA, whole, "k--", lw=1, label="with the dropped term")
    panels["Q"].text(10, 0.4, r"$K=M=N=10^{12}$", ha="center", fontsize=9)
    _legend(panels["eps_g"], loc="upper right", ncols=2)
    return save_figure(figure, out, "committee_fig6", curve)


def _aggregated(K: float, M: float) -> Curve:
    solution = solve(scm.aggregated(), alpha=_ALPHA, N=N, K=K, M=M)
    names = ("N", "K", "M", "alpha", "eps_g", "eps_g_dropped", "Q", "R", "r")
    return {"model": np.array("aggregated")} | {n: np.asarray(solution[n]) for n in names}


def _realizable(K: float, exact_K: float, title: str) -> tuple[Any, dict[str, Any], list[Curve]]:
    figure, panels = _four_panels("eps_g", "R", "Q", "r")
    curve = _aggregated(K, K)
    for name, ax in panels.items():
        _draw(ax, curve, name, COLORS[0], "aggregated")
        _frame(ax, name)
    solution = solve(relu_or_erf(), alpha=_ALPHA, K=exact_K, erf=0.0)
    exact = {"model": np.array("site_symmetric")}
    exact |= {name: np.asarray(solution[name]) for name in ("K", "alpha", "eps_g")}
    label = "site-symmetric" + (r", $K=\infty$" if math.isinf(exact_K) else "")
    panels["eps_g"].plot(_ALPHA, exact["eps_g"], "--", color=COLORS[1], lw=1.2, label=label)
    _legend(panels["eps_g"], loc="upper right")
    late = _ALPHA[2 * math.pi < _ALPHA]
    panels["r"].plot(late, 1 - 2 * math.pi / late, "k--", lw=0.9, label=r"$1-2\pi/\alpha$")
    panels["r"].legend(handles=panels["r"].lines[-1:], loc="lower right")
    panels["eps_g"].text(
        0.03, 0.05, title.replace(", ", "\n"), transform=panels["eps_g"].transAxes, fontsize=8
    )
    return figure, panels, [curve, exact]


def _four_panels(*names: str) -> tuple[Any, dict[str, Any]]:
    figure, axes = new_figure(2, 2, size=(7, 5.2))
    for letter, ax in zip("abcd", axes.flat, strict=True):
        ax.set_title(f"({letter})", loc="left", fontsize=10)
    return figure, dict(zip(names, axes.flat, strict=True))


def _draw(ax: Any, curve: Curve, name: str, color: str, label: str | None = None) -> None:
    from matplotlib.colors import to_rgb

    # A tint, since translucent curves that coincide would mix to grey.
    tint = 1 - _FAINT * (1 - np.array(to_rgb(color)))
    trusted = curve["eps_g_dropped"] <= SMALL * curve["eps_g"]
    ax.plot(curve["alpha"], curve[name], color=tint, lw=1.5, zorder=1.9)
    ax.plot(
        curve["alpha"], np.where(trusted, curve[name], np.nan), color=color, lw=1.5, label=label
    )


def _frame(ax: Any, name: str, transition: bool = True, **limits: Any) -> None:
    ax.set(
        xlabel=r"$\alpha$", ylabel=_LABELS[name], xlim=(0, _END), xticks=range(0, 21, 5), **limits
    )
    if transition:
        ax.axvline(2 * math.pi, color="0.6", lw=0.6, ls=":", zorder=0)
        ax.annotate(
            r"$2\pi$", (2 * math.pi, 1), (0, 2), ("data", "axes fraction"), "offset points",
            ha="center", va="bottom", fontsize=8, color="0.35",
        )  # fmt: skip


def _legend(ax: Any, **placement: Any) -> None:
    ax.legend(title=f"faint: dropped term above {SMALL:.0%}", **placement)


def _inset(
    ax: Any, box: tuple[float, ...], curve: Curve, name: str, low: float, high: float
) -> Any:
    inset, shown = ax.inset_axes(box), (curve["alpha"] >= low) & (curve["alpha"] <= high)
    _draw(inset, {n: v[shown] for n, v in curve.items() if v.ndim}, name, COLORS[0])
    inset.set_xlim(low, high)
    inset.tick_params(direction="in", top=True, right=True)
    return inset
