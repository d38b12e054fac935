"""The moves of many unknowns, which need only products with the Hessian or the Jacobian.

A minimum takes truncated Newton steps. Equations follow their linearised iteration, as in
`fixed_points`, but within a Krylov subspace.

Beside a state, a random force of the size of rounding is added, and the solve must resolve it. That
force has a part along every mode, however soft. So the solve meets any unstable mode, along which
the step then leaves. A probe gets the opposite force, and so misses by as much as rounding may move
the state: that gives the error of an ill-conditioned one.
"""

from functools import lru_cache

import numpy as np
from jaxtyping import Float

from statmech_jax._jax.arrays import fori_loop, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, PerLane, PerScalar, to_local, to_stretch
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.caps import Site, own_steps
from statmech_jax.solver.local.fixed_points import Course, Jacobian
from statmech_jax.solver.local.iteration import follow_iteration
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

ROW_SAMPLES = 6  # random vectors, whose products give the size of each row
BESIDE = 1e-7  # a residual, in local coordinates, below which a state is at hand
NOISE = EPS / 4  # the random force there
UNRESOLVED_NOISE = 1e-4  # the share of it that a solve may leave: a mode holds 1/√n, 0.007 or more
TIGHTEST, LOOSEST = 1e-7, 1e-2  # further off, the share of the residual that a step may leave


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
    at_ends, row_norms = sense * outward * hessian(outward), row_sizes(hessian, slope)
    diagonal = sense * xp.where(outward != 0, at_ends, row_norms)
    pivots = diagonal_pivots(problem.sense, config, frame, site, expansion, diagonal)
    free, barrier = pivots.active == 0, xp.maximum(frame.coleman_li * slope, 0)

    times = lambda v: xp.where(free, sense * hessian(v) + barrier * v, 0)
    scale = xp.maximum(abs(at_ends), row_norms) + barrier
    scale, force = xp.where(scale > 0, scale, 1), xp.where(free, -slope, 0)
    noise, tolerance = _noise(force / scale, state.mode)
    found = conjugate_gradients(times, force + free * scale * noise, scale, tolerance)
    escape = found.direction / abs(found.direction).max(0)
    step = found.step + xp.where(found.is_concave, escape, 0)

    # No pivot is known. The preconditioner stands in, and is positive only for a stable state.
    curvature = xp.where(free, xp.where(found.is_solved, scale, -scale), pivots.curvature)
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
    return xp.sqrt(fori_loop(0, ROW_SAMPLES, add, xp.zeros_like(like)) / ROW_SAMPLES)


def krylov_jacobian(expansion: Expansion, distance: PerScalar, mode: PerLane) -> Jacobian:
    """The `Jacobian` from products alone, at each scalar's `end_distance`."""
    xp, residual, jacobian = namespace(distance), expansion.gradient, expansion.operator
    assert jacobian
    unit = distance / distance.max(0)  # in which a scalar beside its end has no huge entries

    def course(held: Flags, down: PerScalar, up: PerScalar) -> Course:
        times = lambda w: xp.where(held, 0, unit * jacobian(w / unit))
        scaled = xp.where(held, 0, unit * residual)
        noise, tolerance = _noise(scaled, mode)
        space = arnoldi(times, scaled + ~held * unit * noise, tolerance)
        force = space.norm * (np.arange(len(space.matrix)) == 0)[:, None]
        in_full = lambda move: -space.combined(move) / unit
        found = follow_iteration(force, space.matrix, down, up, in_full)
        inside = lambda v: space.combined(product(found.response, space.projected(unit * v)))
        is_solved = space.residual <= xp.where(noise[0] != 0, tolerance, 1 / 2)
        limit = xp.where(is_solved, found.limit, xp.sign(found.limit))  # or else far off
        return Course(found.step, limit, lambda v: inside(v) / unit, abs)

    return Jacobian(jacobian, lambda v: abs(jacobian(v)), course)


def _noise(residual: PerScalar, mode: PerLane) -> tuple[PerScalar, PerLane]:
    """The force to add to a residual, and the share of their sum that a solve may leave."""
    xp, size = namespace(residual), abs(residual).max(0)
    noise = (size < BESIDE) * xp.where(mode == Mode.STEPPING, NOISE, -NOISE)
    resolving = UNRESOLVED_NOISE * NOISE / (size + NOISE)
    tolerance = xp.where(size < BESIDE, resolving, size.clip(TIGHTEST, LOOSEST))
    return noise * _random(len(residual))[0], tolerance


@lru_cache
def _random(count: int) -> Float[np.ndarray, "probes scalars 1"]:
    return np.random.RandomState(0).normal(size=(ROW_SAMPLES, count, 1))
