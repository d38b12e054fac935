"""The answer of a solve."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import singledispatch
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from statmech_jax._jax.devices import on_host, to_host
from statmech_jax.core.complex_parts import parts, wholes, with_wholes
from statmech_jax.core.labels import Labels
from statmech_jax.core.names import by_name, spelt, suggest

if TYPE_CHECKING:
    import xarray


class Status(IntEnum):
    """What is known about one point. The first three count as converged."""

    OK = 0
    """An interior state."""
    BOUNDARY = 1
    """A state at an end of a domain."""
    CRITICAL = 2
    """A curvature is zero within rounding: see `.error`. Derivatives that diverge are NaN."""
    INEXACT = 3
    """Quadrature or rounding exceeds the tolerance: see `.error`."""
    FAILED = 4
    """No admissible state was found. Values are NaN."""
    INVALID = 5
    """The controls are out of range, or NaN. Values are NaN."""
    AMBIGUOUS = 6
    """A state that may not be the equilibrium: the search has not settled, or it is contested."""
    UNBOUNDED = 7
    """f improves without limit toward an end, and is infinite. Other values are their limits."""


def has_state(status: Any) -> Any:
    """Where a status comes with finite f, and with derivatives."""
    return (status < int(Status.FAILED)) | (status == int(Status.AMBIGUOUS))


def has_values(status: Any) -> Any:
    """Where it comes with values, which may be limits."""
    return has_state(status) | (status == int(Status.UNBOUNDED))


class ConvergenceWarning(UserWarning):
    """Some results did not reach their stated accuracy."""


@singledispatch
def draw(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `.plot()` calls. `statmech_jax.plot` registers the pictures."""
    raise TypeError(f"There is no picture of a {type(subject).__name__}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """States over a grid of controls, as a pytree.

    `sol[name]` is an order parameter, an observable or a control. It has the broadcast shape of
    the controls, followed by its own shape if it is an array. The parts of a complex `g` are also
    there, as `"g.real"` and `"g.imag"`.

    Attributes:
        free_energy: f at each point.
        status: A `Status` for each point, as integers.
        error: The largest estimated absolute error of the order parameters at each point.
    """

    free_energy: Array
    status: Array
    error: Array
    _values: dict[str, Any]
    _results: tuple[str, ...] = field(metadata={"static": True})
    _controls: tuple[str, ...] = field(metadata={"static": True})
    _labels: Labels | None = field(default=None, kw_only=True, metadata={"static": True})
    _places: Any = field(default=None, kw_only=True)
    _errors: dict[str, Any] | None = field(default=None, kw_only=True)

    @property
    def errors(self) -> dict[str, Array]:
        """The estimated absolute error of each order parameter, in its shape."""
        errors = {n: _as_jax(e) for n, e in (self._errors or {}).items()}
        return by_name(with_wholes(errors, jax.numpy.hypot))

    @property
    def converged(self) -> Array:
        """Where the status is `OK`, `BOUNDARY` or `CRITICAL`."""
        with on_host():
            return self.status <= int(Status.CRITICAL)

    def keys(self) -> tuple[str, ...]:
        """The names of the order parameters, the observables and the controls."""
        return (*self._results, *wholes(self._results), *self._controls)

    def __contains__(self, name: object) -> bool:
        return spelt(name, self.keys()) in self.keys()

    def __getitem__(self, name: str) -> Array:
        if name in ("free_energy", "status", "error"):
            return getattr(self, name)
        if (name := spelt(name, self._values)) not in self._values:
            if name in self:
                return jax.lax.complex(*(self[part] for part in parts(name)))
            raise KeyError(f"The solution has no {name!r}. {suggest(name, self.keys())}")
        value, shape = _as_jax(self._values[name]), self.status.shape
        if value.shape[: len(shape)] == shape:
            return value
        # An array-valued control that all points share is stored once.
        return jax.numpy.broadcast_to(value, shape + value.shape[len(shape) :])

    def plot(self, /, *args: Any, **kwargs: Any) -> Any:
        """Draw the solution: see `sm.plot`."""
        return draw(self, *args, **kwargs)

    def to_xarray(self) -> "xarray.Dataset":
        """The solution as a Dataset, with the dimensions and coordinates of labelled controls.

        Any other axis is named after a control that varies along it alone.
        """
        from statmech_jax.core.dataset import as_dataset

        results, controls = (
            {name: np.asarray(self[name]) for name in names}
            for names in ((*self._results, "free_energy", "status", "error"), self._controls)
        )
        dataset = as_dataset(
            with_wholes(results), controls, self.status.ndim, self._labels, self._places
        )
        dataset["status"].attrs.update(
            flag_values=[int(s) for s in Status], flag_meanings=" ".join(s.name for s in Status)
        )
        return dataset

    def __repr__(self) -> str:
        if not isinstance(self.status, Array | np.ndarray) or isinstance(self.status, Tracer):
            return f"Solution({', '.join(self.keys())})"
        status = np.asarray(self.status)
        counts = ", ".join(f"{n} {s.name}" for s in Status if (n := int((status == s).sum())))
        head = (
            f"shape {status.shape}: {counts or 'empty'}"
            if status.ndim
            else Status(int(status)).name
        )
        names = (*self._results, "free_energy", "error", *self._controls)
        width = max(map(len, names))
        rows = (f"  {name:<{width}}  {_summary(self[name])}" for name in names)
        return "\n".join((f"Solution, {head}", *rows))


def labelled(solution: Solution, labels: Labels) -> Solution:
    """`solution` with labels on its last axes."""
    return replace(solution, _labels=labels, _places=labels.places(solution.status.shape))


def _as_jax(value: Any) -> Array:
    """Only when it is asked for, since that costs more than a small solve."""
    return to_host(value) if isinstance(value, np.ndarray | np.generic) else value


def _summary(value: Array) -> str:
    if isinstance(value, Tracer):
        return "(traced)"
    flat = np.ravel(value)
    if flat.size and (flat == flat[0]).all():
        return f"{flat[0]:.10g}"
    formatter: Any = {"float": "{:.6g}".format}
    return np.array2string(flat, threshold=6, edgeitems=3, max_line_width=200, formatter=formatter)
