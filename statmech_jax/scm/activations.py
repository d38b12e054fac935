"""Activations by name or as functions, and the models that are built on one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from statmech_jax.core.model import Model
from statmech_jax.core.names import suggest
from statmech_jax.scm import kernels
from statmech_jax.scm.kernels import Kernel

ActivationLike = str | Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Activation:
    """An activation's kernel, as a function of its parameters.

    Attributes:
        kernel: `kernel(**parameters)`.
        parameters: Their defaults, or `inspect.Parameter.empty`.
    """

    kernel: Callable[..., Kernel]
    parameters: Mapping[str, Any] = field(default_factory=dict)


_CLOSED_FORMS = {
    "relu": Activation(kernels.relu),
    "leaky_relu": Activation(kernels.leaky_relu, {"leak": 0.01}),
    "erf": Activation(kernels.erf),
    "gelu": Activation(kernels.gelu),
}


def resolve(activation: ActivationLike) -> Activation:
    """The `Activation` that a name or a function stands for."""
    if activation not in _CLOSED_FORMS:
        raise ValueError(
            f"There is no activation {activation!r}. {suggest(activation, _CLOSED_FORMS)}"
        )
    return _CLOSED_FORMS[activation]


def model_for(build: Callable[[Activation], Model], activation: ActivationLike) -> Model:
    """`build(activation)`, made once so that it compiles once."""
    return _built(build, resolve(activation))


@lru_cache(maxsize=64)
def _built(build: Callable[[Activation], Model], activation: Activation) -> Model:
    return build(activation)


class WithKernel:
    """`function(kernel, ...)` as a function that takes the activation's parameters instead."""

    def __init__(
        self, function: Callable[..., Any], activation: Activation, like: Any = None
    ) -> None:
        self.function, self.activation = function, activation
        self.__name__, self.__doc__ = (like or function).__name__, (like or function).__doc__
        only = inspect.Parameter.KEYWORD_ONLY
        own = [inspect.Parameter(n, only) for n in inspect.signature(function).parameters][1:]
        added = [inspect.Parameter(n, only, default=v) for n, v in activation.parameters.items()]
        self.__signature__ = inspect.Signature(own + added)

    def __call__(self, **values: Any) -> Any:
        bound = self.__signature__.bind(**values)
        bound.apply_defaults()
        values = dict(bound.arguments)
        parameters = {name: values.pop(name) for name in self.activation.parameters}
        return self.function(self.activation.kernel(**parameters), **values)
