"""`python -m benchmarks`: every ratio, side by side in one run.

`python -m benchmarks correctness` counts wrong answers instead, and has options of its own.
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from importlib import import_module

import jax

from benchmarks.correctness import command as correctness
from benchmarks.measure import Row

GROUPS = (
    "first_calls",
    "solver",
    "search",
    "global_search",
    "many_unknowns",
    "device",
    "phases",
    "perceptrons",
    "learning",
    "dynamics",
    "averages",
    "laws",
    "replicas",
    "streaming",
)


def line(row: Row) -> str:
    """One row of the printed table."""
    bounds = {"≥": row.at_least, "≤": row.at_most}
    target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
    verdict = "" if not target else "met" if row.met else "MISSED"
    return f"{row.name:<58}{row.value:>9.4g} {row.unit:<4}{target:<9}{verdict:<8}{row.detail}"


def main() -> None:
    """Run the groups that the command line asks for."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(GROUPS)}")
    parser.add_argument("--quick", action="store_true", help="fewer workloads and points")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}: choose from {', '.join(GROUPS)}")
    jax.config.update("jax_enable_compilation_cache", False)  # a first call must compile
    machine = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "jax": jax.__version__,
        "python": platform.python_version(),
    }
    if not arguments.json:
        print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    rows = []
    for group in arguments.groups or GROUPS:
        for row in import_module(f"benchmarks.{group}").run(arguments.quick):
            rows.append({"group": group, **asdict(row), "met": bool(row.met)})
            if not arguments.json:
                print(line(row), flush=True)
    if arguments.json:
        print(json.dumps({"machine": machine, "rows": rows}, indent=1, default=float))


if __name__ == "__main__":
    if sys.argv[1:2] == ["correctness"]:
        correctness.main(sys.argv[2:])
    else:
        main()
