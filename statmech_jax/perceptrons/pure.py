"""The replica-symmetric capacity of a pure machine, from order statistics.

A pattern with a forbidden count n of negative fields moves to the nearer of the accepted counts
next below and above, by reversing the fields nearest to zero.
"""

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from statmech_jax.perceptrons.decoders import Accepted, lone_gaps, wide_gaps

_FAR = 12.0


def pure_state(allowed: Accepted) -> tuple[float, NDArray[np.float64], float]:
    """The mean squared move, the probability of each count after it, and their error.

    The error is relative for the move, and absolute for the sum of the probabilities.
    """
    from scipy.stats import binom

    K, counts = len(allowed) - 1, np.flatnonzero(allowed)
    n = np.arange(K + 1)
    before = binom.pmf(n, K, 0.5)
    p = np.where(allowed, before, 0.0)
    p[counts[0]] += before[: counts[0]].sum()
    p[counts[-1]] += before[counts[-1] + 1 :].sum()
    moves = _down_to(K, counts[-1]) + _down_to(K, K - counts[0])  # each with its error
    lone = np.where(lone_gaps(allowed), before, 0.0)
    p[:-1] += (lone * n / K)[1:]
    p[1:] += (lone * (K - n) / K)[:-1]
    moves += lone.sum() * _least_square(K)
    doubt = 0.0
    for low, high in wide_gaps(allowed):
        inside = np.arange(low + 1, high)
        for k in inside[before[inside] > 1e-18 * before[~allowed].max()].tolist():
            (move, down), errors = _race(k, k - low, K - k, high - k)
            moves += before[k] * np.array([move, errors[0]])
            p[[low, high]] += before[k] * np.array([down, 1 - down])
            doubt += 2 * before[k] * errors[1]
    relative = moves[1] / moves[0] if moves[0] else 0.0
    return float(moves[0]), p, max(relative, doubt) + 8 * sys.float_info.epsilon * math.sqrt(K)


def _integral(f: Callable[[Any], Any], edges: Any) -> NDArray[np.float64]:
    """An integral by Gauss-Legendre panels, and its error."""
    middle, half = (edges[1:] + edges[:-1])[:, None] / 2, np.diff(edges)[:, None] / 2
    rules = map(np.polynomial.legendre.leggauss, (32, 24))
    fine, coarse = (np.sum(half * w * f(middle + half * x)) for x, w in rules)
    return np.array([fine, 2 * abs(fine - coarse)])


def _square(t: Any) -> Any:
    return t * t * np.exp(-t * t / 2) / math.sqrt(2 * math.pi)


def _down_to(K: int, most: int) -> NDArray[np.float64]:
    """The mean squared move that leaves at most `most` negative fields, and its error."""
    from scipy.special import betainc, ndtr, ndtri

    if most == K:
        return np.zeros(2)
    # A field -t is reversed if `most` others lie below it, which is a step in t at large K.
    beneath = lambda t: betainc(most, K - most, ndtr(-t)) if most else 1.0
    step = max(0.0, -ndtri((most + 0.5) / (K + 1)))
    ladder = 2.0 ** np.arange(-math.log2(K) - 1, 4)
    edges = np.unique(np.clip(np.r_[0, step - ladder, step, step + ladder, _FAR], 0, _FAR))
    return _integral(lambda t: K * _square(t) * beneath(t), edges)


def _least_square(K: int) -> NDArray[np.float64]:
    """The mean of the least t² among K fields, and its error."""
    from scipy.special import erf, xlog1py

    beyond = lambda t: np.exp(xlog1py(K - 1, -erf(t / math.sqrt(2))))
    edges = np.unique(np.minimum(np.r_[0, 2.0 ** np.arange(8) / K], _FAR))
    return _integral(lambda t: 2 * K * _square(t) * beyond(t), edges)


@lru_cache(maxsize=4096)
def _race(n: int, j: int, m: int, k: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """E min(X, Y) and P(X < Y) with their errors, by inverting the Laplace transform of X - Y.

    X is the sum of the j least of n squared normal variables, and Y that of the k least of m.
    """
    found, shift = [], 1.0
    for step in np.array([0.06, 0.05]) / math.sqrt(max(1.0, (j + k) / 12)):
        x, y = _LeastSquares(n, j, step), _LeastSquares(m, k, step)
        size = x.mean + y.mean
        shift = min(0.25, 1 / size)  # the transform of -Y exists up to 1/2 at least
        s = (
            3
            * step
            * (0.5 + np.arange(math.log(10 ** (2 + 28 / (j + k)) / shift / size) / 3 / step))
        )
        z, dz = shift * (1 + 1j * np.sinh(s)), 3 * step * shift * np.cosh(s) / math.pi
        weighted = x.transform(z) * y.transform(-z) / z * dz
        found.append([y.mean - np.sum(weighted / z).real, np.sum(weighted).real])
    coarse, fine = np.array(found)
    return fine, 2 * abs(fine - coarse) + 64 * sys.float_info.epsilon * np.array([1 / shift, 1])


class _LeastSquares:
    """The sum of the j least of n squared normal variables, by a rule for the j-th least |t|."""

    def __init__(self, n: int, j: int, step: float) -> None:
        from scipy.special import erf, gammainc

        self.n, self.j, scale = n, j, min(1.0, j / n) / 8
        s = np.arange(-3.6, math.log(16 / scale), step)
        self.u = scale * np.exp(s - np.exp(-s))
        self.log_du = np.log(self.u * (1 + np.exp(-s)))
        logs = self._log_integrand(np.zeros(1))[0].real
        self.log_total = np.logaddexp.reduce(logs)
        below = gammainc(1.5, self.u**2 / 2) / erf(self.u / math.sqrt(2))
        self.mean = float(np.exp(logs - self.log_total) @ (self.u**2 + (j - 1) * below))

    def _log_integrand(self, z: NDArray[Any]) -> NDArray[Any]:
        from scipy.special import erf, erfcx

        root = np.sqrt(1 + 2 * z[:, None] + 0j)
        # Turning the path of u makes exp(-zu²) real, but cancels j/2 bits. From there on the
        # transform has died out before it oscillates.
        turn = 1 / root if self.j < 24 else np.ones_like(root)
        w = turn * self.u / math.sqrt(2)
        below = (self.j - 1) * np.log(erf(w * root) / root)
        above = (self.n - self.j) * (np.log(erfcx(w)) - w * w)
        return self.log_du + np.log(turn) - (w * root) ** 2 + below + above

    def transform(self, z: NDArray[Any]) -> NDArray[Any]:
        """E exp(-z X)."""
        return np.exp(self._log_integrand(z) - self.log_total).sum(axis=1)
