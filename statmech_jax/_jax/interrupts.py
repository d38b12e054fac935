"""Ctrl-C that JAX's callbacks cannot swallow.

Python raises `KeyboardInterrupt` in the code that runs next. After a long call into compiled code
that is often JAX's callback for the garbage collector, where an exception is printed and dropped.
"""

import _thread
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

AFTER = 0.01  # seconds, by which the callback has returned


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise a `KeyboardInterrupt` again if it is dropped inside this block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    outer = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if issubclass(dropped.exc_type, KeyboardInterrupt):
            threading.Timer(AFTER, _thread.interrupt_main).start()
        else:
            outer(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = outer
