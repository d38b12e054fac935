"""From a model to its `Problem`."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from statmech_jax._jax.compilation import rereading, without_collections
from statmech_jax._jax.lifting import Lifted, lift_constants
from statmech_jax._jax.merging import merged
from statmech_jax._jax.programs import array_sizes
from statmech_jax.core.abridged import in_full
from statmech_jax.core.advice import explained
from statmech_jax.core.controls import matrix_bounds
from statmech_jax.core.domains import Bound, arguments
from statmech_jax.core.matrices import as_matrix, asymmetry
from statmech_jax.core.model import Model
from statmech_jax.core.problem import RESIDUALS, RETURNED, Problem, Values, shapes_of, value_of
from statmech_jax.core.refinement import (
    AVERAGE,
    CHEAPEST,
    QuadratureLevel,
    QuadratureSpec,
    tracing,
)
from statmech_jax.core.returned import from_model

MOST_UNKNOWNS, MOST_DENSE_UNKNOWNS = 20_000, 2_000


@without_collections()
def trace_afresh(model: Model, sketched: tuple[float, ...] = ()) -> tuple[Problem, Values]:
    """A new `Problem`, and the traced values that the model closes over. See `sketched_at`."""
    tracer = _Tracing(model)
    with in_full():
        return tracer.problem(sketched), tracer.closed


class _Tracing:
    """Traces the parts of one model, and collects their constants and the tracers among them."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.constants: Values = {}
        self.closed: Values = {}
        self.shapes = shapes_of({**model.variables, **model.controls})

    def problem(self, sketched: tuple[float, ...]) -> Problem:
        model = self.model
        specs: list[QuadratureSpec] = []
        observables: dict[str, tuple[int, ...]] = {}
        given: list[bool] = []

        def function(
            lean: bool, values: Values, quadrature: QuadratureLevel
        ) -> tuple[Array, Values]:
            has_matrix = any(variable.matrix for variable in model.variables.values())
            with tracing(quadrature, lean, continued=has_matrix, sketched=sketched) as spec:
                returned = model.function(**values)
            f, observed = from_model(model, returned, values)
            specs.append(spec)
            given.append(f is not None)
            shown = (n for n in observed if n not in (RETURNED, RESIDUALS))
            observables.update({n: observed[n].shape for n in shown})
            return jnp.zeros(()) if f is None else f, observed

        def is_valid(values: Values) -> Array:
            ok = jnp.array(True) if model.valid is None else jnp.all(value_of(model.valid, values))
            for n, control in model.controls.items():
                lower, upper = (
                    jnp.asarray(value_of(b, values)) for b in (control.lower, control.upper)
                )
                ok &= jnp.all((lower <= values[n]) & (values[n] <= upper))
            for bound in matrix_bounds(model).values():
                ok &= asymmetry(jnp.atleast_2d(jnp.asarray(value_of(bound, values), float))) == 0
            return ok

        def part(which: str) -> dict[str, Callable[[Values, Values], Any]]:
            parts = {n: getattr(v, which) for n, v in model.variables.items()}
            return {n: self.bound(n, which, p) for n, p in parts.items() if p is not None}

        whole = lambda lean: self.lift(
            model.name, partial(function, lean), (*self.shapes,), CHEAPEST
        )
        lean, averages = whole(True), specs[0]
        evaluate = lean if averages.grows_at is None else whole(False)
        ranges = self.lift(f"The ranges or valid= of {model.name}", is_valid, (*model.controls,))
        size = sum(math.prod(v.scalar_dims) for v in model.variables.values())
        # An average that declares its cost holds tables for rules that are seldom used.
        sizes = array_sizes(evaluate.lifted.program, nested=not averages.cost)
        problem = Problem(
            model=model,
            evaluate=evaluate,
            lower=part("lower"),
            upper=part("upper"),
            start=part("start"),
            is_valid=partial(ranges, {}),
            observables=observables,
            has_free_energy=given[0],
            diagonalises=bool(evaluate.lifted.program.differentiated("eigh")),
            has_quadrature=bool(evaluate.lifted.program.differentiated(AVERAGE)),
            averages=averages,
            width=max(size, averages.cost, *sizes),
            _constants=self.constants,
            _closed={n: jax.ShapeDtypeStruct(v.shape, v.dtype) for n, v in self.closed.items()},
            _evaluate_lean=lean,
        )
        _require_size(problem)
        return problem if problem.is_matrix_free else replace(problem, width=problem.dense.width)

    def bound(self, name: str, which: str, bound: Bound) -> Callable[[Values, Values], Any]:
        dims, n = self.model.variables[name].dims, self.model.variables[name].matrix
        if which != "start" and not callable(bound) and not isinstance(bound, Tracer):
            constant = np.array(bound, np.float64)
            constant = np.broadcast_to(as_matrix(constant, n) if n else constant, dims)
            return lambda x, params: constant

        def function(values: Values) -> Array:
            value = jnp.asarray(value_of(bound, values), float)
            if n and value.shape in ((), dims):
                return jnp.where(asymmetry(value := as_matrix(value, n)) > 0, jnp.nan, value)
            if not n:
                with suppress(ValueError):
                    return jnp.broadcast_to(value, dims)
            raise ValueError(
                f"{which} of {name} has shape {value.shape}, but {name} has shape {dims}."
            )

        return self.lift(f"{which} of {name}", function, arguments(bound))

    def lift(
        self, what: str, function: Callable[..., Any], names: tuple[str, ...], *rest: object
    ) -> "_Part":
        """`function(values, *rest)`, traced with the values `names`."""
        with explained(what), rereading(object()):
            lifted, constants = lift_constants(function, {n: self.shapes[n] for n in names}, *rest)
        keys = []
        for constant in constants:
            keys.append(f"constant {len(self.constants) + len(self.closed)}")
            (self.closed if isinstance(constant, Tracer) else self.constants)[keys[-1]] = constant
        return _Part(
            _with_merged_averages(lifted, constants),
            names,
            {key: self.constants.get(key) for key in keys},
        )


def _require_size(problem: Problem) -> None:
    if problem.size > (MOST_UNKNOWNS if problem.is_matrix_free else MOST_DENSE_UNKNOWNS):
        raise ValueError(
            f"{problem.model.name} has {problem.size:,} unknowns. The limit is {MOST_UNKNOWNS:,} "
            f"for equations, or if all are Min or all Max. It is {MOST_DENSE_UNKNOWNS:,} in a "
            "min–max, with Extr variables, or if a domain depends on an order parameter."
        )


def _with_merged_averages(lifted: Lifted, constants: list[Any]) -> Lifted:
    """The terms of a mixture are averages of one function, which then compiles once."""
    if len(lifted.program.differentiated(AVERAGE)) < 2:
        return lifted
    arrays = zip(lifted.arrays, constants, strict=False)
    fixed = {*lifted.numbers, *(v for v, value in arrays if not isinstance(value, Tracer))}
    kind = lambda eqn: eqn.params["task"].kind if eqn.primitive.name == AVERAGE else None
    return replace(lifted, program=merged(lifted.program, kind, fixed))


@dataclass(frozen=True, eq=False)
class _Part:
    """A traced part of a model, as a function of `(x, params, *rest)` that holds no tracer."""

    lifted: Lifted
    names: tuple[str, ...]
    constants: Values

    def __call__(self, x: Values, params: Values, *rest: object) -> Any:
        values = {n: jnp.asarray(x[n] if n in x else params[n], np.float64) for n in self.names}
        rest = jax.tree.map(lambda level: jnp.asarray(level, np.int32), rest)  # as it was traced
        return self.lifted([params.get(*item) for item in self.constants.items()], values, *rest)
