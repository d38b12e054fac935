"""The checks that `branches` and `phase_diagram` make of their arguments."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from statmech_jax._jax.arrays import is_traced
from statmech_jax.core.alignment.align import align
from statmech_jax.core.controls import as_controls, as_float, why_invalid
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options, with_defaults
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.retracing import trace
from statmech_jax.phases.branches.seeds import Overview, fit_potential, pressed_matrices, search
from statmech_jax.phases.continuation.coordinates import Coordinates
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.solver.inputs import arguments_of, split
from statmech_jax.solver.units.equilibration import in_units_at

POINTS, POINTS_WITH_AVERAGES, PLANE_POINTS = 48, 20, 6  # searched along each range
OFFSET = 0.43217  # of the grid, in cells
COARSEST = 0.25  # a resolution
DEAR, DEAR_SIZE = 100, 12  # nodes of an average at a time, and scalars
WIDE = 20  # a ratio of the limits from which every other point is spaced geometrically


def open_potential(
    verb: str, model: Model, ranges: Mapping[str, Any], options: Options | None, controls: Values
) -> tuple[Potential, Overview]:
    """The potential over `ranges`, and what the search finds on a grid over it."""
    problem, closed = trace(model)
    if closed or is_traced((dict(ranges), controls)):
        raise TypeError(
            f"sm.{verb} chooses its own steps, so it cannot run under jit, vmap or grad. Call it "
            "outside, and use Transition.at for a value that is batched and differentiable."
        )
    options = with_defaults(options, model.options)
    ranges, controls = as_controls(model, ranges), as_controls(model, controls)
    limits = {name: _limits(model, name, given, controls) for name, given in ranges.items()}
    lowest = controls | {name: ends[0] for name, ends in limits.items()}
    params, initial = split(problem, align(arguments_of(problem, lowest, options.initial)))
    options = replace(options, initial=initial or None)
    for name, value in params.items():
        if value.shape != model.controls[name].dims:
            raise ValueError(
                f"{name} has shape {value.shape}, but sm.{verb} needs one value of each other "
                f"control. To follow a transition over many, use Transition.at({name}=...)."
            )
    middle = {name: np.asarray(np.abs(ends).mean()) for name, ends in limits.items()}
    problem = in_units_at(problem, params | middle)
    coordinates = Coordinates.of(problem)
    for corner in product(*limits.values()):
        point = params | dict(zip(limits, map(np.asarray, corner), strict=True))
        if not coordinates.is_valid(point):
            raise ValueError(why_invalid(model, point))
    count = grid_size(coordinates) if len(limits) == 1 else PLANE_POINTS
    axes = np.meshgrid(*(grid(*ends, count) for ends in limits.values()))
    rows = np.stack([a.ravel() for a in axes], 1)
    seeds, _, is_unbounded = search(coordinates, params, tuple(limits), rows, options)
    if not seeds:
        where = " and ".join(f"{name} in {ends}" for name, ends in limits.items())
        where += ", where f is UNBOUNDED" * bool(is_unbounded.any())
        raise ValueError(
            f"{model.name} has no admissible state for {where}, so there is no branch to start "
            "from. Check the model with sm.solve, or choose another range."
        )
    potential = fit_potential(coordinates, params, limits, options, seeds)
    if folded := pressed_matrices(potential, seeds):
        coordinates = Coordinates.of(problem.folding(folded))
        seeds, _, is_unbounded = search(coordinates, params, tuple(limits), rows, options)
        potential = fit_potential(coordinates, params, limits, options, seeds)
    return potential, Overview(seeds, rows, is_unbounded)


def as_resolution(
    model: Model, resolution: float | None, controls: Values, finest: float
) -> tuple[float | None, Values]:
    """The checked `resolution=`, and the controls, among which it is if the model has its name."""
    if resolution is None:
        return None, controls
    if "resolution" in model.controls:
        return None, controls | {"resolution": resolution}
    if not (isinstance(resolution, Real) and finest <= float(resolution) <= COARSEST):
        raise ValueError(
            f"resolution = {resolution!r} must be a share of the range in [{finest:g}, {COARSEST}]."
        )
    return float(resolution), controls


def is_dear(problem: Problem) -> bool:
    """Whether the search at one point takes far longer than with an average on a line."""
    is_own_rule = problem.averages.present and bool(problem.model.reparametrization)
    return is_own_rule or problem.averages.cost > DEAR or problem.size > DEAR_SIZE


def grid_size(coordinates: Coordinates) -> int:
    """At how many values of a control the solver searches. Averages make each one dear."""
    return POINTS_WITH_AVERAGES if coordinates.problem.averages.probes else POINTS


def grid(lower: float, upper: float, count: int) -> np.ndarray:
    """Both limits, and values between that avoid the round numbers at which transitions lie."""
    fractions = np.concatenate([[0], (np.arange(count - 2) + OFFSET) / (count - 2), [1]])
    values = lower + fractions * (upper - lower)
    if lower * upper > 0 and not 1 / WIDE < upper / lower < WIDE:
        values[1::2] = (lower * (upper / lower) ** fractions)[1::2]
    values[-1] = upper
    return np.sort(values)


def _limits(model: Model, name: str, given: Any, controls: Values) -> tuple[float, float]:
    if name in controls:
        raise TypeError(f"{name} has both a range and a value: leave out {name}=...")
    if model.controls[name].dims:
        raise ValueError(f"{name} is an array, but only a scalar control can have a range.")
    ends = as_float(f"The range of {name}", given)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] == ends[1]:
        raise ValueError(
            f"The range of {name} is {given!r}, but must be two different finite numbers, "
            "as in (0.1, 2)."
        )
    return float(ends.min()), float(ends.max())
