"""Branches and lines of states at an infinite end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from tests.phases.models import bayes_perceptron, diagram, kinds, values

LAWS = {
    "exponential": lambda x: jnp.exp(-x),
    "tanh": lambda x: 1 - jnp.tanh(x),
    "overflowing": lambda x: 2 / (1 + jnp.exp(x)),
    "gaussian": lambda x: jnp.exp(-x - x * x),
    "slow power": lambda x: (1 + x) ** -0.2,
}


def well(law, domain, sign):
    """With u from 1 at x = 0 to 0 at infinity, the well crosses u = 0 at a = b²/4."""

    @sm.model(x=domain)
    def cubic(x, a, b=1.0, length=1.0):
        u = LAWS[law](sign * x / length)
        return sign * (a * u - b * u**2 + u**3)

    return cubic


def test_a_bound_state_runs_out_to_infinity():
    morse = sm.model(x=sm.Min(0))(lambda x, a: jnp.exp(-2 * x) / 2 - a * jnp.exp(-x))
    found = sm.branches(morse, "a", (-1, 2))
    assert kinds(found.transitions) == ["continuous"] * 2
    assert values(found.transitions) == pytest.approx([0, 1], abs=1e-13)
    (branch,) = found.branches
    assert branch.complete and np.all(branch.equilibrium) and np.all(branch.converged)
    assert_allclose(np.exp(-np.asarray(branch["x"])), np.clip(branch["a"], 0, 1), atol=1e-13)


@pytest.mark.parametrize(
    ("law", "domain", "sign"),
    [
        ("tanh", sm.Max(upper=0), -1),
        pytest.param("overflowing", sm.Min(0), 1, marks=pytest.mark.slow),
        pytest.param("gaussian", sm.Max(upper=0), -1, marks=pytest.mark.slow),
        pytest.param("slow power", sm.Min(0), 1, marks=pytest.mark.slow),
    ],
)
def test_a_well_crosses_the_state_at_infinity(law, domain, sign):
    found = sm.branches(well(law, domain, sign), "a", (-0.5, 0.6)).transitions
    assert kinds(found) == ["spinodal", "first_order", "spinodal"]
    assert values(found) == pytest.approx([0, 1 / 4, 1 / 3], abs=1e-11)
    assert found[1].states[1]["x"] == sign * np.inf


@pytest.mark.slow
def test_a_coupled_variable_leaves_by_either_end_of_the_line():
    @sm.model(m=sm.Min(), x=sm.Min())
    def coupled(m, x, a):
        return (m - jnp.tanh(x)) ** 2 + m**2 / 2 - a * m

    found = sm.branches(coupled, "a", (-3, 3)).transitions
    assert values(found) == pytest.approx([-1, 1], abs=1e-11)
    assert [transition.states[0]["x"] for transition in found] == [-np.inf, np.inf]


@sm.model(q=sm.Min(0, 1), r=sm.Max(0))
def conjugate(q, r, a, c=1.0):
    """The maximum over r leaves d ln d + c a √d at d = 1 - q, which first is 0 at c a = 2/e."""
    return (1 - r) * (1 - q) - jnp.exp(-r) + c * a * jnp.sqrt(1 - q)


def test_a_state_crosses_one_whose_conjugate_is_infinite():
    crossing, spinodal = diagram(conjugate, "a", (0.5, 1.5)).transitions
    assert values([crossing, spinodal]) == pytest.approx([2 / np.e, 4 / np.e**1.5], abs=1e-10)
    perfect = crossing.states[1]
    assert (perfect["q"], perfect["r"], perfect.status) == (1, np.inf, sm.Status.BOUNDARY)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
@pytest.mark.parametrize("end", [0, 1])
def test_a_state_that_drags_its_conjugate_reaches_its_end_continuously(end):
    @sm.model(q=sm.Min(0, 1), r=sm.Max(0))
    def dragging(q, r, a):  # the maximum over r leaves (a - 2) √d + 2d
        d = 1 - q if end else q
        return (1 - r) * d - 1 / (1 + r) + a * jnp.sqrt(d)

    (found,) = sm.branches(dragging, "a", (1, 3)).transitions
    assert (found.kind, found.converged) == ("continuous", end == 0)
    assert abs(found.value - 2) <= found.error < 1e-5
    assert (found.states[0]["q"], found.states[0]["r"]) == (end, np.inf)


@pytest.mark.slow
def test_a_crossing_with_an_infinite_conjugate_is_followed_to_other_controls():
    crossing = diagram(conjugate, "a", (0.5, 1.5)).transitions[0]
    assert_allclose(crossing.at(c=[0.5, 2]), [4 / np.e, 1 / np.e], rtol=1e-10)
    assert_allclose(jax.grad(lambda c: crossing.at(c=c))(1.0), -2 / np.e, rtol=1e-9)


@pytest.mark.slow
def test_a_transition_is_not_followed_to_where_its_horizon_is_too_near():
    model = well("exponential", sm.Min(0), 1)
    spinodal = sm.branches(model, "a", (-0.5, 0.6)).transitions[0]
    assert_allclose(spinodal.at(length=[2, 20]), [0, np.nan], atol=1e-13)


@pytest.mark.slow
def test_lines_at_infinity_do_not_depend_on_the_rate_of_decay():
    plane = sm.phase_diagram(well("tanh", sm.Min(0), 1), {"a": (-0.3, 0.6), "length": (0.1, 3)})
    lines = sorted(plane.lines, key=lambda line: line["a"][0])
    assert kinds(lines) == ["spinodal", "first_order", "spinodal"]
    for line, a in zip(lines, [0, 1 / 4, 1 / 3], strict=True):
        assert_allclose(line["a"], a, atol=1e-10)
        assert_array_equal(np.sort(line["length"])[[0, -1]], [0.1, 3])


@pytest.mark.slow
def test_the_binary_perceptron_has_its_published_transitions():
    found = sm.branches(bayes_perceptron, "alpha", (0.5, 2))
    assert kinds(found.transitions) == ["first_order", "spinodal"]
    assert values(found.transitions) == pytest.approx([1.24468398985, 1.49263181823], abs=1e-10)
    assert all(transition.converged for transition in found.transitions)
    assert all(branch.complete for branch in found.branches)
