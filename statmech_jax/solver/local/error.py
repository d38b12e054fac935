"""Whether a state stands and how accurate it is, from probes beside it.

Newton's step from a probe must lead back to the state. The first probe usually does so to a few
roundings. If it does not, the state is polished, and probes move outward until five in a row lead
back: their scatter is the error, and a curvature that changes within it is zero within rounding.
All distances are relative to the position r.
"""

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import Frame, PerLane, PerScalar, stretched, to_stretch
from statmech_jax.solver.local.records import Flags, Iterate, NewtonInfo
from statmech_jax.solver.local.step import PROBE_ULPS
from statmech_jax.solver.states import SAME_F

FIRST_OFFSET = 3e-8  # of the single probe: its square, which Newton's step misses by, is rounding
LEAST_OFFSET, LAST_OFFSET = 1e-14, 0.4  # of the probes beside a polished state
LEAST_ROOT_OFFSET = 1e-15  # a conjugate on the whole line may be of order 1e-9, and far from linear
PASSED_GROWTH, MISSED_GROWTH = 1.1, 8  # of the offset from one probe to the next
MOST_MISS = 30  # offsets: a larger miss says nothing on how far out the next probe should lie
LONGEST_RETURN = 1e3  # keeps a wild step finite
PASSES, MOST_PROBES = 5, 40
LUCK = 100  # a single probe can come close by chance, so it must beat the tolerance by this factor
ALLOWED_ULPS = 24  # an error that is all that float64 resolves
SINGLE_ERROR, SCATTER_ERROR, SOFT_ERROR = 10, 3, 4  # the error over the miss, by kind of evidence
KINK_ERROR, NOISE_ERROR = 1e-5, 10  # of a state that stands only as a kink, or as noise at an end
KINK_RANGE = (1e-6, 1e-3)  # offsets at which rounding is past, and the rest of f does not yet show
SOFT_RANGE = 0.06  # beyond this offset any curvature may change by half
LEAST_RESPONSE = 0.1  # at a flat minimum Newton's step is a fixed share of the offset
CANCELLED = 1e-12  # a share of its terms below which slope and curvature show a flat valley
BESIDE_END = 1e-6  # an `end_distance` at which the gradient may be all noise
ROUNDED_END = 0.1  # an `end_distance` below which the rounding of x shows in f
MISMATCH_NOISE, LEAST_NOISE, TERM_NOISE = 8, 1e-13, 16 * EPS  # see `_f_error`
WALL = 1e-6  # a change of f within the error, relative to max(1, |f|), that no flat minimum has
QUADRATIC_RANGE = 1e-2  # an error beyond which f no longer follows its curvature


class ErrorProbeState(eqx.Module):
    """The evidence so far on a polished state.

    Attributes:
        probes: How many have been read.
        passes: How many in a row led back.
        offset: The distance of the present probe.
        curvature: That at the first probe.
        scatter: The largest miss among the passes.
        soft: Whether the curvature changed among the passes.
        points_away: Whether a step pointed away from the state, as it never does beside a kink.
        cancelled: Whether slope and curvature both cancelled at the first probe.
    """

    probes: PerLane
    passes: PerLane
    offset: PerScalar
    curvature: PerScalar
    scatter: PerScalar
    soft: Flags
    points_away: Bool[Array, " lanes"]
    cancelled: Flags

    @staticmethod
    def start(problem: Problem, r: PerScalar) -> "ErrorProbeState":
        """The evidence before the first probe."""
        zero = namespace(r).zeros_like(r)
        return ErrorProbeState(
            probes=zero[0],
            passes=zero[0],
            offset=zero + (LEAST_OFFSET if problem.sense.all() else LEAST_ROOT_OFFSET),
            curvature=zero,
            scatter=zero,
            soft=zero != 0,
            points_away=zero[0] != 0,
            cancelled=zero != 0,
        )


class Verdict(eqx.Module):
    """What the probes have shown.

    Attributes:
        found: The state stands.
        rough: It stands only as a kink, or as noise beside an end.
        refuted: It is no state.
        error: Its error in v.
        inexact: Whether that exceeds the tolerance.
        critical: Where its curvature is zero.
        f_error: The rounding error of its f.
    """

    found: Bool[Array, " lanes"]
    rough: Bool[Array, " lanes"]
    refuted: Bool[Array, " lanes"]
    error: PerScalar
    inexact: Bool[Array, " lanes"]
    critical: Flags
    f_error: PerLane


def is_close(miss: Array, tolerance: ArrayLike, ulp: Array) -> Array:
    """Whether a single probe settles it."""
    return miss <= namespace(tolerance).minimum(tolerance, FIRST_OFFSET) / LUCK + 2 * ulp


def single_probe_error(miss: Array, ulp: Array) -> Array:
    """The error of a state that a single probe has settled."""
    return namespace(miss).maximum(SINGLE_ERROR * miss, 2 * ulp)


def judge(
    now: Iterate,
    frame: Frame,
    polished: Array,
    before: ErrorProbeState,
    tolerance: ArrayLike,
    resolution: float,
) -> tuple[Verdict, ErrorProbeState]:
    """The verdict after each lane's probe, and the evidence with that probe."""
    xp, state, info = namespace(now), now.state, now.info
    free, finite = info.active == 0, xp.isfinite(info.value)
    landing = stretched(state.r, to_stretch(info.step, frame.skew, LONGEST_RETURN))
    miss = xp.where(free, xp.abs(landing / state.accepted - 1), 0)
    close = is_close(miss, tolerance, frame.ulp)
    if resolution:
        close |= miss < xp.minimum(resolution, tolerance / SINGLE_ERROR)
    clean = finite & (~free | (close & (info.curvature > 0))).all(0)

    after, passes = _add_probe(before, info, state.r / state.accepted - 1, miss, frame)
    settled = after.passes >= PASSES
    out_of_room = (~(passes & finite) & (before.offset >= LAST_OFFSET)).any(0)
    given_up = polished & ~settled & (out_of_room | (after.probes >= MOST_PROBES))
    valley = given_up & after.cancelled.any(0)
    at_end = (frame.end_distance < BESIDE_END) & (info.curvature > 0)
    rough = given_up & finite & ~valley & (~after.points_away | (passes | at_end).all(0))

    scattered = xp.maximum(
        after.scatter * xp.where(after.soft, SOFT_ERROR, SCATTER_ERROR), 2 * frame.ulp
    )
    error = xp.where(polished, scattered, single_probe_error(miss, frame.ulp))
    roughness = xp.where(
        after.points_away & ~passes, NOISE_ERROR, xp.maximum(KINK_ERROR, 2 * frame.ulp)
    )
    error = xp.where(free, xp.where(valley, 1, xp.where(rough, roughness, error)), 0)
    f_error = _f_error(now, frame, xp.where(valley, 0, error))
    # Far out, a narrow valley only looks flat, and f is too coarse there to show its slope.
    is_flat = valley & (f_error <= SAME_F * xp.maximum(1, abs(state.f)))
    # Nor is a steep wall a flat minimum, though its curvature changes as much.
    is_soft = polished & settled & after.soft
    is_wall = is_soft.any(0) & (f_error > WALL * xp.maximum(1, abs(state.f)))
    verdict = Verdict(
        found=xp.where(polished, settled | rough | valley, clean),
        rough=rough,
        refuted=given_up & ~rough & ~valley,
        error=error,
        inexact=rough | is_wall | (error > tolerance + ALLOWED_ULPS * frame.ulp).any(0),
        critical=(is_soft & ~is_wall) | (is_flat & after.cancelled),
        f_error=f_error,
    )
    return verdict, after


def next_probe(now: Iterate, frame: Frame, evidence: ErrorProbeState) -> PerScalar:
    """Where to probe. All variables change sides each time, and every other one skips a turn."""
    xp, r = namespace(now), now.state.accepted
    odd = (np.arange(len(r)) % 2 == 1)[:, None]
    turns = evidence.probes + xp.where(odd, xp.floor(evidence.probes / 2), 0)
    side = 1 - 2 * (turns - 2 * xp.floor(turns / 2))
    away = side * xp.maximum(evidence.offset, PROBE_ULPS * frame.ulp)
    return xp.where(now.info.active == 0, r * (1 + away), r)


def _add_probe(
    before: ErrorProbeState, info: NewtonInfo, offset: PerScalar, miss: PerScalar, frame: Frame
) -> tuple[ErrorProbeState, Flags]:
    """The evidence with one more probe, and the variables that pass it."""
    xp, curvature, distance = namespace(info), info.curvature, abs(offset)
    free, finite, is_first = info.active == 0, xp.isfinite(info.value), before.probes == 0
    first = xp.where(is_first, curvature, before.curvature)
    soft = xp.abs(curvature - first) > xp.maximum(xp.abs(curvature), xp.abs(first)) / 2
    soft &= free & (distance < SOFT_RANGE)
    leads_back = (curvature > 0) & (miss <= distance / 2 + frame.ulp)
    is_like_flat_minimum = (
        soft & (xp.abs(info.step) > LEAST_RESPONSE * distance) & (miss < 3 * distance)
    )
    is_like_flat_minimum &= (curvature >= 0) | (
        before.passes > 0
    )  # a flat maximum never begins to pass
    flat = free & (curvature == 0) & (info.slope == 0) & (before.offset >= LAST_OFFSET)
    passes = ~free | leads_back | is_like_flat_minimum | flat
    passed = finite & passes.all(0)
    beside_kink = ~passes & (distance > KINK_RANGE[0]) & (distance < KINK_RANGE[1])
    cancelled = free & (xp.abs(curvature) + xp.abs(info.slope) <= CANCELLED * info.terms)
    cancelled &= info.terms < np.inf  # an overflow is no flat valley
    farther = MISSED_GROWTH * xp.maximum(before.offset, xp.fmin(miss / 2, MOST_MISS * distance))
    following = xp.where(passes & finite, PASSED_GROWTH * before.offset, farther)
    after = ErrorProbeState(
        probes=before.probes + 1,
        passes=xp.where(passed, before.passes + 1, 0),
        offset=xp.minimum(following, LAST_OFFSET),
        curvature=first,
        scatter=xp.where(passed, xp.maximum(before.scatter, xp.where(flat, 1, miss)), 0),
        soft=passed & (before.soft | soft | flat),
        points_away=before.points_away | (beside_kink & ~(info.step * offset < 0)).any(0),
        cancelled=xp.where(is_first, cancelled, before.cancelled),
    )
    return after, passes


def _f_error(now: Iterate, frame: Frame, error: PerScalar) -> PerLane:
    """The rounding of f, and what the error of the position adds.

    The rounding shows in the mismatch between f at the state and its extrapolation from the probe.
    But the terms of f are seldom larger than x² times its curvature, and often far smaller. Where
    they cancel, so do those of the gradient, whose rounding is the curvature times the error.
    """
    xp, f, free = namespace(now), now.state.f, now.info.active == 0
    curvature = xp.where(free, xp.abs(now.info.curvature), 0)
    seen = xp.maximum(MISMATCH_NOISE * xp.abs(now.info.value - f), LEAST_NOISE * xp.abs(f))
    terms = xp.where(free, curvature * xp.maximum(frame.ulp / EPS, 1) ** 2, np.inf)
    near_end = xp.where(frame.end_distance < ROUNDED_END, PROBE_ULPS * frame.ulp, 0)
    moved = (curvature * (xp.minimum(error, QUADRATIC_RANGE) ** 2 + near_end)).sum(0)
    noise = xp.minimum(error, FIRST_OFFSET) - ALLOWED_ULPS * xp.maximum(frame.ulp, EPS)
    cancelled = (curvature * xp.maximum(noise, 0) * xp.minimum(frame.ulp / EPS, 1)).sum(0)
    return 4 * EPS * xp.abs(f) + xp.minimum(seen, TERM_NOISE * terms.sum(0)) + cancelled + moved
