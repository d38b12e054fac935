"""The notebooks run at their reduced size, and are stored with their outputs."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
each = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all, so that a built-in model compiles once."""
    manager = AsyncKernelManager()
    environment = {k: v for k, v in os.environ.items() if k != "MPLBACKEND"}
    # At the reduced size nearly all of the time is compilation.
    environment |= {"STATMECH_JAX_QUICK": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    run_sync(manager.start_kernel)(cwd=tmp_path_factory.mktemp("notebooks"), env=environment)
    yield manager
    run_sync(manager.shutdown_kernel)()


def check_outputs(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(o.get("text", "") + o.get("data", {}).get("text/plain", "") for o in outputs)
    assert text.startswith("device: ")
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "Warning" not in text
    assert not re.search(r"(^|[\s'\"])/\w+/", text), "a path of the machine"


@each
def test_it_runs_without_a_warning_and_draws(path, kernel):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client = NotebookClient(notebook, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        if client.kc:
            client.kc.stop_channels()
    check_outputs(notebook)


@each
def test_it_is_stored_as_one_whole_run_left_it(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    check_outputs(notebook)
