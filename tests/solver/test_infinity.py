"""States at an infinite end, which no bound of the search may reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax import Status
from statmech_jax.special import log2cosh
from tests.phases.models import bayes_perceptron


def overflowing(x):
    return 2 / (1 + jnp.exp(x))


def cancelling(x):
    return (log2cosh(x) - x) / np.log(2)


@pytest.mark.parametrize(
    ("law", "domain", "sign", "end"),
    [(overflowing, sm.Min(0), 1, np.inf), (cancelling, sm.Max(upper=0), -1, -np.inf)],
)
def test_a_plateau_whose_slope_is_lost_beats_a_metastable_well(law, domain, sign, end):
    @sm.model(x=domain)
    def well(x, a):
        u = law(sign * x)
        return sign * (1 + a * u - u**2 + u**3)

    sol = sm.solve(well, a=[0.2, 0.3, 2])  # the well is deeper below a = 1/4, and ends at 1/3
    assert_array_equal(sol.status, [Status.OK, Status.BOUNDARY, Status.BOUNDARY])
    assert_allclose(law(sign * sol["x"][0]), (1 + np.sqrt(0.4)) / 3, rtol=1e-12)
    assert_array_equal(sol["x"][1:], end)
    assert_allclose(sol.free_energy[1:], sign, rtol=1e-13)


def test_a_minimum_that_is_flat_to_rounding_is_no_plateau():
    flat = sm.model(x=sm.Min(0))(lambda x, a: a * jnp.polyval(np.poly([1.0] * 10), x))
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        sol = sm.solve(flat, a=[1e-20, 1])
    assert_allclose(sol["x"], 1, atol=0.2)


@sm.model(q=sm.Min(0, 1), r=sm.Max(0))
def conjugate(q, r, end=1.0, offset=0.0, log=0.0, tanh=0.0, power=0.0, finite=0.0):
    """q is pressed against `end`, and r follows the gap by the law that has a weight."""
    gap = abs(end - q)
    inner = log * (-r * (gap + offset) - jnp.exp(-r)) + tanh * (r * (1 - gap) - log2cosh(r))
    inner += power * (-r * gap - 1 / (1 + r)) - finite * (r - 2 - jnp.sqrt(gap)) ** 2
    return inner + 3 * jnp.sqrt(gap)


@pytest.mark.parametrize("law", ["log", "tanh", "power"])
def test_a_conjugate_variable_is_dragged_to_infinity(law):
    sol = sm.solve(conjugate, end=[0, 1], **{law: 1})
    assert_array_equal(sol.status, Status.BOUNDARY)
    assert_array_equal([sol["q"], sol["r"]], [[0, 1], [np.inf, np.inf]])
    assert_allclose(sol.free_energy, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("controls", "r"),
    [({"finite": 1}, 2), ({"log": 1, "end": 0, "offset": 1e-12}, 12 * np.log(10))],
)
def test_a_variable_that_follows_another_to_a_finite_limit_has_that_limit(controls, r):
    sol = sm.solve(conjugate, **controls)
    assert sol.status == Status.BOUNDARY
    assert_allclose(sol["r"], r, rtol=1e-10)


def test_a_conjugate_variable_that_turns_the_force_round_stays_finite():
    @sm.model(m=sm.Min(-1, 1), mh=sm.Max())
    def magnet(m, mh, T):
        return -(m**2) / 2 - 0.1 * m + m * mh - T * log2cosh(mh / T)

    sol = sm.solve(magnet, T=np.linspace(0.08, 0.1, 60), options=sm.Options(starts=16))
    assert_allclose(sol["mh"], sol["m"] + 0.1, rtol=1e-10)


@pytest.mark.slow
def test_a_compiled_solve_finds_the_same_states_at_infinity():
    sol = jax.jit(lambda log: sm.solve(conjugate, log=log, tanh=1 - log))(jnp.array([0.0, 1.0]))
    assert_array_equal(sol.status, Status.BOUNDARY)
    assert_array_equal(sol["r"], np.inf)
    assert_allclose(sol.free_energy, 0, atol=1e-12)


@pytest.mark.slow
def test_the_binary_perceptron_generalises_perfectly_above_its_transition():
    sol = sm.solve(bayes_perceptron, alpha=[1.2446839, 1.2446841, 1.25, 1.4, 2, 10])
    assert_array_equal(sol.status, [Status.OK] + [Status.BOUNDARY] * 5)
    assert_array_equal(sol["q"][1:], 1)
    assert_array_equal(sol["r"][1:], np.inf)
    assert_allclose(sol.free_energy[1:], 0, atol=1e-12)


def test_a_tiny_penalty_keeps_a_saturating_state_finite():
    model = sm.model(x=sm.Min(0))(lambda x, penalty: 1 - jnp.tanh(x) + penalty * x**2 / 2)
    with pytest.warns(sm.ConvergenceWarning):
        sol = sm.solve(model, penalty=1e-14)
    assert abs(sol["x"] - 15.44268) < sol.error < 0.1


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
@pytest.mark.parametrize("power", [2, 3])
def test_a_flat_bottom_between_two_walls_is_no_plateau(power):
    model = sm.model(x=sm.Min())(lambda x, a, c: jnp.maximum(abs(x - c) - a, 0) ** power)
    a, c = np.meshgrid([10, 45, 1e4], [0, 50])
    solution = sm.solve(model, a=a, c=c)
    assert (solution.status[0] == sm.Status.CRITICAL).all()
    assert (abs(solution["x"] - c) <= a + solution.error)[solution.converged].all()


def test_a_step_over_a_well_into_an_underflow_is_taken_back():
    model, a = sm.model(x=sm.Min())(lambda x, a: -jnp.exp(-((x - a) ** 2))), np.array([3, 8, 20])
    assert_allclose(sm.solve(model, a=a, options=sm.Options(initial={"x": -1e4}))["x"], a)
    assert [float(state["x"]) for state in sm.states(model, a=8)] == pytest.approx([8])
