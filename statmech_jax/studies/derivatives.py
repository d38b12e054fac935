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
from statmech_jax.solver.dispatch import Located, locate_now, locate_traced, shapes_at_point
from statmech_jax.solver.implicit import differentiable
from statmech_jax.solver.program import width
from statmech_jax.solver.search import Request
from statmech_jax.solver.solve import prepare, solve_quietly
from statmech_jax.studies.layout import Pairs

Slopes = dict[tuple[str, str], Any]
"""By result and control, in the grid's shape, then the result's, then the control's."""


def differentiate(
    model: Model, options: Options | None, controls: Values, pairs: Pairs
) -> tuple[Solution, Slopes]:
    """`solve_quietly`, and the derivatives `pairs` at its states."""
    if not pairs:
        return solve_quietly(model, options, controls), {}
    problem, values, request, starts, shape = prepare(model, options, controls)
    kernel = problem.cached((_slopes, pairs), lambda: jax.jit(partial(_slopes, problem, pairs)))
    count, bare = math.prod(shape), request._replace(initial={})
    if is_traced(request):
        located = locate_traced(problem, jax.lax.stop_gradient(request), starts, count)
        results = _named(problem, *differentiable(problem, request, located))
        slopes = kernel(bare, located)
    else:
        located = locate_now(problem, request, starts, count, lambda located: located)
        results = _named(problem, located.results.f, located.results.values)
        slopes = _in_blocks(problem, kernel, bare, located) if count else kernel(bare, located)
    xp, flat = jnp if is_traced(request) else np, (results, located.status, located.results.error)
    shaped = lambda a: a.reshape(shape + a.shape[1:])
    echoed = {
        n: xp.array(xp.broadcast_to(v, shape + model.controls[n].dims)) for n, v in values.items()
    }
    (results, status, error), echoed = jax.device_put((jax.tree.map(shaped, flat), echoed))
    f = results.pop("free_energy")
    solution = Solution(f, status, error, results | echoed, problem.results, tuple(model.controls))
    return solution, {pair: shaped(slopes[pair]) for pair in pairs}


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
    facade = problem.model.facade
    shown = results[facade.free_energy] if facade and facade.free_energy else f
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
