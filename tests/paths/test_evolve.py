"""Paths, their errors and their statuses, against closed forms and SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import statmech_jax as sm
from tests.paths.models import TIMES, assert_covered, growth, logistic

OK, INEXACT, FAILED, INVALID = (sm.Status[n] for n in ("OK", "INEXACT", "FAILED", "INVALID"))


def test_a_grid_of_controls_and_initial_values_has_the_times_last():
    r, x0 = np.array([0.3, 1, 4]), np.array([[0.01], [2.0]])
    path = sm.evolve(growth, TIMES, {"x": x0}, r=r)
    exact = logistic(TIMES, x0[..., None], r[:, None])
    assert path["x"].shape == path["t"].shape == path["r"].shape == (2, 3, 8)
    assert path.converged.all()
    np.testing.assert_allclose(path["square"], exact**2, rtol=1e-9)
    assert_covered(path, "x", exact)


def test_the_initial_value_holds_at_time_zero_and_one_time_has_no_axis():
    path = sm.evolve(growth, 3, {"x": 0.01}, r=1)
    assert path["x"].shape == () and abs(path["x"] - logistic(3, 0.01, 1)) < 1e-10
    assert sm.evolve(growth, [0, 0], {"x": 0.01}, r=1)["x"].tolist() == [0.01, 0.01]


@pytest.mark.parametrize("x0", [1e-10, 1e-40, 1e-200])
def test_a_tiny_seed_takes_off_at_the_right_time(x0):
    t = -np.log(x0) + np.linspace(-3, 3, 7)
    path = sm.evolve(growth, t, {"x": x0}, r=1)
    assert path.converged.all()
    assert_covered(path, "x", logistic(t, x0, 1))


def test_a_decay_keeps_its_digits():
    path = sm.evolve(growth, TIMES, {"x": 1}, r=-4, k=0)
    np.testing.assert_allclose(path["x"], np.exp(-4 * TIMES), rtol=1e-4)


def test_a_path_that_ends_is_failed_from_there_on_and_spoils_no_other():
    t = TIMES + 0.5
    # One settles, one blows up, one reaches x = 0 at t = 5, and one has a control out of range.
    controls = {"r": [1, -1, 0, 1], "k": [1, 1, 1, -1], "c": [0, 0, -0.2, 0]}
    with pytest.warns(sm.ConvergenceWarning, match="10 of 32 points are FAILED"):
        path = sm.evolve(growth, t, {"x": [0.1, 1.01, 1, 1]}, **controls)
    ended = [OK] * 3 + [FAILED] * 5
    assert path.status.tolist() == [[OK] * 8, ended, ended, [INVALID] * 8]
    assert (np.isnan(path["square"]) == ~path.converged).all()
    assert_covered(path, "x", np.array([logistic(t, 0.1, 1), logistic(t, 1.01, -1), 1 - t / 5, t]))


def test_a_path_that_runs_out_of_steps_is_failed():
    options = sm.Options(max_steps=10)
    with pytest.warns(sm.ConvergenceWarning, match="max_steps"):
        path = sm.evolve(growth, TIMES, {"x": 0.01}, r=1, options=options)
    assert path.status[0] == OK and path.status[-1] == FAILED


@sm.dynamics(x=sm.Unknown(), y=sm.Unknown())
def saddle(x, y):
    """x leaves 1 for 2, and y follows it stiffly."""
    return {"x": (x - 1) * (1 - (x - 1) ** 2), "y": 1e6 * (x - y)}


def leaving(t, x0):
    return 1 + 1 / np.sqrt(1 + (1 / (x0 - 1) ** 2 - 1) * np.exp(-2 * t))


def test_long_implicit_steps_do_not_settle_on_an_unstable_state():
    path = sm.evolve(saddle, [0, 1e12], {"x": 1 + 1e-11, "y": 0})
    assert path.converged.all() and abs(path["x"][-1] - 2) < 1e-12


def test_the_error_grows_on_leaving_a_plateau():
    t, x0 = np.linspace(0, 42, 8), 1 + 1e-10
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        path = sm.evolve(saddle, t, {"x": x0, "y": 0})
    assert path.status[1] == OK and path.status[4] == INEXACT
    assert_covered(path, "x", leaving(t, x0))


def test_a_path_whose_fate_rounding_decides_stays_inexact():
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        path = sm.evolve(saddle, [0, 1e3], {"x": 1 + 1e-15, "y": 0})
    assert path.error[-1] == np.inf


def test_a_path_exactly_on_an_unstable_state_stays_there():
    path = sm.evolve(saddle, [0, 1e9], {"x": 1, "y": 1})
    assert path.converged.all() and path["x"][-1] == 1


@pytest.mark.slow
def test_robertsons_reactions_over_seventeen_decades():
    def rates(_, y):
        slow, middle, fast = 0.04 * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [middle - slow, slow - middle - fast, fast]

    model = sm.dynamics(y=sm.Unknown(0, shape=3))(lambda y: {"y": jnp.array(rates(0, y))})
    t = np.geomspace(1e-6, 1e11, 35)
    exact = solve_ivp(rates, (0, t[-1]), [1, 0, 0], "Radau", t, rtol=1e-12, atol=1e-22).y.T
    path = sm.evolve(model, t, {"y": [1, 0, 0]})
    assert path.converged.all()
    assert_covered(path, "y", exact)


def test_rates_may_jump_in_time():
    pushed = sm.dynamics(x=sm.Unknown())(lambda x, t, on: {"x": jnp.where(t > on, 1.0, 0.0) - x})
    on = np.random.default_rng(0).uniform(0, 14, (60, 1))
    path = sm.evolve(pushed, TIMES, {"x": 1}, on=on[:, 0])
    assert path.converged.all()
    assert_covered(path, "x", np.exp(-TIMES) + np.where(on < TIMES, -np.expm1(on - TIMES), 0))


def test_equations_relax_and_a_coarse_rule_is_inexact():
    def relaxing(rule):
        new = lambda q, s: {"q": sm.expect(lambda z: jnp.cos(s * z), rule=rule)}
        return sm.equations(q=sm.Unknown())(new)

    s = np.array([[0.1], [3.0]])
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        path = sm.evolve(relaxing(sm.GaussHermite(8)), TIMES, {"q": 0}, s=s[:, 0])
    assert path.converged[0].all() and (path.status[1, 1:] == INEXACT).all()
    assert_covered(path, "q", np.exp(-(s**2) / 2) * -np.expm1(-TIMES))


@pytest.mark.slow
def test_a_variance_may_vanish_inside_an_average():
    @sm.equations(q=sm.Unknown(0, 1))
    def glass(q, T):
        return {"q": sm.expect(lambda z: jnp.tanh(z / T) ** 2, var=q)}

    path = sm.evolve(glass, 1e5, {"q": 0.5}, T=[0.5, 1.5])
    assert path.converged.all()
    np.testing.assert_allclose(path["q"], sm.solve(glass, T=[0.5, 1.5])["q"], atol=1e-10)


def test_a_matrix_ends_where_it_stops_being_positive():
    A = np.array([[1.0, 0.5], [0.5, 0.2]])
    model = sm.dynamics(Q=sm.Unknown(0, matrix=2))(lambda Q: {"Q": -A / 10})
    with pytest.warns(sm.ConvergenceWarning, match="FAILED"):
        path = sm.evolve(model, TIMES, {"Q": 1})
    assert (path.converged == (10 / np.linalg.eigvalsh(A)[-1] > TIMES)).all()
    assert_covered(path, "Q", np.eye(2) - TIMES[:, None, None] * A / 10)


def test_until_finds_the_first_time_of_a_value():
    r = np.array([0.01, 0.5, 3])
    with pytest.warns(sm.ConvergenceWarning, match="did not take its value"):
        found = sm.evolve(growth, 100, {"x": 0.01}, r=r, until={"square": [[0.25], [1e-4]]})
    assert found.status.tolist() == [[FAILED, OK, OK], [OK] * 3]
    assert_covered(found, "t", np.array([np.log(99) / r, 0 * r]))
    np.testing.assert_allclose(found["x"][0, 1:], 0.5, rtol=1e-12)


@pytest.mark.slow
def test_until_sees_a_value_that_is_barely_reached():
    model = sm.dynamics(x=sm.Unknown())(lambda x: {"x": 1.0, "wave": jnp.sin(x)})
    level = 1 - np.geomspace(1e-6, 0.1, 8)
    found = sm.evolve(model, 1000, {"x": 0}, until={"wave": level})
    np.testing.assert_allclose(found["t"], np.arcsin(level), rtol=1e-8)


def test_the_fixed_points_of_rates_are_its_states():
    assert abs(sm.solve(growth, r=1e-9, k=0.5)["x"] - 2) < 1e-10
    model = sm.dynamics(x=sm.Unknown())(lambda x, r: {"x": r * x - x**3})
    found = sm.states(model, r=-1.0)
    assert [state.stable for state in found] == [True] and abs(found[0]["x"]) < 1e-10
    (onset,) = sm.branches(model, "r", (-1, 2)).transitions
    assert onset.kind == "continuous" and abs(onset.value) < 1e-9
