"""Models with `Unknown` and `Extr` variables, of which few are built in."""

import jax.numpy as jnp
import numpy as np

import statmech_jax as sm
from statmech_jax.special import log2cosh

SPIKES = np.array([[1, 0.4], [0.4, 0.7]])  # their covariance


@sm.equations(m=sm.Unknown(-1, 1))
def magnet(m, h, T):
    return {"m": jnp.tanh((m + h) / T), "free_energy": m**2 / 2 - T * log2cosh((m + h) / T)}


@sm.equations(x=sm.Unknown(0), y=sm.Unknown(0))
def toggle(x, y, a, b):
    return {"x": a / (1 + y**2), "y": b / (1 + x**3), "total": x + y}


@sm.equations(q=sm.Unknown(0, 1))
def sk_overlap(q, T, h):
    return {"q": sm.expect(lambda x: jnp.tanh(x / T) ** 2, mean=h, var=q)}


@sm.equations(Q=sm.Unknown(0, matrix=2))
def state_evolution(Q, lam):
    return {"Q": SPIKES - jnp.linalg.inv(np.linalg.inv(SPIKES) + lam * Q)}


@sm.model(m=sm.Min(-1, 1), mh=sm.Extr())
def conjugated(m, mh, T, h):
    return -(m**2) / 2 - h * m + T * (m * mh - log2cosh(mh))
