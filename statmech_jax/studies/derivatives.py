"""Derivatives of results in controls, point by point, from one solve."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from statmech_jax._jax.arrays import Array, is_traced
from statmech_jax._jax.blocks import map_blocks
from statmech_jax._jax.devices import on_accelerator
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.solution import Solution
from statmech_jax.solver.drivers.choice import is_large
from statmech_jax.solver.implicit.rule import differentiable
from statmech_jax.solver.inputs import Request, prepare
from statmech_jax.solver.landscape import lanes_in_a_block
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.solve import assemble, locate
from statmech_jax.studies.layout import Pairs

Slopes = dict[tuple[str, str], Array]
"""By result and control, in the grid's shape, then the result's, then the control's."""

# In the largest array of a block. Blocks of one length compile once, and bound the memory.
NUMBERS_ON_CPU, NUMBERS_ON_ACCELERATOR = 2**12, 2**20


def differentiate(
    model: Model,
    options: Options | None,
    controls: Values,
    pairs: Pairs,
    sweep_size: int | None = None,
) -> tuple[Solution, Slopes]:
    """`solve_quietly`, and the derivatives `pairs` at its states. See `locate`."""
    call = prepare(model, options, controls, pairs)
    found, slopes = locate(call, bool(pairs) or is_traced(call.request), sweep_size), {}
    if pairs:
        request = replace(call.request, points=replace(call.request.points, initial={}))
        optimised = is_large(sweep_size or 0, call.starts)
        slopes = _all_slopes(call.problem, pairs, request, found, optimised)
    shaped = {pair: slopes[pair].reshape(call.shape + slopes[pair].shape[1:]) for pair in pairs}
    return assemble(call, found), shaped


def _all_slopes(
    problem: Problem, pairs: Pairs, request: Request, found: Equilibria, optimised: bool
) -> Slopes:
    if is_traced(request):
        traced = problem.cached(
            (_all_slopes, pairs), lambda: jax.jit(partial(_slopes, problem, pairs))
        )
        return traced(request, found)
    # Derivatives take one level more than the states.
    problem = problem.for_level(int(found.level.max(initial=0)) + 1)
    kernel = problem.kernel(_slopes, pairs, full=optimised)
    request = replace(request, shared=request.shared | problem.constants)
    numbers = NUMBERS_ON_ACCELERATOR if on_accelerator() else NUMBERS_ON_CPU
    block = max(1, numbers // problem.width) if optimised else lanes_in_a_block(problem)
    return map_blocks(
        lambda part: kernel(replace(request, points=part[0]), part[1]),
        (request.points, found),
        block,
    )


def _slopes(problem: Problem, pairs: Pairs, request: Request, found: Equilibria) -> Slopes:
    """One reverse pass for each result.

    Forward passes would multiply an infinite slope in one control by zero, and spoil the others.
    """
    names, controls = {control for _, control in pairs}, request.points.controls
    spread = lambda value: jnp.broadcast_to(value, (request.count, *value.shape))
    moving = {n: v for n, v in controls.items() if n in names}
    moving |= {n: spread(v) for n, v in request.shared.items() if n in names}
    shared = {n: v for n, v in request.shared.items() if n not in names}

    def total(moving: Values, result: str) -> Array:
        # No point depends on another's controls, so the gradient of the sum holds them all.
        points = replace(request.points, controls=controls | moving)
        moved = replace(request, points=points, shared=shared)
        return problem.shown(*differentiable(problem, moved, found), controls)[result].sum(0)

    jacobians = {result: jax.jacrev(total)(moving, result) for result in dict(pairs)}
    return {
        (result, n): jnp.moveaxis(jacobians[result][n], -moving[n].ndim, 0) for result, n in pairs
    }
