"""Derivatives of results in controls, point by point, from one solve."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.controls import is_traced
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.solution import Solution
from statmech_jax.solver.dispatch import Located, shapes_at_point
from statmech_jax.solver.implicit import differentiable
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.program import width
from statmech_jax.solver.search import Request
from statmech_jax.solver.solve import assemble, locate, solve_quietly
from statmech_jax.studies.layout import Pairs

Slopes = dict[tuple[str, str], Any]
"""By result and control, in the grid's shape, then the result's, then the control's."""


def differentiate(
    model: Model, options: Options | None, controls: Values, pairs: Pairs, on_grid: bool = False
) -> tuple[Solution, Slopes]:
    """`solve_quietly`, and the derivatives `pairs` at its states."""
    if not pairs:
        return solve_quietly(model, options, controls, on_grid), {}
    call = prepare(model, options, controls)
    problem, located, bare = call.problem, locate(call, on_grid), call.request._replace(initial={})
    kernel = problem.cached((_slopes, pairs), lambda: jax.jit(partial(_slopes, problem, pairs)))
    whole = is_traced(call.request) or not math.prod(call.shape)
    slopes = kernel(bare, located) if whole else _in_blocks(problem, kernel, bare, located)
    shaped = {pair: slopes[pair].reshape(call.shape + slopes[pair].shape[1:]) for pair in pairs}
    return assemble(call, located), shaped


def _in_blocks(problem: Problem, kernel: Any, request: Request, located: Located) -> Slopes:
    """Blocks of one length compile once, and bound the memory."""
    numbers = 2**12 if jax.default_backend() == "cpu" else 2**20
    block = max(1, numbers // width(problem, shapes_at_point(request)))
    count, parts = len(located.status), []
    for first in range(0, count, block):
        index = slice(first, first + block)
        if index.stop > count:
            index = np.minimum(np.arange(first, first + block), count - 1)
        varying, found = jax.tree.map(lambda a, i=index: a[i], (request.varying, located))
        parts.append(kernel(request._replace(varying=varying), found))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:count], *parts)


def _named(problem: Problem, f: Any, results: Values) -> Values:
    """What a solution shows."""
    reparametrization = problem.model.reparametrization
    shown = (
        results[reparametrization.free_energy]
        if reparametrization and reparametrization.free_energy
        else f
    )
    return {name: results[name] for name in problem.results} | {"free_energy": shown}


def _slopes(problem: Problem, pairs: Pairs, request: Request, located: Located) -> Slopes:
    """One reverse pass for each result.

    Forward passes would multiply an infinite slope in one control by zero, and spoil the others.
    """
    count, names = len(located.status), {control for _, control in pairs}
    moving = {n: v for n, v in request.varying.items() if n in names}
    moving |= {
        n: jnp.broadcast_to(v, (count, *v.shape)) for n, v in request.shared.items() if n in names
    }
    shared = {n: v for n, v in request.shared.items() if n not in names}

    def total(moving: Values, result: str) -> Array:
        # No point depends on another's controls, so the gradient of the sum holds them all.
        moved = request._replace(varying=request.varying | moving, shared=shared)
        return _named(problem, *differentiable(problem, moved, located))[result].sum(0)

    jacobians = {result: jax.jacrev(total)(moving, result) for result in dict(pairs)}
    return {
        (result, n): jnp.moveaxis(jacobians[result][n], -moving[n].ndim, 0) for result, n in pairs
    }
