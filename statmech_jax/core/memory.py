"""How much memory this process may still take, and the refusal of a job that needs more."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

WORKING_ROOM = 2**27  # bytes for compiling and for the blocks under way; less is not worth a look

_STREAM = (
    "Take fewer points at a time, or stream a grid to disk with sm.sweep(model, grid, "
    "out='run.zarr')."
)


def require_memory(needed: float, what: str, remedy: str = _STREAM) -> None:
    """Refuse to allocate `needed` bytes for `what`, where the system would kill the process."""
    if needed > WORKING_ROOM and needed + WORKING_ROOM > (free := available_memory()):
        raise MemoryError(
            f"{what} would take at least {in_units(needed + WORKING_ROOM)} of memory, and "
            f"{in_units(free)} is free. {remedy}"
        )


def available_memory() -> float:
    """Bytes, or infinity where the system does not say and refuses an allocation by itself."""
    return max(0, min(_limits(), default=math.inf))


def in_units(size: float) -> str:
    """A number of bytes, for a message."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def _limits() -> Iterator[int]:
    with suppress(AttributeError, ValueError, OSError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        yield from _stated("/proc/meminfo", "MemAvailable")
    # Containers and batch queues limit a job through its control group, or one above it.
    with suppress(OSError):
        groups = re.findall(r"^\d+:(memory)?:/(.*)$", Path("/proc/self/cgroup").read_text(), re.M)
        taken = sum(_stated("/proc/self/status", "RssAnon"))
        for version_1, group in groups:
            name = "memory.limit_in_bytes" if version_1 else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    yield int(Path("/sys/fs/cgroup", version_1, folder, name).read_text()) - taken


def _stated(file: str, field: str) -> list[int]:
    """The bytes that a file of Linux gives for a field, if it has that."""
    return [1024 * int(kB) for kB in re.findall(rf"{field}:\s*(\d+)", Path(file).read_text())]
