"""Coordinates in which every domain looks alike.

Each scalar unknown has a position r in (0, inf): its distance from a lower end, the inverse of its
distance from an upper end, the ratio of the two on an interval, or exp(asinh x) on the whole line.
Steps multiply r, so no step leaves a domain, and none needs a logarithm or an exponential. Around
a position, the local coordinate v is linear in x and agrees with ln r to first order.

A step is stated as its *stretch* s: it multiplies r by 1 + s if s > 0, and else divides by 1 - s.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Shaped

from statmech_jax._jax.arrays import Array, Scalar, namespace
from statmech_jax.core.matrices import LEAST_GAP, MatrixDomain
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values

PerScalar = Float[Array, "scalars *lanes"]
PerLane = Float[Array, "*lanes"]
"""A lane is one start at one point of the controls."""
PerPosition = Float[Array, "*positions"]
"""A `PerScalar`, or the part of one that belongs to one variable."""
Ends = tuple[Array, Array] | Float[np.ndarray, "2 scalars"]
Term = Array | float  # a number where it is the same for a whole domain

# A search stops at the search bounds, where a gradient still stands above its rounding noise. At
# the limit bounds f has reached its limit. `local.ends` looks at what lies between the two.
SEARCH_NEAR, SEARCH_FAR, SEARCH_ULPS = 1e-10, 1e12, 1e3  # toward a finite end, and an infinite one
LIMIT_NEAR, LIMIT_FAR, LIMIT_ULPS = 1e-100, 1e100, 4  # a Hessian of 1/r² still fits into float64
NEAR_BOUND = 1e-3  # the position of a pivot, over the largest, from which on a matrix is on a face
FAR_OUT = 2.0  # a position, or its inverse
ON_BOUND = 1.001  # a position within this factor of a bound lies on it
WIDEST_MARGIN = 0.01  # the share of an interval that a bound may cut off, however few floats it has
COARSEST_ULP = 0.1  # keeps a probe of a few ulps inside the domain


class Frame(NamedTuple):
    """What the chart knows about each scalar at its position.

    Attributes:
        skew: How a step in v stretches r: (1 - d ln(unit) / d ln r) / 2.
        coleman_li: The factor of the slope in Coleman and Li's term: 1 - 2 skew, or 0 with no end.
        unit: dx/dv.
        end_distance: `unit` as a share of the domain near a finite end, and 1 elsewhere.
        ulp: The spacing of floats at x, in units of v.
    """

    skew: PerPosition
    coleman_li: PerPosition
    unit: PerPosition
    end_distance: PerPosition
    ulp: PerPosition
    search_low: PerPosition
    search_high: PerPosition
    limit_low: PerPosition
    limit_high: PerPosition

    def infinite_side(self, r: PerScalar) -> PerScalar:
        """-1 or +1 toward the infinite end that is nearer to `r`, and 0 on an interval."""
        xp = namespace(self, r)
        below, above = self.search_low <= 1 / SEARCH_FAR, self.search_high >= SEARCH_FAR
        return xp.where(above & (~below | (r > 1)), 1.0, xp.where(below, -1.0, 0.0))

    def is_far_out(self, r: PerScalar) -> Array:
        """Whether `r` lies clearly off the centre, toward an infinite end."""
        side = self.infinite_side(r)
        return ((side > 0) & (r > FAR_OUT)) | ((side < 0) & (r * FAR_OUT < 1))

    def has_finite_end(self, heading: ArrayLike) -> Array:
        """Whether there is one in the direction of `heading`."""
        below, above = self.search_low > 1 / SEARCH_FAR, self.search_high < SEARCH_FAR
        xp = namespace(self, heading)
        return xp.where(xp.greater(heading, 0), above, below)

    def decay(self, side: PerScalar, slope: PerScalar, curvature: PerScalar) -> PerScalar:
        """The power of the distance with which f approaches its limit at the end on `side`."""
        return -side * (curvature / slope + 1 - 2 * self.skew)


def split(problem: Problem, flat: Shaped[Array, "scalars *lanes"]) -> Values:
    """The variables by name, from their scalars along the first axis."""
    parts, first = {}, 0
    for name, variable in problem.variables.items():
        size = math.prod(dims := variable.scalar_dims)
        parts[name] = flat[first : first + size].reshape(dims + flat.shape[1:])
        first += size
    return parts


def join(problem: Problem, parts: Mapping[str, Array]) -> Shaped[Array, "scalars *lanes"]:
    """The inverse of `split`."""
    shapes = {name: variable.scalar_dims for name, variable in problem.variables.items()}
    rows = [parts[n].reshape(math.prod(d), *parts[n].shape[len(d) :]) for n, d in shapes.items()]
    return namespace(rows).concatenate(rows)


def place(
    problem: Problem, r: Values, params: Values, v: Values | None = None, end: Values | None = None
) -> Values:
    """The order parameters of one point.

    Args:
        problem: The model.
        r: The positions.
        params: The controls.
        v: Local coordinates. A variable whose bounds move with an outer one moves with them.
        end: Puts a scalar exactly on its lower end where it is -1, and on its upper where +1.
    """
    x: Values = {}
    for name, variable in problem.variables.items():
        bounds = problem.lower[name](x, params), problem.upper[name](x, params)
        own = r[name], None if v is None else v[name], None if end is None else end[name]
        if domain := problem.matrices.get(name):
            x[name] = _matrix(domain, bool(variable.sense), bounds, *own)
        else:
            x[name] = scalars_at(bounds, *own)
    return x


def domains(problem: Problem, r: Values, params: Values) -> dict[str, tuple[Array, Array]]:
    """The lower and the upper end of the scalars of each variable at one point.

    The pivots of a matrix are shifted by what they are added to, so that their frames show how
    close to an end floats resolve them.
    """
    x, found = place(problem, r, params), {}
    for name in problem.variables:
        found[name] = bounds = problem.lower[name](x, params), problem.upper[name](x, params)
        if domain := problem.matrices.get(name):
            scalars = scalars_at(domain.ends, r[name])
            shift = domain.magnitudes(scalars, *bounds) if domain.is_factorised else 0
            found[name] = domain.ends[0] + shift, domain.ends[1] + shift
    return found


def has_infinite_end(problem: Problem) -> bool:
    """Whether a domain may be unbounded. One whose end is a function may."""
    ends = (end for v in problem.variables.values() for end in (v.lower, v.upper))
    return any(callable(end) or np.isinf(end).any() for end in ends)


def position(x: Array, lower: Array, upper: Array) -> Array:
    """The position of `x`, which is clipped to its domain."""
    xp = namespace(x, lower, upper)
    below, above = xp.maximum(x - lower, 0), xp.maximum(upper - x, 0)
    r = _by_domain(lower, upper)(below / above, below, 1 / above, xp.exp(xp.arcsinh(x)))
    return xp.clip(r, LIMIT_NEAR, LIMIT_FAR)


def unit_matrix(domain: MatrixDomain, r: Array) -> Array:
    """The X of a matrix at its position."""
    return domain.unit(jnp.asarray(scalars_at(domain.ends, r)))


def matrix_position(domain: MatrixDomain, unit: Array) -> Array:
    """The inverse of `unit_matrix`, just inside the bounds."""
    return position(domain.scalars(unit, LEAST_GAP), *domain.ends)


def frame_at(r: Array, lower: Array, upper: Array) -> Frame:
    """The frame of one variable."""
    xp, pick = namespace(r, lower, upper), _by_domain(lower, upper)
    base, span, offset, slope = _expand(r, lower, upper)
    lower, upper = xp.abs(pick(lower, lower, 0.0, 0.0)), xp.abs(pick(upper, 0.0, upper, 0.0))

    def bounds(near: float, far: float, ulps: float) -> tuple[Term, Term]:
        low, high = (xp.fmax(near, ulps * (EPS * end / span)) for end in (lower, upper))
        inner_low, inner_high = (xp.minimum(gap, WIDEST_MARGIN) for gap in (low, high))
        return (
            pick(inner_low, low, 1 / (far * xp.maximum(1, upper)), 1 / far),
            pick(1 / inner_high, far * xp.maximum(1, lower), 1 / high, far),
        )

    skew, unit = pick(r * (1 / (1 + r)), 0.0, 1.0, 1 / (1 + r * r)), span * slope
    magnitude = xp.maximum(xp.abs(base + span * offset), pick(*[xp.abs(base)] * 3, 1.0))
    fields: tuple[Any, ...] = (
        skew,
        pick(1 - 2 * skew, 1.0, -1.0, 0.0),
        unit,
        pick(slope, xp.minimum(r, 1), xp.minimum(1 / r, 1), 1.0),
        xp.fmin(EPS * magnitude / unit, COARSEST_ULP),
        *bounds(SEARCH_NEAR, SEARCH_FAR, SEARCH_ULPS),
        *bounds(LIMIT_NEAR, LIMIT_FAR, LIMIT_ULPS),
    )
    return Frame(
        *(field if np.shape(field) == r.shape else xp.full(r.shape, field) for field in fields)
    )


def on_bound(r: PerScalar, low: PerScalar, high: PerScalar) -> PerScalar:
    """-1 or +1 where a position lies on the least or the greatest one, and else 0."""
    xp = namespace(r, low, high)
    return xp.where(r <= low * ON_BOUND, -1.0, xp.where(r * ON_BOUND >= high, 1.0, 0))


def stretch_size(v: Array, skew: Array, most: ArrayLike) -> Array:
    """The size of the stretch that makes the step `v`, but no more than `most`."""
    xp = namespace(v, skew)
    room = 1 - xp.abs(v) * xp.where(v > 0, skew, 1 - skew)
    return xp.where(xp.abs(v) >= most * room, most, xp.abs(v) / room)


def to_stretch(v: Array, skew: Array, most: ArrayLike) -> Array:
    """`stretch_size`, with the sign of the step."""
    return namespace(v).sign(v) * stretch_size(v, skew, most)


def to_local(stretch: Array, skew: Array) -> Array:
    """The inverse of `to_stretch`."""
    xp = namespace(stretch, skew)
    return stretch / (1 + xp.abs(stretch) * xp.where(stretch > 0, skew, 1 - skew))


def step_between(r: Array, target: Array, skew: Array) -> Array:
    """The step in v that leads from `r` to `target`."""
    return to_local(namespace(r, target).where(target > r, target / r - 1, 1 - r / target), skew)


def stretched(r: Array, stretch: Array) -> Array:
    """The position after a step."""
    return namespace(r, stretch).where(stretch > 0, r * (1 + stretch), r / (1 - stretch))


def scalars_at(bounds: Ends, r: Array, v: Array | None = None, end: Array | None = None) -> Array:
    """`place`, for one variable whose scalars each have their own ends."""
    xp, (lower, upper) = namespace(r, bounds, v, end), bounds
    base, span, offset, slope = _expand(r, lower, upper)
    x = base + span * (offset if v is None else offset + slope * v)
    return x if end is None else xp.where(end < 0, lower, xp.where(end > 0, upper, x))


def _matrix(
    domain: MatrixDomain,
    is_extremum: bool,
    bounds: Ends,
    r: Array,
    v: Array | None,
    end: Array | None,
) -> Array:
    """`place`, for one matrix.

    The matrix is linear in v, so that a convex f stays convex. But an extremum on a bound feels the
    bound's curvature, and so beside one, v moves the other scalars themselves.
    """

    def at(v: Array | None) -> Array:
        return domain.from_unit(
            domain.unit(jnp.asarray(scalars_at(domain.ends, r, v, end))), *bounds
        )

    if v is None or not domain.is_factorised:
        return at(v)
    zero, is_curved = jnp.zeros(domain.size), False
    if is_extremum:
        is_near = r < NEAR_BOUND * jnp.maximum(1, r[: domain.n].max() * (not domain.is_interval))
        is_near = (is_near | (domain.is_interval & (r * NEAR_BOUND > 1))) & np.isfinite(
            domain.ends[0]
        )
        is_curved = is_near.any() & ~is_near
    curved = jnp.where(is_curved, v, 0)
    matrix, change = jax.jvp(at, (zero,), (v - curved,))
    return (at(curved) if is_extremum else matrix) + change


def _expand(r: Array, lower: Array, upper: Array) -> tuple[Term, Term, Array, Array]:
    """The terms of x = base + span * (offset + slope * v)."""
    xp, pick = namespace(r, lower, upper), _by_domain(lower, upper)
    lower, upper = pick(lower, lower, 0.0, 0.0), pick(upper, 0.0, upper, 0.0)
    width = namespace(lower, upper).where(upper >= lower, upper - lower, np.nan)
    inverse, rest = 1 / r, 1 / (1 + r)
    # Measuring from the nearer end keeps the digits of a small distance.
    base = pick(xp.where(r <= 1, lower, upper), lower, upper, 0.0)
    offset = pick(xp.where(r <= 1, r * rest, -rest), r, -inverse, (r - inverse) / 2)
    slope = pick(r * rest * rest, r, inverse, (r + inverse) / 2)
    return base, pick(width, 1.0, 1.0, 1.0), offset, slope


def _by_domain(lower: Array, upper: Array) -> Callable[..., Array]:
    """A choice among the values on an interval, above an end, below an end, and on the line."""

    def choice(condition: Scalar) -> Callable[[Array, Array], Array]:
        # A constant condition is decided now, so that the other side is dropped.
        if namespace(condition) is np and (count := np.count_nonzero(condition)) in (
            0,
            condition.size,
        ):
            return lambda yes, no: yes if count else no
        return lambda yes, no: namespace(condition, yes, no).where(condition, yes, no)

    by_lower, by_upper = choice(lower != -np.inf), choice(upper != np.inf)
    return lambda interval, above, below, line: by_lower(
        by_upper(interval, above), by_upper(below, line)
    )
