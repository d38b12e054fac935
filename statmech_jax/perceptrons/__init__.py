"""Correlated perceptrons (Malzahn, Engel and Kanter, cond-mat/9610160); equations are theirs."""

from statmech_jax.perceptrons.cost import local_cost
from statmech_jax.perceptrons.finite_temperature import thermal
from statmech_jax.perceptrons.forward import saturation
from statmech_jax.perceptrons.ground_state import correlated
from statmech_jax.perceptrons.inverse import capacity
from statmech_jax.perceptrons.machines import machine
from statmech_jax.perceptrons.rays import SphericalRadial
from statmech_jax.perceptrons.simulate import simulate

__all__ = [
    "SphericalRadial",
    "capacity",
    "correlated",
    "local_cost",
    "machine",
    "saturation",
    "simulate",
    "thermal",
]
