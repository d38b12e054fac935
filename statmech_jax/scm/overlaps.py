"""The generalization error of given networks: Eq. 6 of Afanah and Rosenow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from statmech_jax.extend import as_float, is_traced, require_float64, with_quadrature_error
from statmech_jax.scm.activations import (
    Activation,
    ActivationLike,
    parameters_of,
    resolve,
    vouched,
)
from statmech_jax.scm.kernels import Kernel

_SLACK = 1e-6  # overlaps may have been computed in float32
_LEAST_SQUARE = 1e-100  # stands for a norm of 0


def generalization_error(
    Q: Any,
    R: Any,
    T: Any = None,
    activation: ActivationLike = "relu",
    **parameters: ArrayLike,
) -> Array:
    """½ E (σ − τ)² for σ = (√M/K) Σ g(x_i) and τ = Σ g(y_j)/√M, with nothing expanded.

    Args:
        Q: The K × K overlaps between student units. The paper's have 1 on the diagonal.
        R: The K × M overlaps between student and teacher units.
        T: The M × M overlaps between teacher units, by default those of orthonormal vectors.
        activation: A name or a JAX function, as for the models.
        **parameters: The activation's parameters, one number each.

    Raises:
        ValueError: If no vectors have these overlaps. Where they are traced, the result is NaN.
    """
    require_float64()
    resolved = resolve(activation)
    values = parameters_of(resolved, parameters)
    for name, value in values.items():
        if value.ndim:
            raise ValueError(f"{name} must be one number: for several, use jax.vmap.")
    Q, R = as_float("Q", Q), as_float("R", R)
    if R.ndim != 2 or not R.size:
        raise ValueError(
            f"R has shape {R.shape}, but must be a matrix of K students by M teachers."
        )
    K, M = R.shape
    T = np.eye(M) if T is None else as_float("T", T)
    for name, matrix, size in (("Q", Q, K), ("T", T, M)):
        if matrix.shape != (size, size):
            raise ValueError(
                f"{name} has shape {matrix.shape}, but R of shape {R.shape} needs {(size, size)}."
            )
    if is_traced((Q, R, T)):
        gram = jnp.block([[Q, R], [R.T, T]])
        gram, normalised = gram * _nan_unless_possible(gram), False
    else:
        gram = np.block([[Q, R], [R.T, T]])
        require_possible(gram, K)
        normalised = bool(np.abs(np.diag(gram) - 1).max() < 1e-14)
    return vouched("generalization_error", *_error(resolved, K, normalised, gram, values))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _error(
    activation: Activation, K: int, normalised: bool, gram: Array, values: dict[str, Array]
) -> tuple[Array, Array]:
    M = len(gram) - K
    weights = jnp.concatenate([jnp.full(K, np.sqrt(M) / K), jnp.full(M, -1 / np.sqrt(M))])
    error = lambda: half_mean_square(activation.kernel(**values), gram, weights, normalised)
    return with_quadrature_error(error)


def half_mean_square(
    kernel: Kernel, gram: Array, weights: Array, normalised: bool = False
) -> Array:
    """½ E (Σ w_u g(u))², for normal u with the covariance `gram`.

    If it is `normalised`, its diagonal is 1 and the weights add up to 0.
    """
    i, j = np.triu_indices(len(gram), 1)
    norms, c = polar(gram)
    c = c[i, j] + jax.lax.stop_gradient(jnp.clip(c[i, j], -1, 1) - c[i, j])
    if normalised:  # the kernel's constant drops out
        itself = jnp.full(len(gram), kernel.linear + kernel.remainder(jnp.float64(1)))
        pairs = kernel.linear * c + mapped(kernel.remainder, c)
    else:
        itself = mapped(lambda a: kernel.product(a, a, jnp.float64(1)), norms)
        pairs = mapped(kernel.product, norms[i], norms[j], c)
    return weights**2 @ itself / 2 + (weights[i] * weights[j]) @ pairs


def polar(gram: Array) -> tuple[Array, Array]:
    """The norms of vectors and the cosines between them, from their overlaps."""
    norms = jnp.sqrt(jnp.maximum(jnp.diag(gram), _LEAST_SQUARE))
    return norms, (gram + gram.T) / (2 * jnp.outer(norms, norms))


def mapped(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function` of each element, a few at a time, since each may be a quadrature."""
    return jax.lax.map(lambda values: function(*values), arrays, batch_size=32)


def require_possible(gram: np.ndarray, K: int) -> None:
    """Refuse overlaps [[Q, R], [Rᵀ, T]] that no vectors have."""
    for name, block in (("Q", gram[:K, :K]), ("R", gram[:K, K:]), ("T", gram[K:, K:])):
        if not np.isfinite(block).all():
            raise ValueError(f"{name} must hold finite numbers.")
        if name != "R" and np.abs(block - block.T).max() > _SLACK * np.abs(block).max():
            raise ValueError(f"{name} must be symmetric: no vectors have these overlaps.")
    lowest = np.linalg.eigvalsh(gram)[0]
    if lowest < -_SLACK * np.linalg.norm(gram):
        raise ValueError(
            "No vectors have these overlaps: the matrix [[Q, R], [R.T, T]] must be positive "
            f"semidefinite, but has the eigenvalue {lowest:.3g}."
        )


def _nan_unless_possible(gram: Array) -> Array:
    gram = jax.lax.stop_gradient(gram)
    slack = _SLACK * jnp.linalg.norm(gram)
    factor = jnp.linalg.cholesky(gram + slack * jnp.eye(len(gram)))
    return jnp.where(jnp.isfinite(factor).all(), 1.0, jnp.nan)
