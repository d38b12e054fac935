"""`sm.average` against closed forms, and in models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, pi
from numpy.testing import assert_allclose
from scipy import special

import statmech_jax as sm
from statmech_jax import laws as L
from tests.laws.reference import columns

slow = pytest.mark.slow
gamma = lambda k: L.Density(lambda x: x ** (k - 1) * jnp.exp(-x - jax.lax.lgamma(k)), 0)
spike = lambda p: L.Mixture([L.Discrete(1), L.Normal(0, 2), L.Normal(1, p)], [1 - p, p / 2, p / 2])


@pytest.mark.parametrize(
    ("law", "square", "values"),
    [
        (L.StudentT, lambda nu: nu / (nu - 2), [2.5, 49, 51, 1e7]),
        (L.MarchenkoPastur, lambda r: 1 + r, [0.3, 1, 2]),
        (L.Poisson, lambda r: r + r * r, [0, 0.5, 30, 1e5]),
        (spike, lambda p: 1 + p / 2 + p * p / 2, [0, 0.3, 1]),
        pytest.param(
            lambda b: L.Uniform(-1, b), lambda b: (1 - b + b * b) / 3, [-1, 2], marks=slow
        ),
        pytest.param(L.Laplace, lambda s: 2 * s * s, [0, 0.1, 1e4], marks=slow),
        pytest.param(L.Semicircle, lambda r: r * r / 4, [0, 3], marks=slow),
        pytest.param(gamma, lambda k: k + k * k, [0.3, 1, 7], marks=slow),
    ],
    ids=["student", "marchenko", "poisson", "mixture", "uniform", "laplace", "wigner", "density"],
)
def test_the_second_moment_and_its_slope_in_the_parameter(law, square, values):
    both = lambda f: jax.vmap(jax.value_and_grad(f))(jnp.array(values, float))
    found = both(lambda p: sm.average(lambda x: x * x, law(p)))
    assert_allclose(found, both(square), rtol=1e-10, atol=1e-13)


def test_the_resolvent_of_marchenko_and_pastur():
    rows = columns("marchenko_pastur")
    resolvent = lambda ratio, z: sm.average(lambda x: 1 / (x + z), L.MarchenkoPastur(ratio))
    assert_allclose(jax.vmap(resolvent)(rows["ratio"], rows["z"]), rows["value"], rtol=1e-12)


def test_a_magnet_in_a_lorentzian_field():
    @sm.equations(m=sm.Unknown(0, 1))
    def magnet(m, T, width):
        return {"m": sm.average(lambda h: jnp.tanh((m + h) / T), L.Cauchy(width))}

    rows = columns("lorentz_field")
    sol = sm.solve(magnet, T=rows["T"], width=rows["width"])
    assert sol.converged.all()
    assert_allclose(sol["m"], rows["m"], rtol=1e-10)


def test_a_mean_that_does_not_exist_is_never_converged():
    @sm.equations(m=sm.Unknown(), options=sm.Options(starts=1))
    def mean(m, nu):
        return {"m": sm.average(lambda x: 1 + x, L.StudentT(nu))}

    with pytest.warns(sm.ConvergenceWarning, match="diverges"):
        sol = sm.solve(mean, nu=[0.5, 1, 1.5])
    assert sol.converged.tolist() == [False, False, True]
    assert_allclose(sol["m"][2], 1, rtol=1e-10)


def test_a_moment_is_not_cut_off_where_the_density_underflows():
    with pytest.warns(sm.ConvergenceWarning):
        assert np.isnan(sm.average(lambda x: x**3, L.StudentT(3)))


@slow
def test_a_force_that_is_exactly_zero_around_the_mean():
    @sm.equations(m=sm.Unknown(), options=sm.Options(starts=1))
    def squared(m, mean):
        force = lambda x: sm.prox(lambda z: jnp.maximum(-z, 0), x, 50.0) - x
        return {"m": sm.average(lambda x: force(x) ** 2, L.Normal(mean))}

    sol = sm.solve(squared, mean=1.0)
    assert sol.converged
    assert_allclose(sol["m"], 2 * special.ndtr(-1) - (2 * pi * np.e) ** -0.5, rtol=1e-10)


@slow
def test_a_jump_far_in_a_heavy_tail_has_the_density_as_its_slope():
    a = np.array([0, 1, 1e3, -1e6])
    slope = jax.vmap(jax.grad(lambda a: sm.average(lambda x: 1.0 * (x > a), L.Cauchy())))(a)
    assert_allclose(slope, -1 / pi / (1 + a * a), rtol=1e-12)


def test_each_variable_goes_to_its_own_argument():
    laws = L.Normal(2, 3), L.Discrete([1, 2], [0.25, 0.75]), L.Poisson(5)
    assert_allclose(sm.average(lambda *x: x, *laws), [2, 1.75, 5], rtol=1e-13)


def test_a_value_without_weight_need_not_be_finite():
    found = jax.jit(lambda w: sm.average(jnp.log, L.Discrete([0, 2], w)))(jnp.array([0, 1.0]))
    assert found == sm.average(jnp.log, L.Discrete([0, 2], [0, 1])) == np.log(2)


@pytest.mark.parametrize(
    ("fn", "laws", "exact"),
    [
        (lambda x, y: abs(x + y), (L.Laplace(), L.Laplace()), 1.5),
        (lambda x, y: 1.0 * (x > y), (L.Normal(1), L.Normal()), special.ndtr(0.5**0.5)),
        (lambda x, y, z: jnp.cos(x + y) * z, (L.Normal(), L.Normal(), L.Uniform()), 0.5 / np.e),
        (jnp.log, (L.MarchenkoPastur(1),), -1),
        (lambda x: 1 / (0.01j - x), (L.Semicircle(),), 0.5j * (0.01 - 4.0001**0.5)),
    ],
    ids=["two", "two normal", "three", "hard edge", "resolvent"],
)
@slow
def test_a_closed_form(fn, laws, exact):
    assert_allclose(sm.average(fn, *laws), exact, rtol=1e-11)


@slow
def test_robust_regression_as_printed():
    huber = lambda z: jnp.where(abs(z) < 1, z**2 / 2, abs(z) - 1 / 2)

    @sm.model(m=sm.Min(), q=sm.Min(lambda m: m**2), V=sm.Max(0), options=sm.Options(starts=1))
    def robust(m, q, V, alpha, lam, nu):
        laws = L.Normal(0, mse := 1 - 2 * m + q), L.StudentT(nu)
        data = sm.average(lambda x, e: sm.moreau(huber, x + e, V) - huber(e), *laws)
        return lam * q / 2 - (q - m**2) / (2 * V) + alpha * data, {"mse": mse}

    rows = columns("huber")
    exact, sol = rows.pop("mse"), sm.solve(robust, **rows)
    assert sol.converged.all()
    assert_allclose(sol["mse"], exact, rtol=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.Discrete([1, 2], [0.5, 0.6]), "weights sum to 1.1"),
        (lambda: L.Discrete([1, 2], [1.5, -0.5]), "weights.*negative"),
        (lambda: L.Discrete([1, 2], [1]), "weights has shape"),
        (lambda: L.Discrete([]), "values is empty"),
        (lambda: L.Mixture([L.Normal(), 0], [0.5, 0.5]), "laws = "),
        (lambda: L.Mixture([L.Normal()], [0.9]), "weights sum to 0.9"),
        (lambda: L.Normal(0, -1), r"var = -1.0 is outside its range \[0, inf\)"),
        (lambda: L.StudentT(0), "nu = 0.0"),
        (lambda: L.Uniform(1, 0), "lower = 1"),
        (lambda: L.Uniform(0, inf), "upper = inf"),
        (lambda: L.Cauchy([1, 2]), "scale has shape"),
        (lambda: L.Poisson(1e12), "rate = "),
        (lambda: L.Density(lambda x: x, 0, 1), "pdf is not normalised.* 0.5"),
        (lambda: L.Density(lambda x: 4 * x - 1, 0, 1), "pdf is negative"),
        (lambda: sm.average(jnp.abs), "at least one law"),
        (lambda: sm.average(jnp.abs, L.Normal), "law = "),
        (lambda: sm.average(lambda *x: x, *[L.Uniform()] * 4), "at most 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_bad_weights_that_are_hidden_give_nan():
    assert np.isnan(jax.jit(lambda w: sm.average(jnp.abs, L.Discrete([1, 2], [w, w])))(0.4))


@slow
def test_a_density_that_is_hidden_and_not_normalised_gives_nan():
    mean = lambda c: sm.average(lambda x: x, L.Density(lambda x: c * x, 0, 1))
    with pytest.warns(sm.ConvergenceWarning):
        found = np.asarray(jax.vmap(mean)(jnp.array([2, 2.1])))
    assert_allclose(found, [2 / 3, np.nan], rtol=1e-13)


def test_derivatives_that_rounding_swamps_as_the_gap_of_a_spectrum_closes_are_nan():
    resolvent = lambda r: sm.average(lambda x: 1 / (x + 0.1), sm.laws.MarchenkoPastur(r))
    exact = lambda r: (jnp.sqrt((1.1 - r) ** 2 + 0.4 * r) - (1.1 - r)) / (0.2 * r)
    ratios = jnp.array([1 - 1e-6, 1, np.nextafter(1, 2), 1 + 1e-6])
    slope, bend = jax.jvp(jax.vmap(jax.grad(resolvent)), (ratios,), (jnp.ones(4),))
    np.testing.assert_allclose(slope, jax.vmap(jax.grad(exact))(ratios), rtol=1e-9)
    np.testing.assert_allclose(bend[::3], jax.vmap(jax.hessian(exact))(ratios[::3]), rtol=1e-7)
    assert np.isnan(bend[1:3]).all()
    assert np.isnan(jax.grad(lambda r: sm.average(jnp.log, sm.laws.MarchenkoPastur(r)))(1.0))
