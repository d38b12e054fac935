"""`sm.integrate` against closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, pi
from numpy.testing import assert_allclose
from scipy import special

import statmech_jax as sm

slow = pytest.mark.slow


def test_any_pair_of_ends_may_be_traced():
    lower = np.array([0, -inf, inf, inf, 2, 1, -inf, inf, 0])
    upper = np.array([inf, 1, -inf, 0, 2, -3, inf, inf, -inf])
    both = jax.value_and_grad(lambda a, b: sm.integrate(lambda x: 1 / (1 + x * x), a, b), (0, 1))
    value, slopes = jax.vmap(both)(lower, upper)
    assert_allclose(value, np.arctan(upper) - np.arctan(lower), rtol=1e-13)
    assert_allclose(slopes, [-1 / (1 + lower**2), 1 / (1 + upper**2)], atol=1e-13)


def test_both_ends_may_be_singular_with_any_powers():
    a, b = np.array([[-0.9, -0.5, 0.5, 0, -0.99], [-0.75, -0.5, 0.5, -0.1, 2]])
    beta = lambda a, b: sm.integrate(lambda x: (x - 1) ** a * (3.3 - x) ** b, 1, 3.3)
    assert_allclose(jax.vmap(beta)(a, b), 2.3 ** (a + b + 1) * special.beta(a + 1, b + 1), 1e-11)


@pytest.mark.parametrize(
    ("fn", "lower", "upper", "exact"),
    [
        (lambda x: jnp.log(1 - jnp.exp(-x)), 0, inf, -(pi**2) / 6),
        (lambda x: x**4 * jnp.exp(x) / (jnp.exp(x) - 1) ** 2, 0, inf, 4 * pi**4 / 15),
        (lambda x: jnp.exp(-((x - 1234.5) ** 2) / 1e-2), -inf, inf, pi**0.5 / 10),
        pytest.param(lambda x: jnp.exp(-x - jnp.exp(-x)), -inf, inf, 1, marks=slow),
        pytest.param(lambda x: x**-1.1, 1, inf, 10, marks=slow),
        pytest.param(lambda x: jnp.exp((1j - 1) * x), 0, inf, (1 + 1j) / 2, marks=slow),
        pytest.param(lambda x: jnp.floor(x), 0, 10.5, 50, marks=slow),
        pytest.param(lambda x: 1 + (abs(x - 0.7) < 1e-4) * 1e3, 0, 1, 1.2, marks=slow),
        pytest.param(lambda x: jnp.sin(x) / x, 0, 30, special.sici(30)[0], marks=slow),
        pytest.param(
            lambda x: (jnp.cos(x) - jnp.cos(1.0)) ** -0.5,
            *(0, 1, 2**0.5 * special.ellipk(math.sin(0.5) ** 2)),
            marks=slow,
        ),
    ],
    ids=["bose", "debye", "peak", "gumbel", "tail", "wave", "stairs", "window", "sinc", "pendulum"],
)
def test_a_formula_as_printed(fn, lower, upper, exact):
    assert_allclose(sm.integrate(fn, lower, upper), exact, rtol=1e-11)


def test_an_integral_that_diverges_at_either_end_is_nan():
    both = lambda a, b: sm.integrate(lambda x: x**a * (1 + x) ** b, 0, inf)
    with pytest.warns(sm.ConvergenceWarning, match="sm.integrate.*not finite"):
        found = np.asarray(jax.vmap(both)(*jnp.array([[-1, -1.5, 0, 0, 0], [-2, -2, -1, 1, -2]])))
    assert_allclose(found, [np.nan] * 4 + [1], rtol=1e-12)


@pytest.mark.parametrize("fn", [lambda x: 1 / (x - 0.3), lambda x: jnp.sin(x) / x])
@slow
def test_what_is_not_absolutely_integrable_gets_a_warning(fn):
    with pytest.warns(sm.ConvergenceWarning):
        sm.integrate(fn, 0, inf)


def test_a_kink_in_the_middle_of_the_range_has_its_delta_function():
    curvature = jax.grad(jax.grad(lambda a: sm.integrate(lambda x: abs(x - a), -1, 1)))
    assert_allclose(curvature(0.0), 2, rtol=1e-13)


@pytest.mark.parametrize(
    ("integral", "exact"),
    [
        (lambda b: sm.integrate(lambda x: x * x / jnp.sqrt(b * b - x * x), -b, b), 1.3 * pi),
        pytest.param(
            lambda b: sm.integrate(lambda x: jnp.log(b - x), 0, b), np.log(1.3), marks=slow
        ),
    ],
    ids=["root", "logarithm"],
)
def test_a_singularity_may_move_with_its_end(integral, exact):
    assert_allclose(jax.grad(integral)(1.3), exact, rtol=1e-8)


def test_an_end_that_moves_onto_a_singularity_has_no_derivative():
    slope = jax.jit(jax.grad(lambda b: sm.integrate(lambda x: x**-0.5, b, 1)))
    assert np.isnan(slope(0.0))
    assert_allclose(slope(0.25), -2, rtol=1e-12)


@slow
def test_integrals_nest_with_an_end_that_is_the_outer_variable():
    triangle = sm.integrate(lambda y: sm.integrate(lambda x: jnp.exp(x * y), 0, y) * y, 0, 1)
    assert_allclose(triangle, pi**0.5 / 2 * special.erfi(1) - 1, rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.0, 0, 1), "fn = 1.0"),
        ((jnp.sin, [0, 1], 2), "lower has shape"),
        ((jnp.sin, 0, 1j), "upper = 1j"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sm.integrate(*arguments)


@pytest.mark.parametrize(
    ("shape", "exact"),
    [
        (lambda u: jnp.exp(-u * u), pi**0.5 / 2),
        (lambda u: jnp.exp(-u), 1.0),
        (lambda u: 1 / (1 + u * u), pi / 2),
        (lambda u: jnp.exp(-u) / jnp.sqrt(u), pi**0.5),
        (lambda u: jnp.sqrt(u) / jnp.expm1(u), special.zeta(1.5) * pi**0.5 / 2),
    ],
)
def test_the_unit_of_an_endless_range_does_not_matter(shape, exact):
    units = np.append(10.0 ** np.arange(-34, -14), [1e-60, 1.65e-23, 4.14e-21, 1, 1e20])
    found = jax.vmap(lambda unit: sm.integrate(lambda x: shape(x / unit), 0, inf))(units)
    assert_allclose(found / units, exact, rtol=1e-10)


def test_a_scale_that_the_panels_cannot_reach_is_not_converged():
    @sm.model(m=sm.Min())
    def decay(m, broad, unit):
        both = lambda x: broad * jnp.exp(-x) + jnp.exp(-x / unit) / unit
        return (m - sm.integrate(both, 0, inf)) ** 2

    units, broad = 10.0 ** -np.arange(0, 300, 2.5), np.array([[0], [1.0]])
    with pytest.warns(sm.ConvergenceWarning):
        sol = sm.solve(decay, broad=broad, unit=units, options=sm.Options(starts=1))
    assert_allclose((sol["m"] - broad)[sol.converged], 1, rtol=1e-9)
    assert sol.converged[0, units > 1e-80].all() and sol.converged[1, units > 1e-25].all()


def test_a_derivative_keeps_a_tail_whose_denominator_has_no_finite_square():
    slope = jax.grad(lambda a: sm.integrate(lambda x: x * (1 / x ** (a + 1)), 1, inf))
    assert_allclose(slope(1.12), -1 / 0.12**2, rtol=1e-12)
