"""A progress bar for people, which stays out of logs."""

import sys
import warnings
from typing import Any


def progress_bar(show: bool | None, total: int, unit: str, initial: int = 0) -> Any:
    """A tqdm bar. With `show=None` it appears in terminals and notebooks only."""
    with warnings.catch_warnings():
        # A notebook without ipywidgets gets the text bar, which needs no apology.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=total, initial=initial, unit=f" {unit}", unit_scale=total > 9999, disable=not show
    )
