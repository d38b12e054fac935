"""The tutorial runs as it stands and the examples at a reduced size. All keep their outputs."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
assert NOTEBOOKS
# The steps of the tutorial are the numbered ones.
RUNS = [pytest.param(p, marks=() if p.name[0].isdigit() else pytest.mark.slow) for p in NOTEBOOKS]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all, so that JAX starts once."""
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
    assert all(output.output_type != "error" for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "Warning" not in text
    assert not re.search(r"(^|[\s'\"])/\w+/", text), "a path of the machine"


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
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


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_as_one_whole_run_left_it(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert all(output.get("name") != "stderr" for output in outputs), "run with TQDM_DISABLE=1"
    check_outputs(notebook)
