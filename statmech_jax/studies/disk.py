"""Whether a path is on a disk, and whether that disk has room."""

import errno
import math
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from statmech_jax.core.memory import in_units

_BLOCK = 4096
"""Bytes in which the common file systems give out space, however small the file."""

_URL = re.compile(r"://|^[\w+.:-]{2,}:[/\\]")
"""A `Path` keeps only one of a URL's two slashes. A single letter is a Windows drive."""


def local_path(argument: str, out: Any) -> Path:
    """`out` as a path in the file system, with `~` expanded."""
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise TypeError(f"{argument} = {out!r} must be a path, as in 'run.zarr'.")
    if _URL.search(os.fspath(out)):
        raise ValueError(
            f"{argument} = {os.fspath(out)!r} must be a path in the file system, not a URL: write "
            "to a disk, and upload the result."
        )
    return Path(out).expanduser()


def space_of(sizes: Iterable[int]) -> int:
    """The bytes of a disk that files of these sizes take."""
    return sum(_BLOCK * math.ceil(size / _BLOCK) for size in sizes)


def require_space(name: str, folder: Path, needed: int) -> None:
    """Refuse to write more bytes into `folder` than its disk has free."""
    disk = shutil.disk_usage(folder)
    # Some network mounts state no size at all.
    if disk.total and needed > disk.free:
        raise OSError(
            errno.ENOSPC,
            f"out = {name!r} needs {in_units(needed)} more, and its disk has "
            f"{in_units(disk.free)} free. Make room, give a path on another disk, or sweep fewer "
            "points or gradients.",
        )
