"""The soft committee machine, after Afanah and Rosenow, arXiv:2512.16556."""

from statmech_jax.scm.aggregate import aggregated, full_rank, realizable
from statmech_jax.scm.symmetric import site_symmetric

__all__ = ["aggregated", "full_rank", "realizable", "site_symmetric"]
