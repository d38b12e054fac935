"""The reference rows, and the free energies as they are printed, in 80-digit arithmetic."""

import json
from pathlib import Path

import numpy as np
from mpmath import MPContext

mp = MPContext()
mp.dps = 80

_ROWS = json.loads(Path(__file__).with_name("reference.json").read_text())


def columns(table, **wanted):
    """The rows of a table that have the wanted values, by column. A missing number is NaN."""
    rows = [row for row in _ROWS[table] if all(row[n] == v for n, v in wanted.items())]
    assert rows
    names = {name for row in rows for name in row} - {"activation", "branch", "kind"}
    return {name: np.array([float(row.get(name, "nan")) for row in rows]) for name in names}


KERNELS = {
    "relu": lambda c: (mp.sqrt(1 - c**2) + c * mp.acos(-c)) / (2 * mp.pi),
    "erf": lambda c: 2 / mp.pi * mp.asin(c / 2),
}


def stationary(f, start):
    """The stationary point of f that Newton's method reaches from `start`."""
    x, n = mp.matrix([mp.mpf(float(v)) for v in start]), len(start)
    step = mp.mpf(10) ** -35
    moved = lambda x, i, by: [v + by * (i == j) for j, v in enumerate(x)]
    slope = lambda x, i: (f(*moved(x, i, step)) - f(*moved(x, i, -step))) / (2 * step)
    with mp.workdps(150):
        for _ in range(30):
            gradient = [slope(x, i) for i in range(n)]
            hessian = [
                [(slope(moved(x, j, step), i) - gradient[i]) / step for j in range(n)]
                for i in range(n)
            ]
            change = mp.lu_solve(mp.matrix(hessian), mp.matrix(gradient))
            x -= change
            if mp.norm(change) < 1e-25:
                return list(x)
    raise AssertionError("The reference did not converge.")


def site_symmetric(h, alpha, K):
    """f/K and eps_g as functions of (R, S, C)."""
    alpha, K = mp.mpf(float(alpha)), mp.mpf(float(K))
    eps_g = lambda R, S, C: h(1) - h(R) + (K - 1) * ((h(C) + h(0)) / 2 - h(S))

    def f(R, S, C):
        A, B = 1 + (K - 1) * C - (R + (K - 1) * S) ** 2, 1 - C - (R - S) ** 2
        return alpha * eps_g(R, S, C) - (mp.log(A) + (K - 1) * mp.log(B)) / (2 * K)

    return f, eps_g


def quenched(h, alpha, beta, K):
    """f/K as a function of (R, S, C, q, p)."""
    alpha, beta, K = (mp.mpf(float(v)) for v in (alpha, beta, K))
    u = lambda a, b: h(a) + (K - 1) * h(b)

    def f(R, S, C, q, p):
        v, D = u(1, C) - u(q, p), u(q, p) - 2 * u(R, S) + u(1, 0)

        def s(j):
            thermal = 1 + j * C - q - j * p
            return (mp.log(thermal) + (q + j * p - (R + j * S) ** 2) / thermal) / 2

        energy = alpha / (2 * beta) * (mp.log(1 + beta * v) + beta * D / (1 + beta * v))
        return energy - (s(K - 1) + (K - 1) * s(-1)) / K

    return f


def eq15(alpha, N, K, M):
    """f/K of Eqs. 11, 13 and 15, with the constant of Eq. 42, in its seven variables."""
    alpha, N, K, M = (mp.mpf(float(v)) for v in (alpha, N, K, M))
    gamma, pi = M / N, mp.pi

    def f(Q, R, r, lam, Q_hat, R_hat, r_hat):
        eps_g = Q / 8 - R / 4 - r / (4 * pi) + M / K * (1 - 2 / pi) / 8 + (1 - 1 / pi) / 4
        S = -K * (1 + mp.log(2)) / 2 + K * (lam + R_hat * R + r_hat * r) - K**2 / M * Q_hat * Q
        S -= (K - 1) * ((1 - gamma) * mp.log(lam) + gamma * mp.log(lam + r_hat)) / 2
        S -= ((1 - gamma) * mp.log(lam - K * Q_hat) + gamma * mp.log(lam + r_hat - K * Q_hat)) / 2
        S += R_hat**2 / 4 * K * M / (lam + r_hat - K * Q_hat)
        return alpha * eps_g - S / K

    return f


def aggregated(alpha, N, K, M):
    """Q, R, r and eps_g of the aggregated ReLU model, by bisection on the norm."""
    alpha, N, K, M = (mp.mpf(float(v)) for v in (alpha, N, K, M))
    gamma, a, b = M / N, alpha / (4 * mp.pi), alpha * M / 8
    w = ((1 - gamma) * (1 - 1 / K), gamma * (1 - 1 / K), (1 - gamma) / K, gamma / K)
    lower, upper = mp.mpf(-100), mp.mpf(100)
    for _ in range(120):
        middle = (lower + upper) / 2
        delta = mp.exp(middle) - (b if K == 1 else 0)
        v = [x / (2 * (delta + c)) if x else 0 for x, c in zip(w, (a, 0, a + b, b), strict=True)]
        R = b / (delta + b)
        lower, upper = (middle, upper) if sum(v) + R**2 / M > 1 else (lower, middle)
    Q, r = R**2 + M * (v[2] + v[3]), R**2 / M + v[1] + v[3]
    eps_g = Q / 8 - R / 4 - r / (4 * mp.pi) + M / K * (1 - 2 / mp.pi) / 8 + (1 - 1 / mp.pi) / 4
    return [float(x) for x in (Q, R, r, eps_g)]
