"""Learning from `alpha` random examples for each weight, in the limit of many weights."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax import Control, Extr, Max, Min, Model, Options, average, expect, model, moreau
from statmech_jax.laws import Mixture, Normal, StudentT
from statmech_jax.special import log_tail, orthant, tail

Observed = tuple[Array, dict[str, Array]]
Loss = Callable[[Array], Any]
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
    def ridge(alpha: Array, lam: Array, noise: Any = 0.25, **x: Array) -> Observed:
        m, q, V, mh, qh, Vh = (x[name] for name in ("m", "q", "V", "mh", "qh", "Vh"))
        prior = (mh**2 + qh) / (2 * (lam + Vh))
        data = alpha * (1 + noise - 2 * m + q) / (2 * (1 + V))
        return m * mh - (q * Vh - qh * V) / 2 - prior + data, {"mse": 1 - 2 * m + q}

    return ridge


def classification(loss: str | Loss = "logistic") -> Model:
    """A linear classifier with the ridge penalty `lam`, on the labels of a sign teacher.

    `m` is its overlap with the teacher, `q` its squared norm, `V` its susceptibility and `eps_g`
    its error on a new example. f is the least training cost for each weight. A convex loss has
    one state, so the default is one start.

    Args:
        loss: "logistic", "hinge", or a convex function of the margin.
    """
    return _classification(margin_loss(loss))


def margin_loss(loss: str | Loss) -> Loss:
    """A loss that is given by its name, or as it is."""
    if not callable(loss) and not (isinstance(loss, str) and loss in _LOSSES):
        raise ValueError(f"loss = {loss!r} must be 'logistic', 'hinge' or a convex function.")
    return _LOSSES[loss] if isinstance(loss, str) else loss


@cache
def _classification(loss: Loss) -> Model:
    @model(
        m=Min(),
        q=Min(lambda m: m**2),
        V=Max(0),
        alpha=Control(0),
        lam=Control(0),
        options=Options(starts=1),
    )
    def classification(m: Array, q: Array, V: Array, alpha: Array, lam: Array) -> Observed:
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
    ) -> Observed:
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
    def bayes_perceptron(q: Array, alpha: Array) -> Observed:
        return -(q + jnp.log1p(-q)) / 2 - alpha * _labels(q), _bayes_error(q)

    return bayes_perceptron


@cache
def _binary() -> Model:
    @model(q=Min(0, 1), r=Max(0), alpha=Control(0))
    def bayes_perceptron(q: Array, r: Array, alpha: Array) -> Observed:
        site = expect(lambda x: jnp.logaddexp(0, -2 * x), mean=r, var=r)  # ln 2cosh x, less x
        return -r * (1 - q) / 2 - site - alpha * _labels(q), _bayes_error(q)

    return bayes_perceptron


@cache
def robust_regression() -> Model:
    """Huber's loss with its corner at `delta`, and the penalty `lam` w²/2.

    The teacher is linear, and its noise is `scale` times Student's t with `nu` degrees of freedom.
    `m`, `q`, `V` and `mse` are as in `ridge`. f leaves out delta |noise|, whose mean may diverge.
    """
    positive: Any = {name: Control(0) for name in ("alpha", "lam", "nu", "scale", "delta")}

    @model(m=Min(), q=Min(lambda m: m**2), V=Max(0), options=Options(starts=1), **positive)
    def robust_regression(
        m: Array,
        q: Array,
        V: Array,
        alpha: Array,
        lam: Array,
        nu: Any = 3,
        scale: Any = 1,
        delta: Any = 1,
    ) -> Observed:
        mse, corner = 1 - 2 * m + q, delta * (1 + V)
        # The Moreau envelope is a line and two half parabolas, whose normal averages are known.
        half = lambda a: (1 + a**2) * tail(a) - a * jnp.exp(-(a**2) / 2) / jnp.sqrt(2 * jnp.pi)
        both = lambda e: half((e - corner) / jnp.sqrt(mse)) - half((e + corner) / jnp.sqrt(mse))
        data = mse / (1 + V) * average(lambda e: both(abs(e)), StudentT(nu, scale)) - delta * corner
        return (lam * q - (q - m**2) / V + alpha * data) / 2, {"mse": mse}

    return robust_regression


@cache
def compressed_sensing() -> Model:
    """The Bayes-optimal estimate of a signal with a share `rho` of normal entries, and 0 elsewhere.

    There are `alpha` measurements for each entry, with noise of variance `noise`, and `mse` is the
    error of an entry. With no noise f is `UNBOUNDED` from `alpha = rho` on, where recovery is
    perfect. Message passing stays at the state with the largest `mse`, up to its spinodal.
    """

    @model(mse=Min(0, lambda rho: rho), alpha=Control(0), rho=Control(0, 1), noise=Control(0))
    def compressed_sensing(mse: Array, alpha: Array, rho: Any = 0.1, noise: Any = 0.0) -> Array:
        snr = alpha / (noise + mse)
        odds = lambda y: y**2 * snr / (2 + 2 * snr) - jnp.log1p(snr) / 2
        evidence = lambda y: jnp.logaddexp(jnp.log1p(-rho) - odds(y), jnp.log(rho))
        seen = Mixture([Normal(0, 1), Normal(0, 1 + snr)], [1 - rho, rho])
        channel = (jnp.log1p(snr) - (1 - rho) * snr / (1 + snr)) / 2 - average(evidence, seen)
        return channel + alpha * (jnp.log(noise + mse) - mse / (noise + mse)) / 2

    return compressed_sensing


@cache
def three_clusters() -> Model:
    """Cross-entropy with the penalty `lam` w²/2, on three equal clusters of variance `noise`.

    Their centres are orthonormal. The three scores sum to 0, so they lie in a plane, where those of
    a cluster have the mean `m` times its label and the variance `noise q`. `V` is the
    susceptibility and `eps_g` the error on a new example.
    """
    plane = np.array([[2, 0], [-1, 3**0.5], [-1, -(3**0.5)]]) / 6**0.5
    loss = lambda z: jnp.logaddexp(0, jnp.logaddexp(*((plane[1:] - plane[0]) * z).sum(1)))
    positive: Any = {name: Control(0) for name in ("alpha", "lam", "noise")}

    @model(m=Min(), q=Min(lambda m: m**2), V=Max(0), options=Options(starts=1), **positive)
    def three_clusters(
        m: Array, q: Array, V: Array, alpha: Array, lam: Array, noise: Any = 1.0
    ) -> Observed:
        data = expect(lambda h: moreau(loss, h, noise * V, vector=True), m * plane[0], noise * q)
        right = orthant(jnp.array([m, m]), noise * q * np.array([[2, 1], [1, 2]]))
        return lam * q - (q - m**2) / V + alpha * data, {"eps_g": 1 - right}

    return three_clusters
