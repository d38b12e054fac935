"""What a model reads from outside is read at each call."""

import dataclasses
import functools
import gc
import os
import sys
import threading
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from benchmarks.measure import count_compilations
from statmech_jax.core.retracing import trace

K = 2.0
LOCAL = sm.Options(starts=1)


def spring(stiffness):
    """Its equilibrium is x = 3/k."""
    return sm.model(x=sm.Min(), options=LOCAL)(lambda x, F=3.0: stiffness() * x**2 / 2 - F * x)


def a_global():
    return lambda: K, lambda k: globals().update(K=k)


def a_global_in_a_jitted_helper():
    return jax.jit(lambda: K), lambda k: globals().update(K=k)


def a_closure():
    k = 2.0

    def change(value):
        nonlocal k
        k = value

    return lambda: k, change


def an_attribute():
    settings = types.SimpleNamespace(inner={"k": [2.0]})
    return lambda: settings.inner["k"][0], lambda k: settings.inner["k"].__setitem__(0, k)


def a_property_of_a_class():
    @dataclasses.dataclass
    class Material:
        modulus = 2.0

        @property
        def k(self):
            return self.modulus

        def stiffness(self):
            return self.k

    return Material().stiffness, lambda k: setattr(Material, "modulus", k)


def a_module_that_is_passed_on():
    config = types.ModuleType("config")
    return functools.partial(lambda given: given.k, config), lambda k: setattr(config, "k", k)


def an_array_in_place():
    parts = np.ones(2)
    return lambda: jnp.sum(parts), lambda k: parts.fill(k / 2)


def a_table():
    table = pd.DataFrame({"k": [2.0]})
    return lambda: table["k"].item(), lambda k: table.iloc.__setitem__((0, 0), k)


def an_attribute_added_to_a_table():
    table = pd.DataFrame({"x": [1.0]})
    return lambda: table.k, lambda k: setattr(table, "k", k)


def an_attribute_added_to_a_library():
    return lambda: np.linalg.stiffness, lambda k: setattr(np.linalg, "stiffness", k)


def a_jitted_method():
    class Law:
        @jax.jit(static_argnums=0)
        def __call__(self):
            return K

    return Law(), lambda k: globals().update(K=k)


def the_environment():
    return lambda: float(os.environ["STIFFNESS"]), lambda k: os.environ.update(STIFFNESS=str(k))


def beside_what_cannot_be_pickled():
    settings = types.SimpleNamespace(k=2.0, lock=threading.Lock())
    return lambda: settings.k, lambda k: setattr(settings, "k", k)


def an_attribute_that_pickles_leave_out():
    class Settings:
        def __getstate__(self):
            return {}

    settings = Settings()
    return lambda: settings.k, lambda k: setattr(settings, "k", k)


def by_a_computed_name():
    return lambda: getattr(sys.modules[__name__], "k".upper()), lambda k: globals().update(K=k)


WAYS = [
    *(a_global, a_global_in_a_jitted_helper, a_closure, an_attribute, a_property_of_a_class),
    *(a_module_that_is_passed_on, an_array_in_place, beside_what_cannot_be_pickled),
    *(an_attribute_that_pickles_leave_out, a_table, by_a_computed_name),
    *(a_jitted_method, the_environment),
    *(an_attribute_added_to_a_table, an_attribute_added_to_a_library),
]


@pytest.mark.parametrize("way", WAYS)
def test_a_changed_value_is_seen_and_compiles_nothing(way):
    read, change = way()
    model = spring(read)
    change(2.0)
    assert_allclose(sm.solve(model)["x"], 1.5, rtol=1e-12)
    with count_compilations() as compilations:
        for k in (6, 2.0, 12.0):
            change(k)
            assert_allclose(np.asarray(sm.solve(model)["x"]), 3 / k, rtol=1e-12)
    assert not compilations or "jitted" in way.__name__  # such a helper keeps its numbers inside


@pytest.mark.parametrize("way", [a_global, a_closure, an_attribute, beside_what_cannot_be_pickled])
def test_a_gradient_in_such_a_value_is_right_after_a_plain_call(way):
    read, change = way()
    model = spring(read)

    def position(k):
        change(k)
        return sm.solve(model)["x"]

    for k in (2.0, 6.0):
        assert_allclose(position(k), 3 / k, rtol=1e-12)
        assert_allclose(jax.grad(position)(k), -3 / k**2, rtol=1e-12)
    change(2.0)


def test_every_verb_sees_it():
    J = np.ones(())

    @sm.model(m=sm.Min(-1, 1))
    def magnet(m, T, h=0.0):
        return J * m**2 / 2 - T * sm.special.log2cosh((J * m + h) / T)

    diagrams = []
    for value in (1.0, 1.5):
        J[()] = value
        m = sm.solve(magnet, T=0.5)["m"]
        assert_allclose(m, np.tanh(J * m / 0.5), rtol=1e-12)
        assert_allclose(sm.sweep(magnet, {"T": [0.5]})["m"], m, rtol=1e-12)
        assert_allclose(sm.states(magnet, T=0.5)[0]["m"], m, rtol=1e-12)
        chi = jax.grad(lambda h: sm.solve(magnet, T=2.0, h=h)["m"])(0.0)
        assert_allclose(chi, 1 / (2 - J), rtol=1e-12)
        diagrams.append(sm.branches(magnet, "T", (0.6, 2)))
    assert_allclose([d.transitions[0].value for d in diagrams], [1, 1.5], rtol=1e-10)
    # A result keeps the values that it was computed with.
    assert_allclose([d.transitions[0].at(h=0.0) for d in diagrams], [1, 1.5], rtol=1e-10)


def test_it_is_seen_in_a_bound_an_average_and_a_derivative_rule():
    given = {"upper": 0.5, "scale": 1.0, "slope": 1.0}
    upper = jax.jit(lambda: given["upper"])

    @jax.custom_jvp
    def force(F):
        return F

    force.defjvps(lambda dot, *_: given["slope"] * dot)

    @sm.model(x=sm.Min(0, lambda: upper()), options=LOCAL)
    def model(x, F):
        return (
            sm.expect(lambda y: given["scale"] * y**2 / 2, x, 1.0, sm.GaussHermite(4))
            - force(F) * x
        )

    position = lambda F: sm.solve(model, F=F)["x"]
    assert position(1.0) == 0.5
    given["upper"] = 2.0
    assert_allclose(position(1.0), 1, rtol=1e-12)
    given["scale"] = 4.0
    assert_allclose(jax.value_and_grad(position)(1.0), [0.25, 0.25], rtol=1e-12)
    given["slope"] = 2.0
    assert_allclose(jax.grad(position)(1.0), 0.5, rtol=1e-12)


def test_it_is_seen_in_a_file_and_in_a_jitted_helper_of_a_rule(tmp_path):
    file = str(tmp_path / "k")
    slope = jax.jit(lambda x: np.fromfile(file)[0] * x)
    energy = jax.custom_jvp(lambda x: np.fromfile(file)[0] * x**2 / 2)
    energy.defjvps(lambda dot, _, x: slope(x) * dot)
    model = sm.model(x=sm.Min(), options=LOCAL)(lambda x: energy(x) - 3 * x)
    for k in (2.0, 2.5, 3.0):
        np.array([k]).tofile(file)
        assert_allclose(sm.solve(model)["x"], 3 / k, rtol=1e-12)


def test_it_is_seen_in_the_rule_of_an_average_and_in_a_loss():
    given = {"rule": sm.GaussHermite(2), "corner": 0.5}
    loss = lambda z: abs(z - given["corner"])
    target = lambda: sm.expect(lambda y: y**4, rule=given["rule"]) + sm.prox(loss, 0.0, 9.0)
    model = sm.model(x=sm.Min(), options=LOCAL)(lambda x: x**2 / 2 - target() * x)
    records = [sm.extend.snapshot(model), sm.extend.snapshot(model)]
    for change in ({"rule": sm.GaussHermite(3)}, {"corner": 1.5}):
        given |= change
        records.append(sm.extend.snapshot(model))
    assert records[0] == records[1] != records[2] != records[3]
    assert_allclose(sm.solve(model)["x"], 4.5, rtol=1e-12)


def test_it_is_seen_in_the_second_derivative_of_a_rule_and_in_a_reverse_rule():
    given = {"curvature": 1.0, "slope": 1.0}
    energy, slope = jax.custom_jvp(lambda x: x**2 / 2), jax.custom_jvp(lambda x: x)
    energy.defjvps(lambda dot, _, x: slope(x) * dot)
    slope.defjvps(lambda dot, *_: given["curvature"] * dot)
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, dot: (given["slope"] * dot,))
    for name, function in (("curvature", energy), ("slope", reverse)):
        before = sm.extend.snapshot(function, 1.0)
        assert before is not None and before == sm.extend.snapshot(function, 1.0)
        given[name] = 2.0
        assert before != sm.extend.snapshot(function, 1.0)


def test_a_proximal_map_is_not_taken_for_its_envelope():
    given = {}
    model = sm.model(x=sm.Min(), options=LOCAL)(lambda x, h: x**2 / 2 - x * given["op"](abs, h, 1))
    for given["op"], expected in ((sm.prox, 2), (sm.moreau, 2.5)):
        assert_allclose(sm.solve(model, h=3.0)["x"], expected, rtol=1e-12)


def test_what_is_first_computed_in_a_model_and_then_kept_is_real():
    threshold = functools.cache(lambda: float(sm.prox(abs, 3.0, 1.0)))
    half, unit = lambda x: sm.prox(jnp.square, x, 0.5), np.eye(2)
    error = lambda r: sm.scm.generalization_error(unit, r * unit, unit, half)
    model = sm.model(x=sm.Min(), options=LOCAL)(lambda x, r: (x - error(r) - threshold()) ** 2)
    assert_allclose([sm.solve(model, r=0.5)["x"], error(0.5)], [2.125, 0.125], rtol=1e-10)


def test_it_is_seen_in_a_model_that_a_model_solves():
    given = {"k": 2.0}
    inner = spring(lambda: given["k"])
    outer = lambda F: sm.solve(inner, F=F)["x"]
    before = sm.extend.snapshot(outer)
    assert before is not None and before == sm.extend.snapshot(outer)
    given["k"] = 6.0
    assert before != sm.extend.snapshot(outer)


@pytest.mark.parametrize("turns", [2, 1000])
def test_it_is_seen_in_the_body_of_a_loop(turns):
    given = {"k": 2.0}
    body = lambda _, x: given["k"] * x
    loop = lambda x: jax.lax.fori_loop(0, turns, body, x)
    before = sm.extend.snapshot(loop)
    assert before is not None and before == sm.extend.snapshot(loop)
    given["k"] = 6.0
    assert before != sm.extend.snapshot(loop)


def test_it_is_seen_in_the_equation_of_a_root():
    given = {"k": 2.0}
    linear = lambda g, y: y / g(1.0)
    root = lambda x: jax.lax.custom_root(lambda y: given["k"] * y - x, 0.0, lambda *_: x, linear)
    before = sm.extend.snapshot(root)
    assert before is not None and before == sm.extend.snapshot(root)
    given["k"] = 6.0
    assert before != sm.extend.snapshot(root)


def test_a_jitted_helper_leaves_nothing_behind_at_each_call():
    helper = jax.jit(lambda x: jnp.tanh(x + np.linspace(0, 1, 10**5)).mean())
    model = spring(lambda: helper(1.0))
    trace(model)
    tracemalloc.start()
    for _ in range(50):
        trace(model)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 8 * 10**5


def test_a_callback_counts_by_what_it_closes_over():
    given = {"k": 2.0}

    def function(x):
        k = given["k"]
        return jax.pure_callback(lambda x: k * x, jax.ShapeDtypeStruct((), float), x)

    before = sm.extend.snapshot(function)
    assert before is not None and before == sm.extend.snapshot(function)
    given["k"] = 3.0
    assert before != sm.extend.snapshot(function)


def test_it_is_seen_in_a_replicated_free_energy():
    given, rp = {"J": 1.0, "h": 0.0, "upper": 1.0}, sm.replicas

    @rp.model(m=sm.Min(0, lambda: given["upper"]), q=rp.Overlap())
    def glass(m, q, T):
        site = rp.channel(lambda y: sm.special.log2cosh(y + m + given["h"]), q / T**2)
        return given["J"] * rp.pairs(q**2) / (4 * T) - T * site

    records = [sm.extend.snapshot(glass(rsb=1)), sm.extend.snapshot(glass(rsb=1))]
    assert records[0] is not None and records[0] == records[1]
    for name in given:
        given[name] += 1
        records.append(sm.extend.snapshot(glass(rsb=1)))
    assert len(set(records)) == 4


def test_a_family_may_say_through_which_functions_it_reads():
    given, traces = {"k": 2.0}, []
    stiffness = lambda: given["k"]
    model = sm.extend.reads_only(stiffness)(spring(lambda: traces.append(1) or stiffness()))
    assert_allclose([sm.solve(model)["x"] for _ in range(3)], 1.5, rtol=1e-12)
    assert len(traces) == 1
    given["k"] = 6.0
    assert_allclose(sm.solve(model)["x"], 0.5, rtol=1e-12)


def test_a_variable_may_have_the_name_of_a_function_that_reads():
    settings = types.SimpleNamespace(load=2.0)
    assert sm.extend.snapshot(lambda: jnp.exp(settings.load)) is not None


def test_it_is_seen_in_an_activation():
    leak = np.zeros(())
    activation = jax.jit(lambda x: jnp.maximum(x, float(leak) * x))
    model = sm.scm.aggregated(activation)
    controls = {"alpha": 2.0, "K": 5, "M": 5, "N": 100}
    for value in (0.0, 0.3):
        leak[()] = value
        expected = sm.solve(sm.scm.aggregated("leaky_relu"), leak=value, **controls)["eps_g"]
        for either in (sm.scm.aggregated(activation), model):
            assert_allclose(sm.solve(either, **controls)["eps_g"], expected, rtol=1e-9)


def test_a_change_that_the_model_does_not_read_keeps_its_code():
    notes = {"k": 2.0, "calls": 0}
    model, problems = spring(lambda: notes["k"]), []
    for notes["calls"] in range(3):
        problems.append(trace(model)[0])
    assert problems[1] is problems[2]


@pytest.mark.parametrize(
    "model",
    [sm.classics.hopfield(), sm.scm.site_symmetric("tanh"), sm.scm.aggregated()],
    ids=lambda model: model.name,
)
def test_a_built_in_model_is_traced_once(model):
    assert trace(model)[0] is trace(model)[0]
    assert sm.extend.snapshot(model) is not None
