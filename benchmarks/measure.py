"""Timing, and the record of one measurement."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax


@dataclass(frozen=True)
class Row:
    """One measured figure, with the bound that it should meet if it has one."""

    name: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        """Whether the figure is within its bounds."""
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclass(frozen=True)
class Timing:
    """The seconds of the first call and of the fastest later one, and what the call returned."""

    first: float
    warm: float
    result: Any


def timed(call: Callable[[], Any], repeats: int = 5, span: float = 3) -> Timing:
    """Call once cold, then at least `repeats` times and for `span` seconds, waiting for JAX.

    A shared machine changes its pace, so a quick call gets as long as a slow one to meet the best.
    """
    seconds, result = [], None
    while len(seconds) <= repeats or (repeats and sum(seconds[1:]) < span):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return Timing(seconds[0], min(seconds[1:] or seconds), result)


@contextmanager
def count_compilations() -> Iterator[list[float]]:
    """The seconds of each compilation that XLA does in the block."""
    seconds: list[float] = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            seconds.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def resident_memory() -> int:
    """The bytes that this process holds now, or where the system does not say, its peak."""
    status = Path("/proc/self/statm")
    return (
        int(status.read_text().split()[1]) * resource.getpagesize()
        if status.exists()
        else peak_memory()
    )


def peak_memory() -> int:
    """The most bytes that this process has held."""
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's peak too
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
