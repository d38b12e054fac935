"""The site-symmetric committee machine, quenched, in the replica-symmetric ansatz.

The unexplained variances A and B of `symmetric` each split into a part that two replicas share and
a thermal part. The inner working variables are the thermal fractions: `melt` for the differences
between students and `melt_of_sum` for their sum. Both are 1 in the annealed model.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax import Control, Max, Model, model
from statmech_jax.extend import reparametrize
from statmech_jax.scm.activations import Activation, ActivationLike, WithKernel, model_for
from statmech_jax.scm.kernels import Kernel
from statmech_jax.scm.ranges import LOAD, UNITS
from statmech_jax.scm.symmetric import FOLLOWERS, OUTER, WIDE, seed_tilt, students


def quenched(activation: ActivationLike = "relu") -> Model:
    """The committee machine with K = M ≪ N at the inverse temperature beta.

    This is the replica-symmetric theory after Ahr, Biehl and Urbanczik (cond-mat/9812197). It takes
    the output to be Gaussian, which is exact as K → ∞ or β → 0; at beta = 0 it is `site_symmetric`.
    With u(a, b) = h(a) + (K − 1)h(b), v = u(1, C) − u(q, p) and D = u(q, p) − 2u(R, S) + u(1, 0),

        f/K = (α/2β)[ln(1 + βv) + βD/(1 + βv)] − [s(K − 1) + (K − 1)s(−1)]/K
        2s(j) = ln(1 + jC − q − jp) + [q + jp − (R + jS)²]/(1 + jC − q − jp)

    Controls: `alpha` = βP/NK, `beta`, `K` (from 1 to inf) and the activation's parameters.

    Results: `R`, `S` and `C` as in `site_symmetric`; `q` and `p`, the overlaps of a student unit
    with itself and with another in a second replica; `eps_g`; the training error `eps_t`; and
    `replicon`, which is positive where replica symmetry is stable, and NaN unless K = inf.

    Args:
        activation: "relu", "leaky_relu", "erf", "tanh", "gelu", "softplus" or a JAX function.
    """
    return model_for(build, activation)


def _quenched(
    kernel: Kernel,
    tilt: Array,
    lag: Array,
    spread: Array,
    melt: Array,
    melt_of_sum: Array,
    alpha: Array,
    beta: Array,
    K: Array,
) -> tuple[Array, dict[str, Array]]:
    s = students(kernel, tilt, lag, spread, alpha / (1 + beta * kernel.nonlinear), K)
    idle = s.share == 0
    # Written as sums of small terms, q and p keep their digits where they are of order 1/K.
    d = s.R - s.S
    apart = d**2 + (1 - melt) * s.B
    p = s.share * (s.m**2 + (1 - melt_of_sum) * s.A - apart)
    q = p + apart

    h = kernel.remainder
    thermal = jnp.where(idle, jnp.where(K == 1, melt * s.B, 0.0), melt_of_sum * s.A)
    own = kernel.shortfall(q, s.share * melt_of_sum * s.A + (1 - s.share) * melt * s.B)
    v = kernel.linear * thermal + own + s.others * (h(s.C) - h(p))
    D, b = 2 * s.eps_g - v, 1 + beta * v
    # With eps_g taken out, what depends on v is of order beta, and keeps its digits at beta = 0.
    energy = s.eps_g / b + beta * v**2 * _softening(beta * v) / 2
    frozen = (1 - s.share) * _frozen(melt) + jnp.where(idle, 1.0, s.share) * _frozen(melt_of_sum)

    slope = jax.grad(h)
    bend = slope(q) ** 2 + D * jax.grad(slope)(q)
    replicon = 1 - alpha * beta * (melt * s.B / b) ** 2 * bend
    results = {"R": s.R, "S": s.S, "C": s.C, "q": q, "p": p, "eps_g": s.eps_g}
    results |= {"eps_t": (v + D / b) / (2 * b), "replicon": jnp.where(K > WIDE, replicon, jnp.nan)}
    return alpha * (energy + s.handicap) - s.entropy - frozen, results


@jax.custom_jvp
def _frozen(melt: Array) -> Array:
    """What a sector's entropy exceeds its annealed value by."""
    return (jnp.log(melt) + (1 - melt) / melt) / 2


# Term by term the slope would cancel at melt = 1, where the unspecialised state lies.
_frozen.defjvps(lambda d_melt, _, melt: (melt - 1) / (2 * melt**2) * d_melt)

_SERIES = np.array([(-1.0) ** n * (n + 1) / (n + 2) for n in reversed(range(9))])


def _softening(x: Array) -> Array:
    """[ln(1 + x) − x/(1 + x)]/x²."""
    small = jnp.abs(x) < 0.01
    near, far = jnp.where(small, x, 0.0), jnp.where(small, 1.0, x)
    return jnp.where(small, jnp.polyval(_SERIES, near), (jnp.log1p(far) - far / (1 + far)) / far**2)


def _finite(alpha: Array, beta: Array) -> Array:
    """Both must be finite. Towards zero temperature, raise them together: alpha/beta is P/NK."""
    return jnp.isfinite(alpha) & jnp.isfinite(beta)


def build(activation: Activation) -> Model:
    """`quenched` for a resolved activation."""
    declared = model(
        **OUTER,
        melt=Max(0, 1, start=0.9),
        melt_of_sum=Max(0, 1, start=0.9),
        alpha=LOAD,
        beta=Control(0, reason="it is an inverse temperature"),
        K=UNITS,
        valid=_finite,
    )
    function = WithKernel(_quenched, activation, quenched)
    return reparametrize(("R", "S", "C", "q", "p"), seed_tilt, followers=FOLLOWERS)(
        declared(function)
    )
