"""A differentiable saddle-point solver for statistical mechanics."""

from statmech_jax import extend, laws, special
from statmech_jax._jax.erfcx import mend_erfcx as _mend_erfcx
from statmech_jax._jax.ynnpack import avoid_library_sums as _avoid_library_sums
from statmech_jax.core.domains import Control, Extr, Max, Min, Unknown
from statmech_jax.core.model import Model, dynamics, equations, model
from statmech_jax.core.options import Options
from statmech_jax.core.precision import enable_float64 as _enable_float64
from statmech_jax.core.solution import ConvergenceWarning, Solution, Status
from statmech_jax.gaussian.expect import expect
from statmech_jax.gaussian.integrate import integrate
from statmech_jax.gaussian.laws.average import average
from statmech_jax.gaussian.proximal.maps import moreau, prox
from statmech_jax.gaussian.rules import GaussHermite, MonteCarlo, Sobol
from statmech_jax.paths.verbs import evolve, iterate
from statmech_jax.phases.branches.branch import Branch
from statmech_jax.phases.diagram import Diagram, branches
from statmech_jax.phases.plane.diagram import PhaseDiagram, PhaseLine, PhasePoint, phase_diagram
from statmech_jax.phases.transition import Transition
from statmech_jax.plot import plot
from statmech_jax.solver.listing import states
from statmech_jax.solver.solve import solve
from statmech_jax.studies.fit import Fit, fit
from statmech_jax.studies.sensitivity import Sensitivity, sensitivity
from statmech_jax.studies.sweep import sweep
from statmech_jax.studies.tune import tune

# isort: split
# The built-in models are written with the names above, as a user's would be.
from statmech_jax import classics, perceptrons, replicas, scm

_enable_float64()
_avoid_library_sums()
_mend_erfcx(special.erfcx)

__all__ = [
    "Branch",
    "Control",
    "ConvergenceWarning",
    "Diagram",
    "Extr",
    "Fit",
    "GaussHermite",
    "Max",
    "Min",
    "Model",
    "MonteCarlo",
    "Options",
    "PhaseDiagram",
    "PhaseLine",
    "PhasePoint",
    "Sensitivity",
    "Sobol",
    "Solution",
    "Status",
    "Transition",
    "Unknown",
    "average",
    "branches",
    "classics",
    "dynamics",
    "equations",
    "evolve",
    "expect",
    "extend",
    "fit",
    "integrate",
    "iterate",
    "laws",
    "model",
    "moreau",
    "perceptrons",
    "phase_diagram",
    "plot",
    "prox",
    "replicas",
    "scm",
    "sensitivity",
    "solve",
    "special",
    "states",
    "sweep",
    "tune",
]
