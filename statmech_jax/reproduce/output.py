"""Figures in a journal's style, and the tables behind them.

The style is set on each artist, so matplotlib's global settings and pyplot stay as they are.
"""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""

Table = Mapping[str, Any]
"""Columns by name. They are broadcast against each other and flattened."""

_LABEL, _SMALL = 10.0, 8.0  # points, at the printed size


def new_figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] | None = None, **subplots: Any
) -> tuple["Figure", Any]:
    """A figure and its axes, as `matplotlib.pyplot.subplots` gives them.

    Args:
        rows: The number of panels down.
        columns: The number of panels across.
        size: Width and height in inches; by default each panel is a journal's column wide.
        **subplots: Passed to `Figure.subplots`, as in `sharex=True`.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=size or (3.5 * columns, 2.8 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, **subplots)
    for panel in figure.axes:
        panel.set_prop_cycle(color=COLORS)
        panel.tick_params(which="both", direction="in", top=True, right=True)
    return figure, axes


def save_figure(figure: "Figure", out: Path, name: str, data: Table | list[Table]) -> list[Path]:
    """Write `name`.png, `name`.pdf and, from `data` as `save_table` does, `name`.csv into `out`."""
    table = save_table(out, name, data)
    _set_type(figure)
    png, pdf = (Path(out) / f"{name}.{extension}" for extension in ("png", "pdf"))
    figure.savefig(png, dpi=300, pil_kwargs={"compress_level": 3})
    figure.set_layout_engine("none")  # it is laid out now
    # Without its date, the same figure is the same file.
    figure.savefig(pdf, metadata={"CreationDate": None})
    return [png, pdf, *table]


def save_table(out: Path, name: str, data: Table | list[Table]) -> list[Path]:
    """Write `name`.csv into `out`, with every digit of each number.

    Args:
        out: A directory, which is made if need be.
        name: The file's name without its extension.
        data: A table, or a list of them to go one below the other, as for several curves. A cell
            is empty where its table lacks the column.
    """
    tables = [data] if isinstance(data, Mapping) else data
    path = Path(out) / f"{name}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        header = dict.fromkeys(column for table in tables for column in table)
        writer = csv.DictWriter(file, list(header), lineterminator="\n")
        writer.writeheader()
        for table in tables:
            columns = (c.ravel().tolist() for c in np.broadcast_arrays(*table.values()))
            writer.writerows(
                dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)
            )
    return [path]


def _set_type(figure: "Figure") -> None:
    """One typeface for words and formulas, and sizes that suit the printed figure."""
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend
    from matplotlib.text import Text

    for panel in figure.findobj(Axes):
        panel.tick_params(which="both", labelsize=_SMALL + 1, labelfontfamily="STIXGeneral")
        for text in (panel.xaxis.label, panel.yaxis.label, panel.title):
            text.set_fontsize(_LABEL)
    for legend in figure.findobj(Legend):
        legend.set_frame_on(False)
        for text in (*legend.get_texts(), legend.get_title()):
            text.set_fontsize(min(_SMALL, float(text.get_fontsize())))
    # Ticks are made when they are first drawn, and the later ones copy the first.
    for text in figure.findobj(Text):
        text.set_fontfamily("STIXGeneral")
        text.set_math_fontfamily("stix")
