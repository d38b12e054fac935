"""What the searches at the two ends of a cell of a grid say about the points between them."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.blocks import take_rows
from statmech_jax.core.solution import Status
from statmech_jax.solver.search.search import Equilibria, Survey
from statmech_jax.solver.states import SAME_POSITION, SURELY, State

DRIFT = 0.05  # the most that the formula may change across a cell
SHIFT = 0.2  # the most that a state's position may change, likewise
JUMP = 0.01  # a change of position that may be one to another state
MARGIN = 4  # a gap in f over its change across a cell


def agree(left: Survey, right: Survey) -> Bool[np.ndarray, " cells"]:
    """Whether the searches at both ends of each cell show the same states, ranked alike."""
    a, b, cells = left.table.states, right.table.states, np.arange(len(left.best))
    of = lambda states, start: jax.tree.map(lambda field: field[..., None, start, cells], states)

    def near(a: State, b: State, share: float) -> np.ndarray:
        return np.all((a.end == b.end) & ((a.end != 0) | (abs(a.r - b.r) <= share * a.r)), 0)

    with np.errstate(invalid="ignore", over="ignore"):
        winners = of(a, left.best), of(b, left.best)
        gaps = [states.f - winner.f for states, winner in zip((a, b), winners, strict=True)]
        f_error = a.f_error + b.f_error + winners[0].f_error + winners[1].f_error
        copy, still = near(a, winners[0], SAME_POSITION), near(b, winners[1], SAME_POSITION)
        tied = np.maximum(abs(gaps[0]), abs(gaps[1])) <= np.where(copy, SURELY, 1) * f_error
        apart = np.minimum(abs(gaps[0]), abs(gaps[1])) > MARGIN * abs(gaps[0] - gaps[1]) + f_error
        same = near(a, b, SHIFT) & (copy == still) & (tied | apart)
        alike = np.all((a.exists == b.exists) & (same | ~a.exists), 0) & still[right.best, cells]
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


class Seeds(eqx.Module):
    """What is expected at the inner points of cells.

    Attributes:
        room: How far from `r` the state may lie.
    """

    points: Int[np.ndarray, " seeds"]
    r: Float[np.ndarray, "scalars seeds"]
    room: Float[np.ndarray, "scalars seeds"]
    end: Float[np.ndarray, "scalars seeds"]
    status: Int[np.ndarray, " seeds"]


def seeds_between(firsts: np.ndarray, width: int, found: Equilibria, left: np.ndarray) -> Seeds:
    """For the cells that begin at `firsts`, whose ends are at `left` in `found` and after it."""
    a, b = (take_rows(found.state, index).states for index in (left, left + 1))
    steps = np.arange(1, width)
    r = np.asarray(a.r[..., None] + (b.r - a.r)[..., None] * (steps / width))
    room = np.where(a.end == 0, abs(b.r - a.r) + SAME_POSITION * a.r, np.inf)
    alike = (np.repeat(field, width - 1, -1) for field in (room, a.end, found.status[left]))
    return Seeds((firsts[:, None] + steps).ravel(), r.reshape(len(r), -1), *alike)
