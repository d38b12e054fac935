"""The default rule with no density: an integral over t from 0 to an end, which may be infinite.

Where the integrand is singular at t = 0, the march climbs a ladder of panels that double in width.
What lies below the ladder is then extrapolated.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import count_lanes, in_lanes, while_any
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.accuracy import TINY, Accuracy
from statmech_jax.gaussian.extrapolation import grows, to_the_end
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.line import moments_of
from statmech_jax.gaussian.march import March, march
from statmech_jax.gaussian.moments import Moments, Wanted, average
from statmech_jax.gaussian.rays import FlatRays
from statmech_jax.gaussian.rows import Rows

_RUNGS = 44  # from a few hundred floats beside an end of order 1 to most of the range
_FLOATS = 64  # the lowest rung, over the nearest place at which the formula has a value
_DEEPEST, _NEAREST, _BLIND = 1e-83, 1e-23, 1e-5  # where that place is sought: from the second
_BENEATH = 10.0 ** -np.arange(30, 301, 30)  # where a scale would show that no panel resolves
_SINKING, _AS_A_POWER = 1e-10, 0.1  # a step down, and the bend in logarithms that asks for one
_CHANGE = 1e-13  # of the integrand, that is no rounding
_AS_A_LINE = 12.0  # the growth of a change over 16 times the distance
_SLOWEST = 30.0  # what a tail holds, over t times its height: the 1/(p - 1) of a power t^-p
_DIVERGES = 1e-4  # that product at the end of a ray, over the mass


class Extent(NamedTuple):
    """The `end` and the `grain` of `FlatRays`, and whether the x of t = 0 may move."""

    end: Array
    grain: Array
    moves: Array


def integral_on_ray(
    f: Integrand, extent: Extent, closed: Closed, quadrature: QuadratureLevel
) -> tuple[Array, Array]:
    """The integral of `f`, and the finest panel that its bounds asked for."""
    settings = lax.stop_gradient(extent), quadrature
    return average(_on_ray, f, jnp.zeros(1), jnp.ones((1, 1)), closed, settings)


class _Climb(NamedTuple):
    """The march, and the integral of each row over each rung, with its error."""

    rung: Array
    march: March
    terms: Array
    errors: Array


def _on_ray(
    f: Integrand,
    wanted: Wanted,
    mean: Array,
    cov: Array,
    closed: Closed,
    settings: tuple[Extent, QuadratureLevel],
) -> tuple[Moments, Array]:
    """A `Quadrature`. An integral that diverges is NaN."""
    (extent, quadrature), lanes = settings, count_lanes((mean, cov, closed, settings))
    rays = FlatRays(jnp.zeros(1), jnp.ones(1), closed, jnp.ones(lanes), extent.end, extent.grain)
    rows, accuracy = Rows(f, wanted, is_flat=True), Accuracy.of(quadrature)
    last = _climbed(rows, rays, accuracy, extent.moves)

    front, is_endless = last.front, rays.end == jnp.inf
    rest = jnp.where(is_endless, front.rest, 0)
    mass = last.sums.mass[: f.outputs]
    diverges = (rest > _DIVERGES * mass) & (mass > 0) & (front.trials <= accuracy.trials)
    (total,) = last.sums.by_parts
    total = jnp.where(rows.of_outputs(diverges) | jnp.isinf(total), jnp.nan, total)
    last = last._replace(
        front=front._replace(t=jnp.where(is_endless, jnp.inf, front.t)),
        sums=last.sums._replace(weight=jnp.ones(lanes), by_parts=[total]),
        lingers=last.lingers & (front.trials <= accuracy.trials),
    )
    return moments_of(last, _SLOWEST * rest, rows, rays, rays.sd, quadrature), front.finest


class _Foot(NamedTuple):
    """The search for the place at which the integrand shows how it behaves toward t = 0."""

    t: Array
    is_zero: Array
    is_steep: Array
    has_risen: Array
    is_found: Array


def _foot(f: Integrand, rays: FlatRays) -> tuple[Array, Array, Array]:
    """Whether the integrand is steeper than a line at t = 0, its ladder's lowest rung, and a unit.

    The rung lies where the formula has values: those of 1/(exp(t) - 1) begin at 1e-16. And it lies
    where they follow an integrable power, below every scale that the integrand has in its units.
    """
    lowest = jnp.maximum(4 * rays.grain, _DEEPEST) * rays.side
    at = lambda t: in_lanes(f.function, t, rays.closed)

    def look(now: _Foot) -> _Foot:
        places = now.t * np.array([[1.0], [16.0], [256.0], [256.0**2]])
        first, second, third, last = jax.vmap(at)(places)
        near, far = abs(second - first), abs(third - second)
        is_steep = (near > _CHANGE * abs(first)) & (far < _AS_A_LINE * near)
        is_power = abs(first / third * (last / third) - 1) < _AS_A_POWER
        is_zero, has_value = (first == 0).all(0), jnp.isfinite(near + far).all(0)
        diverges = abs(first) > 16 * abs(second)
        has_scale = is_zero | ((~is_power | diverges) & (first != 0)).any(0)
        sinks = has_value & has_scale & ~now.has_risen & (now.t > lowest)
        t = jnp.where(sinks, jnp.maximum(_SINKING * now.t, lowest), now.t * (4 - 3 * has_value))
        return _Foot(t, is_zero, is_steep.any(0), now.has_risen | ~has_value, has_value & ~sinks)

    first = _Foot(jnp.maximum(lowest, _NEAREST), *(4 * [lowest < 0]))
    last = while_any(lambda now: ~now.is_found & (now.t < _BLIND), look, first)
    is_singular = (last.is_steep | last.has_risen) & last.is_found & (rays.end > 0)
    return is_singular, _FLOATS * last.t, jnp.where(last.is_zero, 1, last.t / _NEAREST).clip(max=1)


def _unresolved(f: Integrand, rays: FlatRays, lowest: Array) -> Array:
    """The weight that each output may have beneath this place, beyond what its value there says."""
    places = jnp.concatenate([lowest[None], jnp.clip(_BENEATH[:, None], 4 * rays.grain, lowest)])
    values = jax.vmap(lambda t: in_lanes(f.function, t, rays.closed))(places)
    excess = jnp.nan_to_num(abs(values) - 2 * abs(values[0]), posinf=0).max(0)
    return jnp.where(rays.end > 0, lowest * excess.clip(0), 0)


def _may_cancel(rows: Rows, terms: Array) -> Array:
    """The rows whose divergence may be cancelled by another's.

    Where a singularity moves with the end, the derivative in each of the two alone diverges.
    """
    divergent, depths = grows(terms), rows.depths[:, 0]
    at = lambda depth: divergent[depths == depth].reshape(rows.f.outputs, -1, terms.shape[-1])
    is_alone = jnp.stack([at(depth).sum(1) == 1 for depth in np.unique(depths)]).any(0)
    return ~rows.of_outputs(is_alone) & (rows.depths > 0)


def _climbed(rows: Rows, rays: FlatRays, accuracy: Accuracy, moves: Array) -> March:
    """The march to the end. The sums on a ladder are kept apart until they are extrapolated."""
    is_singular, lowest, unit = _foot(rows.f, rays)
    start, rays = March.first(rows, accuracy, len(rays.side)), replace(rays, unit=unit)
    start = start._replace(front=start.front._replace(width=unit * start.front.width))
    accuracy = accuracy._replace(floor=unit * accuracy.floor)

    def climb(now: _Climb) -> _Climb:
        mark, front = lowest * 2.0 ** (now.rung + 1), now.march.front
        on_ladder = is_singular & (now.rung < _RUNGS) & (mark < rays.end)
        front = front._replace(width=jnp.where(is_singular, front.t, front.width))
        own = replace(rays, end=jnp.where(on_ladder, mark, rays.end))
        after = march(rows, own, accuracy, now.march._replace(front=front, nudge=start.nudge))
        # The rounding of x spoils a derivative at least as much as the integrand.
        share = rows.of_outputs(after.rounding) / rows.of_outputs(after.sums.mass + TINY)
        error = after.doubt + (share * (1 + rows.depths) / 2 + EPS) * after.sums.mass
        # The rise to a singularity is no jump, and asks for no narrow panels elsewhere.
        afresh = start._replace(front=after.front._replace(finest=start.front.finest))
        noted = lambda table, row: table.at[now.rung].set(jnp.where(on_ladder, row, jnp.nan))
        return _Climb(
            rung=jnp.where(on_ladder.any(), now.rung + 1, -1),
            march=select(on_ladder, afresh, after),
            terms=noted(now.terms, after.sums.by_parts[0]),
            errors=noted(now.errors, error),
        )

    table = jnp.full((_RUNGS + 1, *start.doubt.shape), jnp.nan)
    first = start._replace(front=start.front._replace(t=jnp.where(is_singular, lowest, 0)))
    top = lax.while_loop(
        lambda now: now.rung >= 0, climb, _Climb(jnp.array(0), first, table, table)
    )
    extrapolated = lambda: to_the_end(top.terms, top.errors, _may_cancel(rows, top.terms) & moves)
    found = lax.cond(is_singular.any(), extrapolated, lambda: (start.doubt, start.doubt))
    beneath = rows.of_outputs(_unresolved(rows.f, rays, lowest)) * (rows.depths == 0)
    ladder, error = (jnp.where(is_singular, a, 0) for a in found)
    error += jnp.where(is_singular & (lowest > _FLOATS * _DEEPEST), 0, beneath)
    sums = top.march.sums
    sums = sums._replace(by_parts=[sums.by_parts[0] + ladder], mass=sums.mass + abs(ladder))
    return top.march._replace(sums=sums, doubt=top.march.doubt + error)
