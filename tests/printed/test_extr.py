"""Variables in which f is only stationary."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy.optimize import brentq

import statmech_jax as sm
from statmech_jax.special import log2cosh, xlogx

RIDGE = sm.classics.ridge()


def ridge_error(alpha, lam, noise=0.25):
    alpha, lam = mpmath.mpf(alpha), mpmath.mpf(lam)
    b = lam + alpha - 1
    m = 1 - (mpmath.sqrt(b**2 + 4 * lam) - b) / 2
    return ((1 - m) ** 2 + noise * m**2 / alpha) / (1 - m**2 / alpha)


def conjugated(m, mh, T, h):
    return -(m**2) / 2 - h * m + T * (m * mh - log2cosh(mh))


MIXED = sm.model(mh=sm.Extr(), m=sm.Min(-1, 1))(conjugated)
UNRANKED = sm.model(m=sm.Extr(-1, 1), mh=sm.Extr())(conjugated)


def magnetisation(T, h):
    return brentq(lambda m: m - np.tanh((m + h) / T), 1e-3, 1, xtol=1e-15)


def test_ridge_regression_is_right_across_the_interpolation_peak():
    alpha, lam = np.linspace(0.1, 3, 30)[:, None], np.array([1, 1e-2, 1e-4, 1e-6, 1e-8])
    sol = sm.solve(RIDGE, alpha=alpha, lam=lam)
    with mpmath.workdps(50):
        exact = np.vectorize(lambda a, b: float(ridge_error(a, b)))(alpha, lam)
    assert (sol.status == sm.Status.OK).all()
    np.testing.assert_allclose(sol["mse"], exact, rtol=1e-10)


def test_its_derivative_is_that_of_the_closed_form():
    slope = jax.grad(lambda a: sm.solve(RIDGE, alpha=a, lam=1e-4)["mse"])(0.9)
    with mpmath.workdps(50):
        assert slope == pytest.approx(float(mpmath.diff(lambda a: ridge_error(a, 1e-4), 0.9)), 1e-9)


def test_a_root_on_an_end_is_a_state_and_one_that_recedes_to_infinity_is_none():
    with pytest.warns(sm.ConvergenceWarning, match="FAILED"):
        sol = sm.solve(RIDGE, alpha=[2.0, 0.5], lam=0.0, noise=0.0)
    assert sol.status.tolist() == [sm.Status.BOUNDARY, sm.Status.FAILED]
    assert sol["qh"][0] == 0 and sol["V"][0] == pytest.approx(1, abs=1e-12)


def test_a_minimum_decides_wherever_its_conjugate_is_declared():
    T = np.array([0.01, 0.1, 0.5, 1.5])
    sol = sm.solve(MIXED, T=T, h=-0.1)
    m = -np.array([magnetisation(t, 0.1) for t in T])
    assert sol.converged.all() and sol.keys()[:2] == ("mh", "m")
    np.testing.assert_allclose([sol["m"], sol["mh"]], [m, (m - 0.1) / T], rtol=1e-10)


def test_a_critical_point_is_found_through_the_conjugate():
    sol = sm.solve(MIXED, T=1.0, h=0.0)
    assert sol.status == sm.Status.CRITICAL and abs(sol["m"]) < 1e-6


def test_several_stationary_points_are_ambiguous_with_the_lowest_f():
    with pytest.warns(sm.ConvergenceWarning, match="nothing in the model ranks"):
        sol = sm.solve(UNRANKED, T=[0.5, 1.5], h=-0.1)
        assert len(sm.states(UNRANKED, T=0.5, h=-0.1)) == 3
    assert sol.status.tolist() == [sm.Status.AMBIGUOUS, sm.Status.OK]
    np.testing.assert_allclose(-sol["m"], [magnetisation(T, 0.1) for T in (0.5, 1.5)], rtol=1e-10)


def test_a_minimum_does_not_decide_between_states_that_share_it():
    model = sm.model(x=sm.Min(), y=sm.Extr())(lambda x, y, c: (x - 1) ** 2 + y**3 / 3 + c * y)
    with pytest.warns(sm.ConvergenceWarning):
        sol = sm.solve(model, c=[-4.0, 1e-6, 1.0])
    # With c > 0 the gradient in y has a least size, which is no root however small it is.
    assert sol.status.tolist() == [sm.Status.AMBIGUOUS, sm.Status.FAILED, sm.Status.FAILED]
    assert sol["y"][0] == pytest.approx(2, abs=1e-12)


def test_a_multiplier_leaves_the_minimum_on_its_surface():
    @sm.model(mu=sm.Extr(), p=sm.Min(0, shape=3))
    def potts(p, mu, T):
        return -p @ p / 2 + p[1:].sum() / 100 + T * xlogx(p).sum() + mu * (p.sum() - 1)

    sol = sm.solve(potts, T=[0.0, 0.3])
    share = brentq(lambda p: 0.3 * np.log(2 * p / (1 - p)) - 1.5 * p + 0.49, 0.6, 0.999, xtol=1e-15)
    assert sol.converged.all()
    np.testing.assert_allclose(sol["p"][:, 0], [1, share], rtol=1e-10)


def test_a_minimum_in_a_corner_leaves_its_multiplier_open():
    @sm.model(x=sm.Min(0, 1), y=sm.Min(0, 1), mu=sm.Extr())
    def cornered(x, y, mu, a):
        return (x - 0.3) ** 2 - a * x**4 + mu * (x + y - 1)

    sol = sm.solve(cornered, a=[0.5, 0.6, 0.8])
    assert (sol.status == sm.Status.CRITICAL).all() and (sol["x"] == 1).all()
    np.testing.assert_allclose(sol["y"], 0, atol=1e-14)
    np.testing.assert_allclose(sol.free_energy, 0.49 - sol["a"], rtol=1e-10)


def test_a_gradient_that_fades_into_rounding_is_no_root():
    with pytest.warns(sm.ConvergenceWarning):
        assert not sm.solve(sm.model(x=sm.Extr())(lambda x: jnp.sqrt(1 + x**2) - x)).converged


SPINODAL = np.sqrt(0.5) - 0.5 * np.arctanh(np.sqrt(0.5))  # the field, at T = 1/2


@pytest.mark.parametrize(("model", "crossings"), [(MIXED, [0.0]), (UNRANKED, [])])
def test_only_a_ranked_model_has_a_first_order_transition(model, crossings):
    found = sm.branches(model, "h", (-0.5, 0.4), T=0.5).transitions
    assert [t.kind for t in found] == ["spinodal", *["first_order"] * len(crossings), "spinodal"]
    np.testing.assert_allclose(
        [t.value for t in found], [-SPINODAL, *crossings, SPINODAL], 0, 1e-10
    )


def test_the_branch_of_ridge_regression_passes_the_peak():
    (branch,) = sm.branches(RIDGE, "alpha", (0.2, 3), lam=1e-4).branches
    exact = [float(ridge_error(alpha, 1e-4)) for alpha in np.asarray(branch["alpha"])]
    assert branch.complete and branch.equilibrium.all() and branch.converged.all()
    np.testing.assert_allclose(branch["mse"], exact, rtol=1e-9)


@pytest.mark.slow
def test_under_jit_and_vmap_with_second_derivatives():
    m = lambda h: sm.solve(MIXED, T=2.0, h=h)["m"]
    bend = jax.jit(jax.vmap(jax.grad(jax.grad(m))))(jnp.array([0.1, 0.3]))
    root = lambda h: mpmath.findroot(lambda m: m - mpmath.tanh((m + h) / 2), 0.1)
    np.testing.assert_allclose(bend, [float(mpmath.diff(root, h, 2)) for h in (0.1, 0.3)], 1e-8)


def test_the_bound_of_an_extremum_cannot_depend_on_an_extr_variable():
    with pytest.raises(TypeError, match="m depends on q, which is Extr"):
        sm.model(q=sm.Extr(0), m=sm.Min(0, lambda q: q))(lambda q, m: q * m)
