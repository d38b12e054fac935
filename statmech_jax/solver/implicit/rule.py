"""The derivative rule of `solve`, and its choice between the eager and the traced way."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from statmech_jax._jax.arrays import Array, is_traced
from statmech_jax._jax.derivatives import nan_tangent, preserve_custom_jvp
from statmech_jax.core.problem import Problem, Values
from statmech_jax.solver.implicit.degeneracy import warn_if_degenerate
from statmech_jax.solver.implicit.eager import eager_tangents
from statmech_jax.solver.implicit.response import perturbed, steep_ends
from statmech_jax.solver.implicit.traced import traced_tangents
from statmech_jax.solver.inputs import Request
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.states import Constraint

FEW_CONTROLS = 4  # up to so many, one forward pass for each is quicker than a reverse pass
FEW_POINTS = 2**14  # up to so many, quickly compiled code is done before optimised code would be


def differentiable(problem: Problem, request: Request, found: Equilibria) -> tuple[Array, Values]:
    """f and the values of `found`, as functions of the request's controls."""
    attach = problem.cached(differentiable, lambda: _attacher(problem))
    controls = request.points.controls, request.shared
    f, values = attach(*controls, found)
    return f if problem.has_free_energy else nan_tangent(np.ones(f.shape, bool), controls), values


def _attacher(problem: Problem) -> Callable[..., tuple[Array, Values]]:
    jitted = jax.jit(problem.bind(traced_tangents))

    @jax.custom_jvp
    def values(varying: Values, shared: Values, found: Equilibria) -> tuple[Array, Values]:
        return found.results.f, found.results.values

    def attach(varying: Values, shared: Values, found: Equilibria) -> tuple[Array, Values]:
        # Only a trace can hold a loop, and concrete equilibria have come from none.
        return (preserve_custom_jvp(values) if is_traced(found) else values)(varying, shared, found)

    def rule(primals: PyTree, dots: PyTree) -> tuple[PyTree, PyTree]:
        warn_if_degenerate(problem, *primals)
        varying, shared = perturbed(dots[0]), perturbed(dots[1])
        if not (is_traced(primals) or problem.is_matrix_free) and _is_simple(
            primals[2], varying, shared
        ):
            return attach(*primals), eager_tangents(problem, *primals, dots=varying | shared)
        return attach(*primals), jitted(*primals, varying, shared)

    values.defjvp(rule, symbolic_zeros=True)
    return attach


def _is_simple(found: Equilibria, varying: Values, shared: Values) -> bool:
    """Whether tangents are those of a few real numbers, at not too many regular states."""
    kinds = [(jax.typeof(dot).shape[1:], jax.typeof(dot).dtype) for dot in varying.values()]
    kinds += [(jax.typeof(dot).shape, jax.typeof(dot).dtype) for dot in shared.values()]
    if not 0 < len(kinds) <= FEW_CONTROLS or len(found.status) > FEW_POINTS:
        return False
    found = jax.device_get(found)
    state = found.state.states
    is_regular = not (state.constraint == Constraint.CRITICAL).any()
    is_regular &= not steep_ends(state, found.results.steepness).any()
    return is_regular and all(kind == ((), np.float64) for kind in kinds)
