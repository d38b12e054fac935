"""What a start does once its steps have stopped, and how it tells an end from a state beside it.

Steps that stop at a search bound have found the end, or a state closer to it than the bound. The
start then pins those variables at the limit bound, which gives the others their values at the end.
If the gradient there points back inside, it releases them, and a state that it can resolve
replaces the end. One that it cannot resolve is rounding noise.
"""

from dataclasses import replace
from enum import IntEnum

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace, select
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerLane, PerScalar
from statmech_jax.solver.local.error import (
    ALLOWED_ULPS,
    FIRST_OFFSET,
    LEAST_OFFSET,
    ErrorProbeState,
    Flags,
    Verdict,
    judge,
    next_probe,
)
from statmech_jax.solver.local.step import (
    FIRST_CAP,
    NEAR_END,
    PROBE_ULPS,
    Iterate,
    Mode,
    NewtonConfig,
    NewtonInfo,
    NewtonState,
    bounds,
    flat_curvature,
    is_flat_at_end,
)
from statmech_jax.solver.states import SURELY, Constraint, State, status_of

POLISH_STEPS, POLISH_CAP = 12, 1e-6  # enough to reach rounding level, and too little to leave
NOISY_STEPS = 25  # where f is all rounding, more steps would only wander
LANDING_STEPS = 4  # from where a linear gradient says that the state is
RELEASE_CAP = 1e6  # there are up to 90 decades between the two bounds
LEAST_DECAY = 0.02  # f must reach its limit at least as fast as this power of the distance
COARSE_ULP = 1e-7  # at which the limit bound lies only a few decades beyond the search bound
NEARLY_LINEAR, LINEAR = 0.2, 1e-3  # how far `aim` may be from 1 where the gradient vanishes so
LARGEST_AIM = 1e7  # beyond it, a slope that is flat to rounding still outweighs the curvature
FADED = 1e-3  # the share of a force that is left where only the other variables had caused it
MATTERS = 1e-6  # a fall of f, relative to max(1, |f|), that is more than the bound's own distance
LONG_JUMP = 1e3  # a Newton step from the limit bound that leaves it for good
RESOLVED = 0.1  # the largest error of a state that replaces an end
VISIBLE_DISTANCE, VISIBLE_RATIO = 1e-14, 100  # an unresolved state so far from its end is inexact


class Stage(IntEnum):
    """Which bounds a start is working with."""

    SEARCH = 0
    PINNED = 1
    RELEASED = 2


class EndRecord(eqx.Module):
    """How f behaves at the bounds that hold a start.

    Attributes:
        r: The position.
        active: The bounds that hold it there.
        force: The size of the slope, in units of the domain.
        stiffness: The curvature, likewise.
        drop: How far f can still fall between the bounds and the ends.
        linear: Whether the gradient vanishes linearly at those ends.
    """

    r: PerScalar
    active: PerScalar
    force: PerScalar
    stiffness: PerScalar
    drop: PerLane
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
    stage: PerLane
    polishing: Bool[Array, " lanes"]
    pinned: PerScalar
    best: State
    at_search_bound: EndRecord

    @staticmethod
    def start(r: PerScalar, frame: Frame, steps: ArrayLike) -> "StartState":
        """A start at `r`, or at the nearest search bound."""
        xp = namespace(r)
        r, zero = xp.clip(r, *bounds(frame, False)), xp.zeros_like(r)
        return StartState(
            newton=NewtonState.start(r, steps),
            probes=ErrorProbeState.start(r),
            stage=zero[0] + Stage.SEARCH,
            polishing=zero[0] != 0,
            pinned=zero,
            best=State.none(r),
            at_search_bound=EndRecord(r, zero, zero, zero, zero[0], zero[0] != 0),
        )

    def config(self, known: State) -> NewtonConfig:
        """The settings of the next steps. Only those of the first stage stop at `known`."""
        xp, to_limit = namespace(self), self.stage != Stage.SEARCH
        ignored = to_limit | self.polishing | (known.status > Status.BOUNDARY)
        return NewtonConfig(
            to_limit=to_limit,
            pinned=self.pinned,
            polishing=self.polishing,
            probe_offset=xp.where(self.polishing, LEAST_OFFSET, FIRST_OFFSET),
            known=xp.where(ignored, np.nan, known.r),
            known_f=known.f,
        )

    @property
    def is_undefined(self) -> Bool[Array, " lanes"]:
        """Whether f was not finite at the start."""
        return (self.stage == Stage.SEARCH) & ~self.polishing & namespace(self).isnan(self.newton.f)


class _Approach(eqx.Module):
    """How f approaches the ends at which variables are held now.

    Attributes:
        flat: Where the slope is zero to rounding.
        levels_off: Where f has a finite limit, or the variable is not held.
        drop: How far f can still fall.
        aim: Newton's step to the end, over the distance: 1 if the gradient vanishes linearly.
    """

    flat: Flags
    levels_off: Flags
    drop: PerScalar
    aim: PerScalar
    record: EndRecord


def review(
    sense: np.ndarray,
    start: StartState,
    info: NewtonInfo,
    frame: Frame,
    tolerance: ArrayLike,
    steps: ArrayLike,
) -> tuple[StartState, Bool[Array, " lanes"]]:
    """Give each start that has stopped its next job. Returns the starts, and which have finished.

    `frame` is that of the accepted positions.
    """
    xp, newton, old = namespace(start), start.newton, start.best
    now, probed, held = Iterate(newton, info), newton.mode == Mode.PROBED, info.active != 0
    searching, pinned, released = (start.stage == stage for stage in Stage)
    verdict, probes = judge(now, frame, start.polishing, start.probes, tolerance)
    approach = _approach(now, frame, searching)
    new = _state(start, info, frame, verdict, approach)
    admissible = (approach.levels_off | (old.exists & (start.at_search_bound.active != 0))).all(0)
    # Where f falls without limit toward an end that floats cannot approach, the other variables
    # wander in its noise for as long as they may. Only the push against the limit bound matters.
    noisy = searching & ~admissible & (~held | (frame.ulp > COARSE_ULP)).all(0)
    found = probed & (verdict.found | (noisy & xp.isfinite(info.value)))
    over = found | (probed & verdict.refuted) | (newton.mode == Mode.FAILED)

    # The best state so far: at the search bound, then at the limit, then between the two.
    extrapolated = replace(new, f=new.f - (sense[:, None] * approach.drop).sum(0))
    best = select(found & searching & admissible, extrapolated, old)
    limit, inward, adrift = _at_limit(start, info, frame, verdict, approach, new, admissible)
    best = select(found & pinned, limit, best)
    inward, adrift = inward | ((start.pinned != 0) & ~found), adrift & found
    freed = (start.at_search_bound.active != 0) & ~held
    sharp = freed & (new.error < RESOLVED) & ~verdict.critical
    # One that lies a few floats from its end is as sharp as can be, and spoils it for no other.
    at_resolution = (ALLOWED_ULPS * frame.ulp > RESOLVED) & sharp.any(0)
    resolved = ~verdict.rough & (~freed | sharp | at_resolution).all(0)
    inside = found & admissible & freed.any(0) & (resolved | (old.status >= Status.INEXACT))
    best = select(over & released, select(inside, new, _unresolved(start, frame)), best)

    wanders = searching & (newton.mode == Mode.FAILED)
    best = select(wanders, replace(best, r=newton.accepted, f=newton.f), best)

    # The next job.
    pins = found & searching & held.any(0)
    pushed = (start.pinned == 0) | ((info.slope * start.pinned < 0) & (frame.ulp > COARSE_ULP))
    hopeless = ~old.exists & (newton.mode == Mode.FAILED) & pushed.all(0)
    releases = over & pinned & inward.any(0) & ~hopeless
    polishes, goes_on = (probed & ~over & flag for flag in (~start.polishing, start.polishing))
    budget = xp.where(noisy, xp.minimum(steps, NOISY_STEPS), steps)
    jobs = (
        (pins, _pin(now, frame, budget)),
        (releases, _release(start, info, found, inward, adrift, budget)),
        (polishes, _polish(now, frame)),
        (goes_on, _probe(now, frame, probes)),
    )
    for chosen, job in jobs:
        newton = select(chosen, job, newton)
    unpinned = releases & ((xp.abs(info.slope) > 0) | inward)
    earlier = select(polishes, ErrorProbeState.start(now.r), start.probes)
    after = StartState(
        newton=newton,
        probes=select(goes_on, probes, earlier),
        stage=start.stage + (pins | releases),
        polishing=(start.polishing | polishes) & ~over,
        pinned=xp.where(pins, info.active, xp.where(unpinned, 0, start.pinned)),
        best=best,
        at_search_bound=select(pins, approach.record, start.at_search_bound),
    )
    return after, (over & ~pins & ~releases) | (newton.mode == Mode.MERGED)


def _approach(now: Iterate, frame: Frame, searching: Array) -> _Approach:
    xp, info, distance = namespace(now), now.info, frame.end_distance
    side, slope, held = info.active, info.slope, info.active != 0
    # f approaches its limit as the distance to the power of `decay`.
    decay = -side * (info.curvature / slope + 1 - 2 * frame.skew)
    flat = searching & is_flat_at_end(slope, distance, now.state.f)
    levels_off = ~held | (slope == 0) | flat | ((decay > LEAST_DECAY) & (slope * side < 0))
    drop = xp.where(held & ~flat & (slope != 0), xp.abs(slope / decay), 0)
    aim = xp.where(distance < NEAR_END, -side * slope / info.curvature, np.inf)
    record = EndRecord(
        r=now.state.accepted,
        active=side,
        force=xp.abs(slope) / distance,
        stiffness=info.curvature / distance**2,
        drop=drop.sum(0),
        linear=(~held | flat | (xp.abs(aim - 1) < LINEAR)).all(0),
    )
    return _Approach(flat, levels_off, drop, aim, record)


def _state(
    start: StartState, info: NewtonInfo, frame: Frame, verdict: Verdict, approach: _Approach
) -> State:
    """The state at which each start's steps have arrived."""
    xp, held, f, aim = namespace(start), info.active != 0, start.newton.f, approach.aim
    curved = info.curvature > flat_curvature(frame.end_distance, f)
    vanishes = (xp.abs(aim - 1) < NEARLY_LINEAR) | (approach.flat & curved)
    degenerate = (approach.flat & (xp.abs(aim) < LARGEST_AIM)) | ((aim >= 0) & (aim < 1))
    at_bound = xp.where(degenerate, Constraint.CRITICAL, Constraint.ACTIVE)
    at_bound = xp.where(vanishes, Constraint.FREE, at_bound)
    # The gradient at a limit bound may be noise, so what the search bound showed stands.
    earlier = xp.where(start.best.end != 0, start.best.constraint, Constraint.ACTIVE)
    at_bound = xp.where(start.stage == Stage.SEARCH, at_bound, earlier)
    inside = xp.where(verdict.critical, Constraint.CRITICAL, Constraint.FREE)
    state = State(
        r=start.newton.accepted,
        error=xp.where(held, frame.end_distance < NEAR_END, verdict.error),
        end=info.active,
        constraint=xp.where(held, at_bound, inside),
        f=f,
        f_error=verdict.f_error,
        status=f,
    )
    return _with_status(state, verdict)


def _with_status(state: State, verdict: Verdict) -> State:
    critical = (state.constraint == Constraint.CRITICAL).any(0) & ~verdict.rough
    status = status_of((state.end != 0).any(0), verdict.inexact, critical)
    return replace(state, status=status.astype(float))


def _at_limit(
    start: StartState,
    info: NewtonInfo,
    frame: Frame,
    verdict: Verdict,
    approach: _Approach,
    new: State,
    admissible: ArrayLike,
) -> tuple[State, Flags, Flags]:
    """The best state once the pinned stage has found `new`.

    Also returns the variables that want to go back inside, and those of them that f leaves adrift.
    """
    xp, old, then, now = namespace(start), start.best, start.at_search_bound, approach.record
    # At a corner, the push may have come only from the other variables' distance to their ends.
    fades = (start.pinned != 0) & (frame.end_distance < NEAR_END) & (now.force < FADED * then.force)
    steady = xp.abs(now.stiffness - then.stiffness) < then.stiffness / 2
    new = replace(new, constraint=xp.where(fades & steady, Constraint.FREE, new.constraint))
    new = _with_status(new, verdict)
    # Far beyond the search bound f can be all rounding, or fall without limit after all.
    agrees = xp.abs(new.f - old.f) <= 4 * then.drop + SURELY * (old.f_error + new.f_error)
    better = xp.where(old.exists, agrees & (new.status <= old.status), approach.levels_off.all(0))
    limit = replace(new, f_error=new.f_error + xp.fmin(2 * now.drop, then.drop))
    best = select(better & admissible, limit, old)
    # A fall that matters was only extrapolated, so it must show above the rounding at the limit.
    unconfirmed = (new.f_error > then.drop) & (then.drop > MATTERS * xp.maximum(1, xp.abs(old.f)))

    adrift = fades & (now.stiffness <= 0) & (then.stiffness <= 0)
    best = replace(
        best,
        error=xp.where(adrift, 1 / frame.end_distance, best.error),
        status=xp.where(
            adrift.any(0) | unconfirmed, xp.maximum(best.status, Status.INEXACT), best.status
        ),
    )
    inward = info.slope * start.pinned > 0
    runs_away = (~approach.levels_off & (info.slope * info.active < 0)).any(0) & ~agrees
    repels = (inward & (xp.abs(info.slope) > then.drop + SURELY * old.f_error)).any(0)
    return select(runs_away | repels, State.none(new.r), best), inward | adrift, adrift


def _unresolved(start: StartState, frame: Frame) -> State:
    """The end, with an error that reaches to where the released steps stopped."""
    xp, end, r = namespace(start), start.best, start.newton.accepted
    apart = xp.where(end.end < 0, r / end.r, end.r / r)
    is_finite = (end.end != 0) & (end.error > 0)
    visible = (frame.end_distance > VISIBLE_DISTANCE) & (apart > VISIBLE_RATIO)
    visible &= is_finite & (end.constraint == Constraint.ACTIVE)
    unsure = end.exists & (end.status != Status.CRITICAL) & visible.any(0)
    return replace(
        end,
        error=xp.where(is_finite, xp.maximum(2 * apart, end.error), end.error),
        status=xp.where(unsure, Status.INEXACT, end.status),
    )


def _pin(now: Iterate, frame: Frame, steps: PerLane) -> NewtonState:
    """Go on with the held variables at their limit bounds."""
    xp, side = namespace(now), now.info.active
    r = xp.where(
        side < 0, frame.limit_low, xp.where(side > 0, frame.limit_high, now.state.accepted)
    )
    return NewtonState.start(r, steps)


def _release(
    start: StartState, info: NewtonInfo, found: Array, inward: Flags, adrift: Flags, steps: PerLane
) -> NewtonState:
    """Look for a state between the two bounds of the `inward` variables."""
    xp, newton, then = namespace(start), start.newton, start.at_search_bound
    # Where the gradient is linear, Newton's step from the end lands on the state if there is one.
    jump = xp.abs(info.slope / info.curvature)
    landing = xp.where(start.pinned < 0, newton.r * (1 + jump), newton.r / (1 + jump))
    lands = (info.curvature > 0) & (jump > LONG_JUMP) & ((landing - then.r) * start.pinned > 0)
    direct = then.linear & found & (~inward | lands).all(0)
    r = xp.where(direct, xp.where(inward, landing, newton.accepted), then.r)
    r = xp.where(adrift, 1, xp.where((start.pinned != 0) & ~inward, newton.accepted, r))
    cap = xp.where(inward & ~adrift, RELEASE_CAP, FIRST_CAP)
    return NewtonState.start(r, xp.where(direct, LANDING_STEPS, steps), cap)


def _probe(now: Iterate, frame: Frame, evidence: ErrorProbeState) -> NewtonState:
    """Evaluate the next probe."""
    mode = namespace(now.r).full_like(now.state.mode, Mode.PROBING)
    return now.state._replace(r=next_probe(now, frame, evidence), mode=mode)


def _polish(now: Iterate, frame: Frame) -> NewtonState:
    """Take tiny steps, down to rounding level. A held variable remembers where it was heading."""
    state = NewtonState.start(now.state.accepted, POLISH_STEPS, POLISH_CAP + PROBE_ULPS * frame.ulp)
    return state._replace(taken=namespace(now).where(now.info.active != 0, now.state.taken, 0))
