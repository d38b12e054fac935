"""One safeguarded Newton step: a move is proposed, and then taken, taken back, or the last."""

from statmech_jax._jax.arrays import namespace, select
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, stretched
from statmech_jax.solver.factors import are_unidentifiable
from statmech_jax.solver.landscape import Expansion
from statmech_jax.solver.local.caps import NOISE, Site, halfway_back
from statmech_jax.solver.local.fixed_points import dense_jacobian, iteration_move
from statmech_jax.solver.local.matrix_free import krylov_jacobian, truncated_newton_move
from statmech_jax.solver.local.nested import SHORT, has_leapt, nested_move
from statmech_jax.solver.local.records import (
    Iterate,
    Mode,
    NewtonConfig,
    NewtonInfo,
)
from statmech_jax.solver.local.roots import NOISY_STEP
from statmech_jax.solver.local.spectrum import with_absolute_eigenvalues
from statmech_jax.solver.local.stationary import stationary_move
from statmech_jax.solver.states import SAME_F, SAME_POSITION

CONVERGED = 2e-9  # a step whose square is rounding, even where f curves sharply
WANDERING = 20  # resolutions: a soft variable's last step that may be noise, as the probe will tell
PROBE_ULPS = 4  # the least distance of a probe


def newton_step(
    problem: Problem,
    is_given: bool,
    now: Iterate,
    config: NewtonConfig,
    frame: Frame,
    expansion: Expansion,
) -> Iterate:
    """Move the lanes that step, and record what the probe shows in those that probe.

    A start that `is_given` by the user keeps to its basin: see `has_leapt` and `fixed_points`.
    """
    xp, state, f = namespace(now), now.state, expansion.f
    site, stepping = Site.of(state, config, frame), state.mode == Mode.STEPPING
    if (change := problem.model.reparametrization) and change.coupled:
        coupled = problem.per_scalar(lambda name, _: name in change.coupled)
        expansion = with_absolute_eigenvalues(expansion, problem.sense, coupled, stepping)
    given = state, config, frame, site, expansion
    # At the search bounds, an unidentifiable factor still looks for where f would fall.
    unidentifiable = (
        are_unidentifiable(problem, config.pinned * config.to_limit) if problem.factorised else None
    )
    if problem.is_equations:
        distance = frame.end_distance
        if problem.is_matrix_free:
            jacobian = krylov_jacobian(expansion, distance, state.mode)
        else:
            jacobian = dense_jacobian(expansion, distance)
        move = iteration_move(problem, is_given, *given, jacobian)
    elif problem.is_matrix_free:
        move = truncated_newton_move(problem, *given)
    elif problem.sense.all():
        move = nested_move(problem.sense, *given, unidentifiable)
    else:
        move = stationary_move(problem, *given, unidentifiable)
    pivots, stretch, value = move.pivots, move.stretch, move.value
    free, moved = pivots.active == 0, xp.clip(stretched(state.r, stretch), site.low, site.high)

    finite = xp.isfinite(f) & xp.isfinite(move.step).all(0)
    good = finite & ~move.is_mistaken
    if is_given and problem.is_plain_extremum:
        good &= ~has_leapt(expansion, state.r, state.accepted, state.f)
    spent = state.steps_left <= 1
    resolution = problem.resolution * xp.where(spent, WANDERING, 1)
    least = xp.where(config.polishing, NOISE, xp.maximum(CONVERGED, resolution))
    small = xp.abs(stretch) < least + 2 * frame.ulp
    stopped = good & (small.all(0) | (spent & config.polishing))
    converged = stopped & move.is_root
    failed = ~converged & (stopped | spent | (~finite & xp.isnan(state.f)))
    # A long step, as onto a bound, may yet prove to be uphill, and be taken back.
    known = xp.abs(moved - xp.clip(config.known, site.low, site.high)) <= SAME_POSITION * moved
    merged = good & (known & (xp.abs(stretch) < SHORT)).all(0)
    merged &= xp.abs(value - config.known_f) <= SAME_F * xp.abs(value)

    probe = xp.where(free, xp.maximum(config.probe_offset, PROBE_ULPS * frame.ulp), 0)
    is_smooth = (abs(pivots.newton) < NOISY_STEP).all(0)  # at a kink the model points elsewhere
    forward = move.state._replace(
        r=xp.where(converged, moved * (1 + probe), moved),
        accepted=xp.where(converged, moved, state.r),
        f=xp.where(converged & is_smooth, value, f),
    )
    mode = xp.where(converged, Mode.PROBING, xp.where(failed, Mode.FAILED, Mode.STEPPING))
    mode = xp.where(merged, Mode.MERGED, mode)
    after = select(stepping, select(good, forward, halfway_back(state)), state)._replace(
        steps_left=state.steps_left - stepping,
        mode=xp.where(stepping, mode, xp.maximum(state.mode, Mode.PROBED)),
    )
    info = NewtonInfo(
        value, pivots.slope, pivots.curvature, pivots.terms, pivots.active, move.step, move.is_loose
    )
    return Iterate(after, info)
