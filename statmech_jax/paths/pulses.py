"""Whether a step has passed over a short pulse of the rates, or a narrow barrier.

One may lie between all the stages of a step, but it shows in their interval bounds. A table has no
bounds, so a step may pass only one of its entries.
"""

import warnings

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from statmech_jax._jax.programs import label, trace_program
from statmech_jax._jax.sharing import shared
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import RESIDUALS, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.paths.flow import Flow, Vector
from statmech_jax.paths.watch import Track, is_polynomial_in, watched

# A scalar counts as still if it may only jitter: if it moves by less than so many of its errors in
# a step, and by less than so many times its bend or its rounding.
MOVED, STEADY = 1e3, 200.0
TOGETHER = 1e-9  # of the time, a step in which any number of entries may be passed


def hides_a_pulse(
    flow: Flow,
    times: Array,
    xs: Float[Array, "times scalars"],
    allowed: Vector,
    params: Values,
    rule: QuadratureLevel,
) -> Array:
    """Whether the rates may go far beyond their values at even `times` and their states `xs`.

    The result of `until=` is watched with them.
    """

    def rates(x: Vector, t: Array) -> tuple[Values, Array | None]:
        f, found = flow.problem.evaluate(flow.problem.from_entries(x), flow.at(t, params), rule)
        return found[RESIDUALS], (found | {"free_energy": f}).get(str(flow.until))

    program = trace_program(rates, xs[0], times[0])[0]
    # To watch takes about as long as a step, and a polynomial has no narrow peak.
    in_x, in_t = (not is_polynomial_in(program, [is_x, not is_x]) for is_x in (True, False))
    if not (in_x or in_t):
        return jnp.array(False)
    jitter = jnp.minimum(MOVED * allowed, STEADY * abs(jnp.diff(xs, 2, axis=0)).max(0))
    xs = jnp.where(jnp.ptp(xs, 0) > jitter + STEADY * EPS * abs(xs[0]), xs, xs[0])
    watch = lambda xs, times: watched(program, [Track(xs) if in_x else xs[0], Track(times)])[1]
    found = shared(watch, xs, times)(xs, times)
    return found.peak | (found.skip & (times[-1] - times[0] > TOGETHER * times[-1]))


def warn_of_callbacks(flow: Flow) -> None:
    """Nothing bounds what runs outside of JAX."""
    program = flow.problem.evaluate.lifted.program  # type: ignore
    if any(label(eqn) in ("pure_callback", "io_callback") for eqn in program.walk()):
        message = (
            f"{flow.problem.model.name} holds a callback, in which a short pulse or a narrow "
            "barrier may be passed unseen, whatever the status says. Write it in JAX: jnp.interp "
            "reads a table."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
