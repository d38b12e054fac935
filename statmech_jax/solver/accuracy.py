"""How accurate a state is, measured by probes beside it.

Newton's step from a probe must lead back to the state. The first probe usually does so to a few
roundings. If it does not, the state is polished, and probes move outward until five in a row lead
back: their scatter is the error, and a pivot that changes within it is zero within rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.solver.chart import Frame, reach, scaled
from statmech_jax.solver.newton import Reading, Walk

FIRST_OFFSET, LEAST_OFFSET, LAST_OFFSET = 3e-8, 1e-14, 0.4
PASSES = 5
SINGLE = 10  # the error, over the miss of a single probe


class Doubt(NamedTuple):
    """The evidence so far on a polished state.

    Attributes:
        probes: How many have been read.
        passes: How many in a row led back.
        offset: The distance of the present probe.
        pivot: The pivot at the first probe.
        scatter: The largest miss among the passes.
        soft: Whether the pivot changed among the passes.
        astray: Whether a step pointed away from the state, as it never does beside a kink.
        void: Whether gradient and pivot both cancelled at the first probe, as in a flat valley.
    """

    probes: Array
    passes: Array
    offset: Array
    pivot: Array
    scatter: Array
    soft: Array
    astray: Array
    void: Array


class Verdict(NamedTuple):
    """What a probe has shown.

    Attributes:
        found: The state stands.
        rough: It stands only as a kink, or as noise beside an end.
        refuted: It is no state.
        error: Its error in v.
        critical: Where its pivot is zero.
        blur: The rounding error of its f.
    """

    found: Array
    rough: Array
    refuted: Array
    error: Array
    critical: Array
    blur: Array


def no_doubt(r: Array) -> Doubt:
    """The evidence before the first probe."""
    zero, lanes = jnp.zeros_like(r), jnp.zeros(r.shape[1:])
    return Doubt(lanes, lanes, zero + LEAST_OFFSET, zero, zero, zero != 0, lanes != 0, zero != 0)


def allowance(tolerance: Array, grain: Array) -> Array:
    """The error in v that counts as converged."""
    return tolerance + 24 * grain


def is_close(miss: Array, tolerance: Array, grain: Array) -> Array:
    """Whether one probe settles it. It can come close by chance, so it must beat the tolerance."""
    return miss <= jnp.minimum(tolerance, FIRST_OFFSET) / 100 + 2 * grain


def judge(
    walk: Walk, reading: Reading, frame: Frame, polished: Array, doubt: Doubt, tolerance: Array
) -> tuple[Verdict, Doubt, Array]:
    """The verdict on each lane's probe, the evidence with it, and the next probe's position."""
    state, free, step, pivot = walk.last, reading.side == 0, reading.step, reading.pivot
    offset = walk.r / state - 1
    distance = jnp.abs(offset)
    miss = jnp.abs(scaled(walk.r, jnp.sign(step) * reach(step, frame.tilt, 1e3)) / state - 1)
    miss = jnp.where(free, miss, 0)
    finite = jnp.isfinite(reading.value)
    close = is_close(miss, tolerance, frame.grain)
    clean = finite & jnp.all(~free | (close & (pivot > 0)), 0)

    first = jnp.where(doubt.probes == 0, pivot, doubt.pivot)
    soft = free & (jnp.abs(pivot - first) > jnp.maximum(jnp.abs(pivot), jnp.abs(first)) / 2)
    soft &= distance < 0.06
    leads_back = (pivot > 0) & (miss <= distance / 2 + frame.grain)
    # At a flat minimum Newton's step is a fixed share of the distance.
    responds = soft & (jnp.abs(step) > distance / 10) & (miss < 3 * distance)
    flat = free & (pivot == 0) & (reading.slope == 0)
    outermost = doubt.offset >= LAST_OFFSET
    unbound = flat & outermost
    fine = ~free | leads_back | responds | unbound
    passed = finite & jnp.all(fine, 0)
    beside_kink = ~fine & (distance > 1e-6) & (distance < 1e-3)
    cancelled = free & (jnp.abs(pivot) + jnp.abs(reading.slope) <= 1e-12 * reading.terms)
    farther = 8 * jnp.maximum(doubt.offset, jnp.fmin(miss / 2, 30 * distance))
    after = Doubt(
        probes=doubt.probes + 1,
        passes=jnp.where(passed, doubt.passes + 1, 0),
        offset=jnp.minimum(jnp.where(fine & finite, 1.1 * doubt.offset, farther), LAST_OFFSET),
        void=jnp.where(doubt.probes == 0, cancelled, doubt.void),
        pivot=first,
        scatter=jnp.where(passed, jnp.maximum(doubt.scatter, jnp.where(unbound, 1, miss)), 0),
        soft=passed & (doubt.soft | soft | unbound),
        astray=doubt.astray | jnp.any(beside_kink & ~(step * offset < 0), 0),
    )
    settled = after.passes >= PASSES
    given_up = ~settled & (jnp.any(~(fine & finite) & outermost, 0) | (after.probes >= 40))
    at_end = (frame.depth < 1e-6) & (pivot > 0)
    valley = given_up & jnp.any(after.void, 0)
    rough = given_up & finite & ~valley & (~after.astray | jnp.all(fine | at_end, 0))

    error = jnp.where(polished, after.scatter * jnp.where(after.soft, 4, 3), SINGLE * miss)
    error = jnp.where(polished & rough, jnp.where(after.astray & ~fine, 10, 1e-5), error)
    error = jnp.where(polished & valley, 1, error)
    error = jnp.where(free, jnp.maximum(error, 2 * frame.grain), 0)
    curvature = jnp.where(free, jnp.abs(pivot), 0)
    # The terms of f are seldom larger than x² times its curvature, and often far smaller.
    seen = jnp.maximum(8 * jnp.abs(reading.value - walk.energy), 1e-13 * jnp.abs(walk.energy))
    terms = jnp.where(free, curvature * jnp.maximum(frame.grain / EPS, 1) ** 2, jnp.inf)
    noise = jnp.minimum(seen, 16 * EPS * terms.sum(0))
    near_end = jnp.where(frame.depth < 0.1, 4 * frame.grain, 0)
    slack = jnp.sum(
        curvature * (jnp.minimum(error, 1e-2) ** 2 * ~(polished & valley) + near_end), 0
    )
    verdict = Verdict(
        found=jnp.where(polished, settled | rough | valley, clean),
        rough=polished & rough,
        refuted=polished & given_up & ~rough & ~valley,
        error=error,
        critical=polished & ((settled & after.soft) | (valley & after.void)),
        blur=4 * EPS * jnp.abs(walk.energy) + noise + slack,
    )
    # All variables change sides from probe to probe, and every other one skips a turn.
    odd = (np.arange(len(state)) % 2 == 1)[:, None]
    turns = after.probes + jnp.where(odd, jnp.floor(after.probes / 2), 0)
    away = jnp.maximum(after.offset, 4 * frame.grain) * (1 - 2 * (turns - 2 * jnp.floor(turns / 2)))
    return verdict, after, jnp.where(free, state * (1 + away), state)
