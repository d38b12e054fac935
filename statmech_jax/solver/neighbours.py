"""The equilibria on a fine grid, from searches at some of its points.

The grid is read as one line, which is cut into cells. A cell is trusted if the formula hardly
changes across it, the searches at its two ends agree start by start, no other state comes near the
equilibrium in f, and the same holds in the cells beside it. Its inner points then need only a local
solve, which must end between its ends. Any other cell is cut finer, and at last searched in full.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from statmech_jax.core.solution import Status
from statmech_jax.solver.dispatch import Located, search_now, sprints
from statmech_jax.solver.drift import drift
from statmech_jax.solver.inputs import Prepared
from statmech_jax.solver.search import Request
from statmech_jax.solver.starts import POSITION
from statmech_jax.solver.states import SAME, State

FEWEST = 2**14  # points; a smaller grid is not worth the compilation of a local solve
WIDTHS = (64, 32, 16, 8, 4)  # of the cells, in points
WORTHWHILE = 384  # points in cells of one width; fewer are searched in the time of one more call
DRIFT = 0.05  # the most that the formula may change across a cell
SHIFT = 0.2  # the most that a state's position may change, likewise
JUMP = 0.01  # a change of position that may be one to another state
MARGIN = 4  # a gap in f over its change across a cell
MOST_STATES = 2**20  # held at once


def locate_on_grid(call: Prepared, keep: Callable[[Located], Any]) -> Any:
    """`keep(located)` at concrete controls, or None if neighbours cannot help."""
    count = math.prod(call.shape)
    if call.starts == 1 or count < FEWEST or call.problem.demand.averages:
        return None
    if (calmest := _calmest_line(call)) is None:
        return None
    grid, path = _Grid(call, calmest[0], keep), np.concatenate([[0], np.cumsum(calmest[1])])
    trusted, seeds = np.zeros(count, bool), []
    for width in WIDTHS:
        firsts = np.arange(0, count - width, width)
        calm = ~trusted[firsts] & (path[firsts + width] - path[firsts] <= DRIFT)
        if calm.sum() * width < WORTHWHILE or calm.sum() * call.starts > MOST_STATES:
            continue
        nodes = np.union1d(firsts[calm], firsts[calm] + width)
        located, table, best = grid.search(nodes)
        if _flickers(grid.winners[grid.firm], path[grid.firm]):
            return grid.complete(grid.firm)
        ends = np.searchsorted(nodes, firsts[calm])
        calm[calm] = _agree(table[ends], table[ends + 1], best[ends], best[ends + 1])
        beside = np.pad(calm | trusted[firsts], 1)
        firsts = firsts[calm & beside[:-2] & beside[2:]]
        trusted[firsts[:, None] + np.arange(width)] = True
        seeds.append(_seeds(firsts, width, located, np.searchsorted(nodes, firsts)))
    if seeds:
        grid.follow(_Seeds(*(np.concatenate(field, -1) for field in zip(*seeds, strict=True))))
    grid.complete(grid.known)
    erratic = _flickers(grid.winners[grid.firm], path[grid.firm])
    return grid.complete(grid.firm) if erratic else grid.found


def _calmest_line(call: Prepared) -> tuple[np.ndarray, np.ndarray] | None:
    """The points in their order along the axis of the least drift, and that drift."""
    flat, lines = np.arange(math.prod(call.shape)).reshape(call.shape), []
    for axis in (axis for axis, length in enumerate(call.shape) if length > 4 * WIDTHS[-1]):
        line = np.moveaxis(flat, axis, -1).ravel()
        if (steps := drift(call.problem, call.request, line)) is not None:
            lines.append((line, steps))
    return min(lines, key=lambda pair: np.minimum(pair[1], DRIFT / WIDTHS[-1]).sum(), default=None)


def _agree(left: np.ndarray, right: np.ndarray, best: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether two tables of shape (cells, starts, fields) show the same states, ranked alike."""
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


def _flickers(r: np.ndarray, path: np.ndarray) -> bool:
    """Whether the equilibrium jumps away and back while the formula hardly changes.

    The search then finds some state by luck, which it may do at any point.
    """
    u = np.log(r)
    distance = lambda a, b: abs(u[a] - u[b]).max(1)
    jumps = np.flatnonzero(distance(slice(-1), slice(1, None)) > JUMP)
    before, after = jumps[:-1], jumps[1:] + 1
    returns = distance(before, after) < distance(before, before + 1) / 2
    return bool(np.any(returns & (path[after] - path[before] <= 2 * DRIFT)))


def _states(rows: np.ndarray) -> Any:
    """`State.unpacked` in NumPy, with the fields last in `rows`."""
    return State(*np.split(rows.T[:-3], 4), *rows.T[-3:])


class _Seeds(NamedTuple):
    """What is expected at the inner points of cells, which run along the last axes.

    Attributes:
        room: How far from `r` the state may lie.
    """

    points: np.ndarray
    r: np.ndarray
    room: np.ndarray
    end: np.ndarray
    status: np.ndarray


def _seeds(firsts: np.ndarray, width: int, located: Any, left: np.ndarray) -> _Seeds:
    """For the cells that begin at `firsts`, whose ends are at `left` in `located` and after it."""
    a, b, steps = (
        _states(located.state[left]),
        _states(located.state[left + 1]),
        np.arange(1, width),
    )
    r = a.r[..., None] + (b.r - a.r)[..., None] * (steps / width)
    room = np.where(a.end == 0, abs(b.r - a.r) + SAME * a.r, np.inf)
    alike = (field.repeat(width - 1, -1) for field in (room, a.end, located.status[left]))
    return _Seeds((firsts[:, None] + steps).ravel(), r.reshape(len(r), -1), *alike)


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

    def follow(self, seeds: _Seeds) -> None:
        """Solve locally, and keep the states that are as expected."""
        plain = ~seeds.end.any(0) & sprints(self.call.problem, self.call.request, 1)
        for quick in np.unique(plain).tolist():
            part = _Seeds(*(field.compress(plain == quick, -1) for field in seeds))
            request = self._at(part.points)._replace(initial={POSITION: part.r.T})
            keep = lambda located, _: located
            located = search_now(self.call.problem, request, 1, len(part.points), keep, quick)
            self._store(part.points, located)
            state = _states(located.state)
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
        self.winners[points] = _states(located.state).r.T
        return found

    def _store(self, points: np.ndarray, located: Located) -> None:
        kept, index = self.keep(located), self.line[points]
        if self.found is None:
            blank = lambda a: np.empty((len(self.line), *a.shape[1:]), a.dtype)
            self.found = jax.tree.map(blank, kept)
        for whole, part in zip(jax.tree.leaves(self.found), jax.tree.leaves(kept), strict=True):
            whole[index] = part
