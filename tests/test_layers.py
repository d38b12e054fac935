"""Imports point toward the core only."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "statmech_jax"
LAYERS = [
    "_jax",
    "core",
    "solver",
    "gaussian special",
    "phases",
    "studies",
    "scm perceptrons classics",
]
LAYERS += ["plot reproduce cli", "__init__ __main__"]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", RANK)
def test_a_layer_imports_none_above_it(part):
    paths = [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]
    names = {name for path in paths for name in imported(path)}
    ours = {f"{name}.__init__".split(".")[1] for name in names if name.startswith(PACKAGE.name)}
    assert paths
    assert {name for name in ours if RANK.get(name, len(LAYERS)) > RANK[part]} == set()
    assert not [name for name in names if name.startswith("jax._src")]
