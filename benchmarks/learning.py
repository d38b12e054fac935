"""A learning curve of logistic regression, beside the usual damped iteration in NumPy."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from scipy.special import expit, ndtr

import statmech_jax as sm
from benchmarks.measure import Row, timed

ALPHAS, LAM = np.linspace(0.1, 10, 200), 0.1
ACCURACY = 1e-10  # relative, in m, q and V: the default tolerance of a solve
# The quickest settings of a scan that keep this accuracy.
NODES, DAMPING, TOLERANCE = 160, 0.1, 1e-11
KINKED = {"hinge": partial(sm.classics.classification, "hinge"), "LASSO": sm.classics.lasso}


def iterate(nodes: int, damping: float, tolerance: float) -> np.ndarray:
    """m, q and V along the curve, from the self-consistent equations on a trapezoid rule.

    Each alpha starts from the last. The proximal map does too, with one Newton step an iteration.
    """
    t, width = np.linspace(-7.5, 7.5, nodes, retstep=True)
    weights = 2 * width * np.exp(-(t**2) / 2) / np.sqrt(2 * np.pi)
    m, q, V, z, curve = 0.1, 0.5, 1.0, np.zeros(nodes), []
    for alpha in ALPHAS:
        change = np.inf
        while change > tolerance:
            force = expit(-z)
            curvature = force * (1 - force)
            give = 1 / (1 + V * curvature)
            dz = (q**0.5 * t + V * force - z) * give
            z, force = z + dz, force - curvature * dz
            u = m / (q - m * m) ** 0.5 * t
            share = weights * ndtr(u)
            mh = (weights * np.exp(-u * u / 2)) @ force * (q / (q - m * m) / (2 * np.pi)) ** 0.5
            Vn = 1 / (LAM + alpha * (share @ (curvature * give)))
            mn = alpha * mh * Vn
            qn = mn * mn + alpha * (share @ (force * force)) * Vn * Vn
            change = max(abs(mn / m - 1), abs(qn / q - 1), abs(Vn / V - 1))
            m, q, V = (new + damping * (old - new) for new, old in ((mn, m), (qn, q), (Vn, V)))
        curve.append((m, q, V))
    return np.array(curve).T


def run(quick: bool) -> list[Row]:
    """The rows of this benchmark. Each first call includes its compilation."""
    exact, model = iterate(1000, 0.5, 1e-14), sm.classics.classification("logistic")
    peer = timed(lambda: iterate(NODES, DAMPING, TOLERANCE))
    np.testing.assert_allclose(peer.result, exact, rtol=ACCURACY)

    # The model asks for one start. Without that, it would get the search of the last row.
    solve = lambda alpha, options=None: sm.solve(model, alpha=alpha, lam=LAM, options=options)
    calls: dict[str, Callable] = {"default call": solve}
    if not quick:
        calls["under jit"] = jax.jit(solve)
        calls["16 starts"] = lambda alpha: solve(alpha, sm.Options(starts=16))
    rows = [Row("logistic curve, damped iteration in NumPy", peer.warm, "s", detail="200 points")]
    for name, call in calls.items():
        ours = timed(lambda call=call: call(ALPHAS), repeats=1)
        assert ours.result.converged.all()
        np.testing.assert_allclose([ours.result[n] for n in "mqV"], exact, rtol=ACCURACY)
        detail = f"{ours.warm:.2f} s warm, {ours.first:.1f} s for the first call"
        rows.append(
            Row(f"logistic curve, {name}", peer.warm / ours.warm, at_least=20, detail=detail)
        )
    return rows + [_with_a_kink(*item) for item in KINKED.items() if not quick]


def _with_a_kink(name: str, make: Callable[[], sm.Model]) -> Row:
    ours = timed(lambda: sm.solve(make(), alpha=ALPHAS, lam=LAM), repeats=1)
    detail = f"{ours.warm:.2f} s warm, {int(ours.result.converged.sum())} points converged"
    return Row(f"{name} curve, first call", ours.first, "s", detail=detail)
