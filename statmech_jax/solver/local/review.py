"""What a start does once its steps have stopped.

`reading` says what the last evaluation shows, `candidates` what that means for the best state, and
this module what comes next. Within each stage, Newton's steps are followed by one probe of
their state. If that does not settle its error, the state is polished and probed again: see `error`.

| stage    | solves                                 | and is followed by                        |
|----------|----------------------------------------|-------------------------------------------|
| SEARCH   | within the search bounds               | PINNED, if a bound holds a variable       |
| PINNED   | with those at their limit bounds       | RELEASED, if a gradient points back; else |
|          |                                        | MIDWAY, if a free variable may diverge    |
| RELEASED | between the two bounds                 | MIDWAY, likewise                          |
| MIDWAY   | with the held ones between the two     |                                           |

Any of them is followed by INSIDE, which solves further in, if f seems to have no bound.
"""

from dataclasses import replace
from typing import NamedTuple

from jax.typing import ArrayLike

from statmech_jax._jax.arrays import Array, if_any, namespace, select
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, PerLane
from statmech_jax.solver.local.candidates import weigh
from statmech_jax.solver.local.divergence import FINE_MOVE
from statmech_jax.solver.local.ends import COARSE_ULP, Outcome
from statmech_jax.solver.local.error import ErrorProbeState, next_probe
from statmech_jax.solver.local.plateau import PlateauTest
from statmech_jax.solver.local.reading import Reading, read
from statmech_jax.solver.local.records import (
    FIRST_CAP,
    Iterate,
    LaneFlags,
    Mode,
    NewtonInfo,
    NewtonState,
)
from statmech_jax.solver.local.stages import Stage, StartState
from statmech_jax.solver.local.step import PROBE_ULPS
from statmech_jax.solver.local.unbounded import further_inside

POLISH_STEPS, POLISH_CAP = 12, 1e-6  # enough to reach rounding level, and too little to leave
NOISY_STEPS = 25  # where f is all rounding, more steps would only wander
LANDING_STEPS = 4  # from where a linear gradient says that the state is
RELEASE_CAP = 1e6  # there are up to 90 decades between the two bounds
LONG_JUMP = 1e3  # a Newton step from the limit bound that leaves it for good


class Next(NamedTuple):
    """Which starts go on to each stage, and which have finished."""

    pinned: LaneFlags
    released: LaneFlags
    midway: LaneFlags
    inside: LaneFlags
    finished: LaneFlags


def review(
    problem: Problem,
    start: StartState,
    info: NewtonInfo,
    frame: Frame,
    tolerance: ArrayLike,
    steps: ArrayLike,
) -> tuple[StartState, LaneFlags]:
    """Give each start that has stopped its next job. Returns the starts, and which have finished.

    `frame` is that of the accepted positions.
    """
    xp, seen = namespace(start), read(problem, start, info, frame, tolerance)
    outcome = weigh(problem, start, seen, frame, tolerance)
    to, over, plateau = (
        _next_stage(problem, start, seen, frame, outcome),
        seen.is_over,
        seen.plateau,
    )

    is_unsettled = seen.is_probed & ~over
    polishes, probes_on = is_unsettled & ~start.polishing, is_unsettled & start.polishing
    begins_anew = over | plateau.passed
    probes = select(begins_anew, ErrorProbeState.start(problem, start.newton.r), start.probes)
    probes = select(probes_on, seen.probes, probes)
    budget = xp.where(seen.is_noisy, xp.minimum(steps, NOISY_STEPS), steps)
    newton = start.newton
    for chosen, job in (
        (to.pinned | to.midway | plateau.passed, lambda: _restart(start, seen, frame, to, budget)),
        (to.released, lambda: _release(start, seen, outcome, budget)),
        (to.inside, lambda: start.newton.again(further_inside(outcome.best), NOISY_STEPS)),
        (polishes, lambda: _polish(seen.fixed, frame)),
        (
            probes_on | plateau.failed | plateau.state.is_probing,
            lambda: _probe(seen.fixed, frame, probes, plateau),
        ),
    ):
        newton = select(chosen, if_any(chosen, job, newton), newton)

    stage = xp.where(to.midway, Stage.MIDWAY, start.stage + (to.pinned | to.released))
    after = StartState(
        newton=newton,
        probes=probes,
        plateau=replace(plateau.state, probes=xp.where(over, 0, plateau.state.probes)),
        stage=xp.where(to.inside, Stage.INSIDE, stage),
        polishing=(start.polishing | polishes) & ~begins_anew,
        pinned=_next_pins(start, seen.now.info, outcome, to),
        best=outcome.best,
        at_search_bound=select(to.pinned, seen.approach.record, start.at_search_bound),
    )
    return after, to.finished | (newton.mode == Mode.MERGED)


def _next_stage(
    problem: Problem, start: StartState, seen: Reading, frame: Frame, outcome: Outcome
) -> Next:
    """The table at the top of this module."""
    info = seen.now.info
    # Beyond the search bound of a regular end there is only the noise of a flat f.
    is_held = (info.active != 0) & ~(problem.regular_ends[:, None] & (info.active < 0))
    pinned = seen.is_found & (start.stage == Stage.SEARCH) & is_held.any(0)
    # Where steps fail on a coarse end that f still presses against, nothing lies further inside.
    presses = (start.pinned == 0) | ((info.slope * start.pinned < 0) & (frame.ulp > COARSE_ULP))
    is_hopeless = ~start.best.exists & seen.has_failed & presses.all(0)
    released = seen.is_over & (start.stage == Stage.PINNED) & outcome.inward.any(0) & ~is_hopeless
    midway = outcome.may_diverge & ~released
    is_done = seen.is_over & ~pinned & ~released & ~midway
    inside = is_done & outcome.best.is_unbounded & (start.stage != Stage.INSIDE)
    return Next(pinned, released, midway, inside, is_done & ~inside)


def _next_pins(start: StartState, info: NewtonInfo, outcome: Outcome, to: Next) -> Array:
    """The side on which each variable is held in the next stage, whatever its gradient."""
    xp = namespace(start)
    is_let_go = to.released & ((xp.abs(info.slope) > 0) | outcome.inward)
    takes_active = to.pinned | (to.midway & (start.stage == Stage.RELEASED))
    pins = xp.where(takes_active, info.active, xp.where(is_let_go, 0, start.pinned))
    return xp.where(to.inside, outcome.best.end, pins)


def _restart(
    start: StartState, seen: Reading, frame: Frame, to: Next, steps: PerLane
) -> NewtonState:
    """Go on with the held variables at their limit bounds, or midway, or where they are."""
    xp, side, r = namespace(start), seen.now.info.active, start.newton.accepted
    limit = xp.where(side < 0, frame.limit_low, xp.where(side > 0, frame.limit_high, r))
    midway = xp.where(start.plateau.frozen, r, xp.sqrt(r * start.at_search_bound.r))
    return start.newton.again(xp.where(to.pinned, limit, xp.where(to.midway, midway, r)), steps)


def _release(start: StartState, seen: Reading, outcome: Outcome, steps: PerLane) -> NewtonState:
    """Look for a state between the two bounds of the variables that want to go inward."""
    xp, newton, then, info = namespace(start), start.newton, start.at_search_bound, seen.now.info
    _, inward, undetermined, _ = outcome
    # Where the gradient is linear, Newton's step from the end lands on the state if there is one.
    jump = xp.abs(info.slope / info.curvature)
    landing = xp.where(start.pinned < 0, newton.r * (1 + jump), newton.r / (1 + jump))
    lands = (info.curvature > 0) & (jump > LONG_JUMP) & ((landing - then.r) * start.pinned > 0)
    has_stayed = (start.pinned != 0) | (abs(newton.accepted / then.r - 1) < FINE_MOVE)
    direct = then.linear & seen.is_found & (has_stayed & (~inward | lands)).all(0)
    r = xp.where(direct, xp.where(inward, landing, newton.accepted), then.r)
    stays = ((start.pinned != 0) & ~inward) | start.plateau.frozen
    r = xp.where(undetermined, 1, xp.where(stays, newton.accepted, r))
    cap = xp.where(inward & ~undetermined, RELEASE_CAP, FIRST_CAP)
    return newton.again(r, xp.where(direct, LANDING_STEPS, steps), cap)


def _probe(now: Iterate, frame: Frame, probes: ErrorProbeState, test: PlateauTest) -> NewtonState:
    """Evaluate the next probe of either kind. After a test, a start that had failed still has."""
    xp, plateau = namespace(now), test.state
    r = xp.where(plateau.is_probing, plateau.position(now.state), next_probe(now, frame, probes))
    has_failed = test.failed & (plateau.interrupted == Mode.FAILED)
    mode = xp.where(has_failed, Mode.FAILED, xp.full_like(now.state.mode, Mode.PROBING))
    return now.state._replace(r=r, mode=mode)


def _polish(now: Iterate, frame: Frame) -> NewtonState:
    """Take tiny steps, down to rounding level."""
    return now.state.again(now.state.accepted, POLISH_STEPS, POLISH_CAP + PROBE_ULPS * frame.ulp)
