"""A fine sweep, which follows states between searches, gives what `solve` gives at each point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax.solver.drivers import choice
from statmech_jax.solver.neighbours import cells
from statmech_jax.solver.neighbours import grid as neighbours

POINTS = 4097
T = np.linspace(1.4, 1.7, POINTS)
# Halfway between two points that are searched first, and three points wide.
AT, WIDTH = T[20 * neighbours.WIDTHS[0] + 33], 1.5 * (T[1] - T[0])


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
    """The numbers of points that get the whole search. Small grids are followed too."""
    monkeypatch.setattr(neighbours, "FEWEST", POINTS)
    monkeypatch.setattr(choice, "WORTH_FUSING", POINTS)
    counts, settle = [], neighbours.settle

    def counting(problem, request, *rest):
        counts.append(request.count)
        return settle(problem, request, *rest)

    monkeypatch.setattr(neighbours, "settle", counting)
    return counts


def swept_as_solved(model, grid, name):
    swept = sm.sweep(model, grid)
    solved = sm.solve(model, **{n: swept[n].broadcast_like(swept[name]).values for n in grid})
    assert_array_equal(swept["status"], solved.status)
    assert_allclose(swept[name], solved[name], rtol=1e-10, atol=1e-13)
    assert_allclose(swept["free_energy"], solved.free_energy, rtol=1e-12, atol=1e-13)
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


@pytest.mark.slow
def test_two_states_whose_energies_cross_twice_within_a_cell_both_show(searched):
    x = swept_as_solved(parabolas, {"t": T}, "x")
    assert_array_equal(x > 0, np.abs(T - AT) < WIDTH)
    assert searched


@pytest.mark.slow
def test_a_rugged_landscape_gives_the_states_of_solve_even_where_those_are_erratic(searched):
    @sm.model(x=sm.Min())
    def rugged(x, t):
        return x**2 / 40 + 0.06 * t * jnp.cos(7.6 * x) - 4 * jnp.exp(-(((x - 7.4) / 0.02) ** 2))

    x = swept_as_solved(rugged, {"t": T}, "x")
    assert np.count_nonzero(np.diff(x > 7)) > 2
    assert sum(searched) >= POINTS


def test_a_well_that_solve_meets_only_between_two_searches_is_kept(searched):
    @sm.model(x=sm.Min(-5, 5))
    def needle(x, h):
        return 0.15 * (x - h) ** 2 / 2 + 0.1 * x**4 - 8 * jnp.exp(-(((x + 0.45) / 0.0182) ** 2))

    x = swept_as_solved(needle, {"h": np.linspace(0.96, 3.48, 20000)[:POINTS]}, "x")
    assert 0 < np.count_nonzero(x < 0) < neighbours.WIDTHS[0]
    assert sum(searched) >= POINTS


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
    assert cells.flickers(np.array(r)[:, None], step * np.arange(6)) == erratic


def test_states_on_an_end_are_followed_too(searched):
    T = np.linspace(0.32, 0.42, POINTS)
    s = swept_as_solved(sm.classics.potts(), {"T": T}, "s")
    assert_array_equal(s == 0, 1 / (4 * np.log(2)) < T)
    assert 0 < sum(searched) < POINTS / 3


def test_a_grid_is_followed_along_its_finer_axis_and_keeps_its_invalid_points(searched):
    t = np.linspace(1, 1.02, 300)
    t[150] = -1
    x = swept_as_solved(wells, {"t": t, "tilt": np.linspace(-1, 1, 17)}, "x")
    assert_array_equal(np.isnan(x).any(1), t < 0)
    assert 0 < sum(searched) < x.size * 2 / 3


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
    assert not searched
