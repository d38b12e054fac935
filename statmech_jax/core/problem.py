"""A model as pure functions of explicit arguments."""

import hashlib
import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer, eval_context
from jaxtyping import PyTree

from statmech_jax._jax.compilation import Kernel, Optimization, lower, rereading
from statmech_jax._jax.devices import on_host
from statmech_jax.core.domains import Bound, Control, Variable, arguments
from statmech_jax.core.matrices import MatrixDomain
from statmech_jax.core.model import Model
from statmech_jax.core.options import SAMPLED_TOLERANCE, TOLERANCE, Options
from statmech_jax.core.refinement import CHEAPEST, QuadratureLevel, QuadratureSpec

Values = dict[str, Any]
"""Arrays by name, for one point."""

Evaluate = Callable[[Values, Values, QuadratureLevel], tuple[Array, Values]]
_Built = TypeVar("_Built")

# Among the observables of equations: the new value or the rate of each unknown, each unknown less
# its new value or else minus its rate, and how far those of matrices are from symmetric.
RETURNED, RESIDUALS, ASYMMETRY = "the returned values", "the residuals", "the asymmetry"

FREE_ENERGY = "free_energy"

MOST_DENSE, MOST_DENSE_EQUATIONS = 128, 48  # unknowns, beyond which Krylov methods are quicker
FORMULA_WIDTH = 16  # the largest array of a formula


class Fingerprint(NamedTuple):
    """A hash of a model. For `is_complete`, see `Lowered`."""

    digest: bytes
    is_complete: bool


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
        has_free_energy: False for equations that give none. `evaluate` then returns f = 0.
        diagonalises: Whether its derivatives pass through those of eigenvalues.
        has_quadrature: Whether it holds an average of `expect`, which is slow to compile.
        averages: What the model's averages have declared.
        folded: The matrices that are in their folded form: see `core.matrices`.
        units: For some order parameters and `FREE_ENERGY`, the unit in which they are measured
            here. `None` stands for one that differs from point to point, and is among `params`.
        width: The size of the largest array in one evaluation, which sets how many run together.
    """

    model: Model
    evaluate: Evaluate
    lower: Mapping[str, Callable[[Values, Values], Any]]
    upper: Mapping[str, Callable[[Values, Values], Any]]
    start: Mapping[str, Callable[[Values, Values], Any]]
    is_valid: Callable[[Values], Array]
    observables: Mapping[str, tuple[int, ...]]
    has_free_energy: bool
    diagonalises: bool
    has_quadrature: bool
    averages: QuadratureSpec
    width: int
    _constants: Values
    _closed: Mapping[str, jax.ShapeDtypeStruct]
    _evaluate_lean: Evaluate
    _reading: object = None
    folded: tuple[str, ...] = ()
    units: Mapping[str, float | None] = field(default_factory=dict)
    _ends_move_with_units: bool = False
    _is_dense: bool = False
    _unfolded: "Problem | None" = None
    _kernels: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @cached_property
    def variables(self) -> Mapping[str, Variable]:
        """The declarations of the working variables, outermost first, and `Extr` ones last."""
        return dict(sorted(self.model.variables.items(), key=lambda item: not item[1].sense))

    def per_scalar(self, value: Callable[[str, Variable], Any]) -> np.ndarray:
        """`value(name, declaration)` of each variable, spread over its scalar unknowns."""
        parts = (np.broadcast_to(value(n, v), v.scalar_dims) for n, v in self.variables.items())
        return np.concatenate([part.ravel() for part in parts])

    @cached_property
    def sense(self) -> np.ndarray:
        """For each scalar unknown, +1 if f is minimised over it, -1 if maximised, and else 0."""
        return self.per_scalar(lambda _, variable: float(variable.sense))

    @property
    def outer_sense(self) -> float:
        """+1 if the lowest f is the best, as it is with no `Min` or `Max`, and else -1."""
        return self.sense[0] or 1.0

    @property
    def is_plain_extremum(self) -> bool:
        """Whether f has one sense throughout, so that any value of it bounds the equilibrium's."""
        return bool((self.sense == self.outer_sense).all())

    @property
    def is_equations(self) -> bool:
        """Whether the unknowns solve self-consistent equations."""
        return self.model._is_equations

    @property
    def is_ranked(self) -> bool:
        """Whether f may decide among several states."""
        return self.has_free_energy if self.is_equations else bool(self.sense.any())

    @cached_property
    def matrices(self) -> dict[str, MatrixDomain]:
        """The domain of each variable that is a matrix."""
        domains = ((name, v.matrices) for name, v in self.variables.items())
        return {name: replace(d, is_folded=name in self.folded) for name, d in domains if d}

    @cached_property
    def factorised(self) -> dict[str, MatrixDomain]:
        """Those whose scalars are pivots and factors."""
        return {name: domain for name, domain in self.matrices.items() if domain.is_factorised}

    def folding(self, names: tuple[str, ...]) -> "Problem":
        """The problem with these matrices folded, and no others."""
        plain = self._unfolded or self
        build = lambda: replace(plain, folded=names, _unfolded=plain)
        return plain.cached(("folded", names), build) if names else plain

    @property
    def size(self) -> int:
        """The number of scalar unknowns."""
        return len(self.sense)

    @property
    def results(self) -> tuple[str, ...]:
        """The names that a solution shows beside the controls."""
        shown = (name for name in self.observables if name != ASYMMETRY)
        if not self.model.reparametrization:
            return (*self.model.variables, *shown)
        return tuple(n for n in shown if n not in self.model.controls and n[0] != "_")

    @property
    def state(self) -> tuple[str, ...]:
        """The results that `initial=` and `.error` speak of."""
        change = self.model.reparametrization
        return change.state if change else tuple(self.model.variables)

    @property
    def has_derived_state(self) -> bool:
        """Whether `state` is computed from the scalar unknowns, which may be far less sharp."""
        return bool(self.model.reparametrization or self.factorised)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The results, and the observables that are shown in other ways."""
        change = self.model.reparametrization
        special = (*(change.hidden if change else ()), self.own_error)
        hidden = (name for name in self.observables if name in special)
        return tuple(dict.fromkeys((*self.results, *hidden)))

    @property
    def own_error(self) -> str | None:
        """The observable with an error that only the model knows, if it has one."""
        change = self.model.reparametrization
        return ASYMMETRY if ASYMMETRY in self.observables else change and change.error

    @cached_property
    def regular_ends(self) -> np.ndarray:
        """For each scalar unknown, whether the model has declared its ends to be regular."""
        change = self.model.reparametrization
        return self.per_scalar(lambda name, _: bool(change and name in change.regular_ends))

    @property
    def resolution(self) -> float:
        """A step in v that the model has declared to be rounding."""
        return change.resolution if (change := self.model.reparametrization) else 0.0

    @cached_property
    def dims(self) -> dict[str, tuple[int, ...]]:
        """The shape of each variable, observable and control at one point."""
        variables = {name: variable.dims for name, variable in self.variables.items()}
        controls = {name: control.dims for name, control in self.model.controls.items()}
        return variables | dict(self.observables) | controls

    @cached_property
    def has_moving_ends(self) -> bool:
        """Whether an end of a domain depends on anything, as those of a matrix's pivots do."""
        ends = (end for v in self.variables.values() if not v.matrix for end in (v.lower, v.upper))
        moves = any(callable(end) or isinstance(end, Tracer) for end in ends)
        return moves or bool(self.factorised) or self._ends_move_with_units

    @cached_property
    def is_matrix_free(self) -> bool:
        """Whether the unknowns are so many that Krylov methods take the place of a dense matrix."""
        most = MOST_DENSE_EQUATIONS if self.is_equations else MOST_DENSE
        is_plain = (
            self.is_equations or self.is_plain_extremum
        ) and not self.model.reparametrization
        ends = (end for v in self.variables.values() for end in (v.lower, v.upper))
        is_chained = any(name in self.variables for end in ends for name in arguments(end))
        return self.size > most and is_plain and not (self.matrices or is_chained or self._is_dense)

    @property
    def dense(self) -> "Problem":
        """The same, with a dense matrix however large that is."""
        width = max(self.width, self.size**2 // 4)
        return self.cached("dense", lambda: replace(self, _is_dense=True, width=width))

    @property
    def is_formula(self) -> bool:
        """Whether an evaluation costs less than a Newton step."""
        return not self.averages.present and self.width <= FORMULA_WIDTH

    def unit(self, name: str, params: Values) -> Any:
        """That of an order parameter or of `FREE_ENERGY`."""
        return self.units.get(name, 1.0) or params[unit_key(name)]

    def in_given_units(self, values: Values, params: Values) -> Values:
        """Some results in the model's own units. They may have the points along a first axis."""
        return values | {
            n: (values[n].T * self.unit(n, params)).T for n in values.keys() & self.units
        }

    def shown(self, f: Any, outputs: Values, params: Values) -> Values:
        """The results, and under `FREE_ENERGY` what a solution shows as that."""
        change = self.model.reparametrization
        f = outputs[change.free_energy] if change and change.free_energy else f
        f = f if self.has_free_energy else f + np.nan
        results = {name: outputs[name] for name in self.results} | {FREE_ENERGY: f}
        return self.in_given_units(results, params)

    def entries(self, x: Values) -> Array:
        """Values of the variables in one vector, with each entry of a matrix once."""
        parts = (
            variable.matrices.entries(x[name]) if variable.matrices else jnp.ravel(x[name])
            for name, variable in self.variables.items()
        )
        return jnp.concatenate(list(parts))

    def from_entries(self, entries: Array) -> Values:
        """The inverse of `entries`."""
        x, first = {}, 0
        for name, variable in self.variables.items():
            part = entries[first : (first := first + math.prod(variable.scalar_dims))]
            matrices = variable.matrices
            x[name] = matrices.symmetric(part) if matrices else part.reshape(variable.dims)
        return x

    def tolerance(self, options: Options) -> float:
        """The relative accuracy that counts as converged."""
        return options.tolerance or (SAMPLED_TOLERANCE if self.averages.sampled else TOLERANCE)

    @cached_property
    def constants(self) -> Values:
        """The model's own numbers. A kernel that takes them in `params` serves any others too."""
        with eval_context(), on_host():
            return jax.device_put(jax.device_get(self._constants))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """A hash of the model with its derivative rules, and of its own numbers."""

        def total(values: Values, quadrature: QuadratureLevel, constants: Values) -> PyTree:
            given = values | constants
            found = self.evaluate(values, given, quadrature)
            parts = self.lower, self.upper, self.start
            ends = [end(values, given) for part in parts for end in part.values()]
            return sum(map(jnp.sum, jax.tree.leaves(found))), (found, ends, self.is_valid(given))

        values = shapes_of({**self.variables, **self.model.controls})
        examples = values, CHEAPEST, {**self._closed, **self._constants}
        try:
            with warnings.catch_warnings(action="ignore"), rereading(object()):
                lowered = lower(jax.grad(total, has_aux=True), examples)
        except (TypeError, ValueError, NotImplementedError):  # a control may have no derivative
            lowered = lower(total, examples)
        numbers = b"".join(np.asarray(value).tobytes() for value in self._constants.values())
        return Fingerprint(hashlib.sha256(lowered.digest + numbers).digest(), lowered.is_complete)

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
        build = lambda: Kernel(self.bind(function, *static), optimization)
        return self.cached((function, *static, full), build)

    def bind(self, function: Callable[..., _Built], *static: Hashable) -> Callable[..., _Built]:
        """`function(self, *static, ...)`, to be traced with this problem's derivative rules."""

        def bound(*arguments: object) -> _Built:
            with rereading(self._reading):
                return function(self, *static, *arguments)

        return bound

    def cached(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        """`build()`, kept for as long as the model lives."""
        if key not in self._kernels:
            self._kernels.setdefault(key, build())
        return self._kernels[key]


def unit_key(name: str) -> str:
    """The name of a unit among the controls."""
    return f"the unit of {name}"


def nesting(sense: np.ndarray) -> list[int]:
    """The first scalar of each run of one sense. Such a run is one joint extremum."""
    return np.flatnonzero(np.diff(sense, prepend=np.inf)).tolist()


def extrema(sense: np.ndarray) -> list[int]:
    """`nesting`, without the `Extr` variables or the unknowns of equations."""
    return nesting(sense[sense != 0])


def value_of(bound: Bound | None, values: Values) -> Any:
    """A bound, a start or a validity rule, evaluated on the names that it asks for."""
    return bound(**{n: values[n] for n in arguments(bound)}) if callable(bound) else bound


def shapes_of(declared: Mapping[str, Variable | Control]) -> Values:
    """Stand-ins for the values at one point."""
    return {n: jax.ShapeDtypeStruct(d.dims, np.float64) for n, d in declared.items()}
