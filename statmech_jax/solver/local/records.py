"""What a lane carries from step to step. The lengths of steps are stretches: see `chart`.

A variable's *own step* is its Newton step with the outer variables fixed and the inner ones
following. A bound *holds* a variable, or is *active*, if the gradient presses against it. A
*pinned* variable is held whatever its gradient.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace, select
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, PerLane, PerScalar

FIRST_CAP = 2.0  # the first step changes a position by a factor of 3 at most

Flags = Bool[Array, "scalars lanes"]
LaneFlags = Bool[Array, " lanes"]


class Mode(IntEnum):
    """What a lane does next."""

    STEPPING = 0
    PROBING = 1  # evaluates a probe beside its state
    PROBED = 2  # has a probe to be judged
    FAILED = 3  # has run out of steps, or began where f is not finite
    MERGED = 4  # has run into a state that is known
    IDLE = 5


class NewtonState(NamedTuple):
    """What changes from step to step.

    Attributes:
        r: The position to evaluate.
        accepted: The last good position. While a lane probes, it is the state.
        f: The free energy there; NaN before the first evaluation.
        cap: The largest own step.
        taken: The last own step, with its sign.
        proposed: The size of the last Newton step, before the safeguards.
        streak: How many steps in a row have kept their direction.
        mode: A `Mode`.
        residual: The gradient at `accepted` in units of x, if some variable has no sense.
    """

    r: PerScalar
    accepted: PerScalar
    f: PerLane
    cap: PerScalar
    taken: PerScalar
    proposed: PerScalar
    streak: PerScalar
    steps_left: PerLane
    mode: PerLane
    residual: PerScalar | None

    @staticmethod
    def start(problem: Problem, r: PerScalar, steps: ArrayLike) -> "NewtonState":
        """The state before the first step from `r`."""
        return NewtonState._at(r, steps, FIRST_CAP, not problem.sense.all())

    def again(self, r: PerScalar, steps: ArrayLike, cap: ArrayLike = FIRST_CAP) -> "NewtonState":
        """The state before the first step of another stage."""
        return NewtonState._at(r, steps, cap, self.residual is not None)

    @staticmethod
    def _at(r: PerScalar, steps: ArrayLike, cap: ArrayLike, has_residual: bool) -> "NewtonState":
        zero = namespace(r).zeros_like(r)
        return NewtonState(
            r=r,
            accepted=r,
            f=zero[0] + np.nan,
            cap=zero + cap,
            taken=zero,
            proposed=zero,
            streak=zero + 1,
            steps_left=zero[0] + steps,
            mode=zero[0] + Mode.STEPPING,
            residual=zero if has_residual else None,
        )


class NewtonConfig(NamedTuple):
    """What stays the same from a start to its state.

    Attributes:
        to_limit: Whether the bounds are the limit bounds, not those of the search.
        pinned: -1 or +1 where a variable is held at a bound whatever its gradient.
        polishing: Whether the steps go on to rounding level, and may end by running out.
        probe_offset: How far from the state the first probe lies.
        known: The position of a state that another start has found, or NaN.
        known_f: Its f.
    """

    to_limit: Bool[Array, " lanes"]
    pinned: PerScalar
    polishing: Bool[Array, " lanes"]
    probe_offset: PerLane
    known: PerScalar
    known_f: PerLane

    @staticmethod
    def plain(pinned: PerScalar, to_limit: bool = False) -> "NewtonConfig":
        """The settings of steps that no review follows."""
        xp, lanes = namespace(pinned), pinned.shape[1]
        return NewtonConfig(
            to_limit=xp.full(lanes, to_limit),
            pinned=pinned,
            polishing=xp.zeros(lanes, bool),
            probe_offset=xp.zeros(lanes),
            known=xp.full(pinned.shape, np.nan),
            known_f=xp.full(lanes, np.nan),
        )


class Pivots(NamedTuple):
    """The quadratic model, with the inner variables eliminated and the signs of a minimum.

    Attributes:
        terms: The size of the terms that make up the curvature.
        active: -1 or +1 where a variable is held at its lower or its upper bound.
        newton: Each variable's own Newton step in v.
    """

    slope: PerScalar
    curvature: PerScalar
    terms: PerScalar
    active: PerScalar
    newton: PerScalar


class Move(NamedTuple):
    """The step that a lane would take from where it has been evaluated.

    Attributes:
        state: With its own steps and caps brought up to date.
        step: As in `NewtonInfo`.
        stretch: The step within its caps.
        value: f at the stationary point of the quadratic model.
        is_mistaken: Whether the last step should be taken back.
        is_root: Whether the equations hold here, should the step be too short to go on.
        is_loose: As in `NewtonInfo`.
    """

    state: NewtonState
    pivots: Pivots
    step: PerScalar
    stretch: PerScalar
    value: PerLane
    is_mistaken: Bool[Array, "#lanes"]
    is_root: Bool[Array, "#lanes"]
    is_loose: Bool[Array, " lanes"] | None = None


class NewtonInfo(NamedTuple):
    """What an evaluation has shown.

    Attributes:
        value: f at the stationary point of the quadratic model.
        step: The whole step in v. In a lane that probes, it is Newton's without the safeguards.
        is_loose: If some variable has no sense, whether the others still feel the distance of one
            that is on a bound from its end.
    """

    value: PerLane
    slope: PerScalar
    curvature: PerScalar
    terms: PerScalar
    active: PerScalar
    step: PerScalar
    is_loose: Bool[Array, " lanes"] | None


class Iterate(NamedTuple):
    """A state with the evaluation that led to it: what a driver carries from step to step."""

    state: NewtonState
    info: NewtonInfo

    @staticmethod
    def before(state: NewtonState) -> "Iterate":
        """`state`, with no evaluation yet."""
        zero = namespace(state).zeros_like(state.r)
        is_loose = None if state.residual is None else zero[0] != 0
        return Iterate(state, NewtonInfo(zero[0], zero, zero, zero, zero, zero, is_loose))

    @property
    def r(self) -> PerScalar:
        """The position to evaluate."""
        return self.state.r

    @property
    def is_busy(self) -> Bool[Array, " lanes"]:
        """Which lanes need another evaluation."""
        return self.state.mode <= Mode.PROBING


def bounds(frame: Frame, to_limit: ArrayLike) -> tuple[PerScalar, PerScalar]:
    """The least and the greatest position."""
    limit, search = (frame.limit_low, frame.limit_high), (frame.search_low, frame.search_high)
    return select(to_limit, limit, search)
