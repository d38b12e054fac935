"""The calls whose results are on record. `python -m tests.recorded.cases` prints them anew.

The record is that of commit 3efe701, and from "sk_rs" on that of 63022e5, with NaN as the slope of
a free energy that equations lack. Change an entry only with a test that shows it to be wrong.
"""

import json
import warnings
from functools import partial

import jax
import numpy as np

import statmech_jax as sm
from tests.phases import models as phases
from tests.recorded import models as printed
from tests.solver import models as hard

line, decades = np.linspace, np.geomspace
classics, scm, perceptrons = sm.classics, sm.scm, sm.perceptrons


def column(*values):
    return np.array(values, float)[:, None]


def terms(*rows):
    """Controls with one point for each dict, in which what is left out is 0."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, 0.0) for row in rows], float) for name in names}


def couplings(n):
    rng = np.random.default_rng(1)
    J = rng.normal(size=(n, n)) / 20
    return {"J": J + J.T, "h": rng.normal(size=n)}


ENDS = terms(
    {"a1": 1},
    {"a2": 1, "c": 1},
    {"root": 1},
    {"a3": 1},
    {"tail": 1, "c": 3},
    {"a2": 1, "a1": -2e-20},
    {"a2": 0.5, "log": -1e-30},
    {"a1": 99, "entropy": 1},
    {"a1": 1e-40, "tail": 1},
    {"a1": -1},
    {"log": 1},
)

# The model, or a function that makes it, and the controls. Derivatives are in the first control.
CASES = {
    "curie_weiss": (classics.curie_weiss, {"T": column(0.02, 0.5, 1, 2), "h": [0, 0.1, -1]}),
    "potts": (classics.potts, {"T": line(0.05, 0.6, 12)}),
    "sk": (classics.sk, {"T": column(0.05, 0.5, 1.2, 2), "J0": [0, 0.5, 1.5], "h": [0, 0.2, 0]}),
    "hopfield": (classics.hopfield, {"T": column(0.1, 0.5, 0.9), "alpha": [0.01, 0.04, 0.2]}),
    "hopfield_T0": (classics.hopfield_T0, {"alpha": [0.03, 0.05, 0.1, 0.137, 0.2]}),
    "gardner": (classics.gardner, {"alpha": column(0.2, 0.9, 1.9, 2.5), "kappa": [0, 0.5]}),
    "krauth_mezard": (classics.krauth_mezard, {"alpha": [0.1, 0.5, 0.83, 1.0]}),
    "aggregated": (scm.aggregated, {"alpha": column(0.5, 5, 50), "K": [5, 1e3], "M": 5, "N": 1e6}),
    "aggregated_erf": (
        partial(scm.aggregated, "erf"),
        {"alpha": [0.5, 5, 50], "K": 10, "M": 10, "N": 100},
    ),
    "realizable": (scm.realizable, {"alpha": column(0.5, 3, 20), "K": [10, 1e6], "gamma": 1e-6}),
    "full_rank": (scm.full_rank, {"alpha": [0.5, 3, 20], "K": 100}),
    "asymptotic": (scm.asymptotic, {"alpha": column(7, 30, 300), "K": [4, 50]}),
    "site_symmetric": (scm.site_symmetric, {"alpha": column(1, 5, 7, 50), "K": [2, 5, np.inf]}),
    "site_symmetric_erf": (partial(scm.site_symmetric, "erf"), {"alpha": [10, 45, 47, 90], "K": 5}),
    "quenched": (scm.quenched, {"alpha": column(1, 15), "beta": [0.5, 5], "K": [5, np.inf]}),
    "correlated": (
        partial(perceptrons.correlated, 3),
        {"alpha": column(0.3, 2, 9), "mu3": [0, 1.5]},
    ),
    "correlated_rays": (
        partial(perceptrons.correlated, 3, (1, 2, 3)),
        {"alpha": [2, 9], "mu2": 0.3, "mu3": -0.4},
    ),
    "correlated_rsb": (partial(perceptrons.correlated, 2, rsb=1), {"alpha": [5.0], "mu2": 2}),
    "capacity": (
        partial(perceptrons.capacity, 3),
        {"c1": [5 / 12, 0.3, 0.9], "c3": [-0.75, -0.5, 0]},
    ),
    "thermal": (partial(perceptrons.thermal, 2), {"alpha": [0.5, 2], "beta": [5, 0.8], "mu2": 1.5}),
    "equation_17": (
        hard.equation_17,
        {"alpha": column(0.5, 4, 20), "K": 10, "gamma": [1e-11, 0.1, 2]},
    ),
    "bcs": (hard.bcs, {"g": decades(0.005, 5, 7)}),
    "van_der_waals": (hard.van_der_waals, {"T": column(0.2, 0.9), "P": [1e-40, 4.6e-10, 0.6, 0.7]}),
    "ridge": (hard.ridge, {"alpha": [2, 0.5, 2, 1], "lam": [1e-7, 1e-3, 1, 1e-7]}),
    "two_maxima": (hard.two_maxima, {"tilt": [0.1, -0.1, 0.1], "coupling": [0, 0, 0.05]}),
    "cubic": (hard.cubic, {"a": [4, -1, 9, 100]}),
    "half_line": (hard.half_line, ENDS),
    "corner": (hard.corner, {"a": [0.5, 1.5, 4]}),
    "degenerate": (
        hard.degenerate,
        terms({"a": 2, "quartic": 1}, {"kink": 1, "quartic": 1}, {"offset": 10}),
    ),
    "cancelling": (hard.cancelling, {"a": column(0.31, 0.77), "big": [1, 1e8]}),
    "network": (hard.network, {"T": [1.5, 3], **couplings(50)}),
    "blume_capel": (hard.blume_capel, {"T": column(0.05, 0.3, 0.6), "D": [0, 0.47, 0.6]}),
    "legendre": (hard.legendre, {"a": [0.5, 3]}),
    "barrier": (hard.barrier, {"gap": decades(1e-14, 1e-9, 4)}),
    "ledge": (hard.ledge, {"at": decades(1e6, 1e10, 4)}),
    "clamped": (phases.clamped, {"a": column(-1, 0.5, 2), "c": [-0.5, 0.5, 1.5]}),
    "potts_simplex": (phases.potts_simplex, {"T": [0.1, 0.35, 0.37, 1]}),
    "sk_rs": (classics.ising_glass, {"T": [1.5, 0.8, 0.5], "h": [0, 0, 0.3]}),
    "sk_rsb": (partial(classics.ising_glass, rsb=1), {"T": [0.8, 0.5], "h": [0, 0.3]}),
    "spherical_rsb": (
        partial(classics.spherical_glass, 3, rsb=1),
        {"T": [0.2, 0.4, 0.8], "h": 0.2},
    ),
    "ridge_extr": (classics.ridge, {"alpha": column(0.5, 1, 2), "lam": [1, 1e-4]}),
    "logistic": (classics.classification, {"alpha": [0.5, 2, 8], "lam": [1, 1e-3, 1e-3]}),
    "hinge": (
        partial(classics.classification, "hinge"),
        {"alpha": [0.5, 2, 8], "lam": [1, 1e-3, 1e-3]},
    ),
    "lasso": (classics.lasso, {"alpha": [0.3, 2], "lam": [0.5, 0.1], "rho": 0.2, "noise": 0.05}),
    "bayes_spherical": (classics.bayes_perceptron, {"alpha": [0.1, 1, 30]}),
    "bayes_binary": (partial(classics.bayes_perceptron, "binary"), {"alpha": [0.5, 1, 1.24]}),
    "magnet": (printed.magnet, {"h": [-0.1, 0.02, 0.3], "T": column(0.5, 1.5)}),
    "toggle": (printed.toggle, {"a": [1, 4, 0.5, 4], "b": [1, 0.5, 3, 4]}),
    "sk_overlap": (printed.sk_overlap, {"T": [1.5, 0.8, 0.5, 0.1], "h": [0, 0, 0.3, 0.3]}),
    "conjugated": (printed.conjugated, {"T": [0.1, 0.5, 1.5], "h": -0.1}),
    "spiked_matrix": (classics.spiked_matrix, {"lam": [0.3, 1, 8], "S": printed.SPIKES}),
    "state_evolution": (printed.state_evolution, {"lam": [1, 3, 8]}),
}


def call(name):
    model, controls = CASES[name]
    return (model if isinstance(model, sm.Model) else model()), controls


def results(name):
    """The statuses, errors and values of a case, and the derivatives of those values."""
    model, controls = call(name)
    control = next(iter(controls))
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        solve = lambda value: sm.solve(model, **controls | {control: value})
        value = np.asarray(controls[control], float)
        sol, slope = jax.jvp(solve, (value,), (np.ones_like(value),))
    names = [n for n in (*sol.keys(), "free_energy") if n not in model.controls]
    return {
        "status": np.asarray(sol.status).tolist(),
        "error": np.asarray(sol.error).tolist(),
        "values": {n: np.asarray(sol[n]).tolist() for n in names},
        "slopes": {n: np.asarray(slope[n]).tolist() for n in names},
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f'"{name}": {json.dumps(results(name))}' for name in CASES) + "\n}")
