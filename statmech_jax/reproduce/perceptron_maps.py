"""Figs. 1 to 4 of the perceptron paper: α_c(c1, cK) at K = 2 and 3, as cuts and as contours."""

from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from statmech_jax.perceptrons import capacity, machine, saturation
from statmech_jax.reproduce.output import COLORS, Table, new_figure, save_figure
from statmech_jax.reproduce.perceptron_tables import PRINTED
from statmech_jax.solver.solve import solve

Curve = Table
"""c1, cK and alpha_c along a path."""

_FIXED_C1 = {2: ("0", "0.4", "0.5", "0.6"), 3: ("0", "1/3", "5/12", "3/5")}
_FIXED_CK = {2: (1, 0.8, 0.7, 0.5, -0.8, -0.7, -0.5), 3: (1, 0.9, 0.5, -1, -0.9, -0.5)}
_MU = (-10, -2, -1, 0, 0.99, 1.01, 2, 10)
_MARKERS = {"triangle": "^", "square": "s", "circle": "o", "star": "*", "diamond": "D"}
_LIGHT, _DARK, _TOP = "0.93", "0.78", 1e3
_ALONG = (1 - np.cos(np.linspace(0, np.pi, 81))) / 2  # from 0 to 1, denser where curves turn


def _solved(K: int, c1: Any, cK: Any) -> Curve:
    found = solve(capacity(K), options=None, **{"c1": c1, f"c{K}": cK})
    return {n: np.asarray(found[m]) for n, m in (("c1", "c1"), ("cK", f"c{K}"), ("alpha_c",) * 2)}


def _at_mu(K: int, mu: float) -> Curve:
    found = saturation(K, np.geomspace(1e-7, 1e3, 240), rule=None, **{f"mu{K}": mu})
    return {n: np.asarray(found[m]) for n, m in (("c1", "c1"), ("cK", f"c{K}"), ("alpha_c",) * 2)}


def _widest(K: int, cK: Any) -> Any:
    """c1 on the line of Eq. 14."""
    return (cK + K - 1) / K


@cache
def _borders(K: int) -> dict[str, Curve]:
    """The paths that bound the regions μ < 1 and μ > 1. Each runs upward in cK or outward in c1."""
    meeting = 2.0 ** (1 - K) - 1
    low, high = -1 + (meeting + 1) * _ALONG, meeting + (1 - meeting) * _ALONG
    return {
        "c1 = 0, cK < 0": _solved(K, 0.0, _ALONG - 1),
        "c1 = 0, cK > 0": _solved(K, 0.0, _ALONG),
        "cK = -1": _solved(K, _widest(K, -1.0) * _ALONG, -1.0),
        "cK = 1": _solved(K, _ALONG, 1.0),
        "Eq. 14, mu > 1": _solved(K, _widest(K, low), low),
        "Eq. 14, mu < 1": _solved(K, _widest(K, high), high),
        "mu = 1": _at_mu(K, 1.0),
    }


def _draw(panel: Any, curve: Curve, axes: tuple[str, str], **style: Any) -> Any:
    return panel.plot(*(np.minimum(curve[n], 10 * _TOP) for n in axes), **{"lw": 1.2, **style})


def _shade(panel: Any, K: int, axes: tuple[str, str]) -> None:
    borders = _borders(K)
    loops = {
        _DARK: (("cK = -1", 1), ("Eq. 14, mu > 1", 1), ("mu = 1", -1), ("c1 = 0, cK < 0", -1)),
        _LIGHT: (("mu = 1", 1), ("Eq. 14, mu < 1", 1), ("cK = 1", -1), ("c1 = 0, cK > 0", -1)),
    }
    for color, loop in loops.items():
        path = (np.concatenate([borders[name][n][::way] for name, way in loop]) for n in axes)
        label = r"$\mu > 1$" if color == _DARK else r"$\mu < 1$"
        panel.fill(*(np.minimum(p, 10 * _TOP) for p in path), color=color, lw=0, label=label)


def _edge(panel: Any, K: int, axes: tuple[str, str]) -> None:
    for name in ("Eq. 14, mu > 1", "Eq. 14, mu < 1"):
        _draw(panel, _borders(K)[name], axes, color="k", lw=0.5)


def _machines(panel: Any, K: int, axes: tuple[str, str], labelled: bool = True) -> list[Curve]:
    points, seen = [], set()
    for row in PRINTED[K]:
        found = machine(K, row.counts)
        points.append(
            {
                "curve": row.name,
                "c1": found["c1"],
                "cK": found[f"c{K}"],
                "alpha_c": found["alpha_c"],
            }
        )
        style = {"marker": _MARKERS[row.symbol], "ms": 8 if row.symbol == "star" else 5, "mew": 0.8}
        label = row.name if labelled and row.name not in seen else None
        _draw(
            panel,
            points[-1],
            axes,
            ls="",
            color="k",
            mfc="w",
            clip_on=False,
            zorder=5,
            label=label,
            **style,
        )
        seen.add(row.name)
    return points


def cuts(K: int, name: str, out: Path) -> list[Path]:
    """Fig. 1 or 3: the capacity against cK at fixed c1, and against c1 at fixed cK."""
    figure, (left, right) = new_figure(1, 2, size=(7.0, 3.5))
    data: list[Table] = [{"curve": label, **curve} for label, curve in _borders(K).items()]

    axes = ("cK", "alpha_c")
    for label, color in zip(_FIXED_C1[K], COLORS, strict=False):
        c1 = float(Fraction(label))
        least = max(-1.0, K * c1 - (K - 1))
        curve = _solved(K, c1, least + (1 - least) * _ALONG)
        _draw(left, curve, axes, color=color, label=f"$c_1 = {label}$")
        data.append({"curve": f"c1 = {label}", **curve})
    data.append({"curve": "mu = 0", **_at_mu(K, 0.0)})
    _draw(left, data[-1], axes, color="k", ls="-.", lw=0.9, label=r"$\mu = 0$")
    _shade(left, K, axes)
    _edge(left, K, axes)
    data += _machines(left, K, axes)
    left.set(xlim=(-1, 1), ylim=(0.5, _TOP), yscale="log", xlabel=f"$c_{K}$", ylabel=r"$\alpha_c$")

    axes, sizes = ("c1", "alpha_c"), sorted({abs(cK) for cK in _FIXED_CK[K]}, reverse=True)
    for cK in _FIXED_CK[K]:
        curve = _solved(K, _widest(K, cK) * _ALONG, cK)
        style = {"color": COLORS[sizes.index(abs(cK))], "ls": "--" if cK > 0 else "-"}
        _draw(right, curve, axes, label=f"$c_{K} = {cK:g}$", **style)
        data.append({"curve": f"cK = {cK:g}", **curve})
    _edge(right, K, axes)
    _machines(right, K, axes, labelled=False)
    right.set(xlim=(0, 1), ylim=(0.5, 300), yscale="log", xlabel="$c_1$", ylabel=r"$\alpha_c$")

    for panel, columns in ((left, 4), (right, 3 if K == 2 else 2)):
        panel.legend(
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            ncols=columns,
            columnspacing=0.8,
            handletextpad=0.4,
            fontsize=8,
            handlelength=1.8,
        )
    return save_figure(figure, out, name, data)


def contours(K: int, name: str, out: Path) -> list[Path]:
    """Fig. 2 or 4: lines of constant α_c and of constant μ in the feasible region."""
    figure, panel = new_figure(size=(4.0, 4.2))
    axes, cK = ("c1", "cK"), -np.cos(np.linspace(0, np.pi, 60))[:, None]
    grid = _solved(K, _widest(K, cK) * _ALONG[None, ::2], cK)
    _shade(panel, K, axes)
    _edge(panel, K, axes)

    special = ("or", "parity") if K == 2 else ("committee", "parity")
    levels = sorted([100.0, *(machine(K, d)["alpha_c"] for d in special), *([2.0] * (K == 3))])
    # α_c^(-1/3) is nearly linear in c, so it interpolates best.
    names = {a ** (-1 / 3): f"{a:.4g}" for a in levels}
    panel.contour(
        grid["c1"],
        grid["cK"],
        grid["alpha_c"] ** (-1 / 3),
        sorted(names),
        colors=COLORS[0],
        linewidths=1.2,
    )
    heights = (0.56, 0.4, -0.03) if K == 2 else (0.66, 0.4, -0.08, -0.1)
    for (level, text), height in zip(names.items(), heights, strict=True):
        row = np.argmin(abs(cK[:, 0] - height))
        at = np.interp(level, grid["alpha_c"][row] ** (-1 / 3), grid["c1"][row]), cK[row, 0]
        style = {"ha": "right", "va": "center", "color": COLORS[0], "fontsize": 8}
        panel.annotate(text, at, (-5, 0), textcoords="offset points", **style)
    panel.plot([], [], color=COLORS[0], lw=1.2, label=r"constant $\alpha_c$")

    data: list[Table] = [{"curve": "map", **grid}]
    for mu in _MU:
        curve = _at_mu(K, mu)
        data.append({"curve": f"mu = {mu:g}", **curve})
        _draw(
            panel,
            curve,
            axes,
            color=COLORS[1],
            ls="--",
            lw=0.8,
            label=r"constant $\mu$" if mu == 0 else None,
        )
        _arrow(panel, curve, mu)
    data += _machines(panel, K, axes)
    panel.set(xlim=(-0.02, 1.02), ylim=(-1.04, 1.04), xlabel="$c_1$", ylabel=f"$c_{K}$")
    panel.legend(loc="lower right")
    return save_figure(figure, out, name, data)


def _arrow(panel: Any, curve: Curve, mu: float) -> None:
    """Name a line of constant μ, and point it toward lower capacity."""
    points = np.c_[curve["c1"], curve["cK"]]
    length = np.r_[0, np.cumsum(np.hypot(*np.diff(points, axis=0).T))]
    where = {0.99: 0.17, 1.01: 0.95, 2: 0.58, 10: 0.7, 0: 0.2}.get(mu, 0.45) * length[-1]
    tail, head = ([np.interp(where + d, length, p) for p in points.T] for d in (0, 0.01))
    style = {"arrowstyle": "-|>", "color": COLORS[1], "lw": 0.8, "shrinkA": 0, "shrinkB": 0}
    panel.annotate("", head, tail, arrowprops={**style, "mutation_scale": 8})
    offset = (7, -2) if mu == 1.01 else (3, 0) if mu > 0 else (4, -8)
    panel.annotate(
        f"${mu:g}$", head, offset, textcoords="offset points", color=COLORS[1], fontsize=8
    )
