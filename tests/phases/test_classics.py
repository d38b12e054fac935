"""The transitions of the classic models, against closed forms and independently solved values."""

import numpy as np
import pytest
from scipy.optimize import brentq

import statmech_jax as sm
from statmech_jax import classics
from tests.phases.models import diagram, kinds, values


def test_curie_weiss_orders_continuously_and_lists_one_mirror_image():
    found = diagram(classics.curie_weiss(), "T", (0, 2))
    assert kinds(found.transitions) == ["continuous"]
    assert found.transitions[0].value == pytest.approx(1, abs=1e-13)
    assert len(found.branches) == 2
    assert all(np.min(branch["m"]) > -1e-12 and branch.complete for branch in found.branches)


def test_curie_weiss_in_a_field_is_one_curve_through_two_folds():
    found = diagram(classics.curie_weiss(), "h", (-1, 1), T=0.5)
    assert kinds(found.transitions) == ["spinodal", "first_order", "spinodal"]
    assert values(found.transitions) == pytest.approx(
        [-0.266419987677, 0, 0.266419987677], abs=1e-12
    )
    assert found.transitions[1].jump["m"] == pytest.approx(2 * 0.957504024077, abs=1e-11)
    (branch,) = found.branches
    m, h = np.asarray(branch["m"]), np.asarray(branch["h"])
    assert (np.diff(m) > 0).all()
    np.testing.assert_allclose(h, 0.5 * np.arctanh(m) - m, atol=1e-12)
    np.testing.assert_array_equal(branch.stable, m**2 > 0.5 - 1e-12)
    np.testing.assert_array_equal(branch.equilibrium, m * h > 0.0 + 1e-15 * (m**2 < 0.5))


def test_potts_crosses_between_its_spinodals_with_one_state_on_an_end():
    found = diagram(classics.potts(), "T", (0.01, 1)).transitions
    assert kinds(found) == ["spinodal", "first_order", "spinodal"]
    assert values(found) == pytest.approx([1 / 3, 1 / (4 * np.log(2)), 0.364213333615], abs=1e-12)
    ordered, disordered = found[1].states
    assert float(ordered["s"]) == pytest.approx(0.5, abs=1e-12)
    assert (disordered["s"], disordered.status) == (0, sm.Status.BOUNDARY)
    assert float(found[2].states[0]["s"]) == pytest.approx(0.377200627269, abs=1e-11)


def test_hopfield_retrieval_crosses_the_disconnected_spin_glass_and_then_ends():
    found = diagram(classics.hopfield_T0(), "alpha", (0.01, 0.2))
    assert kinds(found.transitions) == ["first_order", "spinodal"]
    assert values(found.transitions) == pytest.approx([0.0518543309189, 0.137905566495], abs=1e-12)
    (unstable,) = found.where("m", 0.862967894422, among="all")
    assert unstable.value == pytest.approx(0.1, abs=1e-11)
    assert float(unstable.states[0]["r"]) == pytest.approx(3.36825985082, rel=1e-10)


@pytest.mark.parametrize(("J0", "T_c"), [(0.0, 1.0), (0.77301, 1.0), (1.0, 1.0), (1.5, 1.5)])
def test_sk_leaves_its_paramagnet_continuously(J0, T_c):
    found = diagram(classics.sk(), "T", (0.5, 2), J0=J0).transitions
    assert kinds(found) == ["continuous"]
    assert found[0].value == pytest.approx(T_c, abs=1e-10)


@pytest.mark.parametrize(
    ("h", "T"), [(0.1, 0.81884985411), (0.5, 0.535104943115), (1, 0.321180570895)]
)
def test_the_replicon_of_sk_vanishes_on_the_line_of_de_almeida_and_thouless(h, T):
    found = diagram(classics.sk(), "T", (0.25, 1.5), h=h)
    assert found.transitions == []
    assert values(found.where("replicon", 0.0)) == pytest.approx([T], abs=1e-10)


def test_the_binary_perceptron_loses_its_entropy_without_a_transition():
    found = diagram(classics.krauth_mezard(), "alpha", (0.3, 1))
    assert found.transitions == []
    (zero,) = found.where("free_energy", 0.0)
    assert zero.value == pytest.approx(0.83307859974, abs=1e-10)
    assert float(zero.states[0]["qh"]) == pytest.approx(2.57635131908, rel=1e-9)


@pytest.mark.slow
def test_the_sk_plane_has_its_three_phases():
    found = sm.phase_diagram(classics.sk(), {"T": (0.5, 1.6), "J0": (0.4, 1.5)})
    assert kinds(found.lines) == ["continuous"] * 3
    (point,) = found.points
    assert (point["T"], point["J0"]) == pytest.approx((1, 1), abs=1e-8)
    glass_ferro, para_glass, para_ferro = sorted(found.lines, key=lambda line: line["T"].mean())
    np.testing.assert_allclose(para_glass["T"], 1, atol=1e-8)
    np.testing.assert_allclose(para_ferro["T"], para_ferro["J0"], atol=1e-8)
    # The glass orders where J0 times its susceptibility (1 - q)/T is 1.
    z = np.linspace(-9, 9, 721)
    weights = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()
    for T, J0 in zip(glass_ferro["T"][:-1:4], glass_ferro["J0"][:-1:4], strict=True):
        q = brentq(
            lambda q, T=T: weights @ np.tanh(q**0.5 * z / T) ** 2 / q - 1, 1e-12, 1, xtol=1e-15
        )
        assert pytest.approx(T / (1 - q), abs=1e-9) == J0
