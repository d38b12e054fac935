"""Where work runs: on the host's CPU, or on an accelerator such as a GPU."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
from jax.core import Tracer

SETTING = "STATMECH_JAX_FORCE_DEVICE"
UNKNOWN_MEMORY = 2**28  # bytes, of a device that does not say

_Result = TypeVar("_Result")
_is_held = jax.make_user_context(False)  # to the host; part of the key of JAX's caches


def is_forced() -> bool:
    """Whether the environment asks for the accelerator's path in every solve, even on a CPU."""
    value = os.environ.get(SETTING, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{SETTING} = {value!r} must be 0 or 1.")
    return value in ("1", "true")


def on_accelerator() -> bool:
    """Whether code that is traced or called now is meant for one."""
    return not _is_held.value and (_is_accelerator(current()) or is_forced())


@contextmanager
def on_host() -> Iterator[None]:
    """Use the CPU in this block, unless `JAX_PLATFORMS` leaves it out."""
    if not (on_accelerator() and _has_host()):
        yield
        return
    with _is_held(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def to_host(tree: Any) -> Any:
    """As JAX arrays that leave a card's memory alone, and go there if JAX computes with them."""
    with on_host():
        return jax.device_put(tree)


def warn_if(condition: Any, warn: Callable[..., None], *arguments: Any) -> None:
    """Call `warn` if the condition holds: now, or when the traced code runs."""
    if not isinstance(condition, Tracer):
        if condition:
            warn(*arguments)
    elif _has_host():
        jax.lax.cond(condition, lambda: jax.debug.callback(warn, *arguments), lambda: None)
    else:
        warnings.warn(
            "JAX_PLATFORMS leaves out the CPU, so compiled code cannot warn of an inaccurate "
            "average or derivative. Add it, as in JAX_PLATFORMS=cuda,cpu.",
            stacklevel=2,
        )


def _has_host() -> bool:
    platforms = jax.config.values["jax_platforms"]
    return not platforms or "cpu" in platforms


def with_this_placement(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function`, to be called in another thread with this one's device, and in float64."""
    device, is_held = jax.default_device.value, _is_held.value

    def placed(*arguments: object) -> _Result:
        with jax.enable_x64(True), jax.default_device(device), _is_held(is_held):
            return function(*arguments)

    return placed


def current() -> jax.Device:  # type: ignore
    """The device that JAX uses unless it is told otherwise."""
    chosen = jax.default_device.value  # a device, the name of a platform, or nothing
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _is_accelerator(device: jax.Device) -> bool:  # type: ignore
    return device.platform != "cpu"


def device_memory() -> int:
    """The bytes that JAX may take on the current device."""
    return (current().memory_stats() or {}).get("bytes_limit", UNKNOWN_MEMORY)
