"""The site-symmetric committee machine at K = M, annealed, with the exact Eq. 6.

With R_ij = R on the diagonal and S off it, and Q_ij = C off it, the students split into their sum,
whose overlap with the teachers' is m = R + (K − 1)S, and K − 1 differences, with d = R − S. Each
leaves some variance unexplained: A = 1 + (K − 1)C − m² and B = 1 − C − d².

At large K the data pin the sum to within 1/K, so R, S and C are useless as unknowns. The working
variables describe students whose differences have norm 1, and which are normalised afterwards, so
that every value of them is a possible state:

    tilt = 2d√(1 − C)/B,    lag ∝ 1 − m/√(1 − C),    spread ∝ A/(1 − C).

The tilt is 0 on the plateau and grows as α beyond it, so that B keeps its digits at any load. The
other two are in units that shrink as 1/K.
"""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax import Min, Model, model
from statmech_jax.extend import reparametrize
from statmech_jax.scm.activations import Activation, ActivationLike, WithKernel, model_for
from statmech_jax.scm.kernels import Kernel, sharpened
from statmech_jax.scm.ranges import LOAD, UNITS, finite_load

WIDE = 1e50
"""From here on K counts as infinite: the curvature in `lag`, 1/K², must not underflow."""


def site_symmetric(activation: ActivationLike = "relu") -> Model:
    """The annealed committee machine with K = M ≪ N, in the site-symmetric ansatz.

    Each student unit has the overlap R with its own teacher unit, S with the others and C with the
    other students. With the kernel h(c) = E g(x)g(y), and nothing expanded,

        eps_g = h(1) − h(R) + (K − 1)[(h(C) + h(0))/2 − h(S)]
        f = αK eps_g − ½ ln[1 + (K − 1)C − (R + (K − 1)S)²] − ½(K − 1) ln[1 − C − (R − S)²]

    Controls: `alpha`, `K` (from 1 to inf) and the activation's parameters.

    Results: `R`, `S`, `C` and `eps_g`; at K = 1, `S` and `C` are 0. The free energy is f/K.

    Args:
        activation: "relu", "leaky_relu", "erf", "tanh", "gelu", "softplus" or a JAX function.
    """
    return model_for(build, activation)


class Students(NamedTuple):
    """A site-symmetric state.

    Attributes:
        share: 1/K, the weight of the sum. It is 0 at K = 1, where the tilt alone sets R.
        others: K − 1, or 0 where the overlaps that it multiplies are.
        A: The unexplained variance of the sum.
        B: That of a difference.
        entropy: S/K, less a well that holds `lag` and `spread` where nothing depends on them.
        handicap: The rounding error of eps_g where R < S. Added to it, it makes R > S the better
            of two mirror images.
    """

    R: Array
    S: Array
    C: Array
    m: Array
    share: Array
    others: Array
    A: Array
    B: Array
    eps_g: Array
    entropy: Array
    handicap: Array


def students(
    kernel: Kernel, tilt: Array, lag: Array, spread: Array, load: Array, K: Array
) -> Students:
    """The state that the working variables describe. `load` only sets their units."""
    idle = (K == 1) | (K > WIDE)
    K_safe = jnp.where(idle, 1.0, K)
    share, others = jnp.where(idle, 0.0, 1 / K_safe), K_safe - 1
    pull = load * K_safe * kernel.linear
    # Rounding fixes m only to 1e-16/K, however large the load, so the lag's unit shrinks less.
    behind_by, variance = lag / (1 + pull / jnp.sqrt(1 + load)), spread / (1 + pull)
    excess = share * (variance - behind_by * (2 - behind_by))  # of the squared norm, over 1
    norm2 = 1 + excess
    norm = jnp.sqrt(norm2)
    root = jnp.sqrt(1 + tilt**2)
    cosine, inverse_sine2 = _cosine(tilt), (1 + root) / 2
    versine = jnp.where(tilt > 1, (1 + 1 / (root + jnp.abs(tilt))) / (1 + root), 1 - cosine)
    C, d, m = excess / norm2, cosine / norm, (1 - behind_by) / norm
    miss, short = ((excess / (1 + norm) + x) / norm for x in (behind_by, versine))  # 1 - m, 1 - d
    S = share * sharpened(m - d, jnp.where(tilt > 1, short - miss, m - d))
    R = S + d
    A, B = variance / norm2, 1 / (inverse_sine2 * norm2)

    alone = jnp.where(K == 1, sharpened(1 - cosine, versine), 0.0)
    mismatch = jnp.where(idle, alone, (A + miss**2) / 2)
    h, own = kernel.remainder, kernel.shortfall(R, share * miss + (1 - share) * short)
    eps_g = kernel.linear * mismatch + own + others * (h(C) / 2 - h(S))
    log_variance = jnp.log(jnp.where(idle, spread, variance))
    of_sum = jnp.where(idle, log_variance + 1 - spread - lag**2, share * log_variance)
    entropy = (of_sum - (1 - share) * jnp.log(inverse_sine2) - jnp.log1p(excess)) / 2
    rounding = 4 * sys.float_info.epsilon * (kernel.linear + kernel.nonlinear)
    handicap = jax.lax.stop_gradient(rounding * jnp.maximum(-cosine, 0))
    return Students(R, S, C, m, share, others, A, B, eps_g, entropy, handicap)


@jax.custom_jvp
def _cosine(tilt: Array) -> Array:
    """d/√(1 − C)."""
    return tilt / (1 + jnp.sqrt(1 + tilt**2))


@_cosine.defjvp
def _cosine_jvp(tilts: tuple[Array], d_tilt: tuple[Array]) -> tuple[Array, Array]:
    # The quotient rule would cancel at a large tilt.
    root = jnp.sqrt(1 + tilts[0] ** 2)
    return _cosine(*tilts), d_tilt[0] / (root * (1 + root))


def seed_tilt(initial: dict[str, Any], controls: dict[str, Any]) -> dict[str, Any]:
    """The tilt of the given overlaps. It picks the phase, and the other variables follow it."""
    if "R" not in initial and "S" not in initial:
        return {}
    K = jnp.minimum(controls["K"], WIDE)
    others = jnp.where(K == 1, jnp.inf, K - 1)
    # An overlap that is not given is the one that makes m = 1.
    R = initial["R"] if "R" in initial else 1 - (K - 1) * initial["S"]
    S = initial["S"] if "S" in initial else (1 - R) / others
    cosine = jnp.clip((R - S) / jnp.sqrt(1 - initial.get("C", 0.0)), -1 + 1e-9, 1 - 1e-9)
    return {"tilt": 2 * cosine / (1 - cosine**2)}


# The tilt comes first, so that a tie between mirror images goes to R > S.
OUTER: dict[str, Any] = {
    "tilt": Min(start=0.0),
    "lag": Min(start=0.0),
    "spread": Min(0, start=1.0),
}
# Wide starts in these would throw the tilt out of its basin.
FOLLOWERS = ("lag", "spread")


def _site_symmetric(
    kernel: Kernel, tilt: Array, lag: Array, spread: Array, alpha: Array, K: Array
) -> tuple[Array, dict[str, Array]]:
    s = students(kernel, tilt, lag, spread, alpha, K)
    return alpha * (s.eps_g + s.handicap) - s.entropy, {
        "R": s.R,
        "S": s.S,
        "C": s.C,
        "eps_g": s.eps_g,
    }


def build(activation: Activation) -> Model:
    """`site_symmetric` for a resolved activation."""
    function = WithKernel(_site_symmetric, activation, site_symmetric)
    declared = model(**OUTER, alpha=LOAD, K=UNITS, valid=finite_load)
    return reparametrize(("R", "S", "C"), seed_tilt, followers=FOLLOWERS)(declared(function))
