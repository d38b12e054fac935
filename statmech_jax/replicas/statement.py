"""A replicated free energy as its author has written it."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from statmech_jax import Model, Options
from statmech_jax.replicas.matrices import ALLOWED, Hierarchy, Matrix, Sources, refuse

Values = dict[str, Any]
BOUNDS = ("lower", "upper", "start")  # the parts of a declaration that may be functions


@dataclass(frozen=True, kw_only=True)
class Overlap:
    """The overlap matrix, with the diagonal 1. f is maximised over its levels and weights.

    Args:
        susceptibility: Makes it the overlap at T = 0, where the last level is 1, the weights are
            the limits of m/T, and this is that of (1 - q_EA)/T: a number, or the name of a
            variable or a control.
    """

    susceptibility: float | str | None = None

    def __post_init__(self) -> None:
        chi = self.susceptibility
        if not (chi is None or isinstance(chi, str) or (isinstance(chi, int | float) and chi >= 0)):
            raise ValueError(f"susceptibility = {chi!r} must be a name or a number of at least 0.")


@dataclass(frozen=True)
class Conjugate:
    """A matrix with the overlap's weights, whose diagonal equals its last level.

    f is minimised over its levels, which are positive and rise, inside the overlap's maximum.
    """


@dataclass(frozen=True, eq=False)
class Statement:
    """A function with its declarations.

    Attributes:
        checked: A model of the function with numbers for its matrices, which is never solved. It
            has the name, the controls with their defaults, and the order of the declarations.
        overlap: The overlap's name.
        conjugates: Those of the conjugates.
    """

    checked: Model
    overlap: str
    susceptibility: float | str | None
    conjugates: tuple[str, ...]

    @property
    def is_frozen(self) -> bool:
        """Whether it is a statement at T = 0."""
        return self.susceptibility is not None

    @property
    def variables(self) -> list[str]:
        """The names of the `Min` and `Max` variables beside the matrices."""
        return [n for n in self.checked.variables if n not in (self.overlap, *self.conjugates)]

    def options(self, **defaults: Any) -> Options:
        """The author's options, with defaults for those that are left open."""
        given = {n: value for n, value in vars(self.checked.options).items() if value is not None}
        return Options(**defaults | given)

    def require_independent_bounds(self) -> None:
        """Refuse a bound or a start that depends on a matrix."""
        for name in self.variables:
            for part in (getattr(self.checked.variables[name], part) for part in BOUNDS):
                if callable(part) and {self.overlap, *self.conjugates} & set(arguments(part)):
                    refuse(f"a bound or a start of {name} that depends on a matrix")

    def at_one_step(self) -> Model:
        """A model that is quick to trace, and reads from outside all that the statement does."""

        def function(**values: Array) -> tuple[Array, Values]:
            levels = jnp.stack([values.pop(name) for name in (self.overlap, *self.conjugates)])
            return self.evaluate(values, 0, jnp.stack([levels, levels]), levels[:1], None)

        return replace(self.checked, function=function)

    def evaluate(
        self, given: Values, points: int, levels: Array, weights: Array, sources: Sources | None
    ) -> tuple[Array, Values]:
        """f and the observables, at the variables and controls that are `given`."""
        chi = self.susceptibility
        shared = Hierarchy(levels, weights, given.get(chi, chi), points, sources)  # type: ignore
        names = enumerate((self.overlap, *self.conjugates))
        matrices = {name: Matrix(shared, lambda row, i=i: row[i]) for i, name in names}
        try:
            returned = self.checked.function(**given, **matrices)
        except (TypeError, AttributeError) as error:
            if not re.search(rf"\b{Matrix.__name__}\b|<Parisi matrix>", message := str(error)):
                raise
            if named := re.search(r"<function (\w+)|no attribute '(\w+)'|^(\w+) requires", message):
                refuse(f"{named[named.lastindex or 0]} of a matrix")
            raise TypeError(f"{self.checked.name} fails: {message} {ALLOWED}") from error
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        f, observed = returned if is_pair and isinstance(returned[1], Mapping) else (returned, {})
        for name, value in {"f": f, **observed}.items():
            if isinstance(value, Matrix):
                refuse(f"a matrix as {name}, which must be a number")
        if isinstance(f, tuple | list | Mapping | None) or jnp.ndim(f):
            raise TypeError(
                f"{self.checked.name} must return a scalar f, or (f, {{'name': value}})."
            )
        return jnp.asarray(f, float), {n: jnp.asarray(v, float) for n, v in observed.items()}


def arguments(function: Callable[..., Any]) -> list[str]:
    """The names that a bound depends on."""
    return list(inspect.signature(function).parameters)


def taking(function: Callable[..., Any], names: Any, defaults: Mapping[str, Any] = {}) -> Any:
    """A function of `**keywords`, with the signature that `sm.model` reads its names from."""
    kind, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    parameters = [inspect.Parameter(n, kind, default=defaults.get(n, empty)) for n in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore
    return function
