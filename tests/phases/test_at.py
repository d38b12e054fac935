"""`Transition.at`, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from statmech_jax.classics import curie_weiss
from tests.phases.models import THREE_WELLS, blume_capel, clamped, diagram, landau


def spinodal():
    return diagram(curie_weiss(), "h", (-1, 1), T=0.5).transitions[2]


def test_a_fold_is_followed_up_to_its_critical_point():
    T = np.array([[0.01, 0.3, 0.9], [0.9999, 1.0001, 1.5]])
    m = np.sqrt(np.where(T < 1, 1 - T, np.nan))
    np.testing.assert_allclose(spinodal().at(T=T), m - T * np.arctanh(m), rtol=1e-9)


def test_a_grid_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(MemoryError, match=r"\.at\(\) on 1,000,000,000,000 points"):
        spinodal().at(T=np.broadcast_to(0.5, (10**6, 10**6)))


def test_it_composes_with_jit_vmap_and_second_derivatives():
    # dh/dT = -artanh(m) with m² = 1 - T, so the second derivative is 1/(2mT).
    curvature = jax.jit(jax.vmap(jax.hessian(lambda T: spinodal().at(T=T))))
    np.testing.assert_allclose(curvature(jnp.array([0.75, 1.2])), [4 / 3, np.nan], rtol=1e-10)


def test_a_loss_that_masks_a_missing_transition_has_a_finite_gradient():
    slopes = jax.grad(lambda T: jnp.nansum(spinodal().at(T=T)))(jnp.array([0.75, 1.2, -1.0]))
    np.testing.assert_allclose(slopes, [-np.arctanh(0.5), 0, 0], rtol=1e-12)


def test_a_crossing_ends_at_the_critical_point_and_holds_where_states_reach_their_ends():
    crossing = diagram(curie_weiss(), "h", (-1, 1), T=0.5).transitions[1]
    np.testing.assert_allclose(crossing.at(T=[0.01, 0.999, 1.001]), [0, 0, np.nan], atol=1e-13)


def test_a_continuous_transition_ends_at_the_tricritical_point():
    (continuous,) = diagram(blume_capel, "D", (0, 0.6), T=0.5).transitions
    T = np.array([0.6, 0.334, 0.333, 0.2])
    expected = np.where(T > 1 / 3, T * np.log(2 / T - 2), np.nan)
    np.testing.assert_allclose(continuous.at(T=T), expected, rtol=1e-12)


def test_a_field_turns_a_continuous_transition_into_a_crossover():
    (continuous,) = diagram(curie_weiss(), "T", (0, 2)).transitions
    np.testing.assert_allclose(continuous.at(h=[0, 1e-9, 0.1]), [1, np.nan, np.nan], rtol=1e-13)


def test_a_crossing_ends_at_the_triple_point():
    crossing = diagram(landau, "h", (-0.3, 0.3), a=1.1, **THREE_WELLS).transitions[1]
    above, below = crossing.at(a=[1 + 1e-6, 1 - 1e-6])
    assert above == pytest.approx(1e-6, rel=1e-5)
    assert np.isnan(below)


def test_a_level_is_followed():
    (level,) = diagram(curie_weiss(), "T", (0, 2)).where("m", 0.5)
    h = np.array([-0.1, 0.0, 0.3])
    expected = np.where(
        h > -0.1, (0.5 + h) / np.arctanh(0.5), np.nan
    )  # at -0.1, m = 0.5 is unstable
    np.testing.assert_allclose(level.at(h=h), expected, rtol=1e-12)


def test_the_point_at_which_a_state_reaches_an_end_is_followed():
    reaches = diagram(clamped, "a", (-1, 2)).transitions[1]
    np.testing.assert_allclose(reaches.at(b=[0.5, 3, -1]), [0.5, 3, np.nan], rtol=1e-12)


@pytest.mark.parametrize(
    ("controls", "error", "message"),
    [
        ({"h": 0.1}, TypeError, r"h is what \.at\(\) returns"),
        ({"t": 0.1}, TypeError, "Did you mean 'T'"),
        ({"T": -1.0}, ValueError, "T = -1 is outside its range"),
    ],
)
def test_a_wrong_call_is_explained(controls, error, message):
    with pytest.raises(error, match=message):
        spinodal().at(**controls)


def test_concrete_controls_give_their_value_inside_jit():
    (continuous,) = diagram(blume_capel, "D", (0, 0.6), T=0.5).transitions
    scaled = jax.jit(lambda scale: scale * continuous.at(T=0.6))
    np.testing.assert_allclose(scaled(2.0), 1.2 * np.log(2 / 0.6 - 2), rtol=1e-12)
