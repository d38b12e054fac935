"""The ReLU committee machine close to its teacher: Eq. 30 of Afanah and Rosenow.

The energy is linear in the overlaps, so one multiplier λ for the norm leaves a concave problem. The
working variable is gap = λ − α/8, which tends to 1/4.
"""

from dataclasses import replace
from functools import cache

import jax.numpy as jnp
from jax import Array

from statmech_jax import Max, Model, Options, model
from statmech_jax.extend import reparametrize
from statmech_jax.scm.ranges import LOAD, UNITS, finite_load_and_units


@cache
def asymptotic() -> Model:
    """The annealed ReLU committee machine at K = M, to first order about the teacher (Eq. 30).

    Controls: `alpha` and `K`.

    Results: `q` and `s`, a student unit's summed overlaps with the other students and the other
    teachers; `w` = 1 − R_ii; and `eps_g` = q/8 − s/4 + w/2, which tends to 1/2α. The free energy
    is f/K.
    """
    declared = model(
        gap=Max(0, start=0.3),
        alpha=LOAD,
        K=UNITS,
        valid=finite_load_and_units,
        options=Options(starts=1),
    )
    return replace(reparametrize(("q", "s", "w"))(declared(_asymptotic)), name="asymptotic")


def _asymptotic(gap: Array, alpha: Array, K: Array) -> tuple[Array, dict[str, Array]]:
    summed, apart = 1 / K, (K - 1) / K
    # The stiffness of a difference between students, and that of their sum.
    soft = gap + alpha / 8
    stiff = soft + alpha * K / 8
    w = gap * (summed / stiff + apart / soft)
    f = (1 + summed * jnp.log(2 * stiff) + apart * jnp.log(2 * soft)) / 2 - gap * w
    miss = gap / stiff  # 1 - (1 - w + s)
    s = apart * miss * (alpha * K / 8) / soft
    # Stationarity turns a difference of terms of order 1/α into this product.
    q = -miss * s / (apart + summed * soft / stiff)
    return f, {"q": q, "s": s, "w": w, "eps_g": (1 / (2 * stiff) + miss**2) / 8 + w / 4}
