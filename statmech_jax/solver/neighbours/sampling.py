"""f at scattered positions, which shows wells so narrow that a search finds them only by luck."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.blocks import map_blocks
from statmech_jax.core.problem import Problem, Values, nesting
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.results import free_energy
from statmech_jax.solver.states import SAME_F

BLOCK = 4096
POWERS = (1, 1, 1, 1, 1, 2, 2, 4)  # a position for each: 1 is uniform on an interval, 4 reaches far


def is_beaten_by_a_sample(problem: Problem, request: Request, f: Float[Array, " points"]) -> bool:
    """Whether a sample is better than `f` at any point. In a min–max problem that means nothing."""
    if len(nesting(problem.sense)) > 1:
        return False
    kernel, shared = problem.kernel(_best_sample, full=True), request.shared | problem.constants
    inputs = np.arange(request.count, dtype=float), request.points.controls
    best = map_blocks(lambda block: kernel(*block, shared), inputs, BLOCK)
    return bool(np.any(best < problem.sense[0] * f - SAME_F * abs(f)))


def _best_sample(problem: Problem, index: Array, controls: Values, shared: Values) -> Array:
    # Steps of independent irrationals give every point other positions, evenly spread.
    steps = np.log(np.pi + np.arange(problem.size))[:, None, None] % 1
    turn = len(POWERS) * index + np.arange(1, len(POWERS) + 1)[:, None]
    share = turn * steps - jnp.floor(turn * steps)
    odds = share / (1 - share)
    r = jnp.stack([odds[:, k] ** power for k, power in enumerate(POWERS)])
    landscape = Landscape(problem, lanes_last(controls), shared, CHEAPEST)
    f = problem.sense[0] * jax.vmap(lambda r: free_energy(landscape, r))(r)
    return jnp.where(jnp.isfinite(f), f, jnp.inf).min(0)
