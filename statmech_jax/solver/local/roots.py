"""What variables without a sense have in common: `Extr` ones, and the unknowns of equations.

They report as if each had a positive curvature of its own, and a slope that gives its share of the
joint step. So the probes and the ends treat them like all others. But no bound excuses their
equations: one that presses against a bound must have its root at the end.
"""

from typing import NamedTuple

from jaxtyping import Bool

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.core.problem import Problem
from statmech_jax.solver.chart import LIMIT_FAR, Frame, PerScalar
from statmech_jax.solver.factors import are_factors, are_unidentifiable
from statmech_jax.solver.local.caps import LONGEST
from statmech_jax.solver.local.nested import centring
from statmech_jax.solver.local.records import Flags, Pivots

NOISY_STEP = 1e-4  # a Newton step that rounding may explain, once the caps have closed in
# By how many distances Newton's step may overshoot a root on the end: that of a power of the
# distance, and that of its logarithm.
PAST_ROOT, PAST_END = 4, 1e3
LOOSE = 1e-6  # a response to the distance of a search bound that is more than linear


class Roots(NamedTuple):
    """The last scalars of a problem, with the joint step that would solve their equations."""

    pivots: Pivots
    unidentifiable: Flags

    @staticmethod
    def of(
        problem: Problem,
        r: PerScalar,
        frame: Frame,
        step: PerScalar,
        active: PerScalar,
        curvature: PerScalar,
        terms: PerScalar,
    ) -> "Roots":
        """The record of a joint `step`."""
        xp = namespace(step)
        # From a limit bound, a root may lie a hundred decades away.
        slope = -curvature * xp.clip(step, -LIMIT_FAR, LIMIT_FAR)
        newton = xp.where(active == 0, xp.clip(step, -LONGEST, LONGEST), 0)
        pivots = Pivots(slope, curvature, terms, active, newton)
        if not problem.factorised:
            return Roots(pivots, xp.zeros(r.shape, bool))
        outer = problem.size - len(r)
        unidentifiable = are_unidentifiable(problem, xp.pad(active, ((outer, 0), (0, 0))))[outer:]
        return Roots(centring(pivots, unidentifiable, r, frame), unidentifiable)

    def are_near(self, frame: Frame, is_rounding: Array) -> Bool[Array, " lanes"]:
        """Whether a root is at hand. Caps also close in on a jump, or on a least residual."""
        return (abs(self.pivots.newton) < NOISY_STEP + 2 * frame.ulp).all(0) | is_rounding

    def are_outside(self, frame: Frame) -> Bool[Array, " lanes"]:
        """Whether the root lies beyond a finite end."""
        pivots = self.pivots
        is_past = (pivots.active != 0) & (abs(pivots.slope) > PAST_END * pivots.curvature)
        return (is_past & frame.has_finite_end(pivots.active)).any(0)

    def are_loose(self, problem: Problem, frame: Frame, felt: PerScalar) -> Bool[Array, " lanes"]:
        """Whether a free scalar still moves, by `felt`, if the held ones go on to their ends."""
        active = self.pivots.active
        counts = (active == 0) & ~are_factors(problem)[-len(active) :, None]
        return (counts & (felt * frame.end_distance > LOOSE)).any(0)


def pressing(step: PerScalar, side: PerScalar, pinned: PerScalar) -> PerScalar:
    """-1 or +1 where a scalar is pinned, or its step leads through the bound on its `side`."""
    return namespace(step).where(pinned != 0, pinned, side * (step * side > 0))


def are_frozen(pinned: PerScalar, frame: Frame) -> Flags:
    """The scalars that are held toward an infinite end, where no equation need hold."""
    return (pinned != 0) & ~frame.has_finite_end(pinned)
