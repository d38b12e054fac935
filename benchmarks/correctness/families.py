"""Every family, by name."""

from benchmarks.correctness.averages import FAR_WEIGHT, NARROW_PEAK
from benchmarks.correctness.box import BOX
from benchmarks.correctness.closed_phases import ISLANDS, WINDOWS
from benchmarks.correctness.conjugate import CONJUGATE
from benchmarks.correctness.crossing import CROSSING
from benchmarks.correctness.extr import EXTR_CONJUGATE, EXTR_RIDGE, EXTR_SPHERE
from benchmarks.correctness.hidden import (
    NEEDLES_IN_A_MINIMUM,
    NEEDLES_IN_A_SADDLE,
    NEEDLES_IN_EQUATIONS,
    PLANTED,
)
from benchmarks.correctness.integrands import INTEGRANDS
from benchmarks.correctness.laws import RANDOM_LAWS
from benchmarks.correctness.magnets import MAGNETS_6, MAGNETS_8, MAGNETS_30
from benchmarks.correctness.matrices import NEAREST, SPIKED, STATE_EVOLUTION
from benchmarks.correctness.moving_bounds import MOVING_BOUNDS
from benchmarks.correctness.plane_wells import PLANE_WELLS
from benchmarks.correctness.populations import POPULATIONS
from benchmarks.correctness.potts import POTTS
from benchmarks.correctness.ridge import RIDGE
from benchmarks.correctness.sphere import SPHERE
from benchmarks.correctness.wells import WELLS

FAMILIES = {
    family.name: family
    for family in (
        WELLS,
        MAGNETS_6,
        MAGNETS_8,
        MAGNETS_30,
        CONJUGATE,
        NARROW_PEAK,
        FAR_WEIGHT,
        INTEGRANDS,
        RANDOM_LAWS,
        CROSSING,
        RIDGE,
        PLANE_WELLS,
        PLANTED,
        NEEDLES_IN_A_MINIMUM,
        NEEDLES_IN_A_SADDLE,
        NEEDLES_IN_EQUATIONS,
        WINDOWS,
        ISLANDS,
        POTTS,
        SPHERE,
        BOX,
        MOVING_BOUNDS,
        EXTR_RIDGE,
        EXTR_CONJUGATE,
        EXTR_SPHERE,
        POPULATIONS,
        SPIKED,
        STATE_EVOLUTION,
        NEAREST,
    )
}
