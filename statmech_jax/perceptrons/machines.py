"""Tree machines: K perceptrons under a fixed symmetric decoder."""

import math
import warnings
from collections.abc import Iterable

import numpy as np

from statmech_jax import ConvergenceWarning, solve
from statmech_jax.extend import as_integer
from statmech_jax.perceptrons import states
from statmech_jax.perceptrons.decoders import Accepted, accepted
from statmech_jax.perceptrons.pure import pure_state
from statmech_jax.perceptrons.rsb import machine_problem
from statmech_jax.perceptrons.states import Orders

_TOLERANCE = 1e-9


def machine(K: int, decoder: str | Iterable[int], rsb: int = 0) -> dict[str, float]:
    """The storage capacity of a tree machine, and the correlations of its hidden units there.

    Every pattern must get the output +1, and α counts patterns per weight of the whole machine.

    Args:
        K: The number of hidden units.
        decoder: `"and"`, `"or"`, `"parity"` (an even number of units is negative), `"committee"`
            (fewer than half are), or the accepted counts of negative units, as in `[0, 1]`.
        rsb: 0 for replica symmetry, or 1 for one step of breaking. That takes K up to 5, and any K
            for parity.

    Returns:
        `alpha_c`, the correlations `c1` … (above K = 12 only `c1`, `c2` and `cK`), and `error`, the
        largest estimated absolute error among them. With `rsb=1` also the overlap `q0` between
        clusters and `w`, which is Parisi's m over 1 - q1.

    Warns:
        ConvergenceWarning: If the result has fewer than nine digits, or four with `rsb=1`.
    """
    K, rsb = as_integer("K", K, 1), as_integer("rsb", rsb, 0, 1)
    allowed, shown = accepted(K, decoder), states.reported(K)
    # If the solutions form one convex set, or everything is one, the symmetry is not broken.
    convex = allowed.all() or not (allowed[1:].any() and allowed[:-1].any())
    if rsb and not convex:
        return _broken(allowed, shown)
    distance, p, error = pure_state(allowed)
    if error > _TOLERANCE:
        _warn(error)
    alpha = 1 / distance if distance else math.inf
    c = states.by_name(shown, (states.correlations(K, shown) @ p).tolist())
    error = float(error * (max(1.0, alpha) if distance else 1.0))
    return {"alpha_c": alpha, **c, "error": error, **({"q0": 1.0, "w": 0.0} if rsb else {})}


def _broken(allowed: Accepted, shown: Orders) -> dict[str, float]:
    problem, controls = machine_problem(allowed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        solution = solve(problem, **controls)
    alpha, error = float(solution["alpha_c"]), float(solution.error)
    if not solution.converged:
        _warn(error / alpha, stacklevel=4)
    K = len(allowed) - 1
    parity = [(m == K) * (1.0 if allowed[0] else -1.0) + 0.0 for m in shown]
    c = states.by_name(shown, np.asarray(solution["c"]).tolist() if "c" in solution else parity)
    return {"alpha_c": alpha, **c, "error": error, **{n: float(solution[n]) for n in ("q0", "w")}}


def _warn(error: float, stacklevel: int = 3) -> None:
    found = (
        f"reached a relative accuracy of only {error:.1g}" if error >= 0 else "found no solution"
    )
    warnings.warn(f"machine {found}: see 'error'.", ConvergenceWarning, stacklevel=stacklevel)
