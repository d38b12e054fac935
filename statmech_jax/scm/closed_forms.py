"""The closed forms of Afanah and Rosenow for ReLU at K = M, corrected where they are misprinted.

Each is a limit of one of the models, and returns a dict with that model's names. The arguments
broadcast.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from statmech_jax.scm.ranges import within

__all__ = ["asymptotic", "full_rank", "specialized", "unspecialized", "unspecialized_at_finite_K"]

_PLATEAU = 1 / 4 - 1 / (2 * math.pi)


def unspecialized(alpha: ArrayLike, K: ArrayLike) -> dict[str, Array]:
    """Eqs. 18 and 19: `realizable` below alpha = 2π, to first order in 1/K, at gamma = 0.

    The 1/K term of eps_g is 1/2α − 1/4π; Eq. 19 prints a plus.
    """
    alpha, K = _checked(alpha, K)
    return _together(
        Q=1 + (4 / math.pi - 4 / alpha) / K,
        R=1 - (4 / alpha - 2 / math.pi) / K,
        r=1 / K,
        eps_g=_PLATEAU + (1 / (2 * alpha) - 1 / (4 * math.pi)) / K,
    )


def unspecialized_at_finite_K(
    alpha: ArrayLike, K: ArrayLike, gamma: ArrayLike = 0.0
) -> dict[str, Array]:
    """Eqs. B6–B8, from which Eq. 18 follows: they keep more of its dependence on K and gamma.

    They linearise a logarithm, which gives them a pole at alpha = 2π(1 − gamma − 1/K), just below
    the transition. The model has none. From the pole on, the results are NaN.
    """
    alpha, K = _checked(alpha, K)
    gamma = within("gamma", gamma, 0, 1)
    free = 1 - gamma - 1 / K
    to_pole = free - alpha / (2 * math.pi)
    to_pole = jnp.where(to_pole > 0, to_pole, jnp.nan)
    R = 1 / (1 + 4 * to_pole / (alpha * K))
    Q, r = R**2 + 4 / (alpha * K + 4 * free), R**2 / K + gamma / to_pole
    return _together(Q=Q, R=R, r=r, eps_g=Q / 8 - R / 4 - r / (4 * math.pi) + 1 / 8 + _PLATEAU)


def specialized(alpha: ArrayLike, K: ArrayLike) -> dict[str, Array]:
    """Eqs. 20 and 21: `realizable` above the transition, at gamma = 0 and any K."""
    alpha, K = _checked(alpha, K)
    excess = 4 * math.pi / (alpha * (math.pi * K + 2))
    learnt = 1 - 2 * math.pi / alpha
    eps_g = _PLATEAU - learnt / (4 * math.pi)
    return _together(Q=1 + excess, R=1.0, r=learnt + math.pi / 2 * excess, eps_g=eps_g)


def full_rank(alpha: ArrayLike, K: ArrayLike) -> dict[str, Array]:
    """Eq. 24 with its 1/K terms: `full_rank` at large K, where eps_g is 1/4 − 3/4π."""
    alpha, K = _checked(alpha, K)
    R = 1 - 4 / (alpha * K)
    return _together(Q=R, R=R, r=1.0, eps_g=1 / 4 - 3 / (4 * math.pi) + 1 / (2 * alpha * K))


def asymptotic(alpha: ArrayLike, K: ArrayLike) -> dict[str, Array]:
    """Eqs. 33–35: `asymptotic` to first order in 1/alpha, where eps_g is 1/2α at every K.

    Here w = 2K/α(K + 1), which joins Eq. 33 at large K to Eq. 35 at K = 1.
    """
    alpha, K = _checked(alpha, K)
    w = 2 / (alpha * (1 + 1 / K))
    return _together(q=0.0, s=w * (1 - 1 / K), w=w, eps_g=1 / (2 * alpha))


def _checked(alpha: ArrayLike, K: ArrayLike) -> tuple[Array, Array]:
    return within("alpha", alpha, 0), within("K", K, 1)


def _together(**results: Any) -> dict[str, Array]:
    return dict(zip(results, jnp.broadcast_arrays(*results.values()), strict=True))
