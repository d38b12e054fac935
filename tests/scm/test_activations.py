import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial.hermite_e import hermeval
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import statmech_jax as sm
from statmech_jax.reproduce.committee_transition import relu_or_erf
from statmech_jax.scm.activations import resolve

CORRELATIONS = np.array([-1, -0.97, -0.4, 1e-12, 0.2, 0.8, 0.9999, 1])


def leaky(x, leak=0.01):
    return jnp.where(x > 0, x, leak * x)


def kernel_values(activation, **parameters):
    """The moments, a product of units that are not normalised, a fall, and the remainder."""
    resolved = resolve(activation)

    def values():
        kernel = resolved.kernel(**{**resolved.parameters, **parameters})
        others = jnp.array([*kernel[:3], kernel.product(0.7, 1.6, -0.3), kernel.fall(0.009)])
        return jnp.concatenate([others, jax.vmap(kernel.remainder)(jnp.array(CORRELATIONS))])

    return jax.jit(values)()


def normal_average(function, points=(0,)):
    integrand = lambda x: function(x) * math.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return integrate.quad(integrand, -12, 12, points=points, epsabs=1e-13, epsrel=1e-13, limit=200)[
        0
    ]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", jax.nn.relu),
        ("leaky_relu", leaky),
        ("erf", lambda x: jax.scipy.special.erf(x / math.sqrt(2))),
        ("gelu", lambda x: jax.nn.gelu(x, approximate=False)),
    ],
)
def test_closed_forms_and_quadrature_agree(name, function):
    assert_allclose(kernel_values(function), kernel_values(name), rtol=0, atol=1e-14)


@pytest.mark.parametrize(("name", "g"), [("tanh", math.tanh), ("softplus", special.softplus)])
def test_a_smooth_kernel_is_its_hermite_series(name, g):
    hermite = lambda k: np.eye(k + 1)[k] / math.sqrt(math.factorial(k))
    squares = [
        normal_average(lambda x, k=k: g(x) * hermeval(x, hermite(k))) ** 2 for k in range(20)
    ]
    kernel = resolve(name).kernel()
    assert_allclose([kernel.linear, kernel.quadratic], [squares[1], 2 * squares[2]], atol=1e-14)
    assert_allclose(kernel.remainder(0.3), np.polyval([*squares[:1:-1], 0, 0], 0.3), atol=1e-14)


def test_a_jump_gives_the_arcsine_law():
    exact = 2 / math.pi * (np.arcsin(CORRELATIONS) - CORRELATIONS)
    assert_allclose(kernel_values(jnp.sign)[5:], exact, rtol=0, atol=1e-12)


def test_a_function_that_grows_fast_is_followed_into_the_tail():
    exact = math.e * (np.expm1(CORRELATIONS) - CORRELATIONS)
    assert_allclose(kernel_values(jnp.exp)[5:], exact, rtol=0, atol=1e-13)


def test_a_kink_that_moves_with_a_parameter_is_followed_and_differentiated():
    kernel = resolve(lambda x, edge=0.0: x > edge).kernel

    def value(edge):
        k = kernel(edge=edge)
        return k.remainder(0.6) + 0.6 * k.linear

    # P(x > e, y > e) - H(e)², by Owen's T function.
    ratio, H = math.sqrt(0.4 / 1.6), stats.norm.sf(0.8)
    exact = H - 2 * special.owens_t(0.8, ratio) - H**2
    slope = 2 * stats.norm.pdf(0.8) * (H - stats.norm.sf(0.8 * ratio))
    assert_allclose(
        jax.jit(lambda e: jax.jvp(value, (e,), (1.0,)))(0.8), [exact, slope], rtol=1e-10
    )


def test_relu_as_a_function_gives_what_its_name_gives():
    controls = {"alpha": np.array([[0.1], [6], [6.3], [10], [1e4]]), "K": [1, 2, 10, 1e9, np.inf]}
    named = sm.solve(relu_or_erf(), **controls)
    given = sm.solve(sm.scm.site_symmetric(jax.nn.relu), **controls)
    assert given.converged.all()
    for name in ("R", "S", "C", "eps_g", "free_energy"):
        assert_allclose(given[name], named[name], rtol=0, atol=1e-10)


def test_a_parameter_becomes_a_control_with_a_derivative():
    model = sm.scm.aggregated("leaky_relu")
    eps_g = lambda leak: sm.solve(model, alpha=12, N=500, K=10, M=10, leak=leak)["eps_g"]
    assert_allclose(jax.grad(eps_g)(0.2), (eps_g(0.20001) - eps_g(0.19999)) / 2e-5, rtol=1e-8)


def test_a_value_that_the_function_closes_over_has_a_derivative():
    closed = lambda leak: sm.scm.critical_load(7, 7, lambda x: jnp.maximum(x, leak * x))
    exact = lambda leak: 7 / 6 * (12 * math.pi / (1 - leak) ** 2 + of_sum(leak)) / 7
    of_sum = lambda leak: 1 / ((1 - leak) ** 2 / (2 * math.pi) + 7 * (1 + leak) ** 2 / 4)
    assert_allclose(jax.grad(closed)(0.3), jax.grad(exact)(0.3), rtol=1e-11)


def test_only_numeric_arguments_become_controls_and_a_taken_name_gets_a_prefix():
    assert list(sm.scm.site_symmetric(jax.nn.gelu).controls) == ["alpha", "K"]
    assert sm.scm.site_symmetric(jax.nn.elu).defaults == {"activation_alpha": 1.0}


def test_a_quadrature_that_has_not_converged_is_not_reported_as_converged():
    model = sm.scm.aggregated(lambda x, gain=1.0: jnp.tanh(gain * x))
    with pytest.warns(sm.ConvergenceWarning):
        sol = sm.solve(model, alpha=3, N=100, K=4, M=4, gain=[1, 200])
    assert sol.status.tolist() == [sm.Status.OK, sm.Status.INEXACT]


def test_a_plain_function_warns_of_a_quadrature_that_has_not_converged():
    with pytest.warns(sm.ConvergenceWarning, match="too sharp"):
        sm.scm.critical_load(4, 4, lambda x, gain=1.0: jnp.tanh(gain * (x - 1)), gain=200)


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        ("ReLu", ValueError, "no activation 'ReLu'. Did you mean 'relu'"),
        (3, TypeError, "must be a name"),
        (lambda x: 0 * x + 2, ValueError, "is constant"),
        (lambda x: 0, ValueError, "is constant"),
        (jnp.log, ValueError, "must be finite"),
        (np.tanh, TypeError, "must be a JAX function"),
        (lambda x: max(x, 0), TypeError, "jnp.where"),
        (lambda x: jnp.stack([x, x]), TypeError, "one real number"),
    ],
)
def test_a_bad_activation_is_refused(activation, error, message):
    with pytest.raises(error, match=message):
        sm.scm.quenched(activation)


def test_an_unknown_parameter_is_refused():
    with pytest.raises(TypeError, match=r"no parameter 'leek'\. Did you mean 'leak'"):
        sm.scm.critical_load(3, 3, "leaky_relu", leek=0.1)
