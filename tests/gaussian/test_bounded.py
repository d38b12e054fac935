"""Integrands whose features no fixed set of samples would find, or that have no bound."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy import integrate, special
from scipy.stats import norm

import statmech_jax as sm

slow = pytest.mark.slow
CENTRES = np.array([0.37, 1.23])


def in_a_model(average, starts=None, **controls):
    """A solution whose state is the average."""
    model = sm.model(m=sm.Min())(lambda m, a: m**2 / 2 - m * average(a))
    return sm.solve(model, options=sm.Options(starts=starts), **controls)


def assert_covered(solution, exact, rtol=1e-10):
    assert solution.converged.all()
    assert_allclose(solution["m"], exact, rtol=rtol)
    assert (abs(solution["m"] - exact) <= solution.error + 1e-15).all()


def quad(function, *edges):
    piece = lambda a, b: integrate.quad(lambda x: function(x) * norm.pdf(x), a, b, epsabs=1e-15)[0]
    return sum(map(piece, edges, edges[1:]))


LOOPS = {
    "map": lambda term: lax.map(term, CENTRES).sum(),
    "scan": lambda term: lax.scan(lambda total, c: (total + term(c), None), 0.0, CENTRES)[0],
    "fori": lambda term: lax.fori_loop(0, 2, lambda i, s: s + term(jnp.take(CENTRES, i)), 0.0),
    "cond": lambda term: sum(lax.cond(c > 1, term, lambda c: 1.0 * term(c), c) for c in CENTRES),
}


@pytest.mark.parametrize("loop", [n if n == "map" else pytest.param(n, marks=slow) for n in LOOPS])
def test_narrow_peaks_count_inside_a_loop(loop):
    pdf = jax.scipy.stats.norm.pdf
    average = lambda a: sm.expect(lambda x: 1 + LOOPS[loop](lambda c: pdf(x, c, a)))
    widths = np.array([1e-3, 1e-5])
    exact = 1 + norm.pdf(CENTRES[:, None], scale=np.hypot(1, widths)).sum(0)
    assert exact[0] == pytest.approx(1.55978, abs=1e-5)
    assert_covered(in_a_model(average, a=widths), exact)


def test_the_windows_of_a_curved_comparison_count():
    a, turns = np.linspace(0.1, 1, 10), 2 * np.pi * np.arange(-2, 3)[:, None]
    exact = 1 + (
        norm.cdf(a + turns + np.arccos(0.9999)) - norm.cdf(a + turns - np.arccos(0.9999))
    ).sum(0)
    assert exact[0] == pytest.approx(1.01123, abs=1e-5)
    windows = lambda a: sm.expect(lambda x: 1 + (jnp.cos(x - a) > 0.9999))
    assert_covered(in_a_model(windows, a=a), exact)


@slow
def test_a_window_counts_inside_a_sum_over_a_loop_and_between_overflows():
    looped = lambda x: LOOPS["fori"](lambda c: 1.0 * (abs(x - c) < 1e-4))
    overflowing = lambda x: 1.0 * (jnp.exp(1e7 * (x - 0.3) ** 2) < np.exp(10))
    width = lambda centre, half: norm.cdf(centre + half) - norm.cdf(centre - half)
    exact = width(CENTRES, 1e-4).sum(), width(0.3, 1e-3)
    assert_allclose([sm.expect(looped), sm.expect(overflowing)], exact, rtol=1e-10)


def test_weight_counts_however_far_out_it_lies():
    far = lambda b: sm.expect(lambda x: 1 + jnp.exp(b * x - b**2 / 2))
    assert_covered(in_a_model(far, a=np.array([60, 80, -100.0])), np.full(3, 2.0))


@slow
@pytest.mark.parametrize(
    "form", [lambda x, b: jnp.exp(x - b / 2) ** b, lambda x, b: 1 / jnp.exp(b**2 / 2 - b * x)]
)
def test_far_weight_that_overflows_is_not_converged(form):
    with pytest.warns(sm.ConvergenceWarning):
        solution = in_a_model(lambda b: sm.expect(lambda x: 1 + form(x, b)), a=[70.0, 3000.0])
    assert not solution.converged.any()


def relaxed(y):
    """The root of σ³ − σ = y that relaxation from 0 reaches, which jumps at y = 0."""
    relax = lambda g, start: lax.fori_loop(0, 400, lambda _, s: s - 0.3 * g(s) / (1 + s * s), start)
    return lax.custom_root(lambda s: s**3 - s - y, 0.0, relax, lambda g, b: b / g(1.0))


def test_a_root_that_jumps_warns_if_the_jump_moves_with_a_closed_over_value():
    assert jax.grad(lambda h: sm.expect(relaxed, h))(0.3) == pytest.approx(1.04925, abs=1e-5)
    with pytest.warns(sm.ConvergenceWarning, match="root that jumps"):
        jax.grad(lambda h: sm.expect(lambda x: relaxed(x + h)))(0.3)
        jax.effects_barrier()


def test_the_error_covers_many_knots_and_a_singularity():
    knots = np.linspace(-8, 8, 161)
    table = lambda a: sm.expect(lambda x: jnp.interp(a * x, knots, np.cos(knots)))
    exact = quad(lambda x: np.interp(x, knots, np.cos(knots)), -12, *knots, 12)
    assert_covered(in_a_model(table, a=np.ones(1)), exact)
    exact = 2**-0.25 * special.gamma(0.25) / np.sqrt(np.pi)
    assert sm.expect(lambda x: abs(x) ** -0.5) == pytest.approx(exact, rel=1e-13)


@slow
def test_the_error_covers_a_singularity_that_floats_do_not_resolve():
    with pytest.warns(sm.ConvergenceWarning):
        solution = in_a_model(lambda a: sm.expect(lambda x: abs(x - a) ** -0.5), a=0.7)
    exact = 2**-0.25 * special.gamma(0.25) / np.sqrt(np.pi) * special.hyp1f1(0.25, 0.5, -0.245)
    assert abs(solution["m"] - exact) < solution.error < 1e-4


def test_the_error_covers_an_integrand_that_cancels_near_a_point():
    top = lambda c: 1 - 2 * sm.special.tail(c) - 2 * c * jax.scipy.stats.norm.pdf(c)
    solution = in_a_model(lambda a: sm.expect(lambda c: top(c) / c**2, a), a=np.array([0.4, 2.0]))
    form = lambda c: (mp.erf(c / mp.sqrt(2)) - 2 * c * mp.npdf(c)) / c**2
    with mp.workdps(50):
        exact = [
            float(mp.quad(lambda c, a=a: form(c) * mp.npdf(c, a), [-12, -1, 2, 5, 14]))
            for a in (0.4, 2)
        ]
    assert_covered(solution, np.array(exact))


@slow
def test_a_removable_pole_leaves_the_second_derivative_alone():
    spin = lambda u: jnp.log(jnp.sinh(u) / u)
    curvature = jax.jit(jax.grad(jax.grad(lambda m: sm.expect(lambda z: spin(m + z)))))(0.3)
    with mp.workdps(50):
        form = lambda u: (1 / u**2 - 1 / mp.sinh(u) ** 2) * mp.npdf(u, 0.3)
        assert curvature == pytest.approx(float(mp.quad(form, [-12, -1, 2, 12])), rel=1e-9)


@slow
def test_an_iteration_that_is_written_out_is_not_bounded_step_by_step():
    def root(x):
        z = x
        for _ in range(14):
            z -= (z + jnp.tanh(z) / 2 - x) / (1 + 0.5 / jnp.cosh(z) ** 2)
        return z

    exact = integrate.quad(
        lambda z: z * z * (1 + 0.5 / np.cosh(z) ** 2) * norm.pdf(z + np.tanh(z) / 2),
        -12,
        12,
        epsabs=1e-14,
    )[0]
    assert sm.expect(lambda x: root(x) ** 2) == pytest.approx(exact, rel=1e-12)


@slow
def test_a_peak_in_the_plane_counts_in_nested_averages_whichever_way_it_lies():
    def peak(x, y):
        u, v = (x - 0.37 + y + 0.81) / 1e-4, (x - 0.37 - y - 0.81) / 3e-4
        return 1 + jnp.exp(-(u * u + v * v) / 2) / (3e-8 * np.pi)

    found = sm.expect(lambda x: sm.expect(lambda y: peak(x, y)))
    exact = 1 + 2 * norm.pdf(-0.44, scale=np.sqrt(2 + 1e-8)) * norm.pdf(
        1.18, scale=np.sqrt(2 + 9e-8)
    )
    assert found == pytest.approx(exact, rel=1e-10)


@slow
def test_a_rounded_kink_of_a_loss_is_resolved_in_the_plane():
    loss = lambda z: jnp.sqrt(1e-6 + (z - 1.3) * (z - 1.3))
    plane = lambda a: sm.expect(lambda x: sm.prox(loss, x[0] + x[1], a), jnp.zeros(2))
    assert_covered(
        in_a_model(plane, starts=1, a=0.5), sm.expect(lambda x: sm.prox(loss, x, 0.5), var=2.0)
    )


@slow
def test_the_correlation_map_of_a_relu_network_reaches_one():
    @sm.equations(c=sm.Unknown(-1, 1))
    def correlation(c, w):
        both = lambda x: jax.nn.relu(x[0]) * jax.nn.relu(x[1])
        return {"c": w * sm.expect(both, jnp.zeros(2), c + (1 - c) * jnp.eye(2)) + 1 - w / 2}

    solution = sm.solve(correlation, w=[1.0, 1.9])
    assert solution.converged.all()
    assert_allclose(solution["c"], 1, rtol=1e-10)


@slow
def test_newton_steps_in_a_loop_are_no_kink_in_three_dimensions():
    def norm_of_prox(x):
        def step(_, z):
            p = jax.nn.softmax(z)
            return z - jnp.linalg.solve(
                jnp.eye(3) + (jnp.diag(p) - jnp.outer(p, p)) / 2, z + p / 2 - x
            )

        return (lax.fori_loop(0, 8, step, x) ** 2).sum()

    found = sm.expect(norm_of_prox, jnp.zeros(3), 0.3)
    assert_allclose(
        found, sm.expect(norm_of_prox, jnp.zeros(3), 0.3, sm.GaussHermite(30)), rtol=1e-11
    )


def test_an_unwritten_kink_of_a_loss_is_refused_where_the_minimum_rests_on_it():
    loss = lambda z: jnp.sqrt((z - 0.7) ** 2)
    assert sm.prox(loss, 3.0, 1.0) == 2
    with pytest.raises(ValueError, match=r"jnp\.abs"):
        jax.grad(lambda x: sm.prox(loss, x, 1.0))(0.9)


def test_a_derivative_has_weight_where_its_integrand_has_none():
    tilted = lambda a, b: sm.expect(lambda x: 1 + a * jnp.exp(b * x - b * b / 2))
    response = jax.jit(jax.vmap(jax.grad(tilted), (None, 0)))(0.0, np.array([4, -25, 40, 100.0]))
    assert_allclose(response, 1, rtol=1e-11)
    slope = jax.grad(lambda m: sm.expect(jnp.sign, m))(10.0)
    assert slope == pytest.approx(2 * norm.pdf(10), rel=1e-11, abs=0)


def test_a_local_solve_feels_that_weight_however_small_its_factor():
    @sm.model(a=sm.Min())
    def tilted(a, b):
        return a**2 / 2 - sm.expect(lambda x: 1 + a * jnp.exp(b * x - b * b / 2))

    options = sm.Options(initial={"a": [[0], [1e-200], [1e-12]]})
    solution = sm.solve(tilted, b=[15.0, 60.0], options=options)
    assert solution.converged.all()
    assert_allclose(solution["a"], 1, rtol=1e-10)


@slow
def test_a_chosen_rule_may_lie_inside_the_default_one():
    inner = lambda h: sm.expect(lambda x: x * x, h, 1.0, sm.GaussHermite(8))
    assert sm.expect(inner) == pytest.approx(2, rel=1e-13)


def test_an_empty_batch_and_an_empty_output_have_empty_averages():
    assert jax.vmap(lambda m: sm.expect(jnp.tanh, m))(jnp.zeros(0)).shape == (0,)
    assert sm.expect(lambda x: jnp.zeros(0) * x).shape == (0,)


@slow
def test_a_variance_of_zero_gives_the_integrand_without_a_warning():
    assert sm.expect(jnp.sign, 0.0, 0.0) == 0
    assert sm.expect(lambda x: jnp.tanh(x) / x, 1e-3, 0.0) == pytest.approx(
        np.tanh(1e-3) / 1e-3, rel=1e-15
    )


@slow
def test_a_branch_cut_that_moves_warns():
    with pytest.warns(sm.ConvergenceWarning, match="no comparison shows"):
        jax.grad(lambda a: sm.expect(lambda x: jnp.arctan2(x - a, -1.0)))(0.3)
        jax.effects_barrier()


def test_jumps_and_kinks_at_one_place_move_each_with_its_own_value():
    def steps(a):
        return sm.expect(lambda x: jnp.sign(x - a[0]) + 3 * jnp.sign(x - a[1]) + (x > 0.3), 0.1)

    places = np.array([[0.3, 0.3], [0.1, 0.1], [0, 0], [-2, 0.3]])
    slopes = jax.jit(jax.vmap(jax.grad(steps)))(places)
    assert_allclose(slopes, [-2, -6] * norm.pdf(places, 0.1), rtol=1e-12)
    kinks = lambda a: sm.expect(lambda x: abs(x - a) + 3 * abs(x) + abs(x + 2 * a), 0.4)
    assert jax.hessian(kinks)(0.0) == pytest.approx(10 * norm.pdf(0.4), rel=1e-12)


@slow
@pytest.mark.parametrize("odd", [lambda u: u**5, lambda u: u * u * u, lambda u: u * abs(u)])
def test_a_jump_at_a_multiple_zero_moves_like_any_other(odd):
    places = np.array([0, 0.1, -0.77, 1.234, 2.5, 3])
    average = lambda a: sm.expect(lambda x: jnp.sign(odd(x - a)), 0.1, 2.0)
    slopes = jax.jit(jax.vmap(jax.grad(average)))(places)
    assert_allclose(slopes, -2 * norm.pdf(places, 0.1, np.sqrt(2)), rtol=1e-12)


@slow
@pytest.mark.parametrize("kink", [lambda u: jnp.sqrt(u**2), lambda u: (0.0 + u * u) ** 0.5])
def test_a_kink_that_no_comparison_shows_has_no_curvature_in_its_place(kink):
    average = lambda a: sm.expect(lambda x: kink(x - a))
    assert jax.grad(average)(0.3) == pytest.approx(2 * norm.cdf(0.3) - 1, rel=1e-12)
    assert np.isnan(jax.hessian(average)(0.3))
    in_the_mean = jax.hessian(lambda m: sm.expect(kink, m))(0.3)
    assert in_the_mean == pytest.approx(2 * norm.pdf(0.3), rel=1e-10)


def test_an_average_far_below_one_keeps_its_digits():
    def logarithm(a):
        peak = lambda x: jax.scipy.stats.norm.pdf(x, 0.37, 1e-3)
        return jnp.log(sm.expect(lambda x: a * (1e-20 + peak(x))))

    scales = np.array([1, 1e-20, 1e-30, 1e-45, 1e-60, 1e-120])
    exact = np.log(scales * norm.pdf(0.37, 0, np.hypot(1, 1e-3)))
    assert_covered(in_a_model(logarithm, a=scales), exact)


def test_a_peak_inside_a_while_loop_is_found():
    def peaks(x, centre, w):
        peak = lambda k: jnp.exp(-(((x - centre - k) / w) ** 2) / 2) / w
        add = lambda now: (now[0] + 1, now[1] + peak(now[0]))
        return lax.while_loop(lambda now: now[0] < 3, add, (0, 1.0))[1]

    centre, w = np.array([0.37, -0.81, 0.2]), np.array([1e-3, 1e-5, 0.3])
    found = jax.vmap(lambda *given: sm.expect(lambda x: peaks(x, *given)))(centre, w)
    each = np.exp(-((centre + np.arange(3)[:, None]) ** 2) / 2 / (1 + w**2)) / np.sqrt(1 + w**2)
    assert_allclose(found, 1 + each.sum(0), rtol=1e-11)
