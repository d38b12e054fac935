"""The default search on the standard test functions, beside SciPy's global optimisers."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy.optimize import differential_evolution, shgo

import statmech_jax as sm
from benchmarks.measure import Row
from benchmarks.standard_functions import FUNCTIONS, Function

RIGHT = 1e-6  # in f, beyond the printed digits


def ours(function: Function) -> tuple[float, bool]:
    """The lowest f that is found, and whether it is said to be the minimum."""
    lower, upper = np.transpose(function.bounds).astype(float)
    model = sm.model(x=sm.Min(lower, upper, shape=len(lower)))(lambda x: function.f(jnp, x))
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        solution = sm.solve(model)
    return float(solution.free_energy), bool(solution.converged)


def scipys(method: Callable, function: Function) -> tuple[float, bool]:
    """The same from one of SciPy's methods."""
    found = method(partial(function.f, np), function.bounds)
    return found.fun, found.success


METHODS = {
    "sm.solve": ours,
    "shgo": partial(scipys, partial(shgo, n=256, sampling_method="sobol")),
    "differential_evolution": partial(scipys, partial(differential_evolution, rng=0, tol=1e-8)),
}


def run(quick: bool) -> Iterator[Row]:
    """The rows of this benchmark. Our seconds include a compilation for each function."""
    functions = dict(list(FUNCTIONS.items())[:: 5 if quick else 1])
    for name, method in METHODS.items():
        start, right, wrong, doubted = time.process_time(), [], [], []
        for key, function in functions.items():
            f, is_claimed = method(function)
            is_right = abs(f - function.minimum) <= function.digits + RIGHT
            (doubted if not is_claimed else right if is_right else wrong).append(key)
        seconds, is_ours = time.process_time() - start, method is ours
        yield Row(
            f"{name}: right and converged, of {len(functions)}",
            len(right),
            "",
            at_least=0.9 * len(functions) if is_ours else None,
            detail=f"{seconds:.1f} s; not converged: {', '.join(doubted) or 'none'}",
        )
        most = 0 if is_ours else None
        yield Row(f"{name}: wrong and converged", len(wrong), "", None, most, ", ".join(wrong))
