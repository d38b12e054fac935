"""A sweep on disk: a Zarr group that xarray reads, and that survives an interruption.

Zarr replaces a chunk's file in one step, and each file ends in a checksum. The status is written
after the results, so a point with a status is complete. docs/studies.md describes the format.
"""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray
import zarr
from zarr.codecs import Crc32cCodec

from statmech_jax.studies.grid import Arrays, Chunk, Grid, Tiling
from statmech_jax.studies.layout import FORMAT, FORMAT_VERSION, NOT_COMPUTED, STATUS_FLAGS, Column

_COORDINATE_CHUNK = 2**17


class Store:
    """The store of one sweep. Opening one that exists checks it, and changes nothing in it."""

    def __init__(
        self,
        out: str | os.PathLike[str],
        grid: Grid,
        tiling: Tiling,
        columns: Mapping[str, Column],
        record: dict[str, Any],
    ) -> None:
        if not isinstance(out, str | os.PathLike) or not os.fspath(out):
            raise TypeError(f"out = {out!r} must be a path, as in out='run.zarr'.")
        if "://" in os.fspath(out):
            raise ValueError(f"out = {out!r} must be a path in the file system, not a URL.")
        self.name = os.fspath(out)
        self.path = Path(out).expanduser().resolve()
        self.grid = grid
        self.is_new = not self.path.exists() or (self.path.is_dir() and not os.listdir(self.path))
        if self.is_new:
            _create(self.path, grid, tiling, columns, record)
        if not holds_sweep(self.path):
            raise FileExistsError(
                f"{self.name} holds something other than a sweep. It was left untouched: give "
                "another path."
            )
        self.group = zarr.open_group(self.path, mode="r+", zarr_format=3)
        arrays = dict(self.group.arrays())
        self._compare(arrays, grid, columns, record)
        # A chunk of NaN gets its file too, so that a missing file always means lost results.
        self.arrays = {
            name: arrays[name].with_config({"write_empty_chunks": True})
            for name in sorted(columns, key="status".__eq__)
        }
        self.order = list(columns)
        self.tiling = Tiling(grid.shape, self.arrays["status"].chunks)

    def refusal(self, why: str) -> ValueError:
        """The error for a store that belongs to another sweep."""
        return ValueError(
            f"The store {self.name} {why}. It was left untouched: give another path, or delete it."
        )

    def started(self) -> list[Chunk]:
        """The chunks that have a status."""
        names = set(os.listdir(self.path / "status"))
        if not any(name.startswith("c") for name in names):
            return []
        return [chunk for chunk in self.tiling if ".".join(["c", *map(str, chunk)]) in names]

    def read(self, chunk: Chunk) -> Arrays | None:
        """A chunk's contents, if every file of it is there and whole."""
        if not all(file.is_file() and file.stat().st_size for file in self._files(chunk)):
            return None
        region = self.tiling.region(chunk)
        try:
            contents = {name: np.asarray(array[region]) for name, array in self.arrays.items()}
        except ValueError:  # a wrong checksum
            return None
        return None if (contents["status"] == NOT_COMPUTED).any() else contents

    def write(self, chunk: Chunk, contents: Arrays) -> None:
        """Store one chunk, in place of whatever an interrupted run left of it."""
        for file in reversed(self._files(chunk)):
            file.unlink(missing_ok=True)
        region = self.tiling.region(chunk)
        for name, array in self.arrays.items():
            array[region] = contents[name]

    def tidy(self) -> None:
        """Remove the temporary files of a run that was killed, and name any newer statuses."""
        if any(self.arrays["status"].attrs.get(key) != v for key, v in STATUS_FLAGS.items()):
            self.arrays["status"].attrs.update(STATUS_FLAGS)
        for name in self.arrays:
            for file in (self.path / name).glob("c*.partial"):
                file.unlink(missing_ok=True)

    def dataset(self) -> xarray.Dataset:
        """The store as a Dataset, whose results are read when they are used."""
        # The axes are in memory already, and one can be as long as the whole sweep.
        stored = xarray.open_zarr(self.path, chunks=None, drop_variables=list(self.grid.values))
        variables = {name: stored[name].variable for name in self.order}
        attributes = {k: v for k, v in self.group.attrs.items() if k != "coordinates"}
        return xarray.Dataset(variables, self.grid.labels(), attributes)

    def _files(self, chunk: Chunk) -> list[Path]:
        """A chunk's files, the status last."""
        return [
            self.path / name / ".".join(["c", *map(str, chunk), *"0" * (array.ndim - len(chunk))])
            for name, array in self.arrays.items()
        ]

    def _compare(
        self,
        arrays: Mapping[str, Any],
        grid: Grid,
        columns: Mapping[str, Column],
        record: dict[str, Any],
    ) -> None:
        stored = self.group.attrs
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise self.refusal(
                f"has format version {version}, but this library writes version {FORMAT_VERSION}"
            )
        for key, what in (("axes", "on another grid"), ("options", "with other options")):
            if stored.get(key) != record[key]:
                raise self.refusal(f"was made {what}: {key} {stored.get(key)}, not {record[key]}")
        for name, (dimensions, value) in grid.coordinates().items():
            if name not in arrays or not _holds(arrays[name], dimensions, value):
                raise self.refusal(f"was made on another grid: its values of {name} differ")
        shapes = {name: a.shape for name, a in arrays.items() if name not in grid.values}
        expected = {name: grid.shape + column.shape for name, column in columns.items()}
        if different := sorted({name for name, _ in shapes.items() ^ expected.items()}):
            raise self.refusal(
                f"was made with another model or other gradients: {', '.join(different)} differ"
            )


def holds_sweep(path: Path) -> bool:
    """Whether `path` is the store of a sweep."""
    try:
        return json.loads((path / "zarr.json").read_bytes())["attributes"]["format"] == FORMAT
    except (ValueError, TypeError, KeyError, FileNotFoundError, NotADirectoryError):
        return False


def _holds(array: Any, dimensions: tuple[str, ...], value: np.ndarray) -> bool:
    if array.shape != value.shape or tuple(array.metadata.dimension_names or ()) != dimensions:
        return False
    try:
        return all(np.array_equal(array[p], value[p], equal_nan=True) for p in _pieces(value))
    except ValueError:  # a wrong checksum
        return False


def _pieces(value: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Parts of a coordinate, small enough that copies of them do not count."""
    tiling = Tiling.of(value.shape, _COORDINATE_CHUNK)
    return map(tiling.region, tiling)


def _create(
    path: Path, grid: Grid, tiling: Tiling, columns: Mapping[str, Column], record: dict[str, Any]
) -> None:
    """Make an empty store beside `path` and move it there, so that it is whole or absent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, "store")
        _check_names(Path(folder), [*grid.values, *columns])
        # This attribute is how xarray learns of the coordinates that are not axes.
        others = " ".join(n for n, v in grid.values.items() if n not in grid.axes or v.ndim > 1)
        attributes = record | ({"coordinates": others} if others else {})
        group = zarr.create_group(draft, zarr_format=3, attributes=attributes)
        # Compression would cost more time than the solver takes, and save little on such numbers.
        common: dict[str, Any] = {
            "compressors": [Crc32cCodec()],
            "chunk_key_encoding": {"name": "default", "separator": "."},
        }
        for name, (dimensions, value) in grid.coordinates().items():
            array = group.create_array(
                name,
                shape=value.shape,
                chunks=Tiling.of(value.shape, _COORDINATE_CHUNK).tile,
                dtype=value.dtype,
                fill_value=np.nan,
                dimension_names=dimensions,
                **common,
            )
            for piece in _pieces(value):
                array[piece] = value[piece]
        for name, column in columns.items():
            group.create_array(
                name,
                shape=grid.shape + column.shape,
                chunks=tiling.tile + column.shape,
                dtype=column.fill.dtype,
                fill_value=column.fill,
                dimension_names=grid.axes + column.dimensions,
                attributes=column.attributes,
                **common,
            )
        with warnings.catch_warnings():
            # Zarr warns that this is its own extension; without it, xarray warns every reader.
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(draft)
        if path.exists():
            path.rmdir()
        draft.rename(path)


def _check_names(folder: Path, names: list[str]) -> None:
    """Each variable is a directory, so the file system must tell their names apart."""
    (folder / "a").touch()
    ignores_case = (folder / "A").exists()
    seen: dict[str, str] = {}
    for name in names:
        if not name.strip(".") or set(name) & set("/\\") or name == "zarr.json":
            raise ValueError(f"{name!r} cannot be the name of an array in a store: rename it.")
        if ignores_case and (other := seen.setdefault(name.casefold(), name)) != name:
            raise ValueError(
                f"This file system does not tell {other} from {name}, which a store needs: "
                "give a path on a case-sensitive volume."
            )
