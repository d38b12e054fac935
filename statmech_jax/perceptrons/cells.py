"""The two nested averages of one-step replica symmetry breaking for any costs, on a grid of cells.

The weight exp(-w cost/2) is taken at the centres and each cell has its exact mass, so the inner
average is one contraction along each axis. Three grids remove the errors of order h² and h⁴.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.perceptrons.pivots import Field, trapezoid

CELLS = {3: 40, 4: 16, 5: 8}  # on each side of 0, by K
_NODES = {3: 35, 4: 21, 5: 15}
_COARSER = np.array([1, 3 / 4, 1 / 2])
REACH = 4.8  # no field moves further than this, times 1/√w


def averages(
    costs: Array, reach: Any, softness: Any, w: Array, q0: Array, observables: Any, probe: Any
) -> tuple[Array, Array]:
    """-E ln ψ, and the means of `observables`, which have a value for each count.

    Args:
        costs: w times the cost of each count, in units of squared distance.
        reach: √w times the longest move of one field.
        softness: Over what share of a cell one state gives way to the next. Without this, the
            average would have no second derivative in the costs.
        w: Parisi's m over 1 - q1.
        q0: The overlap between clusters.
        observables: A row for each.
        probe: 1 for the comparison rule, which leaves out the coarsest grid and moves the nodes z.
    """
    K = len(costs) - 1
    z, weights = jnp.where(probe == 0, *(np.stack(trapezoid(_NODES[K], p)) for p in (0, 1)))
    field = Field(jnp.sqrt(q0) * z[None], 1 - q0, w)

    def on_grid(cells: int) -> tuple[Array, Array]:
        step = reach / cells
        index = np.arange(cells + 1.0)
        edges = np.r_[index, 1e6][:, None] * step / jnp.sqrt(w)
        sides = (field.above(sign * edges, sign) for sign in (1.0, -1.0))
        masses = jnp.concatenate([side[:-1] - side[1:] for side in sides])
        weight, shares = _weights(costs, step, np.r_[index + 0.5, -index - 0.5], softness)

        def inner(values: Array) -> Array:
            for _ in range(K):
                values = jnp.tensordot(values, masses, (0, 0))
            return values

        def outer(values: Array) -> Array:
            for _ in range(K):
                values = values @ weights
            return values

        psi = inner(weight) + 1e-300
        mean = lambda o: outer(inner(weight * jnp.tensordot(o, shares, 1)) / psi)
        return -outer(jnp.log(psi)), jax.vmap(mean)(jnp.asarray(observables))

    found = [on_grid(round(CELLS[K] * share)) for share in _COARSER]
    extrapolations = (np.linalg.inv(np.vander(_COARSER[:n] ** -2))[-1] for n in (3, 2))
    mix = jnp.where(probe == 0, *(np.pad(e, (0, 3 - len(e))) for e in extrapolations))
    return jax.tree.map(lambda *parts: mix @ jnp.stack(parts), *found)


def _weights(costs: Array, step: Any, centres: np.ndarray, softness: Any) -> tuple[Array, Array]:
    """exp(-cost/2) in each cell, and the share of each count there."""
    # Adding a traced zero keeps XLA from working out the whole grid as a constant.
    centres = centres + 0 * jax.lax.stop_gradient(costs[0])
    far = jnp.where(abs(centres) > len(centres) / 2 - 1, 1e3 * centres, centres)  # the open cells
    raising, lowering = jnp.minimum(far, 0) ** 2, jnp.maximum(far, 0) ** 2
    moves, size = jnp.zeros(1), jnp.zeros(())
    for _ in range(len(costs) - 1):
        never = jnp.full_like(moves[:1], 1e40)
        along = lambda values, ndim=moves.ndim: values.reshape((1,) * ndim + (-1,))
        positive = jnp.concatenate([moves, never])[..., None] + along(raising)
        moves = jnp.minimum(positive, jnp.concatenate([never, moves])[..., None] + along(lowering))
        size = size[..., None] + along(centres**2)[0]
    # One array for each count: XLA's CPU backend has miscompiled these as reductions along an axis.
    totals = [move + cost / step**2 for move, cost in zip(moves, costs, strict=True)]
    least = jax.lax.stop_gradient(reduce(jnp.minimum, totals))
    blur = softness * jnp.sqrt(size) + 1e-8 * least  # or the rounding of a large cost would decide
    shares = [jnp.exp((least - total) / blur) for total in totals]
    both = reduce(jnp.add, shares)
    weight = jnp.exp(-(least - blur * jnp.log(both)) * step**2 / 2)
    return weight, jnp.stack([share / both for share in shares])
