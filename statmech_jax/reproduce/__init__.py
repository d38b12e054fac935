"""The figures and tables of the two papers, by name."""

from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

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
    """Write the named figures and tables, or all of them, into `out`, and return their files."""
    chosen = select(names)
    Path(out).mkdir(parents=True, exist_ok=True)
    return [
        path
        for paper, listed in chosen.items()
        for name in listed
        for path in items(paper)[name](Path(out))
    ]
