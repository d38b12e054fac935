import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import roots_hermitenorm
from scipy.stats import norm

import statmech_jax as sm
from statmech_jax.core.refinement import SAFETY


def test_gauss_hermite_works_at_a_thousand_nodes():
    found = jax.jit(lambda: sm.expect(lambda x: x**60, rule=sm.GaussHermite(1000)))()
    assert found == pytest.approx(np.arange(1.0, 60, 2).prod(), rel=1e-12)


def test_a_chosen_rule_is_used_as_it_is():
    z, w = roots_hermitenorm(5)
    found = jax.jit(lambda: sm.expect(abs, 0.5, 4.0, sm.GaussHermite(5)))()
    assert found == pytest.approx(w @ abs(0.5 + 2 * z) / w.sum(), rel=1e-14)


@pytest.mark.parametrize("kind", [sm.MonteCarlo, sm.Sobol])
def test_the_probes_of_a_sampled_rule_cover_its_error(kind):
    def covered(seed):
        z, w = kind(256, seed).stacked(2)
        own, *others = (w * abs(z[..., 0] + z[..., 1] + 1)).sum(axis=1)
        exact = 2 * 2**0.5 * norm.pdf(2**-0.5) + 2 * norm.cdf(2**-0.5) - 1
        return abs(own - exact) <= SAFETY * abs(np.array(others) - own).max()

    assert sum(map(covered, range(50))) >= 49


def test_a_seed_fixes_the_points():
    points = lambda seed: sm.Sobol(8, seed).nodes(3)[0]
    assert (points(1) == points(1)).all() and (points(1) != points(2)).all()


def test_derivatives_hold_at_any_variance_where_pieces_join_smoothly():
    square = lambda x: jax.scipy.special.ndtr(x) ** 2
    average = lambda v: sm.expect(square, var=v, rule=sm.GaussHermite(40))
    v = np.array([0, 1e-100, 1e-12, 1e-5, 0.5])
    exact = 1 / (2 * np.pi * (1 + v) * np.sqrt(1 + 2 * v))
    assert_allclose(jax.jit(jax.vmap(jax.grad(average)))(v), exact, rtol=1e-10)


def test_the_derivative_in_a_covariance_counts_jumps():
    agree = lambda x: jnp.sign(x[0]) * jnp.sign(x[1])
    at = lambda c: sm.expect(agree, [0, 0], jnp.array([[1, c], [c, 1]]), sm.Sobol(2**14))
    assert jax.jit(jax.grad(at))(0.5) == pytest.approx(2 / np.pi / np.sqrt(0.75), rel=5e-3)


@pytest.mark.parametrize(
    ("rule", "accuracy"),
    [(sm.GaussHermite(8), 1e-8), pytest.param(sm.Sobol(2**12), 1e-3, marks=pytest.mark.slow)],
)
def test_a_state_has_a_reverse_derivative_in_the_variance_of_a_chosen_rule(rule, accuracy):
    @sm.model(m=sm.Min())
    def model(m, v):
        return m**2 / 2 - m * sm.expect(jnp.cos, 0.0, v, rule)

    v = np.array([0, 0.3])
    slopes = sm.sensitivity(model, "m", v=v)
    assert_allclose(slopes["v"], -np.exp(-v / 2) / 2, rtol=accuracy)


def test_a_fixed_rule_warns_at_the_first_order_that_a_moving_kink_spoils():
    average = lambda a: sm.expect(lambda x: abs(x - a), rule=sm.GaussHermite(9))
    jax.eval_shape(jax.grad(average), 0.3)
    with pytest.warns(sm.ConvergenceWarning, match="default rule"):
        jax.eval_shape(jax.grad(jax.grad(average)), 0.3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: sm.GaussHermite(0), ValueError, r"n of GaussHermite = 0 .* \[1, inf"),
        (lambda: sm.Sobol(2.5), TypeError, "plain integer"),
        (lambda: sm.MonteCarlo(10, -1), ValueError, "seed"),
        (lambda: sm.expect(jnp.sum, np.zeros(9), 1, sm.GaussHermite(60)), ValueError, "sm.Sobol"),
    ],
)
def test_a_bad_rule_gets_a_clear_error(make, error, message):
    with pytest.raises(error, match=message):
        make()
