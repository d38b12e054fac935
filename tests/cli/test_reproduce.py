"""The runner, on two papers of its own. The real ones have their own tests."""

import subprocess
import sys

PAPER = """
import os
from statmech_jax.reproduce.output import save_table
ITEMS = {{n: lambda out, n=n: save_table(out, n, {{"pid": os.getpid()}}) for n in {names}}}
"""

SCRIPT = """
from statmech_jax import reproduce
from statmech_jax.cli import main

reproduce.__path__.append(".")
reproduce.PAPERS = ("one", "two")
if __name__ == "__main__":
    raise SystemExit(main(["reproduce", "one", "c", "--out", "new/figures"]))
"""


def test_the_chosen_items_of_each_paper_are_written_by_a_process_of_its_own(tmp_path):
    (tmp_path / "one.py").write_text(PAPER.format(names=["a", "b"]))
    (tmp_path / "two.py").write_text(PAPER.format(names=["c", "d"]))
    (tmp_path / "run.py").write_text(SCRIPT)
    listed = subprocess.check_output(
        [sys.executable, "run.py"], cwd=tmp_path, text=True, timeout=300
    )
    pids = {path.stem: path.read_text() for path in (tmp_path / "new/figures").iterdir()}
    assert listed.split() == [f"new/figures/{name}.csv" for name in "abc"]
    assert sorted(pids) == ["a", "b", "c"]
    assert pids["a"] == pids["b"] != pids["c"]
