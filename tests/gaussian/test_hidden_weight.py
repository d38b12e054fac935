"""Weight that fixed nodes miss, in narrow peaks or far out, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special
from scipy.stats import norm

import statmech_jax as sm
from statmech_jax.core.refinement import with_quadrature_error

CALLS = [sm.solve, pytest.param("jit", marks=pytest.mark.slow)]


def solve(call, model, **controls):
    if call == "jit":
        return jax.jit(lambda controls: sm.solve(model, **controls))(controls)
    return call(model, **controls)


def minimum(f, slope):
    """The lowest minimum of a function of m in (-4, 4)."""
    grid = np.linspace(-4.001, 4, 801)
    rising = np.flatnonzero(np.diff(np.sign(slope(grid))) > 0)
    return min((optimize.brentq(slope, *grid[i : i + 2], xtol=1e-17) for i in rising), key=f)


def assert_right(solution, exact):
    assert (solution.status == sm.Status.OK).all()
    assert_allclose(solution["m"], exact, rtol=1e-10)
    assert (abs(solution["m"] - np.array(exact)) <= solution.error + 1e-15).all()


@pytest.mark.parametrize("call", CALLS)
def test_a_model_finds_a_narrow_peak(call):
    @sm.model(m=sm.Min(-4, 4))
    def model(m, weight, centre, width, var, wave):
        site = lambda x: weight * jax.scipy.stats.norm.pdf(x, centre, width) + wave * jnp.sin(x)
        return m**2 / 2 - sm.expect(site, m, var)

    def exact(weight, centre, width, var, wave):
        peak = lambda m: weight * norm.pdf(m, centre, np.sqrt(var + width**2))
        wave *= np.exp(-var / 2)
        slope = lambda m: m + peak(m) * (m - centre) / (var + width**2) - wave * np.cos(m)
        return minimum(lambda m: m**2 / 2 - peak(m) - wave * np.sin(m), slope)

    points = [
        (1.0, 0.3, 5e-3, 1.0, 0.0),
        (1.0, -3.1, 1e-4, 1.0, 0.4),
        (1e-6, 1.7, 2e-3, 1.0, 0.4),  # far lower than its background
        (3.0, 2.5, 1e-3, 0.09, 0.1),  # the equilibrium, 8 deviations from the other state
    ]
    controls = dict(zip(model.controls, np.array(points).T, strict=True))
    solution = solve(call, model, **controls)
    assert_right(solution, [exact(*point) for point in points])
    assert solution["m"][0] == pytest.approx(0.0841323171, abs=1e-10) and solution["m"][3] > 2


@pytest.mark.parametrize("call", CALLS)
def test_a_model_finds_weight_far_out(call):
    @sm.model(m=sm.Min())
    def model(m, b, c):
        site = lambda x: 1 + jnp.exp(b * x - b**2 / 2 + c)
        return m**2 / 2 - jnp.log(sm.expect(site, m)) / abs(b)

    def exact(b, c):
        f = lambda m: m**2 / 2 - np.logaddexp(0, b * m + c) / abs(b)
        return minimum(f, lambda m: m - np.sign(b) * special.expit(b * m + c))

    b, c = np.array([18, -25, 35, -35.0]), np.array([0, 1, 0, -15.0])
    solution = solve(call, model, b=b, c=c)
    assert_right(solution, list(map(exact, b, c)))
    assert solution["m"][0] == pytest.approx(0.9999999848, abs=1e-10)


@pytest.mark.slow
def test_weight_behind_an_overflow_is_not_converged():
    @sm.model(m=sm.Min())
    def model(m, b):
        return m**2 / 2 - jnp.log(sm.expect(lambda x: 1 + jnp.exp(x - b / 2) ** b, m)) / b

    with pytest.warns(sm.ConvergenceWarning):
        solution = sm.solve(model, b=[18.0, 35.0])
    assert solution.converged.tolist() == [True, False]
    assert solution["m"][0] == pytest.approx(0.9999999848, abs=1e-10)


@pytest.mark.slow
def test_the_flat_landscape_of_one_far_node_is_no_critical_state():
    @sm.model(t=sm.Min())
    def legendre(t, a):
        return jnp.log(sm.expect(lambda z: jnp.exp(t * z))) - a * t

    with pytest.warns(sm.ConvergenceWarning):
        solution = sm.solve(legendre, a=[20, -43.5, 39])
    assert solution.converged.tolist() == [True, False, False]
    assert solution["t"][0] == pytest.approx(20, rel=1e-10)


PEAKS = {
    "product": lambda u: jnp.exp(-0.5 * u * u),
    "odd": lambda u: u / jnp.cosh(u) ** 2,
    "hollow": lambda u: u**2 * jnp.exp(-(u**4)),
    "algebraic": lambda u: (1 + u * u) ** -6.0,
    "window": lambda u: jnp.tanh(u + 2) - jnp.tanh(u - 2),
    "cap": lambda u: jnp.maximum(0, 1 - u * u / 900) ** 3,
    "pair": lambda u: jnp.exp(-(u**2)) - jnp.exp(-((u - 700) ** 2)),
    "periodic": lambda u: jnp.exp(1e6 * (jnp.cos(u / 1e3) - 1)),
}


def mass_near(peak, centre, width):
    places = (0, 700, -2e3 * np.pi, 2e3 * np.pi)
    return width * sum(
        integrate.fixed_quad(
            lambda u: np.asarray(peak(u)) * norm.pdf(centre + width * u), p - 30, p + 30, n=600
        )[0]
        for p in places
    )


@pytest.mark.parametrize(
    "name",
    [n if n in ("product", "hollow") else pytest.param(n, marks=pytest.mark.slow) for n in PEAKS],
)
def test_the_cheapest_rule_finds_a_peak_of_any_shape(name):
    site = lambda x: PEAKS[name]((x - 0.77) / 1e-3) + jnp.cos(x)
    value, error = jax.jit(lambda: with_quadrature_error(lambda: sm.expect(site)))()
    exact = np.exp(-0.5) + mass_near(PEAKS[name], 0.77, 1e-3)
    assert abs(value - exact) < error + 2e-16 < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("name", PEAKS)
def test_the_finest_rule_resolves_it(name):
    site = lambda x: PEAKS[name]((x - 0.77) / 1e-3) + jnp.cos(x)
    exact = np.exp(-0.5) + mass_near(PEAKS[name], 0.77, 1e-3)
    assert sm.expect(site) == pytest.approx(exact, rel=1e-11)


def test_an_exponential_may_overflow_where_its_weight_lies():
    tilts = lambda b: sm.expect(lambda x: jnp.stack([jnp.exp(b * x) / 2, jnp.cosh(b * x)]))
    value, slope = jax.jit(lambda b: jax.jvp(tilts, (b,), (1.0,)))(-35.0)
    exact = np.exp(35**2 / 2) * np.array([0.5, 1])
    assert_allclose([value, slope], [exact, -35 * exact], rtol=1e-11)
