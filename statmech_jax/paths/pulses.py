"""Whether a step has passed over a short pulse of the rates, or a narrow barrier.

One may lie between all the stages of a step, but it shows in their interval bounds. A table has no
bounds, so a step may pass only one of its entries.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jaxtyping import Float

from statmech_jax._jax.programs import Program, apply, is_call, label, subprograms, trace_program
from statmech_jax.bounds.intervals import RULES, Interval
from statmech_jax.bounds.peaks import (
    NARROWEST,
    UNWATCHED,
    Chord,
    inner_ranges,
    overshoot,
    peaked_operations,
)
from statmech_jax.core.problem import RESIDUALS, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.switches import joined
from statmech_jax.paths.flow import Flow, Vector

ABRUPT = (*NARROWEST, "erf", "erfc", "select_n", "abs", "sign", "lt", "le", "gt", "ge", "floor")
MOVED = 1e3  # errors: a scalar that changes by less in a step may only jitter, and counts as still
TOGETHER = 1e-9  # of the time, a step in which any number of entries may be passed


def hides_a_pulse(
    flow: Flow,
    times: Array,
    xs: Float[Array, "times scalars"],
    allowed: Vector,
    params: Values,
    rule: QuadratureLevel,
) -> Array:
    """Whether the rates may go far beyond their values at even `times` and their states `xs`."""

    def rates(x: Vector, t: Array) -> Values:
        return flow.problem.evaluate(flow.problem.from_entries(x), flow.at(t, params), rule)[1]

    program = trace_program(lambda x, t: rates(x, t)[RESIDUALS], xs[0], times[0])[0]
    # To watch the state takes about as long as a step, and nearly all rates hold a quotient.
    is_watched = not flow.problem.matrices and peaked_operations(program, [True, False], ABRUPT)
    if not (is_watched or flow.problem.model._depends_on_time):
        return jnp.array(False)
    xs = jnp.where(jnp.ptp(xs, 0) > MOVED * allowed, xs, xs[0])
    first, last = (_table_indices(program, [xs[i], times[i]]) for i in (0, -1))
    skips = (abs(last - first) > 1).any() & (times[-1] - times[0] > TOGETHER * times[-1])
    return skips | _overshoots(program, xs if is_watched else None, times)


def _overshoots(program: Program, xs: Array | None, times: Array) -> Array:
    """A bound that is merely loose tightens on each part of the step. That of a peak does not."""
    # The samples themselves, the parts between them, and the whole step.
    count, each = len(times), np.arange(len(times))
    first, last = np.r_[each, each[:-1], 0], np.r_[each, each[1:], count - 1]

    def between(i: Array, j: Array) -> Interval:
        x = UNWATCHED if xs is None else Chord(xs[i], xs[j])
        return inner_ranges(program, [x, Chord(times[i], times[j])])

    found = jax.vmap(between)(first, last)
    seen = Interval(-_held(-found.low[:count]), _held(found.high[:count]))
    beyond = overshoot(found, seen)
    in_a_part = beyond[count:-1].max(0)
    is_far = (in_a_part > seen.high - seen.low) & (in_a_part < np.inf)
    return (is_far & (2 * in_a_part >= beyond[-1])).any()


def _held(samples: Array) -> Array:
    """The most that the stages must see: a value at an end, or one that lasts for three samples."""
    lasting = jnp.minimum(jnp.minimum(samples[:-2], samples[1:-1]), samples[2:])
    return jnp.concatenate([samples[:1], lasting, samples[-1:]]).max(0)


def _table_indices(program: Program, arguments: list[Array]) -> Array:
    """Where it reads its constant tables. A value on the way is paired with whether it varies."""
    found = []

    def step(eqn: JaxprEqn, operands: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
        if label(eqn) not in RULES and is_call(eqn):
            (body,) = subprograms(eqn).values()
            return body.interpret(step, operands, lambda value: (value, False))
        if label(eqn) in ("gather", "dynamic_slice") and not operands[0][1]:
            found.extend(index for index, varies in operands if varies)
        varies = any(varies for _, varies in operands)
        return [(result, varies) for result in apply(eqn, *(value for value, _ in operands))]

    program.interpret(step, [(a, True) for a in arguments], lambda value: (value, False))
    return joined(found)
