"""A sweep on disk: a Zarr group that xarray reads, and that survives an interruption.

Zarr replaces a chunk's file in one step, and each file ends in a checksum. The status is written
after the results, so a point with a status is complete. docs/studies.md describes the format.
"""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import LocalStore

from statmech_jax.studies.disk import require_space, space_of
from statmech_jax.studies.folder import Folder
from statmech_jax.studies.grid import Arrays, Chunk, Grid, Tiling
from statmech_jax.studies.layout import FORMAT_VERSION, NOT_COMPUTED, STATUS_FLAGS, Column
from statmech_jax.studies.reader import CHECKSUM_BYTES, CheckedReader

_COORDINATE_CHUNK = 2**17


class Store:
    """The store of one sweep. Opening one that exists checks it, and changes nothing in it."""

    def __init__(
        self,
        folder: Folder,
        grid: Grid,
        tiling: Tiling,
        columns: Mapping[str, Column],
        record: dict[str, Any],
    ) -> None:
        self.folder, self.name, self.path = folder, folder.name, folder.path
        self.grid, self.record = grid, record
        self.is_new = not folder.holds_sweep()
        if self.is_new:
            folder.clear()
            labels = space_of(value.nbytes for value in grid.values.values())
            require_space(self.name, self.path, labels + _space(tiling, columns))
            _create(self.path, grid, tiling, columns, record)
        # Zarr would take a path with "::" for a chain of URLs.
        self.group = zarr.open_group(LocalStore(self.path), mode="r+", zarr_format=3)
        arrays = dict(self.group.arrays())
        self._compare(arrays, grid, columns, record)
        # A chunk of NaN gets its file too, so that a missing file always means lost results.
        self.arrays = {
            name: arrays[name].with_config({"write_empty_chunks": True})
            for name in sorted(columns, key="status".__eq__)
        }
        self.order = list(columns)
        self.tiling = Tiling(grid.shape, self.arrays["status"].chunks)
        if not self.is_new:
            require_space(self.name, self.path, _space(self.tiling, columns, len(self.started())))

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
        self.folder.require_held()
        for file in reversed(self._files(chunk)):
            file.unlink(missing_ok=True)
        region = self.tiling.region(chunk)
        for name, array in self.arrays.items():
            self.folder.require_held()
            array[region] = contents[name]

    def adopt(self, verified: set[Chunk]) -> None:
        """Make the store this sweep's own, with only its `verified` chunks counted as finished.

        The model that began it must not find its fingerprint on another model's points.
        """
        if not self.folder.is_writable:
            return
        self.folder.require_held()
        for chunk in set(self.started()) - verified:
            self._files(chunk)[-1].unlink()
        model = {key: self.record[key] for key in ("model", "fingerprint")}
        is_stale = self.group.metadata.consolidated_metadata is None
        for node, attributes in ((self.group, model), (self.arrays["status"], STATUS_FLAGS)):
            if any(node.attrs.get(key) != value for key, value in attributes.items()):
                node.update_attributes(attributes)
                is_stale = True
        if is_stale:
            _consolidate(self.path)
        # These are the temporary files of a run that was killed.
        for file in [*self.path.glob("zarr.*.partial"), *self.path.glob("*/*.partial")]:
            file.unlink(missing_ok=True)

    def dataset(self) -> xarray.Dataset:
        """The finished store as a Dataset, whose results are read when they are used."""
        reader = CheckedReader(self.path, self.tiling, self._files)
        # The axes are in memory already, and one can be as long as the whole sweep.
        stored = xarray.open_zarr(reader, chunks=None, drop_variables=list(self.grid.values))
        if self.folder.is_writable:
            self.folder.require_held()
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


def _space(tiling: Tiling, columns: Mapping[str, Column], written: int = 0) -> int:
    """The bytes of the chunks still to be written. Those at the grid's edges are full size too."""
    sizes = (math.prod(tiling.tile + c.shape) * c.fill.itemsize for c in columns.values())
    return (math.prod(tiling.counts) - written) * space_of(s + CHECKSUM_BYTES for s in sizes)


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
    """Make an empty store. The group's own file comes last, so that it is whole or absent."""
    _check_names(path, [*grid.values, *columns])
    # Compression would cost more time than the solver takes, and save little on such numbers.
    common: dict[str, Any] = {
        "zarr_format": 3,
        "compressors": [Crc32cCodec()],
        "chunk_key_encoding": {"name": "default", "separator": "."},
    }
    for name, (dimensions, value) in grid.coordinates().items():
        array = zarr.create_array(
            LocalStore(path / name),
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
        zarr.create_array(
            LocalStore(path / name),
            shape=grid.shape + column.shape,
            chunks=tiling.tile + column.shape,
            dtype=column.fill.dtype,
            fill_value=column.fill,
            dimension_names=grid.axes + column.dimensions,
            attributes=column.attributes,
            **common,
        )
    # This attribute is how xarray learns of the coordinates that are not axes.
    others = " ".join(n for n, v in grid.values.items() if n not in grid.axes or v.ndim > 1)
    attributes = record | ({"coordinates": others} if others else {})
    zarr.create_group(LocalStore(path), zarr_format=3, attributes=attributes)
    _consolidate(path)


def _consolidate(path: Path) -> None:
    """Copy the metadata of the arrays into the group's file, which is where xarray reads them."""
    with warnings.catch_warnings():
        # Zarr warns that this is its own extension; without it, xarray warns every reader.
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        zarr.consolidate_metadata(LocalStore(path))


def _check_names(path: Path, names: list[str]) -> None:
    """Each variable is a directory, so the file system must tell their names apart."""
    ignores_case = (path / "STATUS").exists()
    seen: dict[str, str] = {}
    for name in names:
        if not name.strip(".") or set(name) & set("/\\") or name == "zarr.json":
            raise ValueError(f"{name!r} cannot be the name of an array in a store: rename it.")
        if ignores_case and (other := seen.setdefault(name.casefold(), name)) != name:
            raise ValueError(
                f"This file system does not tell {other} from {name}, which a store needs: "
                "give a path on a case-sensitive volume."
            )
