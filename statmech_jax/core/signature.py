"""The arguments of a model's function, and their match with its declarations."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np

from statmech_jax.core.domains import Control, Variable, arguments
from statmech_jax.core.names import suggest

RESERVED = ("valid", "options", "status", "error", "free_energy")


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function that gives a `functools.partial` its name and its docstring."""
    return function.func if isinstance(function, partial) else function


def parameters_of(
    function: Callable[..., Any], name: str, declared: dict[str, Any]
) -> dict[str, Any]:
    """The function's argument names with their defaults. `**kwargs` takes the declared ones."""
    found: dict[str, Any] = {}
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.VAR_KEYWORD:
            found |= {n: p.empty for n in declared if n not in found}
        elif p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY):
            raise TypeError(f"{name} is called by keyword, so {p} must be an ordinary argument.")
        else:
            found[p.name] = p.default
    for n in _bound_constants(function, found, declared):
        del found[n]
    for n in found:
        if n in RESERVED:
            raise TypeError(f"{name} has an argument {n!r}, which is a reserved name: rename it.")
    for n, declaration in declared.items():
        if not isinstance(declaration, Variable | Control):
            raise TypeError(
                f"{n} = {declaration!r} must be sm.Min(...), sm.Max(...) or sm.Control(...)."
            )
        if n not in found:
            raise TypeError(
                f"{n!r} is declared, but {name} has no such argument. {suggest(n, found)}"
            )
    return found


def check_dependencies(
    variables: dict[str, Variable], controls: dict[str, Control], valid: Any
) -> None:
    """Refuse a bound, a start or a validity rule that asks for what it cannot have."""

    def check(what: str, function: Any, known: list[str], allowed: str) -> None:
        for n in arguments(function):
            if n not in known:
                raise TypeError(
                    f"{what} depends on {n!r}, but may use only {allowed}. {suggest(n, known)}"
                )

    known = list(controls)
    check("valid=", valid, known, "controls")
    for n, control in controls.items():
        for end in (control.lower, control.upper):
            check(f"The range of {n}", end, known, "controls")
    for n, variable in variables.items():
        for part in (variable.lower, variable.upper, variable.start):
            check(f"The declaration of {n}", part, known, "controls and earlier order parameters")
        known.append(n)


def _bound_constants(
    function: Callable[..., Any], parameters: Mapping[str, Any], declared: Mapping[str, Any]
) -> set[str]:
    """Which of the keywords that a `functools.partial` has bound are no controls.

    A float is a control. So is an integer, unless the function needs it as a count. An array is a
    constant, unless the function needs one number there and it is therefore a grid.
    """
    keywords = function.keywords if isinstance(function, partial) else {}
    bound = {n: v for n, v in keywords.items() if n in parameters and n not in declared}
    is_array = lambda value: isinstance(value, np.ndarray | jax.Array)
    numbers = {
        n: v for n, v in bound.items() if isinstance(v, Real) or (is_array(v) and not v.ndim)
    }
    is_count = lambda v: isinstance(v, Integral) or (is_array(v) and v.dtype.kind in "iub")
    counts = [n for n, value in numbers.items() if is_count(value)]
    arrays = {
        n for n, v in bound.items() if n not in numbers and (is_array(v) or isinstance(v, list))
    }
    constants = {*bound.keys() - numbers.keys(), *counts}

    def works_without(constants: set[str]) -> bool:
        dims = {n: getattr(declared.get(n), "dims", ()) for n in parameters if n not in constants}
        values = {n: jax.ShapeDtypeStruct(shape, np.float64) for n, shape in dims.items()}
        try:
            f = jax.eval_shape(lambda values: function(**values), values)
        except Exception:  # if the fault is another, the first solve will show it
            return False
        return jax.tree.leaves(f)[0].shape == ()

    if arrays and not works_without(constants) and works_without(constants - arrays):
        constants -= arrays
    for name in counts:
        if works_without(constants - {name}):
            constants.remove(name)
    return constants
