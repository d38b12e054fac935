"""A progress bar for people, which stays out of logs and of short work."""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

DELAY = 3.0  # seconds before a bar appears unasked: a first result, compiled, comes sooner


class Progress:
    """Counts finished work, from any thread, and draws its bar once it has gone on for `DELAY`.

    tqdm's own `delay` would not do: in a notebook it makes the widgets first, and they live on.
    """

    def __init__(self, make_bar: Callable[[], Any] | None) -> None:
        self._make_bar, self._began, self._lock = make_bar, time.time(), threading.Lock()
        self._bar: Any = None
        self._unshown = 0

    def show(self) -> None:
        """Draw the bar from now on, with the time since the work began."""
        if self._bar is None and self._make_bar:
            self._bar = self._make_bar()
            self._bar.start_t = self._bar.last_print_t = self._began

    def update(self, count: int = 1) -> None:
        """Count finished work, but none beyond the total, since some is done twice."""
        with self._lock:
            self._unshown += count
            if time.time() >= self._began + DELAY:
                self.show()
            if (bar := self._bar) is not None:
                bar.update(min(self._unshown, bar.total - bar.n) if bar.total else self._unshown)
                self._unshown = 0

    def close(self) -> None:
        """Leave the bar, if there is one, as it stands."""
        if self._bar is not None:
            self._bar.close()


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


def progress_bar(
    show: bool | None, total: int | None, unit: str, initial: int = 0
) -> closing[Progress]:
    """A bar for a `with` block. With `show=None`, for long work in terminals and notebooks."""
    if not (_is_watched() if show is None else show):
        return closing(Progress(None))
    with warnings.catch_warnings():
        # A notebook without ipywidgets gets the text bar, which needs no apology.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    # Left to itself, tqdm heeds TQDM_DISABLE.
    style: dict[str, Any] = {"disable": False} if show else {}
    style |= {"unit": f" {unit}", "unit_scale": (total or 0) > 9999}
    progress = Progress(partial(tqdm, total=total, initial=initial, **style))
    if show:
        progress.show()
    return closing(progress)


@contextmanager
def showing_progress(unit: str, total: int | None = None) -> Iterator[None]:
    """Show what `advance` counts inside this block, if someone is watching."""
    with progress_bar(None, total, unit) as progress:
        outer = _current.set(progress)
        try:
            yield
        finally:
            _current.reset(outer)


def advance(count: int = 1) -> None:
    """Count finished work, from any thread that has the caller's context."""
    if (progress := _current.get()) is not None:
        progress.update(count)


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
