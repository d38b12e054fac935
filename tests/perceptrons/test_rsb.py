import jax
import numpy as np
import pytest

import statmech_jax as sm
from statmech_jax.perceptrons import correlated, machine, rsb
from tests.perceptrons.reference import ROWS, columns


@pytest.mark.parametrize(
    "row",
    [row for row in ROWS["tree_1rsb"] if "not the minimum" not in row["kind"]],
    ids=lambda row: f"{row['decoder']}-{row['K']}",
)
def test_the_machines_hold(row):
    found = machine(row["K"], row["decoder"], rsb=1)
    assert found["alpha_c"] == pytest.approx(row["alpha"], rel=1e-6)
    assert [found["w"], found["q0"]] == pytest.approx([row["w"], row["q0"]], rel=1e-3)


@pytest.mark.parametrize("K", [3, 5])
def test_for_parity_from_three_units_on_the_minimum_has_q0_zero(K):
    free = sm.solve(rsb._pivoted, **rsb._roles(np.arange(K + 1) % 2 == 0))
    assert free["q0"] < 1e-3
    assert free["alpha_c"] == pytest.approx(machine(K, "parity", rsb=1)["alpha_c"], rel=1e-5)


def test_reversing_every_output_keeps_the_capacity():
    one, other = machine(5, [0, 2, 3], rsb=1), machine(5, [2, 3, 5], rsb=1)
    assert other["alpha_c"] == pytest.approx(one["alpha_c"], rel=1e-5)
    assert other["c1"] == pytest.approx(-one["c1"], abs=1e-5)
    assert one["alpha_c"] < machine(5, [0, 2, 3])["alpha_c"]


def test_a_convex_problem_keeps_gardners_capacity():
    assert machine(4, "and", rsb=1)["alpha_c"] == pytest.approx(0.5)


def test_the_grid_of_cells_gives_the_committees_value():
    costs = np.array([0, 0, 1e30, 1e30])
    alpha = jax.jit(lambda w, q0, costs: rsb._gridded(3)(w, q0, costs)[0])(21.227, 0.6396, costs)
    assert alpha == pytest.approx(3.145842, rel=1e-5)


def test_the_energy_holds_at_the_ground_states():
    names = ("g", "K", "alpha", "mu", "x", "w", "q0")
    g, K, alpha, mu, x, w, q0 = columns("correlated_1rsb", *names)
    point = {"y": 0.5 / x, "w": w, "q0": q0, "alpha": alpha * K / 2, "mu2": mu}
    found = jax.jit(jax.vmap(lambda point: correlated(2, rsb=1)(**point)[1]["g"]))(point)
    np.testing.assert_allclose(found, g, rtol=1e-6)


@pytest.mark.slow
def test_the_ground_states_hold():
    names = ("K", "alpha", "mu", "g", "c1", "x", "w", "q0")
    K, alpha, mu, g, c1, *state = columns("correlated_1rsb", *names)
    # Two free perceptrons have half as many patterns per weight as one.
    found = sm.solve(correlated(2, rsb=1), alpha=alpha * K / 2, mu2=mu)
    np.testing.assert_allclose(found["g"], g, rtol=1e-6)
    np.testing.assert_allclose(found["c1"], c1, atol=1e-5)
    np.testing.assert_allclose([found["x"], found["w"], found["q0"]], state, rtol=1e-3)


@pytest.mark.slow
def test_the_ground_state_leaves_its_least_energy_at_the_machines_capacity():
    alpha = 4.034236 * np.array([0.5, 0.999, 1.001])
    found = sm.solve(correlated(2, rsb=1), alpha=alpha, mu2=2.0)
    np.testing.assert_array_equal(np.isinf(found["x"]), [True, True, False])
    np.testing.assert_array_equal(found["g"] > -2 * alpha, [False, False, True])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"K": 4}, r"range \[1, 3\]"), ({"K": 2, "rule": sm.Sobol(64)}, "leave it out")],
)
def test_what_one_step_cannot_do_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        correlated(**arguments, rsb=1)
