"""The feasible correlations: the convex hull of the K + 1 pure states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from statmech_jax import Control
from statmech_jax.perceptrons import states
from statmech_jax.perceptrons.states import Orders

EDGE = 1e-12  # a target this near to the boundary is on it


@dataclass(frozen=True, eq=False)
class Region:
    """The targets c with `normals @ c <= offsets`. The normals are unit vectors."""

    orders: Orders
    normals: NDArray[np.float64]
    offsets: NDArray[np.float64]
    rule: str

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the targets."""
        return tuple(f"c{m}" for m in self.orders)

    def depths(self, c: Any) -> Array:
        """How far a target lies inside each facet."""
        return jnp.asarray(self.offsets) - jnp.dot(self.normals, jnp.asarray(c))

    def declarations(self) -> dict[str, Any]:
        """The arguments of `sm.model` that make an infeasible target invalid."""
        feasible: Callable[..., Array] = states.taking(*self.names)(
            lambda **c: jnp.all(self.depths([c[name] for name in self.names]) >= -EDGE)
        )
        feasible.__doc__ = f"No distribution of outputs has these correlations: {self.rule}."
        return {"valid": feasible, **dict.fromkeys(self.names, Control(-1 - EDGE, 1 + EDGE))}


def region(K: int, orders: Orders) -> Region:
    """The feasible values of the correlations of `orders`."""
    rule = f"they must be a mixture of those with 0 to {K} negative units"
    if len(orders) == 1:
        values = states.correlations(K, orders)[0]
        facets = np.array([[1, values.max()], [-1, -values.min()]])
        rule = f"c{orders[0]} must lie in [{values.min():.12g}, 1]"
    elif orders == (1, K):
        facets = np.array([[0, 1, 1], [0, -1, 1], [K, -1, K - 1], [-K, -((-1) ** K), K - 1]], float)
        facets /= np.linalg.norm(facets[:, :2], axis=1, keepdims=True)
        mirrored = f"{'-' * (K % 2)}c{K} >= -{K} c1 - {K - 1}"
        rule = f"they need c{K} >= {K} c1 - {K - 1} (Eq. 14) and {mirrored}"
    else:
        from scipy.spatial import ConvexHull

        facets = ConvexHull(states.correlations(K, orders).T).equations
        facets = facets[np.unique(facets.round(9) + 0.0, axis=0, return_index=True)[1]]
        facets[:, -1] *= -1
    return Region(orders, facets[:, :-1], facets[:, -1], rule)
