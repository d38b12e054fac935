import math
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from tests.scm import reference
from tests.scm.reference import columns, mp

GENERAL = columns("general")
SIZES = {name: GENERAL[name] for name in ("N", "K", "M")}


def solve(**controls):
    return sm.solve(sm.scm.aggregated(), **controls)


def assert_rows(sol, rows):
    assert sol.converged.all()
    assert_allclose(sol["eps_g"], rows["eps_g"], rtol=0, atol=1e-12)
    for name in ("Q", "R", "r"):
        assert_allclose(sol[name], rows[name], rtol=1e-9)


def test_the_reference_rows_hold():
    assert_rows(solve(alpha=GENERAL["alpha"], **SIZES), GENERAL)


def test_the_slope_of_the_learning_curve_holds_down_to_1e_minus_15():
    slope = jax.grad(lambda alpha: solve(alpha=alpha, **SIZES)["eps_g"].sum())(GENERAL["alpha"])
    known = np.isfinite(GENERAL["deps_dalpha"])
    assert_allclose(slope[known], GENERAL["deps_dalpha"][known], rtol=1e-7)


def test_sizes_and_loads_over_many_decades_agree_with_bisection():
    rng = np.random.default_rng(0)
    N = np.round(10 ** rng.uniform(0, 14, 60))
    M = np.clip(np.round(N ** rng.uniform(-0.2, 1.2, 60)), 1, N)
    K = np.maximum(np.round(10 ** rng.uniform(-3, 15, 60)), 1)
    alpha = 10 ** rng.uniform(-6, 8, 60)
    exact = np.array([reference.aggregated(*point) for point in zip(alpha, N, K, M, strict=True)])
    sol = solve(alpha=alpha, N=N, K=K, M=M)
    assert sol.converged.all()
    assert_allclose(np.stack([sol[n] for n in ("Q", "R", "r", "eps_g")], 1), exact, rtol=1e-9)


@pytest.mark.parametrize(
    ("alpha", "N", "K", "M"), [(3, 1000, 20, 20), (10, 200, 400, 5), (6.3, 500, 4, 16)]
)
def test_the_solution_is_a_saddle_of_eq_15_as_printed(alpha, N, K, M):
    sol = solve(alpha=alpha, N=N, K=K, M=M)
    a, b, R = alpha / (4 * math.pi), alpha * M / 8, float(sol["R"])
    point = [sol["Q"], R, sol["r"], a + b * (1 - R) / R, -b / K, -alpha / 4, -a]
    f = reference.eq15(alpha, N, K, M)
    saddle = reference.stationary(f, point)
    assert_allclose(np.array(saddle, float), np.array(point, float), rtol=1e-10)
    assert_allclose(sol.free_energy, float(f(*saddle)), rtol=1e-13)


def test_the_entropy_completes_the_free_energy():
    sol = solve(alpha=GENERAL["alpha"], **SIZES)
    assert_allclose(sol["alpha"] * sol["eps_g"] - sol["entropy"], sol.free_energy, atol=1e-13)


def test_without_data_the_students_are_random():
    sol = solve(alpha=0, N=100, K=[1, 7], M=20)
    assert_allclose(sol["Q"], [20, 20 / 7], rtol=1e-12)
    assert_allclose(sol["r"], 0.2, rtol=1e-12)
    assert_allclose([sol["R"], sol["entropy"]], 0, atol=1e-14)


def test_infinitely_many_students_are_the_limit_of_many():
    sol = solve(alpha=8, N=1000, K=[1e16, np.inf], M=30)
    for name in ("Q", "R", "r", "eps_g", "eps_g_dropped", "entropy"):
        assert_allclose(sol[name][1], sol[name][0], rtol=1e-12)


def test_in_infinite_dimension_r_leaves_its_plateau_at_the_critical_load():
    alpha = sm.scm.critical_load(10, 10) * np.array([0.999, 1.001, 3])
    sol = solve(alpha=alpha, N=np.inf, K=10, M=10)
    assert sol.status.tolist() == [sm.Status.OK, sm.Status.BOUNDARY, sm.Status.BOUNDARY]
    assert_allclose(sol["r"][0], sol["R"][0] ** 2 / 10, rtol=1e-12)
    assert_allclose(sol["r"][1:], sm.scm.closed_forms.specialized(alpha[1:], 10)["r"], rtol=1e-12)


def sampled_overlaps(sol, rng):
    """Q_ij and R_ij of students drawn from the Gaussian measure of Eq. 40, then normalised."""
    alpha, R = float(sol["alpha"]), float(sol["R"])
    N, K, M = (int(sol[name]) for name in ("N", "K", "M"))
    a, b = alpha / (4 * math.pi), alpha * M / 8
    stiffness = b * (1 - R) / R + a * (np.arange(N) >= M)
    noise = rng.normal(size=(K, N))
    mean = noise.mean(axis=0)
    J = ((noise - mean) / np.sqrt(stiffness) + mean / np.sqrt(stiffness + b)) / np.sqrt(2 * N)
    J[:, :M] += R / M
    J /= np.linalg.norm(J, axis=1, keepdims=True)
    return J @ J.T, J[:, :M]


@pytest.mark.parametrize(
    ("alpha", "N", "K", "M"), [(10, 200, 200, 200), (3, 300, 200, 150), (20, 1500, 200, 150)]
)
def test_the_dropped_term_is_what_eq_11_misses_on_sampled_students(alpha, N, K, M):
    sol = solve(alpha=alpha, N=N, K=K, M=M)
    exact = sm.scm.generalization_error(*sampled_overlaps(sol, np.random.default_rng(0)))
    assert_allclose(exact - sol["eps_g"], sol["eps_g_dropped"], rtol=0.04)


def test_critical_loads_hold():
    rows = columns("general_alpha_c")
    assert_allclose(sm.scm.critical_load(rows["K"], rows["M"]), rows["alpha_c"], rtol=1e-14)
    assert_allclose(sm.scm.critical_load(np.inf, np.inf), 2 * math.pi, rtol=1e-15)


def test_there_is_no_critical_load_for_one_unit_or_an_odd_activation():
    assert np.isposinf(sm.scm.critical_load([1, 5], [5, 1])).all()
    assert sm.scm.critical_load(5, 5, "erf") == sm.scm.critical_load(5, 5, "tanh") == np.inf


def test_eq_17_holds():
    rows = columns("eq17")
    controls = {"alpha": rows["alpha"], "K": rows["K"], "gamma": rows["K"] / rows["N"]}
    assert_rows(sm.solve(sm.scm.realizable(), **controls), rows)


def test_eq_23_holds():
    rows = columns("eq23")
    assert_rows(sm.solve(sm.scm.full_rank(), alpha=rows["alpha"], K=rows["K"]), rows)


def test_eq_30_holds():
    rows = columns("eq30")
    sol = sm.solve(sm.scm.asymptotic(), alpha=rows["alpha"], K=rows["K"])
    for name in ("q", "s", "w", "eps_g"):
        assert_allclose(sol[name], rows[name], rtol=1e-11)


def test_the_free_energy_of_eq_30_is_the_printed_one():
    sol = sm.solve(sm.scm.asymptotic(), alpha=7, K=4)
    q, s, w = (mp.mpf(float(sol[name])) for name in "qsw")
    S = mp.log(1 + q - (1 - w + s) ** 2) + 3 * mp.log(1 - q / 3 - (1 - w - s / 3) ** 2)
    assert_allclose(sol.free_energy, float(7 * (q / 8 - s / 4 + w / 2) - S / 8), rtol=1e-13)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"M": 200}, r"M = 200 is outside its range \[1, N = 100\]: a teacher has at most N"),
        ({"alpha": -1}, r"alpha = -1 is outside its range \[0, inf\]"),
        ({"alpha": np.inf}, "alpha = inf.*finite"),
        ({"K": 0}, r"K = 0 is outside its range \[1, inf\]"),
    ],
)
def test_controls_out_of_range_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        solve(**{"alpha": 1, "N": 100, "K": 10, "M": 10} | change)


def test_eq_17_refuses_a_gamma_without_a_minimum():
    with pytest.raises(ValueError, match=r"gamma = 0.95 is outside its range \[0, 0.9\]"):
        sm.solve(sm.scm.realizable(), alpha=1, K=10, gamma=0.95)


def test_the_critical_load_refuses_less_than_one_unit():
    with pytest.raises(ValueError, match=r"M = 0 is outside its range \[1, inf\]"):
        sm.scm.critical_load(3, [4, 0])


@pytest.mark.parametrize(
    "make", ["aggregated", "realizable", "full_rank", "asymptotic", "site_symmetric", "quenched"]
)
def test_a_model_is_made_once_and_can_be_sent_to_a_worker(make):
    model = getattr(sm.scm, make)()
    assert getattr(sm.scm, make)() is model
    assert model.name == make
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)
