import jax
import numpy as np
import pytest

from statmech_jax.perceptrons import local_cost
from tests.perceptrons.reference import all_signs


@pytest.mark.parametrize(("K", "orders"), [(1, ()), (2, (2,)), (5, (2, 3, 4, 5)), (13, (2, 13))])
def test_sorting_equals_a_search_over_all_signs(K, orders):
    rng = np.random.default_rng(K)
    mu = {m: rng.normal() / m for m in orders}
    t = rng.normal(size=(60, K))
    t[:20] = t[:20].round()  # equal fields and zeros, as on a grid
    signs, V = all_signs(K, mu)
    least = ((np.minimum(t[:, None] * signs, 0) ** 2).sum(-1) / 0.6 + V).min(1)

    F, fields = local_cost(t, 0.3, **{f"mu{m}": value for m, value in mu.items()})
    np.testing.assert_allclose(F, least, atol=1e-12)
    state = np.signbit(fields) @ 2 ** np.arange(K)[::-1]
    np.testing.assert_allclose(((fields - t) ** 2).sum(1) / 0.6 + V[state], least, atol=1e-12)


def test_at_x_zero_nothing_moves_and_at_infinite_x_the_least_energy_is_reached():
    F, fields = local_cost([-0.5, -2.0, 1.0], np.array([0.0, np.inf]), mu3=1.0)
    np.testing.assert_array_equal(F, [2.0, -2.0])
    np.testing.assert_array_equal(fields, [[-0.5, -2.0, 1.0], [0.0, -2.0, 1.0]])


def test_its_gradient_is_the_move_over_x():
    t = np.array([-0.4, 0.2, -3.0])
    slope = jax.grad(lambda t: local_cost(t, 0.5, mu2=0.1).value)(t)
    np.testing.assert_allclose(slope, (t - local_cost(t, 0.5, mu2=0.1).fields) / 0.5)
    assert np.any(slope != 0)


@pytest.mark.parametrize(
    ("t", "x", "mu", "message"),
    [
        (0.5, 1.0, {}, "last axis"),
        ([0.5, 1.0], -1.0, {}, r"x = -1 is outside its range"),
        ([0.5, 1.0], 1.0, {"mu3": 1.0}, "only mu2"),
        ([0.5, 1.0], 1.0, {"mu2": np.inf}, "must be finite"),
        (np.ones((4, 2)), np.ones(3), {}, "do not broadcast"),
    ],
)
def test_bad_input_is_named(t, x, mu, message):
    with pytest.raises((TypeError, ValueError), match=message):
        local_cost(t, x, **mu)
