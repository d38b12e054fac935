"""Complex unknowns and observables, which the solver knows as two real ones: g.real and g.imag."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import update_wrapper
from typing import Any

import jax.numpy as jnp
from jax import lax

from statmech_jax.core.domains import Unknown, Variable
from statmech_jax.core.names import respelt

_REAL, _IMAG = ".real", ".imag"


def parts(name: str) -> tuple[str, str]:
    """The names of the real and the imaginary part."""
    return name + _REAL, name + _IMAG


def wholes(names: Iterable[str]) -> list[str]:
    """The complex values whose parts are among these names."""
    names = list(names)
    stems = (name.removesuffix(_REAL) for name in names if name.endswith(_REAL))
    return [stem for stem in stems if stem + _IMAG in names]


def with_wholes(
    values: Mapping[str, Any], join: Callable[[Any, Any], Any] | None = None
) -> dict[str, Any]:
    """`values`, and each complex value whose parts they hold."""
    join = join or (lambda real, imag: real + 1j * imag)
    return {**values, **{n: join(*(values[p] for p in parts(n))) for n in wholes(values)}}


def in_parts(values: Mapping[Any, Any], always: Collection[str] = ()) -> dict[Any, Any]:
    """`values`, with the parts in place of each that is complex, or is named."""
    found = {}
    for name, value in values.items():
        if isinstance(name, str) and value is not None and (name in always or _is_complex(value)):
            whole = value if hasattr(value, "imag") else jnp.asarray(value)
            found |= dict(zip(parts(name), (whole.real, whole.imag), strict=True))
        else:
            found[name] = value
    return found


def _is_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_complex, value))
    return isinstance(value, complex) or getattr(getattr(value, "dtype", None), "kind", "") == "c"


def as_real(
    function: Callable[..., Any], variables: Mapping[str, Variable]
) -> tuple[Callable[..., Any], dict[str, Variable]]:
    """Equations and their unknowns, with each complex one replaced by its parts."""
    real: dict[str, Variable] = {}
    for name, variable in variables.items():
        if isinstance(variable, Unknown) and variable.parts:
            real |= dict(zip(parts(name), variable.parts, strict=True))
        else:
            real[name] = variable
    names = tuple(name for name in variables if name not in real)
    return _InParts(function, names) if names else function, real


class _InParts:
    """Equations that take and return parts. Given the complex values, they are the user's own."""

    def __init__(self, function: Callable[..., Any], names: tuple[str, ...]) -> None:
        update_wrapper(self, function, updated=())
        self.function, self.names = function, names

    def __call__(self, /, *args: Any, **values: Any) -> Any:
        if parts(self.names[0])[0] not in values:
            return self.function(*args, **values)
        for name in self.names:
            values[name] = lax.complex(*(jnp.asarray(values.pop(p), float) for p in parts(name)))
        new = self.function(**values)
        return in_parts(respelt(new, self.names), self.names) if isinstance(new, Mapping) else new
