"""Online gradient descent of the committee machine, in the equations of Saad and Solla.

The students' fields x_i and the teachers' y_n are normal, with the covariance [[Q, R], [Rᵀ, 1]].
The error on an example is Δ = τ − σ = Σ w_u g(u) + noise over all of these units u, where w is −a
for a student and b for a teacher. With δ_i = a g′(x_i) Δ,

    dR_in/dt = η E δ_i y_n,
    dQ_ik/dt = η E (δ_i x_k + δ_k x_i) + η² E δ_i δ_k.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax import Control, Model, Unknown, dynamics
from statmech_jax.extend import as_integer, without_peaks
from statmech_jax.scm import mehler, online_erf, online_relu
from statmech_jax.scm.activations import Activation, ActivationLike, WithKernel, model_for, resolve
from statmech_jax.scm.kernels import Kernel
from statmech_jax.scm.overlaps import half_mean_square, mapped, polar

MOST_UNITS = 16
_ALIGNED = 1 - 2.0**-52  # the largest cosine at which a kinked kernel has a second derivative


def online(K: int, M: int, activation: ActivationLike = "relu", small_rate: bool = False) -> Model:
    """The committee machine that learns from each example once, for N → ∞, as `sm.dynamics`.

    The student σ = a Σ g(x_i) takes the step J_i ← J_i + (η/N) a (τ − σ) g′(x_i) ξ on each input ξ.
    The teacher τ = b Σ g(y_n) has orthonormal units, and normal noise on its output. The time is
    the number of examples over N.

    Unknowns: `R` (K × M) and `Q` (K × K), with Q − RRᵀ positive semidefinite.

    Controls: the learning rate `eta`, the variance `noise` (0), `a` (√M/K), `b` (1/√M), and the
    activation's parameters. Saad and Solla have a = b = 1.

    Results: `eps_g`, which is ½ E (σ − τ)² without the noise.

    Args:
        K: The number of student units, from 1 to 16.
        M: The number of teacher units, from 1 to 16.
        activation: "relu", "leaky_relu" or "erf". With `small_rate`, also "tanh", "gelu",
            "softplus" or a continuous JAX function.
        small_rate: Whether to drop the terms in η². That leaves the gradient flow of `eps_g`, in
            which `noise` has no part and `eta` only sets the unit of time.
    """
    K, M = as_integer("K", K, 1, MOST_UNITS), as_integer("M", M, 1, MOST_UNITS)
    if small_rate not in (True, False):
        raise TypeError(f"small_rate = {small_rate!r} must be True or False.")
    resolved = resolve(activation)
    name = next((n for n in ("erf", "relu", "leaky_relu") if resolve(n) is resolved), None)
    if not (name or small_rate):
        raise ValueError(
            f"activation = {activation!r} needs small_rate=True: the terms in eta² are known for "
            "'erf', 'relu' and 'leaky_relu'."
        )
    return model_for(_builder(K, M, name, bool(small_rate)), activation)


def _inside_teachers(R: Array) -> Array:
    """The students' overlaps within the span of the teachers."""
    return R @ R.T


def _finite(eta: Array, noise: Array, a: Array, b: Array) -> Array:
    """All four must be finite."""
    return jnp.isfinite(eta + noise + a + b)


@cache
def _builder(K: int, M: int, name: str | None, small_rate: bool) -> Callable[[Activation], Model]:
    @without_peaks()
    def rates(
        kernel: Kernel,
        R: Array,
        Q: Array,
        eta: Array,
        noise: Any = 0.0,
        a: Any = M**0.5 / K,
        b: Any = 1 / M**0.5,
    ) -> dict[str, Array]:
        gram = jnp.block([[Q, R], [R.T, jnp.eye(M)]])
        w = jnp.concatenate([jnp.full(K, -a), jnp.full(M, b)])
        both, bent = online_erf.slopes(gram, K) if name == "erf" else _slopes(kernel, gram, K)
        # E δ_i v for every unit v, by Stein's lemma.
        drift = eta * a * ((both * w) @ gram + (bent @ w)[:, None] * gram[:K])
        dQ = drift[:, :K] + drift[:, :K].T
        if not small_rate:
            squares = online_erf.squares if name == "erf" else partial(online_relu.squares, kernel)
            dQ += (eta * a) ** 2 * squares(gram, w, K, noise)
        return {"R": drift[:, K:], "Q": dQ, "eps_g": _error(kernel, gram, w)}

    declared = dynamics(
        # All students alike, as on the plateau of erf at a small rate.
        R=Unknown(shape=(K, M), start=1 / math.sqrt(M * (2 * K - 1))),
        Q=Unknown(_inside_teachers, matrix=K, start=_inside_teachers),
        eta=Control(0, reason="a negative rate would climb the error"),
        noise=Control(0, reason="it is a variance"),
        valid=_finite,
    )
    return lambda activation: declared(WithKernel(rates, activation, online, taken=["t"]))


def _slopes(kernel: Kernel, gram: Array, K: int) -> tuple[Array, Array]:
    """E g′(x_i)g′(u) and E g″(x_i)g(u). They are derivatives of the kernel, by Price's theorem."""

    def of_product(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
        in_a, in_c = jax.grad(kernel.product, (0, 2))(a, b, c)
        return in_c / (a * b), (a * in_a - c * in_c) / a**2

    norms, c = polar(gram)
    if g := kernel.smooth:
        pairs = (jax.grad(g), jax.grad(g)), (jax.grad(jax.grad(g)), g)
        both, bent = (mehler.products(*pair, norms, _clipped(c))[:K] for pair in pairs)
        return both, bent
    i, u = np.indices((K, len(gram))).reshape(2, -1)
    c = jnp.clip(jnp.where(i == u, 1, c[i, u]), -_ALIGNED, _ALIGNED)
    both, bent = mapped(kernel.slopes or of_product, norms[i], norms[u], c)
    return both.reshape(K, -1), bent.reshape(K, -1)


def _error(kernel: Kernel, gram: Array, w: Array) -> Array:
    if g := kernel.smooth:
        norms, c = polar(gram)
        return w @ mehler.products(g, g, norms, _clipped(c)) @ w / 2
    return half_mean_square(kernel, gram, w)


def _clipped(c: Array) -> Array:
    """Cosines within ±1, where a long series converges. Their slopes stay."""
    return c + jax.lax.stop_gradient(jnp.clip(c, -1, 1) - c)
