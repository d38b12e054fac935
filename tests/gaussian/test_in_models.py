"""Averages that the solver refines, against SciPy's adaptive quadrature."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special

import statmech_jax as sm
from statmech_jax.core.refinement import AVERAGE
from statmech_jax.core.retracing import trace

T = np.array([0.9, 0.3, 0.1, 0.01, 0.1, 0.01, 1e-4])
H = np.array([0.0, 0.0, 0.0, 0.0, 0.37, 0.37, 0.37])


def exact_overlap(T, h):
    def residual(q):
        weighted = lambda x: np.exp(-((T * x - h) ** 2) / (2 * q)) / np.cosh(x) ** 2
        sech2 = integrate.quad(weighted, -25, 25, epsabs=0, epsrel=1e-13, limit=200)[0]
        return 1 - q - T * sech2 / np.sqrt(2 * np.pi * q)

    return optimize.brentq(residual, 0.05, 1, xtol=1e-16)


EXACT = np.vectorize(exact_overlap)(T, H)


@partial(jax.jit, static_argnums=3)
def site(q, T, h, rule):
    return sm.expect(lambda x: sm.special.log2cosh(x / T), h, q, rule)


def solve_sk(site):
    @sm.model(q=sm.Max(0, 1))
    def sk(q, T, h):
        return -((1 - q) ** 2) / (4 * T) - T * site(q, T, h)

    return sm.solve(sk, T=T, h=H)


def test_the_default_rule_resolves_sk_at_low_temperature_through_a_jitted_helper():
    solution = solve_sk(partial(site, rule=None))
    assert (solution.status == sm.Status.OK).all()
    assert_allclose(1 - solution["q"], 1 - EXACT, rtol=1e-10)


def test_a_chosen_rule_reports_its_own_error_through_a_jitted_helper():
    with pytest.warns(sm.ConvergenceWarning):
        solution = solve_sk(partial(site, rule=sm.GaussHermite(60)))
    missed = abs(solution["q"] - EXACT)[1:]
    assert solution.status[0] == sm.Status.OK and (solution.status[1:] == sm.Status.INEXACT).all()
    assert (missed <= solution.error[1:]).all() and (solution.error[1:] < 100 * missed).all()


def test_a_kink_that_moves_with_the_order_parameter_gives_the_right_response():
    @sm.model(m=sm.Min(0, 2))
    def random_field(m, width):
        return m**2 / 2 - sm.expect(lambda z: jnp.abs(m + width * z))

    magnetisation = lambda width: sm.solve(random_field, width=width)["m"]
    m, response = map(float, jax.jvp(magnetisation, (0.6,), (1.0,)))
    density = 2 * np.exp(-((m / 0.6) ** 2) / 2) / np.sqrt(2 * np.pi) / 0.6
    assert m > 0.5 and m == pytest.approx(special.erf(m / 0.6 / np.sqrt(2)), rel=1e-11)
    assert response == pytest.approx(-density * m / 0.6 / (1 - density), rel=1e-10)


def averages_in(model):
    return len(trace(model)[0].evaluate.lifted.program.differentiated(AVERAGE))


def test_the_terms_of_a_mixture_are_one_average():
    @sm.model(m=sm.Min())
    def mixture(m, a):
        term = lambda k, var: sm.expect(lambda x: jnp.cos(k * a * x), m, var)
        inner = 0.7 * term(1.0, 0.5) + 0.3 * term(2.0, 3.0)
        return 2 * m**2, {"sum": inner, "later": term(1.0, inner)}

    solution = sm.solve(mixture, a=0.6)
    exact = 0.7 * np.exp(-0.09) + 0.3 * np.exp(-2.16)
    assert_allclose([solution["sum"], solution["later"]], [exact, np.exp(-0.18 * exact)], 1e-12)
    assert averages_in(mixture) == 2


def test_averages_stay_apart_if_their_derivatives_differ():
    def scaled(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return function

    @sm.model(q=sm.Min(0))
    def shifted(q):
        average = lambda q: sm.expect(lambda z: jnp.cos(jnp.sqrt(q) * z))
        return q / 4 + average(q) - average(0.0)

    @sm.model(m=sm.Min())
    def surrogates(m):
        return m**2 / 2 - sum(sm.expect(lambda x, k=k: scaled(k)(m) + x) for k in (1.0, 2.0))

    assert averages_in(shifted) == averages_in(surrogates) == 2
    assert sm.solve(shifted)["q"] == pytest.approx(2 * np.log(2), rel=1e-10)


@pytest.mark.slow
def test_an_infinite_slope_in_one_control_leaves_that_in_another():
    @sm.model(m=sm.Min())
    def rooted(m, a, b):
        return m**2 / 2 - m * sm.expect(lambda x: x + jnp.sqrt(a), 2 * b)

    slopes = jax.jacfwd(lambda a, b: sm.solve(rooted, a=a, b=b)["m"], (0, 1))(0.0, 1.0)
    assert not np.isfinite(slopes[0])
    assert slopes[1] == pytest.approx(2, rel=1e-10)


@pytest.mark.slow
def test_a_start_on_a_moving_kink_without_variance_does_no_harm():
    squared = lambda m: sm.expect(lambda x: jax.nn.relu(x - 3 * m) ** 2, 4.0, 0.0)
    solution = sm.solve(sm.model(m=sm.Min())(lambda m: m**2 / 2 + squared(m) / 5))
    assert solution.converged and solution["m"] == pytest.approx(24 / 23, rel=1e-10)
