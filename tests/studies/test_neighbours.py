"""A fine grid, on which states are followed between searches, gives each point its own state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax.solver.drivers import choice
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.neighbours import findings
from statmech_jax.solver.neighbours import grid as neighbours
from statmech_jax.solver.neighbours.sampling import is_beaten_by_a_sample

POINTS = 2049
T = np.linspace(1.52, 1.62, POINTS)
# Halfway between two points that are searched first, and three points wide.
AT, WIDTH = T[768], 1.5 * (T[1] - T[0])


@sm.model(x=sm.Min(-4, 4), t=sm.Control(0))
def wells(x, t, bump=0.0, passing=0.0, tilt=0.0):
    """Wells at x = ±1, of which the left is the deeper but where a term says otherwise."""
    f = (x**2 - 1) ** 2 + (0.1 + tilt * (t - 1.5)) * x + 0.01 * t * x**2
    f -= bump * x * jnp.exp(-(((t - AT) / WIDTH) ** 2))
    # No function of t alone shows this well, which crosses the domain within a few points.
    return f - passing * jnp.exp(-((x + t / WIDTH - AT / WIDTH) ** 2))


@sm.model(x=sm.Min(-2, 2), y=sm.Min())
def parabolas(x, y, t):
    """f is WIDTH² - (t - AT)² in a well at x = -1, and 0 in one at x = 1."""
    left = (2 - 3 * x + x**3) / 4
    return 50 * (x**2 - 1) ** 2 + y**2 + left * (2 * AT * t - AT**2 + WIDTH**2 - 2 * y * t)


@pytest.fixture
def searched(monkeypatch):
    """The numbers of points that get the whole search. The eager driver compiles least."""
    monkeypatch.setattr(choice, "WORTH_FUSING", np.inf)
    monkeypatch.setattr(neighbours, "FEWEST_OF_A_FORMULA", POINTS)
    counts = []

    def counting(search):
        def counted(problem, request, starts, *rest):
            counts.append(request.count * (starts > 1))
            return search(problem, request, starts, *rest)

        return counted

    for name in ("settle", "locate_now"):
        monkeypatch.setattr(neighbours, name, counting(getattr(neighbours, name)))
    return counts


def swept_as_solved(model, grid, name):
    """A result of the sweep, which is compared with lone searches at some of its points."""
    swept = sm.sweep(model, grid).stack(point=[...])
    some = swept.isel(point=slice(None, None, swept[name].size // 50))
    solved = sm.solve(model, options=sm.Options(starts=32), **{n: some[n].values for n in grid})
    assert_array_equal(some["status"], solved.status)
    assert_allclose(some[name], solved[name], rtol=1e-10, atol=1e-13)
    assert_allclose(some["free_energy"], solved.free_energy, rtol=1e-12, atol=1e-13)
    return swept[name].values


def test_a_first_order_transition_is_placed_to_the_point_with_few_searches(searched):
    x = swept_as_solved(wells, {"t": T, "tilt": -1.0}, "x")
    assert_array_equal(x > 0, T > 1.6)
    assert 0 < sum(searched) < POINTS / 3


@pytest.mark.parametrize("term", ["bump", "passing"])
def test_a_phase_a_few_points_wide_is_found(term, searched):
    x = swept_as_solved(wells, {"t": T, term: 2.0}, "x")
    assert 0 < np.abs(T[x > 0] - AT).max() < 4 * WIDTH
    assert 0 < sum(searched) < POINTS


def test_two_states_whose_energies_cross_twice_within_a_cell_both_show(searched):
    x = swept_as_solved(parabolas, {"t": T}, "x")
    assert_array_equal(x > 0, np.abs(T - AT) < WIDTH)
    assert searched


@pytest.mark.slow
def test_a_rugged_landscape_is_searched_everywhere_where_the_search_is_erratic(
    searched, monkeypatch
):
    @sm.model(x=sm.Min())
    def rugged(x, t):
        return x**2 / 40 + 0.06 * t * jnp.cos(7.6 * x) - 4 * jnp.exp(-(((x - 7.4) / 0.02) ** 2))

    monkeypatch.setattr("statmech_jax.solver.search.later_starts.bounds_of", lambda *_: None)
    assert np.any(sm.solve(rugged, t=np.linspace(1.4, 1.7, POINTS))["x"] > 7)
    assert sum(searched) >= POINTS


def test_a_well_that_a_search_meets_only_between_two_nodes_is_kept(searched, monkeypatch):
    def needle(x, h):
        return 0.15 * (x - h) ** 2 / 2 + 0.1 * x**4 - 8 * jnp.exp(-(((x + 0.45) / 0.0182) ** 2))

    needle, h = sm.model(x=sm.Min(-5, 5))(needle), np.linspace(0.96, 1.476, POINTS)
    assert np.all(sm.solve(needle, h=h)["x"] < 0) and sum(searched) < POINTS / 2
    monkeypatch.setattr("statmech_jax.solver.search.later_starts.bounds_of", lambda *_: None)
    assert np.any(sm.solve(needle, h=h)["x"] < 0) and sum(searched) >= POINTS


@pytest.mark.parametrize("drifts", [0.0, 30.0])
def test_a_loop_of_hysteresis_between_two_nodes_is_cut_at_its_transition(drifts, searched):
    @sm.model(x=sm.Min(), y=sm.Min())
    def near_critical(x, y, p, drifts):
        return x**4 / 4 - 1e-4 * x**2 / 2 - p * x + x + (y - drifts * p) ** 2

    p = np.linspace(1 - 1.3e-5, 1 + 1.7e-5, POINTS)
    sol = sm.solve(near_critical, p=p, drifts=drifts)
    assert sol.converged.all() and sum(searched) < POINTS / 2
    assert_array_equal(sol["x"] > 0, p > 1)


def test_samples_reach_every_column_of_a_grid(searched):
    @sm.model(x=sm.Min(-5, 5))
    def needle(x, h, depth):
        return 0.075 * (x - h) ** 2 + 0.1 * x**4 - depth * jnp.exp(-(((x + 0.45) / 0.0182) ** 2))

    call = prepare(needle, None, {"h": np.ones((2**14, 1)), "depth": [0, 8]})
    assert is_beaten_by_a_sample(call, np.zeros(2**15))


def test_one_point_out_of_line_gets_its_own_phase_though_the_state_does_not_move(searched):
    T = np.linspace(0.3625, 0.364, POINTS)
    T[700] = 0.36  # below the transition, and within a percent of the others
    s = sm.solve(sm.classics.potts(), T=T)["s"]
    assert_array_equal(np.flatnonzero(s), [700])
    assert sum(searched) < POINTS / 3


def test_a_narrow_phase_inside_an_average_is_found(searched):
    @sm.model(x=sm.Min(-4, 4))
    def averaged(x, t):
        push = lambda y: y * (0.1 - 2 * jnp.exp(-(((t - AT) / WIDTH) ** 2)))
        return (x**2 - 1) ** 2 + sm.expect(push, mean=x, var=t)

    sol, field = sm.solve(averaged, t=T), 0.1 - 2 * np.exp(-(((T - AT) / WIDTH) ** 2))
    assert sol.converged.all() and sum(searched) < POINTS / 3
    assert_array_equal(sol["x"] > 0, field < 0)
    assert_allclose(4 * sol["x"] * (1 - sol["x"] ** 2), field, atol=1e-12)


def test_a_given_number_of_starts_runs_at_every_point_of_solve(searched):
    sm.solve(wells, t=T, options=sm.Options(starts=2))
    assert not searched


@pytest.mark.parametrize(
    ("r", "step", "erratic"),
    [
        ([1, 1, 2, 2, 1, 1], 0.01, True),
        ([1, 1, 2, 2, 1, 1], 0.1, False),  # a phase
        ([1, 1, 2, 2, 2, 2], 0.01, False),  # a transition
        ([1e-100, 1e-4, 2e-4, 3e-4, 4e-4, 5e-4], 0.01, False),  # a continuous one, at an end
    ],
)
def test_only_a_quick_jump_there_and_back_shows_an_erratic_search(r, step, erratic):
    assert findings.flickers(np.array(r)[:, None], step * np.arange(6)) == erratic


def test_states_on_an_end_are_followed_too(searched):
    T = np.linspace(0.35, 0.37, POINTS)
    s = swept_as_solved(sm.classics.potts(), {"T": T}, "s")
    assert_array_equal(s == 0, 1 / (4 * np.log(2)) < T)
    assert 0 < sum(searched) < POINTS / 3


def test_a_grid_is_followed_along_its_finer_axis_and_keeps_its_invalid_points(searched):
    t = np.linspace(1, 1.02, 300)
    t[150] = -1
    x = swept_as_solved(wells, {"t": t, "tilt": np.linspace(-1, 1, 9)}, "x")
    assert_array_equal(np.isnan(x), np.repeat(t < 0, 9))
    assert 0 < sum(searched) < x.size / 3


def test_a_large_grid_is_followed_in_parts_and_along_three_axes(searched, monkeypatch):
    monkeypatch.setattr(neighbours, "MOST", 2**14)
    t, tilt, bump = np.ix_(np.linspace(1.79, 1.8, 40), *np.linspace([-1, 1], [-1.02, 1.02], 25).T)
    x = np.asarray(sm.solve(wells, t=t, tilt=tilt, bump=bump)["x"])
    assert (x > 0).all() and sum(searched) < x.size / 20
    assert_allclose(4 * x * (x**2 - 1) + 0.1 + tilt * (t - 1.5) + 0.02 * t * x, 0, atol=1e-12)


def test_a_transition_across_a_plane_is_placed_to_the_point(searched):
    @sm.model(x=sm.Min(-4, 4))
    def pulled(x, a, b):
        return (x**2 - 1) ** 2 + a * x - b * x

    a, b = np.ix_(np.linspace(0.1, 0.11, 60), np.linspace(0.1083, 0.12, 70))
    x = sm.solve(pulled, a=a, b=b)["x"]
    assert_array_equal(x > 0, a < b)
    assert sum(searched) < x.size / 2


def test_values_in_no_order_are_all_searched(searched):
    swept_as_solved(wells, {"t": np.random.default_rng(0).permutation(T), "tilt": -1.0}, "x")
    assert sum(searched) == POINTS


def test_gradients_are_taken_at_the_followed_states(searched):
    swept = sm.sweep(wells, {"t": T, "tilt": -1.0}, gradients=["free_energy"])
    assert_allclose(swept["d_free_energy_d_t"], 0.01 * swept["x"] ** 2 - swept["x"], rtol=1e-9)
    assert 0 < sum(searched) < POINTS / 3


def test_a_formula_with_a_loop_may_hide_a_phase_and_is_searched_everywhere(searched):
    @sm.model(x=sm.Min(-4, 4))
    def hidden(x, t):
        bump = jax.lax.fori_loop(0, 1, lambda _, t: jnp.exp(-(((t - AT) / WIDTH) ** 2)), t)
        return (x**2 - 1) ** 2 + (0.1 - bump) * x

    assert sm.sweep(hidden, {"t": T}, options=sm.Options(starts=4))["x"].sel(t=AT) > 0
    assert searched == [POINTS]
