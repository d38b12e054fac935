import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm

POINTS = [-30.0, -7.0, -1.3, -1e-9, 0.0, 0.4, 2.5, 4.99, 5.01, 9.0, 30.0]
EXACT = {
    "tail": lambda x: mp.ncdf(-x),
    "log_tail": lambda x: mp.log(mp.ncdf(-x)),
    "log2cosh": lambda x: mp.log(2 * mp.cosh(x)),
}


def derivatives(function, order, x):
    tower = [function]
    for _ in range(order):
        tower.append(jax.grad(tower[-1]))
    return np.array(jax.jit(jax.vmap(lambda x: [d(x) for d in tower]))(jnp.array(x)))


@pytest.mark.parametrize("name", EXACT)
def test_four_derivatives_keep_their_digits_in_both_tails(name):
    with mp.workdps(260):
        exact = np.array([list(mp.diffs(EXACT[name], mp.mpf(x), 4)) for x in POINTS], float).T
    found = derivatives(getattr(sm.special, name), 4, POINTS)
    assert_allclose(found[:3], exact[:3], rtol=2e-13, atol=1e-230)
    assert_allclose(found[3:], exact[3:], rtol=1e-9, atol=1e-230)


def test_log_tail_far_out():
    found = derivatives(sm.special.log_tail, 2, [40.0, 1e5, 1e150, -np.inf])
    assert found[0, 0] == pytest.approx(-804.60844201375, abs=1e-11)
    assert found[2, 1] == pytest.approx(-0.9999999999, abs=1e-15)
    assert_allclose(found[:, 2], [-5e299, -1e150, -1], rtol=1e-15)
    assert (found[:, 3] == 0).all()


def test_log2cosh_does_not_overflow():
    assert derivatives(sm.special.log2cosh, 2, [-1e300]).ravel().tolist() == [1e300, -1, 0]


def test_xlogx_at_and_below_zero():
    value, slope = derivatives(sm.special.xlogx, 1, [0.0, 2.0, -1.0])
    assert_allclose(value, [0, 2 * np.log(2), np.nan])
    assert_allclose(slope, [-1e100, np.log(2) + 1, np.nan])


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_an_entropy_is_stationary_where_a_share_touches_zero(mode):
    entropy = lambda t: sm.special.xlogx(t**2) + sm.special.xlogx(1 - t**2)
    assert mode(entropy)(0.0) == 0


def test_integers_and_lists_are_real_numbers():
    assert sm.special.tail([0, 0]).tolist() == [0.5, 0.5]
    with pytest.raises(TypeError, match="complex"):
        sm.special.tail(1j)


def test_the_derivatives_of_an_entropy_do_not_overflow_in_a_tail():
    found = derivatives(lambda t: sm.special.xlogx(jnp.exp(t)), 3, [-500.0]).ravel()
    assert_allclose(found, (np.arange(4) - 500) * np.exp(-500), rtol=1e-13)


@pytest.mark.parametrize("order", range(5))
def test_erfcx_and_its_derivatives_hold_on_both_sides(order):
    x = np.array([-20, -3, 0, 0.7, 2, 3.6, 8, 26.55, 26.6, 26.64, 1e3, 1e6])
    slope = sm.special.erfcx
    for _ in range(order):
        slope = jax.grad(slope)
    with mp.workdps(120):
        exact = lambda x: mp.exp(x * x) * mp.erfc(x)
        expected = [float(mp.diff(exact, mp.mpf(one), order)) for one in x]
    assert_allclose(jax.vmap(slope)(x), expected, rtol=1e-12)


def test_erfcx_has_its_limits():
    assert sm.special.erfcx([-np.inf, -30, np.inf]).tolist() == [np.inf, np.inf, 0]


@pytest.mark.parametrize("erfcx", [sm.special.erfcx, jax.scipy.special.erfcx])
def test_a_siegert_rate_counts_the_range_in_which_erfc_underflows(erfcx):
    nodes, weights = np.polynomial.legendre.leggauss(200)

    @sm.equations(rate=sm.Unknown(0), options=sm.Options(starts=1))
    def neuron(rate, middle):
        return {"rate": 1 / (np.sqrt(np.pi) * weights @ erfcx(middle + nodes))}

    exact = mp.quad(lambda x: mp.exp(x * x) * mp.erfc(x), [25.6, 27.6])
    expected = 1 / float(mp.sqrt(mp.pi) * exact)
    assert_allclose(sm.solve(neuron, middle=26.6)["rate"], expected, rtol=1e-12)


@pytest.mark.parametrize("b", [0.3, 0.6])
def test_the_average_of_erfcx_counts_its_growth(b):
    average = sm.expect(lambda x: sm.special.erfcx(b * x))
    assert_allclose(average, (1 - 2 * b * b) ** -0.5, rtol=1e-10)
