"""`prox` and `moreau`, against closed forms and bisection in mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import statmech_jax as sm
from statmech_jax.core import refinement

X = np.array([-1e6, -30, -1, -0.3, 0, 1e-9, 1, 1.0000001, 2, 40])[:, None]
STEPS = np.array([0, 1e-12, 1, 700, 1e12])
slow = lambda *values, id=None: pytest.param(*values, marks=pytest.mark.slow, id=id)

hinge = lambda z: jnp.maximum(1 - z, 0)
logistic = lambda z: jnp.logaddexp(0, -z)
huber = lambda z, d=1.5: jnp.where(abs(z) < d, z**2 / 2, d * (abs(z) - d / 2))
# Each loss with its slope, which is infinite outside its domain.
LOSSES = {
    "hinge": (hinge, lambda z: -(z < 1)),
    "logistic": (logistic, lambda z: -1 / (1 + mp.exp(z))),
    "barrier": (
        lambda z: jnp.where(z > 0, -jnp.log(z), jnp.inf),
        lambda z: -1 / z if z > 0 else -mp.inf,
    ),
    "huber": (huber, lambda z: max(-1.5, min(1.5, z))),
    "squared hinge": (lambda z: jax.nn.relu(1 - z) ** 2, lambda z: -2 * max(1 - z, 0)),
    "insensitive": (
        lambda z: jnp.maximum(abs(z) - 0.25, 0),
        lambda z: mp.sign(z) * (abs(z) > 0.25),
    ),
    "pinball": (lambda z: jnp.maximum(0.75 * z, -0.25 * z), lambda z: (z > 0) - 0.25),
    "elastic net": (lambda z: abs(z) + z * z, lambda z: mp.sign(z) + 2 * z),
    "exponential": (lambda z: jnp.exp(-z) + z / 2, lambda z: 0.5 - mp.exp(-z)),
    "power": (lambda z: abs(z) ** 1.5, lambda z: 1.5 * mp.sign(z) * mp.sqrt(abs(z))),
    "logistic with a false kink": (
        lambda z: jnp.maximum(-z, 0) + jnp.log1p(jnp.exp(-abs(z))),
        lambda z: -1 / (1 + mp.exp(z)),
    ),
    "curved switch": (
        lambda z: jnp.maximum(jnp.exp(z), 2 + z / 4),
        lambda z: mp.exp(z) if mp.exp(z) > 2 + z / 4 else 0.25,
    ),
    "box": (
        lambda z: jnp.where(abs(z - 2) <= 1, z * z, jnp.inf),
        lambda z: -mp.inf if z < 1 else mp.inf if z > 3 else 2 * z,
    ),
    "envelope": (lambda z: sm.moreau(jnp.abs, z, 1.5), lambda z: max(-1, min(1, z / 1.5))),
}


def bisect(slope, x, step):
    with mp.workdps(40):
        low, high = mp.mpf(-1e13), mp.mpf(1.1e13)
        for _ in range(170):
            z = (low + high) / 2
            residual = slope(z) if mp.isinf(slope(z)) else z - x + step * slope(z)
            low, high = (low, z) if residual > 0 else (z, high)
        return float(low)


@pytest.mark.parametrize("name", [n if i < 3 else slow(n) for i, n in enumerate(LOSSES)])
def test_the_map_is_right_to_rounding_at_any_step(name):
    loss, slope = LOSSES[name]
    exact = [[bisect(slope, x, step) for step in STEPS] for x in X[:, 0]]
    assert_allclose(sm.prox(loss, X, STEPS), exact, rtol=1e-14, atol=1e-30)


def test_the_envelope_of_the_hinge_loss():
    gap, step = np.maximum(1 - X, 0), STEPS
    exact = np.where(gap < step, gap**2 / (2 * step + 1e-100), gap - step / 2)
    assert_allclose(sm.moreau(hinge, X, STEPS), exact, rtol=1e-15)


def test_the_envelope_at_a_zero_step_is_the_loss():
    barrier = LOSSES["barrier"][0]
    assert_allclose(sm.moreau(barrier, X, STEPS)[:, :1], barrier(X), rtol=1e-15)


def test_derivatives_of_a_smooth_loss_in_both_modes():
    def exact(x, step, a):
        z = mp.findroot(lambda z: z - x + step * a * mp.exp(a * z), 0)
        return z + 2 * (mp.exp(a * z) + (z - x) ** 2 / (2 * step))

    def ours(p):
        loss = lambda z: jnp.exp(p[2] * z)
        return sm.prox(loss, p[0], p[1]) + 2 * sm.moreau(loss, p[0], p[1])

    at, eye = (0.4, 1.3, 0.7), np.eye(3, dtype=int)
    with mp.workdps(40):
        hessian = [[float(mp.diff(exact, at, tuple(a + b))) for a in eye] for b in eye]
    assert_allclose(jax.jit(jax.jacfwd(jax.grad(ours)))(np.array(at)), hessian, rtol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_third_derivatives_on_a_kink_that_moves(derivative):
    def ours(p):
        loss = lambda z: 3 * abs(z - jnp.sin(p[2])) + p[2] * jnp.cosh(z)
        return jnp.stack([sm.prox(loss, p[0], p[1]), sm.moreau(loss, p[0], p[1])])

    def exact(p):
        z = jnp.sin(p[2])
        return jnp.stack([z, p[2] * jnp.cosh(z) + (z - p[0]) ** 2 / (2 * p[1])])

    third = lambda f: jax.jit(derivative(derivative(derivative(f))))(np.array([0.4, 1.3, 0.7]))
    assert_allclose(third(ours), third(exact), rtol=1e-12, atol=1e-15)


@pytest.mark.slow
def test_the_slope_of_the_envelope_keeps_its_digits_at_any_step():
    slope = jax.vmap(jax.grad(lambda x, s: sm.moreau(lambda z: (z - 1) ** 2, x, s)), (None, 0))
    assert_allclose(slope(3.0, STEPS), 4 / (1 + 2 * STEPS), rtol=1e-11)


@pytest.mark.slow
def test_a_false_kink_leaves_the_derivative_alone():
    loss = LOSSES["logistic with a false kink"][0]
    assert_allclose(jax.grad(lambda x: sm.prox(loss, x, 2.0))(-1.0), 2 / 3, rtol=1e-14)


def test_an_average_counts_the_delta_functions_of_a_threshold():
    slope = lambda x, step: jax.grad(lambda x: sm.prox(hinge, x, step))(x)
    active = lambda step: sm.expect(lambda x: slope(x, step), 0.2, 4.0)
    value, change = jax.jvp(active, (0.7,), (1.0,))
    assert_allclose(value, norm.cdf(0.3, 0.2, 2) + norm.sf(1, 0.2, 2), rtol=1e-12)
    assert_allclose(change, -norm.pdf(0.3, 0.2, 2), rtol=1e-12)


@pytest.mark.slow
def test_an_average_follows_kinks_that_move_with_the_loss():
    def ours(p):
        loss = lambda z: huber(z - p[0], p[1])
        return sm.expect(jax.grad(lambda x: sm.prox(loss, x, p[2])), 0.1, p[3])

    def exact(p):
        edges = p[0] + p[1] * (1 + p[2]) * np.array([-1, 1])
        inside = jnp.diff(jax.scipy.stats.norm.cdf(edges, 0.1, jnp.sqrt(p[3])))[0]
        return 1 - inside * p[2] / (1 + p[2])

    at = np.array([0.3, 0.8, 0.6, 1.7])
    assert_allclose(jax.jit(jax.hessian(ours))(at), jax.hessian(exact)(at), rtol=1e-10)


@pytest.mark.slow
def test_an_average_over_what_the_loss_closes_over():
    def ours(step):
        return sm.expect(lambda y: sm.prox(lambda z: abs(z - y), 0.3, step) ** 2)

    exact = lambda step: sm.expect(lambda y: jnp.clip(y, 0.3 - step, 0.3 + step) ** 2)
    assert_allclose(jax.jvp(ours, (0.7,), (1.0,)), jax.jvp(exact, (0.7,), (1.0,)), rtol=1e-10)


@pytest.mark.slow
def test_an_average_finds_the_narrow_plateau_of_a_rounded_kink():
    loss = lambda z: jax.nn.softplus(1e6 * (z - 0.3)) / 1e6
    slope = sm.expect(jax.grad(lambda x: sm.prox(loss, x, 0.002)))
    assert_allclose(slope, 1 - norm.cdf(0.302) + norm.cdf(0.3), rtol=1e-10)


COV = np.array([[1, 0.5], [0.5, 1]])


def plane_average(loss, step):
    """The average of cos(x0) prox'(x1), and its error on the second grid."""
    slope = jax.grad(lambda x: sm.prox(loss, x, step))
    average = lambda: sm.expect(lambda x: jnp.cos(x[0]) * slope(x[1]), np.zeros(2), COV)

    def at(probe):
        with refinement.tracing(refinement.QuadratureLevel(1, probe), lean=True):
            return average()

    value, other = map(jax.jit(at), (0, 1))
    return value, refinement.SAFETY * abs(other - value)


def exact_plane_average(loss_slope, step):
    """The same as one integral over the minimiser, since prox'(x) dx = dz."""
    weight = lambda x: np.cos(x / 2) * np.exp(-3 / 8) * norm.pdf(x)
    edges = np.concatenate([-np.logspace(1, -10, 12), np.logspace(-10, 1, 12)])
    piece = lambda a, b: quad(lambda z: weight(z + step * loss_slope(z)), a, b, epsabs=1e-14)[0]
    return sum(map(piece, edges, edges[1:]))


@pytest.mark.parametrize(
    ("loss", "slope", "step", "is_resolved"),
    [
        (lambda z: jnp.sqrt(1e-16 + z * z), lambda z: z / np.hypot(1e-8, z), 0.002, False),
        slow(lambda z: jax.nn.softplus(1e6 * z) / 1e6, lambda z: expit(1e6 * z), 0.002, False),
        slow(jax.nn.softplus, expit, 1e3, True),
        slow(jnp.abs, np.sign, 0.7, True),
    ],
    ids=["rounded abs", "rounded hinge", "large step", "abs"],
)
def test_the_error_on_a_grid_covers_a_sharp_turn_of_the_loss(loss, slope, step, is_resolved):
    value, error = plane_average(loss, step)
    assert abs(value - exact_plane_average(slope, step)) < error + 1e-13
    assert (error < 1e-9) == is_resolved


def test_all_derivatives_of_an_average_share_one_search_for_the_root():
    loss = lambda z: jnp.logaddexp(0, -z)
    spec = sm.model(V=sm.Min(0))(lambda V: sm.expect(lambda w: sm.moreau(loss, w, V)))
    problem = sm.core.retracing.trace(spec)[0]
    f = lambda V: problem.evaluate({"V": V}, {}, sm.core.refinement.CHEAPEST)[0]
    loops = lambda f: jax.jit(f).lower(1.0).as_text().count("stablehlo.while")
    assert loops(jax.jacfwd(jax.jacfwd(f))) == loops(f) > 0


def scad(z, lam=1.0, a=3.7):
    middle = (2 * a * lam * abs(z) - z**2 - lam**2) / (2 * (a - 1))
    return jnp.select(
        [abs(z) < lam, abs(z) < a * lam], [lam * abs(z), middle], lam**2 * (a + 1) / 2
    )


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        pytest.param(lambda z: jnp.log1p(z**2), "convex, but its slope falls", id="Cauchy"),
        pytest.param(lambda z: jnp.where(z == 0.5, 0, 1.0), "convex, but it jumps", id="L0"),
        slow(lambda z: jnp.clip(1 - z, 0, 1), "slope falls", id="ramp"),
        slow(lambda z: 1 - jnp.maximum(1 - (z / 3) ** 2, 0) ** 3, "slope falls", id="Tukey"),
        slow(scad, "slope falls", id="SCAD"),
        slow(lambda z: (z - 500) ** 4 - (z - 500) ** 2, "slope falls near z = 500", id="wells"),
        slow(lambda z: 1.0 * (z < 0), "jumps", id="step"),
        slow(lambda z: 1.0 * (abs(z) > 0), "jumps", id="L0 by abs"),
        slow(lambda z: jnp.where(abs(z) < 1, jnp.inf, 0), "not finite", id="gap"),
        slow(lambda z: jnp.inf * (1 + z**2), "finite on an interval", id="infinite"),
        slow(jnp.floor, "more kinks", id="stairs"),
        slow(lambda z: jnp.sqrt(z**2), "NaN, near the minimum", id="unwritten kink"),
    ],
)
def test_a_bad_loss_is_refused_even_where_it_is_locally_convex(loss, message):
    with pytest.raises(ValueError, match=message):
        sm.prox(loss, 0.1, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda z: -jax.scipy.special.log_ndtr(z),
        lambda z: jnp.log(jnp.cosh(z)),
        lambda z: jax.nn.softplus(z + 100) - z,
        lambda z: jnp.sqrt(1 + z * z) - z,
        lambda z: 1e4 * (jnp.sqrt(1 + (z / 100) ** 2) - 1),
    ],
)
def test_rounding_in_a_convex_loss_is_no_fault(loss):
    z = sm.prox(loss, 0.3, 2.0)
    assert_allclose(z + 2 * jax.grad(loss)(z), 0.3, rtol=1e-14)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"step = -1.0 is outside its range \[0, inf\)"):
        sm.prox(hinge, 1.0, [1, -1])
    with pytest.raises(ValueError, match="do not broadcast"):
        sm.prox(hinge, [1, 2, 3], [1, 2])
    with pytest.raises(TypeError, match="one real number"):
        sm.moreau(lambda z: z * np.ones(2), 1.0, 1.0)
    with pytest.raises(TypeError, match="must be a function"):
        sm.prox("hinge", 1.0, 1.0)
    with pytest.raises(TypeError, match="The loss uses `if`"):
        sm.prox(lambda z: max(z, 0), 1.0, 1.0)


def test_an_edited_loss_is_read_again():
    weight = [1.0]
    loss = lambda z: weight[0] * z**2
    first, weight[0] = sm.prox(loss, 3.0, 1.0), 0.25
    assert_array_equal([first, sm.prox(loss, 3.0, 1.0)], [1, 2])


@pytest.mark.slow
def test_a_model_fails_where_its_loss_or_step_is_bad_and_says_why():
    @sm.model(x=sm.Min())
    def robust(x, c, step):
        return (x - 0.2) ** 2 / 2 + sm.moreau(lambda z: z**2 / 2 + c * jnp.log1p(z**2), x, step)

    with pytest.warns(sm.ConvergenceWarning, match="step is negative.*loss is not convex"):
        sol = sm.solve(robust, c=[0, 10, 0], step=[1, 1, -0.5])
    assert_array_equal(sol.converged, [True, False, False])
    assert_allclose(sol["x"][0], 0.2 / 1.5, rtol=1e-10)
