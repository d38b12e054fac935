"""The picture of a `PhaseDiagram`."""

from typing import Any

import numpy as np

from statmech_jax.core.names import spelt
from statmech_jax.core.solution import draw
from statmech_jax.phases.plane.diagram import PhaseDiagram
from statmech_jax.plot.solution import colour_map
from statmech_jax.plot.style import INK, TINTS, add_legend, axes, series, symbol
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.solve import solve_quietly

_LINES = {
    "first_order": {"linestyle": "-", "linewidth": 2.4, "color": "#B3261E", "zorder": 2.3},
    "continuous": {"linestyle": "-", "linewidth": 1.3, "color": INK, "zorder": 2.2},
    "spinodal": {"linestyle": "--", "linewidth": 0.9, "color": "0.4", "zorder": 2.1},
}
_POINTS = {"critical": "o", "tricritical": "D", "triple": "^"}
_PIXELS, _SOLVED = 900, 80


@draw.register
def _draw(
    diagram: PhaseDiagram,
    /,
    *names: str,
    x: str | None = None,
    ax: Any = None,
    shade: bool = True,
    legend: bool = True,
    **style: Any,
) -> Any:
    x = spelt(x, diagram.limits.keys())
    if x is not None and x not in diagram.limits:
        raise ValueError(
            f"x = {x!r} must be one of the plane's controls: {', '.join(diagram.limits)}."
        )
    x, y = sorted(diagram.limits, key=lambda name: x is not None and name != x)
    if names:
        ax = _colour(ax, diagram, names, x, y)
    ax, keys = axes(ax), {}
    if shade and not names:
        _shade(ax, diagram, x, y)
    for line in diagram.lines:
        look = keys[line.kind.replace("_", " ")] = _LINES[line.kind] | style | {"label": None}
        ax.plot(line[x], line[y], **look)
    for point in diagram.points:
        look = {
            "marker": _POINTS[point.kind],
            "linestyle": "",
            "color": INK,
            "markerfacecolor": "white",
        }
        keys[f"{point.kind} point"] = look
        ax.plot(point[x], point[y], zorder=3, **look)
    ax.set(xlabel=symbol(x), ylabel=symbol(y), xlim=diagram.limits[x], ylim=diagram.limits[y])
    if legend:
        looks = {key: {k: v for k, v in look.items() if k != "label"} for key, look in keys.items()}
        add_legend(ax, looks, on_colour=bool(names))
    return ax


def _colour(ax: Any, diagram: PhaseDiagram, names: tuple[str, ...], x: str, y: str) -> Any:
    """Colour the plane by one result of the equilibrium."""
    potential = diagram._potential
    across, up = np.meshgrid(*(np.linspace(*diagram.limits[name], _SOLVED) for name in (x, y)))
    controls = potential.params | {x: across, y: up}
    maps = series(solve_quietly(prepare(potential.problem, potential.options, controls)), names)
    if len(maps) > 1:
        raise ValueError(
            f"A phase diagram is coloured by one scalar result, not {', '.join(maps)}."
        )
    ((label, colours),) = maps.items()
    colour_map(ax := axes(ax), across, up, colours, label, {"cmap": "GnBu"})
    return ax


def _shade(ax: Any, diagram: PhaseDiagram, x: str, y: str) -> None:
    """Tint each region that the phase boundaries enclose. Around a critical point it is one."""
    from matplotlib.colors import to_rgb
    from scipy import ndimage

    boundary = np.zeros((_PIXELS, _PIXELS), bool)
    for line in diagram.lines:
        if line.kind != "spinodal":
            place = [
                np.interp(line[name], diagram.limits[name], (0, _PIXELS - 1)) for name in (y, x)
            ]
            length = np.append(0, np.cumsum(np.hypot(*np.diff(place))))
            dense = np.linspace(0, length[-1], 3 * int(length[-1]) + 2)
            boundary[tuple(np.rint(np.interp(dense, length, p)).astype(int) for p in place)] = True
    regions = np.zeros(boundary.shape, int)
    ndimage.label(np.logical_not(ndimage.binary_dilation(boundary)), output=regions)
    sizes = np.bincount(regions.ravel())
    # The lines' own pixels, and slivers between them, take the tint of the nearest phase.
    unsure = (regions == 0) | (sizes[regions] < 100)
    nearest = ndimage.distance_transform_edt(unsure, return_distances=False, return_indices=True)
    phases = np.unique(regions[tuple(np.asarray(nearest))], return_inverse=True)[1].reshape(
        regions.shape
    )
    tints = (255 * np.array([to_rgb(tint) for tint in TINTS])).astype(np.uint8)
    extent = (*diagram.limits[x], *diagram.limits[y])
    ax.imshow(tints[phases % len(TINTS)], origin="lower", extent=extent, aspect="auto", zorder=0)
