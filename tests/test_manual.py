"""The examples in the README, the manual and the docstrings run."""

import doctest
import importlib
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text(p))], ids=lambda p: p.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text(page)):
        padding = "\n" * text(page).count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), namespace)
    plt.close("all")
    assert "sm" in namespace


def test_docstring_examples_hold():
    paths = (path for path in (ROOT / "statmech_jax").rglob("*.py") if ">>>" in text(path))
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    assert not [name for name in names if doctest.testmod(importlib.import_module(name)).failed]
