"""Every state that the search finds, not just the equilibrium."""

from collections.abc import Mapping
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import PerScalar, join, place, split
from statmech_jax.solver.drivers.choice import should_fuse
from statmech_jax.solver.drivers.concrete import run_now
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.landscape import Landscape, lanes_last
from statmech_jax.solver.search.methods import full_search
from statmech_jax.solver.states import StateTable


class States(eqx.Module):
    """The distinct admissible states at some points, in one list.

    Attributes:
        point: The flat index of the point at which each lies.
        x: Its working variables.
        level: The level of its averages.
        is_best: Whether it is the equilibrium there.
    """

    point: Int[np.ndarray, " states"]
    x: Float[np.ndarray, "states scalars"]
    f: Float[np.ndarray, " states"]
    status: Int[np.ndarray, " states"]
    level: Int[np.ndarray, " states"]
    is_best: Bool[np.ndarray, " states"]


def all_states(model: Model, options: Options | None, controls: Mapping[str, object]) -> States:
    """The states that the search finds at concrete controls, metastable ones too."""
    call = prepare(model, options, controls)
    problem, request = call.problem, replace(call.request, refine_all=np.asarray(True))
    fused = should_fuse(problem, request.count, call.starts)
    survey = run_now(full_search, problem, request, call.starts, fused, lambda survey: survey)
    is_best = np.arange(call.starts) == survey.best[:, None]
    valid = (survey.equilibria.status != Status.INVALID)[:, None]
    point, start = np.nonzero(
        valid & (survey.distinct | is_best) & (survey.table.status < Status.FAILED)
    )
    table, shared = StateTable(survey.table.rows[point, start]), request.shared | problem.constants
    landscape = Landscape(problem, lanes_last(request.points.controls), shared, CHEAPEST)
    return States(
        point=point,
        x=np.asarray(landscape.take(point).map(_variables, table.states.r, table.states.end).T),
        f=np.asarray(table.states.f),
        status=np.asarray(table.status),
        level=survey.equilibria.level[point],
        is_best=is_best[point, start],
    )


def _variables(
    problem: Problem, params: Values, _: QuadratureLevel, r: PerScalar, end: PerScalar
) -> jax.Array:
    """The working variables, exactly on their ends."""
    near = join(problem, place(problem, split(problem, r), params))
    exact = join(problem, place(problem, split(problem, r), params, end=split(problem, end)))
    return jnp.where(jnp.isnan(exact), near, exact)
