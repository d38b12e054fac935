"""Rescaling an order parameter or f changes no status and no relative digit."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq

import statmech_jax as sm

slow = pytest.mark.slow
KT, BOLTZMANN = 4.1e-21, 1.380649e-23
MAGNETISED = brentq(lambda m: m - 0.9 * np.tanh(m + 0.1), 0, 1, xtol=1e-15)
log2cosh = sm.special.log2cosh

# For each: the kinds and the ends of x and y, and f or the new values, with a control c in (0, 1).
FORMS = {
    "two wells": (
        [(sm.Min,), (sm.Min,)],
        lambda x, y, c: x**4 / 4 - x**2 / 2 + (c - 0.5) * x + (y - x) ** 2,
    ),
    "an end": (
        [(sm.Min, 0), (sm.Min, -1, 2)],
        lambda x, y, c: x**2 / 2 + (c - 0.5) * x + jnp.cosh(y - x - 0.3),
    ),
    "a conjugate": (
        [(sm.Min, -1, 1), (sm.Max,)],
        lambda x, y, c: -(x**2) / 2 - 0.1 * x + x * y - (c + 0.2) * log2cosh(y / (c + 0.2)),
    ),
    "a logarithm": (
        [(sm.Min, 0), (sm.Min, 0)],
        lambda x, y, c: (jnp.log(x) ** 2 - 4) ** 2 + c * jnp.log(x) + y - jnp.log(y * x),
    ),
    "no bound": (
        [(sm.Min, 0), (sm.Min,)],
        lambda x, y, c: (c - 0.5) * x**2 - x + (y - 1) ** 2,
    ),
    "stationary": (
        [(sm.Extr,), (sm.Extr, 0)],
        lambda x, y, c: x * y - x**2 / 2 - (1 + c) * jnp.log(y),
    ),
    "equations": (
        [(sm.Unknown,), (sm.Unknown, 0)],
        lambda x, y, c: (c * jnp.tanh(x + y), 1 / (2 + x**2)),
    ),
    "an average": (
        [(sm.Min,), (sm.Max, 0)],
        lambda x, y, c: x**2 - (y - c) ** 2 - sm.expect(lambda z: log2cosh(z + 0.2), x, y + 1),
    ),
}


def in_units(name, units=None):
    """The units of x, y and f are the controls a, b and e, or else the given constants."""
    domains, form = FORMS[name]

    def declared(unit, kind, *ends):
        as_control = {"a": lambda end: lambda a: end * a, "b": lambda end: lambda b: end * b}
        return kind(
            *(end and (end * units[unit] if units else as_control[unit](end)) for end in ends)
        )

    def function(x, y, c, a, b, e):
        found = form(x / a, y / b, c)
        return {"x": a * found[0], "y": b * found[1]} if name == "equations" else e * found

    decorate = sm.equations if name == "equations" else sm.model
    build = decorate(x=declared("a", *domains[0]), y=declared("b", *domains[1]))
    return build((lambda x, y, c: function(x, y, c, **units)) if units else function)


def assert_rescaled(solution, plain, a, b, e):
    assert_array_equal(solution.status, plain.status)
    for name, unit in (("x", a), ("y", b), ("free_energy", e)):
        assert_allclose(solution[name] / unit, plain[name], rtol=1e-10, atol=1e-13)
    is_tiny = plain.converged & (a < 1e-5)
    assert (solution.errors["x"] / a < 1e-9)[is_tiny].all()


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
@pytest.mark.parametrize("name", FORMS)
def test_units_that_differ_from_point_to_point_do_not_matter(name):
    random, model = np.random.default_rng(0), in_units(name)
    c, (a, b, e) = random.uniform(size=60), 10 ** random.uniform(-30, 30, (3, 60))
    plain = sm.solve(model, c=c, a=1.0, b=1.0, e=1.0)
    assert plain.converged.sum() > 20
    assert_rescaled(sm.solve(model, c=c, a=a, b=b, e=e), plain, a, b, e)


@pytest.mark.filterwarnings("ignore::statmech_jax.ConvergenceWarning")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "an end")) for n in FORMS])
def test_nor_do_those_that_are_constants(name):
    c = np.linspace(0.03, 0.97, 12)
    plain = sm.solve(in_units(name), c=c, a=1.0, b=1.0, e=1.0)
    for a, b, e in [(1e-30, 1e30, 1e30), (1e30, 1e-30, 1e-30)]:
        assert_rescaled(sm.solve(in_units(name, {"a": a, "b": b, "e": e}), c=c), plain, a, b, e)


@pytest.mark.parametrize(
    "model",
    [
        sm.equations(e=sm.Unknown())(lambda e, J: {"e": J * KT * jnp.tanh(e / KT + 0.1)}),
        sm.model(e=sm.Min())(lambda e, J: e**2 / (2 * J * KT) - KT * log2cosh(e / KT + 0.1)),
        sm.model(e=sm.Min())(
            lambda e, J: e**2 / (2 * J) - KT**2 * sm.expect(lambda h: log2cosh(h / KT + 0.1), e, 0)
        ),
    ],
)
def test_an_energy_in_joules_has_its_digits_and_its_derivative(model):
    solution = sm.solve(model, J=0.9)
    assert solution.status == sm.Status.OK and 0 < solution.error < 1e-9 * KT
    assert solution["e"] / KT == pytest.approx(MAGNETISED, rel=1e-12)
    slope = jax.grad(lambda J: sm.solve(model, J=J)["e"])(0.9) / KT
    assert slope == pytest.approx(MAGNETISED / 0.9 / (0.1 + MAGNETISED**2 / 0.9), rel=1e-10)


A, B = 1e-48, 7.1e-29


@sm.model(v=sm.Min(B))
def carbon_dioxide(v, T, P):
    return P * v - A / v - BOLTZMANN * T * jnp.log(v - B)


@pytest.mark.parametrize("call", [lambda f: f, pytest.param(jax.jit, marks=slow)])
def test_a_gas_in_si_units_condenses(call):
    pressures = np.linspace(1e6, 5e6, 9)

    def exact(P):
        v = B * np.roots([P * B**3, -(P * B + BOLTZMANN * 250) * B**2, A * B, -A * B])
        return min(v[v.imag == 0].real, key=lambda v: carbon_dioxide(v, 250, P))

    solution = call(lambda P: sm.solve(carbon_dioxide, T=250.0, P=P))(pressures)
    assert solution.converged.all() and solution["v"][0] > 20 * solution["v"][-1]
    assert_allclose(solution["v"], [*map(exact, pressures)], rtol=1e-10)


def test_a_start_and_a_diagram_are_in_the_given_units():
    liquid = sm.solve(carbon_dioxide, T=250, P=1e6, options=sm.Options(initial={"v": 1.5 * B}))
    assert_allclose(liquid["v"], sm.states(carbon_dioxide, T=250, P=1e6)[1]["v"], rtol=1e-10)
    diagram = pickle.loads(pickle.dumps(sm.branches(carbon_dioxide, "P", (1e6, 6e6), T=250)))
    (boiling,) = (t for t in diagram.transitions if t.kind == "first_order")
    sides = sm.solve(carbon_dioxide, T=250, P=boiling.value * np.array([1 - 1e-9, 1 + 1e-9]))
    assert_allclose([state["v"] for state in boiling.states], sides["v"], rtol=1e-7)
    assert_allclose([state.free_energy for state in boiling.states], sides.free_energy, rtol=1e-9)


@pytest.mark.parametrize(
    ("f", "c", "exact"),
    [
        (lambda x, c: x * jnp.log(x + 1e-12) - c * x, 1.0, 1.0),
        (lambda x, c: x**4 / 4 - x**2 / 2 - c * x, 1e-60, 1.0),
        (lambda x, c: x**2 / 2 - c * log2cosh(x / c), 1e-20, 1.0),
    ],
)
def test_a_tiny_number_in_an_ordinary_model_is_no_unit(f, c, exact):
    solution = sm.solve(sm.model(x=sm.Min(0))(f), c=c)
    assert solution.status == sm.Status.OK and solution["x"] == pytest.approx(exact, rel=1e-10)
