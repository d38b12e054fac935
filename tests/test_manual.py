"""The examples in the README, the manual and the docstrings run."""

import doctest
import re
import tomllib
from operator import attrgetter
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import statmech_jax as sm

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


VERBS = ("model", "solve", "expect", "branches", "phase_diagram", "sweep", "sensitivity", "fit")
PATHS = ("dynamics", "evolve", "iterate")


@pytest.mark.parametrize(
    "name",
    [*VERBS, *PATHS, "states", "equations", "average", "integrate", "tune", "extend.reparametrize"],
)
def test_a_main_verb_has_an_example_that_holds(name):
    (examples,) = doctest.DocTestFinder().find(attrgetter(name)(sm), name, globs={})
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted > 0 == failed
    assert any(example.want for example in examples.examples)


def test_the_changelog_and_the_citation_have_the_version_of_the_package():
    version = tomllib.loads(text(ROOT / "pyproject.toml"))["project"]["version"]
    assert re.findall(r"^## (.+)$", text(ROOT / "CHANGELOG.md"), re.MULTILINE)[0] == version
    assert f"\nversion: {version}\n" in text(ROOT / "CITATION.cff")
