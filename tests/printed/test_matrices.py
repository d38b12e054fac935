"""Symmetric matrices between bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import statmech_jax as sm

SPIKED = sm.classics.spiked_matrix()
S = np.array([[1, 0.4], [0.4, 0.7]])
THRESHOLDS = np.linalg.eigvalsh(S)[::-1] ** -2.0


def clipped(matrix, lower=0, upper=np.inf):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(lower, upper)[..., None, :] @ vectors.swapaxes(-1, -2)


def overlap(lam):
    return clipped(S - np.linalg.inv(S) / np.asarray(lam)[..., None, None])


@sm.equations(Q=sm.Unknown(0, matrix=2))
def state_evolution(Q, lam, skew=0.0):
    new = S - jnp.linalg.inv(np.linalg.inv(S) + lam * Q)
    return {"Q": new + skew * np.array([[0, 1], [-1, 0]])}


@sm.model(Q=sm.Max(0, 1, matrix=3), A=sm.Control(shape=(3, 3)))
def nearest(Q, A, t=0.0):
    return -((Q - A - t * np.eye(3)) ** 2).sum()


AXES = np.linalg.qr(np.random.default_rng(1).normal(size=(3, 3)))[0]


@pytest.mark.parametrize(("model", "controls"), [(SPIKED, {"S": S}), (state_evolution, {})])
def test_the_spiked_matrix_has_every_rank(model, controls):
    lam = np.array([0.3, 1, 3, 8])
    sol = sm.solve(model, lam=lam, **controls)
    assert sol.status.tolist() == [sm.Status.BOUNDARY] * 3 + [sm.Status.OK]
    np.testing.assert_allclose(sol["Q"], overlap(lam), rtol=0, atol=1e-12)
    slope = jax.jacfwd(lambda t: sm.solve(model, lam=lam + t, **controls)["Q"])(0.0)
    exact = (overlap(lam + 1e-6) - overlap(lam - 1e-6)) / 2e-6
    np.testing.assert_allclose(slope, exact, rtol=0, atol=1e-8)


def test_a_change_of_rank_is_a_continuous_transition():
    found = sm.branches(SPIKED, "lam", (0.2, 10), S=S).transitions
    assert [(t.kind, t.converged) for t in found] == [("continuous", True)] * 2
    np.testing.assert_allclose([t.value for t in found], THRESHOLDS, rtol=1e-10)


def test_so_it_is_where_the_formula_ends_at_the_bound():
    @sm.model(Q=sm.Min(0, matrix=2))
    def landau(Q, t):
        a, b, c = Q[0, 0] + Q[0, 1], Q[1, 1] - Q[0, 1], Q[0, 0] - Q[1, 1]
        f = (a - t) ** 2 + (1.1 - t) * b**2 / 2 + b**3 / 3 + b**4 + c**2
        return f * jnp.where(Q[0, 0] * Q[1, 1] - Q[0, 1] ** 2 < -1e-15, jnp.nan, 1)

    (transition,) = sm.branches(landau, "t", (0.8, 1.3)).transitions
    assert transition.kind == "continuous" and transition.value == pytest.approx(1.1, abs=1e-9)


def test_a_matrix_is_pressed_against_either_bound_in_any_rank():
    values = [[-1, -2, -3], [-1, -2, 0.5], [-1, 0.5, 2], [-1, 2, 3], [2, 3, 4], [0.2, 0.2, 0.7]]
    rotated = [AXES * v @ AXES.T for v in values]
    A = np.array([*rotated, *map(np.diag, np.fliplr(values))])
    sol = sm.solve(nearest, A=A)
    assert sol.status.tolist() == ([sm.Status.BOUNDARY] * 5 + [sm.Status.OK]) * 2
    np.testing.assert_allclose(sol["Q"], clipped(A, 0, 1), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_a_pressed_matrix_leaves_its_bounds_continuously():
    found = sm.branches(nearest, "t", (-1, 0.55), A=AXES * [0.1, 0.3, 0.6] @ AXES.T).transitions
    assert {t.kind for t in found} == {"continuous"}
    np.testing.assert_allclose([t.value for t in found], [-0.6, -0.3, -0.1, 0.4], atol=1e-10)


@pytest.mark.slow
def test_matrices_nest_and_bound_one_another():
    @sm.model(Q=sm.Extr(0, matrix=2), R=sm.Extr(lambda Q: -Q, matrix=2))
    def conjugates(Q, R, lam):
        return jnp.trace(Q @ R - lam * S @ Q) - jnp.linalg.slogdet(Q + R)[1] + jnp.trace(Q @ Q) / 2

    # With P = Q + R, the equations are Q = 1/P and P - 1/P = lam S.
    solve = jax.jit(lambda lam: sm.solve(conjugates, lam=lam))
    values, vectors = np.linalg.eigh(2 * S)
    exact = vectors * (np.sqrt(values**2 + 4) - values) / 2 @ vectors.T
    assert solve(2.0).converged
    np.testing.assert_allclose(solve(2.0)["Q"], exact, rtol=1e-10)


def test_a_start_is_a_matrix_or_a_multiple_of_the_identity():
    for start in (0, 0.5, S):
        sol = sm.solve(state_evolution, lam=8.0, options=sm.Options(initial={"Q": start}))
        np.testing.assert_allclose(sol["Q"], overlap(8), rtol=1e-10)


def test_a_new_value_that_is_not_symmetric_is_no_fixed_point():
    with pytest.warns(sm.ConvergenceWarning, match="not symmetric"):
        sol = sm.solve(state_evolution, lam=8.0, skew=0.01)
    assert sol.status == sm.Status.INEXACT and sol.error == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lower": [[0, 1], [0, 0]]}, "is not symmetric"),
        ({"lower": [0, 0]}, "a finite 2 × 2 matrix"),
        ({"lower": 0, "upper": [[1, 2], [2, 1]]}, "must be below upper"),
        ({"lower": 0, "start": [[1, 2], [2, 1]]}, "outside its range"),
        ({"matrix": 13}, r"integer in \[1, 12\]"),
        ({"shape": 3}, "leave out shape"),
    ],
)
def test_a_declaration_is_checked(arguments, message):
    with pytest.raises(ValueError, match=message):
        sm.Min(**{"matrix": 2} | arguments)


@pytest.mark.parametrize(
    ("start", "message"), [([[1, 0.5], [0, 1]], "not symmetric"), (-S, "outside its range")]
)
def test_so_is_a_start(start, message):
    with pytest.raises(ValueError, match=message):
        sm.solve(SPIKED, lam=1.0, S=S, options=sm.Options(initial={"Q": start}))


def test_so_is_a_bound_that_a_control_gives():
    model = sm.equations(Q=sm.Unknown(lambda B: B, matrix=2), B=sm.Control(shape=(2, 2)))
    with pytest.raises(ValueError, match="lower bound of Q is not symmetric"):
        sm.solve(model(lambda Q, B: {"Q": B + np.eye(2)}), B=[[1, 0.5], [0, 1]])
