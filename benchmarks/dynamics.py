"""Online learning at K = M = 4, beside a loop over SciPy's `solve_ivp` with the rates in NumPy."""

import time
from functools import partial

import jax
import numpy as np
from scipy.integrate import solve_ivp

import statmech_jax as sm
from benchmarks.measure import Row, timed

K = 4
ETAS, TIMES = np.linspace(0.1, 1.5, 100), np.linspace(0, 500, 101)
INITIAL = {"R": 1e-3 * np.eye(K), "Q": np.diag(np.linspace(0.2, 0.5, K))}
METHODS = ("DOP853", "LSODA", "RK45")
SAMPLE = ETAS[5::22]  # the rates on which the peer's settings are chosen

_W = np.repeat([-1.0, 1.0], K)
(_I, _J), (_U, _V) = np.triu_indices(K), np.triu_indices(2 * K)
_WEIGHTS = np.where(_U == _V, 1, 2) * _W[_U] * _W[_V] * 4 / np.pi**2
_PAIR = np.zeros((K, K), int)
_PAIR[_I, _J] = _PAIR[_J, _I] = np.arange(len(_I))


def rates(_: float, y: np.ndarray, eta: float) -> np.ndarray:
    """Saad and Solla's equations for erf, with every symmetry of the sums used."""
    C = np.eye(2 * K)
    C[:K, :K], C[:K, K:] = y[K * K :][_PAIR], y[: K * K].reshape(K, K)
    C[K:, :K] = C[:K, K:].T
    wide, top = 1 + C.diagonal(), C[:K]
    slopes = 2 / np.pi * _W / np.sqrt(wide[:K, None] * wide - top * top)
    drift = eta * (slopes @ C - ((slopes * top).sum(1) / wide[:K])[:, None] * top)
    first, shared, of_i = wide[_I], C[_I, _J], C[_I]
    second = wide[_J] - shared * shared / first
    a = of_i / np.sqrt(first)[:, None]
    b = (C[_J] - of_i * (shared / first)[:, None]) / np.sqrt(second)[:, None]
    scale = (wide - a * a - b * b) ** -0.5
    given = (C[_U, _V] - a[:, _U] * a[:, _V] - b[:, _U] * b[:, _V]) * scale[:, _U] * scale[:, _V]
    squares = np.arcsin(given) @ _WEIGHTS / np.sqrt(first * second)
    return np.concatenate([drift[:, K:].ravel(), drift[_I, _J] + drift[_J, _I] + eta**2 * squares])


def loop(etas: np.ndarray, method: str, tolerance: float) -> np.ndarray:
    """R and the entries of Q, for each rate and time."""
    start = np.append(INITIAL["R"], INITIAL["Q"][_I, _J])
    one = partial(solve_ivp, rates, TIMES[[0, -1]], start, method, TIMES)
    return np.array([one(args=(e,), rtol=tolerance, atol=tolerance / 10).y.T for e in etas])


def flat(paths: sm.Solution) -> np.ndarray:
    """The same from a solution."""
    R, Q = np.asarray(paths["R"]), np.asarray(paths["Q"])
    return np.concatenate([R.reshape(*R.shape[:-2], -1), Q[..., _I, _J]], -1)


def best_settings(exact: np.ndarray, accuracy: float) -> tuple[str, float]:
    """The quickest method with the loosest tolerance that keeps this accuracy on `SAMPLE`."""
    seconds = {}
    for method in METHODS:
        for tolerance in 10 ** np.arange(-7, -13.1, -0.5):
            began = time.process_time()
            if abs(loop(SAMPLE, method, tolerance) - exact).max() <= accuracy:
                seconds[method, tolerance] = time.process_time() - began
                break
    return min(seconds, key=seconds.__getitem__)


def run(quick: bool) -> list[Row]:
    """The rows of this benchmark. The first call includes the import of Diffrax."""
    model = sm.scm.online(K, K, "erf")
    evolve = lambda eta: sm.evolve(model, TIMES, INITIAL, eta=eta, a=1, b=1)
    ours = timed(lambda: evolve(ETAS), repeats=2)
    assert ours.result.converged.all()
    exact = loop(SAMPLE, "DOP853", 3e-14)
    accuracy = abs(flat(ours.result)[np.isin(ETAS, SAMPLE)] - exact).max()
    settings = best_settings(exact, accuracy)
    peer = timed(lambda: loop(ETAS, *settings), repeats=0)
    detail = f"{ours.warm:.2f} s; {settings[0]} at {settings[1]:.0e}, both within {accuracy:.0e}"
    rows = [
        Row("100 learning curves", peer.warm / ours.warm, at_least=5, detail=detail),
        Row("100 learning curves, first call", ours.first, "s", at_most=10),
    ]
    if quick:
        return rows
    eta, step = 0.8, 1e-5
    curves = {
        "one curve": (lambda: evolve(eta), [eta]),
        "its gradient in the rate, beside a central difference": (
            lambda: jax.grad(lambda eta: evolve(eta)["eps_g"].sum())(eta),
            [eta - step, eta + step],
        ),
    }
    for name, (call, etas) in curves.items():
        ours, peer = timed(call), timed(partial(loop, np.array(etas), *settings))
        detail = f"{1e3 * ours.warm:.0f} ms warm, {ours.first:.1f} s for the first call"
        rows.append(Row(name, peer.warm / ours.warm, detail=detail))
    return rows
