"""The equilibria on a fine grid, from searches at some of its points.

The grid is read as one line, which is cut into cells. A cell is trusted if the formula hardly
changes across it, the searches at its two ends agree start by start, no other state comes near the
equilibrium in f, and the same holds in the cells beside it. Its inner points then need only a local
solve, which must end between its ends. Any other cell is cut finer, and at last searched in full.
So is the whole grid, at any sign that the search misses states.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from statmech_jax.core.solution import Status
from statmech_jax.solver.cells import DRIFT, Seeds, agree, flickers, seeds_between
from statmech_jax.solver.dispatch import Located, search_now, sprints
from statmech_jax.solver.drift import drift
from statmech_jax.solver.inputs import Prepared
from statmech_jax.solver.search import Request
from statmech_jax.solver.soundings import undercut
from statmech_jax.solver.starts import POSITION
from statmech_jax.solver.states import State

FEWEST = 2**14  # points; a smaller grid is not worth the compilation of a local solve
WIDTHS = (64, 32, 16, 8, 4)  # of the cells, in points
WORTHWHILE = 384  # points in cells of one width; fewer are searched in the time of one more call
MOST_STATES = 2**20  # held at once


def locate_on_grid(call: Prepared, keep: Callable[[Located], Located]) -> Located | None:
    """`keep(located)` at concrete controls, or None if neighbours cannot help."""
    count = math.prod(call.shape)
    if call.starts == 1 or count < FEWEST or call.problem.averages.present:
        return None
    if (calmest := _calmest_line(call)) is None:
        return None
    grid, path = _Grid(call, calmest[0], keep), np.concatenate([[0], np.cumsum(calmest[1])])
    is_beaten = undercut(call.problem, call.request, count)
    trusted, seeds = np.zeros(count, bool), []
    for width in WIDTHS:
        firsts = np.arange(0, count - width, width)
        calm = ~trusted[firsts] & (path[firsts + width] - path[firsts] <= DRIFT)
        if calm.sum() * width < WORTHWHILE or calm.sum() * call.starts > MOST_STATES:
            continue
        nodes = np.union1d(firsts[calm], firsts[calm] + width)
        located, table, best = grid.search(nodes)
        if flickers(grid.winners[grid.firm], path[grid.firm]):
            return grid.complete(grid.firm)
        ends = np.searchsorted(nodes, firsts[calm])
        calm[calm] = agree(table[ends], table[ends + 1], best[ends], best[ends + 1])
        beside = np.pad(calm | trusted[firsts], 1)
        firsts = firsts[calm & beside[:-2] & beside[2:]]
        trusted[firsts[:, None] + np.arange(width)] = True
        seeds.append(seeds_between(firsts, width, located, np.searchsorted(nodes, firsts)))
    if seeds:
        grid.follow(Seeds(*(np.concatenate(field, -1) for field in zip(*seeds, strict=True))))
    grid.complete(grid.known)
    erratic = flickers(grid.winners[grid.firm], path[grid.firm])
    return grid.complete(grid.firm) if erratic or is_beaten(grid.found.results.f) else grid.found


def _calmest_line(call: Prepared) -> tuple[np.ndarray, np.ndarray] | None:
    """The points in their order along the axis of the least drift, and that drift."""
    flat, lines = np.arange(math.prod(call.shape)).reshape(call.shape), []
    for axis in (axis for axis, length in enumerate(call.shape) if length > 4 * WIDTHS[-1]):
        line = np.moveaxis(flat, axis, -1).ravel()
        if (steps := drift(call.problem, call.request, line)) is not None:
            lines.append((line, steps))
    return min(lines, key=lambda pair: np.minimum(pair[1], DRIFT / WIDTHS[-1]).sum(), default=None)


class _Grid:
    """Collects the equilibria. Points are named by their place in `line`.

    Attributes:
        known: Which points have their equilibrium.
        firm: Which have a well-defined one from a search of their own.
        winners: The positions of those.
        found: What is kept of the equilibria, in the grid's own order.
    """

    def __init__(self, call: Prepared, line: np.ndarray, keep: Callable[[Located], Any]) -> None:
        self.call, self.line, self.keep = call, line, keep
        self.known, self.firm = np.zeros((2, len(line)), bool)
        self.winners = np.empty((len(line), call.problem.size))
        self.found: Any = None

    def search(self, points: np.ndarray) -> tuple[Located, np.ndarray, np.ndarray]:
        """The equilibria at `points`, the states of all starts, and the best starts."""
        return self._search(points, lambda located, rest: (located, *rest[:2]))

    def follow(self, seeds: Seeds) -> None:
        """Solve locally, and keep the states that are as expected."""
        plain = ~seeds.end.any(0) & sprints(self.call.problem, self.call.request, 1)
        for quick in np.unique(plain).tolist():
            part = Seeds(*(field.compress(plain == quick, -1) for field in seeds))
            request = self._at(part.points)._replace(initial={POSITION: part.r.T})
            keep = lambda located, _: located
            located = search_now(self.call.problem, request, 1, len(part.points), keep, quick)
            self._store(part.points, located)
            state = State.unpacked(located.state.T)
            stays = np.all((abs(state.r - part.r) <= part.room) & (state.end == part.end), 0)
            self.known[part.points] = stays & (located.status == part.status)

    def complete(self, done: np.ndarray) -> Any:
        """`found`, after a search at all points but those that are `done`."""
        if not done.all():
            self._search(np.flatnonzero(~done), lambda located, _: (located,))
        return self.found

    def _at(self, points: np.ndarray) -> Request:
        index = self.line[points]
        return self.call.request.mapped(lambda value: value[index])

    def _search(self, points: np.ndarray, keep: Callable[[Located, Any], Any]) -> Any:
        found = search_now(self.call.problem, self._at(points), self.call.starts, len(points), keep)
        self._store(points, located := found[0])
        self.known[points], self.firm[points] = True, located.status <= Status.BOUNDARY
        self.winners[points] = State.unpacked(located.state.T).r.T
        return found

    def _store(self, points: np.ndarray, located: Located) -> None:
        kept, index = self.keep(located), self.line[points]
        if self.found is None:
            blank = lambda a: np.empty((len(self.line), *a.shape[1:]), a.dtype)
            self.found = jax.tree.map(blank, kept)
        for whole, part in zip(jax.tree.leaves(self.found), jax.tree.leaves(kept), strict=True):
            whole[index] = part
