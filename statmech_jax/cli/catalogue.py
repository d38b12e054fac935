"""Models by name: the built-in ones, and those in a user's file."""

import ast
import inspect
import math
import runpy
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from statmech_jax.core.domains import Bound, arguments
from statmech_jax.core.model import Model
from statmech_jax.core.names import respelt, suggest
from statmech_jax.core.retracing import trace

_FAMILIES = ("scm", "perceptrons", "classics")
_EXAMPLES = {"spectrum": "1,2"}  # what `models` shows of a setting with no default; any other is 3


def built_in() -> dict[str, Callable[..., Model]]:
    """The public functions that return a `Model`."""
    found = {}
    for family in _FAMILIES:
        module = import_module(f"statmech_jax.{family}")
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and inspect.get_annotations(value).get("return") in (Model, "Model"):
                found[f"{family}.{name}"] = value
    return found


def load(name: str, given: dict[str, str]) -> tuple[Model, dict[str, str]]:
    """The model of that name, built with the settings among `given`, and the rest of `given`."""
    source = _find(name)
    if isinstance(source, Model):
        return source, respelt(given, source.controls)
    parameters = inspect.signature(source).parameters
    given = respelt(given, parameters)
    for p in parameters.values():
        if p.default is p.empty and p.name not in given and p.kind < p.VAR_KEYWORD:
            advice = ", or decorate it with @sm.model(...) if it is a free energy" * (":" in name)
            raise ValueError(f"{name} needs the setting {p.name}: add {p.name}=...{advice}")
    settings = {n: _setting(n, text) for n, text in given.items() if n in parameters}
    model = source(**settings)
    if not isinstance(model, Model):
        raise TypeError(f"{name} is not a model: decorate it with @sm.model(...).")
    return model, respelt({n: t for n, t in given.items() if n not in parameters}, model.controls)


def as_arrays(name: str, values: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
    """The numbers given for an array-valued control, in its shape."""
    if values.size != math.prod(dims):
        raise ValueError(f"{name} is an array: give its {math.prod(dims)} numbers, with commas.")
    return values.reshape(dims)


def _find(name: str) -> Model | Callable[..., Any]:
    file, colon, attribute = name.rpartition(":")
    if name.endswith(".py"):
        return _from_file(Path(name), None)
    if colon:
        return _from_file(Path(file), attribute)
    known = built_in()
    if name not in known:
        tails = [k for k in known if k.partition(".")[2] == name]
        advice = f"Did you mean {tails[0]!r}?" if tails else suggest(name, known)
        raise ValueError(f"There is no built-in model {name!r}. {advice}")
    return known[name]


def _from_file(path: Path, attribute: str | None) -> Model | Callable[..., Any]:
    path = path.expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    # As for a script, the file may import its neighbours.
    sys.path.append(str(path.resolve().parent))
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise ValueError(f"{where}: {type(error).__name__}: {error}") from error
    models = [n for n, value in names.items() if isinstance(value, Model)]
    if attribute is None:
        raise ValueError(f"Name the model, as in {path}:{models[0] if models else 'name'}.")
    value = names.get(attribute)
    if not callable(value):
        raise ValueError(f"{path} has no model {attribute!r}. {suggest(attribute, models)}")
    return value


def _setting(name: str, text: str) -> Any:
    """A Python literal, such as 3 or 1,2,3, or else a word."""
    if ":" in text:
        raise ValueError(f"{name} is a setting of the model, not a control: give it one value.")
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def overview() -> str:
    """One line for each built-in model."""
    rows = [("model", "settings", "controls")]
    for name, build in built_in().items():
        parameters = inspect.signature(build).parameters.values()
        needed = {p.name: _EXAMPLES.get(p.name, 3) for p in parameters if p.default is p.empty}
        model = build(**{name: _setting(name, str(value)) for name, value in needed.items()})
        settings = [
            f"{p.name}={needed.get(p.name, p.default)}" for p in parameters if p.default is not None
        ]
        controls = (
            f"{n}={model.defaults[n]:g}" if n in model.defaults else n for n in model.controls
        )
        rows.append((name, " ".join(settings), " ".join(controls)))
    return (
        f"{_aligned(rows)}\n\nFor ranges and results: statmech-jax models MODEL [SETTING=VALUE ...]"
    )


def describe(name: str, model: Model) -> str:
    """A model's summary, controls and results."""
    rows = [("control", "range", "default")]
    for n, control in model.controls.items():
        label = f"{n} {list(control.dims)}" if control.dims else n
        limits = f"[{_end(control.lower)}, {_end(control.upper)}]"
        rows.append((label, limits, str(model.defaults.get(n, ""))))
    summary = " ".join(inspect.cleandoc(model.__doc__ or "").split("\n\n")[0].split())
    results = ", ".join([*trace(model)[0].results, "free_energy"])
    return f"{name}{summary and ': '}{summary}\n\n{_aligned(rows)}\n\nresults: {results}"


def _end(bound: Bound) -> str:
    if callable(bound):
        return f"set by {' and '.join(arguments(bound))}"
    formatter: Any = {"float": "{:g}".format}
    return np.array2string(np.asarray(bound, float), formatter=formatter)


def _aligned(rows: list[tuple[str, str, str]]) -> str:
    first, second = (max(len(row[i]) for row in rows) for i in (0, 1))
    return "\n".join(f"{a:<{first}}  {b:<{second}}  {c}".rstrip() for a, b, c in rows)
