"""From the arguments of a call to the request for a kernel."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from statmech_jax.core.controls import as_float, complete, grid_shape, is_traced
from statmech_jax.core.model import Model
from statmech_jax.core.names import suggest
from statmech_jax.core.options import Options, with_defaults
from statmech_jax.core.problem import Problem, Values, trace
from statmech_jax.solver.results import state_names
from statmech_jax.solver.search import Request


class Prepared(NamedTuple):
    """A checked call: its controls as given, and flattened in `request`, and the grid's shape."""

    problem: Problem
    controls: Values
    request: Request
    starts: int
    shape: tuple[int, ...]


def prepare(
    model: Model, options: Options | None, controls: Mapping[str, Any], every: bool = False
) -> Prepared:
    """Check a call. With `every`, averages are refined for all states, not just the best."""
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
    tolerance = options.tolerance or (1e-3 if problem.averages.sampled else 1e-10)
    request = Request(
        {n: flat(v, dims[n]) for n, v in values.items() if n not in shared},
        {n: flat(v, _dims(problem, n)) for n, v in initial.items()},
        shared | closed,
        np.array([tolerance, options.max_steps or 100, every], np.float64),
    )
    return Prepared(problem, values, request, int(options.starts or (1 if initial else 16)), shape)


def _dims(problem: Problem, name: str) -> tuple[int, ...]:
    reparametrization = problem.model.reparametrization
    return problem.observables[name] if reparametrization else problem.variables[name].dims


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
        if problem.model.reparametrization or is_traced(value):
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
