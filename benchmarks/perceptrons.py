"""The correlated perceptrons: a capacity map, F(x, t), the rules, and memory at K = 9."""

import itertools
import math
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np
from scipy.integrate import quad
from scipy.optimize import root

import statmech_jax as sm
from benchmarks.measure import Row, timed

K = 3
X, MU = 0.25, {"mu2": 0.3, "mu3": 0.5}

_NINE = """
import statmech_jax as sm
from benchmarks.measure import peak_memory
mu = {f"mu{m}": 0.3 / m**2 * (-1) ** m for m in range(2, 10)}
rule = sm.perceptrons.SphericalRadial(2**16)
forward = sm.perceptrons.saturation(9, 0.2, rule=rule, **mu)
state = sm.solve(sm.perceptrons.correlated(9, range(1, 10)), alpha=forward["alpha_c"], **mu)
assert abs(state["x"] - 0.2) < 2e-3, state
print(peak_memory())
"""


def _forward(x: float, mu: float, distance: bool = False) -> list[float]:
    """(c1, c3), or 1/α_c, from Eqs. 17-19 by adaptive quadrature of scalar functions."""
    theta, s = 4 * x, math.copysign(1, mu)
    top = math.copysign(math.sqrt(theta * abs(abs(mu) - 1)), abs(mu) - 1)
    H = lambda t: math.erfc(t / math.sqrt(2)) / 2

    def integrand(t: float) -> float:
        rho = math.sqrt(2 * theta + t * abs(t))
        S, D = (H(t) + H(rho)) ** (K - 1), s * (H(t) - H(rho)) ** (K - 1)
        u, d = math.exp(-t * t / 2), math.exp(-rho * rho / 2) * abs(t) / rho
        if distance:
            return u * t * abs(t) * (S + D) + d * rho * rho * (S - D)
        return (u - d) * S + (u + d) * D

    panels = [(-math.sqrt(theta), min(top, 0)), *([(0, min(top, 9))] if top > 0 else [])]
    total = sum(quad(integrand, *p, epsabs=1e-11, epsrel=1e-10)[0] for p in panels)
    total, free = total / math.sqrt(2 * math.pi), math.erf(math.sqrt(theta / 2))
    if distance:
        return [K / 2 * (free - math.sqrt(2 * theta / math.pi) * math.exp(-theta / 2) + total)]
    far = H(math.sqrt(2 * theta + top * abs(top)))
    return [free - total, (H(top) - far) ** K - s * (1 - (H(top) + far) ** K)]


def _scipy_row(c1: float, c3: np.ndarray, start: np.ndarray) -> np.ndarray:
    """α_c along a line of the map, each point started from the one before, in (ln x, μ)."""
    found, point = [], lambda v: (math.exp(min(max(v[0], -30), 5)), v[1])
    for target in c3:
        result = root(
            lambda v, c=target: np.subtract(_forward(*point(v)), (c1, c)), start, tol=1e-10
        )
        start = result.x if result.success else start
        found.append(1 / _forward(*point(result.x), distance=True)[0])
    return np.array(found)


def _capacity_map(quick: bool) -> list[Row]:
    side = 50 if quick else 200
    c1, c3 = np.linspace(0, 1, side), np.linspace(-1, 1, side)
    ours = timed(lambda: sm.solve(sm.perceptrons.capacity(K), c1=c1[:, None], c3=c3), 3, 6)
    alpha, status = np.asarray(ours.result["alpha_c"]), np.asarray(ours.result.status)
    feasible = status != sm.Status.INVALID
    assert np.array_equal(ours.result.converged, feasible)

    # SciPy gets interior points only, on a few lines, and the exact start of each line.
    seconds, wrong, count = 0.0, 0, 0
    for i in range(side // 10, side, side // 5):
        (inside,) = np.nonzero(status[i] == sm.Status.OK)
        inside, found = inside[::-1], ours.result
        start = np.array([np.log(found["x"][i, inside[0]]), found["mu3"][i, inside[0]]])
        peer = timed(lambda i=i, j=inside, v=start: _scipy_row(c1[i], c3[j], v), 1, 1)
        seconds, count = seconds + peer.warm, count + len(inside)
        wrong += np.sum(~(abs(peer.result / alpha[i, inside] - 1) < 1e-8))
    assert wrong < count / 4, "SciPy's answers disagree"
    each = ours.warm / feasible.sum()
    detail = (
        f"{each * 1e6:.0f} µs against {seconds / count * 1e6:.0f} µs a feasible point; first call "
        f"{ours.first:.1f} s; SciPy missed 1e-8 at {wrong} of {count}"
    )
    name = f"{side} × {side} map of α_c(c1, c3) against SciPy's quad and root"
    return [Row(name, float(seconds / count / each), at_least=20, detail=detail)]


def _numpy_cost(t: np.ndarray, x: float, V: np.ndarray) -> np.ndarray:
    """F(x, t) by the same method, in NumPy, and without the fields."""
    signed = np.sort(t, axis=1)
    signed *= abs(signed)
    moved = np.minimum(np.min(np.cumsum(signed, axis=1) / (2 * x) + V[1:], axis=1), V[0])
    return moved - np.minimum(signed, 0).sum(axis=1) / (2 * x)


def _energies() -> np.ndarray:
    states = [[-1] * n + [1] * (K - n) for n in range(K + 1)]
    C = lambda m: np.array([sum(map(math.prod, itertools.combinations(s, m))) for s in states])
    return -C(1) + MU["mu2"] * C(2) + MU["mu3"] * C(3)


def _local_cost(quick: bool) -> list[Row]:
    t = np.random.default_rng(0).standard_normal((2 ** (18 if quick else 21), K))
    on_device = jax.numpy.asarray(t)
    ours = timed(lambda: sm.perceptrons.local_cost(on_device, X, **MU), repeats=3)
    peer = timed(lambda: _numpy_cost(t, X, _energies()), repeats=3)
    np.testing.assert_allclose(ours.result.value, peer.result, atol=1e-12)
    detail = f"{ours.warm / len(t) * 1e9:.0f} ns a pattern with its fields, K = {K}"
    return [
        Row(f"F(x, t) at {len(t):,} patterns against NumPy", peer.warm / ours.warm, detail=detail)
    ]


def _rules(quick: bool) -> list[Row]:
    """The time to a standard error of 1e-4 in α_c.

    The peer is bare Monte Carlo on `local_cost`, without the cost of drawing its points, scaled
    by 1/√n. Our time includes the six comparison rules behind the reported error.
    """
    rule = sm.perceptrons.SphericalRadial(2**12)
    ours = timed(lambda: sm.perceptrons.saturation(K, X, rule=rule, **MU))
    truth = sm.perceptrons.saturation(K, X, rule=sm.perceptrons.SphericalRadial(2**17), **MU)
    miss = float(abs(ours.result["alpha_c"] / truth["alpha_c"] - 1))
    assert miss < 1e-4

    @jax.jit
    def moves(t: Any) -> Any:
        return ((sm.perceptrons.local_cost(t, X, **MU).fields - t) ** 2).sum(axis=1)

    t = jax.random.normal(jax.random.key(0), (2 ** (18 if quick else 21), K))
    peer = timed(lambda: moves(t), repeats=3)
    mean = float(peer.result.mean())
    error = float(peer.result.std()) / mean / math.sqrt(len(t))
    assert abs(mean * truth["alpha_c"] - 1) < 5 * error
    seconds = peer.warm * (error / 1e-4) ** 2
    detail = f"{ours.warm * 1e3:.1f} ms for an error of {miss:.0e}, against {seconds:.1f} s"
    name = "spherical-radial against Monte Carlo, time to 1e-4 in α_c"
    return [Row(name, seconds / ours.warm, at_least=50, detail=detail)]


def _memory() -> list[Row]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _NINE], capture_output=True, text=True, check=True)
    peak = int(done.stdout.split()[-1])
    detail = f"saturation and correlated in one process, {time.perf_counter() - start:.0f} s"
    return [Row("peak memory at K = 9 with all μ", peak / 1e9, "GB", at_most=1, detail=detail)]


def run(quick: bool) -> list[Row]:
    """Measure every row."""
    return [*_capacity_map(quick), *_local_cost(quick), *_rules(quick), *_memory()]
