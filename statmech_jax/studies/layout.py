"""What a sweep holds, in memory and on disk."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from statmech_jax.core.complex_parts import parts, wholes
from statmech_jax.core.names import spelt, suggest
from statmech_jax.core.options import Options
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.studies.grid import Grid, own_dimensions

FORMAT = "statmech-jax sweep"
FORMAT_VERSION = 1

NOT_COMPUTED = np.int8(127)
"""The status of a point that a store does not hold yet. No test for convergence passes it."""

STATUS_FLAGS = {
    "flag_values": [*map(int, Status), int(NOT_COMPUTED)],
    "flag_meanings": " ".join([*(s.name for s in Status), "NOT_COMPUTED"]),
}

Pairs = tuple[tuple[str, str], ...]
"""Derivatives, each as a result and a control."""


@dataclass(frozen=True)
class Column:
    """One variable of a sweep. `shape` is its own, which follows the grid's."""

    shape: tuple[int, ...] = ()
    dimensions: tuple[str, ...] = ()
    fill: Any = field(default_factory=lambda: np.float64("nan"))
    attributes: dict[str, Any] = field(default_factory=dict)


def result_shapes(problem: Problem) -> dict[str, tuple[int, ...]]:
    """The own shape of everything that has a derivative."""
    shapes = {n: v.dims for n, v in problem.variables.items()} | dict(problem.observables)
    return {name: shapes[name] for name in problem.results} | {"free_energy": ()}


def require_result(problem: Problem, name: Any) -> None:
    """Refuse a name that is not one of the model's results."""
    known = result_shapes(problem)
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"{problem.model.name} has no result {name!r}. {suggest(name, known)}")


def real_results(problem: Problem, name: Any) -> tuple[str, ...]:
    """A result as the model spells it, or the parts of a complex one."""
    name = spelt(name, [*problem.results, *wholes(problem.results)])
    names = parts(name) if name in wholes(problem.results) else (name,)
    require_result(problem, names[0])
    return names


def gradient_pairs(problem: Problem, gradients: Iterable[str] | str | None) -> Pairs:
    """Each of the results `gradients` with each control."""
    if isinstance(gradients, str) or gradients is None:
        gradients = [] if gradients is None else [gradients]
    if isinstance(gradients, Mapping) or not isinstance(gradients, Iterable):
        raise TypeError(f"gradients = {gradients!r} must be a list of the names of results.")
    names = [part for name in gradients for part in real_results(problem, name)]
    return tuple((name, c) for name in dict.fromkeys(names) for c in problem.model.controls)


def gradient_name(result: str, control: str) -> str:
    """The name of a derivative in a sweep."""
    return f"d_{result}_d_{control}"


def make_columns(problem: Problem, pairs: Pairs) -> dict[str, Column]:
    """The variables of a sweep, in the order in which it shows them."""
    shapes = result_shapes(problem)
    columns = {n: Column(s, own_dimensions(n, len(s))) for n, s in shapes.items()}
    columns |= {n: replace(columns[parts(n)[0]], fill=np.complex128("nan")) for n in wholes(shapes)}
    columns |= {"status": Column(fill=NOT_COMPUTED, attributes=STATUS_FLAGS), "error": Column()}
    for result, control in pairs:
        name, own = gradient_name(result, control), problem.model.controls[control].dims
        if name in columns or name in problem.model.controls:
            raise ValueError(f"The derivative {name} would hide another {name}: rename that one.")
        dimensions = columns[result].dimensions + own_dimensions(control, len(own))
        columns[name] = Column(shapes[result] + own, dimensions)
    return columns


def make_record(problem: Problem, options: Options, grid: Grid) -> dict[str, Any]:
    """The attributes of a sweep, which say how it was made, in the types of JSON."""
    model = problem.model
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": repr(model),
        "axes": list(grid.axes),
        "options": {
            f.name: _plain(value)
            for f in fields(options)
            if (value := getattr(options, f.name)) is not None
        },
        "versions": {
            name: _version(name)
            for name in ("statmech-jax", "jax", "jaxlib", "numpy", "xarray", "zarr")
        },
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(entry) for name, entry in value.items()}
    array = np.asarray(value)
    if array.size <= 16 and np.isfinite(array).all():
        return array.tolist()
    return f"shape {array.shape}, sha256 {hashlib.sha256(array.tobytes()).hexdigest()}"


@cache
def _version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "unknown"
