"""Where the search begins."""

import math
from functools import lru_cache

import jax.numpy as jnp
import numpy as np

from statmech_jax.core.problem import Problem, Values
from statmech_jax.solver.chart import place, position, split

REDRAWS = 3  # of a start at which f is not finite
POSITION = "the position"  # in `initial`, gives the first start in the chart's own terms


@lru_cache
def spread(size: int, starts: int) -> np.ndarray:
    """Positions of shape (size, 1 + REDRAWS, starts): the starts, and their replacements.

    Sobol points go through sinh, so that half of them lie within a factor of 40 of the centre,
    and the rest reach out to the walls. The replacements close in on the centre.
    """
    from scipy.stats import qmc

    count = starts * (1 + REDRAWS)
    points = qmc.Sobol(size, scramble=False).random_base2(int(np.ceil(np.log2(count + 2))))
    # The first two points are a corner and the centre. The centre is the first start, and so
    # the corner can take the next place.
    points = np.concatenate([points[1::-1], points[2:count]]).T.reshape(size, -1, starts)
    if starts > 4:
        points[:, 0, -1] = 1  # the opposite corner
    stretch = np.array([4.0, 2, 1, 3])[:, None] * np.ones(starts)
    if size > 1:
        # Otherwise hardly any start would have all of its variables at moderate values.
        stretch[0, 2 : starts // 2 + 1] = 2
    return np.exp(np.sinh(stretch * (2 * points - 1)))


def followers(problem: Problem) -> np.ndarray:
    """Which scalars begin every start where they begin the first."""
    names = problem.model.reparametrization.followers if problem.model.reparametrization else ()
    declared = problem.variables.items()
    return np.concatenate([np.full(math.prod(v.dims), name in names) for name, v in declared])


def first_start(problem: Problem, params: Values, initial: Values) -> Values:
    """The position of the first start at one point: `initial`, else `start=`, else the centre."""
    if POSITION in initial:
        return split(problem, initial[POSITION])
    reparametrization = problem.model.reparametrization
    if reparametrization and initial:
        initial = reparametrization.seed(
            dict(initial), {n: params[n] for n in problem.model.controls}
        )
    r = {name: jnp.ones(variable.dims) for name, variable in problem.variables.items()}
    for name in problem.variables:
        if name not in problem.start and name not in initial:
            continue
        x = place(problem, r, params)[0]
        ends = problem.lower[name](x, params), problem.upper[name](x, params)
        declared = [problem.start[name](x, params)] if name in problem.start else []
        for value in declared + ([initial[name]] if name in initial else []):
            wanted = position(jnp.asarray(value, float), *ends)
            r[name] = jnp.where(jnp.isnan(wanted), r[name], wanted)
    return r
