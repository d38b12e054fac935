"""Activations by name or as functions, and the models that are built on one."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax import ConvergenceWarning, Model
from statmech_jax.extend import as_float, is_traced, reads_only, snapshot, suggest
from statmech_jax.scm import kernels
from statmech_jax.scm.functions import FunctionKernel, of_one_number
from statmech_jax.scm.kernels import Kernel

ActivationLike = str | Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Activation:
    """An activation's kernel, as a function of its parameters.

    Attributes:
        kernel: `kernel(**parameters)`.
        parameters: Their defaults, or `inspect.Parameter.empty`.
        reading: For a function, what it read from outside when its kernel was tabulated.
        models: Those built on it, which are freed with it.
    """

    kernel: Callable[..., Kernel]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    reading: object = None
    models: dict[Any, Model] = field(default_factory=dict, init=False)

    @staticmethod
    def of(function: Callable[..., Any]) -> "Activation":
        """That of a JAX function."""
        kernel = FunctionKernel(function)
        return Activation(kernel, kernel.parameters, snapshot(of_one_number(function)))

    @property
    def is_current(self) -> bool:
        """Whether no value that its function reads has changed."""
        if not isinstance(self.kernel, FunctionKernel):
            return True
        now = snapshot(of_one_number(self.kernel.function))
        return now is not None and now == self.reading

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.kernel, FunctionKernel):
            return resolve, (self.kernel.function,)
        return Activation, (self.kernel, self.parameters)


_CLOSED_FORMS = {
    "relu": Activation(kernels.relu),
    "leaky_relu": Activation(kernels.leaky_relu, {"leak": 0.01}),
    "erf": Activation(kernels.erf),
    "gelu": Activation(kernels.gelu),
}
_FUNCTIONS = {"tanh": jnp.tanh, "softplus": jax.nn.softplus}
_KEPT = 32  # activations given as functions, each with its compiled models
_resolved: dict[Callable[..., Any], Activation] = {}


def resolve(activation: ActivationLike) -> Activation:
    """The `Activation` that a name or a function stands for."""
    if isinstance(activation, str):
        if activation in _CLOSED_FORMS:
            return _CLOSED_FORMS[activation]
        if activation not in _FUNCTIONS:
            advice = suggest(activation, [*_CLOSED_FORMS, *_FUNCTIONS])
            raise ValueError(
                f"There is no activation {activation!r}. {advice} Or pass a JAX function."
            )
        return _named_function(activation)
    if not callable(activation):
        raise TypeError(
            f"activation = {activation!r} must be a name, as in 'relu', or a JAX function."
        )
    try:
        known, keep = _resolved.get(activation), True
    except TypeError:  # unhashable
        known, keep = None, False
    if known and known.is_current:
        return known
    result = Activation.of(activation)
    if keep and result.reading is not None:
        _resolved[activation] = result
        if len(_resolved) > _KEPT:
            del _resolved[next(iter(_resolved))]
    return result


@cache
def _named_function(name: str) -> Activation:
    return Activation.of(_FUNCTIONS[name])


def model_for(build: Callable[[Activation], Model], activation: ActivationLike) -> Model:
    """`build(activation)`, made once so that it compiles once."""
    resolved = resolve(activation)
    if build not in resolved.models:
        kernel = resolved.kernel
        functions = [of_one_number(kernel.function)] if isinstance(kernel, FunctionKernel) else []
        resolved.models[build] = reads_only(*functions)(build(resolved))
    return resolved.models[build]


def parameters_of(activation: Activation, given: Mapping[str, Any]) -> dict[str, Any]:
    """All of an activation's parameters as arrays, for a function that is not a model."""
    for name in given:
        if name not in activation.parameters:
            advice = suggest(name, activation.parameters)
            raise TypeError(f"The activation has no parameter {name!r}. {advice}")
    values = {**activation.parameters, **given}
    for name, value in values.items():
        if value is inspect.Parameter.empty:
            raise TypeError(f"The activation is missing its parameter {name!r}: pass {name}=...")
    return {name: as_float(name, value) for name, value in values.items()}


def control_names(activation: Activation, taken: Collection[str]) -> dict[str, str]:
    """The activation's parameters, by names that are not taken."""
    return {(f"activation_{n}" if n in taken else n): n for n in activation.parameters}


def vouched(what: str, value: Array, error: Array) -> Array:
    """`value`, with a warning if quadrature has not settled it. A traced one is then NaN."""
    if is_traced((value, error)):
        return jnp.where(error > 2e-8 * jnp.maximum(1, jnp.abs(value)), jnp.nan, value)
    if (np.asarray(error) > 2e-10 * np.maximum(1, np.abs(value))).any():
        warnings.warn(
            f"{what} is uncertain by {np.nanmax(error):.1e}: the activation is too sharp "
            "for the quadrature. Write a steep rise as a kink or a jump, with jnp.where.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return value


class WithKernel:
    """`function(kernel, ...)` as a function that takes the activation's parameters instead."""

    def __init__(
        self,
        function: Callable[..., Any],
        activation: Activation,
        like: Any = None,
        taken: Collection[str] = (),
    ) -> None:
        self.function, self.activation = function, activation
        self.__name__, self.__doc__ = (like or function).__name__, (like or function).__doc__
        only = inspect.Parameter.KEYWORD_ONLY
        own = [p.replace(kind=only) for p in inspect.signature(function).parameters.values()][1:]
        self.controls = control_names(activation, [p.name for p in own] + [*taken])
        defaults = activation.parameters
        added = [inspect.Parameter(c, only, default=defaults[n]) for c, n in self.controls.items()]
        self.__signature__ = inspect.Signature(own + added)

    def __call__(self, **values: Any) -> Any:
        bound = self.__signature__.bind(**values)
        bound.apply_defaults()
        values = dict(bound.arguments)
        parameters = {name: values.pop(control) for control, name in self.controls.items()}
        kernel: Any = self.activation.kernel
        if not self.activation.is_current:
            kernel = resolve(kernel.function).kernel
        return self.function(kernel(**parameters), **values)
