import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import statmech_jax as sm
from statmech_jax.scm import activations, simulate_chain


def h(c):
    """The ReLU kernel."""
    return (np.sqrt(1 - c**2) + c * np.arccos(-c)) / (2 * np.pi)


def site_symmetric(alpha, K):
    def eps_g(R, S, C):
        return h(1) - h(R) + (K - 1) * ((h(C) + h(0)) / 2 - h(S))

    def f(x):
        R, S, C = x
        A, B = 1 + (K - 1) * C - (R + (K - 1) * S) ** 2, 1 - C - (R - S) ** 2
        return alpha * K * eps_g(*x) - np.log(A * B ** (K - 1)) / 2 if min(A, B) > 0 else 1e9

    x = optimize.minimize(f, [0.7, 0.05, 0.01], method="Nelder-Mead", tol=1e-9).x
    return [eps_g(*x), *x]


def one_unit(**settings):
    return sm.scm.simulate(**{"N": 3, "K": 1, "samples": 16, "steps": 600, **settings})


def test_one_unit_in_three_dimensions_follows_the_exact_gibbs_measure():
    def exact(alpha):  # on this sphere R is uniform
        weight = lambda R: np.exp(3 * alpha * (h(R) - h(1)))
        return integrate.quad(lambda R: R * weight(R), -1, 1)[0] / integrate.quad(weight, -1, 1)[0]

    alpha = [0.0, 2.0, 30.0]
    result = one_unit(alpha=alpha)
    assert (abs(result["R"] - [exact(a) for a in alpha]) < 4 * result.error["R"]).all()
    assert result.error["R"].max() < 0.01 and result.equilibrated.all()


def test_the_seed_and_the_load_alone_fix_a_result():
    assert one_unit(alpha=2.0)["R"] == one_unit(alpha=[[1.0], [2.0]])["R"][1, 0]
    assert one_unit(alpha=2.0)["R"] != one_unit(alpha=2.0, seed=1)["R"]


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "start"), [(3, "specialised"), (12, "unspecialised")])
def test_five_units_reach_the_site_symmetric_curve_from_the_other_phase(alpha, start):
    names = ("eps_g", "R", "S", "C")
    small, large = (
        sm.scm.simulate(alpha=alpha, N=N, K=5, start=start, samples=6, steps=300)
        for N in (150, 300)
    )
    for name, exact in zip(names, site_symmetric(alpha, 5), strict=True):
        shift = abs(large[name] - small[name])  # one of order 1/N has as far again to go
        allowed = shift + 4 * np.hypot(2 * large.error[name], small.error[name])
        assert abs(large[name] - exact) < allowed < (4e-3 if name == "eps_g" else 0.05), name


def test_a_training_set_gives_the_errors_of_the_quenched_theory():
    result = sm.scm.simulate(
        alpha=30, N=40, K=3, beta=5, samples=12, steps=240, start="specialised"
    )
    # The replica-symmetric state of sm.scm.quenched() at these controls.
    theory = {"eps_g": 0.021037, "eps_t": 0.017415, "R": 0.923582, "q": 0.857310}
    assert_allclose([result[name] for name in theory], list(theory.values()), rtol=0.05)


@pytest.mark.parametrize(
    "activation",
    [
        {"activation": "erf"},
        {"activation": "gelu"},
        {"activation": "leaky_relu", "leak": -0.5},
        {"activation": lambda x, power=1.0: x + power * x**2, "power": 0.5},
    ],
)
def test_the_errors_agree_on_a_large_training_set_with_more_units_than_inputs(activation):
    rng = np.random.default_rng(0)
    w, inputs = rng.standard_normal((5, 3)), rng.standard_normal((200_000, 3))
    w /= np.linalg.norm(w, axis=1, keepdims=True)
    values = dict(activation)
    resolved = activations.resolve(values.pop("activation"))
    g = simulate_chain.function_of(resolved, values)
    fields = np.asarray(g(np.c_[inputs @ w.T, inputs[:, :2]]))
    errors = (fields[:, :5].sum(1) * 2**0.5 / 5 - fields[:, 5:].sum(1) / 2**0.5) ** 2 / 2
    kernel = lambda: resolved.kernel(**values)
    exact = jax.jit(lambda w: simulate_chain._generalization_error(kernel(), 2, w))(w)
    assert abs(errors.mean() - exact) < 4 * errors.std() / len(errors) ** 0.5


def test_a_run_that_is_too_short_warns():
    with pytest.warns(sm.ConvergenceWarning, match="not equilibrated at 1 of 1"):
        result = sm.scm.simulate(alpha=20, N=200, K=20, samples=4, steps=60)
    assert not result.equilibrated


def test_the_progress_bar_can_be_asked_for(capsys):
    one_unit(alpha=1, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"alpha": -1}, ValueError, "alpha = -1"),
        ({"M": 4}, ValueError, "at most N orthonormal"),
        ({"K": 2.5}, TypeError, "K = 2.5"),
        ({"samples": 1}, ValueError, "samples = 1"),
        ({"beta": -1}, ValueError, "beta = -1"),
        ({"beta": 100}, ValueError, "empty training set"),
        ({"beta": 1e-12}, ValueError, "GiB"),
        ({"start": "random"}, ValueError, "'unspecialised'"),
        ({"leak": 0.1}, TypeError, "no parameter 'leak'"),
    ],
)
def test_bad_input_gets_a_clear_error(settings, error, message):
    with pytest.raises(error, match=message):
        one_unit(**{"alpha": 1, **settings})
