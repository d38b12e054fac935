"""The picture of a `Diagram`: its branches by stability, its transitions and its phases."""

from itertools import groupby, pairwise
from typing import Any

import numpy as np

from statmech_jax.core.names import spelt
from statmech_jax.core.solution import draw
from statmech_jax.phases.branches.branch import Branch
from statmech_jax.phases.diagram import Diagram
from statmech_jax.plot.style import TINTS, add_legend, axes, series, symbol, title, values

_STATES = {
    "equilibrium": {"linestyle": "-", "linewidth": 1.8, "zorder": 2.3},
    "metastable": {"linestyle": "--", "linewidth": 1.3, "zorder": 2.2},
    "unstable": {"linestyle": ":", "linewidth": 1.2, "zorder": 2.1},
}
_MARKS = {
    "continuous": {"marker": "o", "markersize": 5.5},
    "first_order": {"marker": "s", "markersize": 4.5},
    "spinodal": {"marker": "o", "markersize": 4.5, "markerfacecolor": "white"},
}
_KEY = "0.3"


@draw.register
def _draw(
    diagram: Diagram,
    /,
    *names: str,
    x: str | None = None,
    ax: Any = None,
    shade: bool = True,
    legend: bool = True,
    **style: Any,
) -> Any:
    x, example = spelt(x or diagram.control, [diagram.control]), diagram.branches[0]
    series(example, (*names, x))  # a misspelt name must not leave an empty figure
    ax = axes(ax)
    colours, keys = _branches(ax, diagram.branches, names, x, style)
    for transition in diagram.transitions:
        across = [values(state, x) for state in transition.states]
        mark = {"linestyle": "", **_MARKS[transition.kind]}
        keys[transition.kind.replace("_", " ")] = {"color": _KEY, **mark}
        for label, colour in colours.items():
            heights = [series(state, names)[label] for state in transition.states]
            tie = {"linestyle": "-" if len(across) > 1 else "", "linewidth": 0.6}
            ax.plot(across, heights, color=colour, zorder=2.5, **mark | tie)
    if x == diagram.control:
        borders = [t.value for t in diagram.transitions if t.kind != "spinodal"]
        for i, span in enumerate(pairwise([diagram.limits[0], *borders, diagram.limits[1]])):
            if shade and borders:
                ax.axvspan(*span, color=TINTS[i % len(TINTS)], alpha=0.6, linewidth=0, zorder=0)
        if diagram.limits[1] > 200 * diagram.limits[0] > 0:
            ax.set_xscale("log")
        ax.set_xlim(diagram.limits)
    ax.set(xlabel=symbol(x), ylabel=title(example, names))
    if legend:
        add_legend(ax, keys)
    return ax


@draw.register
def _draw_branch(
    branch: Branch,
    /,
    *names: str,
    x: str | None = None,
    ax: Any = None,
    legend: bool = True,
    **style: Any,
) -> Any:
    x = x or next(
        n for n in branch._controls if (np.asarray(branch[n]) != np.asarray(branch[n])[0]).any()
    )
    series(branch, (*names, x))
    ax = axes(ax)
    _, keys = _branches(ax, [branch], names, x, style)
    ax.set(xlabel=symbol(x), ylabel=title(branch, names))
    if legend:
        add_legend(ax, keys)
    return ax


def _branches(
    ax: Any, branches: list[Branch], names: tuple[str, ...], x: str, style: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Draw the curves, and return the colour of each result and the legend's keys."""
    colours: dict[str, Any] = {}
    seen = set()
    for branch in branches:
        across, curves = values(branch, x), series(branch, names)
        rank = 2 - np.asarray(branch.stable, int) - np.asarray(branch.equilibrium, int)
        # A point where stability changes counts as stable, so a segment takes its lesser end.
        for worst, run in groupby(enumerate(np.maximum(rank[:-1], rank[1:])), lambda s: s[1]):
            segments, state = [i for i, _ in run], list(_STATES)[worst]
            part = slice(segments[0], segments[-1] + 2)
            seen.add(state)
            for label, heights in curves.items():
                settings = {"color": colours.get(label), **_STATES[state], **style, "label": None}
                (line,) = ax.plot(across[part], heights[part], **settings)
                if label not in colours and (len(curves) > 1 or "label" in style):
                    ax.plot([], [], color=line.get_color(), label=style.get("label", label))
                colours[label] = line.get_color()
    return colours, {
        state: {"color": _KEY, **look} for state, look in _STATES.items() if state in seen
    }
