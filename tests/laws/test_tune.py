"""`sm.tune`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import statmech_jax as sm
from statmech_jax import Status
from tests.laws.reference import columns

slow = pytest.mark.slow


@sm.model(x=sm.Min(), a=sm.Control(-5, 5))
def follower(x, a, b=0.0, c=1.0):
    """x = a, with some functions of it."""
    return (x - a) ** 2 / 2, {
        "bowl": (x - c**3) ** 2 + (b - c) ** 2 + (x - c**3) * (b - c),
        "wells": (x**2 - 1) ** 2 + c * (x**3 / 3 - x),
        "kink": abs(x - c),
        "flat": 0 * x,
        "pair": jnp.stack([x, b]),
    }


def test_the_best_penalty_of_ridge_regression_is_the_noise():
    noise = xarray.DataArray([0.01, 0.25, 20], dims="run")
    alpha = xarray.DataArray([0.5, 2], dims="size")
    sol = sm.tune(sm.classics.ridge(), "mse", {"lam": (1e-3, 10)}, alpha=alpha, noise=noise)
    data = sol.to_xarray().transpose("size", "run")
    assert (data["status"] == [Status.OK, Status.OK, Status.BOUNDARY]).all()
    assert (abs(data["lam"] - noise.clip(max=10)) < 1e-11).all()


def test_the_best_penalty_of_logistic_regression():
    rows, model = columns("best_logistic"), sm.classics.classification()
    sol = sm.tune(model, "eps_g", {"lam": (1e-5, 10)}, alpha=rows["alpha"])
    assert (sol.status == Status.OK).all()
    assert_allclose(sol["lam"], rows["lam"], rtol=1.6e-6)
    assert_allclose(sol["eps_g"], rows["eps_g"], rtol=1e-10)


def test_the_deeper_of_two_wells_wins_however_slightly():
    c = np.array([-0.3, -1e-6, 1e-6, 0.3])
    sol = sm.tune(follower, "wells", {"a": (-2, 3)}, c=c)
    assert (sol.status == Status.OK).all()
    assert (abs(sol["a"] - np.sign(c)) <= sol.errors["a"]).all()
    assert sol.error.max() < 1e-7


def test_a_maximum():
    sol = sm.tune(follower, "wells", {"a": (-0.9, 1)}, c=0.4, maximize=True)
    assert_allclose(sol["a"], -0.1, rtol=1e-10)


def test_two_controls_of_which_one_may_rest_on_an_end():
    sol = sm.tune(follower, "bowl", {"a": (-3, 3), "b": (0, [2, 0.5])})
    assert sol.status.tolist() == [Status.OK, Status.BOUNDARY]
    assert_allclose([sol["a"], sol["b"]], [[1, 1.25], [1, 0.5]], rtol=1e-10)


def test_an_optimum_without_a_curvature_is_critical():
    kink, flat = (sm.tune(follower, name, {"a": (-2, 3)}, c=0.3) for name in ("kink", "flat"))
    assert kink.status == flat.status == Status.CRITICAL
    assert abs(kink["a"] - 0.3) <= kink.error < 1e-6


def test_a_point_without_any_state_is_nan():
    model = sm.equations(x=sm.Unknown())(lambda x, a, c: {"x": jnp.sqrt(c) * a**2})
    with pytest.warns(sm.ConvergenceWarning, match="FAILED"):
        sol = sm.tune(model, "x", {"a": (1, 2)}, c=[-1, 4])
    assert sol.status.tolist() == [Status.FAILED, Status.BOUNDARY]
    assert_allclose([sol["a"], sol["x"]], [[np.nan, 1], [np.nan, 2]])


def best(c, upper=2.0):
    return sm.tune(follower, "bowl", {"a": (-3, 3), "b": (0, upper)}, c=c)["x"]


def test_derivatives_follow_the_optimum_and_an_end_that_holds_it():
    assert_allclose(jax.grad(best, (0, 1))(1.1, 0.5), [3 * 1.1**2 + 0.5, -0.5], rtol=1e-9)


@slow
def test_second_derivatives_under_jit_and_vmap():
    c = np.array([0.5, 1.1])
    assert_allclose(jax.jit(jax.vmap(jax.grad(jax.grad(best))))(c), 6 * c, rtol=1e-9)


@pytest.mark.parametrize(
    ("result", "ranges", "message"),
    [
        ("bowel", {"a": (0, 1)}, "no result 'bowel'. Did you mean 'bowl'"),
        ("pair", {"a": (0, 1)}, "must be one number"),
        ("bowl", {"z": (0, 1)}, "no control 'z'"),
        ("bowl", {"x": (0, 1)}, "'x' is a result"),
        ("bowl", {"c": (0, 1)}, "c is both tuned and given"),
        ("bowl", {}, "ranges = "),
        ("bowl", {"a": 1}, "range of a.*two ends"),
        ("bowl", {"a": (1, 0)}, "range of a.*lower one first"),
        ("bowl", {"a": (0, np.inf)}, "range of a.*finite"),
        ("bowl", {"a": (0, 6)}, "range of a.*outside"),
    ],
)
def test_bad_input_is_named(result, ranges, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sm.tune(follower, result, ranges, c=1)


@sm.model(x=sm.Min(-10, 10))
def pitted(x, a, b=0.0, c=0.0, w=1.0):
    """A well of width w at c: in a function of the state, or in how a control drives that."""
    well = lambda *offsets: 9 * jnp.exp(-sum(offset**2 for offset in offsets) / w**2)
    return (x - a + well(b - c)) ** 2, {
        "by_state": x**2 - well(x - c),
        "in_a_plane": a**2 + b**2 - well(a - c, b + c),
    }


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_a_well_between_the_nodes_is_found(transform):
    c, w = np.random.default_rng(0).uniform(-2, 2, 6), np.geomspace(1e-3, 3e-2, 6)
    tuned = lambda c: sm.tune(pitted, "by_state", {"a": (-3, 3)}, b=50, c=c, w=w)
    sol = transform(tuned)(c)
    assert sol.converged.all()
    assert_allclose(sol["a"], c / (1 + w**2 / 9), rtol=1e-8)


def test_a_well_that_a_control_digs_is_found():
    c, w = np.array([-1.23, 0.41]), 3e-3
    sol = sm.tune(pitted, "x", {"b": (-3, 3)}, a=1, c=c, w=w)
    assert sol.converged.all()
    assert_allclose(sol["b"], c, atol=1e-8)
    sol = sm.tune(pitted, "in_a_plane", {"a": (-3, 3), "b": (-3, 3)}, c=c, w=w)
    assert sol.converged.all()
    assert_allclose([sol["a"], -sol["b"]], [c * (1 - w**2 / 9)] * 2, atol=1e-9)


@pytest.mark.parametrize(
    "mean",
    [
        lambda fn: sm.expect(fn),
        pytest.param(lambda fn: sm.integrate(fn, 0, 3 ** (1 / 3)), marks=pytest.mark.slow),
    ],
)
def test_a_well_inside_an_average_is_found(mean):
    @sm.model(x=sm.Min())
    def dug(x, a, c):
        return x**2 / 2 - x * mean(
            lambda z: a**2 / 9 - z**2 * jnp.exp(-(((a - c) / 0.01) ** 2)) * 9
        )

    c = np.array([-1.23, 0.41])
    sol = sm.tune(dug, "x", {"a": (-3, 3)}, c=c, options=sm.Options(starts=1))
    assert sol.converged.all()
    assert_allclose(sol["a"], c, atol=1e-5)


def test_it_is_if_the_model_closes_over_a_traced_value():
    def best(c):
        dip = lambda a, z: a**2 / 9 - z**2 * jnp.exp(-(((a - c) / 0.01) ** 2)) * 9
        dug = sm.model(x=sm.Min())(lambda x, a: x**2 / 2 - x * sm.expect(lambda z: dip(a, z)))
        return sm.tune(dug, "x", {"a": (-3, 3)}, options=sm.Options(starts=1))["a"]

    assert_allclose(jax.value_and_grad(best)(-1.23), (-1.23, 1), atol=1e-5)


@pytest.mark.parametrize("turns", [lambda c: 3, lambda c: 3 + (c > 9)], ids=["scan", "while"])
def test_a_well_inside_a_loop_is_found(turns):
    @sm.model(x=sm.Min())
    def looped(x, a, c):
        turn = lambda _, y: y / 2 + a**2 - 9 * jnp.exp(-(((a - c) / 3e-3) ** 2))
        return (x - jax.lax.fori_loop(0, turns(c), turn, 0.0)) ** 2

    c = np.array([-1.23, 0.41])
    sol = sm.tune(looped, "x", {"a": (-3, 3)}, c=c)
    assert sol.converged.all()
    assert_allclose(sol["a"], c, atol=1e-5)


def test_a_well_in_a_model_with_working_variables_is_found():
    @sm.extend.reparametrize(["y"])
    @sm.model(x=sm.Min())
    def shown(x, a, c):
        return (x - a**2 + 9 * jnp.exp(-(((a - c) / 3e-3) ** 2))) ** 2, {"y": 2 * x}

    c = np.array([-1.23, 0.41])
    sol = sm.tune(shown, "y", {"a": (-3, 3)}, c=c)
    assert sol.converged.all()
    assert_allclose(sol["a"], c, atol=1e-5)


@pytest.mark.parametrize("centre", [60, 80])
def test_more_maxima_than_the_lattice_resolves_are_ambiguous(centre):
    @sm.equations(x=sm.Unknown())
    def fringes(x, w):
        return {"x": jnp.sin(w) ** 2 * jnp.exp(-(((w - centre) / 30) ** 2))}

    with pytest.warns(sm.ConvergenceWarning, match="optimum may lie elsewhere") as caught:
        best = sm.tune(fringes, "x", {"w": (1, 100)}, maximize=True)
    assert best.status == sm.Status.AMBIGUOUS and caught[0].filename == __file__
