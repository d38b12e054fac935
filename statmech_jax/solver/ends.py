"""What a lane does after each walk, and how it tells an end of a domain from a state beside it.

A walk that stops at a shallow wall has found the end, or a state closer to it than the wall. The
lane then pins those variables at the deep wall, which gives the others their values at the end.
If the gradient there points back inside, it releases them, and a state that it can resolve
replaces the end. One that it cannot resolve is rounding noise.
"""

from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from statmech_jax.core.solution import Status
from statmech_jax.solver import accuracy
from statmech_jax.solver.accuracy import Doubt, Verdict
from statmech_jax.solver.chart import Frame
from statmech_jax.solver.newton import (
    CAP,
    Mode,
    Orders,
    Reading,
    Walk,
    begin,
    is_faint,
    weak_curvature,
)
from statmech_jax.solver.states import Hold, State, either, nothing

POLISH_STEPS, BRIEF_STEPS = 12, 25
COARSE = 1e-7  # a grain at which the deep wall lies only a few decades beyond the shallow one


class Stage(IntEnum):
    """Which walk a lane is on."""

    SHALLOW = 0
    PINNED = 1
    RELEASED = 2


class Lane(NamedTuple):
    """Everything about one start.

    Attributes:
        state: What it has found so far.
        anchor: Where the shallow walk ended.
        sides: The walls that held it there.
        force: The slope at those walls, in units of the domain.
        stiffness: The pivot, likewise.
        drop: How far f can still fall between those walls and the ends.
        linear: Whether the gradient vanished linearly at those ends.
    """

    walk: Walk
    doubt: Doubt
    stage: Array
    polishing: Array
    pinned: Array
    state: State
    anchor: Array
    sides: Array
    force: Array
    stiffness: Array
    drop: Array
    linear: Array

    def orders(self, known: State | None = None) -> Orders:
        """The settings of the present walk. Only the first one stops at the state `known`."""
        deep = self.stage != Stage.SHALLOW
        offset = jnp.where(self.polishing, accuracy.LEAST_OFFSET, accuracy.FIRST_OFFSET)
        known = known or nothing(self.pinned)
        r = jnp.where(deep | self.polishing | (known.status > Status.BOUNDARY), jnp.nan, known.r)
        return Orders(deep, self.pinned, self.polishing, offset, r, known.f)

    @property
    def is_stillborn(self) -> Array:
        """Whether f was not finite at the start."""
        return (self.stage == Stage.SHALLOW) & ~self.polishing & jnp.isnan(self.walk.energy)


def launch(r: Array, steps: Array) -> Lane:
    """A lane that starts at `r`."""
    zero, lanes = jnp.zeros_like(r), jnp.zeros(r.shape[1:])
    doubt, never = accuracy.no_doubt(r), lanes != 0
    return Lane(
        begin(r, steps), doubt, lanes, never, zero, nothing(r), r, zero, zero, zero, lanes, never
    )


def review(
    lane: Lane, reading: Reading, frame: Frame, sense: ArrayLike, tolerance: Array, steps: Array
) -> tuple[Lane, Array]:
    """Give each waiting lane its next job. Returns the lanes, and which of them have finished."""
    walk, waiting = lane.walk, lane.walk.mode == Mode.WAIT
    verdict, doubt, probe = accuracy.judge(
        walk, reading, frame, lane.polishing, lane.doubt, tolerance
    )
    shallow, pinned, released = (lane.stage == stage for stage in Stage)
    side, slope, held = reading.side, reading.slope, reading.side != 0

    # f approaches its limit as the distance to the power of `decay`.
    decay = -side * (reading.pivot / slope + 1 - 2 * frame.tilt)
    faint = shallow & is_faint(slope, frame.depth, walk.energy)
    levels_off = (slope == 0) | faint | ((decay > 0.02) & (slope * side < 0))
    drop = jnp.where(held & ~faint & (slope != 0), jnp.abs(slope / decay), 0)
    # Newton's step to the end, over the distance: 1 if the gradient vanishes there linearly.
    aim = jnp.where(frame.depth < 1e-3, -side * slope / reading.pivot, jnp.inf)
    new = _state(lane, reading, frame, verdict, aim, faint, tolerance)

    old, known = lane.state, lane.state.exists
    admissible = jnp.all(~held | levels_off | (known & (lane.sides != 0)), 0)
    extrapolated = new._replace(f=new.f - jnp.sum(sense * drop, 0))
    # Where f falls without limit toward an end that floats cannot approach, the other variables
    # wander in its noise for as long as they may. Only the push against the deep wall matters.
    noisy = shallow & ~admissible & jnp.all(~held | (frame.grain > COARSE), 0)
    found = waiting & (verdict.found | (noisy & jnp.isfinite(reading.value)))
    over = found | (waiting & verdict.refuted) | (walk.mode == Mode.LOST)
    state = either(found & shallow & admissible, extrapolated, old)

    # Far beyond the shallow wall f can be all rounding, or fall without limit after all.
    agrees = jnp.abs(new.f - old.f) <= 4 * lane.drop + 1e3 * (old.blur + new.blur)
    runs_away = jnp.any(held & ~levels_off & (slope * side < 0), 0) & ~agrees
    # At a corner, the push may have come only from the other variables' distance to their ends.
    force, stiffness = jnp.abs(slope) / frame.depth, reading.pivot / frame.depth**2
    fades = pinned & (lane.pinned != 0) & (frame.depth < 1e-3) & (force < 1e-3 * lane.force)
    steady = jnp.abs(stiffness - lane.stiffness) < lane.stiffness / 2
    new = _with_hold(new, jnp.where(fades & steady, Hold.FREE, new.hold), verdict, frame, tolerance)
    better = jnp.where(known, agrees & (new.status <= old.status), jnp.all(~held | levels_off, 0))
    limit = new._replace(blur=new.blur + jnp.fmin(2 * drop.sum(0), lane.drop))
    state = either(found & pinned & admissible & better, limit, state)
    adrift = found & fades & (stiffness <= 0) & (lane.stiffness <= 0)
    unknown = state._replace(
        error=jnp.where(adrift, 1 / frame.depth, state.error),
        status=jnp.maximum(state.status, Status.INEXACT),
    )
    state = either(jnp.any(adrift, 0), unknown, state)
    inward = (lane.pinned != 0) & (~found | (slope * lane.pinned > 0))
    repels = jnp.any(inward & (jnp.abs(slope) > lane.drop + 1e3 * old.blur), 0)
    state = either(found & pinned & (runs_away | repels), nothing(walk.r), state)

    inward |= adrift

    left_wall = (lane.sides != 0) & ~held
    resolved = ~verdict.rough & jnp.all(~left_wall | ((new.error < 0.1) & ~verdict.critical), 0)
    inside = (
        found & admissible & jnp.any(left_wall, 0) & (resolved | (old.status >= Status.INEXACT))
    )
    state = either(over & released, either(inside, new, _unresolved(lane, frame)), state)

    dives = found & shallow & jnp.any(held, 0)
    pushed = (lane.pinned == 0) | ((slope * lane.pinned < 0) & (frame.grain > COARSE))
    hopeless = ~known & (walk.mode == Mode.LOST) & jnp.all(pushed, 0)
    releases = over & pinned & jnp.any(inward, 0) & ~hopeless
    # Where the gradient is linear, Newton's step from the end lands on the state if there is one.
    jump = jnp.abs(slope / reading.pivot)
    direct = lane.linear & found & jnp.all(~inward | (reading.pivot > 0) & (jump > 1e3), 0)
    landing = jnp.where(lane.pinned < 0, walk.r * (1 + jump), walk.r / (1 + jump))
    direct &= jnp.all(~inward | ((landing - lane.anchor) * lane.pinned > 0), 0)
    back = jnp.where(direct, jnp.where(inward, landing, walk.last), lane.anchor)
    back = jnp.where((lane.pinned != 0) & ~inward, walk.last, back)
    back = jnp.where(adrift, 1, back)
    deep = jnp.where(side < 0, frame.deep_low, jnp.where(side > 0, frame.deep_high, walk.last))

    polishes = waiting & ~over & ~lane.polishing
    budget = jnp.where(noisy, jnp.minimum(steps, BRIEF_STEPS), steps)
    again = begin(
        jnp.where(dives, deep, jnp.where(releases, back, walk.last)),
        jnp.where(polishes, POLISH_STEPS, jnp.where(releases & direct, 4, budget)),
        jnp.where(
            polishes, 1e-6 + 4 * frame.grain, jnp.where(releases & inward & ~adrift, 1e6, CAP)
        ),
    )
    again = again._replace(taken=jnp.where(polishes & held, walk.taken, 0))
    probing = waiting & ~over & lane.polishing
    look = walk._replace(r=probe, mode=jnp.full_like(walk.mode, Mode.LOOK))
    after = Lane(
        walk=either(dives | releases | polishes, again, either(probing, look, walk)),
        doubt=either(probing, doubt, either(polishes, accuracy.no_doubt(walk.r), lane.doubt)),
        stage=lane.stage + (dives | releases),
        polishing=(lane.polishing | polishes) & ~over,
        pinned=jnp.where(
            dives,
            side,
            jnp.where(releases & (jnp.abs(slope) > 0) | releases & inward, 0, lane.pinned),
        ),
        state=state,
        anchor=jnp.where(dives, walk.last, lane.anchor),
        sides=jnp.where(dives, side, lane.sides),
        force=jnp.where(dives, force, lane.force),
        stiffness=jnp.where(dives, stiffness, lane.stiffness),
        drop=jnp.where(dives, drop.sum(0), lane.drop),
        linear=jnp.where(dives, jnp.all(~held | faint | (jnp.abs(aim - 1) < 1e-3), 0), lane.linear),
    )
    return after, over & ~dives & ~releases


def _state(
    lane: Lane,
    reading: Reading,
    frame: Frame,
    verdict: Verdict,
    aim: Array,
    faint: Array,
    tolerance: Array,
) -> State:
    """The state at which each lane's walk has arrived."""
    held, f = reading.side != 0, lane.walk.energy
    firm = reading.pivot > weak_curvature(frame.depth, f)
    vanishes = (jnp.abs(aim - 1) < 0.2) | (faint & firm)
    degenerate = (faint & (jnp.abs(aim) < 1e7)) | ((aim >= 0) & (aim < 1))
    at_wall = jnp.where(vanishes, Hold.FREE, jnp.where(degenerate, Hold.CRITICAL, Hold.PRESSED))
    # The gradient at a deep wall may be noise, so the shallow wall's word stands.
    earlier = jnp.where(lane.state.end != 0, lane.state.hold, Hold.PRESSED)
    at_wall = jnp.where(lane.stage == Stage.SHALLOW, at_wall, earlier)
    hold = jnp.where(held, at_wall, jnp.where(verdict.critical, Hold.CRITICAL, Hold.FREE))
    error = jnp.where(held, frame.depth < 1e-3, verdict.error)
    state = State(lane.walk.last, error, reading.side, hold, f, verdict.blur, f)
    return _with_hold(state, hold, verdict, frame, tolerance)


def _with_hold(
    state: State, hold: Array, verdict: Verdict, frame: Frame, tolerance: Array
) -> State:
    """The state with `hold`, and the status that follows."""
    loose = jnp.any(verdict.error > accuracy.allowance(tolerance, frame.grain), 0)
    status = jnp.where(jnp.any(state.end != 0, 0), Status.BOUNDARY, Status.OK)
    status = jnp.where(loose | verdict.rough, Status.INEXACT, status)
    status = jnp.where(jnp.any(hold == Hold.CRITICAL, 0) & ~verdict.rough, Status.CRITICAL, status)
    return State(*(field.astype(float) for field in state._replace(hold=hold, status=status)))


def _unresolved(lane: Lane, frame: Frame) -> State:
    """The end, with an error that reaches to where the released walk stopped."""
    state, r = lane.state, lane.walk.last
    apart = jnp.where(state.end < 0, r / state.r, state.r / r)
    finite_end = (state.end != 0) & (state.error > 0)
    error = jnp.where(finite_end, jnp.maximum(2 * apart, state.error), state.error)
    visible = finite_end & (state.hold == Hold.PRESSED) & (frame.depth > 1e-14) & (apart > 100)
    unsure = state.exists & (state.status != Status.CRITICAL) & jnp.any(visible, 0)
    return state._replace(error=error, status=jnp.where(unsure, Status.INEXACT, state.status))
