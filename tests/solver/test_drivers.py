"""The two drivers agree, the choice between them is counted, and little is compiled."""

import gc
import os
import subprocess
import sys
import warnings
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import qmc

import statmech_jax as sm
from benchmarks.measure import count_compilations
from statmech_jax.core.retracing import trace
from statmech_jax.solver.drivers import choice, concrete
from statmech_jax.solver.search.sobol import sobol
from tests.solver import models

pytestmark = pytest.mark.optimized
LOCAL = sm.Options(starts=1)


@sm.model(x=sm.Min(), y=sm.Max(0), c=sm.Control(shape=4))
def saddles(x, y, c):
    return x**4 / 4 + c[0] * x**2 + c[1] * x - y**2 / 2 + y * (c[2] + c[3] * jnp.tanh(x))


@sm.model(m=sm.Min(-1, 1, shape=8), J=sm.Control(shape=(8, 8)))
def species(m, J, T):
    mixing = sm.special.xlogx((1 + m) / 2) + sm.special.xlogx((1 - m) / 2)
    return -m @ J @ m / 2 - 0.1 * m[0] + T * mixing.sum()


RNG = np.random.default_rng(0)
GRIDS = {
    "min-max": (saddles, {"c": RNG.normal(size=(300, 4))}),
    "ends": (
        models.half_line,
        {n: RNG.choice([0, 1e-9, 1, -1], 300) for n in ("a1", "a2", "tail")},
    ),
    "many": (species, {"J": RNG.normal(size=(60, 8, 8)) / 4, "T": RNG.uniform(0.4, 2, 60)}),
}


@pytest.mark.parametrize("options", [None, LOCAL], ids=["search", "local"])
@pytest.mark.parametrize("name", GRIDS)
def test_the_drivers_agree_on_random_points(name, options):
    model, controls = GRIDS[name]
    solve = lambda controls: sm.solve(model, options=options, **controls)
    with warnings.catch_warnings(action="ignore", category=sm.ConvergenceWarning):
        eager, fused = solve(controls), jax.jit(solve)(controls)
    assert_array_equal(eager.status, fused.status)
    assert eager.converged.mean() > 0.4
    for result in (*model.variables, "free_energy"):
        assert_allclose(eager[result], fused[result], rtol=1e-10, atol=1e-12)


def test_eager_and_traced_derivatives_agree():
    model, controls = GRIDS["many"]
    m = lambda T: sm.solve(model, J=controls["J"][0], T=T)["m"]
    assert_allclose(jax.jacrev(m)(0.7), jax.jit(jax.jacrev(m))(0.7), rtol=1e-9)


@pytest.mark.parametrize(
    ("value", "coefficient", "slope"),
    [
        (3.0, lambda c: c, 2),
        (np.float32(3), lambda c: c, 2),
        (0.3, lambda c: jnp.exp(1j * c), -2 * np.sin(0.3)),
    ],
    ids=["float", "float32", "complex"],
)
def test_a_closed_over_number_of_any_type_has_an_eager_derivative(value, coefficient, slope):
    def x(c):
        closed = coefficient(c)
        return sm.solve(sm.model(x=sm.Min())(lambda x, a: (x - a * jnp.real(closed)) ** 2), a=2.0)[
            "x"
        ]

    assert_allclose(jax.jvp(x, (value,), (type(value)(1),))[1], slope, rtol=1e-12)


def test_a_bad_point_does_not_hide_a_nan_that_arrives_at_a_good_one():
    m, T = lambda T: sm.solve(sm.classics.curie_weiss(), T=T)["m"], jnp.array([0.5, -1])
    assert_array_equal(jax.grad(lambda T: jnp.sqrt(m(T)[0] - 2))(T), [np.nan, 0])
    assert_array_equal(jax.jvp(m, (T,), (jnp.array([np.nan, 0]),))[1], [np.nan, 0])


def test_an_observable_that_gives_a_critical_variable_no_weight_keeps_its_derivative():
    @sm.model(x=sm.Min(shape=2))
    def soft(x, a):
        return x[0] ** 4 + (a - 1) * x[0] ** 2 + (x[1] - a) ** 2, {"w": jnp.array([0.0, 1]) @ x}

    assert_allclose(jax.grad(lambda a: sm.solve(soft, a=a)["w"])(1.0), 1, rtol=1e-12)


@pytest.fixture
def drivers(monkeypatch):
    """Whether each search was given the fused driver. All run eagerly, which compiles less."""
    chosen, run_now = [], concrete.run_now

    def recording(method, problem, request, starts, fused, *rest):
        chosen.append(fused)
        return run_now(method, problem, request, starts, False, *rest)

    monkeypatch.setattr(concrete, "run_now", recording)
    monkeypatch.setattr(choice, "WORTH_FUSING", 2**13)
    return chosen


def spring(stiffness=1.0):
    return sm.model(x=sm.Min(start=stiffness))(lambda x, h: stiffness * x**2 / 2 - h * x)


def test_a_large_grid_gets_the_fused_driver_and_repeated_calls_do_not(drivers):
    sm.solve(spring(), h=np.ones(choice.WORTH_FUSING // 16))
    model = spring()
    for _ in range(5):
        sm.solve(model, h=np.ones(choice.WORTH_FUSING // 32))
    assert drivers == [True] + [False] * 5


def test_a_sweep_chooses_by_its_whole_size_and_not_by_earlier_calls(drivers):
    model = spring()
    for _ in range(5):
        sm.sweep(model, {"h": [1.0, 2.0]})
    sm.sweep(model, {"h": np.arange(choice.WORTH_FUSING // 16)}, chunk=256)
    assert drivers == [False] * 5 + [True] * 2


def in_a_bound(c):
    return sm.model(x=sm.Min(lambda h: c * h))(lambda x, h: x**2), c


def in_an_array(c):
    weights = np.array([c, 1.0, -1.0])
    return sm.model(x=sm.Min())(lambda x, h: x**2 / 2 - h * x * weights.sum()), c


def in_a_divisor(c):
    return sm.model(x=sm.Min())(lambda x, h: x**2 / (2 * c) - h * x), c


def in_an_exponent(c):
    return sm.model(x=sm.Min(0))(lambda x, h: x ** (c + 2.1) / (c + 2.1) - 2 * h * x), 2 ** (
        1 / (c + 1.1)
    )


def in_an_integrand(c):
    f = lambda x, h: x**2 / 2 - h * x * sm.expect(lambda z: jnp.cos(c * z))
    return sm.model(x=sm.Min())(f), np.exp(-(c**2) / 2)


@pytest.mark.parametrize(
    "define",
    [
        lambda c: (spring(c), 1 / c),
        in_a_bound,
        in_an_array,
        in_a_divisor,
        in_an_exponent,
        in_an_integrand,
    ],
)
def test_a_model_defined_again_with_another_coefficient_compiles_nothing(define):
    def solved(c):
        model, x = define(c)
        return jax.value_and_grad(lambda h: sm.solve(model, h=h)["x"])(1.0)[0], x

    solved(1.0)
    with count_compilations() as compilations:
        found = [solved(c) for c in (0.5, 2.0, 1.0)]
    assert not compilations
    assert_allclose(*zip(*found, strict=True), rtol=1e-10)


def test_neither_does_it_for_the_fused_driver_or_for_branches(monkeypatch):
    monkeypatch.setattr(choice, "WORTH_FUSING", 0)

    def critical_temperature(J):
        f = lambda m, T: J * m**2 / 2 - T * sm.special.log2cosh(J * m / T)
        return sm.branches(sm.model(m=sm.Min(-1, 1))(f), "T", (0.5, 2)).transitions[0].value

    critical_temperature(1.0)
    with count_compilations() as compilations:
        assert_allclose(critical_temperature(1.3), 1.3, rtol=1e-10)
    assert not compilations


def test_models_that_differ_only_in_a_derivative_rule_or_a_callback_share_no_code():
    def with_rule(slope):
        line = jax.custom_jvp(lambda x: x)
        line.defjvp(lambda x, dx: (line(x[0]), slope * dx[0]))
        return sm.model(x=sm.Min())(lambda x, h: x**2 / 2 - line(x))

    def with_callback(scale):
        shape = jax.ShapeDtypeStruct((), float)
        field = partial(jax.pure_callback, lambda h: scale * h, shape, vmap_method="expand_dims")
        return sm.model(x=sm.Min())(lambda x, h: x**2 / 2 - field(h) * x)

    for define in (with_rule, with_callback):
        found = [sm.solve(define(c), h=1.0, options=LOCAL)["x"] for c in (1.0, 1.5)]
        assert_allclose(found, [1, 1.5], rtol=1e-10)


def test_nor_do_those_whose_tables_jax_keeps_out_of_the_program():
    script = """
import numpy as np, statmech_jax as sm
for total in (1, 2):
    table = np.pad([total], (0, 5000))
    model = sm.model(x=sm.Min())(lambda x, a: (x - (a * table).sum()) ** 2)
    assert abs(sm.solve(model, a=1.0)["x"] - total) < 1e-12
"""
    environment = os.environ | {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_a_model_that_is_no_longer_used_is_freed():
    model = spring()
    sm.solve(model, h=1.0)
    problem = weakref.ref(trace(model)[0])
    del model
    gc.collect()
    assert problem() is None


def test_one_kernel_serves_an_average_on_a_line_at_any_sharpness():
    @sm.model(x=sm.Min())
    def smoothed_step(x, width):
        return x**2 / 2 - x * sm.expect(lambda z: jax.scipy.special.erf(z / width), 0.3)

    exact = lambda width: jax.scipy.special.erf(0.3 / np.sqrt(2 + width**2))
    expected = [exact(width) for width in (0.2, 0.05, 1e-4)]
    sm.solve(smoothed_step, width=2.0)
    with count_compilations() as compilations:
        assert_allclose(sm.solve(smoothed_step, width=[0.2, 0.05, 1e-4])["x"], expected, rtol=1e-10)
    assert not compilations


@pytest.mark.parametrize(("dimensions", "count"), [(1, 4), (48, 256), (49, 64), (3, 257)])
def test_the_starts_are_sobols_points(dimensions, count):
    expected = qmc.Sobol(dimensions, scramble=False).random_base2(9)[:count]
    assert_array_equal(sobol(dimensions, count), expected)
