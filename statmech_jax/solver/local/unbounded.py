"""Whether f improves without limit toward the end at which a start has stopped.

Near an end f = f₀ + c dᵖ in the distance d, and its slope and curvature give p. It has no limit if
p ≤ 0, where 0 stands for a logarithm. Only an outermost variable can show that: where an inner one
runs away, f is infinitely bad for the outer ones.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.problem import Problem, nesting
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, PerScalar
from statmech_jax.solver.local.ends import Approach
from statmech_jax.solver.local.records import Iterate
from statmech_jax.solver.states import Constraint, State

LOGARITHMIC = 2e-3  # a power p that is 0 but for the next term of f
SETTLED = 1e-2  # a step of the free variables, and their slopes over the one that presses
DIVERGED = 1e4  # a position, or its inverse, that a variable has only by following one to its end


def is_unbounded(
    problem: Problem, now: Iterate, frame: Frame, approach: Approach
) -> Bool[Array, " lanes"]:
    """The verdict at the positions that have been evaluated. It bears some noise in f."""
    xp, info, is_free = namespace(now), now.info, now.info.active == 0
    is_outer = np.arange(problem.size) < [*nesting(problem.sense), problem.size][1]
    noise = xp.where(is_free, abs(info.slope), 0).sum(0)
    falls = (is_outer & (problem.sense != 0))[:, None] & ~approach.flat
    falls &= -info.slope * info.active * SETTLED > noise
    falls &= frame.decay(info.active, info.slope, info.curvature) < LOGARITHMIC
    stands = xp.where(is_free, abs(info.step) < SETTLED, approach.levels_off)
    return falls.any(0) & (falls | stands).all(0)


def unbounded_state(problem: Problem, r: PerScalar, held: PerScalar) -> State:
    """That at r, with the variables that are `held` at their ends, and those that follow them."""
    xp = namespace(r, held)
    follows = xp.where(xp.maximum(r, 1 / r) > DIVERGED, xp.sign(r - 1), 0)
    end, none = xp.where(held != 0, held, follows), State.none(r)
    return replace(
        none,
        r=r,
        error=none.error + np.inf,
        end=end,
        constraint=abs(end) * Constraint.ACTIVE,
        f=none.f_error - problem.outer_sense * np.inf,
        status=none.f_error + Status.UNBOUNDED,
    )
