"""Where the search begins."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, Scalar, namespace
from statmech_jax.core.matrices import as_matrix
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.solver.chart import PerScalar, join, matrix_position, place, position, split
from statmech_jax.solver.factors import are_factors
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.search.sobol import sobol

POSITION = "the position"  # in `initial`, gives the first start in the chart's own terms
# Sobol points go through sinh, times this reach. With the first, half of the starts lie within a
# factor of 40 of the centre, and the rest go out to the search bounds. The others are for a start
# that is drawn again because f is not finite there.
REACHES = (4.0, 2.0, 1.0, 3.0)
REDRAWS = len(REACHES) - 1


@dataclass(frozen=True)
class StartQueue:
    """The starts to run. Each has a slot, point * starts + start, which is its row in the table.

    Attributes:
        landscape: That of the points.
        first: The first start at each point, and NaN where the controls are not valid.
        wanted: Which starts are to be run. `None` stands for all at the first `count` points.
        drawn: Their positions in a later round, and NaN or `None` for the usual ones.
        resumed: The positions from which they go on, and NaN for those that begin anew.
        is_given: Whether the user chose the first start, so that it is never drawn again.
    """

    landscape: Landscape
    first: Float[Array, "scalars points"]
    count: Int[Scalar, ""]
    wanted: Bool[Array, "points starts"] | None
    drawn: Float[Array, "slots scalars"] | None
    resumed: Float[Array, "slots scalars"] | None
    starts: int
    is_given: bool

    def order(self) -> tuple[Int[Scalar, ""], Callable[[Array], Array]]:
        """The length of the queue, and a function from places in it to slots.

        The same start at neighbouring points takes about as many steps, so they queue together.
        """
        xp, starts = namespace(self.first), self.starts
        if self.wanted is None:
            count = xp.maximum(self.count, 1)
            slot_at = lambda i: i % count * starts + i // count if starts > 1 else i
            return self.count * starts, slot_at
        order = xp.argsort(~self.wanted.T.ravel(), stable=True).astype(np.int32)
        slots = order % len(self.wanted) * starts + order // len(self.wanted)
        return self.wanted.sum(dtype=np.int32), lambda i: slots[i]

    def point(self, slot: Int[Array, " lanes"]) -> Int[Array, " lanes"]:
        """The point to which each slot belongs."""
        return (slot.astype(np.uint32) // np.uint32(self.starts)).astype(np.int32)

    def position(self, slot: Int[Array, " lanes"], attempt: Int[Array, " lanes"]) -> PerScalar:
        """Where each slot's start lies."""
        xp, problem, point = namespace(slot), self.landscape.problem, self.point(slot)
        start, first = slot - point * self.starts, self.first[:, point]
        r = xp.asarray(moderated(problem, spread(problem.size, self.starts)))[:, attempt, start]
        follows = followers(problem)[:, None] & (attempt == 0)
        r = xp.where(follows | ((start == 0) & ((attempt == 0) | self.is_given)), first, r)
        if self.drawn is not None:
            drawn = self.drawn[slot].T
            r = xp.where(xp.isnan(drawn) | (attempt > 0) | (follows & (start > 0)), r, drawn)
        if self.resumed is not None:
            r = xp.where(xp.isnan(self.resumed[slot].T), r, self.resumed[slot].T)
        return xp.where(xp.isnan(first), np.nan, r)


@lru_cache
def spread(size: int, starts: int) -> Float[np.ndarray, "scalars attempts starts"]:
    """The positions of the starts, and those of their replacements."""
    points = sobol(size, starts * len(REACHES))
    # The first two points are a corner and the centre. The centre is the first start, and so
    # the corner can take the next place.
    points = np.concatenate([points[1::-1], points[2:]]).T.reshape(size, -1, starts)
    if starts > 4:
        points[:, 0, -1] = 1  # the opposite corner
    reach = np.array(REACHES)[:, None] * np.ones(starts)
    if size > 1:
        # Otherwise hardly any start would have all of its variables at moderate values.
        reach[0, 2 : starts // 2 + 1] = REACHES[1]
    return np.exp(np.sinh(reach * (2 * points - 1)))


def latin_hypercubes(cubes: int, count: int, size: int) -> Float[np.ndarray, "cubes count size"]:
    """Sets of points in the unit cube, each with one point in every slice of every axis."""
    random = np.random.RandomState(size)  # whose stream NumPy never changes
    order = random.random_sample((cubes, count, size)).argsort(1)
    return (order + random.random_sample(order.shape)) / count


def moderate_positions(count: int, size: int) -> Float[np.ndarray, "size count"]:
    """Positions in the middles of equal slices of each axis, without the far ends."""
    slices = np.floor(latin_hypercubes(1, count, size)[0].T * count)
    return np.exp(np.sinh(REACHES[1] * ((2 * slices + 1) / count - 1)))


def first_start(
    problem: Problem, params: Values, _: QuadratureLevel, initial: Values, present: Array
) -> PerScalar:
    """The first start at one point, and NaN if the point is absent or not valid."""
    r = initial[POSITION] if POSITION in initial else declared_start(problem, params, initial)
    return jnp.where(present & problem.is_valid(params), r, jnp.nan)


def declared_start(problem: Problem, params: Values, initial: Values) -> PerScalar:
    """The position that `initial`, `start=` or the centre gives each variable."""
    if initial and (change := problem.model.reparametrization):
        controls = {name: params[name] for name in problem.model.controls}
        initial = change.seed(dict(initial), controls) if change.seed else {}
    r = split(problem, jnp.ones(problem.size))
    for name in problem.variables:
        if name not in problem.start and name not in initial:
            continue
        x = place(problem, r, params)
        ends = problem.lower[name](x, params), problem.upper[name](x, params)
        declared = [problem.start[name](x, params)] if name in problem.start else []
        for value in declared + ([initial[name]] if name in initial else []):
            value, domain = jnp.asarray(value, float), problem.matrices.get(name)
            if domain:
                wanted = matrix_position(domain, domain.to_unit(as_matrix(value, domain.n), *ends))
            else:
                wanted = position(value, *ends)
            r[name] = jnp.where(jnp.isnan(wanted), r[name], wanted)
    return join(problem, r)


def followers(problem: Problem) -> Bool[np.ndarray, " scalars"]:
    """Which scalars begin every start where they begin the first."""
    names = problem.model.reparametrization.followers if problem.model.reparametrization else ()
    return problem.per_scalar(lambda name, _: name in names)


def moderated(problem: Problem, r: Float[np.ndarray, "scalars attempts starts"]) -> np.ndarray:
    """Starts without huge factors, which would stretch a matrix along one axis.

    Among many unknowns none is huge, since the farthest would hold up all the others.
    """
    return np.where(
        (are_factors(problem) | problem.is_matrix_free)[:, None, None],
        np.exp(np.tanh(np.log(r) / 2) * 2),
        r,
    )
