"""A sweep on disk: a Zarr group that xarray reads, and that survives an interruption.

Zarr replaces a chunk's file in one step, and each file ends in a checksum. The status is written
after the results, so a point with a status is complete. docs/studies.md describes the format.
"""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import xarray
import zarr
from zarr.codecs import Crc32cCodec
from zarr.storage import LocalStore

from statmech_jax.studies.disk import require_space, space_of
from statmech_jax.studies.folder import Folder
from statmech_jax.studies.grid import Arrays, Chunk, Grid, Tiling
from statmech_jax.studies.layout import FORMAT_VERSION, NOT_COMPUTED, STATUS_FLAGS, Column
from statmech_jax.studies.naming import is_merged, make_places
from statmech_jax.studies.reader import CHECKSUM_BYTES, CheckedReader

_COORDINATE_CHUNK = 2**17
_OF_THE_STORE = ("coordinates", "renamed")  # attributes that say nothing about the sweep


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
        self.renamed = cast(dict[str, str], self.group.attrs.get("renamed", {}))
        arrays = {self.renamed.get(name, name): array for name, array in self.group.arrays()}
        self.is_merged = is_merged(self.name, self.path, arrays.values())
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
        # Of two arrays in one directory, only the group's file still describes both.
        if is_stale and not self.is_merged:
            _consolidate(self.path)
        # These are the temporary files of a run that was killed.
        for file in [*self.path.glob("zarr.*.partial"), *self.path.glob("*/*.partial")]:
            file.unlink(missing_ok=True)

    def dataset(self) -> xarray.Dataset:
        """The finished store as a Dataset, whose results are read when they are used."""
        reader = CheckedReader(self.path, self.tiling, self._files)
        # The axes are in memory already, and one can be as long as the whole sweep.
        controls = [n for n in self.group if self.renamed.get(n, n) in self.grid.values]
        stored = xarray.open_zarr(reader, chunks=None, drop_variables=controls)
        stored = stored.rename(
            {k: v for k, v in self.renamed.items() if k in {*stored, *stored.dims}}
        )
        if self.folder.is_writable:
            self.folder.require_held()
        variables = {name: stored[name].variable for name in self.order}
        attributes = {k: v for k, v in self.group.attrs.items() if k not in _OF_THE_STORE}
        return xarray.Dataset(variables, self.grid.labels(), attributes)

    def _files(self, chunk: Chunk) -> list[Path]:
        """A chunk's files, the status last."""
        return [
            self.path / a.path / a.metadata.encode_chunk_key(chunk + (0,) * (a.ndim - len(chunk)))
            for a in self.arrays.values()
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
            if name not in arrays or not self._holds(arrays[name], dimensions, value):
                raise self.refusal(f"was made on another grid: its values of {name} differ")
        shapes = {name: a.shape for name, a in arrays.items() if name not in grid.values}
        expected = {name: grid.shape + column.shape for name, column in columns.items()}
        if different := sorted({name for name, _ in shapes.items() ^ expected.items()}):
            raise self.refusal(
                f"was made with another model or other gradients: {', '.join(different)} differ"
            )

    def _holds(self, array: Any, dimensions: tuple[str, ...], value: np.ndarray) -> bool:
        along = tuple(self.renamed.get(name, name) for name in array.metadata.dimension_names or ())
        if array.shape != value.shape or along != dimensions:
            return False
        try:
            return all(np.array_equal(array[p], value[p], equal_nan=True) for p in _pieces(value))
        except ValueError:  # a wrong checksum
            return False


def _space(tiling: Tiling, columns: Mapping[str, Column], written: int = 0) -> int:
    """The bytes of the chunks still to be written. Those at the grid's edges are full size too."""
    sizes = (math.prod(tiling.tile + c.shape) * c.fill.itemsize for c in columns.values())
    return (math.prod(tiling.counts) - written) * space_of(s + CHECKSUM_BYTES for s in sizes)


def _pieces(value: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Parts of a coordinate, small enough that copies of them do not count."""
    tiling = Tiling.of(value.shape, _COORDINATE_CHUNK)
    return map(tiling.region, tiling)


def _create(
    path: Path, grid: Grid, tiling: Tiling, columns: Mapping[str, Column], record: dict[str, Any]
) -> None:
    """Make an empty store. The group's own file comes last, so that it is whole or absent."""
    coordinates = grid.coordinates()
    inner = (dimension for column in columns.values() for dimension in column.dimensions)
    places = make_places(path, [*coordinates, *columns], {*grid.axes, *inner})
    stored = lambda name: places[name].name if name in places else name

    def create(name: str, dimensions: tuple[str, ...], **description: Any) -> Any:
        return zarr.create_array(
            LocalStore(path / stored(name)),
            zarr_format=3,
            # Compression would cost more time than the solver takes, and save little.
            compressors=[Crc32cCodec()],
            chunk_key_encoding=places[name].encoding,
            dimension_names=list(map(stored, dimensions)),
            **description,
        )

    for name, (dimensions, value) in coordinates.items():
        chunks = Tiling.of(value.shape, _COORDINATE_CHUNK).tile
        array = create(
            name, dimensions, shape=value.shape, chunks=chunks, dtype=value.dtype, fill_value=np.nan
        )
        for piece in _pieces(value):
            array[piece] = value[piece]
    for name, column in columns.items():
        create(
            name,
            grid.axes + column.dimensions,
            shape=grid.shape + column.shape,
            chunks=tiling.tile + column.shape,
            dtype=column.fill.dtype,
            fill_value=column.fill,
            attributes=column.attributes,
        )
    # The attribute `coordinates` is how xarray learns of those that are not axes.
    others = " ".join(stored(n) for n, v in grid.values.items() if n not in grid.axes or v.ndim > 1)
    renamed = {stored(name): name for name in places if stored(name) != name}
    attributes = record | {k: v for k, v in zip(_OF_THE_STORE, (others, renamed), strict=True) if v}
    zarr.create_group(LocalStore(path), zarr_format=3, attributes=attributes)
    _consolidate(path)


def _consolidate(path: Path) -> None:
    """Copy the metadata of the arrays into the group's file, which is where xarray reads them."""
    with warnings.catch_warnings():
        # Zarr warns that this is its own extension; without it, xarray warns every reader.
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        zarr.consolidate_metadata(LocalStore(path))
