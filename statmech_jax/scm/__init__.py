"""The soft committee machine, after Afanah and Rosenow, arXiv:2512.16556."""

from statmech_jax.scm import closed_forms
from statmech_jax.scm.aggregate import aggregated, full_rank, realizable
from statmech_jax.scm.near_teacher import asymptotic
from statmech_jax.scm.online_learning import online
from statmech_jax.scm.onset import critical_load
from statmech_jax.scm.overlaps import generalization_error
from statmech_jax.scm.replica import quenched
from statmech_jax.scm.simulate import simulate
from statmech_jax.scm.simulate_online import simulate_online
from statmech_jax.scm.symmetric import site_symmetric
from statmech_jax.scm.unrestricted import microscopic

__all__ = [
    "aggregated",
    "asymptotic",
    "closed_forms",
    "critical_load",
    "full_rank",
    "generalization_error",
    "microscopic",
    "online",
    "quenched",
    "realizable",
    "simulate",
    "simulate_online",
    "site_symmetric",
]
