"""The best of several states, and the other verbs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import statmech_jax as sm
from statmech_jax import classics
from tests.replicas.reference import SCALARS, exact_full_solution, rp, spherical

slow = pytest.mark.slow


def best_of(steps, T, **mixture):
    """The largest f of spherical spins with so many steps, by a direct search."""
    xi = lambda q: sum(a * q ** int(name[1:]) for name, a in mixture.items())

    def minus_f(x):
        q, m = 1 - np.cumprod(x[: steps + 1] ** 2, 0), np.cumprod(x[steps + 1 :], 0)[::-1]
        D = 1 - q[-1] + np.cumsum(np.r_[m * np.diff(q, axis=0), 0 * q[:1]][::-1], 0)[::-1]
        logdet = q[0] / D[0] + (np.log(D[:-1] / D[1:]) / m).sum(0) + np.log(D[-1])
        pairs = xi(1) - xi(q[-1]) + (m * np.diff(xi(q), axis=0)).sum(0)
        return pairs / (2 * T) + T * logdet / 2

    settings = {"tol": 1e-13, "seed": 0, "popsize": 40, "vectorized": True, "updating": "deferred"}
    bounds = [(0.01, 1)] * (2 * steps + 1)
    found = optimize.differential_evolution(minus_f, bounds, polish=False, **settings)
    return -found.fun


@pytest.mark.parametrize(
    ("steps", "controls"),
    [
        (2, {"T": 0.2, "a3": 0.5, "a16": 0.1}),  # Crisanti and Leuzzi (2007)
        (2, {"T": 0.213, "a4": 0.325, "a50": 0.175}),  # a new level close to a stable one
        pytest.param(1, {"T": 0.143, "a3": 0.077, "a50": 0.423}, marks=slow),  # two peaks
        pytest.param(1, {"T": 0.131, "a2": 0.24, "a4": 0.046, "a50": 0.214}, marks=slow),
        pytest.param(1, {"T": 0.155, "a2": 0.266, "a3": 0.026, "a50": 0.208}, marks=slow),
    ],
)
def test_the_best_of_several_states_is_found_where_steps_come_with_a_jump(steps, controls):
    sol = sm.solve(spherical(steps), **controls)
    assert sol.converged and sol["steps"] == steps
    assert abs(sol.free_energy - best_of(steps, **controls)) < 1e-10


@slow
def test_with_a_conjugate_the_search_finds_the_steps_of_the_direct_statement():
    """At T = 0.45 there is a second state of one step, with q_EA = 0.45."""

    @rp.model(q=rp.Overlap(), r=rp.Conjugate())
    def mixture(q, r, T):
        spins = rp.channel(sm.special.log2cosh, r) - rp.pairs(q * r) / 2
        return -T * spins - rp.pairs(q**2 + q**12) / (8 * T)

    T = np.array([0.45, 0.52])
    sol, direct = (
        sm.solve(m, T=T) for m in (mixture(1), classics.ising_glass({2: 0.25, 12: 0.25}, 1))
    )
    assert sol.converged.all() and (sol["q_EA"] > 0.99).all()
    assert_allclose(sol.free_energy, direct.free_energy, atol=1e-10)


@slow
def test_the_paramagnet_of_many_spin_couplings_has_the_replicon_one():
    sol = sm.solve(classics.ising_glass(30), T=1.0, h=[0, 0.01])
    assert_allclose(sol["replicon"], 1, atol=1e-12)


@slow
def test_a_ferromagnet_is_found_that_exists_only_with_breaking():
    def glass(m, q, T=0.42):
        return (
            -0.313 * m**2 - 0.5115 * m**4 - rp.pairs(q**3) / (4 * T) - T * rp.logdet(q - m**2) / 2
        )

    at_fixed_m = rp.model(q=rp.Overlap())(glass)(1)
    f = lambda m: float(sm.solve(at_fixed_m, m=m).free_energy)
    best = optimize.minimize_scalar(f, bounds=(0.2, 0.45), options={"xatol": 1e-7})
    sol = sm.solve(rp.model(m=sm.Min(0, 1), q=rp.Overlap())(glass)(1))
    assert sol.converged and abs(sol.free_energy - best.fun) < 1e-11 and best.fun < f(0.0)


@slow
def test_phases_of_full_breaking_are_ranked_by_their_limits():
    @rp.model(m=sm.Min(-2, 2), q=rp.Overlap())
    def two_glasses(m, q, offset):
        side = (1 + jnp.tanh(30 * m)) / 2
        T = 0.05 + 0.45 * side
        glass = -rp.pairs(q**2 / 2 + 0.03 * q**4) / (2 * T) - T * rp.logdet(q) / 2
        return (m**2 - 1) ** 2 + offset * side + glass

    cold, warm = (exact_full_solution(T, 0.5, 0.03)[0] for T in (0.05, 0.5))
    sol = sm.solve(two_glasses("full"), offset=cold - warm + np.array([-2e-9, 2e-9]))
    assert sol.converged.all()
    assert_allclose(sol["m"], [1, -1], atol=1e-9)


@slow
def test_a_sweep_a_store_vmap_and_the_list_of_states_agree_with_solve(tmp_path):
    model, T = spherical(rsb=1), np.linspace(0.4, 0.7, 301)
    solved = sm.solve(model, T=T, a3=0.5)
    assert solved.converged.all()
    assert (solved["steps"] == np.less(T, SCALARS["spherical_p3/T_K"])).all()
    for store in (None, tmp_path / "sweep.zarr"):
        swept = sm.sweep(model, {"T": T, "a3": 0.5}, out=store)
        assert_allclose(swept["q"], solved["q"], atol=1e-7)
    mapped = jax.vmap(lambda T: sm.solve(model, T=T, a3=0.5)["q"])(T[::60])
    assert_allclose(mapped, solved["q"][::60], atol=1e-7)
    (state,) = sm.states(model, T=0.4, a3=0.5)
    assert abs(state.free_energy - solved.free_energy[0]) < 1e-12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
@pytest.mark.parametrize("p", [30, 60])
def test_a_glass_of_many_spin_couplings_freezes_as_random_energies_do(p):
    solution = sm.solve(classics.ising_glass(p, rsb=1), T=[0.3, 0.5])
    assert np.allclose(solution.free_energy, -np.sqrt(np.log(2)), rtol=0, atol=1e-7)
