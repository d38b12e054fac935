import math
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from statmech_jax.reproduce.committee_transition import RELU_OR_ERF, relu_or_erf
from statmech_jax.scm import replica
from tests.scm import reference
from tests.scm.reference import KERNELS, columns

RESULTS = ("R", "q", "eps_g", "eps_t", "replicon")


# Compiling takes longer than all the tests, so one model serves both activations.
MODEL = replica.build(RELU_OR_ERF)


def solve(activation="relu", **controls):
    return sm.solve(MODEL, erf=activation == "erf", **controls)


def assert_rows(sol, rows, names):
    assert np.all(sol.converged)
    for name in names:
        assert_allclose(sol[name], rows[name], rtol=0, atol=1e-9, err_msg=name)
    assert_allclose(sol.free_energy, rows["f"], rtol=1e-9)


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_the_equilibria_of_infinitely_many_units_hold(activation):
    rows = columns("quenched", activation=activation, kind="specialised equilibrium")
    assert_rows(solve(activation, alpha=rows["alpha"], beta=rows["beta"], K=np.inf), rows, RESULTS)


@pytest.mark.parametrize("beta", [1e-12, 1, 10])
def test_relu_specialises_continuously(beta):
    row = columns("quenched", activation="relu", beta=beta, R=0)
    (transition,) = sm.branches(MODEL, "alpha", (1, 14), beta=beta, K=np.inf).transitions
    assert transition.kind == "continuous"
    assert_allclose(transition.value, 2 * math.pi + beta * (math.pi / 2 - 1), rtol=1e-9)
    assert_rows(transition.states[0], row, RESULTS)


@pytest.mark.parametrize("beta", [1e-12, 1, 10])
def test_erf_specialises_by_a_jump_after_a_spinodal(beta):
    found = sm.branches(MODEL, "alpha", (20, 120), beta=beta, K=np.inf, erf=1).transitions
    assert [transition.kind for transition in found] == ["spinodal", "first_order"]
    kinds = ("spinodal of the specialised phase", "crossing with R=q=0")
    for transition, kind in zip(found, kinds, strict=True):
        row = columns("quenched", beta=beta, kind=kind)
        assert_rows(transition.states[-1], row, RESULTS)
        assert_allclose(transition.value, row["alpha"], rtol=1e-9)


@pytest.mark.parametrize(("activation", "beta"), [("relu", 30), ("erf", 1), ("erf", 3000)])
def test_the_equilibrium_is_the_min_max_over_a_grid(activation, beta):
    h = np.vectorize(lambda c: float(KERNELS[activation](c)))
    slope = {"relu": 1 / 4, "erf": 1 / math.pi}[activation]
    c = np.cos(np.linspace(math.pi / 2, 0, 2000))
    n = partial(np.interp, xp=c, fp=h(c) - h(0) - slope * c)
    R = np.tanh(np.linspace(0, 6, 300))[:, None]
    q = 1 - (1 - R**2) * np.exp(-(np.linspace(0, 2.5, 200) ** 2))
    v, D = n(1) - n(q), n(1) + n(q) - 2 * n(R)
    energy = (np.log1p(beta * v) / beta + D / (1 + beta * v)) / 2
    entropy = (np.log(1 - q) + (q - R**2) / (1 - q)) / 2
    alpha = np.linspace(0.3, 1.5, 40) * (1 / n(1) + beta)
    exact = [(load * energy - entropy).max(axis=1).min() for load in alpha]
    assert_allclose(
        solve(activation, alpha=alpha, beta=beta, K=np.inf).free_energy, exact, atol=2e-4
    )


def test_low_temperatures_converge():
    sol = solve(alpha=np.geomspace(1e2, 1e9, 15)[:, None], beta=1e4, K=[1, 2, 10, np.inf])
    assert sol.converged.all()


def test_the_equilibria_at_finite_K_hold():
    rows = columns("quenched_finite_K")
    sol = solve(alpha=rows["alpha"], beta=rows["beta"], K=rows["K"])
    assert_rows(sol, rows, ("R", "S", "C", "q", "p", "eps_g"))
    assert np.isnan(sol["replicon"]).all()


def test_results_are_saddles_of_the_printed_free_energy():
    points = [(0.3, 2, 2), (4, 30, 3), (40, 10, 7), (900, 1000, 50), (2000, 0.01, 1e5)]
    alpha, beta, K = np.transpose(points)
    sol = solve(alpha=alpha, beta=beta, K=K)
    assert sol.converged.all()
    for i, controls in enumerate(points):
        f, found = reference.quenched(KERNELS["relu"], *controls), [sol[n][i] for n in "RSCqp"]
        exact = reference.stationary(f, found)
        assert_allclose(
            [*found, sol.free_energy[i]], np.array([*exact, f(*exact)], float), rtol=1e-8
        )


@pytest.mark.parametrize("beta", [0, 1e-12])
def test_at_high_temperature_it_is_the_annealed_model(beta):
    controls = {"alpha": np.array([[0.5], [6], [7], [300]]), "K": [1, 2, 10, 1e12, np.inf]}
    sol, annealed = solve(beta=beta, **controls), sm.solve(relu_or_erf(), **controls)
    assert sol.converged.all()
    for name in ("R", "S", "C", "eps_g", "free_energy"):
        assert_allclose(sol[name], annealed[name], rtol=0, atol=1e-10)
    assert_allclose(sol["eps_t"], sol["eps_g"], rtol=1e-10)


def test_on_the_plateau_the_replicas_are_independent():
    sol = solve(alpha=5, beta=3, K=np.inf)
    n = 1 / 4 - 1 / (2 * math.pi)
    b = 1 + 3 * n
    assert sol.converged
    assert_allclose([sol["R"], sol["q"]], 0, atol=1e-14)
    assert_allclose([sol["eps_g"], sol["eps_t"]], [n, n * (1 / b + 1 / b**2) / 2], rtol=1e-13)
    assert_allclose(sol["replicon"], 1 - 15 * n / (2 * math.pi * b**2), rtol=1e-13)


def test_the_training_error_is_the_slope_of_the_free_energy_in_beta():
    # At a fixed number of examples, alpha/beta.
    beta = 4 + np.array([-1e-4, 0, 1e-4])
    sol = solve(alpha=3 * beta, beta=beta, K=6)
    assert_allclose(
        (sol.free_energy[2] - sol.free_energy[0]) / 2e-4, 3 * sol["eps_t"][1], rtol=1e-7
    )


def test_an_infinite_beta_is_refused_with_the_way_to_zero_temperature():
    with pytest.raises(ValueError, match=r"beta = inf.*raise them together"):
        solve(alpha=1, beta=np.inf, K=3)
