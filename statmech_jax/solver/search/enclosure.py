"""What interval arithmetic says of a model on a box of positions. With averages it only guides."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree

from statmech_jax._jax.arrays import Array, Scalar
from statmech_jax._jax.programs import simplified, trace_program
from statmech_jax.bounds.intervals import Interval, NoRule, enclose
from statmech_jax.bounds.peaks import PEAKED, peaked_operations
from statmech_jax.core.problem import RESIDUALS, Problem, Values, shapes_of
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel
from statmech_jax.solver.chart import SEARCH_NEAR, PerLane, PerScalar, join, scalars_at, split

FEW = 5  # scalars, up to which boxes can close in on every stationary point
BROAD = ("reciprocal", "pow", "rsqrt")  # operations that nearly all models have, and seldom a peak
CLIPS = ("max", "min", "clamp")  # which cut a narrow well out of a steep one


class Enclosure(NamedTuple):
    """The bounds on one box in each lane. They are NaN where the model has no values.

    Attributes:
        f: With the sign of a minimum.
        may_rest: For each of `FEW` scalars, whether its equation may hold, or an end may hold it.
        steepness: The most that one of those may change, over the width of the box.
        spread: The range of f, or of the residuals.
    """

    f: Interval
    may_rest: Bool[Array, "scalars *lanes"]
    steepness: PerLane
    spread: PerLane


class Bounds(NamedTuple):
    """A model in interval arithmetic.

    Attributes:
        enclosure: For `Landscape.map`: that of the box between two positions.
        lean: Likewise: the rate at which its lower bound of f falls as it moves up each axis.
        peaks: The `peaked_operations` that act on its order parameters.
    """

    enclosure: Callable[[Problem, Values, QuadratureLevel, PerScalar, PerScalar], Enclosure]
    lean: Callable[[Problem, Values, QuadratureLevel, PerScalar, PerScalar], PerScalar]
    peaks: set[str]


def bounds_of(problem: Problem, params: Values) -> Bounds | None:
    """Those of a model that boxes can search. The author of a family knows its states better.

    An average is dear, and has no narrow peak. Its model gets boxes for those outside of it.
    """
    if problem.matrices or problem.model.reparametrization:
        return None
    if problem.size > FEW and (problem.averages.present or not problem.is_plain_extremum):
        return None
    return problem.cached(bounds_of, partial(_trace, problem, params))


def _trace(problem: Problem, params: Values) -> Bounds | None:
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params)
    given, r = problem.constants | shapes, np.ones(problem.size)
    x = shapes_of(problem.variables)
    program = trace_program(partial(_equations, problem), x, given)[0]
    is_order_parameter = [i < len(x) for i in range(len(program.invars))]
    peaks = peaked_operations(program, is_order_parameter, (*PEAKED, *CLIPS))
    if problem.averages.present and peaks <= {*BROAD}:
        return None
    try:
        function = simplified(partial(_enclosure, problem), given, r, r)
    except NoRule:
        return None

    def enclosure(problem: Problem, params: Values, _: object, *box: PerScalar) -> Enclosure:
        return function(problem.constants | params, *box)

    def lean(problem: Problem, params: Values, _: object, *box: PerScalar) -> PerScalar:
        least = lambda shift: enclosure(problem, params, _, *(r * shift for r in box)).f.low
        return -jax.grad(least)(jnp.ones(problem.size))

    return Bounds(enclosure, lean, peaks)


def _equations(problem: Problem, x: Values, params: Values) -> tuple[Scalar, Values | None]:
    """f with the sign of a minimum, and the residuals if there are any."""
    f, observables = problem.evaluate(x, params, CHEAPEST)
    return problem.outer_sense * f, observables.get(RESIDUALS)


def _enclosure(problem: Problem, params: Values, low: PerScalar, high: PerScalar) -> Enclosure:
    with_residuals = lambda x: _equations(problem, x, params)
    energy = lambda x: with_residuals(x)[0]
    x, on_lower, on_upper = _order_parameters(
        problem, params, split(problem, low), split(problem, high)
    )
    if problem.size > FEW:
        return Enclosure(_enclosed(energy, x), jnp.ones(1, bool), jnp.zeros(()), jnp.zeros(()))
    f, found = _enclosed(with_residuals if problem.is_equations else jax.value_and_grad(energy), x)
    flat = lambda parts: Interval(*(join(problem, {n: parts[n][i] for n in x}) for i in (0, 1)))
    equations, extent = flat(found), flat(x)
    change = (equations.high - equations.low).sum()
    steepness = change / (extent.high - extent.low).sum()
    sense = problem.outer_sense * problem.sense
    if problem.has_moving_ends:  # a variable on such an end pulls at the outer ones
        on_lower = on_upper = (on_lower | on_upper).any()
    if problem.averages.present:  # between two corners, an equation may do anything
        margin = (equations.high - equations.low) / 2
        equations = Interval(equations.low - margin, equations.high + margin)
    rises = (equations.low > 0) & ~jnp.where(sense > 0, on_lower, on_upper & (sense < 0))
    falls = (equations.high < 0) & ~jnp.where(sense > 0, on_upper, on_lower & (sense < 0))
    spread = change if problem.is_equations else f.high - f.low
    return Enclosure(f, ~(rises | falls), steepness, spread)


def _order_parameters(
    problem: Problem, params: Values, low: Values, high: Values
) -> tuple[Values, Array, Array]:
    """Their intervals, and which scalars reach their lower end, and their upper.

    Each grows with its position, and with both ends of its domain. An infinite end does not count
    in a saddle, whose f always seems to improve toward one.
    """
    x, on_lower, on_upper = {}, {}, {}
    for name in problem.variables:
        ends = problem.lower[name], problem.upper[name]
        lower, upper = (_enclosed(lambda x, end=end: end(x, params), x) for end in ends)
        x[name] = Interval(
            scalars_at((lower.low, upper.low), low[name]),
            scalars_at((lower.high, upper.high), high[name]),
        )
        counts = lambda end: jnp.isfinite(end) | problem.is_plain_extremum
        on_lower[name] = counts(lower.low) & (low[name] < SEARCH_NEAR)
        on_upper[name] = counts(upper.high) & (high[name] > 1 / SEARCH_NEAR)
    return x, join(problem, on_lower), join(problem, on_upper)


def _enclosed(function: Callable[[Values], PyTree], x: dict[str, Interval]) -> PyTree:
    program, shapes = trace_program(function, {name: value.low for name, value in x.items()})
    found = enclose(program.inlined(), [x[name] for name in sorted(x)])
    return jax.tree.structure(shapes).unflatten(map(Interval.of, found))
