"""The picture of a `Solution`: curves over one control, or a map over two."""

from typing import Any

import numpy as np

from statmech_jax.core.names import spelt
from statmech_jax.core.solution import Solution, Status, draw
from statmech_jax.plot.style import add_legend, axes, is_logarithmic, series, symbol, title, values

_MOST_CURVES = 8
_DOUBTFUL = (Status.INEXACT, Status.AMBIGUOUS, Status.UNBOUNDED)


@draw.register
def _draw(
    solution: Solution, /, *names: str, x: str | None = None, ax: Any = None, **style: Any
) -> Any:
    shape = solution.status.shape
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if not 1 <= len(long) <= 2 or not solution.status.size:
        raise ValueError(
            f"The solution has shape {shape}, but a picture needs a line or a plane of points: "
            "give one or two controls as arrays."
        )
    grid = lambda array: np.reshape(array, [shape[axis] for axis in long])
    controls = {
        n: grid(np.asarray(solution[n])) for n in solution._controls if solution[n].shape == shape
    }
    changes = lambda array, axis: bool(
        (np.nan_to_num(array) != np.nan_to_num(array.take([0], axis))).any()
    )
    along = [[n for n, v in controls.items() if changes(v, axis)] for axis in range(len(long))]
    if x is None:
        widest = max(
            range(len(long)), key=lambda axis: (bool(along[axis]), shape[long[axis]], axis)
        )
        if not along[widest]:
            raise ValueError("No scalar control varies: name what goes across, as in x='m'.")
        x = along[widest][0]
    x = spelt(x, controls)
    across = grid(values(solution, x))
    curves = {label: grid(array) for label, array in series(solution, names).items()}
    doubtful = grid(np.isin(solution.status, _DOUBTFUL))
    ax = axes(ax)
    if len(long) == 1:
        _curves(ax, across, curves, doubtful, style)
    else:
        other = int(not changes(across, 1))
        family = next((n for n in along[other] if n != x), None)
        levels = controls[family] if family else np.indices(across.shape)[other]
        if across.shape[other] > _MOST_CURVES:
            if len(curves) > 1:
                raise ValueError(f"A map shows one scalar result, not {', '.join(curves)}.")
            ((label, colours),) = curves.items()
            colour_map(ax, across, levels, colours, label, style)
            ax.set(xlabel=symbol(x), ylabel=symbol(family or "index"))
            return ax
        for i in range(across.shape[other]):
            tag = f"{symbol(family or 'index')} = {levels.take(i, other)[0]:g}"
            rows = {
                (f"{n}, " if len(curves) > 1 else "") + tag: v.take(i, other)
                for n, v in curves.items()
            }
            _curves(ax, across.take(i, other), rows, doubtful.take(i, other), style)
    if is_logarithmic(across):
        ax.set_xscale("log")
    ax.set(xlabel=symbol(x), ylabel=title(solution, names))
    marks = {"not converged": {"color": "0.4", "marker": "x", "linestyle": ""}}
    if len(curves) > 1 or len(long) > 1 or "label" in style or doubtful.any():
        add_legend(ax, marks if doubtful.any() else {})
    return ax


def colour_map(
    ax: Any, x: np.ndarray, y: np.ndarray, colours: np.ndarray, label: str, style: dict[str, Any]
) -> None:
    """A result over a grid, with its colour bar."""
    mesh = ax.pcolormesh(x, y, colours, **{"shading": "nearest", "rasterized": True, **style})
    ax.figure.colorbar(mesh, ax=ax, label=label)
    for along, set_scale in ((x, ax.set_xscale), (y, ax.set_yscale)):
        if is_logarithmic(along):
            set_scale("log")
    ax.set(xlim=(np.nanmin(x), np.nanmax(x)), ylim=(np.nanmin(y), np.nanmax(y)))


def _curves(
    ax: Any,
    x: np.ndarray,
    curves: dict[str, np.ndarray],
    doubtful: np.ndarray,
    style: dict[str, Any],
) -> None:
    for label, y in curves.items():
        (line,) = ax.plot(x, y, **{"label": label, **style})
        if doubtful.any():
            ax.plot(x[doubtful], y[doubtful], "x", color=line.get_color(), markersize=4)
