"""Where the results of `solve` go: the terminal, a CSV file, a store or a picture."""

import csv
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from statmech_jax.core.names import suggest
from statmech_jax.core.solution import Status
from statmech_jax.reproduce.output import COLORS, new_figure
from statmech_jax.studies.grid import Grid, Tiling
from statmech_jax.studies.layout import Column

if TYPE_CHECKING:
    from xarray import Dataset

_PICTURES = (".png", ".pdf", ".svg")
EXTENSIONS = (".csv", ".zarr", *_PICTURES)
_STATUS_NAMES = np.array([status.name for status in Status])
_BEFORE_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?= *[=+\-@])")
"""Where a spreadsheet would begin a formula. Some of them also end a cell at a semicolon or tab."""


@dataclass(frozen=True)
class Target:
    """The path of `--out`, or `None` for the terminal, and the results to show."""

    path: Path | None
    overwrite: bool
    show: list[str]

    @property
    def kind(self) -> str:
        """The extension."""
        return self.path.suffix.lower() if self.path else ""

    def check(self, grid: Grid, columns: Mapping[str, Column]) -> None:
        """Refuse now what would fail after the sweep."""
        for name in self.show:
            if name not in columns:
                raise ValueError(f"--show: there is no result {name!r}. {suggest(name, columns)}")
        if self.path is None:
            return
        if self.kind not in EXTENSIONS:
            raise ValueError(f"--out {self.path} must end in one of {', '.join(EXTENSIONS)}.")
        if self.kind == ".zarr":
            if self.show:
                raise ValueError("A store holds every result: leave out --show.")
            if self.overwrite and self.path.exists():
                raise FileExistsError(
                    f"{self.path} is resumed, not replaced: leave out --overwrite, or delete it."
                )
            return
        if self.kind in _PICTURES and len(axes := _varying(grid.axes, grid.shape)) not in (1, 2):
            raise ValueError(f"A picture needs one or two controls that vary, not {len(axes)}.")
        self._require_room(self.path)
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"There is no directory {self.path.parent} for --out.")
        tempfile.TemporaryFile(dir=self.path.parent).close()

    def store(self) -> Path | None:
        """The store to stream into, if that is the target."""
        return self.path if self.kind == ".zarr" else None

    def write(self, dataset: "Dataset") -> None:
        """Show or save the results. A file appears whole or not at all."""
        if self.path is None:
            _print_table(dataset, self.show)
            return
        if self.kind != ".zarr":
            with tempfile.TemporaryDirectory(prefix=".", dir=self.path.parent) as folder:
                draft = Path(folder, self.path.name)
                (_save_csv if self.kind == ".csv" else _save_picture)(dataset, self.show, draft)
                self._require_room(self.path)
                draft.replace(self.path)
        print(self.path)

    def _require_room(self, path: Path) -> None:
        if path.is_dir():
            raise IsADirectoryError(f"--out {path} is a directory: give another path.")
        if path.exists() and not self.overwrite:
            raise FileExistsError(f"{path} exists: give another path, or add --overwrite.")


def _varying(axes: Any, shape: tuple[int, ...]) -> list[str]:
    return [axis for axis, length in zip(axes, shape, strict=True) if length > 1]


def _entries(dataset: "Dataset", name: str) -> dict[str, np.ndarray]:
    """A variable on the whole grid, with one array for each of its own entries."""
    variable, grid = dataset[name].variable, dict(dataset["status"].sizes)
    own = {d: n for d, n in variable.sizes.items() if d not in grid}
    values = variable.set_dims(grid | own).values
    return {
        name + "".join(f"[{i}]" for i in index): values[(..., *index)]
        for index in np.ndindex(*own.values())
    }


def _blocks(dataset: "Dataset", names: list[Any]) -> Iterator[dict[str, list[Any]]]:
    """The columns of the table, a few thousand rows at a time."""
    columns = {label: v for name in names for label, v in _entries(dataset, name).items()}
    tiling = Tiling.of(dataset["status"].shape, 4096)
    for region in map(tiling.region, tiling):
        block = {label: np.ravel(values[region]) for label, values in columns.items()}
        block["status"] = _STATUS_NAMES[block["status"]]
        yield {label: values.tolist() for label, values in block.items()}


def _shown(dataset: "Dataset", show: list[str]) -> list[Any]:
    return list(dict.fromkeys([*(show or dataset.data_vars), "status", "error"]))


def _print_table(dataset: "Dataset", show: list[str]) -> None:
    names = [*(dataset["status"].dims or dataset.coords), *_shown(dataset, show)]
    widths: list[int] = []
    for block in _blocks(dataset, names):
        styles = {"status": "", "error": ".1e"}
        cells = [[format(v, styles.get(n, ".10g")) for v in block[n]] for n in block]
        if not widths:
            widths = [max(map(len, [n, *column])) for n, column in zip(block, cells, strict=True)]
            print("  ".join(map(str.rjust, block, widths)))
        for row in zip(*cells, strict=True):
            print("  ".join(map(str.rjust, row, widths)))


def _save_csv(dataset: "Dataset", show: list[str], path: Path) -> None:
    controls = dict.fromkeys([*dataset["status"].dims, *dataset.coords])
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        for number, block in enumerate(_blocks(dataset, [*controls, *_shown(dataset, show)])):
            if number == 0:
                writer.writerow(_BEFORE_FORMULA.sub("'", label) for label in block)
            writer.writerows(zip(*block.values(), strict=True))


def _save_picture(dataset: "Dataset", show: list[str], path: Path) -> None:
    """A panel for each result: curves along the longer axis, or a map if they would be many."""
    axes = _varying(dataset["status"].dims, dataset["status"].shape)
    dataset = dataset.sortby(axes).squeeze([d for d in dataset["status"].dims if d not in axes])
    x, *others = sorted(axes, key=lambda axis: -dataset.sizes[axis])
    dataset = dataset.transpose(*others, x, ...)
    names = show or [str(n) for n in dataset.data_vars if n not in ("status", "error")]
    shown = {label: v for name in names for label, v in _entries(dataset, name).items()}
    converged = dataset["status"].values <= Status.CRITICAL
    across = min(len(shown), 2 if len(shown) == 4 else 3)
    figure, panels = new_figure(math.ceil(len(shown) / across), across, squeeze=False)
    for panel in panels.flat[len(shown) :]:
        panel.remove()
    along = dataset[x].values
    for panel, (label, values) in zip(panels.flat, shown.items(), strict=False):
        panel.set(xlabel=x, ylabel=label, xscale=_scale(along))
        if others and dataset.sizes[others[0]] > len(COLORS):
            y, known = dataset[others[0]].values, np.where(converged, values, np.nan)
            panel.set(ylabel=others[0], yscale=_scale(y), xlim=along[[0, -1]], ylim=y[[0, -1]])
            figure.colorbar(panel.pcolormesh(along, y, known, rasterized=True), label=label)
            continue
        lines = panel.plot(
            along, np.where(converged, values, np.nan).T, marker="." * (along.size < 30)
        )
        # Values that missed the tolerance are shown, but not as part of a curve.
        panel.plot(along, np.where(converged, np.nan, values).T, "x", color="0.5", markersize=3)
        if others and panel is panels.flat[0]:
            labels = [f"{value:g}" for value in dataset[others[0]].values]
            panel.legend(lines, labels, title=others[0], frameon=False, fontsize="small")
    figure.savefig(path, dpi=200)


def _scale(axis: np.ndarray) -> str:
    """Logarithmic for an axis that is nearer to even in its logarithm."""
    if axis.size < 3 or axis[0] <= 0 or not np.isfinite(axis).all():
        return "linear"
    middle = np.median(axis)
    return (
        "log" if middle < (np.sqrt(axis[0] * axis[-1]) + (axis[0] + axis[-1]) / 2) / 2 else "linear"
    )
