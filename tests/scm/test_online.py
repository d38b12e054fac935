"""Online learning, against independent paths, Monte Carlo and real networks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf

import statmech_jax as sm

# For erf with a = b = 1, from an independent integration: to 1e-7 relative or 1e-13 absolute.
ROWS = [
    {
        "K": 2,
        "M": 2,
        "eta": 1.5,
        "noise": 0.0,
        "R0": [[0.001, 0.0], [0.0, 0.001]],
        "Q0": [[0.2, 0.0], [0.0, 0.5]],
        "t": [1, 20, 100, 150, 200],
        "eps_g": [
            0.22199389375391107,
            0.03499314027729189,
            0.009053138436534812,
            2.0757261532736366e-05,
            3.7233809669159896e-08,
        ],
    },
    {
        "K": 3,
        "M": 2,
        "eta": 0.7,
        "noise": 0.01,
        "R0": [[0.001, 0.0], [0.0, 0.001], [0.0, 0.0]],
        "Q0": [[0.2, 0.0, 0.0], [0.0, 0.35, 0.0], [0.0, 0.0, 0.5]],
        "t": [1, 50, 400, 800],
        "eps_g": [
            0.23969468070194125,
            0.03315329612053517,
            0.004952078376139728,
            0.004794348102599571,
        ],
    },
]
SUMMED = {"a": 1, "b": 1}
START = {"R": np.array([[0.2, 0.0], [0.05, 0.1]]), "Q": np.diag([0.3, 0.5])}
UNITS = {
    "relu": (lambda x: x * (x > 0), lambda x: 1.0 * (x > 0), {}),
    "leaky_relu": (
        lambda x: np.where(x > 0, x, -0.4 * x),
        lambda x: np.where(x > 0, 1, -0.4),
        {"leak": -0.4},
    ),
    "erf": (lambda x: erf(x / 2**0.5), lambda x: (2 / np.pi) ** 0.5 * np.exp(-x * x / 2), {}),
}


def students(K, M, seed=0):
    J = 0.5 * np.random.default_rng(seed).normal(size=(K, K + M))
    return J, {"R": J[:, :M], "Q": J @ J.T}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"K={row['K']}")
def test_the_learning_curve_of_erf(row):
    model, initial = sm.scm.online(row["K"], row["M"], "erf"), {"R": row["R0"], "Q": row["Q0"]}
    path = sm.evolve(model, row["t"], initial, eta=row["eta"], noise=row["noise"], **SUMMED)
    assert path.converged.all()
    np.testing.assert_allclose(path["eps_g"], row["eps_g"], rtol=1e-6)


@pytest.mark.parametrize("K", [2, *(pytest.param(K, marks=pytest.mark.slow) for K in (3, 4))])
def test_the_symmetric_plateau_is_an_unstable_fixed_point(K):
    with pytest.warns(sm.ConvergenceWarning, match="AMBIGUOUS"):  # the teacher, in each order
        found = sm.states(sm.scm.online(K, K, "erf", small_rate=True), eta=0.1, **SUMMED)
    plateau = K / np.pi * (np.pi / 6 - K * np.arcsin(1 / (2 * K)))
    (state,) = (state for state in found if abs(state["eps_g"] - plateau) < 1e-10)
    assert state.converged and not state.stable
    np.testing.assert_allclose(state["Q"], 1 / (2 * K - 1), atol=state.error)


@pytest.mark.slow
def test_the_teacher_loses_its_stability():
    (onset,) = sm.branches(sm.scm.online(2, 2, "erf"), "eta", (2, 2.6), **SUMMED).transitions
    assert abs(onset.value - 2.306828) < 1e-6


@pytest.mark.parametrize("name", UNITS)
def test_the_rates_agree_with_monte_carlo(name):
    (g, slope, parameters), (J, state), rng = UNITS[name], students(3, 2), np.random.default_rng(1)
    eta, noise, a, b = 1.3, 0.2, 0.9, 1.1
    z = rng.normal(size=(400_000, 6))
    x, y = z[:, :5] @ J.T, z[:, :2]
    delta = a * slope(x) * (b * g(y).sum(1) + noise**0.5 * z[:, 5] - a * g(x).sum(1))[:, None]
    outer = lambda p, q: eta * p[:, :, None] * q[:, None]
    draws = {"R": outer(delta, y), "Q": outer(delta, x + eta * delta) + outer(x, delta)}
    model = partial(sm.scm.online(3, 2, name), eta=eta, noise=noise, a=a, b=b, **parameters)
    rates = jax.jit(model)(**state)
    for key, drawn in draws.items():
        assert (abs(rates[key] - drawn.mean(0)) < 4 * drawn.std(0) / len(z) ** 0.5).all()


def test_relu_keeps_its_digits_near_the_teacher():
    """The terms in η² are a mean square of the error, so they vanish as the distance squared."""
    model, (away, _) = sm.scm.online(3, 2, "relu"), students(3, 2)
    rate = jax.jit(lambda J, eta: model(R=J[:, :2], Q=J @ J.T, eta=eta, **SUMMED)["Q"])
    teacher = np.eye(5)[[0, 1, 1]] * [[1], [0.3], [0.7]]  # two students share one
    squares = lambda d: (rate(teacher + d * away, 1.0) + rate(teacher + d * away, -1.0)) / 2
    assert abs(squares(0.0)).max() < 1e-12
    np.testing.assert_allclose(squares(1e-5) * 100, squares(1e-4), atol=3e-11)


@pytest.mark.parametrize(
    "activation", ["gelu", "tanh", pytest.param(jax.nn.hard_tanh, marks=pytest.mark.slow)]
)
def test_a_small_rate_is_the_gradient_flow_of_the_error(activation):
    J, state = students(2, 3)
    error = lambda J: sm.scm.generalization_error(J @ J.T, J[:, :3], activation=activation)
    eps_g, gradient = jax.value_and_grad(error)(J)
    rates = jax.jit(sm.scm.online(2, 3, activation, small_rate=True))(**state, eta=1.0)
    np.testing.assert_allclose(rates["eps_g"], eps_g, rtol=1e-10)
    np.testing.assert_allclose(rates["R"], -gradient[:, :3], atol=1e-10)
    np.testing.assert_allclose(rates["Q"], -gradient @ J.T - J @ gradient.T, atol=1e-10)


def test_sixteen_units_that_match_the_teacher_are_at_rest():
    rates = jax.jit(sm.scm.online(16, 16, "erf"))(R=np.eye(16), Q=np.eye(16), eta=1.0)
    assert max(abs(value).max() for value in rates.values()) < 1e-13


@pytest.mark.slow
def test_real_networks_approach_the_curve_of_relu():
    t, settings = [1, 5, 20, 40], {"eta": 0.8, "noise": 0.01, **SUMMED}
    path = sm.evolve(sm.scm.online(2, 2, "relu"), t, START, **settings)
    assert path.converged.all()
    scatter = []
    for N in (250, 1000, 4000):
        runs = sm.scm.simulate_online(t, START, N=N, samples=16, **settings)
        scatter.append(np.sqrt(np.mean((runs.samples["Q"] - path["Q"][..., None]) ** 2)))
    assert scatter[0] > 1.5 * scatter[1] > 1.5**2 * scatter[2]
    for name in ("eps_g", "Q", "R"):
        assert (abs(runs[name] - path[name]) < 4 * runs.error[name]).all()


@pytest.mark.parametrize("N", [4, 6])
def test_the_simulation_is_that_of_networks_with_all_their_weights(N):
    rng, samples, eta = np.random.default_rng(0), 4000, 0.7
    outside = np.linalg.cholesky(START["Q"] - START["R"] @ START["R"].T)
    J = np.tile(np.hstack([START["R"], outside, np.zeros((2, N - 4))]), (samples, 1, 1))
    g, slope, _ = UNITS["erf"]
    for _ in range(3 * N):
        xi = rng.normal(size=(samples, 1, N))
        x = (J * xi).sum(2)
        error = g(xi[:, 0, :2]).sum(1) - g(x).sum(1)
        J += eta / N * (error[:, None] * slope(x))[..., None] * xi
    Q = J @ J.swapaxes(1, 2)
    runs = sm.scm.simulate_online(
        3, START, N=N, eta=eta, activation="erf", samples=samples, **SUMMED
    )
    assert (abs(runs["Q"] - Q.mean(0)) < 4 * 2**0.5 * runs.error["Q"]).all()


def test_a_parameter_of_the_activation_gives_way_to_a_control_of_its_name():
    model = sm.scm.online(1, 1, lambda x, a=2.0: jnp.tanh(x / a), small_rate=True)
    assert model.defaults == {"noise": 0, "a": 1, "b": 1, "activation_a": 2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sm.scm.online(17, 2), r"K = 17 is outside its range \[1, 16\]"),
        (lambda: sm.scm.online(2, 2, "tanh"), "needs small_rate=True"),
        (lambda: sm.scm.online(2, 2, jnp.sign, True)(**START, eta=1.0), "has a jump"),
        (
            lambda: sm.evolve(sm.scm.online(2, 2, "erf"), 1, START | {"Q": 0.01}, eta=1),
            "initial Q = .* is outside its range",
        ),
        (lambda: sm.scm.simulate_online([2, 1], START, N=10, eta=1), "ascending order"),
        (lambda: sm.scm.simulate_online(1, START, N=3, eta=1), "N = 3 is outside"),
        (lambda: sm.scm.simulate_online(1, START | {"Q": 0.01}, N=9, eta=1), "No vectors"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
