"""Arrays over a grid as an `xarray.Dataset`, with the labels that its controls came with."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from xarray import Dataset, Variable

from statmech_jax.core.labels import Labels, own_dimensions

Arrays = Mapping[str, np.ndarray]


def as_dataset(
    results: Arrays, controls: Arrays, ndim: int, labels: Labels | None, places: Any
) -> Dataset:
    """`results` over `controls`, which all begin with the same `ndim` axes.

    An axis is named by `labels`, or else by a control that varies along it alone.
    For `places`, see `Labels.places`.
    """
    dims, coords = _restored(labels, np.asarray(places)) if labels else ([""] * ndim, Dataset())
    varying = {name: _varying_axes(value, ndim) for name, value in controls.items()}
    own = labels.own if labels else {}
    taken = {*dims, *coords.coords, *(dim for names in own.values() for dim in names)}
    for axis in (axis for axis in range(ndim) if not dims[axis]):
        alone = (n for n, axes in varying.items() if axes == [axis] and controls[n].ndim == ndim)
        dims[axis] = next((n for n in alone if n not in taken), _unused(f"dim_{axis}", taken))
    coords = coords.rename_dims(
        {_axis(i): d for i, d in enumerate(dims) if _axis(i) in coords.dims}
    )

    def variable(name: str, value: np.ndarray) -> Variable:
        axes = varying.get(name, range(ndim))
        index = tuple(slice(None) if axis in axes else 0 for axis in range(ndim))
        inner = own.get(name) or own_dimensions(name, value.ndim - ndim)
        return Variable([*(dims[axis] for axis in axes), *inner], value[index])

    given = {name: variable(name, value) for name, value in controls.items()}
    found = {name: variable(name, value) for name, value in results.items()}
    sizes = {dim: n for v in (*found.values(), *given.values()) for dim, n in v.sizes.items()}
    coords, renamed = beside(coords, sizes, given, results)
    rename = lambda v: Variable([renamed.get(dim, dim) for dim in v.dims], v.data)
    coords = coords.assign_coords({n: rename(v) for n, v in given.items() if n not in coords})
    return Dataset({name: rename(v) for name, v in found.items()}, coords.coords)


def beside(
    coords: Dataset,
    sizes: Mapping[Any, int],
    controls: Mapping[str, Variable],
    results: Collection[str],
) -> tuple[Dataset, dict[Any, str]]:
    """Labels that can stand beside a model's names, and the new names of dimensions.

    A label with the name and the values of a control stays, to stand for it. Any other that has a
    name of the model gets the suffix `_label`.
    """
    renamed = {}
    for name in (*controls, *results):
        control, label = controls.get(name), coords.variables.get(name)
        if label is not None and control is not None and _agree(label, control):
            continue
        other = _unused(f"{name}_label", {*controls, *results, *coords.variables, *sizes})
        if control is not None and (line := _as_axis(name, control, sizes)) is not None:
            moved = {} if label is None else {other: label.to_base_variable()}
            coords = coords.drop_vars(name, errors="ignore").assign_coords(moved | {name: line})
            continue
        if name in sizes:
            renamed[name] = other
        if name in coords.variables or name in coords.dims:
            coords = coords.rename({name: other})
    return coords, renamed


def _as_axis(name: str, control: Variable, sizes: Mapping[Any, int]) -> Variable | None:
    """The control as the coordinate of the dimension of its name, if it runs along that alone."""
    if not control.dims and sizes.get(name) == 1:
        return control.set_dims([name])
    return control if control.dims == (name, *own_dimensions(name, control.ndim - 1)) else None


def _agree(label: Variable, control: Variable) -> bool:
    return set(control.dims) <= set(label.dims) and label.broadcast_equals(control)


def _restored(labels: Labels, places: np.ndarray) -> tuple[list[str], Dataset]:
    """The name of each axis, empty if it has none, and the coordinates at `places`."""
    shape, dims = tuple(labels.sizes.values()), [""] * places.ndim
    homes = dict(enumerate(labels.sizes, places.ndim - len(shape)))
    if places.shape[-len(shape) :] == shape and (places == labels.places(shape)).all():
        return [homes.get(axis, "") for axis in range(places.ndim)], labels.coords
    is_intact = places.dtype.kind == "i" and ((places > 0) & (places <= np.prod(shape))).all()
    if not (shape and places.size and is_intact):
        return dims, labels.without(labels.sizes).coords
    positions = dict(zip(labels.sizes, np.unravel_index(places - 1, shape), strict=True))
    along = {dim: _varying_axes(np.asarray(at), places.ndim) for dim, at in positions.items()}
    for axis in range(places.ndim):
        here = [dim for dim, axes in along.items() if axis in axes]
        if not here and places.shape[axis] == 1 and along.get(homes.get(axis, "")) == []:
            here, along[homes[axis]] = [homes[axis]], [axis]
        if len(here) == 1 and along[here[0]] == [axis]:
            dims[axis] = here[0]
    picks = {
        dim: Variable(
            [dims[axis] or _axis(axis) for axis in axes],
            positions[dim][tuple(slice(None) if a in axes else 0 for a in range(places.ndim))],
        )
        for dim, axes in along.items()
    }
    return dims, labels.coords.isel(picks, missing_dims="ignore")


def _axis(axis: int) -> str:
    """Stands for the name of an axis until it has one."""
    return f"axis {axis}"


def _unused(name: str, taken: Collection[Any]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _varying_axes(value: np.ndarray, ndim: int) -> list[int]:
    """The leading axes along which `value` changes. An empty array counts as changing."""
    return [
        axis
        for axis in range(ndim)
        if value.size == 0
        or not np.array_equal(
            value, np.broadcast_to(value.take([0], axis), value.shape), equal_nan=True
        )
    ]
