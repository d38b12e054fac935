"""From the arguments of a call to a checked request."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, is_traced, namespace, without_derivatives
from statmech_jax._jax.blocks import pad_rows, take_rows
from statmech_jax._jax.devices import on_accelerator
from statmech_jax.core.alignment.align import align
from statmech_jax.core.controls import every_control, grid_shape
from statmech_jax.core.labels import Aligned, Argument, Labels
from statmech_jax.core.matrices import as_matrix, asymmetry
from statmech_jax.core.memory import require_memory
from statmech_jax.core.model import Model, require_autonomous
from statmech_jax.core.names import respelt, suggest
from statmech_jax.core.options import (
    DESCENT_STEPS,
    ITERATION_STEPS,
    MAX_STEPS,
    Options,
    adapts,
    count_starts,
    with_defaults,
)
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.retracing import trace
from statmech_jax.solver.units.equilibration import in_own_units


class Points(eqx.Module):
    """What differs from point to point, with the points along each first axis.

    Attributes:
        initial: Values for the first start.
        present: False for a point that only pads a block.
        drawn: In a search that adapts, the positions of this round's starts; NaN in the first.
    """

    controls: Values
    initial: Values
    present: Bool[Array, " points"]
    drawn: Float[Array, "points starts scalars"] | None


class Request(eqx.Module):
    """The input of a search.

    Attributes:
        shared: Array-valued controls that all points share, and what the model closes over.
        refine_all: Whether the averages are refined for every state, not just for the best.
    """

    points: Points
    shared: Values
    tolerance: Float[Array, ""]
    max_steps: Float[Array, ""]
    refine_all: Bool[Array, ""]

    @property
    def count(self) -> int:
        """The number of points."""
        return len(self.points.present)

    def take(self, index: slice | np.ndarray) -> "Request":
        """The request for some of the points."""
        return replace(self, points=take_rows(self.points, index))

    def drawing(self, drawn: Array | None) -> "Request":
        """The request with other starts."""
        return replace(self, points=replace(self.points, drawn=drawn))

    def padded(self, count: int) -> "Request":
        """The request with absent points added, up to `count`."""
        present = namespace(self.points).pad(self.points.present, (0, count - self.count))
        return replace(self, points=replace(pad_rows(self.points, count), present=present))


@dataclass(frozen=True)
class Call:
    """A checked call: its controls as given, and flattened in `request`, and the grid's shape."""

    problem: Problem
    controls: Values
    request: Request
    starts: int
    shape: tuple[int, ...]
    labels: Labels | None


def prepare(
    model: Model | Problem,
    options: Options | None,
    controls: Mapping[str, object],
    slopes: Collection[tuple[str, str]] = (),
) -> Call:
    """Check a call. A `Problem` keeps its units, and the outside values with which it was traced.

    `slopes` are the derivatives that must fit in memory too, each as a result and a control.
    """
    problem, closed = (model.folding(()), {}) if isinstance(model, Problem) else trace(model)
    options = with_defaults(options, problem.model.options)
    aligned = align(arguments_of(problem, controls, options.initial))
    values, initial = split(problem, aligned)
    dims, shape = problem.dims, shape_of(problem, values, initial)
    require_room(problem, shape, values | closed, initial, slopes)
    shared = {n: v for n, v in values.items() if dims[n] and v.shape == dims[n]}
    count, starts = math.prod(shape), count_starts(options)
    steps = DESCENT_STEPS if problem.is_plain_extremum and initial else MAX_STEPS
    steps = ITERATION_STEPS if problem.is_equations and initial else steps
    varying = {n: flattened(v, shape, dims[n]) for n, v in values.items() if n not in shared}
    initial, units = {n: flattened(v, shape, dims[n]) for n, v in initial.items()}, {}
    if isinstance(model, Model):
        problem, units = in_own_units(problem, varying, shared | closed, count)
    initial |= {
        n: (initial[n].T / problem.unit(n, units)).T for n in initial.keys() & problem.units
    }
    points = Points(
        controls=varying | units,
        initial=initial,
        present=np.ones(count, bool),
        drawn=np.broadcast_to(np.nan, (count, starts, problem.size)) if adapts(options) else None,
    )
    request = Request(
        points=points,
        shared=shared | closed,
        tolerance=np.asarray(problem.tolerance(options), float),
        max_steps=np.asarray(options.max_steps or steps, float),
        refine_all=np.asarray(False),
    )
    return Call(problem, values, request, starts, shape, aligned.labels)


def arguments_of(
    problem: Problem, controls: Mapping[str, object], initial: Mapping[str, object] | None = None
) -> dict[str, Argument]:
    """Every control, and the values of `initial=`, with their names checked, to be aligned."""
    require_autonomous(problem.model)
    given = every_control(problem.model, controls)
    arguments = {name: Argument(name, value, problem.dims[name]) for name, value in given.items()}
    for name, value in respelt(initial or {}, problem.state).items():
        if name not in problem.state:
            raise TypeError(
                f"initial has {name!r}, which is no order parameter of {problem.model.name}. "
                f"{suggest(name, problem.state)}"
            )
        arguments[_key(name)] = Argument(name, value, problem.dims[name])
    return arguments


def split(problem: Problem, aligned: Aligned) -> tuple[Values, Values]:
    """The aligned `arguments_of` a call, as its controls and its checked `initial=`."""
    values = aligned.values
    initial = {
        n: checked_initial(problem, n, values[_key(n)]) for n in problem.state if _key(n) in values
    }
    return {name: values[name] for name in problem.model.controls}, initial


def shape_of(problem: Problem, controls: Values, initial: Values) -> tuple[int, ...]:
    """The shape of the grid that controls and starting values form."""
    dims = problem.dims | {_key(name): problem.dims[name] for name in initial}
    return grid_shape(controls | {_key(name): value for name, value in initial.items()}, dims)


def require_room(
    problem: Problem,
    shape: tuple[int, ...],
    params: Values,
    initial: Values,
    slopes: Collection[tuple[str, str]],
) -> None:
    """Refuse a grid whose arrays cannot fit in memory. Only those that are certain are counted."""
    count, size = math.prod(shape), lambda name: math.prod(problem.dims.get(name, ()))
    traced = [value for value in (params | initial).values() if is_traced(value)]
    varying = {n: v for n, v in params.items() if n in problem.dims and v.size > size(n)}
    # Floats at each point, beginning with those that `flattened` copies.
    copied = (n for n, v in (varying | initial).items() if size(n) < v.size < count * size(n))
    floats = sum(map(size, copied))
    if traced and is_traced(without_derivatives(traced)):
        # XLA may drop all results but one. An accelerator refuses by itself what it cannot hold.
        floats = 0 if on_accelerator() else floats + 1
    else:
        floats += sum(v.size // count for v in varying.values() if count)  # a `Solution`'s copies
        floats += sum(map(size, problem.outputs)) + 2.5  # with f, the error and the status
        if slopes or traced:
            floats += 4 * problem.size + 3  # a `State`
            # The slopes come in blocks, which are then joined.
            floats += 2 * sum(size(result) * size(control) for result, control in slopes)
    require_memory(count * (8 * floats + 1), f"{count:,} points")


def flattened(value: Array, shape: tuple[int, ...], dims: tuple[int, ...]) -> Array:
    """`value` at each point of a grid, along one first axis."""
    return namespace(value).broadcast_to(value, shape + dims).reshape(math.prod(shape), *dims)


def _key(name: str) -> str:
    return f"initial {name}"


def checked_initial(problem: Problem, name: str, value: Array) -> Array:
    """One entry of `initial=`, checked. A NaN in it stands for the usual start."""
    declared = None if problem.model.reparametrization else problem.variables[name]
    if declared and declared.matrix:
        value = as_matrix(value, declared.matrix)
    elif not value.ndim:
        value = value + np.zeros(problem.dims[name])
    value = np.asarray(value) if isinstance(value, np.generic) else value
    if not declared or is_traced(value):
        return value
    if value.shape[value.ndim - len(declared.dims) :] == declared.dims:
        given = np.asarray(value)
        if declared.matrix and (is_skew := asymmetry(given) > 0).any():
            raise ValueError(f"initial {name} = {given[is_skew][0].tolist()} is not symmetric.")
        if (outside := declared.is_outside(given)).any():
            raise ValueError(
                f"initial {name} = {given[outside][0].tolist()} is outside its range "
                f"{declared.described}."
            )
    return value
