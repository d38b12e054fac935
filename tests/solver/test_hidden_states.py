"""States that no scattered start reaches, and better points that refute a winner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq

import statmech_jax as sm
from statmech_jax.solver.landscape import Landscape

slow = pytest.mark.slow
CALLS = [pytest.param(lambda f: f, id="plain"), pytest.param(jax.jit, id="jit", marks=slow)]


def entropy(m):
    return -sm.special.xlogx((1 + m) / 2) - sm.special.xlogx((1 - m) / 2)


@pytest.mark.parametrize("call", CALLS)
def test_a_pattern_among_twenty_spins_is_found(call):
    pattern, T = np.random.default_rng(0).choice([-1.0, 1.0], 20), np.linspace(0.1, 0.35, 6)

    @sm.model(m=sm.Min(-1, 1, shape=20))
    def planted(m, T):
        overlap = pattern @ m / 20
        return -(overlap**4) / 4 - 0.001 * overlap - T * entropy(m).mean(), {"overlap": overlap}

    solution = call(lambda T: sm.solve(planted, T=T))(T)
    exact = [brentq(lambda M, T=t: M - np.tanh((M**3 + 0.001) / T), 0.9, 1, xtol=1e-15) for t in T]
    assert solution.converged.all()
    assert_allclose(solution["overlap"], exact, rtol=1e-10)


def needle(x, c, width):
    return jnp.exp(-((x - c) ** 2) / (2 * width**2))


@sm.model(x=sm.Min())
def well(x, c, width):
    return x**2 / 2 - needle(x, c, width)


def bottom(c, width):
    slope = lambda x: x + (x - c) / width**2 * np.exp(-((x - c) ** 2) / (2 * width**2))
    return brentq(slope, c - width, c, xtol=1e-15)


@pytest.mark.parametrize("call", CALLS)
def test_a_narrow_well_is_found(call):
    c, width = np.meshgrid(np.linspace(0.3, 1.2, 10), [0.05, 1e-3, 1e-6, 1e-10])
    solution = call(lambda c: sm.solve(well, c=c, width=width))(c)
    assert_array_equal(solution.status, sm.Status.OK)
    assert_allclose(solution["x"], np.vectorize(bottom)(c, width), rtol=1e-10)


@slow
def test_it_is_on_a_fine_grid_too():
    c = np.linspace(1.2, 1.6, 20_000)
    solution = sm.solve(well, c=c, width=0.01)
    onset = brentq(lambda c: float(well(bottom(c, 0.01), c, 0.01)), 1.2, 1.6)
    assert_array_equal(solution["x"] > 1, c < onset)


@pytest.mark.parametrize("call", CALLS)
def test_it_is_beside_an_average_too(call):
    model = sm.model(x=sm.Min())(lambda x, c: sm.expect(jnp.square, x) / 2 - needle(x, c, 1e-3))
    c = np.linspace(0.3, 1.2, 4)
    solution = call(lambda c: sm.solve(model, c=c))(c)
    assert_array_equal(solution.status, sm.Status.OK)
    assert_allclose(solution["x"], np.vectorize(bottom)(c, 1e-3), rtol=1e-10)


@pytest.mark.parametrize(
    "bell",
    [
        lambda u: 1 / (1 + u**2),
        lambda u: (1 + u * u) ** -1.5,
        lambda u: 1 / jnp.sqrt(u**4 + 1),
        lambda u: sm.special.tail(u - 2) - sm.special.tail(u + 2),
        lambda u: jnp.where(abs(u) < 0.01, (1 - 1e4 * u**2) ** 2, 0),
        lambda u: jnp.maximum(1 - u**2, 0) ** 2,
    ],
)
def test_so_is_a_well_of_another_shape(bell):
    model = sm.model(x=sm.Min())(lambda x, c: sm.expect(jnp.square, x) / 2 - bell((x - c) / 1e-3))
    c = np.linspace(0.3, 1.2, 4)
    solution = sm.solve(model, c=c)
    assert_array_equal(solution.status, sm.Status.OK)
    assert_allclose(solution["x"], c, atol=1e-3)


def test_bounds_settle_a_landscape_with_more_wells_than_starts_could_count():
    griewank = sm.model(x=sm.Min(-600, 500, shape=2))(
        lambda x: 1 + x @ x / 4000 - jnp.cos(x[0]) * jnp.cos(x[1] / 2**0.5)
    )
    solution = sm.solve(griewank)
    assert solution.status == sm.Status.OK
    assert_allclose(solution["x"], 0, atol=1e-9)


def test_a_given_number_of_starts_gets_no_help():
    assert abs(sm.solve(well, c=0.7, width=1e-3, options=sm.Options(starts=16))["x"]) < 1e-10


def test_a_needle_in_the_inner_variable_of_a_min_max_counts():
    @sm.model(x=sm.Min(), y=sm.Max())
    def saddle(x, y, c):
        return x**2 / 2 + x * y / 4 - y**2 / 2 + needle(y, c, 1e-3)

    c = np.array([0.3, 0.7, 1.2])
    solution = sm.solve(saddle, c=c)
    assert solution.converged.all()
    assert_allclose(solution["y"], c / (1 + 17 / 16 * 1e-6), rtol=1e-10)


def test_shallow_needles_do_not_crowd_a_broad_well_out_of_a_min_max():
    centres = np.array([[1.26393, 0.66575], [-1.80162, -0.54859], [0.59963, 1.31363]])
    widths, depths = np.array([0.001525, 0.003773, 0.234778]), np.array([0.0845, 0.1713, 0.137])

    @sm.model(z=sm.Min(shape=2), y=sm.Max())
    def saddle(z, y):
        wells = depths @ needle(z, centres, widths[:, None]).prod(1)
        return z @ z / 20 - wells - (y - z[0] / 2) ** 2

    solution = sm.solve(saddle)
    assert solution.converged
    assert_allclose(solution["z"], centres[2], atol=0.06)


def test_a_second_fixed_point_in_a_narrow_bump_is_noticed():
    bump = sm.equations(x=sm.Unknown())(lambda x, c, w: {"x": (c + w / 10) * needle(x, c, w)})
    with pytest.warns(sm.ConvergenceWarning, match="116 of 116 points are AMBIGUOUS"):
        sm.solve(bump, c=np.linspace(0.3, 1.7, 29)[:, None], w=[1e-2, 1e-3, 1e-5, 1e-7])


def test_a_better_point_refutes_the_winner_though_it_is_no_state():
    with pytest.warns(sm.ConvergenceWarning):
        assert not sm.solve(sm.model(x=sm.Min())(lambda x: x**2 - jnp.exp(x) / 100)).converged


def test_an_overflow_is_no_better_point():
    magnet = sm.model(m=sm.Min())(lambda m, T: m**2 / 2 - T * jnp.log(jnp.cosh(m / T)))
    solution = sm.solve(magnet, T=[0.01, 0.5, 2])
    assert_array_equal(solution.status, sm.Status.OK)
    assert_allclose(solution["m"], [1, 0.9575040240772688, 0], atol=1e-12)


def test_states_on_kinks_compete_by_their_own_f():
    knots, T = np.linspace(-1, 1, 41), np.linspace(0.6, 0.9, 13)
    table = np.asarray(entropy(knots))
    model = sm.model(m=sm.Min(-1, 1))(
        lambda m, T: -(m**2) / 2 - 0.1 * m - T * jnp.interp(m, knots, table)
    )
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        solution = sm.solve(model, T=T)
    f = -(knots**2) / 2 - 0.1 * knots - T[:, None] * table
    assert_allclose(solution["m"], knots[f.argmin(1)], atol=1e-8)
    assert_allclose(solution.free_energy, f.min(1), atol=1e-9)


def test_mirror_images_of_a_fixed_point_have_one_status():
    magnet = sm.equations(m=sm.Unknown(-1, 1))(lambda m, T: {"m": jnp.tanh(m / T)})
    with pytest.warns(sm.ConvergenceWarning, match="2 of 3 points are AMBIGUOUS"):
        up, down, unstable = sm.states(magnet, T=0.5)
    assert (up.status, down.status, unstable.status) == (*[sm.Status.AMBIGUOUS] * 2, sm.Status.OK)


@sm.equations(M=sm.Unknown(0), q=sm.Unknown(0))
def ecosystem(M, q, sigma):
    """The cavity equations of Lotka–Volterra, whose abundances diverge at a large sigma."""
    moment = lambda k: sm.expect(lambda x: jnp.maximum(x, 0) ** k, 1 - 4 * M, sigma**2 * q)
    return {"M": moment(1), "q": moment(2)}


def test_a_point_without_a_state_takes_few_more_steps(monkeypatch):
    lanes, expansion = [], Landscape.expansion
    counted = lambda self, r: lanes.append(r.shape[1]) or expansion(self, r)
    monkeypatch.setattr(Landscape, "expansion", counted)
    assert sm.solve(ecosystem, sigma=np.linspace(0.2, 1.3, 5)).converged.all()
    with_a_state = len(lanes)
    with pytest.warns(sm.ConvergenceWarning, match="5 of 5 points are FAILED"):
        sm.solve(ecosystem, sigma=np.linspace(3.5, 6, 5))
    assert len(lanes) - with_a_state < 5 * with_a_state
