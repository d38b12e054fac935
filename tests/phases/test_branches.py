"""`sm.branches` on models that a user might write, and on calls that a user might get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statmech_jax as sm
from statmech_jax.classics import curie_weiss
from tests.phases.models import (
    THREE_WELLS,
    blume_capel,
    clamped,
    diagram,
    kinds,
    landau,
    potts_simplex,
    values,
    van_der_waals,
)


def spinodal_field(T):
    m = np.sqrt(1 - T)
    return m - T * np.arctanh(m)


@pytest.mark.parametrize("h", [1e-2, 1e-9])
def test_a_crossover_is_no_transition_however_sharp(h):
    (found,) = diagram(curie_weiss(), "T", (0.2, 2), h=h).transitions
    assert found.kind == "spinodal"
    assert found.states[0]["m"] < 0
    assert spinodal_field(found.value) == pytest.approx(h, rel=1e-6)


def test_just_above_a_critical_point_nothing_is_found():
    assert diagram(curie_weiss(), "h", (-1, 1), T=1 + 1e-6).transitions == []


def test_just_below_a_critical_point_a_window_of_1e_9_is_found():
    found = diagram(curie_weiss(), "h", (-1, 1), T=1 - 1e-6).transitions
    assert kinds(found) == ["spinodal", "first_order", "spinodal"]
    assert values(found) == pytest.approx(
        np.array([-1, 0, 1]) * spinodal_field(1 - 1e-6), abs=1e-15
    )


def test_a_path_through_a_critical_point_has_a_continuous_transition():
    (found,) = diagram(curie_weiss(), "h", (-1, 1), T=1.0).transitions
    assert (found.kind, found.value) == ("continuous", pytest.approx(0, abs=1e-14))


def test_a_window_narrower_than_rounding_is_marked():
    with pytest.warns(sm.ConvergenceWarning, match="narrower than rounding"):
        (found,) = sm.branches(curie_weiss(), "h", (-1, 1), T=1 - 1e-12).transitions
    assert (found.kind, found.converged) == ("first_order", False)


def test_a_state_too_close_to_its_end_to_resolve_makes_no_transition():
    found = diagram(curie_weiss(), "h", (-2, 2), T=0.02).transitions
    assert values(found) == pytest.approx(np.array([-1, 0, 1]) * spinodal_field(0.02), abs=1e-12)


@pytest.mark.parametrize(
    ("control", "limits", "controls", "kind", "value"),
    [("T", (0.5, 1), {}, "continuous", 1), ("h", (0, 0.1), {"T": 0.5}, "first_order", 0)],
)
def test_a_transition_on_a_limit_is_found(control, limits, controls, kind, value):
    (found,) = diagram(curie_weiss(), control, limits, **controls).transitions
    assert (found.kind, found.value) == (kind, pytest.approx(value, abs=1e-13))


def test_an_unstable_branch_is_found_though_it_meets_no_other():
    ordered, symmetric = diagram(curie_weiss(), "T", (0.2, 0.8)).branches
    assert np.all(ordered.equilibrium) and not np.any(symmetric.stable)
    np.testing.assert_allclose(symmetric["m"], 0, atol=1e-14)


def test_maxwells_construction_for_van_der_waals():
    found = diagram(van_der_waals, "P", (0.1, 2), T=0.9).transitions
    assert kinds(found) == ["spinodal", "first_order", "spinodal"]
    gas, liquid = (float(state["v"]) for state in found[1].states)
    area = 2.4 * np.log((3 * gas - 1) / (3 * liquid - 1)) + 3 / gas - 3 / liquid
    assert found[1].value == pytest.approx(area / (gas - liquid), rel=1e-12)
    assert found[1].value == pytest.approx(0.646998, abs=1e-6)
    assert found[1].jump["density"] == pytest.approx(1 / liquid - 1 / gas)


@pytest.mark.parametrize(
    ("T", "expected"),
    [
        (0.5, ["continuous"]),
        (1 / 3, ["continuous"]),
        (0.2, ["spinodal", "first_order", "spinodal"]),
    ],
)
def test_blume_capel_changes_its_order_at_the_tricritical_point(T, expected):
    found = diagram(blume_capel, "D", (0, 0.6), T=T).transitions
    assert kinds(found) == expected
    assert found[0].value == pytest.approx(T * np.log(2 / T - 2), abs=1e-13)


def test_a_crossing_of_two_metastable_states_is_no_transition():
    found = diagram(landau, "h", (-0.3, 0.3), a=1.1, **THREE_WELLS).transitions
    assert kinds(found) == ["first_order"] * 2
    assert found[0].value == pytest.approx(-found[1].value) != 0


@pytest.mark.parametrize("seed", range(2))
def test_the_equilibrium_is_that_of_solve_for_random_coefficients(seed):
    random = np.random.default_rng(seed)
    controls = dict(zip("bhcg", random.uniform([-1, -0.2, -2, -1], [1, 0.2, 1, 4]), strict=True))
    found = sm.branches(landau, "a", (-1, 2), e=1.0, **controls)
    covered = []
    for branch in found.branches:
        solved = sm.solve(landau, a=branch["a"], e=1.0, **controls)
        same = np.abs(np.asarray(solved["x"]) - np.asarray(branch["x"])).max(axis=1) < 1e-6
        regular = np.asarray(branch.status) == sm.Status.OK
        np.testing.assert_array_equal(np.asarray(branch.equilibrium)[regular], same[regular])
        covered += np.asarray(branch["a"])[same].tolist()
    assert np.diff([-1, *sorted(covered), 2]).max() < 0.1


def test_a_continuous_symmetry_has_one_transition_and_one_ordered_branch():
    found = sm.branches(landau, "t", (0.2, 2), a=-1.0, b=-1.0, g=2.0)  # (t - 1)|x|² + |x|⁴
    assert (kinds(found.transitions), values(found.transitions)) == (
        ["continuous"],
        [pytest.approx(1)],
    )
    ordered, _ = found.branches
    np.testing.assert_allclose(
        np.square(ordered["x"]).sum(1), (1 - np.asarray(ordered["t"])) / 2, atol=1e-12
    )


def test_dependent_bounds_and_three_equivalent_states():
    found = diagram(potts_simplex, "T", (0.2, 0.5)).transitions
    assert kinds(found) == ["spinodal", "first_order", "spinodal"]
    assert values(found) == pytest.approx([1 / 3, 1 / (4 * np.log(2)), 0.364213333615], abs=1e-12)
    ordered = found[1].states[0]
    assert (float(ordered["p"]), float(ordered["q"])) == pytest.approx((2 / 3, 1 / 6), abs=1e-12)


def test_a_state_leaves_one_end_and_reaches_the_other():
    found = diagram(clamped, "a", (-1, 2))
    assert kinds(found.transitions) == ["continuous"] * 2
    assert values(found.transitions) == pytest.approx([0, 1], abs=1e-12)
    (branch,) = found.branches
    np.testing.assert_allclose(branch["x"], np.clip(branch["a"], 0, 1), atol=1e-12)


@pytest.mark.parametrize(("b", "expected"), [(-1.0, [-1, -0.5, 0]), (0.0, [0])])
def test_a_state_jumps_from_end_to_end(b, expected):
    found = diagram(clamped, "a", (-2, 1), b=b).transitions
    assert values(found) == pytest.approx(expected, abs=1e-12)
    crossing = found[len(found) // 2]
    assert (crossing.kind, crossing.jump["x"]) == ("first_order", 1)


def test_a_state_comes_in_from_infinity():
    found = diagram(clamped, "c", (-1, 0.7), a=0.5)
    assert kinds(found.transitions) == ["continuous"]
    assert found.transitions[0].value == pytest.approx(0, abs=1e-12)
    (branch,) = found.branches
    np.testing.assert_allclose(
        1 / (1 + np.asarray(branch["w"])), np.maximum(branch["c"], 0), atol=1e-12
    )


def test_a_branch_that_runs_away_is_marked_and_warned_about():
    with pytest.warns(sm.ConvergenceWarning, match=r"could not be followed.*UNBOUNDED"):
        found = sm.branches(van_der_waals, "P", (-1, 1), T=1.5)
    *finite, limiting = found.branches
    assert [branch.complete for branch in finite if np.any(branch.stable)] == [False]
    assert (limiting["P"] <= 0).all() and (limiting.free_energy == -np.inf).all()
    assert found.transitions == []


def test_where_looks_among_the_states_that_are_asked_for():
    found = diagram(curie_weiss(), "h", (-1, 1), T=0.5)
    for m, counts in ((0.99, [1, 1, 1]), (0.8, [0, 1, 1]), (0.5, [0, 0, 1])):
        levels = [found.where("m", m, among=among) for among in ("equilibrium", "stable", "all")]
        assert list(map(len, levels)) == counts
        assert levels[2][0].value == pytest.approx(0.5 * np.arctanh(m) - m, abs=1e-13)


def test_where_finds_two_close_zeros_about_an_extremum():
    # Above T = 1 the free energy is -T ln 2 - h²/2(T - 1) to leading order.
    found = diagram(curie_weiss(), "h", (-1, 0.7), T=2.0).where(
        "free_energy", -2 * np.log(2) - 5e-9
    )
    assert values(found) == pytest.approx([-1e-4, 1e-4], rel=1e-6)


def test_a_branch_is_a_pytree_and_a_dataset():
    (branch,) = diagram(curie_weiss(), "h", (-1, 1), T=0.5).branches
    assert jax.jit(lambda b: jnp.where(b.stable, 1, jnp.abs(b["m"])).min())(branch) < 0.05
    np.testing.assert_array_equal(branch.to_xarray()["m"], branch["m"])


@pytest.mark.parametrize(
    ("arguments", "controls", "error", "message"),
    [
        (("t", (0.1, 2)), {}, TypeError, "Did you mean 'T'"),
        (("m", (0.1, 2)), {"T": 1}, TypeError, "not a control"),
        (("h", (0, 1)), {}, TypeError, "missing the control 'T'"),
        (("T", (0.1, 2)), {"T": 1}, TypeError, "both a range and a value"),
        (("T", (-1, 2)), {}, ValueError, r"T = -1 is outside its range \[0, inf\]"),
        (("T", (1, 1)), {}, ValueError, "two different finite numbers"),
        (("T", (1, np.inf)), {}, ValueError, "two different finite numbers"),
        (("T", np.linspace(1, 2, 5)), {}, ValueError, "two different finite numbers"),
        (("T", (1, 2)), {"h": [0, 1]}, ValueError, r"Transition.at\(h="),
        (("T", (1, 2)), {"h": np.nan}, ValueError, "h is NaN"),
    ],
)
def test_a_wrong_call_is_explained(arguments, controls, error, message):
    with pytest.raises(error, match=message):
        sm.branches(curie_weiss(), *arguments, **controls)


def test_a_traced_call_is_pointed_to_at():
    with pytest.raises(TypeError, match=r"Transition\.at"):
        jax.grad(lambda T: sm.branches(curie_weiss(), "h", (-1, 1), T=T))(0.5)


def test_where_suggests_the_nearest_result():
    with pytest.raises(KeyError, match="Did you mean 'density'"):
        diagram(van_der_waals, "P", (0.1, 2), T=0.9).where("densty", 1.0)
