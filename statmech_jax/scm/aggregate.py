"""The aggregated model of Afanah and Rosenow (Eqs. 11, 13 and 15), and its two special cases.

Stationarity in Q, R and r fixes their three multipliers, which leaves a concave problem in the
multiplier of the norm, δ = λ̂ − a. The weights fall into four sectors: orthogonal to the teachers or
in their span, and a difference between students or their sum. Sector k holds a share w_k of the
dimensions, has the stiffness δ + c_k, and takes a share v_k = w_k / 2(δ + c_k) of the norm.
"""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from statmech_jax import Control, Max, Model, Options, model
from statmech_jax.extend import reads_only, reparametrize
from statmech_jax.scm import kernels
from statmech_jax.scm.activations import Activation, ActivationLike, WithKernel, model_for
from statmech_jax.scm.kernels import Kernel
from statmech_jax.scm.ranges import LOAD, UNITS, finite_load_and_units

_Result = tuple[Array, dict[str, Array]]
_SINGLE_START = Options(starts=1)


def aggregated(activation: ActivationLike = "relu") -> Model:
    """The annealed committee machine in its aggregated overlaps, for any N, K and M ≤ N.

    K student units learn from M orthonormal teacher units in N dimensions, at the load
    alpha = βP/NK. The kernel is cut off after its quadratic term (Eq. 11), so the model holds
    while `eps_g_dropped` is small beside `eps_g`. N and K may be infinite.

    Controls: `alpha`, `N`, `K`, `M` and the activation's parameters.

    Results: `Q` = (M/K²) ΣQ_ij, `R` = ΣR_ij/K, `r` = ΣR_ij²/K, `eps_g`, `eps_g_dropped` (the term
    in ΣQ_ij² that Eq. 11 leaves out) and `entropy`, which is S/K and 0 at alpha = 0. The free
    energy is f/K = alpha·eps_g − entropy.

    Args:
        activation: "relu", "leaky_relu", "erf", "tanh", "gelu", "softplus" or a JAX function.
    """
    return model_for(_build, activation)


@cache
def realizable() -> Model:
    """The aggregated ReLU model at K = M and small gamma = M/N (Eq. 17).

    Controls: `alpha`, `K` and `gamma`, which is at most 1 − 1/K. Results: `Q`, `R`, `r`, `eps_g`.
    """
    share = Control(0, _largest_gamma, reason="above 1 - 1/K, Eq. 17 has no minimum")
    declared = _declare(
        _realizable, _realizable_start, "realizable", valid=finite_load_and_units, gamma=share
    )
    return reads_only()(declared)


@cache
def full_rank() -> Model:
    """The aggregated ReLU model at K = M = N (Eq. 23).

    Controls: `alpha` and `K`. Results: `Q`, `R`, `r` (which is 1) and `eps_g`.
    """
    declared = _declare(_full_rank, _full_rank_start, "full_rank", valid=finite_load_and_units)
    return reads_only()(declared)


class _Sectors(NamedTuple):
    """The problem in δ. The working variable is δ, but for K = 1, where it is a scaled δ + b."""

    kernel: Kernel
    alpha: Array
    K: Array
    M: Array
    weights: tuple[Any, Any, Any, Any]

    @property
    def pulls(self) -> tuple[Array, Array]:
        """a and b: how strongly the data pull on r and on Q."""
        return self.alpha * (self.kernel.quadratic / 2), self.alpha * self.M * (
            self.kernel.linear / 2
        )

    def start(self) -> Array:
        """The root in the first two sectors, with the others held at the root for large K and N."""
        (a, b), (w1, w2, w3, w4) = self.pulls, self.weights
        total = b + jnp.maximum(0.5 - a, 1e-100)
        taken = (b / total) ** 2 / self.M + (w3 / (total + a) + w4 / total) / 2
        left = 2 * jnp.maximum(1 - taken, 1e-15)
        tilt = w1 + w2 - a * left
        root = jnp.sqrt(tilt**2 + 4 * left * a * w2)
        delta = jnp.where(tilt >= 0, (tilt + root) / (2 * left), 2 * a * w2 / (root - tilt))
        # At M = 1 the mean alone nearly fills the norm, and δ grows as √b.
        delta = jnp.where(delta > 0, jnp.minimum(delta, 0.5 + jnp.sqrt(b)), 1e-3)
        return jnp.where(self.K == 1, 1.0, delta)

    def at(self, gap: Array) -> _Result:
        """The free energy and the overlaps."""
        (a, b), (kernel, alpha, K, M, weights) = self.pulls, self
        # A single student has no differences, so δ may fall to -b.
        total = jnp.where(K == 1, gap * (0.5 + b / jnp.sqrt(M)), gap + b)
        delta = jnp.where(K == 1, total - b, gap)
        stiffness = [
            # An empty sector may have no stiffness, or a negative one.
            jnp.where((w == 0) & (x < 1e-100), 1.0, 2 * x)
            for w, x in zip(weights, (delta + a, delta, total + a, total), strict=True)
        ]
        v1, v2, v3, v4 = (w / x for w, x in zip(weights, stiffness, strict=True))
        volume = sum(w * jnp.log(x) for w, x in zip(weights, stiffness, strict=True)) / 2
        R, miss = b / total, delta / total
        floor = (1 + M / K) * (kernel.nonlinear / 2)
        # The solver sees f without its constant, which may exceed the rest by twenty decades.
        varying = volume - delta * ((M - 1) / M + miss / M)

        # The shares add up to 1. The smaller side keeps its digits, and at N = inf only the
        # second form sees the norm that has condensed into the empty sector.
        outside = v1 + v3
        r = jnp.where((outside > 0.5) & (gap > 0), R**2 / M + v2 + v4, 1 - outside)
        spread = M * (v3 + v4)
        eps_g = floor + kernel.linear / 2 * (spread + miss**2) - kernel.quadratic / 2 * r
        # alpha * eps_g - f, with the terms of order alpha taken out by hand.
        entropy = a * outside + b * (v3 + v4) + delta * ((M - 1) / M + miss * (1 + R) / M)
        results = {"Q": R**2 + spread, "R": R, "r": r, "eps_g": eps_g}
        results["_f"] = alpha * floor - a + 0.5 + varying
        return varying, results | {"outside": outside, "entropy": entropy - 0.5 - volume}


def _general(kernel: Kernel, alpha: Array, N: Array, K: Array, M: Array) -> _Sectors:
    inside, summed = M / N, 1 / K
    outside, apart = _complement(M, N), _complement(1.0, K)
    weights = (outside * apart, inside * apart, outside * summed, inside * summed)
    return _Sectors(kernel, alpha, K, M, weights)


def _complement(part: Any, whole: Array) -> Array:
    """1 - part/whole, with its digits where the two are close, and for an infinite whole."""
    whole = jnp.minimum(whole, 1e150)
    return (whole - jnp.minimum(part, whole)) / whole


def _aggregated(kernel: Kernel, gap: Array, alpha: Array, N: Array, K: Array, M: Array) -> _Result:
    f, results = _general(kernel, alpha, N, K, M).at(gap)
    outside, entropy = results.pop("outside"), results.pop("entropy")
    # M times the mean square of an overlap between students, inside the span and outside it.
    squares = results["r"] ** 2 + M * outside**2 / jnp.where(N > M, N - M, 1.0)
    dropped = kernel.quadratic / 4 * (1 - 1 / K) * squares
    return f, results | {"eps_g_dropped": dropped, "entropy": entropy}


def _aggregated_start(kernel: Kernel, alpha: Array, N: Array, K: Array, M: Array) -> Array:
    return _general(kernel, alpha, N, K, M).start()


def _most_teachers(N: Array) -> Array:
    return N


def _finite(alpha: Array, M: Array) -> Array:
    """Both must be finite."""
    return jnp.isfinite(alpha) & jnp.isfinite(M)


def _build(activation: Activation) -> Model:
    return _declare(
        WithKernel(_aggregated, activation, aggregated),
        WithKernel(_aggregated_start, activation),
        "aggregated",
        N=Control(1, reason="the input has at least one dimension"),
        valid=_finite,
        M=Control(1, _most_teachers, reason="a teacher has at most N orthonormal units"),
    )


def _declare(function: Any, start: Any, name: str, **ranges: Any) -> Model:
    declared = model(gap=Max(0, start=start), alpha=LOAD, K=UNITS, options=_SINGLE_START, **ranges)
    # With eps_g listed, the solver checks the quadrature of E g² too, which no overlap depends on.
    hidden = reparametrize(("Q", "R", "r", "eps_g"), free_energy="_f")
    return hidden(replace(declared(function), name=name))


def _largest_gamma(K: Array) -> Array:
    return 1 - 1 / K


def _eq17(alpha: Array, K: Array, gamma: Array) -> _Sectors:
    return _Sectors(kernels.relu(), alpha, K, K, (_largest_gamma(K) - gamma, gamma, 1 / K, 0.0))


def _eq23(alpha: Array, K: Array) -> _Sectors:
    return _Sectors(kernels.relu(), alpha, K, K, (0.0, (K - 1) / K, 0.0, 1 / K))


def _overlaps_only(f: Array, results: dict[str, Array]) -> _Result:
    return f, {name: results[name] for name in ("Q", "R", "r", "eps_g", "_f")}


def _realizable(gap: Array, alpha: Array, K: Array, gamma: Array) -> _Result:
    return _overlaps_only(*_eq17(alpha, K, gamma).at(gap))


def _realizable_start(alpha: Array, K: Array, gamma: Array) -> Array:
    return _eq17(alpha, K, gamma).start()


def _full_rank(gap: Array, alpha: Array, K: Array) -> _Result:
    return _overlaps_only(*_eq23(alpha, K).at(gap))


def _full_rank_start(alpha: Array, K: Array) -> Array:
    return _eq23(alpha, K).start()
