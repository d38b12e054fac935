"""The scripts that a user would write for the classics with a law or an integral.

Each iterates the self-consistent equations, and starts each point from the last. Its nodes keep
eight digits. With `fine` it gives the reference.
"""

from collections.abc import Callable, Iterable
from math import erf, exp, gamma, pi, sqrt, tanh
from typing import Any

import numpy as np
from scipy.integrate import quad
from scipy.optimize import minimize_scalar
from scipy.special import expit, ndtr, softmax

LAM, NOISE, RHO, NU, COUPLING = 0.1, 1e-3, 0.1, 3, 0.3


def fixed_point(update: Callable[..., Any], x: Any, damping: float, fine: bool) -> Any:
    """The damped iteration of a tuple of numbers."""
    change = np.inf
    while change > (1e-13 if fine else 1e-10):
        new = update(*x)
        change = max(abs(a / b - 1) for a, b in zip(new, x, strict=True))
        x = [a + damping * (b - a) for a, b in zip(new, x, strict=True)]
    return x


def curve(update: Callable[..., Any], values: Iterable, x: Any, damping: float, fine: bool) -> Any:
    """Each unknown along the values of the control that `update` takes first."""
    states = [x := fixed_point(lambda *x, v=v: update(v, *x), x, damping, fine) for v in values]
    return np.array(states).T


def trapezoid(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a standard normal variable."""
    t, width = np.linspace(-7.5, 7.5, count, retstep=True)
    return t, width * np.exp(-(t**2) / 2) / sqrt(2 * pi)


def spectral_ridge(alphas: np.ndarray, s: np.ndarray, fine: bool = False) -> np.ndarray:
    """The error of a prediction."""
    update = lambda alpha, Vh: [alpha / (1 + (s / (LAM + Vh * s)).sum() / len(s))]
    Vh = curve(update, alphas, [1.0], 0, fine).T
    bias, share = (np.mean(a * s / (LAM + Vh * s) ** 2, 1) for a in (LAM**2, Vh**2 * s))
    return (bias + 0.25 * share / alphas) / (1 - share / alphas)


def logistic_update(s: np.ndarray, nodes: int) -> Callable[..., Any]:
    """Of alpha, lam, m, q and V. The proximal map takes one Newton step each time."""
    (t, weights), z, mean = trapezoid(nodes), np.zeros(nodes), s.mean()

    def update(alpha: float, lam: float, m: float, q: float, V: float) -> Any:
        force = expit(-z)
        curvature = force * (1 - force)
        give = 1 / (1 + V * curvature)
        dz = ((q**0.5 * t + V * force - z) * give).clip(-2, 2)
        z[:], force, u = z + dz, force - curvature * dz, m / (q - m * m) ** 0.5 * t
        share = 2 * alpha * weights * ndtr(u)
        mh = alpha * (weights * np.exp(-u * u / 2)) @ force * (2 * q / (q - m * m) / pi) ** 0.5
        each = s / (lam + share @ (curvature * give) * s)
        signal, squares = mh * s / mean / len(s), each * each
        return signal @ each, mh * signal @ squares + share @ force**2 * squares.mean(), each.mean()

    return update


def spectral_logistic(alphas: np.ndarray, s: np.ndarray, fine: bool = False) -> np.ndarray:
    """q."""
    update = logistic_update(s, 1000 if fine else 160)
    return curve(lambda a, *x: update(a, LAM, *x), alphas, (0.1, 0.5, 1), 0.1, fine)[1]


def tuned_logistic(alphas: np.ndarray, fine: bool = False) -> np.ndarray:
    """The best lam, to the six digits that values give, by Brent's method from the last one."""
    update, state, best = logistic_update(np.ones(1), 2000 if fine else 800), [0.1, 0.5, 1], [-2.0]

    def error(ln: float, alpha: float) -> float:
        state[:] = fixed_point(lambda *x: update(alpha, exp(ln), *x), state, 0.1, True)
        return -state[0] / sqrt(state[1])

    for alpha in alphas:
        best.append(minimize_scalar(error, (best[-1], best[-1] - 0.05), args=(alpha,), tol=1e-6).x)
    return np.exp(best[1:])


def robust_regression(alphas: np.ndarray, fine: bool = False) -> np.ndarray:
    """The error of a weight. The normal average is in closed form, and the other by quad."""
    peak = 2 * gamma((NU + 1) / 2) / gamma(NU / 2) / sqrt(NU * pi)

    def update(alpha: float, mse: float, V: float) -> Any:
        c, sd = 1 + V, sqrt(mse)
        inside = lambda e: (erf((c - e) / sd / 2**0.5) + erf((c + e) / sd / 2**0.5)) / 2
        edge = lambda e: sd * (c + e) * exp(-((c - e) ** 2) / (2 * mse)) / sqrt(2 * pi)
        square = lambda e: (e * e + mse - c * c) * inside(e) - edge(e) - edge(-e)
        weighted = lambda e, f: f(e) * peak * (1 + e * e / NU) ** (-(NU + 1) / 2)
        total = lambda f: quad(weighted, 0, c + 9 * sd, (f,), epsabs=1e-12 if fine else 1e-9)[0]
        Vh, qh = alpha * total(inside) / c, alpha * (1 + total(square) / c**2)
        return (LAM**2 + qh) / (LAM + Vh) ** 2, 1 / (LAM + Vh)

    return curve(update, alphas, (1.0, 1.0), 0.1, fine)[0]


def compressed_sensing(alphas: np.ndarray, fine: bool = False) -> np.ndarray:
    """The error of an entry: state evolution up and down the curve, and the lower f of the two."""

    def total(f: Callable[..., float], snr: float) -> float:
        def integrand(y: float) -> float:
            on = RHO * exp(-y * y / (2 + 2 * snr)) / sqrt(1 + snr)
            return f(y, on, (1 - RHO) * exp(-y * y / 2)) * sqrt(2 / pi)

        return quad(integrand, 0, 12, epsabs=0, epsrel=1e-12 if fine else 1e-9)[0]

    def update(alpha: float, mse: float) -> Any:
        snr = alpha / (NOISE + mse)
        doubt = total(lambda y, on, off: y * y * on * off / (on + off), snr)
        return [RHO / (1 + snr) + snr / (1 + snr) ** 2 * doubt]

    def potential(alpha: float, mse: float) -> float:
        snr = alpha / (NOISE + mse)
        entropy = total(lambda _, on, off: on * np.log1p(off / on) + off * np.log1p(on / off), snr)
        return (
            entropy
            + RHO * np.log1p(snr) / 2
            + alpha * (np.log(NOISE + mse) - mse * snr / alpha) / 2
        )

    (up,), (down,) = (
        curve(update, alphas, [RHO], 0, fine),
        curve(update, alphas[::-1], [1e-9], 0, fine),
    )
    pick = lambda a, *both: (
        both[0] if np.isclose(*both) else min(both, key=lambda e: potential(a, e))
    )
    return np.array([*map(pick, alphas, up, down[::-1])])


def bcs(temperatures: np.ndarray, fine: bool = False) -> np.ndarray:
    """The gap, below the transition."""

    def update(T: float, gap: float) -> Any:
        pairs = lambda xi: tanh((E := sqrt(xi * xi + gap * gap)) / (2 * T)) / E
        return [gap * COUPLING * quad(pairs, 0, 1, epsabs=1e-13 if fine else 1e-9, epsrel=0)[0]]

    return curve(update, temperatures, [0.07], -4, fine=True)[0]


def three_clusters(alphas: np.ndarray, fine: bool = False) -> np.ndarray:
    """q, on a trapezoid rule in the plane. The proximal map takes one Newton step each time."""
    plane = np.array([[2, 0], [-1, 3**0.5], [-1, -(3**0.5)]]) / 6**0.5
    t, w = trapezoid(100 if fine else 48)
    nodes, weights = np.stack(np.meshgrid(t, t)).reshape(2, -1), np.outer(w, w).ravel()
    kept = (weights > 1e-14) & (nodes[1] > 0)  # the other half is its mirror image
    nodes, weights = nodes[:, kept], 2 * weights[kept]
    z, label, products = 0 * nodes, plane[:1].T, plane.T[[0, 0, 1]] * plane.T[[0, 1, 1]]

    def update(alpha: float, m: float, q: float, V: float) -> Any:
        p = softmax(plane @ z, 0)
        mean = plane.T @ p
        a, b, c = V * (products @ p - mean[[0, 0, 1]] * mean[[0, 1, 1]])
        field, determinant = m * label + q**0.5 * nodes, (1 + a) * (1 + c) - b * b
        r = field - z + V * (label - mean)
        z[:] += (
            np.array([(1 + c) * r[0] - b * r[1], (1 + a) * r[1] - b * r[0]]) / determinant
        ).clip(-1, 1)
        force, Vh = (z - field) / V, alpha * (1 - weights @ ((2 + a + c) / determinant) / 2) / V
        mh, qh = (
            alpha * label[0, 0] * force[0] @ weights / 2,
            alpha * (force**2 @ weights).sum() / 2,
        )
        return mh / (LAM + Vh), (mh * mh + qh) / (LAM + Vh) ** 2, 1 / (LAM + Vh)

    return curve(update, alphas, (0.1, 0.3, 1.0), 0.3, fine)[1]
