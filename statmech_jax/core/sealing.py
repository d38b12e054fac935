"""Keeps a custom derivative rule alive inside JAX's loops."""

from collections.abc import Callable
from typing import Any

import jax


def sealed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `custom_jvp` function whose rule still holds for second derivatives inside a loop.

    Reverse mode through `lax.scan` inlines the functions in its body, and so drops their rules
    for the next derivative, silently. It leaves a checkpoint whole; this one recomputes nothing.
    """
    keep_all = jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(function, policy=keep_all, prevent_cse=False)
