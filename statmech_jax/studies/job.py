"""The work on one chunk of a sweep, which can be sent to another machine."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from statmech_jax._jax.devices import current
from statmech_jax.core.complex_parts import wholes
from statmech_jax.core.controls import grid_shape
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options, count_starts, with_defaults
from statmech_jax.core.problem import Problem
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.core.retracing import trace
from statmech_jax.solver.drivers.choice import is_large
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.results import results_at
from statmech_jax.solver.search.starts import moderate_positions
from statmech_jax.studies.derivatives import differentiate
from statmech_jax.studies.grid import Arrays, Grid
from statmech_jax.studies.layout import Pairs, gradient_name


class Points(NamedTuple):
    """Controls and starting values that broadcast against each other."""

    controls: Arrays
    initial: Arrays


@dataclass(frozen=True)
class Selector:
    """Picks the `Points` at given positions of a grid."""

    grid: Grid
    options: Options
    initial: Arrays

    def __call__(self, index: tuple[np.ndarray, ...]) -> Points:
        return Points(self.grid.at(index), {n: v[index] for n, v in self.initial.items()})


@dataclass(frozen=True)
class Job:
    """Turns `Points` into the variables of a sweep.

    Attributes:
        length: The most points in one call, to which a call on several devices is padded.
        size: The points of the whole sweep.
        devices: `None` leaves the choice to the machine on which the job runs.
    """

    model: Model
    options: Options
    pairs: Pairs
    length: int
    size: int
    devices: tuple[Any, ...] | None

    def __call__(self, points: Points) -> Arrays:
        first, *others = self.devices or self._own_devices()
        if others:
            return self._sharded(points, (first, *others))
        with jax.default_device(first) if first != current() else nullcontext():
            return {name: np.asarray(value) for name, value in self._solve(points).items()}

    def _own_devices(self) -> tuple[Any, ...]:
        """All of them, unless the user has chosen a default one or the sweep is one small chunk."""
        is_small = self.size <= self.length and not is_large(self.size, count_starts(self.options))
        is_shared = not (is_small or jax.default_device.value)
        return tuple(jax.local_devices()) if is_shared else (current(),)

    def signature(self, points: Points) -> np.ndarray:
        """The results at a few positions, to tell whether two machines have one model."""
        problem = trace(self.model)[0]
        shape, r = grid_shape(points.controls, problem.dims), moderate_positions(8, problem.size)
        last = {
            n: np.array(np.broadcast_to(v, shape + problem.dims[n])[(-1,) * len(shape)])
            for n, v in points.controls.items()
        }
        with np.errstate(all="ignore"):
            found = results_at(Landscape(problem, {}, last | problem.constants, CHEAPEST), r)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves((found.f, found.values))])

    def _solve(self, points: Points) -> dict[str, Any]:
        options = replace(self.options, initial=points.initial or None)
        solution, slopes = differentiate(
            self.model, options, points.controls, self.pairs, self.size
        )
        results = trace(self.model)[0].results
        names = (*results, *wholes(results), "free_energy", "status", "error")
        values = {name: solution[name] for name in names}
        return values | {gradient_name(*pair): slope for pair, slope in slopes.items()}

    def _sharded(self, points: Points, devices: tuple[Any, ...]) -> Arrays:
        problem = trace(self.model)[0]
        own = problem.dims
        shape = grid_shape(points.controls, own)
        size = math.prod(shape)
        # Points are dealt out in turn, so that each device gets its share of the hard ones.
        each = math.ceil(max(self.length, size) / len(devices))
        dealt = np.arange(each * len(devices)).reshape(each, -1).T.ravel()
        back = np.argsort(dealt)[:size]

        def spread(values: Arrays) -> Arrays:
            flat = {n: np.broadcast_to(v, shape + own[n]) for n, v in values.items()}
            rows = {n: v.reshape(size, *own[n])[dealt % size] for n, v in flat.items()}
            # The padding is not valid, and so takes no steps.
            return {n: np.where(dealt < size, v.T, np.nan).T for n, v in rows.items()}

        along = NamedSharding(Mesh(np.array(devices), ("points",)), PartitionSpec("points"))

        def build() -> Callable[..., Any]:
            specs: Any = {"in_specs": along.spec, "out_specs": along.spec}
            return jax.jit(jax.shard_map(self._solve, mesh=along.mesh, check_vma=False, **specs))

        kernel = problem.cached((Job, self.options, self.pairs, devices), build)
        results = kernel(jax.device_put(Points(*map(spread, points)), along))
        return {n: np.asarray(v)[back].reshape(shape + v.shape[1:]) for n, v in results.items()}


def is_dear(problem: Problem) -> bool:
    """Whether the model has an average or the like, which makes a point a hundred times dearer."""
    return problem.averages.probes > 0 or problem.averages.cost > 1


def make_selector(problem: Problem, options: Options | None, grid: Grid) -> Selector:
    """The `Selector` of a sweep, with its options completed and checked."""
    options = with_defaults(options, problem.model.options)
    own, initial = problem.dims, {}
    given = grid.starts(problem, options.initial or {})
    for name, value in given.items():
        shape = grid.shape + own.get(name, ())
        try:
            initial[name] = np.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"initial {name} has shape {value.shape}, which does not broadcast to {shape}."
            ) from None
    return Selector(grid, replace(options, initial=given or None), initial)


def checked_devices(devices: Sequence[Any] | None) -> tuple[Any, ...] | None:
    """`devices` as a tuple of distinct devices."""
    if devices is None:
        return None
    listed = tuple(devices) if isinstance(devices, Sequence) else (devices,)
    if not listed or not all(isinstance(d, jax.Device) for d in listed):
        raise TypeError(f"devices = {devices!r} must list devices, as in jax.devices()[:2].")
    return tuple(dict.fromkeys(listed))
