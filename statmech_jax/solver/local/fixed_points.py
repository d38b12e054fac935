"""The move of self-consistent equations: along their damped iteration, as far as it is linear."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from statmech_jax._jax.arrays import cond, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, PerScalar, step_between, to_local, to_stretch
from statmech_jax.solver.factors import are_unidentifiable
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.caps import LONGEST, Site, doubled, halved
from statmech_jax.solver.local.iteration import DISTURBANCE, follow_iteration
from statmech_jax.solver.local.krylov import Product
from statmech_jax.solver.local.pivoted import product
from statmech_jax.solver.local.records import (
    Flags,
    LaneFlags,
    Mode,
    Move,
    NewtonConfig,
    NewtonState,
)
from statmech_jax.solver.local.roots import Roots, are_frozen, pressing


class _Care(NamedTuple):
    """How closely the steps keep to the iteration.

    Attributes:
        first: The cap on the first step.
        stride: That on a step at a moderate position.
        moderate: The position up to which it holds. Beyond, a step may halve the excess of ln r.
        nonlinear: The share of a step that nonlinear terms may add.
    """

    first: float
    stride: float
    moderate: float
    nonlinear: float


# A search may end at any stable state, but a given start must end in its own basin.
SEARCHING, FAITHFUL = _Care(2.0, 2.0, 1.0, 1.0), _Care(1e-4, 0.03, 1e4, 0.03)
TURNING_AXES = 4  # the factor on `nonlinear` for a matrix, whose local coordinates turn with it
BESIDE_END, ON_END = 1e-6, 0.01  # an `end_distance`, and what a step to the end leaves of it
UNCHECKED = 1e-6  # a step that is never taken back
FADED = 1e-13  # a row of the Jacobian that is all rounding
ROUNDING_ULPS = 16  # a residual that is zero as far as floats can tell


class Course(NamedTuple):
    """Where the linearised iteration goes.

    Attributes:
        step: As far as there is room.
        limit: Where it ends, or something far off if it diverges.
        response: What a further residual would add to the step.
        spread: How far residuals of some sizes may move the limit.
    """

    step: PerScalar
    limit: PerScalar
    response: Product
    spread: Product


class Jacobian(NamedTuple):
    """What a move needs of one.

    Attributes:
        times: Its product with a vector.
        sizes: |J| v. Without a matrix it is |J v|, which can be smaller.
        course: That of the other unknowns while some are held, with so much room down and up.
    """

    times: Product
    sizes: Product
    course: Callable[[Flags, PerScalar, PerScalar], Course]


def dense_jacobian(expansion: Expansion, distance: PerScalar) -> Jacobian:
    """The `Jacobian` from a matrix, at each scalar's `end_distance`."""
    xp, identity = namespace(distance), np.eye(len(distance))[..., None]
    residual, matrix = xp.asarray(expansion.gradient), xp.asarray(expansion.hessian)
    disturbance = DISTURBANCE * np.cos(np.arange(len(matrix)))[:, None] * distance.min(0) / distance

    def course(held: Flags, down: PerScalar, up: PerScalar) -> Course:
        others = xp.where(held | held[:, None], identity, matrix)
        force = xp.where(held, 0, residual) + product(others, disturbance)
        flow = follow_iteration(force, others, down, up, lambda move: disturbance - move)
        response, spread = partial(product, flow.response), partial(product, abs(flow.inverse))
        return Course(flow.step, flow.limit, response, spread)

    return Jacobian(partial(product, matrix), partial(product, abs(matrix)), course)


def iteration_move(
    problem: Problem,
    is_given: bool,
    state: NewtonState,
    config: NewtonConfig,
    frame: Frame,
    site: Site,
    expansion: Expansion,
    jacobian: Jacobian,
) -> Move:
    """A step of the linearised iteration, cut to a trust radius. `is_given` says whose start it is.

    An unknown that the iteration presses against a bound is held, and the others go on without it.
    The residual at the last position shows the nonlinear terms. Their size over what is allowed is
    the *strain*: it sets the next radius, and above 1 the last step is taken back.
    """
    xp, r, distance = namespace(state), state.r, frame.end_distance
    residual = xp.asarray(expansion.gradient)
    care = FAITHFUL if is_given else SEARCHING
    stride = xp.maximum(xp.sqrt(xp.maximum(r, 1 / r) / care.moderate) - 1, care.stride)
    cap = xp.minimum(state.cap, xp.where(xp.isnan(state.f), care.first, stride))

    def course_without(held: Flags) -> Course:
        """The course of the others while these stand still."""
        down = xp.where(held | (site.side < 0), np.inf, -to_local(-cap, frame.skew))
        up = xp.where(held | (site.side > 0), np.inf, to_local(cap, frame.skew))
        return jacobian.course(held, down, up)

    # Whether an end is a stable fixed point shows only with its unknown free to go there.
    frozen = are_frozen(config.pinned, frame)
    whole = course_without(frozen)
    active = pressing(whole.limit, site.side, config.pinned)
    held = active != 0
    back = step_between(r, state.accepted, frame.skew)
    mismatch = residual + jacobian.times(back) - xp.asarray(state.residual) / frame.unit
    read = lambda course: (course.step, course.limit, abs(course.response(mismatch)))
    others = lambda: read(course_without(held | are_unidentifiable(problem, active)))
    within_room, in_the_end, error = cond((held & ~frozen).any(), others, lambda: read(whole))
    # An unknown that only the held ones keep off its own end joins them.
    follows_to_end = (
        held.any(0) & (distance < BESIDE_END) & (abs(whole.limit - xp.sign(r - 1)) < ON_END)
    )
    limit = xp.where(frozen, -residual, xp.where(held | follows_to_end, whole.limit, in_the_end))
    relaxation_time = whole.spread(1 / distance) * distance
    curvature = distance**2 / xp.minimum(relaxation_time, LONGEST)
    roots = Roots.of(problem, r, frame, limit, active, curvature, distance**2)
    is_limited = (state.mode == Mode.STEPPING) & ~roots.unidentifiable & ~follows_to_end
    step = xp.where(is_limited, within_room, roots.pivots.newton)
    step = xp.where(held | (step * site.side > 0), 0, step)
    taken = to_stretch(step, frame.skew, cap)

    length = xp.abs(back).max(0)
    allowed = care.nonlinear * (TURNING_AXES if problem.factorised else 1) * length
    strain = xp.where((step != 0) & is_limited & (length > UNCHECKED), error / allowed, 0).max(0)

    after = _with_next_cap(state, cap, taken, may_grow=~(config.polishing | (strain > 1 / 2)))

    rounding = ROUNDING_ULPS * xp.maximum(frame.ulp, EPS / distance)
    is_near = roots.are_near(frame, (held | (xp.abs(residual) <= rounding)).all(0))
    # An unknown that runs away ends where its step is lost in rounding.
    has_faded = frame.is_far_out(r) & (jacobian.sizes(xp.ones_like(r)) < FADED)
    return Move(
        state=after._replace(residual=residual * frame.unit),
        pivots=roots.pivots,
        step=step,
        stretch=taken,
        value=expansion.f + (xp.asarray(expansion.f_gradient) * step).sum(0),
        is_mistaken=strain > 1,
        is_root=is_near & ~has_faded.any(0) & (config.to_limit | ~roots.are_outside(frame)),
        is_loose=roots.are_loose(problem, frame, whole.spread(jacobian.sizes(abs(active)))),
    )


def _with_next_cap(
    state: NewtonState, cap: PerScalar, taken: PerScalar, may_grow: LaneFlags
) -> NewtonState:
    """The radius halves if the step that is `taken` turns round, and may else double."""
    xp = namespace(state)
    half = halved(xp.abs(state.taken).max(0))
    overshot = ((taken * state.taken).sum(0) < 0) & (xp.abs(taken).max(0) > half)
    grown = xp.where(may_grow, doubled(cap), cap)
    return state._replace(cap=xp.where(overshot, half, grown), taken=taken)
