"""What `solve` accepts, what it refuses, and how it composes with JAX."""

import logging
import math
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm
from statmech_jax import Status

LOCAL = sm.Options(starts=1)


@sm.model(x=sm.Min(0), b=sm.Control(0, lambda cap: cap, reason="b is capped"))
def barrier(x, a, b=1.0, cap=10.0):
    """The minimum is at x = b / a, and there is none for a < 0."""
    return a * x - b * jnp.log(x), {"square": x**2}


def x_of(a, b=1.0):
    return sm.solve(barrier, a=a, b=b)["x"]


@pytest.mark.parametrize(
    "a", [2, [2, 4], (2.0,), np.float32(2), np.arange(1, 4, dtype=np.int8), jnp.ones((2, 1)), []]
)
@pytest.mark.parametrize("options", [None, LOCAL])
def test_controls_may_be_any_real_type(a, options):
    sol = sm.solve(barrier, a=a, options=options)
    assert sol["x"].dtype == np.float64
    assert sol["x"].shape == sol.status.shape == sol["b"].shape == np.shape(a)
    assert_allclose(sol["x"], 1 / np.asarray(a, float), rtol=1e-13)


def test_controls_broadcast_and_label_a_dataset():
    sol = sm.solve(barrier, a=np.array([[1], [2]]), b=[1, 2, 3])
    data = sol.to_xarray()
    assert data["x"].dims == ("a", "b")
    assert_allclose(data["square"].sel(a=2, b=3), 2.25)
    assert "6 OK" in repr(sol)


def test_a_solution_does_not_change_with_the_callers_array():
    a = np.ones(64)
    sol = sm.solve(barrier, a=a)
    a[:] = 5
    assert_array_equal(sol["a"], 1)


def test_derivatives_of_any_order_in_any_mode():
    assert_allclose(jax.grad(x_of)(2.0), -1 / 4, rtol=1e-12)
    assert_allclose(jax.grad(jax.grad(x_of))(2.0), 1 / 4, rtol=1e-12)
    assert_allclose(jax.jacfwd(jax.hessian(x_of))(2.0), -6 / 16, rtol=1e-12)
    f = lambda c: sm.solve(barrier, a=c[0], b=c[1]).free_energy
    assert_allclose(jax.hessian(f)(jnp.array([2.0, 4])), [[-1, 0.5], [0.5, -0.25]], rtol=1e-12)


def test_jit_vmap_and_hessian_nest():
    a, b = jnp.array([1.0, 2, 4]), jnp.array([1.0, 3])
    both = jax.vmap(jax.vmap(jax.hessian(x_of), (None, 0)), (0, None))
    assert_allclose(jax.jit(both)(a, b), 2 * b / a[:, None] ** 3, rtol=1e-12)


def test_second_derivatives_survive_a_loop():
    total = lambda a: jax.lax.map(lambda b: x_of(a, b), jnp.array([1.0, 3])).sum()
    assert_allclose(jax.hessian(total)(2.0), 1, rtol=1e-12)


def test_a_local_solve_under_jit_hands_hard_points_on():
    a = jnp.append(jnp.geomspace(1e-30, 1e30, 9000), -1)
    sol = jax.jit(lambda a: sm.solve(barrier, a=a, options=LOCAL))(a)
    assert_allclose(sol["x"], jnp.where(a > 0, 1 / a, jnp.inf), rtol=1e-12)


def test_a_closed_over_value_has_a_derivative():
    def x(scale):
        model = sm.model(x=sm.Min())(lambda x, a: (x - a * scale**2) ** 2)
        return sm.solve(model, a=[1, 2], options=LOCAL)["x"].sum()

    assert_allclose(jax.hessian(x)(1.5), 6, rtol=1e-12)


def test_other_values_and_other_lengths_do_not_compile_again(caplog):
    x_of(1.0), x_of([1.0, 2.0])
    with caplog.at_level(logging.WARNING), jax.log_compiles():
        values = [x_of(a) for a in (*map(float, range(1, 11)), [1.0], np.ones(3000))]
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert_allclose(values[9], 0.1)


BAD = {"a": jnp.array([2.0, -1, 2, jnp.nan, 4]), "b": jnp.array([1.0, 1, -1, 1, 1])}


def test_each_bad_point_has_its_status_and_one_warning_counts_them():
    with pytest.warns(sm.ConvergenceWarning, match="1 of 5 points is UNBOUNDED") as caught:
        sol = sm.solve(barrier, **BAD)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert_array_equal(sol.status, [0, Status.UNBOUNDED, Status.INVALID, Status.INVALID, 0])
    assert_array_equal(sol["x"], [x_of(2), np.inf, np.nan, np.nan, x_of(4)])


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_bad_point_has_nan_derivatives_that_a_mask_removes(mode):
    solve = lambda scale: sm.solve(barrier, a=BAD["a"], b=scale * BAD["b"])
    assert_allclose(mode(lambda s: solve(s)["x"])(1.0), [0.5, np.nan, np.nan, np.nan, 0.25])

    def loss(scale):
        sol = solve(scale)
        return jnp.where(sol.converged, sol["x"] ** 2 + sol["square"], 0).sum()

    assert_allclose(mode(loss)(1.0), 4 * (1 / 4 + 1 / 16), rtol=1e-12)


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
def test_a_masked_loss_has_a_finite_hessian():
    def loss(scale):
        sol = sm.solve(barrier, a=BAD["a"], b=scale * BAD["b"])
        return (jnp.where(sol.converged, sol["x"], 0) ** 2).sum()

    assert_allclose(jax.hessian(loss)(1.0), 2 * (1 / 4 + 1 / 16), rtol=1e-12)


def test_too_few_steps_fail_loudly():
    with pytest.warns(sm.ConvergenceWarning, match="more max_steps"):
        sol = sm.solve(barrier, a=1e5, options=sm.Options(starts=1, max_steps=2))
    assert sol.status == Status.FAILED


@pytest.mark.parametrize(
    ("controls", "error", "message"),
    [
        (
            {"a": 1, "b": 20},
            ValueError,
            r"b = 20 is outside its range \[0, cap = 10\]: b is capped",
        ),
        ({"a": np.nan}, ValueError, "a is NaN"),
        ({"a": 1, "capp": 1}, TypeError, "no control 'capp'.*'cap'"),
        ({}, TypeError, "missing the control 'a'"),
        ({"a": 1, "x": 1}, TypeError, "'x' is a result"),
        ({"a": [1, 2], "b": [1, 2, 3]}, ValueError, r"a has shape \(2,\), b has shape \(3,\)"),
        ({"a": "1"}, TypeError, "must be a real number"),
        ({"a": 1j}, TypeError, "must be a real number"),
        ({"a": 1, "options": {"starts": 1}}, TypeError, "must be an sm.Options"),
        ({"a": 1, "options": sm.Options(initial={"y": 1})}, TypeError, "initial has 'y'"),
        ({"a": 1, "options": sm.Options(initial={"x": -1})}, ValueError, "initial x = -1.0 is out"),
    ],
)
def test_bad_input_is_named(controls, error, message):
    with pytest.raises(error, match=message):
        sm.solve(barrier, **controls)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.log(x), "jnp.log for np.log"),
        (lambda x: math.log(x), "jnp.log for math.log"),
        (lambda x: x if x > 0 else -x, r"jnp.where\(condition, a, b\)"),
        (lambda x: x * jnp.ones(3), "f must be a scalar"),
        (lambda x: (x, {"status": x}), "observable 'status'"),
    ],
)
def test_a_function_that_jax_cannot_trace_gets_advice(function, message):
    with pytest.raises(TypeError, match=message):
        sm.solve(sm.model(x=sm.Min())(function))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: sm.Min(1, 0), "lower = 1 must be below upper = 0"),
        (lambda: sm.Min(0, 1, start=2), "start = 2 is outside its range"),
        (lambda: sm.Options(starts=0), "starts = 0 must be an integer of at least 1"),
        (lambda: sm.model(y=sm.Min())(lambda x: x), "'y' is declared, but"),
        (lambda: sm.model(x=sm.Min(lambda y: y), y=sm.Min())(lambda x, y: x), "depends on 'y'"),
        (lambda: sm.model(x=sm.Min())(lambda x, error: x), "reserved name"),
    ],
)
def test_a_bad_declaration_is_named(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare()


def test_a_solution_is_a_pytree_that_pickles():
    sol = sm.solve(barrier, a=[1, 2])
    assert_allclose(jax.tree.map(lambda a: a[1], pickle.loads(pickle.dumps(sol)))["x"], 0.5)


def test_float32_is_refused_and_the_import_stays_light():
    script = (
        "import sys, statmech_jax as sm\n"
        "assert not {'matplotlib', 'xarray', 'pandas', 'zarr', 'dask'} & set(sys.modules)\n"
        "sm.solve(sm.classics.curie_weiss(), T=1)"
    )
    environment = os.environ | {"JAX_ENABLE_X64": "0"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"RuntimeError: statmech_jax needs float64" in run.stderr
