"""A solve on a fine grid of the plane, for the places at which the equilibrium is not smooth.

A closed phase may lie between all cuts. Four points in a row that hold a jump or a kink have a
third difference of the size of their steps, and keep it as they close in, while those across a
sharp crossover lose it.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

from statmech_jax.core.solution import Status
from statmech_jax.phases.branches.scan import roughly, spaced
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.solve import solve_quietly

ROUGH = 0.2  # a third difference, over the largest of its steps
NOISE = 1e-6  # in an order parameter of order 1
HALVINGS = 5

Places = Float[np.ndarray, "*places 2"]


class Suspect(NamedTuple):
    """A short cut that crosses a transition at `place`: one control is `fixed`, and one is not."""

    place: Float[np.ndarray, " 2"]
    fixed: int
    window: Float[np.ndarray, " 2"]


class PlaneScan:
    """The grid, which has a point in every disc that is wider than `resolution` of each range.

    Attributes:
        is_unbounded: Whether f has been so at any place that was solved.
    """

    def __init__(self, potential: Potential, resolution: float) -> None:
        self.potential, self.is_unbounded = roughly(potential), False
        axes = [spaced(ends, resolution / math.sqrt(2)) for ends in potential.box.limits.T]
        self.cell = np.array([axis[1] - axis[0] for axis in axes])
        self.places = np.stack(np.meshgrid(*axes, indexing="ij"), -1)

    def suspects(self, lines: list[Places]) -> list[Suspect]:
        """Those that none of the known `lines` explains."""
        results, runs = self._results(self.places), []
        for places, values in (
            (self.places, results),
            (self.places.swapaxes(0, 1), results.swapaxes(0, 1)),
        ):
            first, second = np.nonzero(_roughness(values) > ROUGH)
            runs.append(np.stack([places[first, second], places[first, second + 3]], 1))
        ends = np.concatenate(runs)
        ends = closer = ends[~self.is_near(ends.mean(1), lines, cells=2)]
        for _ in range(HALVINGS):
            if not len(ends):
                return []
            places = np.linspace(closer[:, 0], closer[:, 1], 7, axis=1)
            roughness = _roughness(self._results(places))
            best, rows = roughness.argmax(1), np.flatnonzero(roughness.max(1) > ROUGH)
            ends, closer = ends[rows], places[rows[:, None], best[rows, None] + [0, 3]]
        fixed = (ends[:, 0, 0] != ends[:, 1, 0]).astype(int)
        return [
            Suspect(c.mean(0), int(k), e[:, 1 - k])
            for c, k, e in zip(closer, fixed, ends, strict=True)
        ]

    def is_near(
        self, places: Places, lines: list[Places], cells: float
    ) -> Bool[np.ndarray, "*places"]:
        """Which places lie within so many cells of one of the lines, or of the single points."""
        is_near = np.zeros(places.shape[:-1], bool)
        for a, b in (pair for line in lines for pair in pairwise([line[0], *line])):
            offset, chord = (places - a) / self.cell, (b - a) / self.cell
            share = (offset @ chord / (chord @ chord or 1)).clip(0, 1)
            is_near |= np.linalg.norm(offset - share[..., None] * chord, axis=-1) < cells
        return is_near

    def _results(self, places: Places) -> Float[np.ndarray, "*places results"]:
        """The order parameters, and NaN where they are not sharp.

        It is one more result whether equations have no stable state, or several that nothing ranks.
        """
        potential, problem = self.potential, self.potential.problem
        controls = potential.params | dict(
            zip(potential.names, places.reshape(-1, 2).T, strict=True)
        )
        solution = solve_quietly(prepare(problem, potential.options, controls))
        status = np.asarray(solution.status)[:, None]
        self.is_unbounded |= Status.UNBOUNDED in status
        rows = lambda name: np.reshape(solution[name], (len(status), -1)) / problem.unit(name, {})
        values = np.where(status <= Status.BOUNDARY, np.hstack([*map(rows, problem.state)]), np.nan)
        several = (status == Status.AMBIGUOUS) & (not problem.is_ranked)
        none = (status == Status.FAILED) & problem.is_equations
        results = np.hstack([np.arcsinh(values.clip(-1e100, 1e100)), several, none])
        return results.reshape(*places.shape[:-1], -1)


def _roughness(values: Float[np.ndarray, "rows places results"]) -> Float[np.ndarray, "rows runs"]:
    """For each four places in a row, the largest third difference over the steps."""
    steps = sliding_window_view(np.diff(values, axis=1), 3, axis=1)
    return np.nan_to_num(abs(steps @ [1, -2, 1]) / (abs(steps).max(-1) + NOISE / ROUGH)).max(-1)
