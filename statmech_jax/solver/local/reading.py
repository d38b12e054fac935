"""What the last evaluation of a start shows: whether its steps have ended at a state, and which."""

from dataclasses import replace
from typing import NamedTuple

from jax.typing import ArrayLike

from statmech_jax._jax.arrays import if_any, namespace
from statmech_jax.core.problem import Problem
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import Frame, has_infinite_end
from statmech_jax.solver.factors import in_matrices, tolerance_of_scalars
from statmech_jax.solver.local.ends import COARSE_ULP, Approach, approach_of, state_of
from statmech_jax.solver.local.error import ErrorProbeState, Verdict, judge
from statmech_jax.solver.local.plateau import PlateauTest, stalled, try_plateau
from statmech_jax.solver.local.records import Iterate, LaneFlags, Mode, NewtonInfo
from statmech_jax.solver.local.stages import Stage, StartState
from statmech_jax.solver.states import RESOLVED, State


class Reading(NamedTuple):
    """The evidence in each lane.

    Attributes:
        now: The evaluation. Its active constraints are the bounds that hold a variable.
        fixed: The same, in which a variable on a plateau counts as held too.
        probes: The evidence of the perturbations, with the last one.
        state: Where the steps have arrived. It counts only where it `is_found`.
        is_admissible: Whether f has a finite limit at each bound that holds a variable.
        is_noisy: Whether f falls without limit toward an end that floats cannot approach. The
            other variables then wander in its rounding, and only the push on the bound matters.
        is_probed: Whether the evaluation was a perturbation of a state.
        has_failed: Whether the steps have run out, or f is not finite.
        is_found: Whether the state stands.
        is_over: Whether the stage has ended, with a state or without.
    """

    now: Iterate
    fixed: Iterate
    plateau: PlateauTest
    probes: ErrorProbeState
    verdict: Verdict
    approach: Approach
    state: State
    is_admissible: LaneFlags
    is_noisy: LaneFlags
    is_probed: LaneFlags
    has_failed: LaneFlags
    is_found: LaneFlags
    is_over: LaneFlags


def read(
    problem: Problem, start: StartState, info: NewtonInfo, frame: Frame, tolerance: ArrayLike
) -> Reading:
    """The reading of `info`, with the `frame` of the accepted positions."""
    xp, newton, searching = namespace(start), start.newton, start.stage == Stage.SEARCH
    plateau = _test_plateaus(problem, start, info, frame)
    is_due = ~plateau.state.is_probing & ~start.plateau.is_probing  # that test interrupts all else
    is_probed, has_failed = (is_due & (newton.mode == m) for m in (Mode.PROBED, Mode.FAILED))
    info = info._replace(active=xp.where(start.plateau.side != 0, 0, info.active))
    now = Iterate(newton, info)
    fixed = Iterate(newton, info._replace(active=info.active + plateau.state.side))

    allowed = tolerance_of_scalars(problem, frame, tolerance)
    verdict, probes = judge(
        fixed, frame, start.polishing, start.probes, allowed, problem.resolution
    )
    verdict = _beside_ends(problem, start, frame, verdict, tolerance)
    approach = approach_of(problem, now, frame, searching)
    was_admitted = start.best.exists & (start.at_search_bound.active != 0)
    is_admissible = xp.all(approach.levels_off | was_admitted, 0)
    is_noisy = searching & ~is_admissible & ((info.active == 0) | (frame.ulp > COARSE_ULP)).all(0)
    needs_no_accuracy = (is_noisy | (start.stage == Stage.INSIDE)) & xp.isfinite(info.value)
    is_found = is_probed & (verdict.found | needs_no_accuracy)
    return Reading(
        now=now,
        fixed=fixed,
        plateau=plateau,
        probes=probes,
        verdict=verdict,
        approach=approach,
        state=state_of(problem, start, info, frame, verdict, approach),
        is_admissible=is_admissible,
        is_noisy=is_noisy,
        is_probed=is_probed,
        has_failed=has_failed,
        is_found=is_found,
        is_over=is_found | (is_probed & verdict.refuted) | has_failed,
    )


def _test_plateaus(
    problem: Problem, start: StartState, info: NewtonInfo, frame: Frame
) -> PlateauTest:
    """`try_plateau`, for the models and the starts that may need it."""
    now, before, none = Iterate(start.newton, info), start.plateau, start.polishing & False
    may_end = has_infinite_end(problem) and problem.sense.any()
    is_unclear = start.polishing | (now.state.mode == Mode.FAILED) | before.is_probing

    def test() -> PlateauTest:
        suspects = stalled(now, frame, start.probes) & ~start.is_undefined & ~in_matrices(problem)
        return try_plateau(before, now, frame, suspects)

    return if_any(may_end and is_unclear, test, PlateauTest(before, none, none))


def _beside_ends(
    problem: Problem, start: StartState, frame: Frame, verdict: Verdict, tolerance: ArrayLike
) -> Verdict:
    """`verdict`, corrected for what perturbations cannot see beside an end."""
    xp, newton = namespace(start), start.newton
    # On a plateau, f may still fall by more than the tolerance.
    inexact = verdict.inexact | (start.plateau.drop > tolerance * xp.maximum(1, xp.abs(newton.f)))
    # A curvature that vanishes only within a few floats of an end is a saturated tanh's.
    is_saturated = (start.stage != Stage.SEARCH) & (frame.ulp > COARSE_ULP).any(0)
    critical = verdict.critical & ~(is_saturated & (start.best.status != Status.CRITICAL))
    if not problem.sense.all():
        # Far out, an equation that no perturbation moves may just have faded toward infinity.
        is_faint = frame.is_far_out(newton.accepted) & (verdict.error > RESOLVED)
        critical &= ~(is_faint & (problem.sense == 0)[:, None]).any(0)
    return replace(verdict, inexact=inexact, critical=critical)
