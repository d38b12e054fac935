"""How much memory this process may still take."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def available_memory() -> float:
    """Bytes, or infinity where the system does not say and refuses an allocation by itself."""
    return min(_limits(), default=math.inf)


def _limits() -> Iterator[int]:
    with suppress(AttributeError, ValueError, OSError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        for kilobytes in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            yield 1024 * int(kilobytes)
    # Containers and batch queues limit a job through its control group, or one above it.
    with suppress(OSError):
        groups = re.findall(r"^\d+:(memory)?:/(.*)$", Path("/proc/self/cgroup").read_text(), re.M)
        for version_1, group in groups:
            name = "memory.limit_in_bytes" if version_1 else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    yield int(Path("/sys/fs/cgroup", version_1, folder, name).read_text())
