"""The equilibria on a fine grid, from searches at some of its points.

The grid is read as one line, which is cut into cells. A cell is trusted if the formula hardly
changes across it, the searches at its two ends agree start by start, no other state comes near the
equilibrium in f, and the same holds in the cells beside it. Its inner points then need only a local
solve, which must end between its ends. Any other cell is cut finer, and at last searched in full.
"""

import math
from typing import Any

import jax
import numpy as np

from statmech_jax.core.solution import Status
from statmech_jax.solver.dispatch import Located, search_now, sprints
from statmech_jax.solver.drift import drift
from statmech_jax.solver.inputs import Prepared
from statmech_jax.solver.search import Request
from statmech_jax.solver.selection import SAME
from statmech_jax.solver.starts import POSITION
from statmech_jax.solver.states import State

FEWEST = 4096  # points; a smaller grid is searched faster than a local solve is compiled
WIDTHS = (64, 16, 4)  # of the cells, in points
DRIFT = 0.05  # the most that the formula may change across a cell
SHIFT = 0.2  # the most that a state's position may change, likewise
MARGIN = 4  # a gap in f over its change across a cell
MOST_STATES = 2**20  # held at once


def locate_on_grid(call: Prepared) -> Located | None:
    """The equilibria at concrete controls, or None if neighbours cannot help."""
    count, demand = math.prod(call.shape), call.problem.demand
    if call.starts == 1 or count < FEWEST or demand.probes or demand.cost:
        return None
    line = np.moveaxis(np.arange(count).reshape(call.shape), np.argmax(call.shape), -1).ravel()
    if (steps := drift(call.problem, call.request, line)) is None:
        return None
    grid, path = _Grid(call, line), np.concatenate([[0], np.cumsum(steps)])
    trusted = np.zeros(count, bool)
    cells: list[tuple[np.ndarray, int]] = []
    for width in WIDTHS:
        firsts = np.arange(0, count - width, width)
        calm = ~trusted[firsts] & (path[firsts + width] - path[firsts] <= DRIFT)
        if not 0 < calm.sum() * call.starts <= MOST_STATES:
            continue
        nodes = np.union1d(firsts[calm], firsts[calm] + width)
        table, best = grid.search(nodes)
        ends = np.searchsorted(nodes, firsts[calm])
        calm[calm] = _agree(table[ends], table[ends + 1], best[ends], best[ends + 1])
        beside = np.pad(calm | trusted[firsts], 1)
        firsts = firsts[calm & beside[:-2] & beside[2:]]
        trusted[firsts[:, None] + np.arange(width)] = True
        cells.append((firsts, width))
    if cells:
        grid.follow(cells)
    return grid.finish()


def _agree(left: np.ndarray, right: np.ndarray, best: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether two tables of shape (cells, starts, fields) show the same states in the same order."""
    a, b = _states(left), _states(right)
    cells = np.arange(len(best))
    of = lambda states, start: State(*(field[..., None, start, cells] for field in states))

    def near(a: Any, b: Any, share: float) -> np.ndarray:
        return np.all((a.end == b.end) & ((a.end != 0) | (abs(a.r - b.r) <= share * a.r)), 0)

    with np.errstate(invalid="ignore", over="ignore"):
        winners: Any = of(a, best), of(b, best)
        gaps = [states.f - winner.f for states, winner in zip((a, b), winners, strict=True)]
        blur = a.blur + b.blur + winners[0].blur + winners[1].blur
        tied = np.maximum(abs(gaps[0]), abs(gaps[1])) <= blur
        apart = np.minimum(abs(gaps[0]), abs(gaps[1])) > MARGIN * abs(gaps[0] - gaps[1]) + blur
        copy, still = near(a, winners[0], SAME), near(b, winners[1], SAME)
        same = near(a, b, SHIFT) & (copy == still) & (copy | tied | apart)
        alike = np.all((a.exists == b.exists) & (same | ~a.exists), 0) & still[other, cells]
    return (
        alike
        & (winners[0].status[0] <= Status.BOUNDARY)
        & (winners[1].status[0] <= Status.BOUNDARY)
    )


def _states(rows: np.ndarray) -> Any:
    """`State.unpacked` in NumPy, with the fields last in `rows`."""
    return State(*np.split(rows.T[:-3], 4), *rows.T[-3:])


class _Grid:
    """Collects the equilibria. Points are named by their place in `line`."""

    def __init__(self, call: Prepared, line: np.ndarray) -> None:
        self.call, self.line = call, line
        self.known = np.zeros(len(line), bool)
        self.found: Any = None

    def search(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states of all starts at `points`, and the best starts."""
        keep = lambda located, rest: (located, *rest[:2])
        located, table, best = self._run(self._at(points), self.call.starts, len(points), keep)
        self._store(points, located)
        return table, best

    def follow(self, cells: list[tuple[np.ndarray, int]]) -> None:
        """Solve the inner points of cells, given by their first points and their width."""
        inner = [
            (firsts.repeat(w - 1), np.tile(np.arange(1, w), len(firsts)), w) for firsts, w in cells
        ]
        first, last, points = (
            np.concatenate([firsts + shift(steps, w) for firsts, steps, w in inner])
            for shift in (lambda steps, w: 0, lambda steps, w: w, lambda steps, w: steps)
        )
        n, state = self.call.problem.size, self.found.state
        left, right = state[self.line[first], :n], state[self.line[last], :n]
        ends, status = state[self.line[first], 2 * n : 3 * n], self.found.status[self.line[first]]
        seed = left + ((points - first) / (last - first))[:, None] * (right - left)
        room = np.where(ends == 0, abs(right - left) + SAME * left, np.inf)
        plain = ~ends.any(1) & sprints(self.call.problem, self.call.request, 1)
        for quick in (True, False):
            if not (part := np.flatnonzero(plain == quick)).size:
                continue
            request = self._at(points[part])._replace(initial={POSITION: seed[part]})
            located = self._run(request, 1, len(part), lambda located, _: located, quick)
            there = _states(located.state)
            stays = (abs(there.r.T - seed[part]) <= room[part]) & (there.end.T == ends[part])
            self._store(points[part], located)
            self.known[points[part]] = stays.all(1) & (located.status == status[part])

    def finish(self) -> Located:
        """All equilibria, after a search at the points that have none yet."""
        if (points := np.flatnonzero(~self.known)).size:
            keep = lambda located, _: located
            self._store(points, self._run(self._at(points), self.call.starts, len(points), keep))
        return self.found

    def _at(self, points: np.ndarray) -> Request:
        index = self.line[points]
        return self.call.request.mapped(lambda value: value[index])

    def _run(self, request: Request, *arguments: Any) -> Any:
        return search_now(self.call.problem, request, *arguments)

    def _store(self, points: np.ndarray, located: Located) -> None:
        if self.found is None:
            blank = lambda a: np.empty((len(self.line), *a.shape[1:]), a.dtype)
            self.found = jax.tree.map(blank, located)
        index = self.line[points]
        for whole, part in zip(jax.tree.leaves(self.found), jax.tree.leaves(located), strict=True):
            whole[index] = part
        self.known[points] = True
