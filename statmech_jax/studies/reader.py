"""A store as it was when its sweep ended, for a Dataset that reads from it later."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from zarr.storage import LocalStore

from statmech_jax.studies.grid import Chunk, Tiling
from statmech_jax.studies.naming import CHUNK_FILE

CHECKSUM_BYTES = 4
"""The CRC-32C at the end of each chunk's file."""


class CheckedReader(LocalStore):
    """Reads a chunk only if it still has the checksum that it has now.

    Zarr alone would take whatever is at the path by then, and NaN for a file that is gone.

    Args:
        root: A finished store.
        tiling: Its chunks.
        files: A chunk's file in each array.
    """

    def __init__(
        self, root: Path, tiling: Tiling, files: Callable[[Chunk], Iterable[Path]]
    ) -> None:
        super().__init__(root, read_only=True)
        checksums: dict[str, np.ndarray] = {}
        for chunk in tiling:
            for file in files(chunk):
                if (name := file.parent.name) not in checksums:
                    checksums[name] = np.zeros((*tiling.counts, CHECKSUM_BYTES), np.uint8)
                with file.open("rb") as stream:
                    stream.seek(-CHECKSUM_BYTES, os.SEEK_END)
                    checksums[name][chunk] = list(stream.read())
        self.checksums: Mapping[str, np.ndarray] = checksums

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        return self._checked(key, await super().get(key, *args, **kwargs))

    def get_sync(self, key: str, **kwargs: Any) -> Any:
        return self._checked(key, super().get_sync(key, **kwargs))

    def _checked(self, key: str, contents: Any) -> Any:
        name, _, file = key.partition("/")
        if name in self.checksums and CHUNK_FILE.fullmatch(file):
            table, position = self.checksums[name], file.removeprefix("c.").split(".")
            expected = table[tuple(map(int, position[: table.ndim - 1]))]
            if contents is None or contents[-CHECKSUM_BYTES:].to_bytes() != expected.tobytes():
                raise OSError(
                    f"The store {self.root} was deleted or changed after this Dataset was made, "
                    f"and no longer holds its {name}. Run its sweep again. To keep a Dataset "
                    "beyond its store, call .load() first."
                )
        return contents
