import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from statmech_jax.scm import closed_forms


def assert_agree(formulas, sol, **tolerance):
    for name, value in formulas.items():
        assert_allclose(value, sol[name], err_msg=name, **tolerance)


def test_eqs_18_and_19_are_right_to_first_order_in_1_over_K():
    alpha, K = np.array([0.5, 3, 5.5]), 1e6
    sol = sm.solve(sm.scm.realizable(), alpha=alpha, K=K, gamma=0)
    assert_agree(closed_forms.unspecialized(alpha, K), sol, rtol=0, atol=100 / K**2)


def test_eqs_b6_to_b8_hold_gamma_to_first_order():
    alpha, K, gamma = np.array([0.5, 3, 5]), 1e6, 1e-6
    sol = sm.solve(sm.scm.realizable(), alpha=alpha, K=K, gamma=gamma)
    formulas = closed_forms.unspecialized_at_finite_K(alpha, K, gamma)
    assert_agree(formulas, sol, rtol=0, atol=200 / K**2)


def test_eqs_b6_to_b8_give_nothing_beyond_their_pole():
    pole = 2 * math.pi * (1 - 1 / 10)
    r = closed_forms.unspecialized_at_finite_K([pole - 1e-3, pole + 1e-3], 10, 1e-11)["r"]
    assert np.isnan(r).tolist() == [False, True]


def test_eqs_20_and_21_are_exact_at_every_K():
    alpha, K = np.array([[8], [30]]), np.array([2, 10, 1e9])
    sol = sm.solve(sm.scm.realizable(), alpha=alpha, K=K, gamma=1e-20)
    assert_agree(closed_forms.specialized(alpha, K), sol, rtol=1e-12)


def test_eq_24_is_right_to_first_order_in_1_over_K():
    alpha, K = np.array([1, 10]), 1e6
    sol = sm.solve(sm.scm.full_rank(), alpha=alpha, K=K)
    assert_agree(closed_forms.full_rank(alpha, K), sol, rtol=0, atol=100 / K**2)


def test_eqs_33_to_35_are_right_to_first_order_in_1_over_alpha():
    alpha, K = 1e6, np.array([1, 2, 10, 1e9])
    sol = sm.solve(sm.scm.asymptotic(), alpha=alpha, K=K)
    assert_agree(closed_forms.asymptotic(alpha, K), sol, rtol=0, atol=10 / alpha**2)


def test_a_closed_form_refuses_a_negative_load():
    with pytest.raises(ValueError, match=r"alpha = -2 is outside its range \[0, inf\]"):
        closed_forms.specialized(-2, 10)
