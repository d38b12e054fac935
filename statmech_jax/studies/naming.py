"""Where the variables of a store lie, when their names differ only in case, as `R` and `r` do.

Each variable is a directory, and the usual file systems of macOS and Windows take such names for
one. There, the later name gets a suffix. Elsewhere it stays, but its chunks are named in another
way, so that a copy to such a file system merges the directories and loses no chunk.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

CHUNK_FILE = re.compile(r"(c|\d+)(\.\d+)*")
"""A chunk's file is `c.0.1` in Zarr's default encoding, and `0.1` in its other one."""


class Place(NamedTuple):
    """The name of a variable's directory, and Zarr's `chunk_key_encoding` in it."""

    name: str
    encoding: dict[str, Any]


def make_places(path: Path, names: Iterable[str], dimensions: Collection[str]) -> dict[str, Place]:
    """Make a directory for each variable in an empty store. `status` has its own already."""
    names = sorted(names, key="status".__ne__)
    places: dict[str, Place] = {}
    seen, reserved = set[str](), {*names, *dimensions}
    for name in names:
        if not name.strip(".") or set(name) & set("/\\") or name == "zarr.json":
            raise ValueError(f"{name!r} cannot be the name of an array in a store: rename it.")
    for name in names:
        free = name
        while name != "status" and ((path / free).exists() or (free != name and free in reserved)):
            free += "_"
        (path / free).mkdir(exist_ok=True)
        encoding = "v2" if _folded(free) in seen else "default"
        places[name] = Place(free, {"name": encoding, "separator": "."})
        seen.add(_folded(free))
    return places


def is_merged(name: str, path: Path, arrays: Iterable[Any]) -> bool:
    """Whether a copy has put two arrays into one directory. One that lost chunks is refused."""
    alike = [(a, b) for a, b in combinations(arrays, 2) if _folded(a.path) == _folded(b.path)]
    merged = [(a, b) for a, b in alike if _is_one(path / a.path, path / b.path)]
    for a, b in merged:
        if a.metadata.chunk_key_encoding == b.metadata.chunk_key_encoding:
            raise ValueError(
                f"The store {name} was copied to a file system that does not tell {a.path} from "
                f"{b.path}, so one has overwritten the other. It was left untouched: use the "
                "original on a case-sensitive volume, or give another path."
            )
    return bool(merged)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _is_one(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)
