"""Phases that are narrow or closed, and meet no other."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm


@sm.model(m=sm.Min())
def window(m, T, centre=3.52, steepness=20.0):
    return (0.1 + steepness * (T - centre) ** 2) * m**2 / 2 - m**4 / 4 + m**6 / 6


def crossings(diagram):
    return [t.value for t in diagram.transitions if t.kind == "first_order"]


@pytest.mark.parametrize(("centre", "width"), [(3.52, 0.13228756555), (11.3, 0.041), (19.9, 0.05)])
def test_branches_finds_a_phase_wider_than_its_resolution(centre, width):
    steepness = (3 / 16 - 0.1) / (width / 2) ** 2
    diagram = sm.branches(window, "T", (0, 20), centre=centre, steepness=steepness)
    assert diagram.resolution == 0.002 and "resolution 0.002" in repr(diagram)
    assert_allclose(crossings(diagram), [centre - width / 2, centre + width / 2], rtol=1e-9)


def test_two_branch_points_close_together_are_told_apart():
    model = sm.model(m=sm.Min())(
        lambda m, T, c: (((T - c) / 0.0011) ** 2 - 1) * m**2 / 20 + 0.4 * m**4 + m**6 / 6
    )
    for c in (0.48588, 0.52523):
        transitions = sm.branches(model, "T", (0, 1), c=c).transitions
        assert [t.kind for t in transitions] == ["continuous"] * 2
        assert_allclose([t.value for t in transitions], [c - 0.0011, c + 0.0011], rtol=1e-9)


def test_a_finer_resolution_finds_a_narrower_one():
    narrow = {"centre": 7.031, "steepness": 1e4}
    assert not crossings(sm.branches(window, "T", (0, 20), **narrow))
    diagram = sm.branches(window, "T", (0, 20), resolution=2e-4, **narrow)
    assert diagram.resolution == 2e-4
    assert_allclose(crossings(diagram), 7.031 + np.sqrt(8.75e-6) * np.array([-1, 1]), rtol=1e-9)


@pytest.mark.parametrize("resolution", [0, 0.5, -1e-3, "fine", np.nan])
def test_a_resolution_outside_its_range_is_refused(resolution):
    with pytest.raises(ValueError, match=r"resolution = .* must be a share"):
        sm.branches(window, "T", (0, 20), resolution=resolution)


def test_a_control_of_that_name_stays_a_control():
    model = sm.model(m=sm.Min())(lambda m, T, resolution: (T - resolution) * m**2 + m**4)
    assert sm.branches(model, "T", (0, 4), resolution=3).transitions[0].value == pytest.approx(3)


@sm.model(m=sm.Min())
def island(m, T, p, x, y, radius):
    return ((T - x) ** 2 + (p - y) ** 2 - radius**2) * m**2 / 2 + m**4 / 4


@sm.model(m=sm.Min())
def first_order_island(m, T, p, x, y, radius):
    a = 0.1 + (3 / 16 - 0.1) * ((T - x) ** 2 + (p - y) ** 2) / radius**2
    return a * m**2 / 2 - m**4 / 4 + m**6 / 6


@sm.equations(m=sm.Unknown(0, 1))
def island_of_equations(m, T, p, x, y, radius):
    return {"m": jnp.tanh(m * (1 + radius**2) / (1 + (T - x) ** 2 + (p - y) ** 2))}


@pytest.mark.parametrize(
    ("model", "kind", "x", "y", "radius"),
    [
        (island, "continuous", 0.5, 0.5, 0.1),
        (island, "continuous", 0.83, 0.17, 0.0105),
        (first_order_island, "first_order", 0.21, 0.55, 0.011),
        pytest.param(island_of_equations, "continuous", 0.5, 0.5, 0.1, marks=pytest.mark.slow),
    ],
)
def test_phase_diagram_finds_a_closed_phase(model, kind, x, y, radius):
    plane = sm.phase_diagram(model, {"T": (0, 1), "p": (0, 1)}, x=x, y=y, radius=radius)
    (line,) = (line for line in plane.lines if line.kind != "spinodal")
    assert plane.resolution == 0.02 and line.kind == kind and line.complete
    assert_allclose(np.hypot(line["T"] - x, line["p"] - y), radius, rtol=1e-7)
    assert np.ptp(line["T"]) > 1.95 * radius and np.ptp(line["p"]) > 1.95 * radius


@sm.model(x=sm.Min())
def dented(x, a, b=0.0, radius=0.003):
    return x**2 / 2 + ((a - 0.3071) ** 2 + b**2 - radius**2) * x**4


def test_a_narrow_window_in_which_f_has_no_bound_is_found():
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED"):
        found = sm.branches(dented, "a", (0, 1))
    assert_allclose(crossings(found), [0.3041, 0.3101], atol=1e-4)
    assert (found.branches[-1].free_energy == -np.inf).all()


def test_so_is_a_small_island_of_the_plane():
    with pytest.warns(sm.ConvergenceWarning, match="UNBOUNDED in a part"):
        sm.phase_diagram(dented, {"a": (0, 1), "b": (-0.4, 0.6)}, radius=0.015)


def test_a_narrow_window_of_oscillations_is_found():
    @sm.dynamics(x=sm.Unknown(0), y=sm.Unknown(0))
    def selkov(x, y, a, b):
        return {"x": -x + a * y + x * x * y, "y": b - a * y - x * x * y}

    a = 0.1249
    with pytest.warns(sm.ConvergenceWarning, match="no admissible state"):
        found = sm.branches(selkov, "b", (0.05, 3), a=a)
    exact = np.sqrt((1 - 2 * a + np.array([-1, 1]) * np.sqrt(1 - 8 * a)) / 2)
    assert_allclose([t.value for t in found.transitions], exact, rtol=1e-9)


def test_so_is_a_small_island_of_them():
    @sm.dynamics(x=sm.Unknown(), y=sm.Unknown())
    def focus(x, y, a, b):
        growth = 1 - ((a - 0.25) ** 2 + (b - 0.5) ** 2) / 0.06**2
        return {"x": growth * x - y, "y": x + growth * y}

    with pytest.warns(sm.ConvergenceWarning, match="no admissible state"):
        (line,) = sm.phase_diagram(focus, {"a": (0, 1), "b": (0, 1)}, resolution=0.1).lines
    assert_allclose(np.hypot(line["a"] - 0.25, line["b"] - 0.5), 0.06, rtol=1e-8)


def test_an_ordered_phase_that_comes_with_no_warning_sign_is_continuous():
    @sm.model(m=sm.Min())
    def reentrant(m, x):
        return (1 - 1.1 * jnp.exp(-(((x - 1.37) / 0.05) ** 2))) * m**2 + m**4

    found = sm.branches(reentrant, "x", (0, 3)).transitions
    assert [(t.kind, t.converged) for t in found] == [("continuous", True)] * 2
    half = 0.05 * np.log(1.1) ** 0.5
    assert_allclose([t.value for t in found], [1.37 - half, 1.37 + half], rtol=1e-10)
