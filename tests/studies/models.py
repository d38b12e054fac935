"""Small models with closed forms, shared so that each compiles once."""

import jax.numpy as jnp

import statmech_jax as sm

LOCAL = sm.Options(starts=1)


@sm.model(x=sm.Min(), k=sm.Control(0.01), options=LOCAL)
def spring(x, k, h=1.0):
    """x = h/k, f = -h²/2k."""
    return k * x**2 / 2 - h * x, {"energy": k * x**2 / 2}


@sm.model(x=sm.Min(shape=2), h=sm.Control(shape=2), options=LOCAL)
def pair(x, h, k):
    """x = (h₀/k, h₁/2k) for k > 0, and no minimum otherwise."""
    return k * (x[0] ** 2 / 2 + x[1] ** 2) - h @ x


@sm.model(m=sm.Min(-1, 1), T=sm.Control(0))
def magnet(m, T, J=1.0, h=0.0):
    """m = tanh((Jm + h)/T)."""
    return J * m**2 / 2 - T * jnp.logaddexp((J * m + h) / T, -(J * m + h) / T)
