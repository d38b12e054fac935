"""The record of what a start has found."""

from enum import IntEnum
from typing import Any

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Shaped

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import SEARCH_FAR, PerLane, PerScalar

SAME_POSITION = 1e-7  # states that are closer in v, beyond their errors, are one unless f differs
SAME_F = 1e-9  # relative to f
SURELY = 1e3  # times an estimated error of f: a difference that no rounding explains
RESOLVED = 0.1  # the largest error, relative to its position, that still locates a scalar


class Constraint(IntEnum):
    """What holds a variable, and so how it responds to the controls."""

    FREE = 0
    ACTIVE = 1  # the gradient presses it against an end
    CRITICAL = 2  # its curvature vanishes
    FREE_IN_PLACE = 3  # it is at an end, but responds at its own position, not at the search bound


class State(eqx.Module):
    """A state, all in floats. A start that ran out of steps leaves its last `r` and `f`.

    Attributes:
        r: The position; a bound's, for a variable at an end.
        error: The error in v.
        end: -1 or +1 at the lower or the upper end, else 0.
        constraint: A `Constraint`.
        f: The free energy.
        f_error: Its error.
        status: A `Status`.
    """

    r: PerScalar
    error: PerScalar
    end: PerScalar
    constraint: PerScalar
    f: Float[Any, "*lanes"]  # with no lanes, these three are NumPy's scalars
    f_error: Float[Any, "*lanes"]
    status: Float[Any, "*lanes"]

    @staticmethod
    def none(r: PerScalar) -> "State":
        """No state, in the shape of the positions `r`."""
        zero = namespace(r).zeros_like(r)
        return State(
            r=zero + 1,
            error=zero,
            end=zero,
            constraint=zero,
            f=zero[0] + np.nan,
            f_error=zero[0],
            status=zero[0] + Status.FAILED,
        )

    @property
    def exists(self) -> Bool[Array, "*lanes"]:
        """Whether anything was found."""
        return self.status < Status.FAILED

    @property
    def has_run_away(self) -> Array:
        """Whether there is no state, and the start was last seen at an infinite search bound."""
        far = (self.r >= SEARCH_FAR) | (self.r <= 1 / SEARCH_FAR)
        return ~self.exists & far.any(0)

    @property
    def is_unbounded(self) -> Bool[Array, "*lanes"]:
        """Whether f has no bound there. That is no state, but it beats all that are."""
        return self.status == Status.UNBOUNDED

    @property
    def margin(self) -> PerLane:
        """The least difference in f that shows another state, or a better position."""
        return SURELY * self.f_error + SAME_F * abs(self.f)


class StateTable(eqx.Module):
    """States with the points first, each in one row, to be stored and fetched in one operation."""

    rows: Float[Array, "*lanes fields"]  # mostly "points starts fields"

    @staticmethod
    def of(state: State) -> "StateTable":
        """The table of states whose lanes are `(*starts, points)`."""
        xp, vectors = namespace(state), (state.r, state.error, state.end, state.constraint)
        return StateTable(
            xp.concatenate([*vectors, xp.stack([state.f, state.f_error, state.status])]).T
        )

    @property
    def states(self) -> State:
        """The inverse of `of`."""
        *vectors, (f, f_error, status) = namespace(self).split(self.rows.T, self._edges)
        return State(*vectors, f=f, f_error=f_error, status=status)

    @property
    def status(self) -> Int[Array, "*lanes"]:
        """The status of each state."""
        return self.rows[..., -1].astype(np.int32)

    @property
    def arrivals(self) -> Int[Array, " points"]:
        """How many starts have reached a state."""
        return (self.status < Status.FAILED).sum(1, dtype=np.int32)

    def with_status(self, status: ArrayLike) -> "StateTable":
        """The same states with other statuses."""
        xp = namespace(self, status)
        is_status = np.arange(self.rows.shape[-1]) == self.rows.shape[-1] - 1
        return StateTable(xp.where(is_status, xp.asarray(status)[..., None], self.rows))

    def of_start(self, start: Int[Array, " points"]) -> "StateTable":
        """The state of one start at each point."""
        return StateTable(pick(self.rows, start))

    @property
    def _edges(self) -> list[int]:
        scalars = (self.rows.shape[-1] - 3) // 4
        return [scalars * k for k in (1, 2, 3, 4)]


def pick(table: Shaped[Array, "points starts *rest"], start: Int[Array, " points"]) -> Array:
    """One start's entry at each point."""
    points = namespace(table).arange(len(table))
    return table[:, 0] if table.shape[1] == 1 else table[points, start]


def is_free(constraint: Array) -> Array:
    """Whether a variable responds as it does inside its domain."""
    return (constraint == Constraint.FREE) | (constraint == Constraint.FREE_IN_PLACE)


def status_of(on_end: ArrayLike, inexact: ArrayLike, critical: ArrayLike) -> Array:
    """The status of a state that exists. A zero curvature explains a large error, so it leads."""
    xp = namespace(on_end, inexact, critical)
    status = xp.where(on_end, Status.BOUNDARY, Status.OK)
    return xp.where(critical, Status.CRITICAL, xp.where(inexact, Status.INEXACT, status))
