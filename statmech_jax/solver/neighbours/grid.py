"""The equilibria on a fine grid, from searches at some of its points.

A lattice cuts the grid into cells. An edge of a cell is trusted if the formula changes little and
evenly along it, the searches at its two ends agree, and so do those of the edges before and after
it. A point inside trusted edges needs only a local solve, and those must trace one smooth branch.
The other points get a finer lattice, and at last a search of their own. So do all points, at any
sign that the search misses states.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.blocks import blank_rows, join_rows, map_on_cores, set_rows, take_rows
from statmech_jax._jax.devices import on_host
from statmech_jax.solver.drivers.choice import Fuses
from statmech_jax.solver.drivers.concrete import SETTLED_TOGETHER, locate_now, settle
from statmech_jax.solver.inputs import Call, Request
from statmech_jax.solver.neighbours.drift import BREAK, drift
from statmech_jax.solver.neighbours.findings import DRIFT, Findings, agree, flickers, is_smooth
from statmech_jax.solver.neighbours.lattice import Cells, Lattice
from statmech_jax.solver.neighbours.sampling import is_beaten_by_a_sample
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.search.starts import POSITION

FEWEST, MOST = 2**11, 2**18  # points that are worth the preparation, and that are held at once
FEWEST_OF_A_FORMULA = 2**14  # a smaller grid is quick without, and then compiles nothing new
SHORTEST = 8  # points along an axis that may be divided
SPACING = 0.9 * DRIFT  # of the first lattice, on average over the lines of the grid
WORTHWHILE = 128  # points between nodes; fewer are searched in the time of one more lattice
CACHED = 2**13  # points whose arrays stay in the cache

Keep = Callable[[Equilibria], Equilibria]
Indices = Int[np.ndarray, " points"]


def locate_on_grid(call: Call, fuses: Fuses, keep: Keep) -> Equilibria:
    """`keep(equilibria)` at concrete controls."""
    problem, count, change = call.problem, call.request.count, call.problem.model.reparametrization
    # An average compiles for so long that each smaller job must earn that for itself.
    if not problem.averages.present:
        fused = fuses(count, call.starts)
        fuses = lambda *_: fused
    fewest = FEWEST_OF_A_FORMULA if problem.is_formula else FEWEST
    if count >= fewest and problem.sense.all() and not (change and change.successors):
        if count > MOST:
            return _in_parts(call, fuses, keep)
        long = [axis for axis, length in enumerate(call.shape) if length >= SHORTEST]
        if steps := {k: s for k in long if (s := drift(call, k)) is not None}:
            return _Grid(call, fuses, keep, steps).locate()
    return locate_now(problem, call.request, call.starts, fuses(count, call.starts), keep)


def _in_parts(call: Call, fuses: Fuses, keep: Keep) -> Equilibria:
    """The equilibria on slices of the first axis that has more than one point."""
    length, *rest = (length for length in call.shape if length > 1)
    row, parts = math.prod(rest), []
    for rows in np.array_split(np.arange(length), min(length, math.ceil(length * row / MOST))):
        request = call.request.take(slice(rows[0] * row, (rows[-1] + 1) * row))
        parts.append(
            locate_on_grid(replace(call, request=request, shape=(len(rows), *rest)), fuses, keep)
        )
    return join_rows(*parts)


class _Grid:
    """Collects the equilibria. Points are named by their flat place in the grid.

    Attributes:
        steps: The `drift` along the axes that may be divided.
        paths: Its running sum at each point, which leaps from one line to the next.
        known: Which points have their equilibrium.
        followed: Which have it from a local solve.
        r: The positions of the equilibria so far, and else NaN.
        rows: For each point that has been searched, its row of `findings`, and else -1.
        found: What is kept of the equilibria.
    """

    found: Equilibria
    findings: Findings

    def __init__(self, call: Call, fuses: Fuses, keep: Keep, steps: dict[int, np.ndarray]) -> None:
        self.call, self.fuses, self.keep, self.steps = call, fuses, keep, steps
        self.paths = {axis: _path(steps[axis], axis, call.shape) for axis in steps}
        self.known, self.followed = np.zeros((2, call.request.count), bool)
        self.r = np.full((call.problem.size, call.request.count), np.nan)
        self.rows = np.full(call.request.count, -1)

    def locate(self) -> Equilibria:
        """`found`, at all points."""
        typical = [np.full(length, BREAK) for length in self.call.shape]
        for axis, steps in self.steps.items():
            typical[axis] = np.minimum(steps, DRIFT).mean(0)
        lattice = Lattice.spaced(typical, SPACING)
        while lattice.divided and np.count_nonzero(~self.known) > WORTHWHILE:
            self._follow_within(lattice)
            if self._flickers():
                return self._complete(~self.known | self.followed)
            lattice = lattice.finer()
        found = self._complete(~self.known)
        if self.followed.any() and is_beaten_by_a_sample(self.call, found.results.f):
            return self._complete(self.followed)
        return found

    def _follow_within(self, lattice: Lattice) -> None:
        """Solve the open points that lie within trusted edges."""
        points = np.flatnonzero(~self.known)
        cells = lattice.around(np.unravel_index(points, self.call.shape))
        is_trusted = cells.weights[0] < 1  # not a node
        for axis in lattice.divided:
            stride = self._stride(axis)
            ends = points - stride * cells.below[axis], points + stride * cells.above[axis]
            is_trusted &= self._is_calm(axis, *ends)
        if np.count_nonzero(is_trusted) <= WORTHWHILE:
            return
        corners = lattice.marked(cells.corners.compress(is_trusted, 1))
        beside = [lattice.shifted(corners, axis, by) for axis in lattice.divided for by in (-1, 1)]
        nodes = np.any([corners, *beside], 0)
        self._search(lattice.points[nodes])
        for axis in lattice.divided:
            edges = self._trusted_edges(lattice, nodes, axis)
            is_trusted &= (cells.below[axis] == 0) | edges[cells.edges(axis)].all(0)
        if is_trusted.any():
            cells = jax.tree.map(lambda field: field.compress(is_trusted, -1), cells)
            self._follow(points[is_trusted], lattice, cells)

    def _trusted_edges(
        self, lattice: Lattice, nodes: Bool[np.ndarray, " nodes"], axis: int
    ) -> Bool[np.ndarray, " nodes"]:
        """Those between some searched `nodes` along an axis, each marked at its first node."""
        firsts = np.flatnonzero(nodes & lattice.shifted(nodes, axis, -1))
        ends = lattice.points[[firsts, firsts + math.prod(lattice.shape[axis + 1 :])]]
        a, b = (take_rows(self.findings, self.rows[end]) for end in ends)
        differs = lattice.marked(firsts[~agree(a, b)])
        differs |= lattice.shifted(differs, axis, -1) | lattice.shifted(differs, axis, 1)
        return lattice.marked(firsts[self._is_calm(axis, *ends)]) & ~differs

    def _search(self, points: Indices) -> None:
        """Add to the findings those points that they lack."""
        call, points = self.call, points[self.rows[points] < 0]
        most = max(SETTLED_TOGETHER // call.problem.size, 1)
        for part in (points[first : first + most] for first in range(0, len(points), most)):
            request, count = call.request.take(part), self.rows.max() + 1
            fused = self.fuses(len(points), call.starts)
            survey, seen = settle(call.problem, request, call.starts, fused, lambda s: s)
            new = Findings.of(survey, seen)
            self.findings = join_rows(self.findings, new) if count else new
            self._store(part, self.keep(survey.equilibria))
            self.known[part], self.rows[part] = True, count + np.arange(len(part))
            self.r[:, part] = new.r.T

    def _follow(self, points: Indices, lattice: Lattice, cells: Cells) -> None:
        """Solve locally. A state that strays spoils all the cells that share a corner with it."""
        rows, findings = self.rows[lattice.points], self.findings

        def seeds(part: slice) -> np.ndarray:
            corners, weights = rows[cells.corners[:, part]], cells.weights[:, part]
            return np.einsum("cps,cp->ps", findings.r.take(corners, 0), weights)

        request, r = self.call.request.drawing(None).take(points), _in_cache(seeds, len(points))
        request = replace(request, points=replace(request.points, initial={POSITION: r}))
        found = self._solve(request, 1, lambda found: found)
        self._store(points, self.keep(found))
        self.r[:, points] = found.state.states.r

        def stays(part: slice) -> np.ndarray:
            corner, state = rows[cells.corners[0, part]], take_rows(found.state, part).states
            kept = (state.end == findings.end.T.take(corner, 1)).all(0)
            kept &= found.status[part] == findings.status[corner]
            error = np.where(state.end == 0, state.error, np.inf)
            for axis, below in cells.below.items():
                run = self._run_through(points[part], axis, cells.above[axis][part])
                kept &= (below[part] == 0) | is_smooth(self.r.take(run, 1, mode="clip"), error)
            return kept

        spoilt = lattice.marked(cells.corners[:, ~_in_cache(stays, len(points))])
        self.known[points] = self.followed[points] = ~spoilt[cells.corners].any(0)
        self.r[:, points[~self.known[points]]] = np.nan

    def _run_through(self, points: Indices, axis: int, above: Indices) -> np.ndarray:
        """Four points in a row for each of these, within its cell if that is wide enough."""
        stride, is_back = self._stride(axis), above < 2
        is_back[is_back] = points[is_back] // stride % self.call.shape[axis] > 1
        return points + stride * (np.arange(-1, 3)[:, None] - is_back)

    def _stride(self, axis: int) -> int:
        return math.prod(self.call.shape[axis + 1 :])

    def _is_calm(self, axis: int, first: Indices, last: Indices) -> Bool[np.ndarray, " points"]:
        return self.paths[axis][last] - self.paths[axis][first] <= DRIFT

    def _flickers(self) -> bool:
        """Whether the searches so far flicker along any axis."""
        if not (points := np.flatnonzero(self.rows >= 0)).size:
            return False
        points = points[self.findings.is_firm[self.rows[points]]]
        lines = ((p, points[p[points].argsort(stable=True)]) for p in self.paths.values())
        return any(flickers(self.findings.r[self.rows[line]], path[line]) for path, line in lines)

    def _complete(self, wanted: Bool[np.ndarray, " points"]) -> Equilibria:
        """`found`, after a search at the wanted points."""
        if (left := np.flatnonzero(wanted)).size:
            self._store(
                left, self._solve(self.call.request.take(left), self.call.starts, self.keep)
            )
        return self.found

    def _solve(self, request: Request, starts: int, keep: Keep) -> Equilibria:
        return locate_now(
            self.call.problem, request, starts, self.fuses(request.count, starts), keep
        )

    def _store(self, points: Indices, kept: Equilibria) -> None:
        if not self.known.any():
            self.found = blank_rows(kept, len(self.known))
        set_rows(self.found, points, kept)


@on_host()
def _in_cache(function: Callable[[slice], np.ndarray], count: int) -> np.ndarray:
    return map_on_cores(function, count, least=CACHED, most=CACHED)


def _path(
    steps: Float[np.ndarray, "lines length"], axis: int, shape: tuple[int, ...]
) -> np.ndarray:
    sums = np.cumsum(np.append(0, steps.ravel()[:-1]))
    return np.moveaxis(sums.reshape(*shape[:axis], *shape[axis + 1 :], -1), -1, axis).ravel()
