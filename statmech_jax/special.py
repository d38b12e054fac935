"""Special functions whose derivatives of any order stay right in their tails and at their ends."""

from statmech_jax.gaussian.orthant import orthant
from statmech_jax.gaussian.special import erfcx, log2cosh, log_tail, tail, xlogx

__all__ = ["erfcx", "log2cosh", "log_tail", "orthant", "tail", "xlogx"]
