"""A model traced once, as pure functions of explicit arguments."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer, eval_jaxpr

from statmech_jax.core.domains import Bound, Variable, arguments
from statmech_jax.core.model import RESERVED, Model, require_model
from statmech_jax.core.precision import require_float64
from statmech_jax.core.refinement import QuadratureLevel, QuadratureSpec, tracing

Values = dict[str, Any]
"""Arrays by name, for one point."""

CHEAPEST = QuadratureLevel(np.int32(0), np.int32(0))


@dataclass(frozen=True, eq=False)
class Problem:
    """The functions of a model at one point.

    They take `x`, the order parameters, and `params`: the controls, and under names of their
    own the traced values that the model closes over, so that those can be differentiated too.

    Attributes:
        evaluate: `evaluate(x, params, quadrature)` is f and the observables.
        lower: `lower[name](x, params)` is an end of a domain. It is a NumPy array, with no need
            of `x` or `params`, where the declaration is a constant.
        upper: Likewise.
        start: Likewise, for the order parameters that declare a start.
        is_valid: `is_valid(params)`.
        observables: Their shapes, in the order in which the model gives them.
        averages: What the model's averages have declared.
    """

    model: Model
    evaluate: Callable[[Values, Values, QuadratureLevel], tuple[Array, Values]]
    lower: Mapping[str, Callable[[Values, Values], Any]]
    upper: Mapping[str, Callable[[Values, Values], Any]]
    start: Mapping[str, Callable[[Values, Values], Any]]
    is_valid: Callable[[Values], Array]
    observables: Mapping[str, tuple[int, ...]]
    averages: QuadratureSpec
    _kernels: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The declarations of the working variables, outermost first."""
        return self.model.variables

    @property
    def size(self) -> int:
        """The number of scalar unknowns."""
        return sum(math.prod(v.dims) for v in self.variables.values())

    @property
    def results(self) -> tuple[str, ...]:
        """The names that a solution shows beside the controls."""
        if not self.model.reparametrization:
            return (*self.variables, *self.observables)
        return tuple(n for n in self.observables if n not in self.model.controls and n[0] != "_")

    def cached(self, key: Any, build: Callable[[], Any]) -> Any:
        """`build()`, kept for as long as the model lives. For jitted functions."""
        if key not in self._kernels:
            self._kernels[key] = build()
        return self._kernels[key]


def trace(model: Model) -> tuple[Problem, Values]:
    """The model's `Problem`, and the traced values that it closes over, to be added to `params`."""
    require_model(model)
    require_float64()
    if Problem in model._cache:
        return model._cache[Problem], {}
    tracer = _Tracing(model)
    problem = tracer.problem()
    if not tracer.closed:
        model._cache[Problem] = problem
    return problem, tracer.closed


def value_of(bound: Bound, values: Values) -> Any:
    """A bound, a start or a validity rule, evaluated on the names that it asks for."""
    return bound(**{n: values[n] for n in arguments(bound)}) if callable(bound) else bound


class _Tracing:
    """Traces the parts of one model, and collects the tracers that they close over."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.closed: Values = {}
        declared = {**model.variables, **model.controls}
        self.shapes = {n: jax.ShapeDtypeStruct(d.dims, np.float64) for n, d in declared.items()}

    def problem(self) -> Problem:
        model = self.model
        demands: list[QuadratureSpec] = []
        shapes: dict[str, tuple[int, ...]] = {}

        def function(values: Values, quadrature: QuadratureLevel) -> tuple[Array, Values]:
            with tracing(quadrature) as demand:
                f, observables = _checked(model, model.function(**values))
            demands.append(demand)
            shapes.update({n: o.shape for n, o in observables.items()})
            return f, observables

        def is_valid(values: Values) -> Array:
            ok = jnp.array(True) if model.valid is None else jnp.all(value_of(model.valid, values))
            for n, control in model.controls.items():
                lower, upper = (
                    jnp.asarray(value_of(b, values)) for b in (control.lower, control.upper)
                )
                ok &= jnp.all((lower <= values[n]) & (values[n] <= upper))
            return ok

        def part(which: str) -> dict[str, Callable[[Values, Values], Any]]:
            parts = {n: getattr(v, which) for n, v in model.variables.items()}
            return {n: self.bound(n, which, p) for n, p in parts.items() if p is not None}

        evaluate = self.hoist(model.name, function, tuple(self.shapes), CHEAPEST)
        validity = self.hoist(
            f"The ranges or valid= of {model.name}", is_valid, tuple(model.controls)
        )
        return Problem(
            model,
            evaluate,
            part("lower"),
            part("upper"),
            part("start"),
            lambda params: validity({}, params),
            shapes,
            demands[0],
        )

    def bound(self, name: str, which: str, bound: Bound) -> Callable[[Values, Values], Any]:
        dims = self.model.variables[name].dims
        if not callable(bound) and not isinstance(bound, Tracer):
            constant = np.broadcast_to(np.asarray(bound, np.float64), dims)
            return lambda x, params: constant

        def function(values: Values) -> Array:
            value = jnp.asarray(value_of(bound, values), float)
            try:
                return jnp.broadcast_to(value, dims)
            except ValueError:
                raise ValueError(
                    f"{which} of {name} has shape {value.shape}, but {name} has shape {dims}."
                ) from None

        return self.hoist(f"{which} of {name}", function, arguments(bound))

    def hoist(
        self, what: str, function: Callable[..., Any], names: tuple[str, ...], *rest: Any
    ) -> Callable[..., Any]:
        """`function(values, *rest)` as a function of `(x, params, *rest)` that holds no tracer."""
        with explained(what):
            traced, out = jax.make_jaxpr(function, return_shape=True)(
                {n: self.shapes[n] for n in names}, *rest
            )
        jaxpr, tree = traced.jaxpr, jax.tree.structure(out)
        keys: dict[int, str] = {}
        for i, constant in enumerate(traced.consts):
            if isinstance(constant, Tracer):
                keys[i] = f"closed over {len(self.closed)}"
                self.closed[keys[i]] = constant
        constants = [None if i in keys else c for i, c in enumerate(traced.consts)]

        def call(x: Values, params: Values, *rest: Any) -> Any:
            consts = [params[keys[i]] if i in keys else c for i, c in enumerate(constants)]
            values = {n: jnp.asarray(x[n] if n in x else params[n], np.float64) for n in names}
            return tree.unflatten(eval_jaxpr(jaxpr, consts, *jax.tree.leaves((values, rest))))

        return call


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn JAX's tracing errors into advice on what to write instead."""
    try:
        yield
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"{what} uses `if`, `and`, `or`, `min` or `max` on a traced value. Write "
            "jnp.where(condition, a, b), `&`, `|`, jnp.minimum or jnp.maximum instead."
        ) from error
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"{what} calls numpy or scipy on a traced value. Use jax.numpy and jax.scipy instead: "
            "jnp.log for np.log."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{what} needs a Python number from a traced value, as `math`, `float` and `range` "
            "do. Use jax.numpy instead: jnp.log for math.log. A count or a size cannot be a "
            "control: make the model inside a function that takes it."
        ) from error


def _checked(model: Model, returned: Any) -> tuple[Array, Values]:
    """What the model's function returned, as a float64 scalar and a dict of float64 arrays."""
    paired = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    f, observables = returned if paired else (returned, {})
    if f is None or isinstance(f, tuple | list | Mapping):
        raise TypeError(
            f"{model.name} must return f or (f, {{'name': observable}}), not {type(f).__name__}."
        )
    if jnp.ndim(f):
        raise TypeError(
            f"{model.name} returned an array of shape {jnp.shape(f)}, but f must be a scalar. "
            "Write it for one point, since solve maps it over the controls, and add up terms with "
            "jnp.sum."
        )
    # Behind a reparametrization an observable may restate a working variable or a control.
    taken = RESERVED if model.reparametrization else (*RESERVED, *model.variables, *model.controls)
    for name in observables:
        if not isinstance(name, str) or name in taken:
            raise TypeError(
                f"{model.name} has an observable {name!r}: give it a name that is a string, and "
                "is not reserved or that of an order parameter or a control."
            )

    def real(name: str, value: Any) -> Array:
        if jnp.iscomplexobj(value := jnp.asarray(value)):
            raise TypeError(f"{model.name} returned a complex {name}: take jnp.real of it.")
        return value.astype(np.float64)

    return real("f", f), {name: real(name, value) for name, value in observables.items()}
