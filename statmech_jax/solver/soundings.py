"""f at scattered positions, which shows wells so narrow that a search finds them only by luck."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.problem import CHEAPEST, Problem, Values
from statmech_jax.solver.chart import senses
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.search import Request
from statmech_jax.solver.states import SAME_F

BLOCK = 4096
POWERS = (1, 1, 1, 1, 1, 2, 2, 4)  # a position for each: 1 is uniform on an interval, 4 reaches far


def undercut(problem: Problem, request: Request, count: int) -> Callable[[np.ndarray], bool]:
    """A function that says whether a sounding beats the given f at any point.

    The soundings are taken in the background meanwhile. A min–max problem has none.
    """
    sense = senses(problem)
    if (sense != sense[0]).any():
        return lambda f: False

    def best(first: Array, varying: Values, shared: Values) -> Array:
        # Steps of independent irrationals give every point other positions, evenly spread.
        steps = np.log(np.pi + np.arange(problem.size))[:, None, None] % 1
        turn = len(POWERS) * (first + jnp.arange(BLOCK)) + np.arange(1, len(POWERS) + 1)[:, None]
        share = turn * steps - jnp.floor(turn * steps)
        odds = share / (1 - share)
        r = jnp.stack([odds[:, k] ** power for k, power in enumerate(POWERS)])
        f = sense[0] * jax.vmap(Landscape.of(problem, varying, shared, CHEAPEST).energy)(r)
        return jnp.where(jnp.isfinite(f), f, jnp.inf).min(0)

    kernel, parts = problem.cached(undercut, lambda: jax.jit(best)), []
    for first in range(0, count, BLOCK):
        index = np.minimum(np.arange(first, first + BLOCK), count - 1)
        varying = {name: value[index] for name, value in request.varying.items()}
        parts.append(kernel(float(first), varying, request.shared))

    def beats(f: np.ndarray) -> bool:
        lowest = np.concatenate(parts)[:count]
        return bool(np.any(lowest < sense[0] * f - SAME_F * abs(f)))

    return beats
