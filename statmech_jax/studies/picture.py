"""The picture of a sensitivity."""

from typing import Any

import numpy as np

from statmech_jax.core.names import spelt, suggest
from statmech_jax.core.solution import draw
from statmech_jax.studies.sensitivity import Sensitivity


@draw.register
def _draw(subject: Sensitivity, x: str | None = None, *, ax: Any = None) -> Any:
    solution = subject.solution
    shape = solution.status.shape
    if sum(length > 1 for length in shape) > 1 or not solution.status.size:
        raise ValueError(
            f"The controls have shape {shape}, but the picture shows one point or one line of "
            "them. For a map, use sm.sweep(..., gradients=...) and the Dataset's own plot."
        )
    x = spelt(x, subject.keys())
    if x is not None and x not in subject:
        raise ValueError(f"x = {x!r} is not a control. {suggest(x, subject)}")
    slopes = _entries(dict(subject), shape)
    controls = _entries({name: solution[name] for name in subject if x in (None, name)}, shape)
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(5, 3.5), layout="constrained")
    ln = "ln " * subject.log
    label = f"∂ {ln}{subject.result} / ∂ {ln}control"
    if solution.status.size == 1:
        bars = ax.barh(list(slopes), [slope[0] for slope in slopes.values()])
        ax.bar_label(bars, fmt="%.3g", padding=3)
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.use_sticky_edges = False
        ax.margins(x=0.2)
        ax.invert_yaxis()
        ax.set_xlabel(label)
        return ax
    name = next((n for n, v in controls.items() if (v != v[0]).any()), next(iter(controls)))
    along = controls[name]
    order = np.argsort(along)
    ax.axhline(0, color="0.7", linewidth=0.8)
    for control, slope in slopes.items():
        ax.plot(along[order], slope[order], label=control)
    if np.nanmin(along) > 0 and np.nanmedian(along) < 0.1 * np.nanmax(along):
        ax.set_xscale("log")
    ax.set(xlabel=name, ylabel=label)
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def _entries(values: dict[str, Any], grid: tuple[int, ...]) -> dict[str, np.ndarray]:
    """One flat array for each scalar entry, named as in `h[2]`."""
    return {
        name + (str(list(own)) if own else ""): np.asarray(value)[(..., *own)].ravel()
        for name, value in values.items()
        for own in np.ndindex(value.shape[len(grid) :])
    }
