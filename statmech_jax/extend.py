"""What a family of models needs beyond `sm.model`. The built-in models use nothing else."""

from statmech_jax._jax.arrays import is_traced
from statmech_jax._jax.derivatives import preserve_custom_jvp
from statmech_jax.bounds.peaks import without_peaks
from statmech_jax.core.controls import as_float, as_integer, grid_shape
from statmech_jax.core.names import suggest
from statmech_jax.core.precision import require_float64
from statmech_jax.core.refinement import (
    SAFETY,
    QuadratureLevel,
    declare_average,
    with_quadrature_error,
)
from statmech_jax.core.reparametrization import Successors
from statmech_jax.core.snapshot import reads_only, snapshot
from statmech_jax.core.working_variables import reparametrize
from statmech_jax.gaussian.rules import Rule, SampledRule
from statmech_jax.gaussian.switches import switch_values

__all__ = [
    "SAFETY",
    "QuadratureLevel",
    "Rule",
    "SampledRule",
    "Successors",
    "as_float",
    "as_integer",
    "declare_average",
    "grid_shape",
    "is_traced",
    "preserve_custom_jvp",
    "reads_only",
    "reparametrize",
    "require_float64",
    "snapshot",
    "suggest",
    "switch_values",
    "with_quadrature_error",
    "without_peaks",
]
