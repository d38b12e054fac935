"""Learning from inputs whose covariance has a given spectrum, with a teacher of normal weights."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax import Control, Max, Min, Model, Options, average, expect, model, moreau
from statmech_jax.classics.learning import Loss, Observed, margin_loss
from statmech_jax.extend import as_float, is_traced
from statmech_jax.laws import Discrete, Law
from statmech_jax.special import tail

_CONVEX: Any = {"alpha": Control(0), "lam": Control(0), "options": Options(starts=1)}


def spectral_ridge(spectrum: Any) -> Model:
    """`ridge` on correlated inputs.

    `Vh` is the conjugate of the susceptibility, so that `lam / Vh` is the effective penalty. `mse`
    is the error of a prediction, less the `noise`.

    Args:
        spectrum: The eigenvalues of the covariance, or one of `sm.laws`.
    """
    law = _as_law(spectrum)

    @model(Vh=Min(0), noise=Control(0), **_CONVEX)
    def spectral_ridge(Vh: Array, alpha: Array, lam: Array, noise: Any = 0.25) -> Observed:
        f = Vh - alpha * jnp.log(Vh) + average(lambda s: jnp.log(lam + Vh * s), law)
        both = lambda s: jnp.array([lam**2, Vh**2 * s / alpha]) * s / (lam + Vh * s) ** 2
        bias, share = average(both, law)
        return f, {"mse": (bias + noise * share) / (1 - share)}

    return spectral_ridge


def spectral_classification(spectrum: Any, loss: str | Loss = "logistic") -> Model:
    """`classification` on correlated inputs.

    `q` is the variance of the student's field, and `m` its covariance with the teacher's, which is
    scaled to the variance 1. `Vh` is the conjugate of the susceptibility `V`.

    Args:
        spectrum: The eigenvalues of the covariance, or one of `sm.laws`.
        loss: "logistic", "hinge", or a convex function of the margin.
    """
    law, cost = _as_law(spectrum), margin_loss(loss)

    @model(m=Min(), q=Min(lambda m: m**2), Vh=Max(0), **_CONVEX)
    def spectral_classification(
        m: Array, q: Array, Vh: Array, alpha: Array, lam: Array
    ) -> Observed:
        mean, V, W = average(lambda s: (s, s / (lam + Vh * s), s * s / (lam + Vh * s)), law)
        signal, norm = m / jnp.sqrt(q - m**2), jnp.sqrt(q)
        data = expect(lambda z: 2 * tail(-signal * z) * moreau(cost, norm * z, V))
        f = (mean * m**2 / W - q * Vh) / 2 + alpha * data
        return f, {"V": V, "eps_g": jnp.arctan2(jnp.sqrt(q - m**2), m) / jnp.pi}

    return spectral_classification


def _as_law(spectrum: Any) -> Law:
    if isinstance(spectrum, Law):
        return spectrum
    values = as_float("spectrum", spectrum)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"spectrum has shape {values.shape}, but must list eigenvalues.")
    # Those of a singular covariance come out a little below 0.
    if not is_traced(values) and not -1e-12 * values.max() <= values.min() <= values.max() < np.inf:
        raise ValueError(
            f"spectrum has values from {values.min()} to {values.max()}, outside [0, inf)."
        )
    return Discrete(values.clip(0))
