"""A model traced once, as pure functions of explicit arguments."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer, eval_context

from statmech_jax._jax.compilation import Kernel, Optimization, lower
from statmech_jax._jax.programs import Program, array_sizes, lift_constants
from statmech_jax.core.domains import Bound, Control, Variable, arguments
from statmech_jax.core.model import Model, require_model
from statmech_jax.core.names import suggest
from statmech_jax.core.options import SAMPLED_TOLERANCE, TOLERANCE, Options
from statmech_jax.core.precision import require_float64
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel, QuadratureSpec, tracing
from statmech_jax.core.signature import RESERVED
from statmech_jax.core.snapshot import Snapshot, snapshot

Values = dict[str, Any]
"""Arrays by name, for one point."""

Evaluate = Callable[[Values, Values, QuadratureLevel], tuple[Array, Values]]
_Built = TypeVar("_Built")

FORMULA_WIDTH = 16  # the largest array of a formula
# It is part of the key of JAX's caches, so a jitted helper reads its outside values again too.
_this_trace = jax.make_user_context(None)


@dataclass(frozen=True, eq=False)
class Problem:
    """The functions of a model at one point.

    They take `x`, the order parameters, and `params`: the controls, and under names of their
    own the traced values that the model closes over, so that those can be differentiated too.
    `params` may also hold the `constants`, which otherwise become part of the caller's program.

    Attributes:
        evaluate: `evaluate(x, params, quadrature)` is f and the observables.
        lower: `lower[name](x, params)` is an end of a domain. It is a NumPy array, with no need
            of `x` or `params`, where the declaration is a constant.
        upper: Likewise.
        start: Likewise, for the order parameters that declare a start.
        is_valid: `is_valid(params)`.
        observables: Their shapes, in the order in which the model gives them.
        averages: What the model's averages have declared.
        width: The size of the largest array in one evaluation, which sets how many run together.
    """

    model: Model
    evaluate: Evaluate
    lower: Mapping[str, Callable[[Values, Values], Any]]
    upper: Mapping[str, Callable[[Values, Values], Any]]
    start: Mapping[str, Callable[[Values, Values], Any]]
    is_valid: Callable[[Values], Array]
    observables: Mapping[str, tuple[int, ...]]
    averages: QuadratureSpec
    width: int
    _constants: Values
    _closed: Mapping[str, jax.ShapeDtypeStruct]
    _evaluate_lean: Evaluate
    _kernels: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The declarations of the working variables, outermost first."""
        return self.model.variables

    @cached_property
    def sense(self) -> np.ndarray:
        """For each scalar unknown, +1 if f is minimised over it and -1 if maximised."""
        declared = self.variables.values()
        return np.concatenate([np.full(math.prod(v.dims), float(v.sense)) for v in declared])

    @property
    def size(self) -> int:
        """The number of scalar unknowns."""
        return len(self.sense)

    @property
    def results(self) -> tuple[str, ...]:
        """The names that a solution shows beside the controls."""
        if not self.model.reparametrization:
            return (*self.variables, *self.observables)
        return tuple(n for n in self.observables if n not in self.model.controls and n[0] != "_")

    @property
    def state(self) -> tuple[str, ...]:
        """The results that `initial=` and `.error` speak of."""
        change = self.model.reparametrization
        return change.state if change else tuple(self.variables)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The results, and the observables that a reparametrization shows in other ways."""
        change = self.model.reparametrization
        hidden = (change.free_energy, change.boundary) if change else ()
        return tuple(dict.fromkeys((*self.results, *filter(None, hidden))))

    @cached_property
    def dims(self) -> dict[str, tuple[int, ...]]:
        """The shape of each variable, observable and control at one point."""
        variables = {name: variable.dims for name, variable in self.variables.items()}
        controls = {name: control.dims for name, control in self.model.controls.items()}
        return variables | dict(self.observables) | controls

    @cached_property
    def has_moving_ends(self) -> bool:
        """Whether an end of a domain depends on anything."""
        return any(isinstance(end, _Part) for end in (*self.lower.values(), *self.upper.values()))

    @property
    def is_formula(self) -> bool:
        """Whether an evaluation costs less than a Newton step."""
        return not self.averages.present and self.width <= FORMULA_WIDTH

    def shown(self, f: Any, outputs: Values) -> Values:
        """The results, and under "free_energy" what a solution shows as that."""
        change = self.model.reparametrization
        f = outputs[change.free_energy] if change and change.free_energy else f
        return {name: outputs[name] for name in self.results} | {"free_energy": f}

    def tolerance(self, options: Options) -> float:
        """The relative accuracy that counts as converged."""
        return options.tolerance or (SAMPLED_TOLERANCE if self.averages.sampled else TOLERANCE)

    @cached_property
    def constants(self) -> Values:
        """The model's own numbers. A kernel that takes them in `params` serves any others too."""
        with eval_context():
            return jax.device_put(self._constants)

    @cached_property
    def fingerprint(self) -> "_Fingerprint":
        """A hash of the model with its first derivative rules, and of its own numbers."""

        def everything(x: Values, params: Values, quadrature: QuadratureLevel) -> object:
            parts = self.lower, self.upper, self.start
            ends = [end(x, params) for part in parts for end in part.values()]
            moving = x, {name: params[name] for name in self.model.controls}
            evaluate = lambda x, given: self.evaluate(x, params | given, quadrature)
            return jax.jvp(evaluate, moving, moving), self.is_valid(params), ends

        x, controls = (_shapes_of(part) for part in (self.variables, self.model.controls))
        lowered = lower(everything, (x, controls | self._closed | self._constants, CHEAPEST))
        numbers = b"".join(np.asarray(value).tobytes() for value in self._constants.values())
        return _Fingerprint(hashlib.sha256(lowered.digest + numbers).digest(), lowered.is_complete)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.model, self.fingerprint.digest)

    def __deepcopy__(self, _: object) -> "Problem":
        return self

    def for_level(self, level: int) -> "Problem":
        """The problem with the smallest program that serves the averages up to `level`."""
        grows_at = self.averages.grows_at
        if grows_at is None or level >= grows_at:
            return self
        return self.cached("lean", lambda: replace(self, evaluate=self._evaluate_lean))

    def kernel(self, function: Callable[..., Any], *static: Hashable, full: bool = False) -> Kernel:
        """`function(self, *static, ...)`, compiled quickly, or if `full`, to run fast."""
        quick = Optimization.NONE if self.is_formula else Optimization.SOME
        optimization = Optimization.FULL if full else quick
        build = lambda: Kernel(partial(function, self, *static), optimization)
        return self.cached((function, *static, full), build)

    def cached(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        """`build()`, kept for as long as the model lives."""
        if key not in self._kernels:
            self._kernels.setdefault(key, build())
        return self._kernels[key]


class _Fingerprint(NamedTuple):
    """See `Problem.fingerprint`, and for `is_complete`, `Lowered`."""

    digest: bytes
    is_complete: bool


class _Traced(NamedTuple):
    """A model's latest trace, and what it read from outside."""

    problem: Problem
    reading: Snapshot | None
    fingerprint: _Fingerprint | None


def trace(model: Model) -> tuple[Problem, Values]:
    """The model's `Problem`, and the traced values that it closes over, to be added to `params`.

    It holds the values that the model reads from outside as they are now. For as long as those
    stay the same, so does the problem, with all that has been compiled for it.
    """
    require_model(model)
    require_float64()
    if (last := model._cache.get(False)) and last.reading and last.reading == snapshot(model):
        return last.problem, {}
    tracer = _Tracing(model)
    problem, has_tracers = tracer.problem(), bool(tracer.closed)
    # Most models are traced once, and their first result should not wait for a fingerprint.
    last = model._cache.get(has_tracers)
    fingerprint = last and problem.fingerprint
    if fingerprint and fingerprint.is_complete and fingerprint == last.fingerprint:
        problem = last.problem
    model._cache[has_tracers] = _Traced(problem, snapshot(model), fingerprint)
    return problem, tracer.closed


def _restored(model: Model, digest: bytes) -> Problem:
    """The problem in a pickled result. It refuses to go on with another model than it had."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError(
            f"This result was pickled, and {model.name} is no longer what it was computed with: a "
            "value that it reads has changed, or the version of a library. Compute it again."
        )

    problem = trace(model)[0]
    if problem.fingerprint.digest == digest:
        return problem
    return replace(problem, evaluate=refuse, _evaluate_lean=refuse)


def nesting(sense: np.ndarray) -> list[int]:
    """The first scalar of each run of one sense. Such a run is one joint extremum."""
    return np.flatnonzero(np.diff(sense, prepend=0)).tolist()


def value_of(bound: Bound, values: Values) -> Any:
    """A bound, a start or a validity rule, evaluated on the names that it asks for."""
    return bound(**{n: values[n] for n in arguments(bound)}) if callable(bound) else bound


def _shapes_of(declared: Mapping[str, Variable | Control]) -> Values:
    return {n: jax.ShapeDtypeStruct(d.dims, np.float64) for n, d in declared.items()}


class _Tracing:
    """Traces the parts of one model, and collects their constants and the tracers among them."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.constants: Values = {}
        self.closed: Values = {}
        self.shapes = _shapes_of({**model.variables, **model.controls})

    def problem(self) -> Problem:
        model = self.model
        specs: list[QuadratureSpec] = []
        observables: dict[str, tuple[int, ...]] = {}

        def function(
            lean: bool, values: Values, quadrature: QuadratureLevel
        ) -> tuple[Array, Values]:
            with tracing(quadrature, lean) as spec:
                f, observed = _checked(model, model.function(**values))
            specs.append(spec)
            observables.update({n: o.shape for n, o in observed.items()})
            return f, observed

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

        whole = lambda lean: self.lift(
            model.name, partial(function, lean), (*self.shapes,), CHEAPEST
        )
        lean, averages = whole(True), specs[0]
        evaluate = lean if averages.grows_at is None else whole(False)
        ranges = self.lift(f"The ranges or valid= of {model.name}", is_valid, (*model.controls,))
        size = sum(math.prod(v.dims) for v in model.variables.values())
        # An average that declares its cost holds tables for rules that are seldom used.
        sizes = array_sizes(evaluate.program.jaxpr, nested=not averages.cost)
        return Problem(
            model=model,
            evaluate=evaluate,
            lower=part("lower"),
            upper=part("upper"),
            start=part("start"),
            is_valid=partial(ranges, {}),
            observables=observables,
            averages=averages,
            width=max(1, size**2 // 4, averages.cost, *sizes),
            _constants=self.constants,
            _closed={n: jax.ShapeDtypeStruct(v.shape, v.dtype) for n, v in self.closed.items()},
            _evaluate_lean=lean,
        )

    def bound(self, name: str, which: str, bound: Bound) -> Callable[[Values, Values], Any]:
        dims = self.model.variables[name].dims
        if which != "start" and not callable(bound) and not isinstance(bound, Tracer):
            constant = np.broadcast_to(np.array(bound, np.float64), dims)
            return lambda x, params: constant

        def function(values: Values) -> Array:
            value = jnp.asarray(value_of(bound, values), float)
            try:
                return jnp.broadcast_to(value, dims)
            except ValueError:
                raise ValueError(
                    f"{which} of {name} has shape {value.shape}, but {name} has shape {dims}."
                ) from None

        return self.lift(f"{which} of {name}", function, arguments(bound))

    def lift(
        self, what: str, function: Callable[..., Any], names: tuple[str, ...], *rest: object
    ) -> "_Part":
        """`function(values, *rest)`, traced with the values `names`."""
        with explained(what), _this_trace(object()):
            program, constants = lift_constants(function, {n: self.shapes[n] for n in names}, *rest)
        keys = []
        for constant in constants:
            keys.append(f"constant {len(self.constants) + len(self.closed)}")
            (self.closed if isinstance(constant, Tracer) else self.constants)[keys[-1]] = constant
        return _Part(program, names, {key: self.constants.get(key) for key in keys})


@dataclass(frozen=True, eq=False)
class _Part:
    """A traced part of a model, as a function of `(x, params, *rest)` that holds no tracer."""

    program: Program
    names: tuple[str, ...]
    constants: Values

    def __call__(self, x: Values, params: Values, *rest: object) -> Any:
        values = {n: jnp.asarray(x[n] if n in x else params[n], np.float64) for n in self.names}
        return self.program([params.get(*item) for item in self.constants.items()], values, *rest)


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

    change = model.reparametrization
    for name in filter(
        None, (*change.state, change.free_energy, change.boundary) if change else ()
    ):
        if name not in observables:
            raise TypeError(
                f"reparametrize names {name!r}, which is no observable of {model.name}. "
                f"{suggest(name, observables)}"
            )

    def real(name: str, value: Any) -> Array:
        if jnp.iscomplexobj(value := jnp.asarray(value)):
            raise TypeError(f"{model.name} returned a complex {name}: take jnp.real of it.")
        return value.astype(np.float64)

    return real("f", f), {name: real(name, value) for name, value in observables.items()}
