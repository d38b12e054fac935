"""What a model's function returns, checked and brought into one form."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.complex_parts import in_parts
from statmech_jax.core.matrices import asymmetry
from statmech_jax.core.model import Model
from statmech_jax.core.names import respelt, suggest
from statmech_jax.core.problem import ASYMMETRY, RESIDUALS, RETURNED, Values
from statmech_jax.core.signature import RESERVED


def from_model(model: Model, returned: Any, given: Values) -> tuple[Array | None, Values]:
    """f if there is one, and the observables, from what the function returned for `given`."""
    if model._is_equations:
        return _from_equations(model, returned, given)
    return _from_free_energy(model, returned)


def _from_free_energy(model: Model, returned: Any) -> tuple[Array, Values]:
    """f as a float64 scalar, and the observables as float64 arrays."""
    paired = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    f, observables = returned if paired else (returned, {})
    if f is None or isinstance(f, tuple | list | Mapping):
        advice = " For new values of unknowns, use @sm.equations." * isinstance(f, Mapping)
        raise TypeError(
            f"{model.name} must return f or (f, {{'name': observable}}), not "
            f"{type(f).__name__}.{advice}"
        )
    if jnp.ndim(f):
        raise TypeError(
            f"{model.name} returned an array of shape {jnp.shape(f)}, but f must be a scalar. "
            "Write it for one point, since solve maps it over the controls, and add up terms with "
            "jnp.sum."
        )
    _check_names(model, observables)
    observables = in_parts(observables)
    return _real(model, "f", f), {n: _real(model, n, value) for n, value in observables.items()}


def _from_equations(model: Model, returned: Any, old: Values) -> tuple[Array | None, Values]:
    """f if there is one, and the observables with `RETURNED`, `RESIDUALS` and `ASYMMETRY`."""
    what = "rate" if model.gives_rates else "new value"
    if not isinstance(returned, Mapping):
        example = ", ".join(f"{name!r}: ..." for name in model.variables)
        raise TypeError(
            f"{model.name} must return the {what} of each unknown, as {{{example}}}, not "
            f"{type(returned).__name__}."
        )
    rest, new = dict(respelt(returned, model.variables)), {}
    for name, variable in model.variables.items():
        if rest.get(name) is None:
            raise TypeError(
                f"{model.name} returns no {what} of the unknown {name!r}. It returns "
                f"{', '.join(repr(n) for n in returned if returned[n] is not None) or 'none'}."
            )
        new[name] = _real(model, name, rest.pop(name))
        if new[name].shape != variable.dims:
            raise TypeError(
                f"{model.name} returned a {'rate of' if model.gives_rates else 'new'} {name} of "
                f"shape {new[name].shape}, but {name} has shape {variable.dims}."
            )
    given = rest.pop("free_energy", None)
    f, observables = _from_free_energy(model, (0.0 if given is None else given, rest))
    observables[RETURNED] = new
    if model.gives_rates:
        observables[RESIDUALS] = {name: -rate for name, rate in new.items()}
        new = {name: old[name] + rate for name, rate in new.items()}  # a rate may be all rounding
    else:
        observables[RESIDUALS] = {name: old[name] - value for name, value in new.items()}
    if gaps := [asymmetry(new[name]) for name in new if model.variables[name].matrix]:
        observables[ASYMMETRY] = jnp.stack(gaps).max()
    return None if given is None else f, observables


def _check_names(model: Model, observables: Values) -> None:
    # Behind a reparametrization an observable may restate a working variable or a control.
    taken = RESERVED if model.reparametrization else (*RESERVED, *model.variables, *model.controls)
    for name in observables:
        if not isinstance(name, str) or name in taken:
            raise TypeError(
                f"{model.name} has an observable {name!r}: give it a name that is a string, and "
                "is not reserved or that of an order parameter or a control."
            )
    change = model.reparametrization
    for name in (*change.state, *change.hidden) if change else ():
        if name not in observables:
            raise TypeError(
                f"reparametrize names {name!r}, which is no observable of {model.name}. "
                f"{suggest(name, observables)}"
            )


def _real(model: Model, name: str, value: Any) -> Array:
    if not jnp.iscomplexobj(value := jnp.asarray(value)):
        return value.astype(np.float64)
    if model._is_equations and name in model.variables:
        advice = f"Declare it as complex, as in {name}=sm.Unknown(imag=(0, jnp.inf))."
    else:
        advice = "If its imaginary part is only rounding, take jnp.real of it."
    raise TypeError(f"{model.name} returned a complex {name}. {advice}")
