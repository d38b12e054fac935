"""What pyproject.toml declares is what the package needs."""

import sys
import tomllib
from importlib.metadata import metadata

import pytest
from packaging.requirements import Requirement

from tests.test_layers import PACKAGE, imported

PROJECT = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
CORE = {r.name: r for r in map(Requirement, PROJECT["dependencies"])}
EXTRAS = {n: [*map(Requirement, listed)] for n, listed in PROJECT["optional-dependencies"].items()}


def test_every_imported_package_is_declared():
    used = {name.partition(".")[0] for path in PACKAGE.rglob("*.py") for name in imported(path)}
    of_dask = {r.name for r in EXTRAS["dask"]}
    assert used - sys.stdlib_module_names - of_dask == {*CORE, PACKAGE.name}


def test_the_optax_that_does_not_import_on_our_jax_is_not_admitted():
    assert "0.2.7" not in CORE["optax"].specifier


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_each_cuda_extra_is_that_of_jax(extra):
    assert [(r.name, r.extras) for r in EXTRAS[extra]] == [("jax", {extra})]
    assert extra in metadata("jax").get_all("Provides-Extra")


def test_the_plain_cuda_extra_is_cuda_13():
    assert [(r.name, r.extras) for r in EXTRAS["cuda"]] == [(PROJECT["name"], {"cuda13"})]
