"""A start on its way through the stages that `review` describes."""

from enum import IntEnum

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerLane, PerScalar
from statmech_jax.solver.local.error import (
    FIRST_OFFSET,
    ErrorProbeState,
)
from statmech_jax.solver.local.plateau import PlateauProbeState
from statmech_jax.solver.local.records import (
    NewtonConfig,
    NewtonState,
    bounds,
)
from statmech_jax.solver.states import State


class Stage(IntEnum):
    """Which bounds a start is working with."""

    SEARCH = 0
    PINNED = 1
    RELEASED = 2
    MIDWAY = 3  # between the two, to see where the free variables are heading
    INSIDE = 4  # of the search bound, to confirm that f has no bound


class EndRecord(eqx.Module):
    """How f behaves at the bounds that hold a start.

    Attributes:
        r: The position.
        active: The bounds that hold it there.
        force: The size of the slope, in units of the domain.
        stiffness: The curvature, likewise.
        drop: How far f can still fall between the bounds and the ends.
        f: Its limit at the ends, by extrapolation.
        linear: Whether the gradient vanishes linearly at those ends.
    """

    r: PerScalar
    active: PerScalar
    force: PerScalar
    stiffness: PerScalar
    drop: PerLane
    f: PerLane
    linear: Bool[Array, " lanes"]


class StartState(eqx.Module):
    """Everything about one start.

    Attributes:
        stage: A `Stage`.
        best: What it has found so far.
        at_search_bound: Where the first stage ended.
    """

    newton: NewtonState
    probes: ErrorProbeState
    plateau: PlateauProbeState
    stage: PerLane
    polishing: Bool[Array, " lanes"]
    pinned: PerScalar
    best: State
    at_search_bound: EndRecord

    @staticmethod
    def start(problem: Problem, r: PerScalar, frame: Frame, steps: ArrayLike) -> "StartState":
        """A start at `r`, or at the nearest search bound."""
        xp = namespace(r)
        r, zero = xp.clip(r, *bounds(frame, False)), xp.zeros_like(r)
        return StartState(
            newton=NewtonState.start(problem, r, steps),
            probes=ErrorProbeState.start(problem, r),
            plateau=PlateauProbeState.start(r),
            stage=zero[0] + Stage.SEARCH,
            polishing=zero[0] != 0,
            pinned=zero,
            best=State.none(r),
            at_search_bound=EndRecord(r, zero, zero, zero, zero[0], zero[0], zero[0] != 0),
        )

    def config(self, known: State) -> NewtonConfig:
        """The settings of the next steps. Only those of the first stage stop at `known`."""
        xp, to_limit = namespace(self), self.stage != Stage.SEARCH
        ignored = to_limit | self.polishing | (known.status > Status.BOUNDARY)
        return NewtonConfig(
            to_limit=to_limit,
            pinned=self.pinned + self.plateau.side,
            polishing=self.polishing,
            probe_offset=xp.where(self.polishing, self.probes.offset[0], FIRST_OFFSET),
            known=xp.where(ignored, np.nan, known.r),
            known_f=known.f,
        )

    @property
    def is_undefined(self) -> Bool[Array, " lanes"]:
        """Whether f was not finite at the start."""
        is_first = (self.stage == Stage.SEARCH) & ~self.polishing
        return is_first & namespace(self).isnan(self.newton.f)
