"""The commands, their arguments, and how a mistake is reported."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from statmech_jax import reproduce
from statmech_jax.cli import catalogue, writers
from statmech_jax.cli.values import assignments, parse_number, parse_values
from statmech_jax.core.names import spelt
from statmech_jax.core.options import Options
from statmech_jax.core.retracing import trace
from statmech_jax.studies.disk import local_path
from statmech_jax.studies.grid import make_grid
from statmech_jax.studies.layout import gradient_pairs, make_columns
from statmech_jax.studies.sweep import sweep

PROGRAM = "statmech-jax"

_VALUES = """\
values:
  T=0.5             one number; 1e12, 5/12 and inf are numbers too
  T=0.5,1,2         a list
  T=0.1:2:50        50 evenly spaced points, with both ends
  K=10:1e6:6:log    6 logarithmically spaced points

example:
  statmech-jax solve scm.aggregated alpha=0.5:20:200 N=1e12 K=1e6 M=1e6 --out curve.csv
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on standard error: a redirected stream may have a code page without Greek letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    # Controls may stand before, between and after the options.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"there is no option {unknown[0]}")
    arguments.words += rest
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            arguments.run(arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python would flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            print(f"{PROGRAM}: interrupted", file=sys.stderr)
            return 130
        except Exception as error:
            if arguments.traceback:
                raise
            explains_itself = isinstance(error, ValueError | TypeError | OSError | MemoryError)
            _say("error", error if explains_itself else f"{type(error).__name__}: {error}")
            return 1
    return 0


def _say(kind: str, message: object) -> None:
    print(f"{PROGRAM}: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _solve(arguments: argparse.Namespace) -> None:
    model, given = catalogue.load(arguments.model, assignments(arguments.words))
    controls = {name: parse_values(name, text) for name, text in given.items()}
    initial = {n: parse_number(n, text) for n, text in assignments(arguments.initial).items()}
    options = Options(
        starts=arguments.starts,
        initial=initial or None,
        tolerance=arguments.tolerance,
        max_steps=arguments.max_steps,
    )
    problem = trace(model)[0]
    columns = make_columns(problem, gradient_pairs(problem, arguments.gradients))
    for name, control in model.controls.items():
        if control.dims and name in controls:
            controls[name] = catalogue.as_arrays(name, controls[name], control.dims)
    out = None if arguments.out is None else local_path("--out", arguments.out)
    show = [spelt(name, columns) for name in arguments.show]
    target = writers.Target(out, arguments.overwrite, show)
    target.check(make_grid(model, controls), columns)
    dataset = sweep(
        model, controls, out=target.store(), gradients=arguments.gradients, options=options
    )
    target.write(dataset)


def _models(arguments: argparse.Namespace) -> None:
    if not arguments.words:
        print(catalogue.overview())
        return
    name, *words = arguments.words
    model, unused = catalogue.load(name, assignments(words))
    if unused:
        raise ValueError(f"{name} is not built with {', '.join(unused)}: give only its settings.")
    print(catalogue.describe(name, model))


def _reproduce(arguments: argparse.Namespace) -> None:
    if arguments.list:
        for paper, names in reproduce.select(arguments.words).items():
            print(f"{paper}: {' '.join(names)}")
        return
    for path in reproduce.run(arguments.words, local_path("--out", arguments.out)):
        print(path)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Solve models of statistical mechanics.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {version(PROGRAM)}")
    commands = parser.add_subparsers(required=True, metavar="{solve,models,reproduce}")

    def command(name: str, run: Any, summary: str, **more: Any) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary, **more)
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        sub.set_defaults(run=run)
        return sub.add_argument

    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",") if name.strip()]

    several: dict[str, Any] = {"type": names, "action": "extend", "default": []}
    raw = argparse.RawDescriptionHelpFormatter
    add = command("solve", _solve, "sweep a model's controls", epilog=_VALUES, formatter_class=raw)
    add("model", metavar="MODEL", help="a built-in model, or my_file.py:name")
    add("words", nargs="*", default=[], metavar="NAME=VALUES", help="controls and settings")
    add("--out", "-o", metavar="PATH", help=f"ends in {', '.join(writers.EXTENSIONS)}")
    add("--overwrite", "--force", action="store_true", help="replace the file at --out")
    add("--show", metavar="NAMES", help="the results in the table or picture", **several)
    add("--gradients", metavar="NAMES", help="results to differentiate in each control", **several)
    add("--starts", type=int, metavar="N", help="starts of the search; 1 is a local solve")
    add("--initial", metavar="NAME=VALUE", help="where the first start lies", **several)
    add("--tolerance", type=float, metavar="X", help="the accuracy that counts as converged")
    add("--max-steps", type=int, metavar="N", help="the most Newton steps from one start")

    add = command("models", _models, "list the built-in models, or describe one model")
    add("words", nargs="*", default=[], metavar="MODEL", help="a model, then its settings")

    add = command("reproduce", _reproduce, "write the papers' figures and tables")
    add("words", nargs="*", default=[], metavar="NAME", help="figures, tables or papers")
    add("--out", "-o", default="figures", metavar="DIR", help="by default figures")
    add("--list", action="store_true", help="list the names")
    return parser
