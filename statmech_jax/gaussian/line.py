"""The default rule on a line, which marches outward from the mean on both sides.

A moment has two forms. E[f He_k]/sd^k holds for any f and is the less harmed by a sharp one, but
is all rounding at a small variance. E[f⁽ᵏ⁾], with a term for each break, is taken wherever the two
agree within that rounding.
"""

import math
import warnings
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from statmech_jax._jax.batches import count_lanes
from statmech_jax._jax.devices import warn_if
from statmech_jax._jax.programs import is_call, label
from statmech_jax.bounds.rules import COMPLEX, MOVES, RULES, STEPS
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.gaussian.accuracy import TINY, Accuracy
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.march import March, march
from statmech_jax.gaussian.moments import Moments, Wanted, average
from statmech_jax.gaussian.rays import Rays
from statmech_jax.gaussian.rows import Rows
from statmech_jax.gaussian.sums import Sums, over_power
from statmech_jax.gaussian.switches import Kind, is_restated

_NOISY = 40 * EPS  # an error over the mass, which is more than the rounding of a plain formula
_KEEPS_DIGITS = 1e-2  # a moment over the mass of the terms that it is a sum of


def average_on_line(
    f: Integrand, mean: Array, var: Array, closed: Closed, quadrature: QuadratureLevel
) -> tuple[Array, Array]:
    """The average of `f` over a scalar x, and the finest panel that its bounds asked for."""
    return average(_on_line, f, mean[None], var[None, None], closed, quadrature)


def _on_line(
    f: Integrand,
    wanted: Wanted,
    mean: Array,
    cov: Array,
    closed: Closed,
    quadrature: QuadratureLevel,
) -> tuple[Moments, Array]:
    """A `Quadrature`."""
    # Not quite 0, so that a kink at the mean still shows its diverging derivatives.
    sd = jnp.sqrt(jnp.where(cov[0, 0] == 0, 1e-140, cov[0, 0]))
    rays = Rays.of(mean[0], sd, closed, count_lanes((mean, cov, closed, quadrature)))
    rows, accuracy = Rows(f, wanted), Accuracy.of(quadrature)
    own = rays.from_lanes(accuracy)
    last = march(rows, rays, own, March.first(rows, own, len(rays.side)))
    lost = jnp.where(last.front.t == jnp.inf, last.front.rest, 0)
    found = moments_of(last, lost, rows, rays, sd, quadrature)
    return found, jnp.minimum(*jnp.split(last.front.finest, 2))


def moments_of(
    last: March, lost: Array, rows: Rows, rays: Rays, sd: Array, quadrature: QuadratureLevel
) -> Moments:
    """Those of a march that has ended, and has `lost` so much of each output beyond its end.

    A comparison rule adds to each the error that it could not remove.
    """
    f, wanted, accuracy = rows.f, rows.wanted, Accuracy.of(quadrature)
    sums, doubt, rounding, lost = rays.to_lanes((last.sums, last.doubt, last.rounding, lost))
    share = jnp.minimum(sums.mass / rows.of_outputs(sums.mass + TINY), 1 / EPS)
    doubt += rows.of_outputs(lost) * jnp.where(rows.depths == 0, 1, share)
    # The rounding of the sums goes into a solution's error, but is no reason for a warning.
    of_sums = jnp.where(quadrature.probe > 0, 8 * EPS, 0) * sums.mass
    doubt += (rows.depths == 0) * (rows.of_outputs(rounding) / 2 + of_sums)
    jumps = rays.to_lanes(last.jumps) & (rows.depths < rows.depths.max())
    is_unknown = rays.to_lanes(last.lingers & (last.front.t == jnp.inf)) & (rows.depths > 0)
    if not f.may_jump:  # a kink that no switch shows, as that of sqrt(u**2)
        is_unknown |= jumps[f.outputs :].any(0) & (rows.depths > 1)
    elif _may_move_a_jump(f, wanted.live):
        warn_if(jumps.any(), _warn_of_a_jump)
        is_spoilt = rows.of_outputs(jumps) & (rows.depths > 0)
        doubt += jnp.where(is_spoilt, sums.mass + rows.of_outputs(sums.mass), 0)
    # A derivative of ln cosh x is tiny near 0, but its rounding is that of 1.
    noise = rows.of_outputs(rounding) * (1 + share) + EPS * (sums.mass + (not f.may_jump))
    doubt = jnp.where(quadrature.probe != 0, doubt, 0)
    moments = _better_form(sums, sd, 8 * noise + accuracy.tolerance * sums.mass, doubt)
    # Any panel may be off by the floor, which matters to an average that is as small.
    floor = jnp.where((quadrature.probe != 0) & (accuracy.floor > TINY), accuracy.floor, 0)
    moments[0] += floor * rays.to_lanes(last.front.trials)
    moments = [jnp.where(is_unknown[: len(a)], jnp.nan, a) for a in moments]
    return rows.tensors(moments)


def _better_form(sums: Sums, sd: Array, error: Array, doubt: Array) -> list[Array]:
    """The rows of each order, from the `error` and the `doubt` of the order 0."""
    found = [sums.by_parts[0] / sums.weight + doubt]
    for k, (direct, by_parts) in enumerate(zip(sums.direct, sums.by_parts[1:], strict=True), 1):
        direct, by_parts = direct / sums.weight, over_power(by_parts / sums.weight, sd, k)
        growth = 2**k * math.sqrt(math.factorial(k))
        slack, shift = (growth * over_power(a[: len(direct)], sd, k) for a in (error, doubt))
        agree = jnp.isfinite(direct) & (abs(direct - by_parts) <= slack)
        # Of a noisy integrand a comparison rule takes the form whose error it knows, if it can.
        mass = sums.mass[: len(direct)]
        is_noisy = doubt[: len(direct)] > _NOISY * mass
        agree &= ~(is_noisy & (abs(by_parts) * sd**k > _KEEPS_DIGITS * mass))
        found.append(jnp.where(agree | ~jnp.isfinite(by_parts), direct, by_parts + shift))
    return found


def _may_move_a_jump(f: Integrand, live: tuple[int, ...]) -> bool:
    """Whether a value that is differentiated goes into something whose jumps no switch shows."""

    def is_unread(eqn: JaxprEqn) -> bool:
        is_complex = any(jnp.iscomplexobj(atom.aval) for atom in eqn.invars)  # type: ignore
        known = COMPLEX if is_complex else (*RULES, *MOVES, *STEPS, "cond")
        return label(eqn) not in known and not is_call(eqn) and not is_restated(eqn)

    program, is_entered = f.program, lambda eqn: label(eqn) not in RULES and not is_restated(eqn)
    holds_one = lambda eqn: any(map(is_unread, replace(program, eqns=[eqn]).walk(is_entered)))
    fed = [atom for eqn in program.eqns if holds_one(eqn) for atom in eqn.invars]
    is_fed = any(
        replace(program, outvars=fed).reached([i in live for i in range(len(program.invars))])
    )
    return is_fed or not f.movers(Kind.HIDDEN).isdisjoint(live)


def _warn_of_a_jump() -> None:
    warnings.warn(
        "The integrand of an average has a jump or a kink that no comparison shows, such as a root "
        "that jumps as x moves. If that moves with a value which the integrand closes over, "
        "derivatives in the value miss what the movement adds. Move the value into mean= or var=, "
        "or choose between the pieces with jnp.where, outside any loop.",
        ConvergenceWarning,
        stacklevel=2,
    )
