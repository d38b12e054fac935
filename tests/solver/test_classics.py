"""The textbook models, against independent solutions of their saddle-point equations."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import erfc

import statmech_jax as sm
from statmech_jax import Status

ROWS = json.loads(Path(__file__).with_name("classics.json").read_text())


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['model']} {row['params']}")
def test_reference_state(row):
    model = getattr(sm.classics, row["model"].rstrip("3"))()
    near = {name: 0.999 * value for name, value in row["point"].items()}
    options = sm.Options(initial=near) if "metastable" in row["kind"] else None
    sol = sm.solve(model, options=options, **row["params"])
    assert sol.status == Status.OK
    for name, value in row["point"].items():
        assert_allclose(sol[name], value, rtol=1e-9)
    assert_allclose(sol.free_energy, row["value"], rtol=1e-10, atol=1e-10)
    if row["model"] == "sk":
        assert_allclose(sol["replicon"], row.get("replicon", 0), atol=1e-9)


def test_potts_stays_disordered_where_order_is_only_metastable():
    sol = sm.solve(sm.classics.potts(), T=1 / 2.76)
    assert (sol["s"], sol.status) == (0, Status.BOUNDARY)
    local = sm.solve(sm.classics.potts(), T=1 / 2.76, options=sm.Options(initial={"s": 0.5}))
    assert_allclose(local["s"], 0.46763, atol=1e-5)
    assert local.free_energy > sol.free_energy


def test_potts_jumps_at_its_transition():
    transition = 1 / (4 * np.log(2))
    T = np.append(np.linspace(0.01, 1, 1000), transition + np.array([-1e-11, 1e-11]))
    sol = sm.solve(sm.classics.potts(), T=T)
    assert sol.converged.all()
    assert_array_equal(sol["s"] >= 0.5, transition > T)
    assert_array_equal(sol["s"] == 0, transition < T)


def test_potts_needs_two_states():
    with pytest.raises(ValueError, match="q = 1 must be a finite number of states, at least 2"):
        sm.classics.potts(1)


def test_sk_is_glassy_when_cold_and_on_the_boundary_when_warm():
    sol = sm.solve(sm.classics.sk(), J0=0.5, T=[0.1, 1.5])
    assert_allclose(sol["q"], [0.917, 0], atol=1e-4)
    assert sol["q"][1] == 0
    assert_array_equal(sol.status, [Status.OK, Status.BOUNDARY])


@pytest.mark.slow
def test_sk_responds_to_a_field_on_the_boundary():
    def state(h):
        sol = sm.solve(sm.classics.sk(), J0=[0.5, 0], T=1.5, h=h)
        return sol["m"], sol["q"]

    (m, _), (_, q) = jax.jvp(lambda h: jax.jvp(state, (h,), (1.0,))[1], (0.0,), (1.0,))
    assert_allclose(m, [1, 2 / 3], rtol=1e-9)
    assert_allclose(q[1], 1.6, rtol=1e-8)


def test_sk_converges_over_its_phase_diagram():
    T, J0 = np.linspace(0.07, 1.87, 7)[:, None], np.linspace(0, 2, 4)
    sol = sm.solve(sm.classics.sk(), T=T, J0=J0)
    assert sol.converged.all()
    assert_array_equal(sol["q"] == 0, np.maximum(1, J0) < T)
    assert (np.abs(sol["m"][:, J0 < 1]) < 1e-10).all()
    assert (sol["m"][:, -1] > 0.1).all()


def test_gardner_has_no_state_above_capacity():
    with pytest.warns(sm.ConvergenceWarning, match="1 of 2 points is UNBOUNDED"):
        sol = sm.solve(sm.classics.gardner(), alpha=[1.9, 2.5])
    assert 0.9 < sol["q"][0] < 1
    assert (sol["q"][1], sol.free_energy[1]) == (1, np.inf)


def test_curie_weiss_does_not_flicker_between_its_equal_states():
    assert (sm.solve(sm.classics.curie_weiss(), T=np.linspace(0.01, 0.999, 2000))["m"] > 0).all()


def test_the_faintest_field_chooses_the_sign():
    sol = sm.solve(sm.classics.curie_weiss(), T=0.5, h=[-1e-12, 1e-12])
    assert_allclose(sol["m"], [-0.957504024077, 0.957504024077], rtol=1e-10)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_the_susceptibility_is_nan_only_at_the_critical_point(mode):
    solve = lambda h: sm.solve(sm.classics.curie_weiss(), T=[2, 1, 4 / 3], h=h)
    assert_array_equal(solve(0.0).status, [Status.OK, Status.CRITICAL, Status.OK])
    assert_allclose(mode(lambda h: solve(h)["m"])(0.0), [1, np.nan, 3], rtol=1e-12)


def test_a_hopfield_network_retrieves_at_small_loads():
    alpha = np.array([0.001, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05])
    # Below alpha = 0.02, f depends on r by less than its rounding.
    with pytest.warns(sm.ConvergenceWarning, match="INEXACT"):
        sol = sm.solve(sm.classics.hopfield_T0(), alpha=alpha)
    gauss = lambda y: 2 / np.sqrt(np.pi) * np.exp(-y * y)
    roots = [
        brentq(lambda y, a=a: 1 - erfc(y) - y * (np.sqrt(2 * a) + gauss(y)), 1.6, 50, xtol=1e-14)
        for a in alpha
    ]
    y = np.array(roots)
    good = np.asarray(sol.converged)
    assert good[alpha >= 0.02].all()
    assert_allclose(sol["m"], 1 - erfc(y), rtol=1e-10)
    assert_allclose(sol["r"][good], ((1 - erfc(y)) ** 2 / (2 * alpha * y**2))[good], rtol=1e-9)


def test_a_hot_hopfield_network_is_a_spin_glass_and_then_a_paramagnet():
    hopfield, alpha, T = sm.classics.hopfield(), 0.1, np.array([1.05, 1.2, 1.3, 1.35, 1.5])
    sol = sm.solve(hopfield, alpha=alpha, T=T)
    z, weights = np.polynomial.hermite_e.hermegauss(100)
    image = lambda q, t: (
        weights @ np.tanh(np.sqrt(alpha * q) / (t - 1 + q) * z) ** 2 / weights.sum()
    )
    q = [brentq(lambda q, t=t: image(q, t) - q, 1e-6, 1, xtol=1e-15) for t in T[:3]] + [0, 0]
    assert list(sol.status) == [sm.Status.OK] * 3 + [sm.Status.BOUNDARY] * 2
    assert_allclose(sol["q"], q, rtol=1e-10)
    assert_allclose(sol["r"], q * (T / (T - 1 + q)) ** 2, rtol=1e-10)
    assert_allclose(hopfield(0.0, sol["r"][1], q[1], T[1], alpha), sol.free_energy[1], rtol=1e-12)
