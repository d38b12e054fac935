"""Coordinates in which every domain looks alike.

Each scalar unknown has a position r in (0, inf): its distance from a lower end, the inverse of its
distance from an upper end, the ratio of the two on an interval, or exp(asinh x) on the whole line.
Steps multiply r, so no step leaves a domain, and none needs a logarithm or an exponential. Around
a position, the local coordinate v is linear in x and agrees with ln r to first order.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values

# A search stops at the shallow walls, where a gradient still stands above its rounding noise.
# What lies between them and the deep walls is looked at afterwards: see `ends`.
SHALLOW, FAR, DEEP = 1e-10, 1e12, 1e-100


class Frame(NamedTuple):
    """What the chart knows about each scalar at its position.

    Attributes:
        tilt: Sets how a step in v changes r: see `reach`. It is (1 - d ln(unit) / d ln r) / 2.
        bend: 1 - 2 tilt on a domain with an end, and 0 on the whole line.
        unit: dx/dv.
        depth: `unit` as a share of the domain near a finite end, and 1 elsewhere.
        grain: The spacing of floats at x, in units of v.
    """

    tilt: Array
    bend: Array
    unit: Array
    depth: Array
    grain: Array
    shallow_low: Array
    shallow_high: Array
    deep_low: Array
    deep_high: Array


def split(problem: Problem, flat: Array) -> Values:
    """The variables by name, from their scalars along the first axis."""
    parts, first = {}, 0
    for name, variable in problem.variables.items():
        size = math.prod(variable.dims)
        parts[name] = flat[first : first + size].reshape(variable.dims + flat.shape[1:])
        first += size
    return parts


def join(problem: Problem, parts: Mapping[str, Any]) -> Array:
    """The inverse of `split`."""
    return jnp.concatenate(
        [
            jnp.reshape(parts[name], (-1, *jnp.shape(parts[name])[len(variable.dims) :]))
            for name, variable in problem.variables.items()
        ]
    )


def unstacked(problem: Problem, parts: Values) -> list[Array]:
    """The scalars of one point's variables, one by one."""
    arrays = (parts[name] for name in problem.variables)
    return [scalar for a in arrays for scalar in (jnp.unstack(a.ravel()) if a.ndim else [a])]


def stacked(problem: Problem, scalars: list[Array]) -> Values:
    """The inverse of `unstacked`."""
    rest = iter(scalars)
    take = lambda dims: jnp.stack([next(rest) for _ in np.ndindex(dims)]).reshape(dims)
    return {name: take(v.dims) if v.dims else next(rest) for name, v in problem.variables.items()}


def senses(problem: Problem) -> np.ndarray:
    """+1 for each minimised scalar and -1 for each maximised one."""
    declared = problem.variables.values()
    return np.concatenate([np.full(math.prod(v.dims), float(v.sense)) for v in declared])


def turns(sense: np.ndarray) -> list[int]:
    """The scalars at which the sense changes. Those between two turns are one joint extremum."""
    return [int(i) + 1 for i in np.flatnonzero(np.diff(sense))]


def place(
    problem: Problem, r: Values, params: Values, v: Values | None = None, end: Values | None = None
) -> tuple[Values, dict[str, Frame]]:
    """The order parameters of one point, with their frames.

    Args:
        problem: The model.
        r: The positions.
        params: The controls.
        v: Local coordinates. A variable whose bounds move with an outer one moves with them.
        end: Puts a scalar exactly on its lower end where it is -1, and on its upper where +1.
    """
    x, frames = {}, {}
    for name in problem.variables:
        lower, upper = problem.lower[name](x, params), problem.upper[name](x, params)
        x[name], frames[name] = _place(r[name], None if v is None else v[name], lower, upper)
        if end is not None:
            x[name] = jnp.where(end[name] < 0, lower, jnp.where(end[name] > 0, upper, x[name]))
    return x, frames


def position(x: Array, lower: Any, upper: Any) -> Array:
    """The position of `x`, which is clipped to its domain."""
    below, above = jnp.maximum(x - lower, 0), jnp.maximum(upper - x, 0)
    r = _by_domain(lower, upper)(below / above, below, 1 / above, jnp.exp(jnp.arcsinh(x)))
    return jnp.clip(r, DEEP, 1 / DEEP)


def reach(v: Array, tilt: Array, most: Any) -> Array:
    """The factor by which the step `v` multiplies or divides r, less 1, and at most `most`."""
    room = 1 - jnp.abs(v) * jnp.where(v > 0, tilt, 1 - tilt)
    return jnp.where(jnp.abs(v) >= most * room, most, jnp.abs(v) / room)


def stride(signed_reach: Array, tilt: Array) -> Array:
    """The inverse of `reach`: the step in v."""
    toward = jnp.where(signed_reach > 0, tilt, 1 - tilt)
    return signed_reach / (1 + jnp.abs(signed_reach) * toward)


def scaled(r: Array, signed_reach: Array) -> Array:
    """The position after a step."""
    return jnp.where(signed_reach > 0, r * (1 + signed_reach), r / (1 - signed_reach))


def _choose(condition: Any, yes: Any, no: Any) -> Any:
    """`where`, decided now if the condition is a constant, so that the other side is dropped."""
    if isinstance(condition, np.ndarray | np.bool_) and condition.all() == condition.any():
        return yes if condition.all() else no
    return jnp.where(condition, yes, no)


def _by_domain(lower: Any, upper: Any) -> Any:
    has_lower, has_upper = lower != -np.inf, upper != np.inf

    def pick(interval: Any, above_lower: Any, below_upper: Any, line: Any) -> Any:
        return _choose(
            has_lower,
            _choose(has_upper, interval, above_lower),
            _choose(has_upper, below_upper, line),
        )

    return pick


def _place(r: Array, v: Array | None, lower: Any, upper: Any) -> tuple[Array, Frame]:
    pick = _by_domain(lower, upper)
    lower, upper = pick(lower, lower, 0.0, 0.0), pick(upper, 0.0, upper, 0.0)
    span = pick(jnp.where(upper >= lower, upper - lower, jnp.nan), 1.0, 1.0, 1.0)
    inverse, rest = 1 / r, 1 / (1 + r)
    # Measuring from the nearer end keeps the digits of a small distance.
    base = pick(jnp.where(r <= 1, lower, upper), lower, upper, 0.0)
    offset = pick(jnp.where(r <= 1, r * rest, -rest), r, -inverse, (r - inverse) / 2)
    slope = pick(r * rest * rest, r, inverse, (r + inverse) / 2)
    x = base + span * (offset if v is None else offset + slope * v)

    tilt = pick(r * rest, 0.0, 1.0, 1 / (1 + r * r))
    unit = span * slope
    grain = jnp.fmin(EPS * jnp.maximum(jnp.abs(x), jnp.abs(base)) / unit, 0.1)
    floats_low, floats_high = EPS * jnp.abs(lower) / span, EPS * jnp.abs(upper) / span

    def walls(least: float, floats: float, far: float) -> tuple[Any, Any]:
        low, high = jnp.fmax(least, floats * floats_low), jnp.fmax(least, floats * floats_high)
        return (
            pick(jnp.minimum(low, 0.01), low, 1 / (far * jnp.maximum(1, jnp.abs(upper))), 1 / far),
            pick(1 / jnp.minimum(high, 0.01), far * jnp.maximum(1, jnp.abs(lower)), 1 / high, far),
        )

    depth = pick(slope, jnp.minimum(r, 1), jnp.minimum(inverse, 1), 1.0)
    fields = (tilt, pick(1 - 2 * tilt, 1.0, -1.0, 0.0), unit, depth, grain)
    fields += walls(SHALLOW, 1e3, FAR) + walls(DEEP, 4, 1 / DEEP)
    return x, Frame(*(jnp.broadcast_to(field, r.shape) for field in fields))
