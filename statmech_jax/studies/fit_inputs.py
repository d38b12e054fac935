"""From the arguments of `fit` to checked `Measurements`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import product
from types import NoneType
from typing import Any

import jax
import numpy as np

from statmech_jax._jax.arrays import is_traced
from statmech_jax.core.alignment.align import align
from statmech_jax.core.complex_parts import in_parts
from statmech_jax.core.controls import as_controls, as_float, nan_for
from statmech_jax.core.labels import Aligned, Argument, Labels, columns
from statmech_jax.core.model import Model
from statmech_jax.core.names import respelt, spelt
from statmech_jax.core.options import Options, with_defaults
from statmech_jax.core.problem import Problem
from statmech_jax.core.retracing import trace
from statmech_jax.solver.inputs import arguments_of, require_room, shape_of, split
from statmech_jax.studies.grid import Arrays
from statmech_jax.studies.layout import require_result, result_shapes
from statmech_jax.studies.measurements import Curve, Measurements

AS_PRINTED = 1e-5  # relative; labels that were read from a file may have six digits


def make_measurements(
    model: Model, data: Any, free: Any, fixed: Any, sigma: Any, options: Options | None
) -> Measurements:
    """Check the arguments of `fit`, align them, and drop the data that are missing."""
    problem, closed = trace(model)
    data, free, fixed = _by_name(problem, data, free, fixed)
    if closed or is_traced([data, free, fixed]):
        raise TypeError("fit cannot run under jit, grad or vmap.")
    options, shapes = with_defaults(options, model.options), result_shapes(problem)
    controls = arguments_of(problem, free | fixed, options.initial)
    arguments = controls | {name: controls[name]._replace(broadcasts=False) for name in free}
    for name, spread in _sigmas(sigma, data).items():
        arguments[f"data[{name!r}]"] = Argument(name, data[name], shapes[name], may_repeat=False)
        arguments[f"sigma[{name!r}]"] = Argument(name, spread, shapes[name], may_lack_own=True)
    aligned = align(arguments, _with_gaps)
    values, initial = split(problem, aligned)
    start = {name: _start(name, values.pop(name), problem.dims[name], free[name]) for name in free}
    used = {dim for key in controls for dim in aligned.dims.get(key, ())}
    if aligned.labels:
        _require_fixed(aligned.labels, {n: values[n] for n in values if n not in fixed})
        scalars = {n: values[n] for n in fixed if not problem.dims[n]}
        _require_in_place(aligned.labels, scalars, [n for n in scalars if n not in aligned.dims])

    shape = shape_of(problem, values, initial)
    require_room(problem, shape, values, initial, list(product(data, free)))
    unknown = np.zeros(shape, bool)
    for name, value in values.items():
        unknown |= np.isnan(value).any(axis=tuple(range(-len(problem.dims[name]), 0)))
    curves, skipped = {}, 0
    for name in data:
        measured, spread = _measured(name, aligned, used, shapes[name])
        curves[name], missing = _curve(name, measured, spread, unknown, shapes[name])
        skipped += missing
    if not any(curve.values.size for curve in curves.values()):
        raise ValueError("data has no value to fit: it is empty, or all of it is missing.")

    labels, repeats = _without_repeats(aligned.labels, used, unknown.shape)
    values, initial = (_squeezed(problem, arrays, repeats) for arrays in (values, initial))
    options = replace(options, initial=initial or None)
    return Measurements(model, options, start, values, curves, skipped, labels)


def _by_name(problem: Problem, data: Any, free: Any, fixed: Any) -> tuple[dict[str, Any], ...]:
    """The three as dicts, with their names checked."""
    data, free, model = columns(data), columns(free), problem.model
    for name, value, example in (("data", data, "{'m': values}"), ("free", free, "{'J': 1.0}")):
        if not isinstance(value, Mapping) or not value:
            raise TypeError(f"{name} must map at least one name to values, as in {example}.")
    free = as_controls(model, free)
    fixed = columns(fixed, [name for name in model.controls if name not in free])
    if not isinstance(fixed, Mapping):
        raise TypeError("fixed must map controls to values, as in {'T': temperatures}.")
    data, fixed = respelt(in_parts(data), problem.results), as_controls(model, fixed)
    if both := [name for name in free if name in fixed]:
        raise ValueError(f"{both[0]} is both free and fixed: leave it out of one of them.")
    for name in data:
        if name not in problem.results and spelt(name, model.controls) in model.controls:
            raise ValueError(
                f"data has {name!r}, which is a control of {model.name}, not a result. Give it in "
                f"fixed, as in fixed={{{name!r}: table[{name!r}]}}, and leave it out of data."
            )
        require_result(problem, name)
    if missing := [n for n in model.controls if n not in {*free, *fixed, *model.defaults}]:
        raise TypeError(
            f"{model.name} is missing the control {missing[0]!r}: give it in fixed, or in free."
        )
    return data, free, fixed


def _sigmas(sigma: Any, names: Collection[str]) -> dict[str, Any]:
    """`sigma` for each result. A table is by result if it has their names, and else an array."""
    table = columns(sigma)
    if isinstance(table, Mapping) and {spelt(name, names) for name in table} == set(names):
        return {name: respelt(table, names)[name] for name in names}
    if isinstance(sigma, Mapping):
        raise ValueError(f"sigma has the names {list(sigma)}, but data has {list(names)}.")
    return dict.fromkeys(names, 1.0 if sigma is None else sigma)


def _with_gaps(name: str, value: Any) -> np.ndarray:
    """`value` as floats, with NaN for `None`."""

    def filled(part: Any) -> Any:
        has_objects = not np.ma.isMaskedArray(part) and np.asarray(part).dtype == object
        return nan_for((NoneType,), np.asarray(part))[()] if has_objects else part

    is_cell = lambda part: not isinstance(part, list | tuple)
    return as_float(name, value if value is None else jax.tree.map(filled, value, is_leaf=is_cell))


def _start(name: str, value: np.ndarray, own: tuple[int, ...], given: Any) -> np.ndarray:
    if value.shape != own or not np.isfinite(value).all():
        each = f"a finite array of shape {own}" if own else "one finite number"
        raise ValueError(f"free: {name} = {given!r} must be {each}, its starting value.")
    return value


def _require_fixed(labels: Labels, defaults: Arrays) -> None:
    """Refuse to leave a control at its default where the labels give it other values."""
    for label, coord in labels.coords.variables.items():
        name = spelt(str(label), defaults)
        is_number = name in defaults and not defaults[name].ndim and coord.dtype.kind in "fiu"
        if is_number and (coord.values != defaults[name]).any():
            raise ValueError(
                f"The data have a coordinate {label!r}, but the control {name} is left at its "
                f"default, {defaults[name]}. Give it in fixed."
            )


def _require_in_place(labels: Labels, fixed: Arrays, plain: Collection[str]) -> None:
    """Refuse a plain control that has the values of a coordinate of the data, but elsewhere."""
    coords = {
        label: coord.to_base_variable().set_dims(labels.sizes.keys()).values
        for label, coord in labels.coords.variables.items()
        if coord.dtype.kind in "fiu" and coord.size > 1 and set(coord.dims) <= set(labels.sizes)
        if not np.array_equal(np.sort(coord, axis=None), np.arange(coord.size))  # numbers of rows
    }
    close = lambda a, b: np.allclose(a, b, rtol=AS_PRINTED, atol=0, equal_nan=True)
    for name in plain:
        values = np.unique(fixed[name])
        for label, coord in coords.items():
            has_them = len(values) == len(others := np.unique(coord)) and close(values, others)
            is_met = any(close(coord, value) for value in fixed.values())
            if has_them and not is_met and not any(close(c, fixed[name]) for c in coords.values()):
                raise ValueError(
                    f"{name} has no labels, and has the values of the data's {label!r} in other "
                    f"places. Give that coordinate or index itself as {name}."
                )


def _measured(
    name: str, aligned: Aligned, used: set[str], own: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The data of one result and their sigma. `used` are the dimensions of the fixed controls."""
    data, sigma = f"data[{name!r}]", f"sigma[{name!r}]"
    sizes = aligned.labels.sizes if aligned.labels else {}
    if (dims := aligned.dims.get(data)) is not None:
        for whose, needed in (("the fixed controls", used), ("sigma", aligned.dims.get(sigma, ()))):
            if lacking := [d for d in sizes if d in needed and d not in dims and sizes[d] > 1]:
                raise ValueError(
                    f"{data} has the dimensions {dims}, but lacks {lacking[0]!r} of {whose}. If "
                    "it has that under another name, rename one of them."
                )
    values = aligned.values[data]
    return np.array(values, ndmin=len(sizes) + len(own) if sizes else 0), aligned.values[sigma]


def _curve(
    name: str, values: np.ndarray, spread: np.ndarray, unknown: np.ndarray, own: tuple[int, ...]
) -> tuple[Curve, int]:
    shape = unknown.shape + own
    try:
        # Repeated measurements may add axes, but a datum is never used twice.
        entry = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), values.shape)
    except ValueError:
        raise ValueError(
            f"data[{name!r}] has shape {values.shape}, but the fixed controls give {name} the "
            f"shape {shape}."
        ) from None
    try:
        spread = np.broadcast_to(spread, values.shape)
    except ValueError:
        raise ValueError(
            f"sigma has shape {spread.shape}, but data[{name!r}] has shape {values.shape}."
        ) from None
    point = entry // math.prod(own)
    keep = ~(np.isnan(values) | np.isnan(spread) | unknown.ravel()[point])
    if np.isinf(values[keep]).any():
        raise ValueError(f"data[{name!r}] holds an infinite value. Mark what is missing as NaN.")
    if (bad := spread[keep & ~((spread > 0) & np.isfinite(spread))]).size:
        raise ValueError(f"sigma = {bad[0]} must be positive and finite.")
    return Curve(values[keep], spread[keep], entry[keep], point[keep]), int((~keep).sum())


def _without_repeats(
    labels: Labels | None, used: set[str], grid: tuple[int, ...]
) -> tuple[Labels | None, list[int]]:
    """The labels of the fixed controls, and the axes of their grid that only the data run along."""
    if labels is None:
        return None, []
    axes = {dim: axis for axis, dim in enumerate(labels.sizes, -len(labels.sizes))}
    length = lambda dim: grid[axes[dim]] if -axes[dim] <= len(grid) else 1
    repeats = [dim for dim in axes if dim not in used and length(dim) == 1]
    idle = [axes[dim] for dim in repeats if -axes[dim] <= len(grid)]
    # Plain controls keep their shape, which such labels do not fit.
    return (None, []) if idle and not used else (labels.without(repeats), idle)


def _squeezed(problem: Problem, arrays: Arrays, axes: list[int]) -> Arrays:
    """`arrays` without these axes of the grid, which count from its end."""

    def squeezed(value: np.ndarray, own: int) -> np.ndarray:
        return value.squeeze(tuple(axis - own for axis in axes if own - axis <= value.ndim))

    return {name: squeezed(value, len(problem.dims[name])) for name, value in arrays.items()}
