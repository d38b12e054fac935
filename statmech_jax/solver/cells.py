"""What the searches at the two ends of a cell of a grid say about the points between them."""

from typing import Any, NamedTuple

import numpy as np

from statmech_jax.core.solution import Status
from statmech_jax.solver.states import SAME, State

DRIFT = 0.05  # the most that the formula may change across a cell
SHIFT = 0.2  # the most that a state's position may change, likewise
JUMP = 0.01  # a change of position that may be one to another state
MARGIN = 4  # a gap in f over its change across a cell


def agree(left: np.ndarray, right: np.ndarray, best: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether two tables of shape (cells, starts, fields) show the same states, ranked alike.

    `best` and `other` are the starts that found the equilibria on the left and on the right.
    """
    a, b = State.unpacked(left.T), State.unpacked(right.T)
    cells = np.arange(len(best))
    of = lambda states, start: states._make(field[..., None, start, cells] for field in states)

    def near(a: Any, b: Any, share: float) -> np.ndarray:
        return np.all((a.end == b.end) & ((a.end != 0) | (abs(a.r - b.r) <= share * a.r)), 0)

    with np.errstate(invalid="ignore", over="ignore"):
        winners = of(a, best), of(b, best)
        gaps = [states.f - winner.f for states, winner in zip((a, b), winners, strict=True)]
        blur = a.blur + b.blur + winners[0].blur + winners[1].blur
        copy, still = near(a, winners[0], SAME), near(b, winners[1], SAME)
        tied = np.maximum(abs(gaps[0]), abs(gaps[1])) <= np.where(copy, 1e3, 1) * blur
        apart = np.minimum(abs(gaps[0]), abs(gaps[1])) > MARGIN * abs(gaps[0] - gaps[1]) + blur
        same = near(a, b, SHIFT) & (copy == still) & (tied | apart)
        alike = np.all((a.exists == b.exists) & (same | ~a.exists), 0) & still[other, cells]
    return alike & (np.maximum(winners[0].status[0], winners[1].status[0]) <= Status.BOUNDARY)


def flickers(r: np.ndarray, path: np.ndarray) -> bool:
    """Whether the equilibrium jumps away and back while the formula hardly changes.

    The search then finds some state by luck, which it may do at any point.
    """
    u = np.log(r)
    distance = lambda a, b: abs(u[a] - u[b]).max(1)
    jumps = np.flatnonzero(distance(slice(-1), slice(1, None)) > JUMP)
    before, after = jumps[:-1], jumps[1:] + 1
    returns = distance(before, after) < distance(before, before + 1) / 2
    return bool(np.any(returns & (path[after] - path[before] <= 2 * DRIFT)))


class Seeds(NamedTuple):
    """What is expected at the inner points of cells, which run along the last axes.

    Attributes:
        room: How far from `r` the state may lie.
    """

    points: np.ndarray
    r: np.ndarray
    room: np.ndarray
    end: np.ndarray
    status: np.ndarray


def seeds_between(firsts: np.ndarray, width: int, located: Any, left: np.ndarray) -> Seeds:
    """For the cells that begin at `firsts`, whose ends are at `left` in `located` and after it."""
    a, b = State.unpacked(located.state[left].T), State.unpacked(located.state[left + 1].T)
    steps = np.arange(1, width)
    r = np.asarray(a.r[..., None] + (b.r - a.r)[..., None] * (steps / width))
    room = np.where(a.end == 0, abs(b.r - a.r) + SAME * a.r, np.inf)
    alike = (np.repeat(field, width - 1, -1) for field in (room, a.end, located.status[left]))
    return Seeds((firsts[:, None] + steps).ravel(), r.reshape(len(r), -1), *alike)
