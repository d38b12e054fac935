"""Joint steps for the starts of a min–max that nested steps have served badly."""

from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, fori_loop, namespace, select
from statmech_jax.core.solution import Status
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.local.joint import JointState, joint_step
from statmech_jax.solver.local.step import bounds
from statmech_jax.solver.states import State

REFINING_STEPS = 12  # from a state that has been found
SAME_STATE = 1e-6  # a change of f, relative to max(1, |f|), within which a state was only refined


def needs_repair(
    status: Array, ran: Bool[Array, "points starts"], resumed: Array | bool
) -> Bool[Array, "points starts"]:
    """The starts with a doubtful state, and the failed ones where failure is the rule."""
    failed = ran & (status == Status.FAILED)
    is_rule = 2 * (ran & (status <= Status.BOUNDARY)).sum(1) < ran.sum(1)
    doubtful = ran & (status > Status.OK) & ~failed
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

    They begin at a state that exists. A start that failed tries from where it `began`, and then
    from where it gave up.
    """
    xp, sense = namespace(old), landscape.problem.sense
    began = xp.clip(began, *bounds(landscape.frame(began), False))
    # An infinite end stays. A finite one may hold a variable only for want of digits.
    held = xp.where(old.error == 0, old.end, 0)
    steps = xp.where(old.exists, REFINING_STEPS, request.max_steps)

    def attempt(k: int, best: State) -> State:
        r = xp.where(old.exists | (k > 0), old.r, began)
        r = xp.where(wanted & ((k == 0) | ~best.exists), r, np.nan)
        last = iterate(
            partial(joint_step, sense), JointState.start(r, held, steps), old.exists, landscape
        )
        new, is_declared = last.found(sense, landscape.frame(last.accepted), request.tolerance)
        is_same = xp.abs(new.f - old.f) <= SAME_STATE * xp.maximum(1, xp.abs(old.f))
        # The nested steps know better what lies beside an end, unless they missed the state.
        moved = xp.abs(new.r / old.r - 1) > old.error + new.error
        stands = (old.status == Status.BOUNDARY) & ~(moved & (old.end == 0)).any(0)
        improves = is_same & (new.status <= Status.BOUNDARY) & ~stands
        return select(new.exists & is_declared & (improves | ~old.exists), new, best)

    return fori_loop(0, 1 + (wanted & ~old.exists).any(), attempt, old)
