"""Rates with known paths, shared so that each compiles once."""

import jax.numpy as jnp
import numpy as np

import statmech_jax as sm

TIMES = np.linspace(0, 14, 8)


@sm.dynamics(x=sm.Unknown(0), k=sm.Control(0))
def growth(x, r, k=1.0, c=0.0):
    return {"x": r * x * (1 - k * x) + c, "square": x**2}


def logistic(t, x0, r):
    return 1 / (1 + (1 / x0 - 1) * jnp.exp(-r * t))


def assert_covered(path, name, exact):
    """The error covers the truth wherever there is a value."""
    has_value = np.isfinite(path[name])
    assert has_value.any()
    assert (abs(path[name] - exact) <= path.errors[name])[has_value].all()
