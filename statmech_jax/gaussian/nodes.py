"""The nodes of the default rule at each level: trapezoid rules, then adaptive panels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.arrays import select
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.breaks import Breaks, find_breaks, steepest_bend
from statmech_jax.gaussian.integrand import Closed, Integrand, largest
from statmech_jax.gaussian.mesh import NODES, ORDER, WEIGHTS, Mesh, build_mesh
from statmech_jax.gaussian.switches import Kind

ADAPTIVE = 3  # the last level
ADAPTIVE_NESTED = 2  # a nested average skips the finest trapezoid rule, whose cost would multiply
# By level and probe. A probe is finer and reaches further, so that it shows both kinds of error.
_CHUNKS = np.array([[4, 6], [16, 23], [64, 91]])
_REACH = np.array([[9.0, 9.7], [10.0, 11.0], [11.0, 12.0]])


def choose_nodes(
    f: Integrand,
    watched: Callable[[Array], Array],
    size: int,
    at: tuple[Array, Array, Closed],
    quadrature: QuadratureLevel,
    breaks: Breaks | None,
) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
    """The number of chunks, and a function for a chunk's standard normal nodes and widths.

    Args:
        f: The integrand.
        watched: The `size` functions of x that the panels must resolve.
        at: The mean, the standard deviation and the closed-over values.
        breaks: Those of an integrand that may have kinks or jumps, which gets panels at any level.
    """
    mean, sd, _ = at
    level, probe = jnp.asarray(quadrature.level), jnp.asarray(quadrature.probe) != 0

    def adapt() -> Mesh:
        edges = find_breaks(f, *at) if breaks is None else breaks
        return build_mesh(lambda z: watched(mean + sd * z), size, edges, level, probe)

    def panel(mesh: Mesh, i: Array) -> tuple[Array, Array]:
        return mesh.centre[i] + mesh.radius[i] * NODES, mesh.radius[i] * WEIGHTS

    if breaks is not None or f.along_x(Kind.HIDDEN):
        mesh = adapt()
        return mesh.used, lambda i: panel(mesh, i)

    row = (jnp.minimum(level, len(_CHUNKS) - 1), probe.astype(int))
    chunks = jnp.asarray(_CHUNKS)[row]
    step = 2 * jnp.asarray(_REACH)[row] / (ORDER * chunks)
    # The rule straddles x = 0, so that a sharp feature there leaves no ripple as the mean moves.
    # The probe puts a node on the narrowest feature, which the rule may have missed altogether.
    anchor = jnp.where(probe, steepest_bend(f, *at) / step + 0.5, -mean / sd / step)
    offset = jnp.nan_to_num(anchor - jnp.round(anchor)) + 0.5 - ORDER * chunks / 2

    even = lambda i: (step * (ORDER * i + offset + np.arange(ORDER)), jnp.full(ORDER, step))
    if f.adaptive_from is None:
        return chunks, even
    adaptive, adapt_once = level >= f.adaptive_from, jax.jit(adapt)
    blank = lambda: jax.tree.map(jnp.zeros_like, adapt_once.eval_shape())
    mesh = lax.cond(largest(level) >= f.adaptive_from, adapt_once, blank)
    return jnp.where(adaptive, mesh.used, chunks), lambda i: select(
        adaptive, panel(mesh, i), even(i)
    )
