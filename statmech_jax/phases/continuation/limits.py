"""From a state on a bound to its limit at the end itself.

The square root of the gap at q = 1 is 2e-7, so f on that bound is far from its limit. These
functions also serve `Transition.at`, under a trace.
"""

import jax
import numpy as np
from jaxtyping import Float, Int

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax.phases.continuation.corrector import scaled_inverse
from statmech_jax.solver.local.ends import LEAST_DECAY

PerCoordinate = Float[Array, " coordinates"]
Indices = Int[np.ndarray, " free"]


def response(hess: Array, free: Indices, width: Array) -> Float[Array, "free components"]:
    """How the `free` coordinates follow each component of z."""
    block = namespace(hess).asarray(hess[free[:, None], free])
    return -scaled_inverse(block, width[free]) @ hess[free]


def change_to_end(
    to_end: PerCoordinate, grad: Array, hess: Array, free: Indices, width: Array
) -> PerCoordinate:
    """What f gains along each step `to_end`, as a power of the distance; 0 if it has no limit."""
    xp, n = namespace(to_end, grad), to_end.size
    curvature = xp.diagonal(hess)
    if free.size:
        curvature = curvature + (hess[free] * response(hess, free, width)).sum(0)
    slope = xp.where(to_end != 0, grad[:n], 0) * to_end
    bend = xp.where(to_end != 0, curvature[:n], 0) * to_end**2
    decay = 1 - bend / xp.where(slope != 0, slope, 1)
    decay = decay if xp is np else jax.lax.stop_gradient(decay)
    has_limit = decay > LEAST_DECAY
    return xp.where(has_limit, slope / xp.where(has_limit, decay, 1), 0)


def conjugate_slopes(to_end: PerCoordinate, at_infinity: Array, grad: Array, hess: Array) -> Array:
    """The gradient, with that of the coordinates at infinity taken at the others' ends.

    In f = -r (1 - q) - e^-r, the gap of q would outweigh what is left of the slope in r.
    """
    xp, n = namespace(to_end, grad), to_end.size
    shift = (xp.where(to_end != 0, hess[:n, :n], 0) * to_end).sum(1)
    return grad + xp.pad(xp.where(at_infinity, shift, 0), (0, grad.size - n))
