import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import statmech_jax as sm
from statmech_jax.scm import generalization_error
from tests.scm.reference import columns

FUNCTIONS = {"relu": lambda x: np.maximum(x, 0), "softplus": special.softplus}


@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_site_symmetric_overlaps_give_the_reference_error(activation):
    rows = columns("site_symmetric", activation=activation, K=2)
    matrix = lambda on, off: np.array([[on, off], [off, on]])
    for R, S, C, eps_g in zip(*(rows[n] for n in ("R", "S", "C", "eps_g")), strict=True):
        found = generalization_error(matrix(1, C), matrix(R, S), np.eye(2), activation)
        assert_allclose(found, eps_g, rtol=1e-13)


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("normalised", [True, False])
def test_any_vectors_give_the_error_on_sampled_inputs(activation, normalised):
    vectors = np.random.default_rng(0).normal(size=(7, 3))
    if normalised:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    J, B, g = vectors[:5], vectors[5:], FUNCTIONS[activation]
    inputs = stats.qmc.MultivariateNormalQMC(np.zeros(3), rng=0).random(2**17).T
    difference = np.sqrt(2) * g(J @ inputs).mean(axis=0) - g(B @ inputs).sum(axis=0) / np.sqrt(2)
    found = generalization_error(J @ J.T, J @ B.T, B @ B.T, activation)
    assert_allclose(found, np.mean(difference**2) / 2, rtol=3e-4)


def test_a_perfect_student_makes_no_error():
    assert_allclose(generalization_error(np.eye(3), np.eye(3)[::-1]), 0, atol=1e-15)


def test_the_gradient_is_the_slope_of_the_kernel():
    R = np.array([[0.6, 0.1], [-0.2, 0.5]])
    gradient = jax.grad(lambda R: generalization_error(np.eye(2), R))(R)
    assert_allclose(gradient, -np.arccos(-R) / (4 * np.pi), rtol=1e-13)


@pytest.mark.parametrize(
    ("Q", "R", "message"),
    [
        (np.eye(2), [[0.8], [0.8]], "No vectors have these overlaps"),
        ([[1, 1.2], [1.2, 1]], [[0], [0]], "No vectors have these overlaps"),
        ([[1, 0.2], [0.1, 1]], [[0], [0]], "Q must be symmetric"),
        (np.eye(2), [[0], [np.nan]], "R must hold finite numbers"),
        (np.eye(3), [[0], [0]], r"Q has shape \(3, 3\)"),
        (np.eye(2), [0, 0], r"R has shape \(2,\)"),
    ],
)
def test_impossible_overlaps_are_refused(Q, R, message):
    with pytest.raises(ValueError, match=message):
        generalization_error(Q, R)


def test_impossible_overlaps_are_nan_where_they_are_traced():
    error = jax.vmap(lambda c: sm.scm.generalization_error(np.eye(2), c * np.ones((2, 1))))
    assert np.isnan(error(np.array([0.7, 0.8]))).tolist() == [False, True]
