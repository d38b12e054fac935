"""Fig. 1 of the committee paper: the two networks."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from statmech_jax.reproduce.output import COLORS, new_figure, save_figure

_RAMP = np.array([-1.0, 0.0, 1.0])


def figure_1(out: Path) -> list[Path]:
    """The student and the teacher. The data are the activation drawn in their hidden units."""
    figure, (left, right) = new_figure(1, 2, size=(7, 2.9))
    student = r"\sigma=\frac{\sqrt{M}}{K}\,\sum_{i}\,g(\mathbf{J}_i\cdot\xi/\sqrt{N})"
    teacher = r"\tau=\frac{1}{\sqrt{M}}\,\sum_{j}\,g(\mathbf{B}_j\cdot\xi/\sqrt{N})"
    _network(left, "student", student, "K", r"\mathbf{J}_i", [-1.5, -0.65, 0.2, 1.5], COLORS[0])
    _network(right, "teacher", teacher, "M", r"\mathbf{B}_j", [-1.1, -0.25, 1.1], COLORS[1])
    return save_figure(figure, out, "committee_fig1", {"x": _RAMP, "g": np.maximum(_RAMP, 0)})


def _network(
    ax: Any, name: str, output: str, count: str, weights: str, hidden: list[float], color: str
) -> None:
    from matplotlib.patches import Circle

    inputs = [-2.0, -1.3, -0.6, 0.1, 0.8, 2.0]
    for x, h in product(inputs, hidden):
        ax.plot([x, h], [0, 1.3], color=color, lw=0.5, alpha=0.6, zorder=1)
    for h in hidden:
        ax.plot([h, 0], [1.3, 2.4], color="0.3", lw=0.8, zorder=1)
        ax.add_patch(Circle((h, 1.3), 0.27, fc="white", ec=color, lw=1.2, zorder=2))
        ax.plot(h + 0.16 * _RAMP, 1.23 + 0.18 * np.maximum(_RAMP, 0), color="k", lw=1, zorder=3)
    for x in inputs:
        ax.add_patch(Circle((x, 0), 0.11, fc="0.3", ec="none", zorder=2))
    ax.add_patch(Circle((0, 2.4), 0.2, fc="white", ec="0.3", lw=1.2, zorder=2))

    labels = [
        (0, 2.39, "$+$"),
        (0, 3.0, f"${output}$"),
        (sum(inputs[-2:]) / 2, 0, r"$\cdots$"),
        (sum(hidden[-2:]) / 2, 1.3, r"$\cdots$"),
        (inputs[0], -0.35, r"$\xi_1$"),
        (inputs[1], -0.35, r"$\xi_2$"),
        (inputs[-1], -0.35, r"$\xi_N$"),
        (hidden[-1] + 0.8, 1.3, f"${count}$ units"),
        ((inputs[0] + hidden[0]) / 2 - 0.35, 0.7, f"${weights}$"),
    ]
    for x, y, text in labels:
        ax.text(x, y, text, ha="center", va="center", fontsize=10, zorder=3)
    ax.text(-2.5, 2.4, name, color=color, va="center", fontsize=11)
    ax.set(xlim=(-2.6, 2.8), ylim=(-0.6, 3.4), aspect="equal")
    ax.set_axis_off()
