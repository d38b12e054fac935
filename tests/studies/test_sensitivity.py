import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import statmech_jax as sm
from tests.studies.models import LOCAL, magnet, pair, spring

KS = np.array([1.0, 2.0, 4.0])


def test_every_control_gets_a_derivative_at_every_point():
    slopes = sm.sensitivity(spring, "x", k=KS)
    assert isinstance(slopes, dict) and list(slopes) == ["k", "h"]
    assert_allclose(slopes["k"], -1 / KS**2)
    assert_allclose(slopes["h"], 1 / KS)


def test_the_susceptibility_follows_the_curie_weiss_law_and_diverges_at_its_pole():
    T = np.array([1.0, 1.5, 3.0])
    assert_allclose(sm.sensitivity(magnet, "m", T=T)["h"], [np.nan, 2, 0.5], rtol=1e-9)


def test_logarithmic_derivatives_are_the_exponents_of_a_power_law():
    slopes = sm.sensitivity(spring, "energy", k=KS[:, None], h=[-1, 3], log=True)
    assert_allclose(slopes["k"], np.full((3, 2), -1))
    assert_allclose(slopes["h"], np.full((3, 2), 2))


def test_arrays_give_jacobians():
    slopes = sm.sensitivity(pair, "x", h=[2, 3], k=KS, log=True)
    assert_allclose(slopes["h"], [np.eye(2)] * 3, atol=1e-14)
    assert_allclose(slopes["k"], -np.ones((3, 2)))


def test_an_infinite_slope_in_one_control_does_not_spoil_the_others():
    @sm.model(x=sm.Min(), options=LOCAL)
    def cusp(x, log, result):
        return x**2 / 2 - (jnp.sqrt(result) + 2 * log) * x

    slopes = sm.sensitivity(cusp, "x", log=5.0, result=[0.0, 1.0])
    assert_allclose(slopes["log"], [2, 2])
    assert not np.isfinite(slopes["result"][0])


def test_it_composes_with_jit_and_grad():
    curvature = jax.jit(jax.grad(lambda k: sm.sensitivity(spring, "x", k=k)["k"]))(2.0)
    assert curvature == pytest.approx(2 / 2**3)


def test_a_failed_point_is_nan_and_warns():
    with pytest.warns(sm.ConvergenceWarning):
        slopes = sm.sensitivity(pair, "x", h=[1, 1], k=[-1, 2])
    assert_allclose(slopes["k"][:, 0], [np.nan, -0.25])


def test_a_misspelt_result_is_named():
    with pytest.raises(ValueError, match="Did you mean 'energy'"):
        sm.sensitivity(spring, "Energy", k=1)


def test_the_picture_of_a_line_has_a_curve_for_each_control():
    ax = sm.sensitivity(spring, "x", k=KS).plot(ax=Figure().subplots())
    curves = {line.get_label(): line.get_xydata() for line in ax.lines}
    assert ax.get_xlabel() == "k"
    assert_allclose(curves["h"], np.c_[KS, 1 / KS])


def test_the_picture_of_a_point_has_a_bar_for_each_control():
    ax = sm.sensitivity(spring, "x", k=2.0).plot(ax=Figure().subplots())
    assert_allclose([bar.get_width() for bar in ax.patches], [-0.25, 0.5])
