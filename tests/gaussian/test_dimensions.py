"""The default rule in two to four dimensions, against closed forms and SciPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize
from scipy.stats import norm

import statmech_jax as sm
from statmech_jax.core.refinement import QuadratureLevel, tracing
from statmech_jax.gaussian.integrand import trace_integrand
from statmech_jax.gaussian.planes import has_planes

slow = pytest.mark.slow


def derivatives(average):
    """Two derivatives in the first argument, without the nested lines, which compile slowly."""

    def both(t, *others):
        with tracing(QuadratureLevel(3, 0), lean=True):
            return jnp.stack(jax.jvp(jax.grad(lambda t: average(t, *others)), (t,), (1.0,)))

    return jax.jit(both)


@pytest.mark.parametrize("dim", [2, *(pytest.param(d, marks=slow) for d in (3, 4))])
def test_derivatives_in_a_covariance_hold_where_it_is_singular(dim):
    k, mean = np.linspace(0.5, 0.2, dim), np.linspace(-0.3, 0.4, dim)
    step = np.eye(dim) + 0.3 * np.cos(np.outer(k, k))
    wave = lambda t, x: jnp.cos((1 + t) * k @ x)
    damping = lambda t, cov: jnp.exp(-((1 + t) ** 2) * k @ (cov + t * step) @ k / 2)
    found = derivatives(lambda t, cov: sm.expect(partial(wave, t), mean + t, cov + t * step))
    exact = derivatives(lambda t, cov: wave(t, mean + t) * damping(t, cov))
    for cov in (0 * step, 1 + 0 * step, np.eye(dim), np.diag(1e-20 ** np.arange(dim))):
        assert_allclose(found(0.0, cov), exact(0.0, cov), rtol=1e-11)


def test_a_kink_keeps_its_derivatives_up_to_a_correlation_of_one():
    hinge = lambda x: jax.nn.relu(1 - jnp.sign(x[0]) * x[1])
    c = np.array([-0.4, 0.5, 0.999, 1 - 1e-9, 1.0])
    at = derivatives(lambda c: sm.expect(hinge, jnp.zeros(2), c + (1 - c) * jnp.eye(2)))
    found = np.array([at(one) for one in c])
    sd = np.sqrt(np.maximum(1 - c**2, 1e-20))
    assert_allclose(found[:, 0], -2 * norm.pdf(0) * norm.cdf(1 / sd), rtol=1e-11)
    assert_allclose(found[:, 1], -2 * norm.pdf(0) * norm.pdf(1 / sd) * c / sd**3, atol=3e-8)


@pytest.mark.parametrize("dim", [2, pytest.param(3, marks=slow)])
def test_jumps_may_move_with_a_closed_over_value(dim):
    cov = np.array([[2, -0.9, 0.4], [-0.9, 1, 0.1], [0.4, 0.1, 0.7]])[:dim, :dim]
    edge = lambda a: a ** np.arange(1, dim + 1)
    found = derivatives(lambda a: sm.expect(lambda x: (x > edge(a)).all(), np.zeros(dim), cov))
    exact = derivatives(lambda a: sm.special.orthant(-edge(a), cov))
    assert_allclose(found(0.3), exact(0.3), rtol=1e-10)


PLACE = np.array([0.37, -0.81, 0.2, 0.55])
DENSITY = norm.pdf(PLACE)


def squared_distance(x):
    return ((x - PLACE[: len(x)]) ** 2).sum()


HIDDEN = {
    "peak": (
        lambda x: 1 + jnp.exp(-squared_distance(x) / 2e-6) / (2e-6 * np.pi),
        1 + norm.pdf(PLACE[:2], scale=np.sqrt(1 + 1e-6)).prod(),
    ),
    "ridge": (
        lambda x: 1 + 1e4 / jnp.cosh(1e4 * (x[1] + 0.81)) ** 2,
        1 + 2 * DENSITY[1] * (1 + (0.81**2 - 1) * np.pi**2 / 24e8),
    ),
    "pole": (
        lambda x: 1 + 1e-42 / (1e-48 + squared_distance(x) ** 6),
        1 + 1e-2 * DENSITY[:2].prod() * np.pi**2 / 3,
    ),
    "far weight": (lambda x: 1 + jnp.exp(20 * x[1] - 200), 2),
    "disc": (lambda x: (x * x).sum() < 1, 1 - np.exp(-0.5)),
    "window": (lambda x: abs(x[0] - x[1] - 1) < 1e-6, 2e-6 * norm.pdf(1, scale=2**0.5)),
    "far step": (lambda x: x[0] > 11, norm.sf(11)),
}


@pytest.mark.parametrize(
    "name", [name if name == "peak" else pytest.param(name, marks=slow) for name in HIDDEN]
)
def test_what_no_grid_resolves_is_still_right(name):
    fn, exact = HIDDEN[name]
    assert_allclose(sm.expect(fn, np.zeros(2)), exact, rtol=1e-10)


def test_four_dimensions_reach_ten_digits():
    squares = lambda x: (jnp.tanh(x) ** 2).prod()
    exact = integrate.quad(lambda x: np.tanh(x) ** 2 * norm.pdf(x, 0.2), -12, 12, epsabs=1e-14)[0]
    assert_allclose(sm.expect(squares, np.full(4, 0.2)), exact**4, rtol=1e-10)


@slow
def test_a_narrow_peak_in_four_dimensions_warns():
    with pytest.warns(sm.ConvergenceWarning):
        sm.expect(lambda x: 1 + jnp.exp(-1e6 * squared_distance(x)), np.zeros(4))


@slow
def test_a_slope_is_refined_where_the_value_is_zero_by_symmetry():
    slope = jax.grad(lambda m: sm.expect(lambda x: jax.lax.erf(4 * x[0] + x[1]), m * jnp.ones(3)))
    assert_allclose(slope(0.0), 10 / np.sqrt(35 * np.pi), rtol=1e-11)


@pytest.mark.parametrize("dim", [2, *(pytest.param(d, marks=slow) for d in (3, 4))])
def test_the_solver_refines_the_grids(dim):
    @sm.model(q=sm.Max(0, 1))
    def sk(q, T):
        sites = lambda x: sm.special.log2cosh(x / T).mean()
        return -((1 - q) ** 2) / (4 * T) - T * sm.expect(
            sites, jnp.zeros(dim), q * (0.6 * jnp.eye(dim) + 0.4)
        )

    def residual(q):
        square = lambda z: np.tanh(np.sqrt(q) * z / 0.6) ** 2 * norm.pdf(z)
        return q - integrate.quad(square, -12, 12, epsabs=1e-14)[0]

    solution = sm.solve(sk, T=np.array([0.6, 1.5]))
    assert solution.status.tolist() == [sm.Status.OK, sm.Status.BOUNDARY]
    assert_allclose(solution["q"], [optimize.brentq(residual, 0.1, 1, xtol=1e-15), 0], rtol=1e-10)


@slow
@pytest.mark.optimized  # it runs for longer than it compiles
def test_a_narrow_peak_makes_a_state_of_its_own():
    @sm.model(m=sm.Min(-3, 3))
    def well(m, width):
        peak = lambda x: jnp.exp(-squared_distance(x) / (2 * width**2)) / (2 * np.pi * width**2)
        return (m + 1) ** 2 / 2 - 5 * sm.expect(peak, jnp.stack([m, PLACE[1]]), 0.25)

    var = 0.25 + 1e-3**2
    slope = lambda m: (
        m + 1 + 5 * (m - 0.37) / var * np.exp(-((m - 0.37) ** 2) / (2 * var)) / (2 * np.pi * var)
    )
    solution = sm.solve(well, width=1e-3)
    assert solution.converged
    assert_allclose(solution["m"], optimize.brentq(slope, 0, 0.37, xtol=1e-15), rtol=1e-10)


@slow
def test_an_average_goes_on_past_the_bound_of_a_matrix():
    def wave(c):
        with tracing(QuadratureLevel(0, 0), lean=True, continued=True):
            return sm.expect(
                lambda x: jnp.cos(x[0] - x[1] / 2), jnp.zeros(2), c + (1 - c) * jnp.eye(2)
            )

    assert_allclose(
        jax.jit(jax.value_and_grad(wave))(1.01), np.exp(-0.12) * np.array([1, 0.5]), rtol=1e-12
    )


@slow
@pytest.mark.parametrize("nested_lines", [None, True])
def test_jit_compiles_nested_lines_only_if_it_is_asked_to(nested_lines):
    fn, exact = HIDDEN["ridge"]
    model = sm.model(m=sm.Min())(lambda m, a: m**2 / 2 - m * sm.expect(fn, jnp.full(2, a)))
    options = sm.Options(starts=1, nested_lines=nested_lines)
    solution = jax.jit(lambda a: sm.solve(model, a=a, options=options))(0.0)
    assert solution.status == (sm.Status.OK if nested_lines else sm.Status.INEXACT)
    assert abs(solution["m"] - exact) <= solution.error


@slow
def test_jumps_on_one_plane_move_each_with_its_own_value():
    steps = lambda a, x: jnp.sign(x.sum() - a[0]) + 3 * jnp.sign(x.sum() - a[1])
    slopes = jax.grad(lambda a: sm.expect(lambda x: steps(a, x), jnp.zeros(2)))(jnp.full(2, 0.3))
    assert_allclose(slopes, np.array([-2, -6]) * norm.pdf(0.3, scale=np.sqrt(2)), rtol=1e-10)


def test_the_sign_of_a_product_has_the_planes_of_its_factors():
    parity = lambda x: jnp.sign(x[0] * x[1])
    assert has_planes(trace_integrand(parity, (2,))[0], 2)
    cov = np.array([[1, 0.5], [0.5, 1]])
    assert sm.expect(parity, np.zeros(2), cov) == pytest.approx(1 / 3, rel=1e-12)
