"""Newton's step without the safeguards, for the local solves that need none.

It takes capped steps, checks the state with one probe, and gives up at the first sign of trouble.
The points that it leaves `FAILED` go through `step` from their start. Beside a formula it is
several times quicker to compile and to run.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerLane, PerScalar, stretched, to_stretch
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.caps import ESCAPE, NOISE
from statmech_jax.solver.local.elimination import eliminate, substitute
from statmech_jax.solver.local.error import FIRST_OFFSET, LUCK, is_close, single_probe_error
from statmech_jax.solver.local.nested import SHORT, convex_curvature, has_leapt, is_uphill
from statmech_jax.solver.local.records import FIRST_CAP
from statmech_jax.solver.local.step import CONVERGED
from statmech_jax.solver.states import State

MOST_STEPS, MOST_LONG_STEPS = 20, 9  # a block waits for its slowest lane, so one must give up early
LONG = 0.4  # a step in v that shows the state to be far away
CAPS = (FIRST_CAP, 8.0, 80.0)  # each holds for two long steps, and doubles the one before
FIRM = 1e3 * EPS  # the share of its terms above which a curvature is no rounding


class Progress(IntEnum):
    """How far a lane has come."""

    STEPPING = 0
    PROBING = 1
    FOUND = 2
    GIVEN_UP = 3


class PlainState(NamedTuple):
    """What changes from step to step.

    Attributes:
        r: The position to evaluate. From the probe on, it lies `FIRST_OFFSET` beside the state.
        f: The free energy that the next one must not be worse than.
        miss: By how much the last step missed the point from which a probe would have come.
        last: The position and f before that step, if the start has to keep to its basin.
    """

    r: PerScalar
    f: PerLane
    steps_left: PerLane
    long_steps: PerLane
    progress: PerLane
    miss: PerLane
    last: tuple[PerScalar, PerLane] | None

    @staticmethod
    def start(r: PerScalar, steps: ArrayLike, keeps_basin: bool) -> "PlainState":
        """The state before the first step from `r`."""
        xp = namespace(r)
        zero = xp.zeros_like(r[0])
        return PlainState(
            r=r,
            f=zero + np.nan,
            steps_left=zero + xp.minimum(steps, MOST_STEPS),
            long_steps=zero,
            progress=zero + Progress.STEPPING,
            miss=zero,
            last=(r, zero + np.nan) if keeps_basin else None,
        )

    @property
    def is_busy(self) -> Bool[Array, " lanes"]:
        """Which lanes need another evaluation."""
        return self.progress <= Progress.PROBING

    def found(self, frame: Frame) -> State:
        """The state at which each lane has arrived."""
        xp = namespace(self)
        zero = xp.zeros_like(self.r)
        return State(
            r=self.r / (1 + FIRST_OFFSET),
            error=single_probe_error(self.miss, frame.ulp),
            end=zero,
            constraint=zero,
            f=self.f,
            f_error=4 * EPS * xp.abs(self.f),
            status=zero[0] + xp.where(self.progress == Progress.FOUND, Status.OK, Status.FAILED),
        )


def plain_step(
    sense: np.ndarray,
    tolerance: ArrayLike,
    state: PlainState,
    config: None,
    frame: Frame,
    expansion: Expansion,
) -> PlainState:
    """Move the lanes that step, and judge those that probe."""
    xp, f = namespace(state), expansion.f

    def pivoting(i: int, slope: Array, pivot: Array, terms: Array) -> tuple[Array, list[Array]]:
        inverse = sense[i] / convex_curvature(pivot, sense[i] * slope, frame.coleman_li[i])
        own = -slope * inverse
        own = xp.where((sense[i] * pivot < 0) & (xp.abs(own) < NOISE), ESCAPE, own)
        return inverse, [own, sense[i] * pivot > FIRM * terms]

    multipliers, (own, firm) = eliminate(expansion.gradient, expansion.hessian, pivoting)
    step = substitute(multipliers, own)
    longest, miss = xp.abs(step).max(0), xp.abs(step + FIRST_OFFSET)
    resolved = firm & is_close(miss, tolerance, frame.ulp) & (frame.ulp < FIRST_OFFSET / LUCK)
    clean = xp.isfinite(f) & resolved.all(0)

    stepping, converged = state.progress == Progress.STEPPING, longest < CONVERGED
    sound = xp.isfinite(f + longest) & ~is_uphill(sense, f, state.f)
    sound &= (state.long_steps < MOST_LONG_STEPS) & (state.steps_left > 0)
    if state.last:
        sound &= ~has_leapt(expansion, state.r, *state.last)
    cap = xp.where(state.long_steps < 2, CAPS[0], xp.where(state.long_steps < 4, *CAPS[1:]))
    moved = stretched(state.r, to_stretch(step, frame.skew, cap))
    onward = xp.where(converged, Progress.PROBING, Progress.STEPPING)
    verdict = xp.where(clean, Progress.FOUND, Progress.GIVEN_UP)
    progress = xp.where(stepping, xp.where(sound, onward, Progress.GIVEN_UP), verdict)
    return PlainState(
        r=xp.where(stepping & sound, moved * xp.where(converged, 1 + FIRST_OFFSET, 1), state.r),
        f=xp.where(stepping & (longest < SHORT), np.nan, f),
        steps_left=state.steps_left - 1,
        long_steps=state.long_steps + (longest > LONG),
        progress=xp.where(state.is_busy, progress, state.progress),
        miss=miss.max(0),
        last=state.last and (state.r, f),
    )
