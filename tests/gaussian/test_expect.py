"""The default rule outside a model. Cases share a call, because each call compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import statmech_jax as sm


def slope(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def test_hard_integrands_match_their_closed_forms():
    cases = [
        (lambda x: jnp.exp(10 * x), np.exp(50)),
        (lambda x: x > 10, norm.sf(10)),
        (lambda x: jnp.log(abs(x)), -(np.euler_gamma + np.log(2)) / 2),
        (lambda x: abs(x - 1) < 1e-3, norm.sf(0.999) - norm.sf(1.001)),
        (lambda x: 1e6 / jnp.cosh(1e6 * (x - 0.77)) ** 2, 2 * norm.pdf(0.77)),
        (lambda x: jnp.log(x + 12) - jnp.log(2 * x + 24), -np.log(2)),  # NaN where it has no weight
        (lambda x: jnp.floor(x + 0.5) * x, 1 - 2 * np.exp(-2 * np.pi**2)),
    ]
    functions, exact = zip(*cases, strict=True)
    one = lambda i: sm.expect(lambda x: jnp.stack([f(x) for f in functions])[i])
    assert_allclose(jax.vmap(one)(jnp.arange(len(cases))), exact, rtol=1e-10)


def test_the_average_has_the_structure_of_the_integrand():
    found = sm.expect(lambda x: {"powers": x ** jnp.arange(3), "wave": (jnp.exp(1j * x),)}, 1, 2)
    assert_allclose(found["powers"], [1, 1, 3], rtol=1e-14)
    assert_allclose(found["wave"][0], np.exp(1j - 1), rtol=1e-14)


def test_derivatives_in_the_variance_hold_down_to_zero():
    def both(q):
        plain = lambda x: jnp.log(jnp.cosh(x))
        in_pieces = lambda x: abs(x) + jnp.log1p(jnp.exp(-2 * abs(x)))
        return sm.expect(lambda x: jnp.stack([plain(x), in_pieces(x)]), var=q)

    q = jnp.array([0, 1e-100, 1e-24, 1e-12, 1e-7])
    first, second = jax.jit(jax.vmap(lambda q: jax.jvp(slope(both), (q,), (1.0,))))(q)
    q = np.tile(q, (2, 1)).T
    assert_allclose(first, 1 / 2 - q / 2 + q**2, rtol=1e-13)
    assert_allclose(second, -1 / 2 + 2 * q, rtol=1e-11)


def test_derivatives_in_mean_and_variance_count_kinks_and_jumps():
    rough = lambda x: jnp.stack([jax.nn.relu(x), 1 + abs(x), jnp.sign(x)])
    m, v = np.array([0, 0.7, 1e-6, -1e-50, 3e5]), np.array([1, 0.5, 1e-12, 1e-100, 1e12])
    by_mean, by_var = jax.jit(jax.vmap(jax.jacrev(lambda m, v: sm.expect(rough, m, v), (0, 1))))(
        m, v
    )
    p, above = norm.pdf(0, m, np.sqrt(v)), norm.sf(0, m, np.sqrt(v))
    assert_allclose(by_mean.T, [above, 2 * above - 1, 2 * p], rtol=1e-11, atol=1e-16)
    assert_allclose(by_var.T, [p / 2, p, -m * p / v], rtol=1e-11, atol=1e-30)
    assert_allclose([*by_var[0, :2], by_mean[0, 2]], [0.19947, 0.39894, 0.79788], atol=5e-6)


def test_a_kink_and_a_jump_may_move_with_a_closed_over_value_even_in_a_loop():
    def average(a):
        rough = lambda b: sm.expect(lambda x: abs(x - a * b) + (jnp.sinh(x) > a))
        return jax.lax.map(rough, jnp.ones(1))[0]

    a = 0.4
    root = np.arcsinh(a)
    exact = norm.pdf(root) * (root / (1 + a**2) + a / (1 + a**2) ** 1.5) + 2 * norm.pdf(a)
    assert jax.jit(jax.grad(jax.grad(average)))(a) == pytest.approx(exact, rel=1e-11)


def test_jumps_inside_a_loop_are_found_and_may_move():
    def average(m, a):
        signs = lambda x: jax.lax.map(lambda b: jnp.sign(x - a * b), jnp.arange(2.0)).sum()
        return sm.expect(signs, m)

    exact = 2 * (norm.pdf(0) + norm.pdf(1)), -2 * norm.pdf(1)
    assert_allclose(jax.jit(jax.grad(average, (0, 1)))(0.0, 1.0), exact, rtol=1e-11)


def test_an_integrand_may_close_over_a_complex_value():
    def wave(k):
        exponent = 1j * k
        return sm.expect(lambda x: jnp.exp(exponent * x), 1.0).real

    exact = -np.exp(-0.125) * (np.sin(0.5) + 0.5 * np.cos(0.5))
    assert jax.jit(jax.grad(wave))(0.5) == pytest.approx(exact, rel=1e-13)


def bisect(residual):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        above = residual(middle) > 0
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    return jax.lax.fori_loop(0, 55, halve, (-100.0, 100.0))[0]


def polished_root(x, a):
    y = jax.lax.stop_gradient(bisect(lambda y: a * y - x))
    for _ in range(2):
        y -= (a * y - x) / a
    return y


def root_of_stopped_values(x, a):
    x0, a0 = jax.lax.stop_gradient((x, a))
    y = bisect(lambda y: a0 * y - x0)
    return y - (a * y - x) / a


def implicit_root(x, a):
    return jax.lax.custom_root(
        lambda y: a * y - x, 0.0, lambda f, _: bisect(f), lambda g, y: y / g(1.0)
    )


@pytest.mark.parametrize(
    "root",
    [
        polished_root,
        *(pytest.param(r, marks=pytest.mark.slow) for r in (root_of_stopped_values, implicit_root)),
    ],
)
def test_a_loop_that_no_derivative_passes_through_gives_no_warning(root):
    slope_of_average = jax.grad(lambda a: sm.expect(lambda x: root(x, a) ** 2))
    assert jax.jit(slope_of_average)(2.0) == pytest.approx(-2 / 2**3, rel=1e-12)


@pytest.mark.parametrize("name", ["_price", "tanh"])
def test_a_kink_is_seen_in_a_function_of_any_name(name):
    def kinked(x):
        return jnp.maximum(x - 1, 0)

    kinked.__name__ = kinked.__qualname__ = name
    kinked = jax.custom_jvp(kinked)
    kinked.defjvp(lambda x, dx: (kinked(*x), (x[0] > 1) * dx[0]))
    assert sm.extend.switch_values(kinked, jnp.array(3.0)).tolist() == [2]


def test_a_covariance_may_be_singular():
    agree = lambda x: jnp.sign(x[0]) * jnp.sign(x[1])
    at = lambda c: sm.expect(agree, [0, 0], jnp.array([[4, 2 * c], [2 * c, 1]]))
    c = np.array([-0.3, 0.999, 1.0])
    assert_allclose(jax.vmap(at)(c), 2 / np.pi * np.arcsin(c), rtol=1e-12)


def test_a_nested_average_keeps_the_derivative_of_its_outer_jump():
    average = lambda a: sm.expect(lambda x: sm.expect(lambda y: jnp.sign(x - a) * y * y, var=3))
    assert slope(average)(jnp.array(0.5)) == pytest.approx(-6 * norm.pdf(0.5), rel=1e-11)


@pytest.mark.parametrize(
    ("fn", "mean", "message"),
    [
        (lambda x: jnp.exp(x * x), 0.0, "not finite"),
        (lambda x: jnp.cos(x).prod(), np.zeros(12), "choose a rule"),
    ],
)
def test_what_does_not_converge_warns(fn, mean, message):
    with pytest.warns(sm.ConvergenceWarning, match=message):
        sm.expect(fn, mean)


def test_a_jitted_batch_warns_once_and_keeps_its_good_points():
    wave = jax.jit(jax.vmap(lambda k: sm.expect(lambda x: jnp.cos(k * x))))
    with pytest.warns(sm.ConvergenceWarning, match="off by about") as caught:
        found = np.asarray(wave(jnp.array([1, 1e4, 2e4])))
        jax.effects_barrier()
    assert len(caught) == 1
    assert found[0] == pytest.approx(np.exp(-0.5), rel=1e-14)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": 1.0}, TypeError, "must be a function"),
        ({"fn": lambda x: None}, TypeError, "returned nothing"),
        ({"fn": np.tanh}, TypeError, "jax.numpy"),
        ({"fn": lambda x: x if x > 0 else 0}, TypeError, "jnp.where"),
        ({"rule": 60}, TypeError, "sm.GaussHermite"),
        ({"mean": "0"}, TypeError, "mean = '0'"),
        ({"mean": np.eye(2)}, ValueError, "jax.vmap"),
        ({"var": -1}, ValueError, "outside its range"),
        ({"var": [1, 2]}, ValueError, "var has shape"),
        ({"mean": [0, 0], "var": [[1, 2], [2, 1]]}, ValueError, "eigenvalue -1"),
        ({"mean": [0, 0], "var": [[1, 0], [0.5, 1]]}, ValueError, "not symmetric"),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, error, message):
    with pytest.raises(error, match=message):
        sm.expect(**{"fn": jnp.sum, **arguments})
