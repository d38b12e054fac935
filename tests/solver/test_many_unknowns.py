"""Hundreds and thousands of unknowns, whose steps need no dense matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls

import statmech_jax as sm

ORDERED = 0.9575040240772688  # the magnetisation at half the critical temperature


def iterated(function, x):
    for _ in range(2000):
        x = 0.5 * x + 0.5 * function(x)
    return x


def entropy(m):
    return -sm.special.xlogx((1 + m) / 2) - sm.special.xlogx((1 - m) / 2)


ENERGIES = np.linspace(-1, 1, 300)
PAIRING = (0.6 + 0.4 * np.exp(-10 * (ENERGIES[:, None] - ENERGIES) ** 2)) / 300


def paired(gap, T, xp=jnp):
    energy = xp.sqrt(ENERGIES**2 + gap**2)
    return PAIRING @ (gap * xp.tanh(energy / (2 * T)) / (2 * energy))


@sm.equations(gap=sm.Unknown(0, shape=300))
def superconductor(gap, T):
    return {"gap": paired(gap, T)}


def plain_gap(T):
    return iterated(lambda gap: paired(gap, T, np), np.ones(300))


@pytest.mark.parametrize(
    "call", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)], ids=["plain", "jit"]
)
def test_a_gap_function_is_that_of_the_plain_iteration(call):
    solution = call(lambda T: sm.solve(superconductor, T=T))(np.array([0.02, 0.5]))
    assert solution.status.tolist() == [sm.Status.OK, sm.Status.BOUNDARY]
    assert_allclose(solution["gap"], [plain_gap(0.02), np.zeros(300)], rtol=1e-10)


def test_it_has_derivatives():
    slope = jax.grad(lambda T: sm.solve(superconductor, T=T)["gap"].sum())(0.02)
    assert slope == pytest.approx((plain_gap(0.02 + 1e-6) - plain_gap(0.02 - 1e-6)).sum() / 2e-6)


@pytest.mark.parametrize(("size", "starts"), [(1000, None), (10_000, 1)])
def test_a_chain_has_one_state_as_equations_and_as_a_free_energy(size, starts):
    h, options = 0.3 * np.sin(np.arange(size)), sm.Options(starts=starts)
    field = lambda m, xp=jnp: 0.4 * (xp.roll(m, 1) + xp.roll(m, -1)) + h
    equations = sm.equations(m=sm.Unknown(-1, 1, shape=size))(lambda m: {"m": jnp.tanh(field(m))})
    energy = sm.model(m=sm.Min(-1, 1, shape=size))(
        lambda m: jnp.mean(-0.4 * m * jnp.roll(m, 1) - h * m - entropy(m))
    )
    exact = iterated(lambda m: np.tanh(field(m, np)), np.zeros(size))
    for model in (equations, energy):
        solution = sm.solve(model, options=options)
        assert solution.status == sm.Status.OK
        assert_allclose(solution["m"], exact, rtol=0, atol=solution.error)


def test_unknowns_on_their_ends_are_exactly_there():
    random = np.random.default_rng(0)
    A, b = random.normal(size=(400, 200)), random.normal(size=400)
    model = sm.model(x=sm.Min(0, shape=200))(lambda x, c: jnp.sum((A @ x - c * b) ** 2))
    solution, exact = sm.solve(model, c=1.0), nnls(A, b)[0]
    assert solution.status == sm.Status.BOUNDARY
    assert_allclose(solution["x"], exact, rtol=1e-9)
    assert jax.grad(lambda c: sm.solve(model, c=c)["x"].sum())(1.0) == pytest.approx(exact.sum())


def test_an_unstable_state_is_left_even_from_exactly_on_it():
    options = sm.Options(initial={"m": np.zeros(200)})
    energy = sm.model(m=sm.Min(-1, 1, shape=200))(
        lambda m: -(m.mean() ** 2) / 2 - entropy(m).mean() / 2
    )
    equations = sm.equations(m=sm.Unknown(-1, 1, shape=200))(
        lambda m: {"m": jnp.tanh(2 * m.mean()) + 0 * m}
    )
    for model in (energy, equations):
        assert_allclose(abs(sm.solve(model, options=options)["m"]), ORDERED, rtol=1e-10)


MODE = np.random.default_rng(1).choice([-0.05, 0.05], 400)
LOCAL = sm.Options(starts=1)


@sm.model(x=sm.Min(shape=400))
def soft_well(x, rate):
    along = MODE @ x
    return jnp.sum((x - along * MODE) ** 2) / 2 - rate * along**2 / 2 + along**4 / 4


@sm.equations(x=sm.Unknown(shape=400))
def soft_equations(x, rate):
    return {"x": MODE * ((1 + rate) * (MODE @ x) - (MODE @ x) ** 3)}


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
@pytest.mark.parametrize("model", [soft_well, soft_equations])
def test_one_soft_mode_among_many_is_seen(model):
    rate = np.array([1e-4, 1e-7, 1e-9])
    solution = sm.solve(model, rate=rate, options=LOCAL)
    off = abs(abs(solution["x"]) - 0.05 * np.sqrt(rate)[:, None]).max(1)
    assert solution.converged[0] and (off <= solution.error).all() and (off < 1e-8).all()


@pytest.mark.slow
def test_an_ill_conditioned_minimum_gets_a_dense_matrix():
    random = np.random.default_rng(1)
    rotation, exact = np.linalg.qr(random.normal(size=(200, 200)))[0], random.normal(size=200)
    B = np.logspace(-4, 0, 200)[:, None] * rotation
    model = sm.model(x=sm.Min(shape=200))(lambda x: jnp.sum((B @ (x - exact)) ** 2))
    solution = sm.solve(model, options=LOCAL)
    assert solution.status == sm.Status.OK
    assert_allclose(solution["x"], exact, atol=1e-10)


def test_a_pattern_among_many_spins_is_found():
    pattern = np.random.default_rng(0).choice([-1.0, 1.0], 150)
    model = sm.model(m=sm.Min(-1, 1, shape=150))(
        lambda m: -((pattern @ m / 150) ** 5) / 5 - entropy(m).mean() / 10
    )
    assert_allclose(sm.solve(model)["m"], pattern, atol=1e-7)


def test_the_strongest_of_three_patterns_among_thousands_of_spins_is_found():
    patterns = np.random.default_rng(0).choice([-1.0, 1.0], (3, 2000))
    energy = lambda overlaps: -(overlaps**5) @ np.array([1, 0.9, 0.8]) / 5
    model = sm.model(m=sm.Min(-1, 1, shape=2000))(
        lambda m: energy(patterns @ m / 2000) - entropy(m).mean() / 10
    )
    assert_allclose(sm.solve(model)["m"], patterns[0], atol=1e-7)


def test_a_model_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"30,000 unknowns\. The limit is 20,000"):
        sm.solve(sm.model(x=sm.Min(shape=30_000))(lambda x: x @ x))
    with pytest.raises(ValueError, match="2,000 in a min–max"):
        sm.solve(sm.model(x=sm.Min(shape=3000), y=sm.Max())(lambda x, y: x @ x - y**2))
