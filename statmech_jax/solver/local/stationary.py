"""The `Extr` variables of a Newton step, eliminated together and with no sign forced.

Their block of the Hessian may have any curvature, and zeros on its diagonal. A Lagrange multiplier
has no curvature at all. It is lent some, which turns its constraint into a penalty and fades with
the gradient, as in stabilised SQP (Wright, 1998). The state stays exact.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, Tree, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, PerLane, PerScalar, to_local
from statmech_jax.solver.landscape import UNROLLED, Expansion
from statmech_jax.solver.local.caps import Site, root_steps
from statmech_jax.solver.local.nested import INNER_SETTLED, nested_move
from statmech_jax.solver.local.pivoted import Square, as_square, inverse_of, product
from statmech_jax.solver.local.records import Flags, Mode, Move, NewtonConfig, NewtonState
from statmech_jax.solver.local.roots import NOISY_STEP, Roots, are_frozen, pressing

PerInner = Float[Array, "inner lanes"]

SOFTEST, STIFFEST = 0.1, 1e-8  # a multiplier's curvature over what its constraint gives it
SINGULAR = 1 / (64 * EPS)  # a condition number that shows a flat direction
ROUNDING = 1e3 * EPS  # of a gradient, over f and the curvatures


class Stationary(NamedTuple):
    """The quadratic model, solved for the `Extr` variables.

    Attributes:
        outer: The expansion in the other variables, which these follow.
        outer_terms: The size of the terms that this adds to their curvatures.
        spread: How far each may move if the terms of another change by their own size.
        step: Newton's step while the others stand still.
        earlier: What that step would be for the gradient at the last position.
        follow: What a step of the others adds to it.
        curvature: A positive measure of how firmly the equations hold each, or 0 if they do not.
        terms: That times the condition number.
        is_rounding: Whether the gradient is zero as far as floats can tell.
    """

    outer: Expansion
    outer_terms: Float[Array, "outer lanes"]
    spread: Square
    step: PerInner
    earlier: PerInner
    follow: Float[Array, "inner outer lanes"]
    curvature: PerInner
    terms: PerInner
    is_multiplier: Bool[Array, "inner lanes"]
    is_rounding: Bool[Array, " lanes"]


def stationary_move(
    problem: Problem,
    state: NewtonState,
    config: NewtonConfig,
    frame: Frame,
    site: Site,
    expansion: Expansion,
    unidentifiable: Flags | None,
) -> Move:
    """The move of a free energy with `Extr` variables. They follow that of the others."""
    xp, n = namespace(state), np.count_nonzero(problem.sense)
    is_frozen = are_frozen(config.pinned, frame) & (problem.sense == 0)[:, None]
    before = xp.asarray(state.residual) * frame.unit
    residual = xp.asarray(expansion.gradient) / frame.unit
    solved = _eliminated(problem.sense, expansion, before, frame, site, is_frozen)
    own = _rows(slice(n, None), (state, config, frame, site))
    if not n:
        move = _own_move(problem, *own, solved, solved.step)
        # Gradients fade in most directions toward infinity, and that makes no state.
        move = move._replace(is_root=move.is_root & ~(config.to_limit & xp.asarray(move.is_loose)))
        return move._replace(state=move.state._replace(residual=residual))

    is_far = (xp.abs(solved.step) > INNER_SETTLED) & ~solved.is_multiplier
    waits = (is_far & (pressing(solved.step, site.side[n:], config.pinned[n:]) == 0)).any(0)
    given, unidentifiable = _rows(slice(n), ((state, config, frame, site), unidentifiable))
    outer = nested_move(
        problem.sense[:n], *given, solved.outer, unidentifiable, waits, solved.outer_terms
    )
    inner = _own_move(problem, *own, solved, solved.step + product(solved.follow, outer.step))
    stacked = lambda a, b: xp.concatenate([a, b]) if b.ndim > 1 else b
    move = jax.tree.map(stacked, outer._replace(is_loose=inner.is_loose), inner)
    return move._replace(state=move.state._replace(residual=residual), value=outer.value)


def _own_move(
    problem: Problem,
    state: NewtonState,
    config: NewtonConfig,
    frame: Frame,
    site: Site,
    solved: Stationary,
    step: PerInner,
) -> Move:
    """The move of the `Extr` variables alone, for their whole Newton `step`."""
    xp, active = namespace(state), pressing(step, site.side, config.pinned)
    roots = Roots.of(problem, state.r, frame, step, active, solved.curvature, solved.terms)
    turn = solved.step * solved.earlier
    has_passed = (turn < 0) & (turn.sum(0) < 0) & ((step * state.taken).sum(0) < 0)
    has_passed |= (abs(roots.pivots.newton) < NOISY_STEP).all(0)  # so that noise ends too
    guarded, stepping = root_steps(state, roots.pivots, has_passed), state.mode == Mode.STEPPING
    return Move(
        state=guarded,
        pivots=roots.pivots,
        step=xp.where(stepping, to_local(guarded.taken, frame.skew), roots.pivots.newton),
        stretch=guarded.taken,
        value=solved.outer.f,
        is_mistaken=np.zeros(1, bool),
        is_root=roots.are_near(frame, solved.is_rounding) & ~roots.are_outside(frame),
        is_loose=roots.are_loose(problem, frame, product(solved.spread, abs(active))),
    )


def _rows(rows: slice, tree: Tree) -> Tree:
    """Some scalars of each array that has them."""
    return jax.tree.map(lambda array: array[rows] if array.ndim > 1 else array, tree)


def _eliminated(
    sense: np.ndarray,
    expansion: Expansion,
    before: PerScalar,
    frame: Frame,
    site: Site,
    is_frozen: Flags,
) -> Stationary:
    """Eliminate the scalars of sense 0. One that `is_frozen` is left to its own equation.

    `before` is the gradient at the last position.
    """
    xp, n = namespace(expansion), np.count_nonzero(sense)
    gradient, hessian = xp.asarray(expansion.gradient), as_square(expansion.hessian)
    identity = np.eye(len(sense), dtype=bool)[..., None]
    hessian = xp.where((is_frozen | is_frozen[:, None]) & ~identity, 0, hessian)
    block, coupling, sizes = hessian[n:, n:], hessian[n:, :n], xp.abs(hessian).sum(1)
    is_multiplier = (block == 0).all(1) & (coupling != 0).any(1)
    if n:
        lent = _lent_curvature(gradient, coupling, sizes)
        block = block - sense[n - 1] * identity[n:, n:] * xp.where(is_multiplier, lent, 0)

    inverse, distance = inverse_of(block), frame.end_distance[n:]
    curvature = distance / product(xp.abs(inverse), distance)
    spread = product(xp.abs(inverse), xp.abs(block))
    condition = (spread * identity[n:, n:]).sum(1)
    floor = ROUNDING * (xp.abs(expansion.f) * distance + sizes[n:])
    is_rounding = (xp.abs(gradient[n:]) <= floor).all(0)
    is_flat = ((condition > SINGULAR) & is_rounding) | ((sizes[n:] == 0) & (gradient[n:] == 0))
    if n:
        # A constraint that holds in a corner of the bounds leaves its multiplier open.
        is_cornered = is_multiplier & ((coupling == 0) | (site.side[:n] != 0)).all(1)
        terms = (xp.abs(coupling) / frame.end_distance[:n]).sum(1)
        is_flat |= is_cornered & (xp.abs(gradient[n:]) <= ROUNDING * terms)
    step = xp.where(is_flat, 0, -product(inverse, gradient[n:]))
    follow = -product(inverse, coupling)
    return Stationary(
        outer=_outer(expansion.f, gradient, hessian, xp.where(is_frozen[n:], 0, step), follow),
        outer_terms=xp.abs(coupling * follow).sum(0),
        spread=spread,
        step=step,
        earlier=-product(inverse, before[n:]),
        follow=follow,
        curvature=xp.where(is_flat, 0, curvature),
        terms=xp.where(sizes[n:] == 0, 0, curvature * condition),
        is_multiplier=is_multiplier,
        is_rounding=is_rounding,
    )


def _lent_curvature(gradient: Array, coupling: Array, sizes: Array) -> PerInner:
    xp, n = namespace(gradient), coupling.shape[1]
    share = xp.clip(xp.abs(gradient).max(0) / sizes.max(0), STIFFEST, SOFTEST)
    return share * xp.where(coupling != 0, coupling**2 / sizes[:n], 0).sum(1)


def _outer(f: PerLane, gradient: Array, hessian: Square, step: Array, follow: Array) -> Expansion:
    xp, n = namespace(gradient), follow.shape[1]
    f = f + (gradient[n:] * step).sum(0) / 2
    gradient = gradient[:n] + product(hessian[:n, n:], step)
    hessian = hessian[:n, :n] + product(hessian[:n, n:], follow)
    if n > UNROLLED:
        return Expansion(f, gradient, hessian)
    return Expansion(f, list(gradient), [list(xp.asarray(hessian[i, : i + 1])) for i in range(n)])
