"""The headline workload on one core: the solver, and its Newton method compiled by numba.

`python -m benchmarks.compiled POINTS` prints both times in seconds.
"""

import os
import sys
from collections.abc import Callable
from typing import Any


def numba_solver() -> Callable[..., Any]:
    """The sprint for Eq. 17, with symbolic derivatives: same chart, pivots, caps and checks."""
    import numba
    import numpy as np
    import sympy

    from benchmarks.workloads import equation_17

    t, controls = sympy.symbols("t0:3"), sympy.symbols("alpha K gamma")
    K = controls[1]
    R = sympy.sqrt(K) * (2 * t[0] - 1)
    Q = R**2 + (K - R**2) * t[1]
    r = R**2 / K + (1 - Q / K) * t[2]
    # In the shares t of their domains the variables separate, which SymPy is free to use.
    f = equation_17(R, Q, r, *controls, log=sympy.log)
    parts = [f, r, *(f.diff(a) for a in t)]
    parts += [f.diff(t[i], t[j]) for i in range(3) for j in range(i + 1)]
    expand = numba.njit(
        sympy.lambdify((*t, *controls), tuple(parts), "math", cse=True), fastmath=True
    )

    @numba.njit(inline="always", error_model="numpy")
    def moved(odds: float, v: float, share: float, cap: float) -> float:
        room = 1 - abs(v) * (share if v > 0 else 1 - share)
        factor = 1 + (cap if abs(v) >= cap * room else abs(v) / room)
        return odds * factor if v > 0 else odds / factor

    @numba.njit(error_model="numpy")
    def solve(alphas: Any, K: float, gamma: float) -> Any:
        found = np.full(len(alphas), np.nan)
        for point, alpha in enumerate(alphas):
            a = b = c = 1.0
            last, long_steps, probing = np.inf, 0, False
            for _ in range(21):
                ta, tb, tc = a / (1 + a), b / (1 + b), c / (1 + c)
                f, r, g0, g1, g2, h00, h10, h11, h20, h21, h22 = expand(ta, tb, tc, alpha, K, gamma)
                sa, sb, sc = ta * (1 - ta), tb * (1 - tb), tc * (1 - tc)
                d2 = 1 / (abs(h22) + max((1 - 2 * tc) * g2 / sc, 0.0))
                l20, l21 = h20 * d2, h21 * d2
                g0, g1, h00, h10, h11 = (
                    g0 - l20 * g2,
                    g1 - l21 * g2,
                    h00 - l20 * h20,
                    h10 - l21 * h20,
                    h11 - l21 * h21,
                )
                d1 = 1 / (abs(h11) + max((1 - 2 * tb) * g1 / sb, 0.0))
                l10 = h10 * d1
                g0, h00 = g0 - l10 * g1, h00 - l10 * h10
                v0 = -g0 / (abs(h00) + max((1 - 2 * ta) * g0 / sa, 0.0))
                v1 = -g1 * d1 - l10 * v0
                v0, v1, v2 = v0 / sa, v1 / sb, (-g2 * d2 - l20 * v0 - l21 * v1) / sc
                if probing:
                    miss = max(abs(v0 + 3e-8), abs(v1 + 3e-8), abs(v2 + 3e-8))
                    if miss < 1e-12 and min(h00, h11, h22) > 0:
                        found[point] = r
                    break
                largest = max(abs(v0), abs(v1), abs(v2))
                if not f <= last + 1e-12 * abs(f):
                    break
                cap = 2.0 if long_steps < 2 else 8.0 if long_steps < 4 else 80.0
                a, b, c = moved(a, v0, ta, cap), moved(b, v1, tb, cap), moved(c, v2, tc, cap)
                last, long_steps = f if largest > 0.01 else np.inf, long_steps + (largest > 0.4)
                if largest < 2e-9:
                    a, b, c, probing = a * (1 + 3e-8), b * (1 + 3e-8), c * (1 + 3e-8), True
        return found

    return solve


def main(points: int) -> None:
    """Print the solver's and numba's warm times, and numba's wrong answers."""
    if hasattr(os, "sched_setaffinity"):  # before JAX starts its threads
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import statmech_jax as sm
    from benchmarks.measure import timed
    from benchmarks.peers import count_wrong
    from benchmarks.workloads import headline

    workload, local = headline(), sm.Options(starts=1)
    controls, solve = workload.controls(points), numba_solver()
    ours = timed(lambda: sm.solve(workload.model, options=local, **controls))
    theirs = timed(lambda: solve(controls["alpha"], controls["K"], controls["gamma"]))
    print(ours.warm, theirs.warm, count_wrong(theirs.result, ours.result["r"]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
