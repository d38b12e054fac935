"""What a start does once its steps have stopped: probe, polish, look at an end, or finish."""

from dataclasses import replace
from functools import partial

from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, if_any, namespace, select
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerLane, has_infinite_end
from statmech_jax.solver.factors import in_matrices, tolerance_of_scalars
from statmech_jax.solver.local.drag import FINE_MOVE
from statmech_jax.solver.local.ends import (
    COARSE_ULP,
    Approach,
    approach_of,
    best_at_limit,
    beyond_limit,
    state_of,
    unresolved,
)
from statmech_jax.solver.local.error import (
    ALLOWED_ULPS,
    ErrorProbeState,
    judge,
    next_probe,
)
from statmech_jax.solver.local.plateau import PlateauProbeState, stalled, try_plateau
from statmech_jax.solver.local.records import (
    FIRST_CAP,
    Flags,
    Iterate,
    Mode,
    NewtonInfo,
    NewtonState,
)
from statmech_jax.solver.local.stages import Stage, StartState
from statmech_jax.solver.local.step import PROBE_ULPS
from statmech_jax.solver.local.unbounded import confirmed, further_inside, running_away, suspect
from statmech_jax.solver.states import RESOLVED, State

POLISH_STEPS, POLISH_CAP = 12, 1e-6  # enough to reach rounding level, and too little to leave
NOISY_STEPS = 25  # where f is all rounding, more steps would only wander
LANDING_STEPS = 4  # from where a linear gradient says that the state is
RELEASE_CAP = 1e6  # there are up to 90 decades between the two bounds
LONG_JUMP = 1e3  # a Newton step from the limit bound that leaves it for good


def review(
    problem: Problem,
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
    plateau, freezes, resumes = _try_plateaus(problem, start, info, frame)
    # A trial interrupts all else. A frozen variable needs no probe, but no bound holds it either.
    is_due = ~plateau.is_probing & ~start.plateau.is_probing
    probed, failed = (is_due & (newton.mode == mode) for mode in (Mode.PROBED, Mode.FAILED))
    info = info._replace(active=xp.where(start.plateau.side != 0, 0, info.active))
    now, held = Iterate(newton, info._replace(active=info.active + plateau.side)), info.active != 0
    searching, pinned, released, midway, confirming = (start.stage == stage for stage in Stage)
    allowed = tolerance_of_scalars(problem, frame, tolerance)
    is_far_out = frame.is_far_out(newton.accepted)
    verdict, probes = judge(now, frame, start.polishing, start.probes, allowed, problem.resolution)
    is_hidden = start.plateau.drop > tolerance * xp.maximum(1, xp.abs(newton.f))
    # A curvature that vanishes only within a few floats of an end is a saturated tanh's.
    saturated = ~searching & (frame.ulp > COARSE_ULP).any(0) & (old.status != Status.CRITICAL)
    inexact = verdict.inexact | is_hidden
    critical = verdict.critical & ~saturated
    if not problem.sense.all():
        # Far out, an equation that no probe feels may just have faded on its way to infinity.
        is_faint = is_far_out & (verdict.error > RESOLVED)
        critical &= ~(is_faint & (problem.sense == 0)[:, None]).any(0)
    verdict = replace(verdict, inexact=inexact, critical=critical)
    approach = approach_of(problem, Iterate(newton, info), frame, searching)
    new = state_of(problem, start, info, frame, verdict, approach)
    admissible = (approach.levels_off | (old.exists & (start.at_search_bound.active != 0))).all(0)
    # Where f falls without limit toward an end that floats cannot approach, the other variables
    # wander in its noise for as long as they may. Only the push against the limit bound matters.
    noisy = searching & ~admissible & (~held | (frame.ulp > COARSE_ULP)).all(0)
    found = probed & (verdict.found | ((noisy | confirming) & xp.isfinite(info.value)))
    over = found | (probed & verdict.refuted) | failed

    # The best state so far: at the search bound, then at the limit, then between the two.
    best = select(found & searching & admissible, replace(new, f=approach.record.f), old)
    at_limit = partial(
        best_at_limit, problem, start, info, frame, verdict, approach, new, admissible
    )
    limit, inward, adrift, drags = if_any(pinned, at_limit, (best, held, held, pinned))
    best = select(found & pinned, limit, best)
    inward, adrift = inward | ((start.pinned != 0) & ~found), adrift & found
    freed = (start.at_search_bound.active != 0) & ~held
    sharp = freed & (new.error < RESOLVED) & ~verdict.critical
    # One that lies a few floats from its end is as sharp as can be, and spoils it for no other.
    at_resolution = (ALLOWED_ULPS * frame.ulp > RESOLVED) & sharp.any(0)
    resolved = ~verdict.rough & (~freed | sharp | at_resolution).all(0)
    is_gain = xp.where(
        old.is_unbounded, new.status <= Status.BOUNDARY, old.status >= Status.INEXACT
    )
    inside = found & admissible & freed.any(0) & (resolved | is_gain)
    end = unresolved(problem, start, info, frame)
    best = select(over & released, select(inside, new, end), best)
    beyond = partial(beyond_limit, problem, start, frame, approach, found, tolerance)
    best = select(over & midway, if_any(len(held) > 1 and midway, beyond, best), best)

    wanders = searching & failed
    best = select(wanders, replace(best, r=newton.accepted, f=newton.f), best)
    if problem.is_equations:  # an iteration that has run away is left where it was last seen
        best = select(pinned & ~best.exists, replace(best, r=start.at_search_bound.r), best)
    best = _with_unbounded(problem, start, Iterate(newton, info), frame, approach, best, over)

    # The next job.
    # Beyond the search bound of a regular end there is only the noise of a flat f.
    pins = found & searching & (held & ~(problem.regular_ends[:, None] & (info.active < 0))).any(0)
    pushed = (start.pinned == 0) | ((info.slope * start.pinned < 0) & (frame.ulp > COARSE_ULP))
    hopeless = ~old.exists & failed & pushed.all(0)
    releases = over & pinned & inward.any(0) & ~hopeless
    # One that had reached its own search bound shows only now that it follows a held one.
    lagged = released & inside & held.any(0) & (freed & is_far_out).any(0)
    returns = found & (len(held) > 1 and (pinned & drags) | lagged) & ~releases
    is_done = over & ~pins & ~releases & ~returns
    confirms = is_done & best.is_unbounded & ~confirming
    polishes, goes_on = (probed & ~over & flag for flag in (~start.polishing, start.polishing))
    budget = xp.where(noisy, xp.minimum(steps, NOISY_STEPS), steps)
    earlier = select(over | freezes, ErrorProbeState.start(problem, now.r), start.probes)
    probes = select(goes_on, probes, earlier)
    probes_again = goes_on | resumes | plateau.is_probing
    jobs = (
        (pins | returns | freezes, lambda: _restart(start, info, frame, pins, returns, budget)),
        (releases, lambda: _release(start, info, found, inward, adrift, budget)),
        (confirms, lambda: start.newton.again(further_inside(best), NOISY_STEPS)),
        (polishes, lambda: _polish(now, frame)),
        (probes_again, lambda: _probe(now, frame, probes, plateau, resumes)),
    )
    for chosen, job in jobs:
        newton = select(chosen, if_any(chosen, job, newton), newton)
    unpinned = releases & ((xp.abs(info.slope) > 0) | inward)
    holds = xp.where(pins | (returns & released), info.active, xp.where(unpinned, 0, start.pinned))
    stage = xp.where(returns, Stage.MIDWAY, start.stage + (pins | releases))
    after = StartState(
        newton=newton,
        probes=probes,
        plateau=replace(plateau, probes=xp.where(over, 0, plateau.probes)),
        stage=xp.where(confirms, Stage.INSIDE, stage),
        polishing=(start.polishing | polishes) & ~over & ~freezes,
        pinned=xp.where(confirms, best.end, holds),
        best=best,
        at_search_bound=select(pins, approach.record, start.at_search_bound),
    )
    return after, (is_done & ~confirms) | (newton.mode == Mode.MERGED)


def _with_unbounded(
    problem: Problem,
    start: StartState,
    now: Iterate,
    frame: Frame,
    approach: Approach,
    best: State,
    over: Array,
) -> State:
    """`best`, or a suspect from the search bound, until a state beyond it or its check."""
    if not problem.sense.any():
        return best
    old, falls = start.best, running_away(problem, now, frame, approach)
    best = select(old.is_unbounded & ~best.exists, old, best)
    best = select(over & (start.stage == Stage.SEARCH) & falls.any(0), suspect(now, falls), best)
    is_checked = over & (start.stage == Stage.INSIDE)
    checked = partial(confirmed, problem, old, now, frame, falls, start.plateau.side)
    return select(is_checked, if_any(is_checked, checked, best), best)


def _try_plateaus(
    problem: Problem, start: StartState, info: NewtonInfo, frame: Frame
) -> tuple[PlateauProbeState, Bool[Array, " lanes"], Bool[Array, " lanes"]]:
    """`try_plateau`, for the models and the starts that may need it."""
    now, before, none = Iterate(start.newton, info), start.plateau, start.polishing & False
    is_unclear = start.polishing | (now.state.mode == Mode.FAILED) | before.is_probing
    suspects = lambda: (
        stalled(now, frame, start.probes) & ~start.is_undefined & ~in_matrices(problem)
    )
    trial = lambda: try_plateau(before, now, frame, suspects())
    may_end = has_infinite_end(problem) and problem.sense.any()
    return if_any(may_end and is_unclear, trial, (before, none, none))


def _restart(
    start: StartState, info: NewtonInfo, frame: Frame, pins: Array, returns: Array, steps: PerLane
) -> NewtonState:
    """Go on with the held variables at their limit bounds, or midway, or where they are."""
    xp, side, r = namespace(start), info.active, start.newton.accepted
    limit = xp.where(side < 0, frame.limit_low, xp.where(side > 0, frame.limit_high, r))
    midway = xp.where(start.plateau.frozen, r, xp.sqrt(r * start.at_search_bound.r))
    return start.newton.again(xp.where(pins, limit, xp.where(returns, midway, r)), steps)


def _release(
    start: StartState, info: NewtonInfo, found: Array, inward: Flags, adrift: Flags, steps: PerLane
) -> NewtonState:
    """Look for a state between the two bounds of the `inward` variables."""
    xp, newton, then = namespace(start), start.newton, start.at_search_bound
    # Where the gradient is linear, Newton's step from the end lands on the state if there is one.
    jump = xp.abs(info.slope / info.curvature)
    landing = xp.where(start.pinned < 0, newton.r * (1 + jump), newton.r / (1 + jump))
    lands = (info.curvature > 0) & (jump > LONG_JUMP) & ((landing - then.r) * start.pinned > 0)
    has_stayed = (start.pinned != 0) | (abs(newton.accepted / then.r - 1) < FINE_MOVE)
    direct = then.linear & found & (has_stayed & (~inward | lands)).all(0)
    r = xp.where(direct, xp.where(inward, landing, newton.accepted), then.r)
    stays = ((start.pinned != 0) & ~inward) | start.plateau.frozen
    r = xp.where(adrift, 1, xp.where(stays, newton.accepted, r))
    cap = xp.where(inward & ~adrift, RELEASE_CAP, FIRST_CAP)
    return newton.again(r, xp.where(direct, LANDING_STEPS, steps), cap)


def _probe(
    now: Iterate,
    frame: Frame,
    evidence: ErrorProbeState,
    plateau: PlateauProbeState,
    resumes: Array,
) -> NewtonState:
    """Evaluate the next probe of either kind. After a trial, a start that had failed still has."""
    xp = namespace(now)
    r = xp.where(plateau.is_probing, plateau.position(now.state), next_probe(now, frame, evidence))
    has_failed = resumes & (plateau.interrupted == Mode.FAILED)
    mode = xp.where(has_failed, Mode.FAILED, xp.full_like(now.state.mode, Mode.PROBING))
    return now.state._replace(r=r, mode=mode)


def _polish(now: Iterate, frame: Frame) -> NewtonState:
    """Take tiny steps, down to rounding level. A held variable remembers where it was heading."""
    state = now.state.again(now.state.accepted, POLISH_STEPS, POLISH_CAP + PROBE_ULPS * frame.ulp)
    return state._replace(taken=namespace(now).where(now.info.active != 0, now.state.taken, 0))
