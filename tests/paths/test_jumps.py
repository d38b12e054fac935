"""Rates that change abruptly: short pulses, and the derivatives through a jump."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import statmech_jax as sm

PULSES = {
    "bell": lambda t, w: jnp.exp(-((t / w) ** 2)) / np.pi**0.5,
    "box": lambda t, w: jnp.where((t > 0) & (t < w), 1.0, 0.0),
    "two steps": lambda t, w: (jnp.tanh(t / w) - jnp.tanh(t / w - 1)) / 2,
    "every 100": lambda t, w: 1.0 * (t % 100 < w),
}


def test_no_pulse_is_too_short():
    @sm.dynamics(x=sm.Unknown(shape=len(PULSES)))
    def kicked(x, t, at, w):
        """The pulses come one by one, so that none leads the steps to another."""
        kicks = [pulse(t - at - k, w) for k, pulse in enumerate(PULSES.values())]
        return {"x": jnp.cos(t) + jnp.stack(kicks) / w**0.5}

    at, w = np.random.default_rng(0).uniform(1, 9, 8), np.geomspace(1e-6, 1e-2, 8)
    path = sm.evolve(kicked, 14, {"x": 1}, at=at, w=w)
    assert path.converged.all()
    assert_allclose(path["x"], np.tile(1 + np.sin(14) + w[:, None] ** 0.5, 4), rtol=1e-8)


@sm.dynamics(x=sm.Unknown())
def switched(x, t, a, b, when, level):
    """Growth at the rate a, and at the rate b after a time or above a level."""
    return {"x": jnp.where((t < when) & (x < level), a, b) * x}


def grown(p):
    a, b, when, level = p
    return sm.evolve(switched, 3.0, {"x": 1.0}, a=a, b=b, when=when, level=level)["x"]


def exactly_grown(p):
    a, b, when, level = p
    t = jnp.minimum(when, jnp.log(level) / a)
    return jnp.exp(a * t + b * (3 - t))


@pytest.mark.parametrize("derivative", [jax.jacrev, jax.hessian])
def test_derivatives_follow_a_jump_that_moves(derivative):
    for p in jnp.array([[0.8, 0.3, 1.1, 9.0], [0.8, 0.3, 2.5, 2.0]]):
        assert_allclose(derivative(grown)(p), derivative(exactly_grown)(p), rtol=1e-6, atol=1e-7)


def test_the_second_derivative_follows_a_kink_that_moves():
    ramp = sm.dynamics(x=sm.Unknown())(lambda x, t, on: {"x": jnp.maximum(t - on, 0)})
    height = lambda on: sm.evolve(ramp, 3.0, {"x": 0.0}, on=on)["x"]
    assert_allclose(jax.hessian(height)(1.3), 1, rtol=1e-7)
