"""Joint steps for the starts that nested steps, or the damped iteration, have served badly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace, select
from statmech_jax.core.problem import Problem, nesting
from statmech_jax.core.solution import Status
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.local.joint import JointState, joint_step
from statmech_jax.solver.local.records import bounds
from statmech_jax.solver.states import State

REFINING_STEPS = 12  # from a state that has been found
SAME_STATE = 1e-6  # a change of f, relative to max(1, |f|), within which a state was only refined


def can_repair(problem: Problem, is_given: bool) -> bool:
    """Whether joint steps may add anything. They lead to any fixed point, not the iteration's."""
    if problem.is_equations:
        return not (is_given or problem.is_matrix_free)
    return len(nesting(problem.sense)) > 1


def needs_repair(
    problem: Problem, status: Array, ran: Bool[Array, "points starts"], resumed: Array | bool
) -> Bool[Array, "points starts"]:
    """The starts with a doubtful state, and the failed ones where failure is the rule."""
    failed = ran & (status == Status.FAILED)
    is_rule = 2 * (ran & (status <= Status.BOUNDARY)).sum(1) < ran.sum(1)
    doubtful = ran & (status > Status.OK) & (status < Status.FAILED) & (not problem.is_equations)
    return doubtful | (failed & (is_rule[:, None] | resumed))


def repaired(
    iterate: Callable[..., JointState],
    landscape: Landscape,
    request: Request,
    old: State,
    began: Float[Array, "scalars lanes"],
    wanted: Bool[Array, " lanes"],
) -> State:
    """`old`, or in the wanted lanes a better state if joint steps reach one.

    They begin at a state that exists. A start that failed has three attempts: from where it
    `began`, from where it gave up, and from the first again, now free to leap to an end.
    """
    xp, problem = namespace(old), landscape.problem
    began = xp.clip(began, *bounds(landscape.frame(began), False))
    # An infinite end stays. A finite one may hold a variable only for want of digits.
    held = xp.where(old.error == 0, old.end, 0)
    steps = xp.where(old.exists, REFINING_STEPS, request.max_steps)
    is_gone = old.has_run_away & problem.is_equations

    def attempt(k: Index, best: State) -> State:
        r = xp.where(old.exists | (k == 1), old.r, began)
        start = JointState.start(
            xp.where(wanted & ((k == 0) | ~(best.exists | is_gone)), r, np.nan), held, steps
        )
        last = iterate(partial(joint_step, problem.sense), start, old.exists | (k == 2), landscape)
        new, is_declared = last.found(problem, landscape.frame(last.accepted), request.tolerance)
        # Whether an equation holds at an end is for the search bounds to tell.
        is_declared &= (new.end[np.count_nonzero(problem.sense) :] == 0).all(0)
        return _better(best, new, is_declared)

    more = 1 if problem.is_equations else 2  # nothing holds an unknown back from its end
    return fori_loop(0, 1 + more * (wanted & ~old.exists).any(), attempt, old)


def _better(old: State, new: State, is_declared: Bool[Array, " lanes"]) -> State:
    """The state to keep, after joint steps have led from `old` to `new`."""
    xp = namespace(old)
    is_same = xp.abs(new.f - old.f) <= SAME_STATE * xp.maximum(1, xp.abs(old.f)) + old.margin
    shift = xp.where(old.end == 0, xp.abs(new.r / old.r - 1), 0)
    moved = (shift > old.error + new.error).any(0)
    # The nested steps know better what lies beside an end, unless they missed the state.
    improves = is_same & (new.status <= Status.BOUNDARY) & (moved | (old.status != Status.BOUNDARY))
    # A curvature that only seemed to vanish, in a state that could not be mended.
    is_loose = is_same & moved & (old.status == Status.CRITICAL)
    loose = replace(old, error=old.error + shift, status=0 * old.status + Status.INEXACT)
    is_kept = new.exists & is_declared & (improves | ~old.exists)
    return select(is_kept, new, select(is_loose, loose, old))
