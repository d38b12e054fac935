"""Imports point toward the core only."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import statmech_jax as sm

PACKAGE = Path(__file__).parents[1] / "statmech_jax"
LAYERS = [
    "_jax",
    "core",
    "bounds",
    "solver",
    "gaussian laws special extend",
    "paths",
    "phases",
    "studies",
    "scm perceptrons replicas classics",
]
LAYERS += ["plot reproduce cli", "__init__ __main__"]
FAMILIES = ("scm", "perceptrons", "replicas", "classics")
# The simulations of real networks beside the two families are no models, and share some plumbing.
SIMULATIONS = ("statmech_jax.studies.simulation.", "statmech_jax.core.progress.")
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}
PUBLIC = {
    f"{part.__name__}.{name}"
    for part in (sm, sm.extend, sm.laws, sm.special)
    for name in part.__all__
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    return [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]


@pytest.mark.parametrize("part", FAMILIES)
def test_the_built_in_models_use_public_names_only(part):
    ours = {name for path in files_of(part) for name in imported(path) if PACKAGE.name in name}
    assert ours & PUBLIC
    ours = {name for name in ours if not name.startswith(SIMULATIONS)}
    assert {
        name for name in ours - PUBLIC if not name.startswith(f"{PACKAGE.name}.{part}.")
    } == set()


@pytest.mark.parametrize("part", RANK)
def test_a_layer_imports_none_above_it(part):
    paths = files_of(part)
    names = {name for path in paths for name in imported(path)}
    names -= PUBLIC if part in FAMILIES else set()
    ours = {f"{name}.__init__".split(".")[1] for name in names if name.startswith(PACKAGE.name)}
    assert paths
    assert {name for name in ours if RANK.get(name, len(LAYERS)) > RANK[part]} == set()
    private = {name for name in names if name.startswith("jax._src")}
    mended = {"jax._src.compiler", "jax._src.scipy.special"}  # in past releases of JAX alone
    assert private == (mended if part == "_jax" else set())


def test_no_modules_import_each_other():
    name = lambda path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    paths = {name(path): path for path in PACKAGE.rglob("*.py")}
    graph = {
        module: {found for n in imported(path) for found in (n, n.rpartition(".")[0])} & set(paths)
        for module, path in paths.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)
