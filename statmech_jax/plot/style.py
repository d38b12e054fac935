"""What the pictures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from statmech_jax.core.names import spelt, suggest
from statmech_jax.core.solution import Solution

INK = "#222222"
TINTS = ("#DCEAF5", "#FBE6D5", "#DDF0E6", "#F3E1EE", "#FBF3D0", "#E6E6E6")
"""Pale fills for phases, which lines of any colour stand out against."""

_GREEK = "alpha beta gamma delta epsilon eta theta kappa lambda mu nu rho sigma tau phi chi omega"


def axes(ax: Any) -> Any:
    """`ax`, or those of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(5, 3.6), layout="constrained")[1]


def symbol(name: str) -> str:
    """A name as a label: in mathematical type if it is a letter with a subscript."""
    if name == "free_energy":
        return "free energy"
    head, _, index = name.partition("_")
    if not index:
        head = name.rstrip("0123456789")
        index = name[len(head) :]
    head = {"eps": "epsilon"}.get(head, head)
    if "_" in index or not (head in _GREEK.split() or (len(head) == 1 and head.isascii())):
        return name
    letter = head if len(head) == 1 else "\\" + head.replace("epsilon", "varepsilon")
    return f"${letter}_{{\\mathrm{{{index}}}}}$" if index else f"${letter}$"


def values(solution: Solution, name: str) -> np.ndarray:
    """`solution[name]`, with infinite values as gaps."""
    known = [*solution.keys(), "free_energy", "error"]
    if spelt(name, known) not in known:
        raise ValueError(f"There is no {name!r} to draw. {suggest(name, known)}")
    array = np.asarray(solution[name], float)
    return np.where(np.isfinite(array), array, np.nan)


def series(solution: Solution, names: Sequence[str]) -> dict[str, np.ndarray]:
    """One array over the points for each named scalar, and for each entry of a named array."""
    found = {}
    for name in names or solution.keys()[:1]:
        array = values(solution, name)
        for index in np.ndindex(array.shape[solution.status.ndim :]):
            found[symbol(name) + (str(list(index)) if index else "")] = array[(..., *index)]
    return found


def title(solution: Solution, names: Sequence[str]) -> str:
    """The label of the axis that shows `series`."""
    return ", ".join(map(symbol, names or solution.keys()[:1]))


def is_logarithmic(along: np.ndarray) -> bool:
    """Whether values crowd at the small end, as those of `geomspace` do."""
    finite = along[np.isfinite(along)]
    return bool(finite.size and finite.min() > 0 and np.median(finite) < 0.1 * finite.max())


def add_legend(ax: Any, keys: dict[str, dict[str, Any]], on_colour: bool = False) -> None:
    """A legend of the labelled lines, and of line styles that have no one line of their own."""
    from matplotlib.lines import Line2D

    handles, _ = ax.get_legend_handles_labels()
    handles += [Line2D([], [], label=label, **style) for label, style in keys.items()]
    if handles:
        ax.legend(handles=handles, frameon=on_colour, fontsize="small")
