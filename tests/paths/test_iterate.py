"""The iterates of equations."""

from fractions import Fraction

import jax
import numpy as np
import pytest

import statmech_jax as sm
from tests.paths.models import assert_covered


@sm.equations(x=sm.Unknown(0, 1))
def decoder(x, eps):
    return {"x": eps * (1 - (1 - x) ** 5) ** 2}


@sm.equations(x=sm.Unknown(0, 1))
def parabola(x, r):
    return {"x": r * x * (1 - x)}


def iterates(model, steps, x, **controls):
    path = [x]
    for _ in range(steps):
        path.append(model(x=path[-1], **controls)["x"])
    return path


def test_state_evolution_gives_the_initial_value_and_each_iterate():
    path = sm.iterate(decoder, 30, {"x": 1.0}, eps=[0.4, 0.44])
    assert path["x"].shape == (2, 31) and path["t"][0].tolist() == list(range(31))
    assert path.converged.all()
    exact = [iterates(decoder, 30, np.longdouble(1), eps=eps) for eps in (0.4, 0.44)]
    assert_covered(path, "x", np.array(exact, float))


def test_iterates_have_derivatives():
    ours = lambda x, eps: sm.iterate(decoder, 30, {"x": x}, eps=eps)["x"][5]
    plain = lambda x, eps: iterates(decoder, 5, x, eps=eps)[5]
    found, exact = (jax.grad(f, (0, 1))(0.5, 0.42) for f in (jax.jit(ours), plain))
    np.testing.assert_allclose(found, exact, rtol=1e-12)


def test_a_tiny_iterate_keeps_its_digits():
    path = sm.iterate(parabola, 80, {"x": [0.5, 0.5]}, r=1e-3)
    np.testing.assert_allclose(path["x"][0], iterates(parabola, 80, 0.5, r=1e-3), rtol=1e-13)


def test_chaos_is_inexact_and_leaving_the_domain_is_failed():
    with pytest.warns(sm.ConvergenceWarning, match="FAILED.*INEXACT"):
        path = sm.iterate(parabola, 80, {"x": 0.3}, r=[4, 5])
    assert path.converged[0, :15].all() and (path.status[0, 40:] == sm.Status.INEXACT).all()
    assert path.status[1].tolist() == [sm.Status.OK] + [sm.Status.FAILED] * 80
    exact = np.array(iterates(parabola, 12, Fraction(0.3), r=4), float)
    assert (abs(path["x"][0, :13] - exact) <= path.error[0, :13]).all()


@pytest.mark.parametrize("start", [1j, 0.5, np.array([1j, 0.3 + 2j])])
def test_a_complex_unknown_takes_a_complex_initial_value(start):
    @sm.equations(g=sm.Unknown(imag=(-np.inf, np.inf)))
    def turning(g, a):
        return {"g": (a + 0.5j) * g}

    n, t = np.arange(4), np.array([0.0, 1.0, 2.0])
    steps = sm.iterate(turning, 3, {"g": start}, a=0.2)
    np.testing.assert_allclose(steps["g"], np.multiply.outer(start, (0.2 + 0.5j) ** n), rtol=1e-14)
    path = sm.evolve(turning, t, {"g": start}, a=0.2)
    exact = np.multiply.outer(start, np.exp((0.5j - 0.8) * t))
    np.testing.assert_allclose(path["g"], exact, rtol=1e-8)
