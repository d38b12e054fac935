"""How each stage that has ended changes the best state of a start."""

from dataclasses import replace
from functools import partial

from jax.typing import ArrayLike

from statmech_jax._jax.arrays import if_any, namespace, select
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame
from statmech_jax.solver.local.ends import Outcome, best_at_limit, beyond_limit, unresolved
from statmech_jax.solver.local.error import ALLOWED_ULPS
from statmech_jax.solver.local.reading import Reading
from statmech_jax.solver.local.records import Flags, LaneFlags
from statmech_jax.solver.local.stages import Stage, StartState
from statmech_jax.solver.local.unbounded import confirmed, running_away, suspect
from statmech_jax.solver.states import RESOLVED, State


def weigh(
    problem: Problem, start: StartState, seen: Reading, frame: Frame, tolerance: ArrayLike
) -> Outcome:
    """The outcome in each lane. One whose stage goes on keeps its best state."""
    info, found, over = seen.now.info, seen.is_found, seen.is_over
    searching, pinned, released, midway, _ = (start.stage == stage for stage in Stage)
    held, has_others = info.active != 0, problem.size > 1

    # SEARCH: an interior state, or an end with the limit of f there.
    with_limit = replace(seen.state, f=seen.approach.record.f)
    best = select(found & searching & seen.is_admissible, with_limit, start.best)

    # PINNED: the same end, with the other variables at their limits.
    evidence = info, frame, seen.verdict, seen.approach, seen.state, seen.is_admissible
    at_limit = partial(best_at_limit, problem, start, *evidence)
    nothing = Outcome(best, held, held, pinned)
    limit, inward, undetermined, follow = if_any(pinned, at_limit, nothing)
    best = select(found & pinned, limit, best)

    # RELEASED: a state between the two bounds replaces the end, if floats resolve it.
    freed = (start.at_search_bound.active != 0) & ~held
    inside = found & seen.is_admissible & _replaces_end(start.best, seen, frame, freed)
    end = unresolved(problem, start, info, frame)
    best = select(over & released, select(inside, seen.state, end), best)
    # A variable that had reached its own search bound shows only now that it follows a held one.
    is_far_out = freed & frame.is_far_out(start.newton.accepted)
    follows_late = released & inside & held.any(0) & is_far_out.any(0)

    # MIDWAY: three distances tell whether those variables converge, and where.
    beyond = partial(beyond_limit, problem, start, frame, seen.approach, found, tolerance)
    best = select(over & midway, if_any(has_others and midway, beyond, best), best)

    best = _with_last_position(problem, start, seen, best)
    return Outcome(
        best=_with_unbounded(problem, start, seen, frame, best),
        inward=inward | ((start.pinned != 0) & ~found),
        undetermined=undetermined & found,
        may_diverge=found & ((has_others and pinned & follow) | follows_late),
    )


def _replaces_end(end: State, seen: Reading, frame: Frame, freed: Flags) -> LaneFlags:
    """Whether the `freed` variables are resolved, or at least better known than the `end` was."""
    new, verdict = seen.state, seen.verdict
    sharp = freed & (new.error < RESOLVED) & ~verdict.critical
    # One that lies a few floats from its end is as sharp as can be, and spoils it for no other.
    at_resolution = (ALLOWED_ULPS * frame.ulp > RESOLVED) & sharp.any(0)
    is_resolved = ~verdict.rough & (~freed | sharp | at_resolution).all(0)
    is_gain = namespace(new).where(
        end.is_unbounded, new.status <= Status.BOUNDARY, end.status >= Status.INEXACT
    )
    return freed.any(0) & (is_resolved | is_gain)


def _with_last_position(problem: Problem, start: StartState, seen: Reading, best: State) -> State:
    """A start without a state leaves where it gave up. The search may yet learn from that."""
    gave_up = replace(best, r=start.newton.accepted, f=start.newton.f)
    best = select((start.stage == Stage.SEARCH) & seen.has_failed, gave_up, best)
    if not problem.is_equations:
        return best
    ran_away = replace(best, r=start.at_search_bound.r)
    return select((start.stage == Stage.PINNED) & ~best.exists, ran_away, best)


def _with_unbounded(
    problem: Problem, start: StartState, seen: Reading, frame: Frame, best: State
) -> State:
    """`best`, or the suspicion that f has no bound, until a state or INSIDE settles it."""
    if not problem.sense.any():
        return best
    old, now, falls = start.best, seen.now, running_away(problem, seen.now, frame, seen.approach)
    best = select(old.is_unbounded & ~best.exists, old, best)
    is_suspect = seen.is_over & (start.stage == Stage.SEARCH) & falls.any(0)
    best = select(is_suspect, suspect(now, falls), best)
    is_checked = seen.is_over & (start.stage == Stage.INSIDE)
    checked = partial(confirmed, problem, old, now, frame, falls, start.plateau.side)
    return select(is_checked, if_any(is_checked, checked, best), best)
