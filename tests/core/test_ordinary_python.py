"""`functools.partial`, `pickle`, `copy.deepcopy` and large numbers of starts."""

import copy
import pickle
import sys
import tracemalloc
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import statmech_jax as sm

COPIES = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def chain(x, F, k, link, kind, n, weights):
    """Some springs."""
    stiffness = sum(k for _ in range(n)) * (weights @ weights) * {"stiff": 2, "soft": 1}[kind]
    return stiffness * link(x) / 2 - F * x


def test_what_partial_binds_is_a_constant_unless_it_can_be_a_control():
    bound = partial(chain, F=3, k=0.5, link=jnp.square, kind="stiff", n=2, weights=np.ones(3))
    model = sm.model(x=sm.Min())(bound)
    assert (model.name, model.__doc__) == ("chain", "Some springs.")
    assert model.defaults == {"F": 3, "k": 0.5}
    assert_allclose(sm.solve(model)["x"], 0.5, rtol=1e-12)
    assert_allclose(sm.solve(model, F=6, k=[0.5, 1])["x"], [1, 0.5], rtol=1e-12)


def test_a_bound_array_is_a_grid_where_the_function_needs_a_number():
    model = sm.model(x=sm.Min())(partial(lambda x, F: x**2 / 2 - F * x, F=np.arange(3.0)))
    assert_allclose(sm.solve(model)["x"], [0, 1, 2], atol=1e-12)


def test_a_bound_array_that_could_be_either_says_which_it_is_and_a_flag_is_a_constant():
    f = lambda x, F, on: jnp.sum(x**2 / 2 - F * x * (on is True))
    with pytest.warns(UserWarning, match="binds to F is taken as a grid"):
        model = sm.model(x=sm.Min())(partial(f, F=np.array([1.0, 3.0]), on=True))
    assert_allclose(sm.solve(model)["x"], [1, 3], rtol=1e-12)


@sm.model(m=sm.Min(-1, lambda J: 1 + 0 * J), T=sm.Control(0))
def magnet(m, T, J=1.0, h=0.0):
    return J * m**2 / 2 - T * sm.special.log2cosh((J * m + h) / T)


@COPIES
@pytest.mark.parametrize(
    ("model", "controls"),
    [
        (magnet, {"T": 0.5}),
        (sm.classics.potts(), {"T": 0.3}),
        (sm.scm.aggregated("tanh"), {"alpha": 2, "K": 3, "M": 3, "N": 100}),
    ],
    ids=["own", "classic", "activation"],
)
def test_a_copy_of_a_model_solves_alike(model, controls, copied):
    twin = copied(model)
    assert repr(twin) == repr(model)
    assert sm.solve(twin, **controls).free_energy == sm.solve(model, **controls).free_energy


class Spring:
    def __init__(self, k):
        self.k, self.model = k, sm.model(x=sm.Min())(self.energy)

    def energy(self, x):
        return self.k * x**2 / 2 - 3 * x


@COPIES
def test_a_copy_of_a_method_reads_a_copy_of_its_object(copied):
    spring = Spring(2.0)
    twin = copied(spring.model)
    spring.k = 6.0
    assert_allclose([sm.solve(m)["x"] for m in (twin, spring.model)], [1.5, 0.5], rtol=1e-12)


def test_a_shallow_copy_reads_the_same_values():
    spring = Spring(2.0)
    twin, spring.k = copy.copy(spring.model), 6.0
    assert_allclose(sm.solve(twin)["x"], 0.5, rtol=1e-12)


def test_loading_a_pickle_leaves_the_classes_of_a_notebook_alone(monkeypatch):
    Settings = type("Settings", (), {"k": 2.0, "__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Settings", Settings, raising=False)
    stored = pickle.dumps(sm.model(x=sm.Min())(lambda x: Settings.k * x**2))
    Settings.k = 6.0
    pickle.loads(stored)
    assert Settings.k == 6


@pytest.fixture(scope="module")
def results():
    solution = sm.solve(magnet, T=[0.5, 0.7, 0.9])
    return {
        "solution": solution,
        "state": sm.states(magnet, T=0.5)[-1],
        "diagram": sm.branches(magnet, "T", (0.5, 2)),
        "plane": sm.phase_diagram(magnet, {"T": (0.5, 1.5), "h": (-0.2, 0.2)}),
        "sensitivity": sm.sensitivity(magnet, "m", T=0.5),
        "fit": sm.fit(magnet, {"m": solution["m"]}, free={"J": 1.1}, fixed={"T": solution["T"]}),
    }


@COPIES
def test_a_copy_of_a_result_is_whole(results, copied):
    twins = copied(results)
    assert repr(twins) == repr(results)
    assert_array_equal(twins["solution"]["m"], results["solution"]["m"])
    assert_allclose(twins["diagram"].transitions[0].at(J=1.5), 1.5, rtol=1e-10)
    (level,) = twins["diagram"].where("m", 0.5)
    assert_allclose(level.value, 0.5 / np.arctanh(0.5), rtol=1e-10)


def test_a_pickled_diagram_does_not_go_on_with_other_values():
    J = np.ones(())
    model = sm.model(m=sm.Min(-1, 1))(lambda m, T: (T - J) * m**2 + m**4)
    diagram = sm.branches(model, "T", (0.5, 2))
    J[()] = 1.5
    twin = pickle.loads(pickle.dumps(diagram))
    assert_allclose(twin.transitions[0].value, 1, rtol=1e-10)
    with pytest.raises(ValueError, match="a value that it reads has changed"):
        twin.where("m", 0.3)


def test_many_starts_take_memory_in_proportion():
    sm.solve(magnet, T=0.5)
    tracemalloc.start()
    found = sm.solve(magnet, T=0.5, h=[0, -0.1], options=sm.Options(starts=5000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found["m"], sm.solve(magnet, T=0.5, h=[0, -0.1])["m"], rtol=1e-12)
    assert peak < 8 * 5000**2 / 4  # a quarter of one array of pairs


def test_more_states_than_are_compared_in_pairs():
    wells = sm.model(x=sm.Min(-1, 1))(lambda x: (x - 0.02 * np.pi) ** 2 - jnp.cos(2000 * x))
    found = sm.solve(wells, options=sm.Options(starts=20_000))
    assert_allclose(found["x"], 0.02 * np.pi, rtol=1e-10)


def test_too_many_starts_are_refused():
    with pytest.raises(ValueError, match=r"starts = 1000000000 is outside its range \[1, 100000\]"):
        sm.Options(starts=10**9)
