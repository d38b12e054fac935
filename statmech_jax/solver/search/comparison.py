"""Where a comparison rule moves a state, from one evaluation: δv = -H⁻¹ δg.

That holds for a regular interior state, if the step is small and the Hessian keeps its inertia. Any
other state has to be solved again.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.blocks import take_rows
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver.implicit.response import respond
from statmech_jax.solver.local.pivoted import as_square
from statmech_jax.solver.search.search import Search
from statmech_jax.solver.states import StateTable

LINEAR = 1e-3  # a step in v whose square is a small part of it

PerStart = Bool[Array, "points starts"]


def stepped(
    search: Search, table: StateTable, quadrature: QuadratureLevel, wanted: PerStart
) -> tuple[StateTable, PerStart]:
    """The table after that step of the wanted states, and those for which it does not hold."""
    problem, sense = search.problem, search.problem.sense
    points, starts = np.nonzero(wanted & (table.status == Status.OK))
    if problem.has_derived_state or problem.is_matrix_free or not sense.all() or not points.size:
        return table, wanted
    state = StateTable(table.rows[points, starts]).states
    controls = take_rows(search.request.points.controls, points)
    found = search.landscape(controls, quadrature).expansion(state.r)
    step = np.asarray(respond(sense, found.hessian, found.gradient, state.constraint)[0])

    hessian = as_square(found.hessian).T
    scale = abs(np.diagonal(hessian, axis1=1, axis2=2))[..., None] ** -0.5
    curvatures = np.linalg.eigvalsh(
        np.nan_to_num(scale * hessian * scale.swapaxes(1, 2), posinf=0, neginf=0)
    )
    holds = (np.sign(curvatures) == np.sort(sense)).all(1) & (abs(step) < LINEAR).all(0)
    holds &= (state.end == 0).all(0) & np.isfinite(found.f)

    moved = StateTable.of(
        replace(state, r=state.r * (1 + step), f=found.f + (step * found.gradient).sum(0) / 2)
    )
    rows, left = np.array(table.rows), np.array(wanted)
    done = points[holds], starts[holds]
    rows[done], left[done] = moved.rows[holds], False
    return StateTable(rows), left
