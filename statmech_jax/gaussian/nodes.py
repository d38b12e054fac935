"""The nodes of the default rule at each level: trapezoid rules, then adaptive panels.

A rule and its probe can agree and both be wrong, if neither has a node where the weight is. So a
probe has scouts: coarse chunks far out, and a stencil on each break.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from statmech_jax._jax.arrays import select
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.gaussian.breaks import Breaks, find_breaks
from statmech_jax.gaussian.integrand import SHARP, Closed, Function, Integrand, if_any
from statmech_jax.gaussian.mesh import NODES, ORDER, WEIGHTS, Mesh, build_mesh
from statmech_jax.gaussian.stencil import MISFIT, STENCIL
from statmech_jax.gaussian.switches import LOOPED

ADAPTIVE = 3  # the last level
ADAPTIVE_NESTED = 2  # a nested average skips the finest trapezoid rule, whose cost would multiply
# By level and probe. A probe is finer and reaches further, so that it shows both kinds of error.
_CHUNKS = np.array([[4, 6], [16, 23], [64, 91]])
_REACH = np.array([[9.0, 9.7], [10.0, 11.0], [11.0, 12.0]])
_STEP = 2 * _REACH / (ORDER * _CHUNKS)
# The weight of exp(b x) has a width of 1, so one far chunk gets its order of magnitude. Two
# interleaved ones see any bulk that is too wide for a stencil.
_FAR_STEP, FAR_CHUNKS = 5.0, 2
_FAR_GAP = 1.0  # from the reach to the far nodes, which would overrate the tail of the bulk

_Chunk = tuple[Array, Array]  # standard normal nodes, and their widths


class Nodes(NamedTuple):
    """The chunks from `first` up to `stop`. Scouts have negative indices, the stencils lowest.

    Attributes:
        step: That of the trapezoid rule at this level, which is the unit of the stencils.
    """

    first: Array
    stop: Array
    chunk: Callable[[Array], _Chunk]
    step: Array


def choose_nodes(
    f: Integrand,
    watched: Function,
    at: tuple[Array, Array, Closed],
    quadrature: QuadratureLevel,
    breaks: Breaks | None,
) -> Nodes:
    """The nodes of a rule or of its probe.

    Args:
        f: The integrand.
        watched: The functions that the panels must resolve, with the arguments of `f.damped`.
        at: The mean, the standard deviation and the closed-over values.
        breaks: Those of an integrand that may have kinks or jumps, which gets panels at any level.
    """
    mean, sd, _ = at
    level, probe = jnp.asarray(quadrature.level), jnp.asarray(quadrature.probe) != 0
    rough = bool(f.along_x(*SHARP, *LOOPED))
    adaptive_from = 1 if rough else f.adaptive_from
    adaptive = jnp.array(False) if adaptive_from is None else level >= adaptive_from
    if breaks is None:
        breaks = find_breaks(f, *at, needed=probe | adaptive | rough)
    row, origin = 2 * jnp.minimum(level, len(_CHUNKS) - 1) + probe, -mean / sd
    stop, step, reach = (_entry(table.ravel(), row) for table in (_CHUNKS, _STEP, _REACH))

    # The rule straddles x = 0, so that a sharp feature there leaves no ripple. The probe meets it.
    offset = _fraction(origin / step + jnp.where(probe, 0, 0.5)) - reach / step
    even = lambda i: (step * (ORDER * i + offset + np.arange(ORDER)), jnp.full(ORDER, step))
    z, widths = _scouts(breaks.z, origin, reach, step, probe)
    # The rule itself looks far out if it has exponentials, which can raise a whole state there.
    first = jnp.where(probe, -len(z), -int(f.is_damped))
    if adaptive_from is None:
        return Nodes(first, stop, partial(_after_scouts, (z, widths), even), step)

    adapt = lambda: build_mesh(f.weighted(watched, *at), breaks, f.reach, level, probe)
    mesh = adapt() if rough else if_any(adaptive, adapt)
    own = lambda i: _panel(mesh, i) if rough else select(adaptive, _panel(mesh, i), even(i))
    # Beside panels that adapt, scouts add nothing to the sum. They still look for peaks if the
    # rule is a mere guess, or if there are more breaks than could be listed.
    scouts = z, jnp.where(adaptive | (rough & probe), 0, widths)
    return Nodes(
        first=jnp.where(adaptive & breaks.complete, 0, first),
        stop=jnp.where(rough | adaptive, mesh.used, stop),
        chunk=partial(_after_scouts, scouts, own),
        step=step,
    )


def _after_scouts(scouts: _Chunk, own: Callable[[Array], _Chunk], i: Array) -> _Chunk:
    z, widths = (_entry(table, i + len(table)) for table in scouts)
    return select(i < 0, (z, widths), own(i))


def _entry(table: Array | np.ndarray, index: Array) -> Array:
    """A row, or the nearest one. Plain indexing compiles to several kernels."""
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def _fraction(steps: Array) -> Array:
    """The shift, from 0 to 1, that keeps a grid in its place in x as the mean moves."""
    return jnp.where(jnp.isfinite(steps), steps - jnp.floor(steps), 0)


def _panel(mesh: Mesh, i: Array) -> _Chunk:
    centre, radius = _entry(mesh.centre, i), _entry(mesh.radius, i)
    return centre + radius * NODES, radius * WEIGHTS


def _scouts(places: Array, origin: Array, reach: Array, step: Array, probe: Array) -> _Chunk:
    """A stencil on each place, then the far chunks, each with half of its nodes on either side."""
    side, index = jnp.asarray(np.repeat([-1, 1], ORDER // 2)), np.tile(np.arange(ORDER // 2), 2)
    start, shifts = reach + _FAR_GAP, np.arange(FAR_CHUNKS)[:, None] / FAR_CHUNKS
    offset = _fraction((side * origin - start) / _FAR_STEP + shifts)
    far = side * (start + _FAR_STEP * (offset + index))
    far_widths = jnp.full(far.shape, _FAR_STEP / jnp.where(probe, FAR_CHUNKS, 1))
    stencils = places[:, None] + step * STENCIL
    misfits = jnp.broadcast_to(step * MISFIT, stencils.shape)
    return jnp.concatenate([stencils, far]), jnp.concatenate([misfits, far_widths])
