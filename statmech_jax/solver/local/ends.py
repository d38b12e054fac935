"""How a start tells an end of a domain from a state beside it.

Steps that stop at a search bound have found the end, or a state closer to it than the bound. The
start then pins those variables at the limit bound, which gives the others their values at the end.
If the gradient there points back inside, it releases them, and a state that it can resolve
replaces the end. One that it cannot resolve is rounding noise.

A variable can also be at an end without being on a bound: see `plateau` and `divergence`.
"""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import Array, namespace, select
from statmech_jax.core.options import TOLERANCE
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerScalar
from statmech_jax.solver.factors import are_unidentifiable, in_matrices
from statmech_jax.solver.local.divergence import extrapolated, follows, placed_for_derivatives
from statmech_jax.solver.local.error import Verdict
from statmech_jax.solver.local.nested import NEAR_END, flat_curvature, is_flat_at_end
from statmech_jax.solver.local.records import Flags, Iterate, LaneFlags, NewtonInfo
from statmech_jax.solver.local.roots import PAST_END, PAST_ROOT
from statmech_jax.solver.local.stages import EndRecord, Stage, StartState
from statmech_jax.solver.states import SURELY, Constraint, State, status_of

LEAST_DECAY = 0.02  # f must reach its limit at least as fast as this power of the distance
# An end other than 0, such as q = 1, is *coarse*: floats approach it only to 1e-16, a few decades
# beyond the search bound. There their spacing, over the distance, exceeds this.
COARSE_ULP = 1e-7
NEARLY_LINEAR, LINEAR = 0.2, 1e-3  # how far `aim` may be from 1 where the gradient vanishes so
LARGEST_AIM = 1e7  # beyond it, a slope that is flat to rounding still outweighs the curvature
FADED = 1e-3  # the share of a force that is left where only the other variables had caused it
MATTERS = 1e-6  # a fall of f, relative to max(1, |f|), that is more than the bound's own distance
WEAKER = 1 - 1e-8  # the share of a force that is left where a divergent variable works against it
SECOND_ORDER = 4  # the error of f's extrapolation, over what two of them show
VISIBLE_DISTANCE, VISIBLE_RATIO = 1e-14, 100  # an unresolved state so far from its end is inexact


class Approach(eqx.Module):
    """How f approaches the ends at which variables are held now.

    Attributes:
        flat: Where the slope is zero to rounding.
        levels_off: Where f has a finite limit, or the variable is not held.
        aim: Newton's step to the end, over the distance: 1 if the gradient vanishes linearly.
    """

    flat: Flags
    levels_off: Flags
    aim: PerScalar
    record: EndRecord


def approach_of(problem: Problem, now: Iterate, frame: Frame, searching: Array) -> Approach:
    """The approach at the positions that have been evaluated."""
    xp, info, distance = namespace(now), now.info, frame.end_distance
    side, slope, held, sense = info.active, info.slope, info.active != 0, problem.sense
    decay = frame.decay(side, slope, info.curvature)
    flat = searching & is_flat_at_end(slope, distance, now.state.f)
    levels_off = ~held | (slope == 0) | flat | ((decay > LEAST_DECAY) & (slope * side < 0))
    if problem.factorised:  # a matrix has no limit at infinity
        levels_off &= ~(held & in_matrices(problem)) | frame.has_finite_end(side)
    if not sense.all():
        # Without a sense the root must be at the end, which a logarithm shows only at the limit.
        is_loose = xp.asarray(info.is_loose)
        most = xp.where(searching | (frame.ulp > COARSE_ULP), PAST_ROOT, PAST_END) * info.curvature
        is_root = frame.has_finite_end(side) & (abs(slope) <= most) & ~(searching & is_loose)
        levels_off = xp.where(sense[:, None] == 0, ~held | is_root, levels_off)
    drop = xp.where(held & ~flat & (slope != 0), xp.abs(slope / decay), 0)
    aim = xp.where(distance < NEAR_END, -side * slope / info.curvature, np.inf)
    record = EndRecord(
        r=now.state.accepted,
        active=side,
        force=xp.abs(slope) / distance,
        stiffness=info.curvature / distance**2,
        drop=drop.sum(0),
        f=now.state.f - (sense[:, None] * drop).sum(0),
        linear=(~held | flat | (xp.abs(aim - 1) < LINEAR)).all(0),
    )
    return Approach(flat, levels_off, aim, record)


def state_of(
    problem: Problem,
    start: StartState,
    info: NewtonInfo,
    frame: Frame,
    verdict: Verdict,
    approach: Approach,
) -> State:
    """The state at which each start's steps have arrived."""
    xp, held, f, aim = namespace(start), info.active != 0, start.newton.f, approach.aim
    curved = info.curvature > flat_curvature(frame.end_distance, f)
    vanishes = (xp.abs(aim - 1) < NEARLY_LINEAR) | (approach.flat & curved)
    degenerate = (approach.flat & (xp.abs(aim) < LARGEST_AIM)) | ((aim >= 0) & (aim < 1))
    degenerate &= ~problem.regular_ends[:, None]
    at_bound = xp.where(degenerate, Constraint.CRITICAL, Constraint.ACTIVE)
    at_bound = xp.where(vanishes, Constraint.FREE, at_bound)
    # The gradient at a limit bound may be noise, so what the search bound showed stands.
    earlier = xp.where(start.best.end != 0, start.best.constraint, Constraint.ACTIVE)
    at_bound = xp.where(start.stage == Stage.SEARCH, at_bound, earlier)
    inside = xp.where(verdict.critical, Constraint.CRITICAL, Constraint.FREE)
    frozen, hidden = start.plateau.frozen, start.plateau.drop
    if problem.factorised:  # pivots are coupled, so that the `aim` of one says little
        on_face = xp.where(problem.sense[:, None] == 0, Constraint.FREE, Constraint.ACTIVE)
        at_bound = xp.where(in_matrices(problem), on_face, at_bound)
        inside = xp.where(are_unidentifiable(problem, info.active), on_face, inside)
    error = xp.where(are_unidentifiable(problem, start.pinned), 0, verdict.error)
    state = State(
        r=start.newton.accepted,
        error=xp.where(held, frame.end_distance < NEAR_END, error),
        end=info.active + start.plateau.side,
        constraint=xp.where(held, at_bound, xp.where(frozen, Constraint.ACTIVE, inside)),
        f=f,
        f_error=verdict.f_error + hidden,
        status=f,
    )
    return _with_status(state, verdict)


def _with_status(state: State, verdict: Verdict) -> State:
    critical = (state.constraint == Constraint.CRITICAL).any(0) & ~verdict.rough
    status = status_of((state.end != 0).any(0), verdict.inexact, critical)
    return replace(state, status=status.astype(float))


class Outcome(NamedTuple):
    """The best state, and what is left to look into.

    Attributes:
        inward: The pinned variables whose gradient points back into the domain.
        undetermined: Those of them on which f has ceased to depend.
        may_diverge: Whether a free variable still moves as the held ones near their ends.
    """

    best: State
    inward: Flags
    undetermined: Flags
    may_diverge: LaneFlags


def best_at_limit(
    problem: Problem,
    start: StartState,
    info: NewtonInfo,
    frame: Frame,
    verdict: Verdict,
    approach: Approach,
    new: State,
    admissible: ArrayLike,
) -> Outcome:
    """What follows once the pinned stage has found `new` at the limit bounds.

    It replaces the state at the search bounds if their free energies agree. Neither stands if f
    falls further than was extrapolated, or if the end repels the variable after all.
    """
    xp, old, then, now = namespace(start), start.best, start.at_search_bound, approach.record
    # At a corner, the push may have come only from the other variables' distance to their ends.
    fades = (start.pinned != 0) & (frame.end_distance < NEAR_END) & (now.force < FADED * then.force)
    new = _with_status(_with_free_ends(problem, start, approach, new, fades), verdict)

    # Far beyond the search bound f can be all rounding, or fall without limit after all.
    agrees = xp.abs(new.f - old.f) <= 4 * then.drop + SURELY * (old.f_error + new.f_error)
    agrees |= problem.is_equations  # whose f is not stationary
    is_coarse = ((start.pinned != 0) & (frame.ulp > COARSE_ULP)).any(0)
    still_move = follows(then.r, new, frame, is_coarse & ~in_matrices(problem))
    still_move = (still_move & ~are_unidentifiable(problem, start.pinned)).any(0)
    is_no_worse = agrees & (still_move | (new.status <= old.status))
    better = admissible & xp.where(old.exists, is_no_worse, approach.levels_off.all(0))
    best = select(better, _with_limit_of_f(new, then, approach), old)

    # A fall that matters was only extrapolated, so it must show above the rounding at the limit.
    unconfirmed = (new.f_error > then.drop) & (then.drop > MATTERS * xp.maximum(1, xp.abs(old.f)))
    undetermined = fades & (now.stiffness <= 0) & (then.stiffness <= 0)
    is_inexact = undetermined.any(0) | unconfirmed
    best = replace(
        best,
        error=xp.where(undetermined, 1 / frame.end_distance, best.error),
        status=xp.where(is_inexact, xp.maximum(best.status, Status.INEXACT), best.status),
    )

    inward = info.slope * start.pinned > 0
    runs_away = (~approach.levels_off & (info.slope * info.active < 0)).any(0) & ~agrees
    repels = (inward & (xp.abs(info.slope) > then.drop + SURELY * old.f_error)).any(0)
    best = select(runs_away | repels, State.none(new.r), best)
    if problem.factorised:
        # Beyond its search bound, a pivot beside larger ones is within the tolerance of its matrix.
        stays = inward & in_matrices(problem) & (frame.ulp > COARSE_ULP) & old.exists
        best, inward = _with_matrix_errors(problem, best, new, then, stays), inward & ~stays
    may_diverge = still_move & better & best.exists & ~unconfirmed
    return Outcome(best, inward | undetermined, undetermined, may_diverge)


def _with_free_ends(
    problem: Problem, start: StartState, approach: Approach, new: State, fades: Flags
) -> State:
    """`new`, in which a variable counts as free if its force `fades` and its curvature does not."""
    xp, then, now = namespace(start), start.at_search_bound, approach.record
    steady = xp.abs(now.stiffness - then.stiffness) < then.stiffness / 2
    constraint = xp.where(fades & steady & ~in_matrices(problem), Constraint.FREE, new.constraint)
    is_fine = (new.constraint == Constraint.FREE) & _has_new_curvature(problem, start, approach)
    return replace(new, constraint=xp.where(is_fine, Constraint.FREE_IN_PLACE, constraint))


def _with_limit_of_f(new: State, then: EndRecord, approach: Approach) -> State:
    """`new`, with f extrapolated to the end. At a coarse end it may still be far from there."""
    xp, now = namespace(new), approach.record
    is_smooth = approach.levels_off.all(0) & (now.drop < then.drop)
    rest = xp.where(is_smooth, SECOND_ORDER * xp.abs(now.f - then.f) * now.drop / then.drop, np.inf)
    rest = xp.fmin(xp.fmin(rest, 2 * now.drop), then.drop)
    return replace(new, f=xp.where(is_smooth, now.f, new.f), f_error=new.f_error + rest)


def _with_matrix_errors(
    problem: Problem, best: State, new: State, then: EndRecord, stays: Flags
) -> State:
    """`best`, whose factors may lie anywhere between their values at the two bounds."""
    xp = namespace(best)
    reach = xp.maximum(then.r / best.r, best.r / then.r)
    shift = xp.where((best.end == 0) & in_matrices(problem), abs(new.r / best.r - 1), 0)
    return replace(best, error=xp.where(stays, reach, best.error + shift))


def _has_new_curvature(problem: Problem, start: StartState, approach: Approach) -> Flags:
    """Where the curvature differs from that at the search bound by more than its noise.

    How far the gradient is from vanishing linearly measures that noise.
    """
    then, now = start.at_search_bound.stiffness, approach.record.stiffness
    is_plain = (start.pinned != 0) & (problem.sense != 0)[:, None] & ~in_matrices(problem)
    noise = abs(approach.aim - 1)
    return is_plain & (noise < MATTERS) & (now > 0) & (abs(now - then) > (noise + TOLERANCE) * now)


def beyond_limit(
    problem: Problem,
    start: StartState,
    frame: Frame,
    approach: Approach,
    found: Array,
    tolerance: ArrayLike,
) -> State:
    """The best state, with the free variables where the midway stage shows them to be heading."""
    xp, then, now = namespace(start), start.at_search_bound, approach.record
    state, divergent = extrapolated(then.r, now.r, start.best, frame, tolerance)
    # If the gradient on an active bound decreases while another variable diverges, it may change
    # sign before the end. There would be an interior state that we cannot resolve: `INEXACT`.
    wanes = (now.force < WEAKER * then.force) & (now.force > FADED * then.force)
    wanes &= problem.sense[:, None] != 0
    unsure = ~found | (
        divergent.any(0) & (((start.pinned != 0) & wanes) | ~approach.levels_off).any(0)
    )
    best = start.best
    move = xp.where(best.end == 0, xp.abs(best.r / then.r - 1), 0)
    doubtful = replace(best, error=best.error + move, status=0 * best.status + Status.INEXACT)
    return select(unsure, doubtful, placed_for_derivatives(problem.sense, state, then, divergent))


def unresolved(problem: Problem, start: StartState, info: NewtonInfo, frame: Frame) -> State:
    """The end, with an error that reaches to where the released steps stopped."""
    xp, end, r = namespace(start), start.best, start.newton.accepted
    apart = xp.where(end.end < 0, r / end.r, end.r / r)
    is_finite = (end.end != 0) & (end.error > 0)
    visible = (frame.end_distance > VISIBLE_DISTANCE) & (apart > VISIBLE_RATIO)
    visible &= is_finite & (end.constraint == Constraint.ACTIVE) & (end.status != Status.CRITICAL)
    # Steps that were still heading for a root well inside have not merely met rounding.
    aim = abs(info.slope / info.curvature)
    heading = is_finite & (problem.sense == 0)[:, None] & (aim * frame.end_distance > NEAR_END)
    reach = 2 * apart * xp.where(heading, 1 + aim, 1)
    return replace(
        end,
        error=xp.where(is_finite, xp.maximum(reach, end.error), end.error),
        status=xp.where(end.exists & (visible | heading).any(0), Status.INEXACT, end.status),
    )
