"""Whether a variable that has stalled is on the plateau of f toward an infinite end.

Long before any bound, a gradient such as 1 - tanh x is lost in rounding, and that of 1/(1 + e^x)
overflows. The steps stop there, but no probe leads back. Some more probes then tell a plateau
from a flat minimum: at the stall and far beyond it f must not depend on the variable, and further
inside the slope must rise far above both, and point outward. Such a variable is *frozen*: it stays
where it is while the others go on, and counts as being at its end.
"""

from typing import NamedTuple

import equinox as eqx
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.solver.chart import Frame, PerLane, PerScalar
from statmech_jax.solver.local.error import ErrorProbeState
from statmech_jax.solver.local.records import Flags, Iterate, Mode, NewtonInfo, NewtonState

UNRESOLVED = 1e-2  # the offset of a probe, from which on a variable has stalled
NEGLIGIBLE = 1e-6  # a slope or a curvature, relative to max(1, |f|), that may be on a plateau
# Positions over that of the stall. The first is clear of an overflow, and the last is squared
# from probe to probe, so that the slope is read as far out as it can be.
AT_STALL, BEYOND, FAR_BEYOND, FIRST_INSIDE = 1 - 1e-6, 3.0, 1e6, 0.8
MOST_PROBES = 10  # the last lies six decades inside
CONTRAST = 1e3  # of the slope inside over what is left of it on the plateau
OVERFLOW_CONTRAST = 1e47  # a further factor where f is NaN beyond: no edge of a domain is so flat
UNAFFECTED = 1e-7  # the relative change of another variable's slope that is none
DIVERGING = 0.9  # a power of the distance in f whose force outgrows any logarithm


class PlateauProbeState(eqx.Module):
    """The evidence so far.

    Attributes:
        side: -1 or +1 for a variable that is frozen or on trial, toward its infinite end.
        frozen: Which of those have passed.
        reference: For them, what is left of slope and curvature. For the others, their slope.
        probes: The number of the probe under way, 0 before a trial, and -1 after one that failed.
        ratio: The position of that probe over that of the stall.
        interrupted: The `Mode` to go back to.
    """

    side: PerScalar
    frozen: Flags
    reference: PerScalar
    probes: PerLane
    ratio: PerLane
    interrupted: PerLane

    @staticmethod
    def start(r: PerScalar) -> "PlateauProbeState":
        """Nothing frozen, and nothing on trial."""
        zero = namespace(r).zeros_like(r)
        return PlateauProbeState(zero, zero != 0, zero, zero[0], zero[0], zero[0])

    @property
    def is_probing(self) -> Bool[Array, " lanes"]:
        """Whether a trial is under way."""
        return self.probes > 0

    @property
    def drop(self) -> PerLane:
        """How far f can still fall between the frozen variables and their ends."""
        return namespace(self).where(self.frozen, self.reference, 0).sum(0)

    def position(self, newton: NewtonState) -> PerScalar:
        """Where the probe lies."""
        xp, r = namespace(self), newton.accepted
        moved = xp.where(self.side > 0, r * self.ratio, r / self.ratio)
        return xp.where((self.side != 0) & ~self.frozen, moved, r)


class PlateauTest(NamedTuple):
    """The evidence after one more probe, and the lanes whose test has ended with it."""

    state: PlateauProbeState
    passed: Bool[Array, " lanes"]
    failed: Bool[Array, " lanes"]


def stalled(now: Iterate, frame: Frame, probes: ErrorProbeState) -> Flags:
    """The free variables that ran out of steps or that no probe leads back to, where f is flat."""
    xp, newton = namespace(now), now.state
    failed = newton.mode == Mode.FAILED
    is_lost = failed | ((newton.mode == Mode.PROBED) & (probes.offset > UNRESOLVED))
    curvature = xp.where(failed, now.info.curvature, probes.curvature)
    is_flat = ~(xp.abs(curvature) > NEGLIGIBLE * xp.maximum(1, xp.abs(newton.f)))
    return is_lost & is_flat & (now.info.active == 0) & (frame.infinite_side(newton.accepted) != 0)


def try_plateau(
    before: PlateauProbeState, now: Iterate, frame: Frame, suspects: Flags
) -> PlateauTest:
    """Open a trial of `suspects`, or read its probe.

    | probe   | lies         | and the trial goes on if                                      |
    |---------|--------------|---------------------------------------------------------------|
    | 1       | at the stall | slope and curvature are negligible; they become the reference |
    | 2       | beyond it    | f does not rise there, and no other variable feels the move   |
    | 3       | far beyond   | f has met no wall, as it does around a flat bottom            |
    | 4, 5, … | ever inward  | the slope is still lost; one that shows must point outward    |
    """
    xp, info, mode = namespace(now), now.info, now.state.mode
    opens = (before.probes == 0) & suspects.any(0)
    reads = before.is_probing & (mode == Mode.PROBED)
    at_stall, beyond, far = (reads & (before.probes == number) for number in (1, 2, 3))
    inside, negligible = reads & (before.probes > 3), NEGLIGIBLE * xp.maximum(1, abs(now.state.f))

    size = xp.abs(info.slope) + xp.abs(info.curvature)
    on_trial = (before.side != 0) & ~before.frozen
    on_trial &= ~at_stall | (size <= NEGLIGIBLE * xp.maximum(1, xp.abs(info.value)))
    farther = xp.where(xp.isfinite(size), size, OVERFLOW_CONTRAST * before.reference)
    reference = xp.where(at_stall & ~before.frozen, info.slope, before.reference)
    reference = xp.where(at_stall & on_trial, size, reference)
    reference = xp.where(beyond & on_trial, xp.maximum(reference, farther), reference)

    is_clear = on_trial & (xp.abs(info.slope) > CONTRAST * before.reference)
    passed = inside & (is_clear == on_trial).all(0)
    failed = inside & (is_clear & (info.slope * before.side > 0)).any(0)
    failed |= beyond & ((before.side == 0) & _is_disturbed(now, frame, before.reference)).any(0)
    has_risen = far & (abs(info.value - now.state.f) > negligible)
    failed |= (beyond | has_risen) & (on_trial & _is_confined(info, before.side)).any(0)
    failed |= reads & (~on_trial.any(0) | (~passed & (before.probes >= MOST_PROBES)))
    passed &= ~failed

    side = xp.where(before.frozen | (on_trial & ~failed), before.side, 0)
    ratio = xp.where(far, FIRST_INSIDE, xp.where(inside, before.ratio**2, before.ratio))
    ratio = xp.where(beyond, FAR_BEYOND, ratio)
    after = PlateauProbeState(
        side=xp.where(opens & suspects, frame.infinite_side(now.state.accepted), side),
        frozen=before.frozen | (passed & on_trial),
        reference=reference,
        probes=xp.where(passed, 0, xp.where(failed, -1, before.probes + (opens | reads))),
        ratio=xp.where(opens, AT_STALL, xp.where(at_stall, BEYOND, ratio)),
        interrupted=xp.where(opens, mode, before.interrupted),
    )
    return PlateauTest(after, passed, failed)


def _is_confined(info: NewtonInfo, side: PerScalar) -> Flags:
    """Where f rises again beyond the stall, however slightly, as under a tiny penalty.

    The slope that a partner beside its end leaves has no curvature, and vanishes at that end.
    """
    rise = info.slope * side
    return (rise > 0) & ((info.curvature > rise / 4) | (abs(info.active) == abs(side)).all(0))


def _is_disturbed(now: Iterate, frame: Frame, slope_at_stall: PerScalar) -> Flags:
    """The variables that would not stay where they are if the stalled ones went on."""
    xp, info = namespace(now), now.info
    change = info.slope - slope_at_stall
    feels = xp.abs(change) > UNAFFECTED * (xp.abs(slope_at_stall) + xp.abs(info.curvature))
    # A conjugate variable takes force away from its partner, in proportion to its own size.
    outgrows = frame.decay(info.active, slope_at_stall, info.curvature) < DIVERGING
    return feels & ~((info.active != 0) & ((change * info.active < 0) | outgrows))
