"""`solve`: from controls to a `Solution`."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statmech_jax.core.controls import is_traced
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.solution import Solution
from statmech_jax.solver.dispatch import Located, locate_now, locate_one, locate_traced
from statmech_jax.solver.implicit import differentiable
from statmech_jax.solver.inputs import Prepared, prepare
from statmech_jax.solver.neighbours import locate_on_grid
from statmech_jax.solver.report import report


def solve(model: Model, /, *, options: Options | None = None, **controls: Any) -> Solution:
    """The equilibrium of `model` at every point of its controls.

    A state is admissible when it has the declared curvature. Inner variables take their declared
    extremum, and then the outermost decides. Ties within rounding go to the larger order
    parameter. The result composes with `jit`, `vmap` and derivatives of any order.

    Args:
        model: The free energy.
        options: Settings, such as `Options(initial={"m": 0.9})` for a local solve.
        **controls: Numbers, lists or arrays, which broadcast as in NumPy.

    Raises:
        TypeError: A control is missing or unknown.
        ValueError: The shapes do not broadcast, or no point is valid.

    Warns:
        ConvergenceWarning: Some points are `FAILED` or `INEXACT`. Not inside `jit`.
    """
    solution = solve_quietly(model, options, controls)
    report(model, solution)
    return solution


def solve_quietly(
    model: Model, options: Options | None, controls: Mapping[str, Any], on_grid: bool = False
) -> Solution:
    """`solve`, without `report`. With `on_grid`, points may learn from their neighbours."""
    call = prepare(model, options, controls)
    if is_traced(call.request):
        return assemble(call, locate(call))
    if _is_single(call):
        return assemble(call, locate_one(call.problem, call.request, call.starts))
    # Copying out the states, which only derivatives need, would take a tenth of the time.
    stateless = lambda located: located._replace(state=None, level=None)
    return assemble(call, _locate_now(call, stateless, on_grid))


def locate(call: Prepared, on_grid: bool = False) -> Located:
    """The equilibria, which have no derivatives yet. Under an eager `grad` they are concrete."""
    problem, request, starts, count = call.problem, call.request, call.starts, math.prod(call.shape)
    if is_traced(request):
        request = jax.lax.stop_gradient(request)
    if is_traced(request):
        build = lambda: jax.jit(partial(locate_traced, problem), static_argnums=(1, 2))
        return problem.cached(locate_traced, build)(request, starts, count)
    concrete = call._replace(request=jax.tree.map(np.asarray, request))
    if _is_single(call):
        found = locate_one(problem, concrete.request, starts)
        return jax.tree.map(lambda a: np.asarray(a)[None], found)
    return _locate_now(concrete, lambda located: located, on_grid)


def _is_single(call: Prepared) -> bool:
    """Whether the call goes to `locate_one`. With averages, a second kernel is too dear."""
    floats = all(value.dtype == np.float64 for value in call.request.shared.values())
    return not call.shape and floats and not call.problem.averages.present


def _locate_now(call: Prepared, keep: Callable[[Located], Located], on_grid: bool) -> Located:
    if on_grid and (located := locate_on_grid(call, keep)):
        return located
    return locate_now(call.problem, call.request, call.starts, math.prod(call.shape), keep)


def assemble(call: Prepared, located: Located) -> Solution:
    """The solution in the shape of the grid, with derivatives if the controls are traced."""
    problem, model, traced = call.problem, call.problem.model, is_traced(call.request)
    f, results = differentiable(problem, call.request, located) if traced else located.results[:2]
    if model.reparametrization and model.reparametrization.free_energy:
        f = results[model.reparametrization.free_energy]
    status, error = located.status, located.results.error
    shaped = lambda a: a.reshape(call.shape + a.shape[1:]) if located.status.ndim else a
    if status.ndim:
        fields = [shaped(a) for a in (f, status, error)]
        f, status, error = map(jnp.asarray, fields) if traced else jax.device_put(fields)
    shown = {name: shaped(results[name]) for name in problem.results}
    shown |= {n: _echo(v, model.controls[n].dims, call.shape) for n, v in call.controls.items()}
    return Solution(f, status, error, shown, problem.results, tuple(model.controls))


def _echo(value: Any, dims: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """A copy of a control, as a `Solution` keeps it."""
    xp: Any = np if isinstance(value, np.ndarray) else jnp
    if dims and value.shape == dims:
        return xp.reshape(xp.array(value), (1,) * len(shape) + dims)
    copy = xp.array(value)
    return copy if copy.shape == shape + dims else xp.broadcast_to(copy, shape + dims)
