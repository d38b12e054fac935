"""The figures and tables of the two papers, by name."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path

import jax

from statmech_jax.core.names import suggest

PAPERS = ("committee", "perceptrons")


def items(paper: str) -> dict[str, Callable[[Path], list[Path]]]:
    """A paper's figures and tables: each writes into a directory and returns its files."""
    return import_module(f"{__name__}.{paper}").ITEMS


def select(names: Iterable[str] = ()) -> dict[str, list[str]]:
    """The items that `names` ask for, by paper. A paper's name means all of its items."""
    known = {paper: list(items(paper)) for paper in PAPERS}
    every = [*PAPERS, *(name for listed in known.values() for name in listed)]
    wanted = list(names) or PAPERS
    for name in wanted:
        if name not in every:
            raise ValueError(f"There is no figure or table {name!r}. {suggest(name, every)}")
    chosen = {p: [n for n in listed if n in wanted or p in wanted] for p, listed in known.items()}
    return {paper: listed for paper, listed in chosen.items() if listed}


def run(names: Iterable[str], out: Path | str) -> list[Path]:
    """Write the named figures and tables, or all of them, into `out`, and return their files.

    Most of the time goes into tracing and compiling, so each paper gets a process of its own, which
    compiles without optimising, and so do its `EXTRAS`.
    A script that calls this needs a `__main__` guard.
    """
    papers = select(names)
    Path(out).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # JAX has threads, so a fork is not safe.
        pool = lambda: ProcessPoolExecutor(1, get_context("spawn"), _compile_quickly)
        parts = [
            (paper, part) for paper, listed in papers.items() for part in _parts(paper, listed)
        ]
        futures = [stack.enter_context(pool()).submit(_write, *part, Path(out)) for part in parts]
        return [path for future in futures for path in future.result()]


def _parts(paper: str, names: list[str]) -> list[list[str]]:
    """The items without the paper's `EXTRAS`, which share no model with them, and then those."""
    extras = getattr(import_module(f"{__name__}.{paper}"), "EXTRAS", ())
    return [list(part) for _, part in groupby(names, lambda name: name in extras)]


def _compile_quickly() -> None:
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # later ones abort on this flag
        os.environ["XLA_FLAGS"] = (
            f"--xla_cpu_use_fusion_emitters=false {os.getenv('XLA_FLAGS', '')}"
        )
    # The other processes have the other cores, so a thread for each small call only costs time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _write(paper: str, names: list[str], out: Path) -> list[Path]:
    return [path for name in names for path in items(paper)[name](out)]
