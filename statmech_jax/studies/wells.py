"""Wells that lie between the nodes of `tune`'s lattice, from interval bounds on the model.

Within a cell the state is taken to be linear in the controls. A cell is suspect if some value in
the model's formulas may go far beyond all that it takes at the nodes. Bisection then closes in on
that place. A bound that was merely loose fades on the way, and that of a peak is attained.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, Index, fori_loop, namespace, select_rows
from statmech_jax._jax.programs import trace_program
from statmech_jax.bounds.intervals import Interval
from statmech_jax.bounds.peaks import UNWATCHED, inner_ranges, overshoot
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel
from statmech_jax.core.sketch import sketch_of
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.studies.objective import Objective

MOST_WELLS = 24  # at each point; a narrow valley in a plane crosses about as many cells
HALVINGS = 16  # of each axis
FAR_BEYOND = 0.25  # an overshoot over the range at the nodes, and the share of it that is attained
EMPHASIS = 8  # a power under which one bound that holds up outweighs many that fade


class Wells(NamedTuple):
    """The places of narrow features, which of them exist, and where there may be more."""

    u: Float[Array, "points wells tuned"]
    exist: Bool[Array, "points wells"]
    are_many: Bool[Array, " points"]


class _Cells(NamedTuple):
    """The centres of some boxes of places, with the state there and its slopes."""

    u: Float[Array, "points cells tuned"]
    x: Float[Array, "points cells scalars"]
    slopes: Float[Array, "points cells tuned scalars"]


def find_wells(
    objective: Objective, lattice: np.ndarray, x: Float[Array, "points nodes scalars"]
) -> Wells:
    """Those at each point, from its states `x` at the places of the `lattice`."""
    xp, (count, size) = namespace(x), objective.lower.shape
    u, point = xp.broadcast_to(lattice, (count, *lattice.shape)), np.arange(count)[:, None]
    request, (sketch, own) = objective.call.request, sketch_of(objective.call.problem)
    varying = lanes_last(request.points.controls)
    ranges = partial(_ranges, objective, Landscape(sketch, varying, request.shared | own, CHEAPEST))
    nodes = ranges(_Cells(u, x, x[:, :, None]), np.zeros(1))
    least = lambda ends: xp.where(xp.isnan(ends), np.inf, ends).min(-1, keepdims=True)
    seen = Interval(least(nodes.low), -least(-nodes.high))

    cells, half = _cells(lattice, x)
    first = overshoot(ranges(cells, half), seen)
    is_suspect = (first > FAR_BEYOND * (seen.high - seen.low)) & (first < np.inf)

    def shares(cells: _Cells, half: Array) -> Float[Array, "values points cells"]:
        share = overshoot(ranges(cells, half), seen) / first
        return xp.where(is_suspect & (share > 0), share, 0)

    def halved(k: Index, now: tuple[_Cells, Array]) -> tuple[_Cells, Array]:
        cells, half = now
        step = xp.where(np.arange(size) == k % size, half / 2, 0)
        moved = lambda du: cells._replace(u=cells.u + du, x=cells.x + du @ cells.slopes)
        below, above, half = moved(-step), moved(step), half - step
        scores = [(shares(part, half) ** EMPHASIS).sum(0) for part in (below, above)]
        return select_rows(scores[1] > scores[0], above, below), half

    cells, half = fori_loop(0, size * HALVINGS * is_suspect.any(), halved, (cells, half))
    exist = xp.any(shares(cells, 0 * half) > FAR_BEYOND, 0)
    order = xp.argsort(~exist, 1, stable=True)[:, :MOST_WELLS]
    return Wells(cells.u[point, order], exist[point, order], exist.sum(1) > MOST_WELLS)


def _cells(lattice: np.ndarray, x: Float[Array, "points nodes scalars"]) -> tuple[_Cells, Array]:
    """Those between the nodes, and their half-widths."""
    xp, size, width = namespace(x), lattice.shape[1], lattice[1, -1]
    sides = np.indices((2,) * size).reshape(size, -1)
    strides = (round(1 / width) + 1) ** np.arange(size)[::-1]
    corners = np.flatnonzero((lattice < 1).all(1))[:, None] + strides @ sides
    u = xp.broadcast_to(lattice[corners].mean(1), (len(x), len(corners), size))
    slopes = (2 * sides - 1) @ x[:, corners] * (2 / width / sides.shape[1])
    return _Cells(u, x[:, corners].mean(2), slopes), xp.full(size, width / 2)


def _ranges(objective: Objective, landscape: Landscape, cells: _Cells, half: Array) -> Interval:
    """Those of the model's values, along a first axis, on boxes with these half-widths."""
    count, boxes, size = cells.u.shape
    point, spread = np.arange(count).repeat(boxes), half @ abs(cells.slopes)

    def corner(side: int) -> tuple[Array, Values]:
        controls = objective.controls(point, (cells.u + side * half).reshape(-1, size))[0]
        x = (cells.x + side * spread).reshape(len(point), cells.x.shape[-1])
        return x.T, dict(zip(objective.names, controls.T, strict=True))

    found = landscape.take(point).map(_inner_ranges, corner(-1), corner(1))
    return Interval(*(end.reshape(-1, count, boxes) for end in found))


def _inner_ranges(
    problem: Problem, params: Values, _: QuadratureLevel, *corners: tuple[Array, Values]
) -> Interval:
    (low, least), (high, most) = corners
    sizes = [math.prod(variable.dims) for variable in problem.variables.values()]

    def model(x: Array, tuned: Values) -> tuple[Array, Values]:
        parts = zip(problem.variables.items(), jnp.split(x, np.cumsum(sizes)[:-1]), strict=True)
        named = {name: part.reshape(variable.dims) for (name, variable), part in parts}
        return problem.evaluate(named, params | tuned, CHEAPEST)

    state = Interval(low, high) if low.size else UNWATCHED  # working variables may jump
    box = [state, *(Interval(least[name], most[name]) for name in sorted(least))]
    return inner_ranges(trace_program(model, np.zeros(sum(sizes)), least)[0], box)
