"""Complex unknowns, with every verb."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from tests.laws.reference import columns

ROWS = columns("free_sum")
X, G = ROWS["x"], ROWS["g"] @ [1, 1j]


@sm.equations(g=sm.Unknown(imag=(0, jnp.inf)))
def free_sum(g, x, t=0.1):
    return {"g": 1 / (x - 1e-9j - t * g - 0.5 / (0.5 - g)), "inverse": 1 / g}


def slope(g, t=0.1):
    return 1 / (t + 0.5 / (0.5 - g) ** 2 - 1 / g**2)


@pytest.mark.parametrize("options", [None, sm.Options(initial={"g": 1j})], ids=["search", "local"])
def test_the_half_plane_picks_the_physical_root(options):
    sol = sm.solve(free_sum, x=X, options=options)
    assert sol.converged.all()
    assert_allclose([sol["g"].real, sol["g.imag"]], ROWS["g"].T, rtol=1e-12)
    assert_allclose(sol.to_xarray()["inverse"], 1 / G, rtol=1e-12)
    assert (abs(sol["g"] - G) <= sol.errors["g"]).all()


def test_derivatives_are_complex():
    assert_allclose(sm.sensitivity(free_sum, "g", x=X)["x"], slope(G), rtol=1e-11)
    found = jax.grad(lambda x: sm.solve(free_sum, x=x)["g"].imag)(X[1])
    assert_allclose(found, slope(G[1]).imag, rtol=1e-11)


def test_a_stored_sweep_holds_the_complex_value(tmp_path):
    for _ in range(2):
        data = sm.sweep(free_sum, {"x": X}, out=tmp_path / "g.zarr", gradients=["g"])
    assert_allclose(data["g"], G, rtol=1e-12)
    assert_allclose(data["d_g.imag_d_x"], slope(G).imag, rtol=1e-9)


def test_calling_the_model_takes_the_complex_value():
    assert_allclose(free_sum(G[0], X[0])["g"], G[0], rtol=1e-12)


@pytest.mark.slow
def test_under_jit_and_in_a_fit():
    assert_allclose(jax.jit(lambda x: sm.solve(free_sum, x=x)["g"])(X), G, rtol=1e-12)
    assert_allclose(
        sm.fit(free_sum, {"g": G}, free={"t": 0.15}, fixed={"x": X}).values["t"], 0.1, rtol=1e-8
    )


@pytest.mark.slow
def test_a_branch_follows_the_resolvent():
    (branch,) = sm.branches(free_sum, "x", (X[0], X[1])).branches
    assert_allclose(branch["g"][np.array([0, -1])], G[:2], rtol=1e-9)


@pytest.mark.slow
def test_a_complex_unknown_may_stand_in_an_average():
    @sm.equations(g=sm.Unknown(imag=(0, jnp.inf), start=1j))
    def semicircles(g, x):
        return {"g": sm.average(lambda a: 1 / (x - a - g), sm.laws.Semicircle(2))}

    sol = sm.solve(semicircles, x=1.0)
    assert sol.converged
    assert_allclose(sol["g"], (1 + 7**0.5 * 1j) / 4, rtol=1e-10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"imag": 0}, "imag = 0 must be two bounds"),
        ({"imag": (1, 0)}, "in imag, lower = 1"),
        ({"imag": (0, 1), "start": -1j}, "in imag, start"),
        ({"imag": (0, 1), "matrix": 2}, "excludes imag"),
    ],
)
def test_a_bad_declaration_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sm.Unknown(**settings)
