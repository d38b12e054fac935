"""The laws of the variables of `sm.average`. Their parameters may be traced and differentiated."""

from statmech_jax.gaussian.laws.continuous import (
    Cauchy,
    Laplace,
    MarchenkoPastur,
    Normal,
    Semicircle,
    StudentT,
    Uniform,
)
from statmech_jax.gaussian.laws.density import Density
from statmech_jax.gaussian.laws.discrete import Discrete, Mixture
from statmech_jax.gaussian.laws.law import Law
from statmech_jax.gaussian.laws.poisson import Poisson

__all__ = [
    "Cauchy",
    "Density",
    "Discrete",
    "Laplace",
    "Law",
    "MarchenkoPastur",
    "Mixture",
    "Normal",
    "Poisson",
    "Semicircle",
    "StudentT",
    "Uniform",
]
