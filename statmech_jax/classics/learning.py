"""Learning from `alpha` random examples for each weight, in the limit of many weights."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax import Control, Extr, Max, Min, Model, Options, expect, model, moreau
from statmech_jax.special import log_tail, tail

_Observed = tuple[Array, dict[str, Array]]
_LOSSES = {"logistic": lambda z: jnp.logaddexp(0, -z), "hinge": lambda z: jnp.maximum(1 - z, 0)}


@cache
def ridge() -> Model:
    """Least squares with the penalty `lam` w²/2, on the labels of a linear teacher with `noise`.

    `m` is the overlap with the teacher, `q` the squared norm and `V` the susceptibility. `mh`, `qh`
    and `Vh` are their conjugates, and `mse` is the error of a weight.
    """

    @model(
        m=Extr(),
        q=Extr(0),
        V=Extr(0),
        mh=Extr(),
        qh=Extr(0),
        Vh=Extr(0),
        alpha=Control(0),
        lam=Control(0),
        noise=Control(0),
    )
    def ridge(alpha: Array, lam: Array, noise: Any = 0.25, **x: Array) -> _Observed:
        m, q, V, mh, qh, Vh = (x[name] for name in ("m", "q", "V", "mh", "qh", "Vh"))
        prior = (mh**2 + qh) / (2 * (lam + Vh))
        data = alpha * (1 + noise - 2 * m + q) / (2 * (1 + V))
        return m * mh - (q * Vh - qh * V) / 2 - prior + data, {"mse": 1 - 2 * m + q}

    return ridge


def classification(loss: str | Callable[[Array], Any] = "logistic") -> Model:
    """A linear classifier with the ridge penalty `lam`, on the labels of a sign teacher.

    `m` is its overlap with the teacher, `q` its squared norm, `V` its susceptibility and `eps_g`
    its error on a new example. f is the least training cost for each weight. A convex loss has
    one state, so the default is one start.

    Args:
        loss: "logistic", "hinge", or a convex function of the margin.
    """
    if not callable(loss) and not (isinstance(loss, str) and loss in _LOSSES):
        raise ValueError(f"loss = {loss!r} must be 'logistic', 'hinge' or a convex function.")
    return _classification(_LOSSES[loss] if isinstance(loss, str) else loss)


@cache
def _classification(loss: Callable[[Array], Any]) -> Model:
    @model(
        m=Min(),
        q=Min(lambda m: m**2),
        V=Max(0),
        alpha=Control(0),
        lam=Control(0),
        options=Options(starts=1),
    )
    def classification(m: Array, q: Array, V: Array, alpha: Array, lam: Array) -> _Observed:
        signal, norm = m / jnp.sqrt(q - m**2), jnp.sqrt(q)
        data = expect(lambda z: 2 * tail(-signal * z) * moreau(loss, norm * z, V))
        f = lam * q / 2 - (q - m**2) / (2 * V) + alpha * data
        return f, {"eps_g": jnp.arctan2(jnp.sqrt(q - m**2), m) / jnp.pi}

    return classification


@cache
def lasso() -> Model:
    """Least squares with the penalty `lam` |w|, for a teacher with a share `rho` of normal weights.

    The inputs have unit norm, and the labels have noise of variance `noise`. `tau` and `beta` are
    the root mean square residuals on new examples and in training. `mse` is the error of a weight,
    and `density` the share of weights that are not zero.
    """

    @model(
        tau=Min(0),
        beta=Max(0),
        alpha=Control(0),
        lam=Control(0),
        rho=Control(0, 1),
        noise=Control(0),
    )
    def lasso(
        tau: Array, beta: Array, alpha: Array, lam: Array, rho: Any = 0.1, noise: Any = 0.01
    ) -> _Observed:
        threshold = lam * tau / (alpha * beta)
        penalty = lambda x: lam * moreau(jnp.abs, x, threshold)
        on, off = jax.vmap(lambda w2: expect(penalty, var=w2 + tau**2 / alpha))(jnp.array([1, 0]))
        data = alpha * beta * (noise / tau + tau - beta) / 2 - beta * tau / 2
        f = data + rho * on + (1 - rho) * off
        return f, {"mse": tau**2 - noise, "density": alpha * (1 - beta / tau)}

    return lasso


def bayes_perceptron(weights: str = "spherical") -> Model:
    """The Bayes-optimal student of a sign teacher; f is minus the entropy of the posterior.

    `q` is the overlap of a sample with the teacher, and `eps_g` the least error on a new example.
    Binary weights have the conjugate `r`, and jump to `q = 1` at a finite `alpha`.

    Args:
        weights: "spherical" or "binary".
    """
    if weights not in ("spherical", "binary"):
        raise ValueError(f"weights = {weights!r} must be 'spherical' or 'binary'.")
    return _spherical() if weights == "spherical" else _binary()


def _labels(q: Array) -> Array:
    """2 E[H(u) ln H(u)] for u ~ N(0, q/(1 - q)), with a measure in which it is no narrow peak."""
    weighted = lambda u: jnp.exp(u**2 / 2 + log_tail(u)) * log_tail(u)
    return 2 * jnp.sqrt(1 - q) * expect(weighted, var=q)


def _bayes_error(q: Array) -> dict[str, Array]:
    return {"eps_g": jnp.arctan2(jnp.sqrt(1 - q), jnp.sqrt(q)) / jnp.pi}


@cache
def _spherical() -> Model:
    @model(q=Min(0, 1), alpha=Control(0))
    def bayes_perceptron(q: Array, alpha: Array) -> _Observed:
        return -(q + jnp.log1p(-q)) / 2 - alpha * _labels(q), _bayes_error(q)

    return bayes_perceptron


@cache
def _binary() -> Model:
    @model(q=Min(0, 1), r=Max(0), alpha=Control(0))
    def bayes_perceptron(q: Array, r: Array, alpha: Array) -> _Observed:
        site = expect(lambda x: jnp.logaddexp(0, -2 * x), mean=r, var=r)  # ln 2cosh x, less x
        return -r * (1 - q) / 2 - site - alpha * _labels(q), _bayes_error(q)

    return bayes_perceptron
