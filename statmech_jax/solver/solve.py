"""`solve`: from controls to a `Solution`."""

from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from statmech_jax._jax.arrays import Array, is_traced, namespace, without_derivatives
from statmech_jax._jax.devices import on_accelerator, to_host
from statmech_jax._jax.interrupts import interruptible
from statmech_jax.core.abridged import in_full
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options, with_defaults
from statmech_jax.core.progress import showing_progress
from statmech_jax.core.solution import Solution, labelled
from statmech_jax.solver.drivers.choice import chooser
from statmech_jax.solver.drivers.concrete import locate_now
from statmech_jax.solver.drivers.traced import locate_traced
from statmech_jax.solver.implicit.rule import differentiable
from statmech_jax.solver.inputs import Call, prepare
from statmech_jax.solver.neighbours.grid import locate_on_grid
from statmech_jax.solver.report import report
from statmech_jax.solver.search.search import Equilibria


def solve(model: Model, /, *, options: Options | None = None, **controls: Any) -> Solution:
    """The equilibrium of `model` at every point of its controls.

    A state is admissible when it has the declared curvature. Inner variables take their declared
    extremum, and then the outermost decides. Ties within rounding go to the larger order
    parameter. The result composes with `jit`, `vmap` and derivatives of any order.

    Args:
        model: The free energy.
        options: Settings, such as `Options(initial={"m": 0.9})` for a local solve.
        **controls: Numbers, lists or arrays, which broadcast as in NumPy. Those of xarray and
            pandas align and broadcast by their labels.

    Raises:
        TypeError: A control is missing or unknown.
        ValueError: The shapes do not broadcast, the labels do not align, or no point is valid.
        MemoryError: The grid cannot fit in memory: `sweep` with `out=` streams it to disk.

    Warns:
        ConvergenceWarning: Some points are `FAILED`, `INEXACT`, `AMBIGUOUS` or `UNBOUNDED`. Not
            inside `jit`.

    Examples:
        >>> import statmech_jax as sm
        >>> sol = sm.solve(sm.classics.curie_weiss(), T=[0.5, 0.9])
        >>> print(sol["m"].round(6), sol.converged)
        [0.957504 0.52543 ] [ True  True]
    """
    call = prepare(model, options, controls)
    is_compiled = is_traced(without_derivatives(call.request))
    if is_compiled and not with_defaults(options, call.problem.model.options).nested_lines:
        call = replace(call, problem=call.problem.for_level(0))
    with in_full(), interruptible(), showing_progress("points", call.request.count):
        solution = solve_quietly(call)
    report(model, solution)
    return solution


def solve_quietly(call: Call) -> Solution:
    """`solve`, without its errors and warnings about the points."""
    return assemble(call, locate(call, with_states=is_traced(call.request)))


def locate(call: Call, with_states: bool, sweep_size: int | None = None) -> Equilibria:
    """The equilibria, which have no derivatives yet. Under an eager `grad` they are concrete.

    Args:
        call: What to solve.
        with_states: Whether derivatives will follow. Copying out the states for them takes time.
        sweep_size: The points of the whole sweep, if this is a chunk of one.
    """
    problem, request, starts = call.problem, without_derivatives(call.request), call.starts
    if is_traced(request):
        build = lambda: jax.jit(problem.bind(locate_traced, starts))
        return problem.cached((locate_traced, starts, on_accelerator()), build)(request)
    keep = lambda found: found if with_states else replace(found, state=None, level=None)
    fuses = chooser(request.count, sweep_size)
    # `solve` gives each point the number of starts that was asked for.
    if request.points.drawn is not None or (sweep_size and starts > 1):
        return locate_on_grid(replace(call, request=request), fuses, keep)
    return locate_now(problem, request, starts, fuses(request.count, starts), keep)


def assemble(call: Call, found: Equilibria) -> Solution:
    """The solution in the shape of the grid, with derivatives if the controls are traced."""
    problem, model, traced = call.problem, call.problem.model, is_traced(call.request)
    f, values, controls = found.results.f, found.results.values, call.request.points.controls
    if traced:
        f, values = differentiable(problem, call.request, found)
    shaped = lambda a: a.reshape(call.shape + a.shape[1:])
    shown = {name: shaped(value) for name, value in problem.shown(f, values, controls).items()}
    errors = problem.in_given_units(found.results.errors, controls)
    errors = {name: shaped(errors[name]) for name in problem.state}
    largest = (e.max(tuple(range(len(call.shape), e.ndim)), initial=0) for e in errors.values())
    error = reduce(namespace(errors).maximum, largest)
    fields = [shown.pop("free_energy"), shaped(found.status), error]
    f, status, error = map(jnp.asarray, fields) if traced else to_host(fields)
    shown |= {n: echo(v, model.controls[n].dims, call.shape) for n, v in call.controls.items()}
    names = problem.results, tuple(model.controls)
    solution = Solution(f, status, error, shown, *names, _errors=errors)
    return solution if call.labels is None else labelled(solution, call.labels)


def echo(value: Array, dims: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """A copy of a control, as a `Solution` keeps it."""
    xp = namespace(value)
    if dims and value.shape == dims:
        return xp.reshape(xp.array(value), (1,) * len(shape) + dims)
    copy = xp.array(value)
    return copy if copy.shape == shape + dims else xp.broadcast_to(copy, shape + dims)
