"""Newton's method on all the equations at once, with no sign forced.

The nested step lets each inner variable solve its own equation. That fails where the equation
hardly depends on it: for a Lagrange multiplier, a stiff penalty, or a conjugate field whose tanh
is saturated. The equations together still determine it well. This step finds stationary points
of any kind, so their curvature is checked afterwards.
"""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace, select
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerLane, PerScalar, on_bound, stretched, to_stretch
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.error import ALLOWED_ULPS, SINGLE_ERROR, TERM_NOISE
from statmech_jax.solver.local.iteration import is_attracting
from statmech_jax.solver.local.nested import NEAR_END
from statmech_jax.solver.local.pivoted import (
    Square,
    as_square,
    free_block,
    has_declared_curvature,
    solve_pivoted,
)
from statmech_jax.solver.local.records import FIRST_CAP, Flags, LaneFlags
from statmech_jax.solver.local.roots import PAST_END
from statmech_jax.solver.local.step import CONVERGED, PROBE_ULPS
from statmech_jax.solver.states import Constraint, State, status_of

PROBES, OFFSET = 5, 1e-9  # Newton's step from each must lead back, and how well gives the error
FAR_OFFSET, FAR_MISS = 1e-5, 1e-6  # of the first probe, which misses by more if a curvature is zero
INWARD = 4  # the factor by which that probe takes a variable away from its end
BESIDE_END = 1e-6  # an `end_distance` within which a variable may leap to the end, and back
# A step past an end, as a share of the domain, that rounding explains, and one that the others'
# steps may explain while they are still long.
NEGLIGIBLE, PASSING = 16 * EPS, 1e-8
TRACE = 1e-9  # a curvature, over the couplings, that only decides what they leave open
GIVEN_UP = -1


class JointState(NamedTuple):
    """What changes from step to step.

    Attributes:
        r: The position to evaluate.
        accepted: The last good position. While a lane probes, it is the state.
        held: -1 or +1 where a variable is held at an end.
        probes: How many probes have been set, or `GIVEN_UP`.
        miss: By how much they have missed the state.
        f: The free energy of the state.
        hessian: Its Hessian among the free variables, with the declared sense for the others.
    """

    r: PerScalar
    accepted: PerScalar
    held: PerScalar
    steps_left: PerLane
    probes: PerLane
    miss: PerScalar
    f: PerLane
    hessian: Square

    @staticmethod
    def start(r: PerScalar, held: PerScalar, steps: ArrayLike) -> "JointState":
        """The state before the first step. A lane whose position is NaN takes none."""
        xp = namespace(r)
        zero = xp.zeros_like(r)
        return JointState(
            r=r,
            accepted=r,
            held=held,
            steps_left=zero[0] + steps,
            probes=xp.where(xp.isnan(r[0]), GIVEN_UP, zero[0]),
            miss=zero,
            f=zero[0] + np.nan,
            hessian=zero + zero[:, None],
        )

    @property
    def is_busy(self) -> Bool[Array, " lanes"]:
        """Which lanes need another evaluation."""
        return (self.probes != GIVEN_UP) & (self.probes <= PROBES)

    def found(
        self, problem: Problem, frame: Frame, tolerance: ArrayLike
    ) -> tuple[State, Bool[Array, " lanes"]]:
        """The stationary point of each lane, and whether it is stable."""
        xp, end = namespace(self), _on_limit(self.accepted, frame)
        error = xp.maximum(SINGLE_ERROR * self.miss, 2 * frame.ulp)
        inexact = (end == 0) & (self.miss > tolerance / SINGLE_ERROR + ALLOWED_ULPS * frame.ulp)
        status = status_of((end != 0).any(0), inexact.any(0), False)
        terms = xp.where((self.held == 0)[:, None], xp.abs(self.hessian), 0).sum((0, 1))
        state = State(
            r=self.accepted,
            error=xp.where(end == 0, error, frame.end_distance < NEAR_END),
            end=end,
            constraint=xp.where(self.held == 0, Constraint.FREE, Constraint.ACTIVE).astype(float),
            f=self.f,
            f_error=4 * EPS * xp.abs(self.f) + TERM_NOISE * terms,
            status=xp.where(self.probes > PROBES, status, Status.FAILED).astype(float),
        )
        if problem.is_equations:
            return state, is_attracting(self.hessian)
        # In v, a coupling to a variable beside its end would drown in the rounding of the rest.
        in_domain = self.hessian / frame.end_distance / frame.end_distance[:, None]
        return state, has_declared_curvature(problem.sense, in_domain)


class _Proposal(NamedTuple):
    """Newton's step with an active set.

    Attributes:
        moved: Where it leads.
        held: The active set there.
        converged: Whether the step is negligible, and the set has not changed.
        is_past: Where a variable's own equation has its root beyond an end.
    """

    moved: PerScalar
    held: PerScalar
    converged: LaneFlags
    is_finite: LaneFlags
    is_past: Flags


def joint_step(
    sense: np.ndarray, now: JointState, leaps: Array, frame: Frame, expansion: Expansion
) -> JointState:
    """Move the lanes that step, and read the probes of the others.

    In a lane that `leaps`, a variable beside its end may go all the way there in one step.
    """
    xp, free, stepping = namespace(now), now.held == 0, now.probes == 0
    hessian = free_block(free, expansion.hessian, np.where(sense, sense, 1))
    new = _propose(sense, now, leaps, frame, expansion._replace(hessian=hessian))
    accepted = xp.where(stepping & new.is_finite, new.moved, now.accepted)
    probes = now.probes + (new.converged | ~stepping)

    hopeless = (stepping & ~new.converged & (now.steps_left <= 1)) | ~new.is_finite
    # No end holds a variable that only an equation determines.
    hopeless |= (new.is_past & (sense[:, None] == 0)).any(0)
    if not sense.any():  # so far out, the iteration itself finds any fixed point
        is_beyond = (new.moved < frame.search_low) | (new.moved > frame.search_high)
        hopeless |= (is_beyond & frame.is_far_out(new.moved)).any(0)
    miss = xp.where(_on_limit(accepted, frame) == 0, xp.abs(new.moved / accepted - 1), 0)
    # Beside an end a variable may be the exponential of another, and far from linear in it.
    is_off = (miss > FAR_MISS + ALLOWED_ULPS * frame.ulp) & (frame.end_distance > BESIDE_END)
    hopeless |= (now.probes == 1) & is_off.any(0)
    after = JointState(
        r=xp.where(probes > 0, _probe(probes, accepted, free, frame), accepted),
        accepted=accepted,
        held=new.held,
        steps_left=now.steps_left - 1,
        probes=xp.where(hopeless, GIVEN_UP, probes),
        miss=xp.where(now.probes > 1, xp.maximum(now.miss, miss), 0),
        f=xp.where(stepping, expansion.f, now.f),
        hessian=xp.where(stepping, hessian, now.hessian),
    )
    return select(now.is_busy, after, now)


def _propose(
    sense: np.ndarray, now: JointState, leaps: Array, frame: Frame, expansion: Expansion
) -> _Proposal:
    """A variable is held once a step takes it past an end, and released if f then points inward."""
    xp, free, stepping = namespace(now), now.held == 0, now.probes == 0
    gradient, may_block = xp.asarray(expansion.gradient), ~leaps & (sense[:, None] != 0)
    force, hessian = xp.where(free, gradient, 0), as_square(expansion.hessian)
    step, blocked = _step_to_first_end(sense, hessian, force, frame, may_block)
    is_finite, blocks = xp.isfinite(expansion.f) & xp.isfinite(step).all(0), blocked & stepping

    # A variable that rounding alone takes past its end stays there, but its equation still counts.
    side = _on_limit(now.r, frame)
    past = free & (step * side > 0)
    small = (past | (xp.abs(step) < CONVERGED + PROBE_ULPS * frame.ulp)).all(0)
    allowed = xp.where(small, NEGLIGIBLE + PROBE_ULPS * frame.ulp * frame.end_distance, PASSING)
    stopped = past & stepping & (xp.abs(step) * frame.end_distance > allowed)

    cap = xp.maximum(FIRST_CAP, xp.where(may_block, 0, BESIDE_END / frame.end_distance))
    moved = stretched(now.r, to_stretch(step, frame.skew, cap))
    moved = xp.where(stopped.any(0), now.r, xp.clip(moved, frame.limit_low, frame.limit_high))
    moved = xp.where(blocks, xp.where(step < 0, frame.limit_low, frame.limit_high), moved)
    stopped, side = stopped | blocks, xp.where(blocked, xp.sign(step), side)
    released = stepping & small & (sense[:, None] * gradient * now.held > 0)
    converged = stepping & is_finite & small & ~(stopped | released).any(0)
    return _Proposal(
        moved=moved,
        held=xp.where(stopped, side, xp.where(released, 0, now.held)),
        converged=converged,
        is_finite=is_finite,
        is_past=stopped | (past & converged & (xp.abs(step) > PAST_END)),
    )


def _probe(number: PerLane, r: PerScalar, free: Flags, frame: Frame) -> PerScalar:
    """A perturbation of the state at `r`. The first is far; the others differ in their signs."""
    xp, is_odd = namespace(r), (np.arange(len(r)) % 2 == 1)[:, None]
    sign = xp.where((number % 2 == 0) ^ (is_odd & (number > 2)), -1, 1)
    offset = xp.where(number == 1, FAR_OFFSET, OFFSET * (1 + number / PROBES))
    offset = sign * xp.maximum(offset, PROBE_ULPS * frame.ulp)
    # The others must not depend on how close to its end a free variable happens to stop.
    end = _on_limit(r, frame)
    inward = xp.where(free & (number == 1), xp.where(end < 0, INWARD, 1 / INWARD), 1)
    return r * xp.where(end == 0, 1 + offset, inward)


def _step_to_first_end(
    sense: np.ndarray, hessian: Square, gradient: PerScalar, frame: Frame, wanted: Array
) -> tuple[PerScalar, Bool[Array, "scalars lanes"]]:
    """Newton's step, cut short where it takes the multiplier of an inequality to its end.

    Such a multiplier has an end and no curvature. With more of them than can be active, the Hessian
    is singular, and a trace of curvature turns the step along the direction that is left open.
    """
    xp, identity = namespace(hessian, gradient), np.eye(len(gradient))[..., None]
    is_linear = wanted & ((hessian * identity).sum(1) == 0)
    is_multiplier = is_linear & (frame.has_finite_end(-1) | frame.has_finite_end(1))
    trace = TRACE * sense[:, None] * xp.abs(hessian).max(1) * frame.end_distance
    step = solve_pivoted(hessian + identity * xp.where(is_multiplier, trace, 0), -gradient)
    reach = xp.abs(step) * xp.where(step > 0, frame.skew, 1 - frame.skew)  # 1 at the end
    reach = xp.where(is_multiplier & frame.has_finite_end(step), reach, 0)
    farthest = xp.maximum(reach.max(0), 1)
    return step / farthest, reach == farthest


def _on_limit(r: PerScalar, frame: Frame) -> PerScalar:
    """-1 or +1 where a variable lies on a limit bound."""
    return on_bound(r, frame.limit_low, frame.limit_high)
