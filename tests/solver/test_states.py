"""`sm.states`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.optimize import brentq

import statmech_jax as sm


def test_every_root_is_listed_with_its_stability_best_first():
    roots = [-1.4, -0.9, -0.5, 0.1, 0.4, 0.9, 1.3]
    f = np.polyint(np.poly(roots))
    found = sm.states(sm.model(x=sm.Min())(lambda x: jnp.polyval(f, x)))
    by_depth = lambda xs: sorted(xs, key=np.poly1d(f))
    assert [state.stable for state in found] == [True] * 4 + [False] * 3
    assert_allclose([s["x"] for s in found], by_depth(roots[::2]) + by_depth(roots[1::2]))
    assert all(isinstance(state, sm.Solution) and state.converged for state in found)
    assert repr(found[-1]).startswith("Unstable")


def test_mirror_images_are_distinct_and_the_first_is_that_of_solve():
    found = sm.states(sm.classics.curie_weiss(), T=0.5)
    m = sm.solve(sm.classics.curie_weiss(), T=0.5)["m"]
    assert_allclose([state["m"] for state in found], [m, -m, 0], atol=1e-14)
    assert found[0]["T"] == 0.5


def test_the_highest_state_of_a_maximisation_is_first_and_ends_are_states():
    found = sm.states(sm.model(x=sm.Max(-1, 2))(lambda x: x**2))
    assert [(float(s["x"]), s.stable) for s in found] == [(2, True), (-1, True), (0, False)]
    assert found[0].status == sm.Status.BOUNDARY


def test_unstable_states_of_a_model_with_an_average_are_accurate():
    @sm.model(m=sm.Min(-1, 1))
    def random_field(m, T=0.1, h=0.05):
        return m**2 / 2 - T * sm.expect(lambda x: sm.special.log2cosh(x / T), m + h, 0.25)

    density = lambda z: np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    mean = lambda m: quad(lambda z: density(z) * np.tanh((m + 0.05 + z / 2) / 0.1), -9, 9)[0]
    exact = [brentq(lambda m: mean(m) - m, *ends) for ends in ((0.5, 1), (-1, -0.5), (-0.5, 0.5))]
    found = sm.states(random_field)
    assert [state.stable for state in found] == [True, True, False]
    assert_allclose([state["m"] for state in found], exact, rtol=1e-9)


def test_a_model_without_a_state_has_an_empty_list():
    assert sm.states(sm.model(x=sm.Min(), y=sm.Max())(lambda x, y: x**2 + y)) == []


def test_bad_calls_name_their_cause():
    magnet = sm.classics.curie_weiss()
    with pytest.raises(ValueError, match=r"one point.*\(2,\)"):
        sm.states(magnet, T=[0.5, 2])
    with pytest.raises(ValueError, match="T = -1"):
        sm.states(magnet, T=-1)
    with pytest.raises(TypeError, match="jit"):
        jax.jit(lambda T: sm.states(magnet, T=T))(0.5)
