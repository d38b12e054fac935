"""Warns of derivatives at a state where a matrix that the model diagonalises is degenerate.

They need the model's second derivatives, which JAX then gets wrong: NaN where two eigenvalues are
equal, and perhaps any number where they differ by rounding.
"""

import warnings
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from statmech_jax._jax.arrays import Array, without_derivatives
from statmech_jax._jax.devices import warn_if
from statmech_jax._jax.programs import trace_program, variables
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel
from statmech_jax.core.solution import ConvergenceWarning, has_state
from statmech_jax.solver.chart import place, split
from statmech_jax.solver.diagnosis import EQUAL_EIGENVALUES
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.search.search import Equilibria

ROUNDING = 1e-12  # a gap, relative to the largest eigenvalue


def warn_if_degenerate(
    problem: Problem, varying: Values, shared: Values, found: Equilibria
) -> None:
    """Warn now, or under `jit` when the code runs."""
    if not problem.diagonalises:
        return
    varying, shared, found = without_derivatives((varying, shared, found))
    landscape = Landscape(problem, lanes_last(varying), shared | problem.constants, CHEAPEST)
    r = found.state.states.r
    is_degenerate = landscape.map(_is_degenerate, split(problem, r))
    for part in jax.tree.leaves(landscape.expansion(r).hessian):  # shows one in a loop too
        is_degenerate = is_degenerate | (part != part).reshape(-1, r.shape[-1]).any(0)
    count = (is_degenerate & has_state(found.status)).sum()
    warn_if(count > 0, partial(_warn, problem.model.name), count)


def _is_degenerate(
    problem: Problem, params: Values, quadrature: QuadratureLevel, r: Values
) -> Array:
    """Whether a matrix that moves with the state, outside any loop, has equal eigenvalues."""
    x = place(problem, r, params)
    program = trace_program(lambda x: problem.evaluate(x, params, quadrature), x)[0]
    program = program.inlined().pruned()
    moving, spectra = set(program.invars), []
    for eqn in program.eqns:
        if moving & variables(eqn.invars) and eqn.primitive.name != "stop_gradient":
            moving.update(eqn.outvars)
            spectra += [eqn.outvars[1]] if eqn.primitive.name == "eigh" else []
    levels = replace(program, outvars=spectra).pruned()(*jax.tree.leaves(x))
    close = [(jnp.diff(e) <= ROUNDING * abs(e).max(-1, keepdims=True)).any() for e in levels]
    return jnp.array(close, bool).any()


def _warn(name: str, count: Array) -> None:
    warnings.warn(
        f"{name}: at {count} of the points a matrix has equal eigenvalues, and derivatives may "
        f"be NaN or wrong. {EQUAL_EIGENVALUES}.",
        ConvergenceWarning,
        stacklevel=2,
    )
