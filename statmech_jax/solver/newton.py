"""One safeguarded Newton step for a block of lanes. Arrays are (scalars, lanes) or (lanes,).

Forcing each pivot to its declared sign turns the step toward the right kind of saddle. A min–max
problem has no merit function, so each variable's own step has a cap, as in Rprop: it halves when
the variable turns round, which is a bisection, and grows while the variable keeps its direction.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax._jax.fusion.fuse import fused
from statmech_jax._jax.fusion.sharing import shared
from statmech_jax.core.precision import EPS
from statmech_jax.solver.chart import Frame, reach, scaled, senses, stride, turns
from statmech_jax.solver.elimination import eliminate, substitute
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.states import SAME, SAME_F

CAP = 2.0  # the first step changes a position by a factor of 3 at most
WAIT = 0.2  # the inner step above which outer variables of the other sense stand still
LEAP = 1e30
ARRIVED = 2e-9  # a step whose square is rounding, even where f curves sharply
SHORT = 0.01  # a step that is never taken back, since rounding may hide its descent
NOISE = 1e-14  # a step whose sign is rounding


class Mode(IntEnum):
    """What a lane does on the next trip."""

    RUN = 0  # takes a step
    LOOK = 1  # evaluates a probe beside its state
    WAIT = 2  # has a probe's reading to be judged
    LOST = 3  # has run out of steps, or began where f is not finite
    MET = 4  # has run into a state that is known
    IDLE = 5


class Walk(NamedTuple):
    """What changes from step to step. Steps are measured as `chart.reach`.

    Attributes:
        r: The position to evaluate.
        last: The last good position. While a lane probes, it is the state.
        energy: f there; NaN before the first evaluation.
        cap: The largest own step.
        taken: The last own step, with its sign.
        proposed: The size of the last Newton step, before the safeguards.
        streak: How many steps in a row have kept their direction.
        left: The steps that remain.
        mode: A `Mode`.
    """

    r: Array
    last: Array
    energy: Array
    cap: Array
    taken: Array
    proposed: Array
    streak: Array
    left: Array
    mode: Array


class Orders(NamedTuple):
    """What stays the same during a walk.

    Attributes:
        deep: Whether the walls are the deep ones.
        pinned: -1 or +1 where a variable is held at a wall whatever its gradient.
        polishing: Whether the walk goes on to rounding level, and may end by running out of steps.
        offset: How far from the state the first probe lies.
        known: The position of a state that another start has found, or NaN.
        known_f: Its f.
    """

    deep: Array
    pinned: Array
    polishing: Array
    offset: Array
    known: Array
    known_f: Array


class Reading(NamedTuple):
    """One evaluation. Slope and pivot have the signs of a minimum, and the inner variables solved.

    Attributes:
        value: f at the stationary point of its quadratic model.
        terms: The size of the terms that make up the pivot.
        side: -1 or +1 where a variable is held at a wall.
        step: Newton's step in v, for a lane that does not run.
    """

    value: Array
    slope: Array
    pivot: Array
    terms: Array
    side: Array
    step: Array


def begin(r: Array, steps: Any, cap: Any = CAP) -> Walk:
    """A walk from `r`."""
    zero, lanes = jnp.zeros_like(r), r.shape[1:]
    left, mode = (jnp.broadcast_to(jnp.asarray(a, float), lanes) for a in (steps, Mode.RUN))
    return Walk(r, r, jnp.full(lanes, jnp.nan), zero + cap, zero, zero, zero + 1, left, mode)


def walls(frame: Frame, deep: Any) -> tuple[Array, Array]:
    """The least and the greatest position."""
    return (
        jnp.where(deep, frame.deep_low, frame.shallow_low),
        jnp.where(deep, frame.deep_high, frame.shallow_high),
    )


def is_faint(slope: Array, depth: Array, f: Array) -> Array:
    """Whether a slope at a finite end would change f across the domain by less than rounding."""
    return (depth < 1e-3) & (jnp.abs(slope) <= 16 * EPS * jnp.abs(f) * depth)


def weak_curvature(depth: Array, f: Array) -> Array:
    """The pivot below which the curvature at a shallow wall may be zero at the end itself."""
    return 1e-7 * jnp.abs(f) * depth**2


def stepper(
    landscape: Landscape, walk: Walk, orders: Orders
) -> Callable[[Walk], tuple[Walk, Reading]]:
    """A function that evaluates every lane of a walk like `walk`, and moves those that run."""
    if not landscape.problem.averages.present:
        whole = lambda walk, fixed: _advance(fixed, walk, fixed[0].expansion(walk.r))
        return fused(whole, walk, (landscape, orders))
    expansion = shared(landscape.expansion, walk.r)
    example = walk, jax.eval_shape(expansion, walk.r)
    rest = fused(lambda now, fixed: _advance(fixed, *now), example, (landscape, orders))
    return lambda walk: rest((walk, expansion(walk.r)))


def _advance(fixed: tuple[Landscape, Orders], walk: Walk, expansion: Any) -> tuple[Walk, Reading]:
    landscape, orders = fixed
    sense, frame = senses(landscape.problem), landscape.frame(walk.r)
    low, high = walls(frame, orders.deep)
    f, gradient, hessian = expansion
    wall = jnp.where(walk.r <= low * 1.001, -1.0, jnp.where(walk.r * 1.001 >= high, 1.0, 0.0))
    # Where f underflows to a plateau, a variable that came downhill goes on to the end.
    outbound = walk.taken * (walk.r - 1) > 1e-6 * jnp.abs(walk.taken)

    def pivoting(i: Any, slope: Array, pivot: Array, size: Array) -> tuple[Array, Any]:
        sign = sense[i] if isinstance(i, int) else jnp.asarray(sense)[i]
        cancelled = (jnp.abs(pivot) <= 16 * EPS * size) & (size < jnp.inf)
        pivot = jnp.where(cancelled, 0, sign * pivot)
        slope = jnp.where(cancelled & (jnp.abs(slope) <= 256 * EPS * size), 0, sign * slope)
        plateau = (size == 0) & (slope == 0)
        presses = (slope * wall[i] < 0) | ((slope == 0) & (pivot > 0)) | (plateau & outbound[i])
        faint = is_faint(slope, frame.depth[i], f) & ~orders.deep & ~plateau
        presses = jnp.where(faint, pivot >= -weak_curvature(frame.depth[i], f), presses)
        side = jnp.where(orders.pinned[i] != 0, orders.pinned[i], jnp.where(presses, wall[i], 0))
        # Coleman and Li's term: exact for a logarithmic barrier, and never past the end.
        curvature = jnp.abs(pivot) + jnp.maximum(frame.bend[i] * slope, 0)
        # The outer variables must not count on a longer inner step than the caps allow.
        bounded = jnp.maximum(curvature, jnp.abs(slope) / CAP)
        still = (side != 0) | (bounded == 0)
        newton = jnp.where(still, 0, jnp.clip(-slope / curvature, -LEAP, LEAP))
        return jnp.where(still, 0, sign / bounded), (slope, pivot, side, newton, size)

    multipliers, records = eliminate(gradient, hessian, pivoting)
    if isinstance(records, list):
        records = (jnp.stack(rows) for rows in zip(*records, strict=True))
    slope, pivot, side, newton, terms = records
    plateau = (terms == 0) & (slope == 0)
    free, running = side == 0, walk.mode == Mode.RUN

    size, heading = reach(newton, frame.tilt, LEAP), jnp.sign(newton)
    # Leave a point of the wrong curvature even if it is stationary, and a plateau for the centre.
    undecided = (heading == 0) | ((pivot < 0) & (size < NOISE))
    heading = jnp.where(~undecided, heading, jnp.where(wall > 0, -1, 1))
    size = jnp.where(pivot < 0, jnp.maximum(size, 0.25), size)
    heading = jnp.where(plateau, jnp.where(outbound == (walk.r > 1), 1, -1), heading)
    to_centre = jnp.maximum(walk.r, 1 / walk.r) - 1
    size = jnp.where(free, jnp.where(plateau, jnp.where(outbound, LEAP, to_centre), size), 0)
    # A leap from far out ends near the centre, where most states lie, and none ends past a wall.
    ceiling, floor = jnp.where(walk.r < 1, 3, high), jnp.where(walk.r > 1, 1 / 3, low)
    room = jnp.where(heading > 0, ceiling, walk.r) / jnp.where(heading > 0, walk.r, floor) - 1
    guarded = _safeguard(walk, heading, size, ~plateau, room)

    # An outer gradient means little until the variables of the other sense are near their extremum.
    moves, unsettled = free, free & (jnp.maximum(size, jnp.abs(guarded.taken)) > WAIT)
    for turn in turns(sense):
        moves &= (np.arange(len(sense)) >= turn)[:, None] | ~jnp.any(unsettled[turn:], 0)
    guarded = Walk(
        *(jnp.where(moves, a, b) if a is not b else a for a, b in zip(guarded, walk, strict=True))
    )

    own = jnp.where(moves, guarded.taken, 0)
    step = substitute(multipliers, jnp.where(running, stride(own, frame.tilt), newton))
    move = jnp.where(jnp.abs(own) > CAP, own, jnp.sign(step) * reach(step, frame.tilt, CAP))
    moved = jnp.clip(scaled(walk.r, move), low, high)
    value = f + jnp.sum(jnp.where(free, sense[:, None] * slope * newton, 0), 0) / 2

    finite = jnp.isfinite(f) & jnp.all(jnp.isfinite(step) & (jnp.isfinite(newton) | ~free), 0)
    good = finite
    if (sense == sense[0]).all():
        far = jnp.any(jnp.abs(walk.r - walk.last) > SHORT * walk.last, 0)
        good &= ~(far & (sense[0] * (f - walk.energy) > 1e-12 * jnp.abs(f)))
    enough = jnp.where(orders.polishing, 1e-14, ARRIVED) + 2 * frame.grain
    small = jnp.all(jnp.abs(move) < enough, 0)
    spent = walk.left <= 1
    arrived = good & (small | (spent & orders.polishing))
    lost = ~arrived & (spent | (~finite & jnp.isnan(walk.energy)))

    probe = jnp.where(free, jnp.maximum(orders.offset, 4 * frame.grain), 0)
    forward = guarded._replace(
        r=jnp.where(arrived, moved * (1 + probe), moved),
        last=jnp.where(arrived, moved, walk.r),
        energy=jnp.where(arrived, value, f),
    )
    halved = _half(jnp.abs(walk.taken))
    back = walk._replace(
        r=jnp.sqrt(walk.r * walk.last),
        cap=_shrunk(walk.cap, halved),
        taken=jnp.sign(walk.taken) * halved,
        streak=jnp.zeros_like(walk.streak),
    )
    after = Walk(
        *(
            jnp.where(running, jnp.where(good, ahead, behind), same)
            for ahead, behind, same in zip(forward, back, walk, strict=True)
        )
    )
    mode = jnp.where(arrived, Mode.LOOK, jnp.where(lost, Mode.LOST, Mode.RUN))
    there = jnp.abs(moved - jnp.clip(orders.known, low, high)) <= SAME * moved
    there &= jnp.abs(value - orders.known_f) <= SAME_F * jnp.abs(value)
    # A long step, as onto a wall, may yet prove to be uphill, and be taken back.
    mode = jnp.where(good & jnp.all(there & (jnp.abs(move) < SHORT), 0), Mode.MET, mode)
    mode = jnp.where(running, mode, jnp.maximum(walk.mode, Mode.WAIT))
    return after._replace(left=walk.left - running, mode=mode), Reading(
        value, slope, pivot, terms, side, step
    )


def _safeguard(walk: Walk, heading: Array, size: Array, may_hasten: Array, room: Array) -> Walk:
    """The walk with the next own step of each variable, and with its cap brought up to date."""
    before, kept = jnp.abs(walk.taken), heading * walk.taken > 0
    streak = jnp.where(kept, walk.streak + 1, jnp.where(before == 0, walk.streak, 0))
    # Steps that do not shrink mean a power law, which Newton's method crosses only slowly.
    steady = may_hasten & kept & (size > 0.75 * walk.proposed) & (size > 1e-4)
    wanted = jnp.where(steady, jnp.maximum(size, _double(before)), size)
    half = _half(before)
    overshot = (heading * walk.taken < 0) & ((size > half) | (before > 0.5))
    cap = jnp.where((streak >= 2) & (wanted > walk.cap), _double(walk.cap), walk.cap)
    cap = jnp.where(overshot, _shrunk(walk.cap, half), cap)
    taken = heading * jnp.minimum(jnp.minimum(wanted, cap), jnp.maximum(room, CAP))
    return walk._replace(cap=cap, taken=taken, proposed=size, streak=streak)


def _double(size: Array) -> Array:
    return jnp.minimum(size * (2 + size), LEAP)


def _half(size: Array) -> Array:
    return size / (1 + jnp.sqrt(1 + size))


def _shrunk(cap: Array, half: Array) -> Array:
    # A variable may turn round after a tiny step only because another one moved.
    return jnp.maximum(half, jnp.minimum(cap, CAP) / 8)
