"""The stretches of a control on which f has no bound, so that no state is the equilibrium.

There is no stationary point to follow, so their ends come from searches on ever finer grids.
"""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from statmech_jax.core.solution import Solution, Status
from statmech_jax.phases.branches.seeds import Overview
from statmech_jax.phases.continuation.potential import Potential
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.solve import solve_quietly

PARTS, ROUNDS = 8, 2  # into which a step of the grid is cut, and how often
# Of the range. A logarithm shows in f only once it outweighs the next term at the search bound.
ONSET_ERROR = 4e-3


class Onset(NamedTuple):
    """Where f loses its bound, between the two values of the control that were searched last."""

    below: float
    above: float
    error: float

    @property
    def value(self) -> float:
        """The middle of the two."""
        return (self.below + self.above) / 2


class Unbounded(NamedTuple):
    """One stretch.

    Attributes:
        values: Those of the control that were searched in it, from its first to its last.
        onsets: Its ends that are no limits of the range.
    """

    values: np.ndarray
    onsets: list[Onset]

    def covers(self, value: float) -> bool:
        """Whether it holds this value of the control."""
        return bool(self.values[0] <= value <= self.values[-1])


def stretches(potential: Potential, grid: np.ndarray, is_unbounded: np.ndarray) -> list[Unbounded]:
    """Those that the rising values of `grid` have met."""
    found = []
    for flag, run in groupby(range(len(grid)), is_unbounded.__getitem__):
        if flag:
            first, last = np.array([*run])[[0, -1]]
            ends = (first, first - 1), (last, last + 1)
            brackets = [_narrowed(potential, *grid[[i, j]]) for i, j in ends if 0 <= j < len(grid)]
            values = np.union1d(grid[first : last + 1], [inside for inside, _ in brackets])
            error = ONSET_ERROR * float(np.ptp(grid))
            found.append(Unbounded(values, [Onset(min(b), max(b), error) for b in brackets]))
    return found


def with_windows(potential: Potential, coarse: Overview, fine: Overview) -> list[Unbounded]:
    """The stretches that either grid has met. The `fine` one is rough, so it only shows where."""
    near = np.convolve(fine.is_unbounded, np.ones(3))[1:-1] > 0
    grid = np.union1d(coarse.rows, fine.rows[near])
    is_unbounded = np.asarray(solution_at(potential, grid).status) == Status.UNBOUNDED
    return stretches(potential, grid, is_unbounded)


def solution_at(potential: Potential, values: ArrayLike) -> Solution:
    """What `sm.solve` gives at some values of the control."""
    controls = potential.params | {potential.names[0]: values}
    return solve_quietly(prepare(potential.problem, potential.options, controls))


def _narrowed(potential: Potential, inside: float, outside: float) -> tuple[float, float]:
    """The outermost value at which f has no bound, and the next."""
    for _ in range(ROUNDS):
        values = np.linspace(inside, outside, PARTS + 1)
        status = np.asarray(solution_at(potential, values[1:-1]).status)
        last = np.flatnonzero(np.append(True, status == Status.UNBOUNDED))[-1]
        inside, outside = values[last : last + 2].tolist()
    return inside, outside
