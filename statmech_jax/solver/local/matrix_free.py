"""The moves of many unknowns, which need only products with the Hessian or the Jacobian.

A minimum takes truncated Newton steps. Equations follow their linearised iteration, as in
`fixed_points`, but within a Krylov subspace. Beside a state both begin from a random disturbance.
It cancels from the step if the state is stable. If not, no Krylov method converges before it has
found the leading unstable mode, and the step then leaves along that.
"""

from functools import lru_cache

import numpy as np
from jaxtyping import Float

from statmech_jax._jax.arrays import fori_loop, namespace
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, PerLane, PerScalar, to_local, to_stretch
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.caps import Site, own_steps
from statmech_jax.solver.local.fixed_points import Course, Jacobian
from statmech_jax.solver.local.iteration import DISTURBANCE, follow_iteration
from statmech_jax.solver.local.krylov import Product, arnoldi, conjugate_gradients
from statmech_jax.solver.local.nested import NEAR_END, diagonal_pivots, is_uphill_step
from statmech_jax.solver.local.pivoted import product
from statmech_jax.solver.local.records import (
    FIRST_CAP,
    Flags,
    Mode,
    Move,
    NewtonConfig,
    NewtonState,
)

PROBES = 6  # random vectors, whose products give the size of each row
BESIDE, DISTURBED = 1e-6, 1e-2  # a residual beside a state, and the disturbance as a share of it
TIGHTEST, LOOSEST = (
    1e-7,
    1e-2,
)  # the share of a small residual that a step may leave, and of a large
UNSOLVED = 0.5  # a share at which a step no longer shows how far the state is


def truncated_newton_move(
    problem: Problem,
    state: NewtonState,
    config: NewtonConfig,
    frame: Frame,
    site: Site,
    expansion: Expansion,
) -> Move:
    """The move of `Min` or of `Max` variables."""
    xp, sense, f, hessian = namespace(state), problem.outer_sense, expansion.f, expansion.operator
    assert hessian
    slope, is_near = sense * xp.asarray(expansion.gradient), frame.end_distance < NEAR_END
    # Scalars beside their ends hardly feel the others, so one product gives all their curvatures.
    outward = xp.sign(state.r - 1) * (is_near | (site.side != 0))
    own = sense * outward * hessian(outward)
    sizes = row_sizes(hessian, slope)
    curvature = xp.where(outward != 0, own, sizes)
    pivots = diagonal_pivots(problem.sense, config, frame, site, expansion, sense * curvature)
    free, barrier = pivots.active == 0, xp.maximum(frame.coleman_li * slope, 0)

    times = lambda v: xp.where(free, sense * hessian(v) + barrier * v, 0)
    diagonal = xp.maximum(abs(own), sizes * xp.where(is_near, 1 / 4, 1)) + barrier
    diagonal, force = xp.where(diagonal > 0, diagonal, 1), xp.where(free, -slope, 0)
    size = abs(force / diagonal).max(0)
    disturbance = free * _disturbance(problem.size, size)
    found = conjugate_gradients(times, force - times(disturbance), diagonal, _tolerance(size))
    escape = found.direction / abs(found.direction).max(0)
    step = disturbance + found.step + xp.where(found.is_concave, escape, 0)

    curvature = xp.where(free, xp.where(found.is_concave, -diagonal, diagonal), pivots.curvature)
    pivots = pivots._replace(curvature=curvature, newton=step)
    guarded = own_steps(state, pivots._replace(curvature=abs(curvature)), frame, site)
    stretch = xp.where(is_near, guarded.taken, to_stretch(step, frame.skew, FIRST_CAP))
    return Move(
        state=guarded,
        pivots=pivots,
        step=xp.where(state.mode == Mode.STEPPING, to_local(stretch, frame.skew), step),
        stretch=stretch,
        value=f + sense * (slope * step).sum(0) / 2,
        is_mistaken=is_uphill_step(problem.sense, state, f, slope),
        is_root=found.is_solved,
    )


def row_sizes(times: Product, like: PerScalar) -> PerScalar:
    """The norm of each row of a matrix, to within a factor of about 2."""
    xp = namespace(like)
    probes = xp.asarray(_random(len(like)))
    add = lambda k, total: total + times(probes[k] + xp.zeros_like(like)) ** 2
    return xp.sqrt(fori_loop(0, PROBES, add, xp.zeros_like(like)) / PROBES)


def krylov_jacobian(expansion: Expansion, distance: PerScalar) -> Jacobian:
    """That of many equations, at each scalar's `end_distance`."""
    xp, residual, jacobian = namespace(distance), expansion.gradient, expansion.operator
    assert jacobian
    unit = distance / distance.max(0)  # in which a scalar beside its end has no huge entries

    def course(held: Flags, down: PerScalar, up: PerScalar) -> Course:
        times = lambda w: xp.where(held, 0, unit * jacobian(w / unit))
        own = xp.where(held, 0, unit * residual)
        disturbance = ~held * unit * _disturbance(len(unit), size := abs(own).max(0))
        space = arnoldi(times, own + times(disturbance), _tolerance(size))
        force = space.norm * (np.arange(len(space.matrix)) == 0)[:, None]
        in_full = lambda move: (disturbance - space.combined(move)) / unit
        found = follow_iteration(force, space.matrix, down, up, in_full)
        inside = lambda v: space.combined(product(found.response, space.projected(unit * v)))
        limit = xp.where(space.left < UNSOLVED, found.limit, xp.sign(found.limit))
        return Course(found.step, limit, lambda v: inside(v) / unit, abs)

    return Jacobian(jacobian, lambda v: abs(jacobian(v)), course)


def _disturbance(count: int, size: PerLane) -> PerScalar:
    """For a residual of this size."""
    return (DISTURBED * namespace(size).minimum(size, BESIDE) + DISTURBANCE) * _random(count)[0]


def _tolerance(size: PerLane) -> PerLane:
    return namespace(size).where(size < BESIDE, TIGHTEST, size.clip(TIGHTEST, LOOSEST))


@lru_cache
def _random(count: int) -> Float[np.ndarray, "probes scalars 1"]:
    return np.random.RandomState(0).normal(size=(PROBES, count, 1))
