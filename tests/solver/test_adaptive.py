"""The search adds starts until it has settled, and says when it has not."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax.solver.drivers import concrete

FOUR_WELLS = [0, -0.035569, 0.308132, -0.768316, 0.24159, 0.709887, -0.400883, -0.192493, 0.125]


@sm.model(x=sm.Min())
def four_wells(x, tilt=0.0):
    return jnp.polyval(jnp.array(FOUR_WELLS[::-1]), x) + tilt * x


@sm.model(x=sm.Min(-1, 1))
def washboard(x, k, centre=0.1):
    """It has k/pi wells, each with its own depth. The angle has no bounds to settle it."""
    return (x - centre) ** 2 / 2 - jnp.cos(jnp.arctan2(jnp.sin(k * x), jnp.cos(k * x))) / 10


@pytest.fixture
def rounds(monkeypatch):
    """The number of points in each batch of rounds."""
    counts, run_now = [], concrete.run_now

    def counting(method, problem, request, *rest):
        counts.append(request.count)
        return run_now(method, problem, request, *rest)

    monkeypatch.setattr(concrete, "run_now", counting)
    return counts


def test_a_well_that_sixteen_starts_miss_is_found():
    sol = sm.solve(four_wells)
    assert sol.status == sm.Status.OK
    assert_allclose(sol["x"], 0.802491128, rtol=1e-9)


def test_a_given_number_of_starts_is_all_that_runs(rounds):
    sol = sm.solve(four_wells, options=sm.Options(starts=16))
    assert rounds == [1]
    assert sol.status == sm.Status.OK


def test_one_state_and_its_mirror_image_take_one_round(rounds):
    sm.solve(sm.classics.curie_weiss(), T=[0.5, 2.0, 0.5], h=[0.0, 0.1, 0.1])
    assert rounds[0] == 3
    assert sum(rounds[1:]) == 2  # two more for the point with a metastable state


def test_a_search_that_keeps_finding_states_is_ambiguous():
    with pytest.warns(sm.ConvergenceWarning, match="1 of 2 points is AMBIGUOUS"):
        sol = sm.solve(washboard, k=[30.0, 3000.0])
    assert_array_equal(sol.status, [sm.Status.OK, sm.Status.AMBIGUOUS])
    assert_array_equal(sol.converged, [True, False])
    assert_allclose(sol["x"] - 0.1, -sol["k"] * np.sin(sol["k"] * sol["x"]) / 10, atol=1e-9)
    assert abs(sol["x"][0]) < 0.01


def test_bounds_settle_it():
    sol = sm.solve(sm.model(x=sm.Min(-1, 1))(lambda x: (x - 0.1) ** 2 / 2 - jnp.cos(3e3 * x) / 10))
    well = 48 * 2 * np.pi / 3e3
    assert sol.status == sm.Status.OK
    assert_allclose(sol["x"], well - (well - 0.1) / (1 + 9e5), rtol=1e-10)


def test_under_jit_the_search_is_as_honest_and_has_derivatives():
    def state(centre):
        sol = sm.solve(washboard, k=jnp.array([30.0, 3000.0, 1.0]), centre=centre)
        return sol["x"], sol

    slope, sol = jax.jit(jax.jacfwd(state, has_aux=True))(0.1)
    assert_array_equal(sol.status, [sm.Status.OK, sm.Status.AMBIGUOUS, sm.Status.OK])
    assert abs(sol["x"][0]) < 0.01
    assert_allclose(slope, 1 / (1 + sol["k"] ** 2 * np.cos(sol["k"] * sol["x"]) / 10), rtol=1e-8)


def test_a_sweep_reports_an_ambiguous_point():
    with pytest.warns(sm.ConvergenceWarning, match="AMBIGUOUS"):
        swept = sm.sweep(washboard, {"k": [30.0, 3000.0]})
    assert_array_equal(swept["status"], [sm.Status.OK, sm.Status.AMBIGUOUS])
    assert swept["status"].attrs["flag_meanings"].split()[6] == "AMBIGUOUS"


def test_a_start_that_ends_below_the_winner_puts_it_in_doubt():
    @sm.model(x=sm.Min(start=-1.0), y=sm.Min(start=1.0))
    def valley(x, y):
        """A shallow state at x = -1, and a deep one that takes more steps than are allowed."""
        return (
            (x**2 - 1) ** 2 - 2 * jnp.tanh(2 * x) ** 2 * (x > 0) + 1e4 * (y - x**2) ** 2 - x**3 / 9
        )

    with pytest.warns(sm.ConvergenceWarning, match="AMBIGUOUS"):
        hurried = sm.solve(valley, options=sm.Options(starts=16, max_steps=12))
    assert hurried["x"] < 0
    assert sm.solve(valley)["x"] > 0


@pytest.mark.parametrize("b", [1e3, 1e8])
def test_rounding_far_out_in_a_narrow_valley_does_not_hide_its_minimum(b):
    valley = sm.model(x=sm.Min(), y=sm.Min())(lambda x, y, b: (1 - x) ** 2 + b * (y - x**2) ** 2)
    sol = sm.solve(valley, b=b)
    assert sol.status == sm.Status.OK
    assert_allclose([sol["x"], sol["y"]], 1, rtol=1e-10)


def test_cold_magnets_of_six_species_converge_to_the_best_of_all_corners():
    @sm.model(m=sm.Min(-1, 1, shape=6), J=sm.Control(shape=(6, 6)), h=sm.Control(shape=6))
    def magnet(m, J, h, T):
        mixing = sm.special.xlogx((1 + m) / 2) + sm.special.xlogx((1 - m) / 2)
        return -m @ J @ m / 2 - h @ m + T * mixing.sum()

    rng, count = np.random.default_rng(1), 60
    upper = np.triu(rng.normal(0, 6**-0.5, (count, 6, 6)), 1)
    J = upper + upper.swapaxes(1, 2) + np.eye(6) * rng.uniform(0, 1, (count, 6, 1))
    h, T = rng.normal(0, 0.1, (count, 6)), rng.uniform(0.02, 0.15, count)
    sol = sm.solve(magnet, J=J, h=h, T=T)

    m = np.tile(np.array(list(itertools.product([-1.0, 1.0], repeat=6)))[:, None], (count, 1))
    for i in list(range(6)) * 300:
        m[..., i] = np.tanh(((J[:, i] * m).sum(-1) + h[:, i]) / T)
    energy = np.einsum("cpi,pij,cpj->cp", m, J, m) / 2
    field = (np.einsum("pij,cpj->cpi", J, m) + h) / T[:, None]
    f = energy - T * np.logaddexp(field, -field).sum(-1)
    assert sol.converged.all()
    assert_allclose(sol["m"], m[f.argmin(0), np.arange(count)], atol=1e-10)


def test_samples_of_f_lead_a_later_round_into_a_narrow_deep_well():
    @sm.model(x=sm.Min(), y=sm.Min())
    def wells(x, y, angle):
        well = lambda a, b, width: jnp.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * width**2))
        narrow = well(2 * jnp.cos(angle), 2 * jnp.sin(angle), 0.3)
        return (x**2 + y**2) / 20 - well(0.7, 0, 0.4) - 0.9 * well(-0.7, 0, 0.4) - 2 * narrow

    sol = sm.solve(wells, angle=np.linspace(0, 6, 20))
    assert_allclose(np.hypot(sol["x"], sol["y"]), 2, atol=0.05)


def test_a_large_constant_in_f_does_not_make_the_wells_one_state():
    p = jnp.array(
        [0.125, -0.192493, -0.400883, 0.709887, 0.24159, -0.768316, 0.308132, -0.035569, 0]
    )
    sol = sm.solve(sm.model(x=sm.Min())(lambda x: 1e9 + jnp.polyval(p, x)))
    assert_allclose(sol["x"], 0.802491128, atol=1e-9)


def test_a_flat_maximum_is_no_state():
    with pytest.warns(sm.ConvergenceWarning):
        found = sm.states(sm.model(x=sm.Min())(lambda x: -(x**4)))
    assert [state.status for state in found if state.stable] == [sm.Status.UNBOUNDED]
