"""The last stretch of a curve that runs out to infinity, as the control comes to rest.

There the control resolves nothing, so states are placed by the *lead* coordinate instead. That is
the one that grows, or one that closes in on a singular end and drags it along.
"""

import numpy as np

from statmech_jax.phases.continuation.corrector import axis
from statmech_jax.phases.continuation.horizon import LADDER
from statmech_jax.phases.continuation.potential import CLEARLY, Point, Potential
from statmech_jax.phases.continuation.stability import signature
from statmech_jax.phases.continuation.stationary import MANY_STEPS, assess, correct
from statmech_jax.solver.local.ends import LEAST_DECAY

ASYMPTOTE = 1e-4  # a slope of the control at which a curve may be running out
TAIL_SHARE = 0.3  # of the rest of the way in the control, that each state of a tail leaves
ARRIVED = 1e-9  # the rest of the way at which a tail ends, in the metric
CLEAR_OF_INFINITY, CLEAR_OF_END = 1e-6, 1e-4  # likewise, at which steps along the curve can begin
GAP_GROWTH, MOST_GROWTHS = 2.0, 200  # from a bound inward, over the sixty decades of a gap


def offsets(potential: Potential, z: np.ndarray, level: int) -> np.ndarray:
    """Each coordinate less its nearer finite end, with a horizon in place of infinity."""
    box = potential.box
    ends = np.where(box.nearest_end(z).is_upper, box.ends[1], box.origin)
    return potential.on_horizon(z, level)[:-1] - ends


def along_powers(
    potential: Potential, point: Point, moving: np.ndarray, ratio: float
) -> np.ndarray:
    """z with the offset of the first of `moving` times `ratio`, and the others as its powers."""
    z, offset = point.z.copy(), offsets(potential, point.z, point.level)[moving]
    rates = point.tangent[moving] / offset
    z[moving] = (z[moving] - offset) + offset * ratio ** (rates / rates[0])
    return z


def tail(potential: Potential, here: Point, end: Point, moving: np.ndarray) -> list[Point] | None:
    """States whose control closes in on that of `end`, or `None` if something lies between."""
    box, lead, points = potential.box, moving[0], [here]
    onward = np.sign(here.tangent[lead]) * axis(end.z.size, lead)
    goal = offsets(potential, end.z, end.level)[lead]
    close = ARRIVED * box.width(end.z)[-1] + CLEARLY * end.error[-1]
    while abs(left := end.value - (last := points[-1]).value) > close:
        offset = offsets(potential, last.z, last.level)[lead]
        way = np.log(goal / offset)
        # The rest of the way in the control falls as this power of the lead's offset.
        decay = np.sign(way) * last.tangent[-1] / last.tangent[lead] * offset / left
        if not decay > LEAST_DECAY:
            return None
        if (step := -np.log(TAIL_SHARE) / decay) > abs(way):
            break
        z = end.z + TAIL_SHARE * (last.z - end.z)
        z[moving] = along_powers(potential, last, moving, np.exp(np.sign(way) * step))[moving]
        point = correct(potential, z, here.active, last.level, onward, MANY_STEPS)
        if point is None or signature(potential, point) != signature(potential, here):
            return None
        if not 0 <= (end.value - point.value) / left < (1 + TAIL_SHARE) / 2:
            return None
        points.append(assess(potential, point))
    chord = np.delete((end.z - points[-1].z) / box.width(end.z), moving)
    return points[1:] if np.linalg.norm(chord) < ASYMPTOTE / LEAST_DECAY else None


def from_infinity(
    potential: Potential, node: Point, pivots: np.ndarray, active: np.ndarray
) -> Point | None:
    """The first state from the horizon of `pivots` inward that has clearly left `node`."""
    box, z, lead = potential.box, node.z.copy(), pivots[0]
    inward, rest = -np.sign(z[lead]) * axis(z.size, lead), np.append(~box.at_infinity(z), True)
    horizon = offsets(potential, z, node.level)[pivots]
    for distance in LADDER[: np.searchsorted(LADDER, abs(horizon[0]))][::-1]:
        z[pivots] = box.origin[pivots] + horizon * distance / abs(horizon[0])
        start = correct(potential, z, active, node.level, inward, MANY_STEPS)
        if start and np.abs((start.z - node.z) / box.width(node.z))[rest].max() > CLEAR_OF_INFINITY:
            return assess(potential, start)
    return None


def from_end(potential: Potential, off: Point, moving: np.ndarray) -> Point | None:
    """The same from the bound of a lead that drags others, on which `off` heads inward."""
    inward = np.sign(off.tangent[moving[0]]) * axis(off.z.size, moving[0])
    start: Point | None = off
    for _ in range(MOST_GROWTHS):
        z = along_powers(potential, start, moving, GAP_GROWTH)
        if (start := correct(potential, z, off.active, off.level, inward, MANY_STEPS)) is None:
            return None
        if abs(start.value - off.value) > CLEAR_OF_END * potential.box.width(off.z)[-1]:
            return assess(potential, start)
    return None
