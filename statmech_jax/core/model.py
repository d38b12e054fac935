"""A free energy with its declarations."""

import copy
import inspect
import io
import pickle
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import cloudpickle
import jax

from statmech_jax.core.complex_parts import as_real
from statmech_jax.core.domains import Control, Unknown, Variable
from statmech_jax.core.names import respelt
from statmech_jax.core.options import Options, with_defaults
from statmech_jax.core.reparametrization import Reparametrization
from statmech_jax.core.signature import check_dependencies, parameters_of, unwrapped

TIME = "t"  # the argument through which rates of change may depend on time


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A free energy, equations or rates of change, with their declarations.

    `sm.model`, `sm.equations` and `sm.dynamics` make one. Calling a model calls its function, so
    that one model can build on another.

    Attributes:
        name: The function's name.
        variables: The order parameters' declarations, outermost first.
        controls: The controls' declarations.
        defaults: The values of the controls that may be left out.
        reads: What `sm.extend.reads_only` has declared.
        gives_rates: Whether `sm.dynamics` made it.
    """

    function: Callable[..., Any]
    name: str
    variables: Mapping[str, Variable]
    controls: Mapping[str, Control]
    defaults: Mapping[str, Any]
    valid: Callable[..., Any] | None
    options: Options
    reparametrization: Reparametrization | None = None
    reads: tuple[Callable[..., Any], ...] | None = None
    gives_rates: bool = False
    # Traces and compiled kernels live here so that they are freed with the model.
    _cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", unwrapped(self.function).__doc__)

    @property
    def _is_equations(self) -> bool:
        return any(isinstance(variable, Unknown) for variable in self.variables.values())

    @property
    def _depends_on_time(self) -> bool:
        return self.gives_rates and TIME in self.controls

    def __call__(self, /, *args: Any, **values: Any) -> Any:
        formula = self.reparametrization and self.reparametrization.formula
        return (formula or self.function)(*args, **values)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}}

    def __reduce__(self) -> tuple[Any, ...]:
        # `pickle` stores a function by its name, which here is the model's, and no lambda at all.
        file = io.BytesIO()
        _FunctionsByValue(file).dump(self)
        return pickle.loads, (file.getvalue(),)

    def __copy__(self) -> "Model":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "Model":
        memo[id(self)] = twin = object.__new__(Model)
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __repr__(self) -> str:
        nesting = " ".join(f"{type(v).__name__.lower()}_{n}" for n, v in self.variables.items())
        state = ", ".join(self.reparametrization.state) if self.reparametrization else nesting
        controls = (f"{n}={self.defaults[n]}" if n in self.defaults else n for n in self.controls)
        return f"<Model {self.name}: {state}; controls {', '.join(controls) or 'none'}>"


class _FunctionsByValue(cloudpickle.Pickler):
    """Leaves classes to `pickle`. Loaded by value, one would overwrite the class that is in use."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is jax.Array:  # a common annotation, whose own name leads nowhere
            return pkgutil.resolve_name, ("jax:Array",)
        is_named = isinstance(obj, type) and obj.__module__ != "builtins"
        return NotImplemented if is_named else super().reducer_override(obj)


# cloudpickle needs no such help, and sends classes to other processes too.
_reducers: Any = cloudpickle.Pickler.dispatch_table
_reducers[Model] = lambda model: (object.__new__, (Model,), model.__getstate__())


def model(
    *,
    valid: Callable[..., Any] | None = None,
    options: Options | None = None,
    **declared: Variable | Control,
) -> Callable[[Callable[..., Any]], Model]:
    """Turn a pure function into a `Model`.

    The function is called by keyword for one point, and returns `f` or
    `(f, {"observable": value})`. Its arguments that are not order parameters are controls.

    Args:
        valid: A function of controls that is true where they are valid, for what ranges cannot
            say. Its docstring goes into the error message.
        options: The model's default options.
        **declared: A `Min`, `Max` or `Extr` for each order parameter, outermost first, and a
            `Control` for each control that has a range or a shape.

    Examples:
        >>> import statmech_jax as sm
        >>> @sm.model(m=sm.Min(-1, 1), T=sm.Control(0))
        ... def magnet(m, T, h=0.0):
        ...     return m**2 / 2 - T * sm.special.log2cosh((m + h) / T)
        >>> magnet
        <Model magnet: min_m; controls T, h=0.0>
    """
    for name, declaration in declared.items():
        if isinstance(declaration, Unknown):
            raise TypeError(
                f"{name} is Unknown, which belongs to @sm.equations. In a free energy, write "
                f"{name}=sm.Extr(...)."
            )
    return partial(_build, declared, valid, options, "m=sm.Min(-1, 1)")


def equations(
    *,
    valid: Callable[..., Any] | None = None,
    options: Options | None = None,
    **declared: Unknown | Control,
) -> Callable[[Callable[..., Any]], Model]:
    """Turn self-consistent equations into a `Model`.

    The function is called by keyword for one point, and returns a dict with the new value of each
    unknown. Further keys are observables, and `"free_energy"` ranks the fixed points. A fixed point
    is stable if the damped iteration returns to it: every eigenvalue of the Jacobian has a real
    part below 1.

    Args:
        valid: As in `sm.model`.
        options: The model's default options.
        **declared: An `Unknown` for each unknown, and a `Control` for each control that has a
            range or a shape.

    Examples:
        >>> import statmech_jax as sm
        >>> import jax.numpy as jnp
        >>> @sm.equations(m=sm.Unknown(0, 1))
        ... def magnet(m, T):
        ...     return {"m": jnp.tanh(m / T)}
        >>> round(float(sm.solve(magnet, T=0.5)["m"]), 6)
        0.957504
    """
    for name, declaration in declared.items():
        if isinstance(declaration, Variable) and not isinstance(declaration, Unknown):
            raise TypeError(
                f"{name} is {type(declaration).__name__}, which belongs to @sm.model. In "
                f"equations and dynamics, write {name}=sm.Unknown(...)."
            )
    return partial(_build, declared, valid, options, "m=sm.Unknown(0, 1)")


def dynamics(
    *,
    valid: Callable[..., Any] | None = None,
    options: Options | None = None,
    **declared: Unknown | Control,
) -> Callable[[Callable[..., Any]], Model]:
    """Turn rates of change into a `Model`, whose paths `sm.evolve` gives.

    The function is called by keyword for one point, and returns a dict with the rate of each
    unknown. Further keys are observables, as in `sm.equations`. For every other verb the states are
    the fixed points, and one is stable if all eigenvalues of the Jacobian have negative real parts.
    A function with an argument `t` depends on time, and serves `sm.evolve` alone.

    Args:
        valid: As in `sm.model`.
        options: The model's default options.
        **declared: An `Unknown` for each unknown, and a `Control` for each control that has a
            range or a shape.

    Examples:
        >>> import statmech_jax as sm
        >>> @sm.dynamics(x=sm.Unknown(0))
        ... def growth(x, r):
        ...     return {"x": x * (r - x)}
        >>> round(float(sm.solve(growth, r=2)["x"]), 6)
        2.0
    """
    decorate = equations(valid=valid, options=options, **declared)
    return lambda function: replace(decorate(function), gives_rates=True)


def _build(
    declared: Mapping[str, Variable | Control],
    valid: Callable[..., Any] | None,
    options: Options | None,
    example: str,
    function: Callable[..., Any],
) -> Model:
    name = getattr(unwrapped(function), "__name__", "model")
    spelling = respelt(declared, inspect.signature(function).parameters)
    parameters = parameters_of(function, name, spelling)
    variables = {n: d for n, d in spelling.items() if isinstance(d, Variable)}
    if not variables:
        raise TypeError(f"{name} has no order parameter: declare one, as in {example}.")
    ranges = {n: d for n, d in spelling.items() if isinstance(d, Control)}
    controls = {n: ranges.get(n, Control()) for n in parameters if n not in variables}
    check_dependencies(variables, controls, valid)
    defaults = {n: parameters[n] for n in controls if parameters[n] is not inspect.Parameter.empty}
    settings = with_defaults(options, Options())
    function, variables = as_real(function, variables)
    return Model(function, name, variables, controls, defaults, valid, settings)


def require_model(value: Any) -> None:
    """Refuse anything but a `Model`, with the likely way out."""
    if not isinstance(value, Model):
        raise TypeError(
            f"model = {value!r} is not a Model. Decorate a free energy with @sm.model(...), "
            "or call a built-in one, as in sm.scm.aggregated()."
        )


def require_autonomous(model: Model) -> None:
    """Refuse rates that depend on time, where fixed points are asked for."""
    if model._depends_on_time:
        raise TypeError(
            f"{model.name} takes {TIME}, so it depends on time and has no fixed points: use "
            f"sm.evolve. If {TIME} is meant as a control, rename it."
        )
