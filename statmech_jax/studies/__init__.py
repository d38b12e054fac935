"""Sweeps, sensitivities and fits."""

from statmech_jax.studies import picture as picture  # registers Sensitivity.plot
