"""`solve`: from controls to a `Solution`."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from statmech_jax.core.controls import as_float, complete, grid_shape, is_traced, why_invalid
from statmech_jax.core.model import Model
from statmech_jax.core.names import suggest
from statmech_jax.core.options import Options, with_defaults
from statmech_jax.core.problem import Problem, Values, trace
from statmech_jax.core.solution import ConvergenceWarning, Solution, Status
from statmech_jax.solver.dispatch import locate_now, locate_traced, search_now
from statmech_jax.solver.implicit import differentiable
from statmech_jax.solver.results import state_names, variables
from statmech_jax.solver.search import Request
from statmech_jax.solver.states import State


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


def solve_quietly(model: Model, options: Options | None, controls: Mapping[str, Any]) -> Solution:
    """`solve`, without `report`."""
    problem, values, request, starts, shape = prepare(model, options, controls)
    count = math.prod(shape)
    shaped = lambda a: a.reshape(shape + a.shape[1:])
    if is_traced(request):
        frozen = jax.lax.stop_gradient(request)
        if is_traced(frozen):
            run = jax.jit(lambda r, n: locate_traced(problem, r, starts, n), static_argnums=1)
            located = problem.cached(("traced", starts), lambda: run)(frozen, count)
        else:
            frozen = jax.tree.map(np.asarray, frozen)
            located = locate_now(problem, frozen, starts, count, lambda located: located)
        f, results = differentiable(problem, request, located)
        found = f, located.status, located.results.error, results
        found = jax.tree.map(lambda a: jnp.asarray(shaped(a)), found)
        echoed = {n: _echo(v, model.controls[n].dims, shape, jnp) for n, v in values.items()}
    else:
        keep = lambda at: (at.results.f, at.status, at.results.error, at.results.values)
        found = jax.tree.map(shaped, locate_now(problem, request, starts, count, keep))
        echoed = {n: _echo(v, model.controls[n].dims, shape, np) for n, v in values.items()}
        found = (*jax.device_put(found[:3]), found[3])
    f, status, error, results = found
    if model.facade and model.facade.free_energy:
        f = jnp.asarray(results[model.facade.free_energy])
    shown = {name: results[name] for name in problem.results} | echoed
    return Solution(f, status, error, shown, problem.results, tuple(model.controls))


def report(model: Model, solution: Solution) -> None:
    """Refuse a solution with no valid point, and warn of points that did not converge."""
    if is_traced(solution.status):
        return
    status = np.asarray(solution.status)
    if not status.size or status.max() <= Status.CRITICAL:
        return
    if (status == Status.INVALID).all():
        first = (0,) * status.ndim
        point = jax.lax.stop_gradient({n: solution[n][first] for n in model.controls})
        raise ValueError(why_invalid(model, jax.tree.map(np.asarray, point)))
    warn_unconverged(model, np.bincount(status.ravel(), minlength=len(Status)), stacklevel=4)


def warn_unconverged(model: Model, counts: Any, stacklevel: int = 3) -> None:
    """Warn once, if any point did not converge. `counts[status]` is the number of points."""
    total = sum(int(counts[status]) for status in Status)
    advice = {
        Status.FAILED: "no admissible state was found, and values are NaN. Check the domains and "
        "the order of Min and Max, or give Options more starts, more max_steps or an initial state",
        Status.INEXACT: "quadrature or rounding exceeds the tolerance, by what .error says. Use a "
        "finer rule, a form of f that cancels fewer digits, or a larger tolerance",
    }
    lines = [
        f"{n} of {total} points {'is' if n == 1 else 'are'} {kind.name}: {text}."
        for kind, text in advice.items()
        if (n := int(counts[kind]))
    ]
    if lines:
        warnings.warn(f"{model.name}: {' '.join(lines)}", ConvergenceWarning, stacklevel=stacklevel)


class States(NamedTuple):
    """What every start found, as NumPy arrays with the starts after the axes of the grid.

    Attributes:
        x: The working variables.
        level: The level of the averages.
        distinct: A mask with one start for each state.
        best: The start that found the equilibrium, for each point.
    """

    x: Values
    free_energy: np.ndarray
    status: np.ndarray
    level: np.ndarray
    distinct: np.ndarray
    best: np.ndarray


def all_states(model: Model, options: Options | None, controls: Mapping[str, Any]) -> States:
    """The admissible states that the search finds at concrete controls, metastable ones too."""
    problem, _, request, starts, shape = prepare(model, options, controls, every=True)
    keep = lambda located, rest: (located.status, located.level, *rest)
    status, level, table, best, distinct = search_now(
        problem, request, starts, math.prod(shape), keep
    )
    invalid = (status == Status.INVALID)[:, None]
    table = table.copy()
    table[..., -1] = status = np.where(invalid, int(Status.INVALID), table[..., -1]).astype(
        np.int32
    )

    def at_point(rows: Any, varying: Values, shared: Values) -> Values:
        return jax.vmap(lambda row: variables(problem, State.unpacked(row), varying | shared))(rows)

    place = problem.cached("variables", lambda: jax.jit(jax.vmap(at_point, (0, 0, None))))
    parts = []
    for first in range(0, max(len(table), 1), 64):  # a fixed size, to compile once
        index = np.minimum(np.arange(first, first + 64), len(table) - 1)
        parts.append(
            place(*jax.tree.map(lambda a, i=index: a[i], (table, request.varying)), request.shared)
        )
    x = jax.tree.map(lambda *a: np.concatenate(a)[: len(table)], *parts)
    f = np.where(status < Status.FAILED, table[..., -3], np.nan)
    states = States(
        x, f, status, np.broadcast_to(level[:, None], f.shape), distinct & ~invalid, best
    )
    return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), states)


def prepare(
    model: Model, options: Options | None, controls: Mapping[str, Any], every: bool = False
) -> tuple[Problem, Values, Request, int, tuple[int, ...]]:
    """The problem, its controls, the request for the kernel, the starts and the grid's shape."""
    problem, closed = trace(model)
    options = with_defaults(options, model.options)
    values, initial = complete(model, controls), _initial(problem, options.initial or {})
    dims = {name: control.dims for name, control in model.controls.items()}
    dims |= {f"initial {n}": _dims(problem, n) for n in initial}
    shape = grid_shape(values | {f"initial {n}": v for n, v in initial.items()}, dims)

    def flat(value: Any, dims: tuple[int, ...]) -> Any:
        xp = np if isinstance(value, np.ndarray) else jnp
        spread = value if value.shape == shape + dims else xp.broadcast_to(value, shape + dims)
        return spread.reshape(math.prod(shape), *dims)

    shared = {n: v for n, v in values.items() if dims[n] and v.shape == dims[n]}
    tolerance = options.tolerance or (1e-3 if problem.demand.sampled else 1e-10)
    request = Request(
        {n: flat(v, dims[n]) for n, v in values.items() if n not in shared},
        {n: flat(v, _dims(problem, n)) for n, v in initial.items()},
        shared | closed,
        np.array([tolerance, options.max_steps or 100, every], np.float64),
    )
    return problem, values, request, int(options.starts or (1 if initial else 16)), shape


def _dims(problem: Problem, name: str) -> tuple[int, ...]:
    facade = problem.model.facade
    return problem.observables[name] if facade else problem.variables[name].dims


def _initial(problem: Problem, given: Mapping[str, Any]) -> Values:
    """`initial=` as checked arrays. A NaN in it stands for the usual start."""
    known, initial = state_names(problem), {}
    for name, value in given.items():
        if name not in known:
            raise TypeError(
                f"initial has {name!r}, which is no order parameter of {problem.model.name}. "
                f"{suggest(name, known)}"
            )
        value = as_float(f"initial {name}", value)
        if not value.ndim:
            value = value + np.zeros(_dims(problem, name))
        initial[name] = np.asarray(value) if isinstance(value, np.generic) else value
        if problem.model.facade or is_traced(value):
            continue
        declared = problem.variables[name]
        lower, upper = (
            default if callable(end) or is_traced(end) else np.asarray(end)
            for end, default in ((declared.lower, -np.inf), (declared.upper, np.inf))
        )
        if value.shape[value.ndim - len(declared.dims) :] == declared.dims:
            outside = np.less(value, lower) | np.greater(value, upper)
            if outside.any():
                raise ValueError(
                    f"initial {name} = {np.asarray(value)[outside][0]} is outside its range "
                    f"[{lower}, {upper}]."
                )
    return initial


def _echo(value: Any, dims: tuple[int, ...], shape: tuple[int, ...], xp: Any) -> Any:
    """A control as a `Solution` keeps it."""
    if dims and value.shape == dims:
        return xp.reshape(xp.array(value), (1,) * len(shape) + dims)
    return xp.broadcast_to(xp.array(value), shape + dims)
