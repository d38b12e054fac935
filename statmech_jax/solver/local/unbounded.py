"""Whether f improves without limit toward the end at which a start has stopped.

Near an end f = f₀ + c dᵖ in the distance d, and its slope and curvature give p. It has no limit if
p ≤ 0, where 0 stands for a logarithm. Only an outermost variable can show that: where an inner one
runs away, f is infinitely bad for the outer ones.

Rounding can pass for such a power at one place, but not at two. So the start is only a *suspect*
until it has been solved again further inside, and the power there has foretold its f.
"""

from dataclasses import replace

import numpy as np

from statmech_jax._jax.arrays import namespace, select
from statmech_jax.core.problem import Problem, nesting
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerScalar
from statmech_jax.solver.local.ends import Approach
from statmech_jax.solver.local.records import Flags, Iterate
from statmech_jax.solver.states import Constraint, State

LOGARITHMIC = 2e-3  # a power p that is 0 but for the next term of f
SETTLED = 1e-2  # a step of the free variables
INSIDE = 10.0  # the factor between the two distances
FORETOLD = 5e-3  # the share by which the change of f between them may differ from that of a power
SLIGHT = 0.5  # a change of ln |slope| between them; rounding gives 2 or more
FOLLOWS = 0.02  # a move between them of a variable that goes to an end too, as a logarithm does


def running_away(problem: Problem, now: Iterate, frame: Frame, approach: Approach) -> Flags:
    """The held variables along which f seems to have no limit, if all others have settled."""
    xp, info, is_free = namespace(now), now.info, now.info.active == 0
    inner = nesting(problem.sense)[1:]
    is_outer = (np.arange(problem.size) < min(inner, default=problem.size)) & (problem.sense != 0)
    falls = is_outer[:, None] & ~approach.flat & (info.slope * info.active < 0)
    falls &= frame.decay(info.active, info.slope, info.curvature) < LOGARITHMIC
    stands = xp.where(is_free, abs(info.step) < SETTLED, approach.levels_off)
    return falls & (falls | stands).all(0)


def suspect(now: Iterate, falls: Flags) -> State:
    """The record of where it stopped. Only the first variable that `falls` counts as active."""
    xp, none = namespace(now), State.none(now.r)
    is_first = falls & (xp.cumsum(falls, 0) == 1)
    return replace(
        none,
        r=now.state.accepted,
        end=now.info.active,
        constraint=xp.where(is_first, Constraint.ACTIVE, none.constraint),
        f=now.state.f,
        status=xp.full_like(none.status, Status.UNBOUNDED),
    )


def further_inside(state: State) -> PerScalar:
    """Where to solve a `suspect` again."""
    is_moved = state.constraint == Constraint.ACTIVE
    return state.r * namespace(state).where(is_moved, INSIDE**-state.end, 1)


def confirmed(
    problem: Problem, state: State, now: Iterate, frame: Frame, falls: Flags, frozen: PerScalar
) -> State:
    """The `suspect` with its limits if the solve further inside bears it out, and else none."""
    xp, info = namespace(state), now.info
    is_moved = falls & (state.constraint == Constraint.ACTIVE)
    growth = -frame.decay(info.active, info.slope, info.curvature) * np.log(INSIDE)
    fall = abs(info.slope) * np.log(INSIDE) * xp.where(growth == 0, 1, xp.expm1(growth) / growth)
    foretold = xp.where(is_moved, fall, 0).sum(0)
    # Beside a weak logarithm, the next term of f passes for a slight power, and is as uncertain.
    slack = FORETOLD + xp.where(is_moved & (growth < SLIGHT), abs(growth) / 2, 0).sum(0)
    miss = abs(problem.outer_sense * (now.state.f - state.f) - foretold)

    move = xp.log(state.r / now.state.accepted)
    end = xp.where(state.end != 0, state.end, xp.sign(move) * (abs(move) > FOLLOWS) + frozen)
    f = xp.full_like(state.f, -problem.outer_sense * np.inf)
    limit = replace(state, error=xp.full_like(state.error, np.inf), end=end, f=f)
    return select(miss < slack * foretold, limit, State.none(state.r))
