"""`prox` and `moreau` of a vector."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm
from tests.laws.reference import columns

ROW = {name: column[0] for name, column in columns("softmax_prox").items()}
X, STEP = ROW["x"], ROW["step"]


def entropy(z):
    return jax.nn.logsumexp(z) - z[0]


def test_cross_entropy_with_a_matrix_step():
    assert_allclose(sm.prox(entropy, X, STEP, vector=True), ROW["prox"], rtol=1e-13)
    assert_allclose(sm.moreau(entropy, X, STEP, vector=True), ROW["moreau"], rtol=1e-13)


@pytest.mark.parametrize("step", [0 * STEP, 1e-8 * STEP, STEP, 1e4 * STEP, np.outer(X, X)])
def test_the_minimiser_solves_its_equation_at_any_scale(step):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3)) * 10 ** rng.uniform(-3, 3, (500, 1))
    z = np.asarray(sm.prox(entropy, x, step, vector=True))
    p = np.asarray(jax.nn.softmax(z))
    hessian = p[:, :, None] * (np.eye(3) - p[:, None])
    residual = z - x + (p - [1, 0, 0]) @ step
    assert abs(np.linalg.solve(np.eye(3) + step @ hessian, residual[..., None])).max() < 1e-11


@pytest.mark.parametrize("n", [2, pytest.param(7, marks=pytest.mark.slow)])
def test_second_derivatives_of_a_parabola_in_everything(n):
    rng = np.random.default_rng(n)
    a, b, x = rng.normal(size=(n, n)), rng.normal(size=(n, n)), rng.normal(size=n)

    def envelope(p, exact):
        h, step, at = p[0] * a @ a.T, b @ b.T + p[1] * np.eye(n), p[2] * x
        if exact:
            return at @ h @ jnp.linalg.solve(np.eye(n) + step @ h, at) / 2
        return sm.moreau(lambda z: z @ h @ z / 2, at, step, vector=True)

    found, exact = (
        jax.jit(jax.hessian(envelope), static_argnums=1)(jnp.ones(3), e) for e in (0, 1)
    )
    assert_allclose(found, exact, rtol=1e-10)


@pytest.mark.slow
def test_it_stands_in_an_average_in_three_dimensions():
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    grid = np.stack(np.meshgrid(*[nodes] * 3), -1)
    envelope = lambda x: sm.moreau(entropy, x, STEP, vector=True)
    exact = np.einsum("ijk,i,j,k", envelope(X + grid), *[weights / weights.sum()] * 3)
    assert_allclose(sm.expect(envelope, X, 1.0), exact, rtol=1e-11)


@pytest.mark.parametrize(
    ("loss", "x", "step", "message"),
    [
        (entropy, 1.0, 1.0, "x has shape"),
        (entropy, X, X, "step has shape"),
        (entropy, X, -1.0, "step = -1.0"),
        (entropy, X, -STEP, "step has the eigenvalue"),
        (entropy, X, np.triu(STEP), "step is not symmetric"),
        (jnp.abs, X, 1.0, "one real number"),
        (lambda z: jnp.cos(z).sum(), X, 0.1, "smooth, convex"),
        (lambda z: abs(z).sum(), X, 0.5, "smooth, convex"),
    ],
)
def test_bad_input_is_named(loss, x, step, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sm.prox(loss, x, step, vector=True)
