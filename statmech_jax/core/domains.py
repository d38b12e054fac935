"""Declarations of order parameters and controls."""

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

Bound = ArrayLike | Callable[..., Any]


def arguments(value: Any) -> tuple[str, ...]:
    """The names that a bound, a start or a validity rule depends on."""
    return tuple(inspect.signature(value).parameters) if callable(value) else ()


@dataclass(frozen=True, eq=False)
class _Range:
    lower: Bound = -math.inf
    upper: Bound = math.inf
    _: KW_ONLY
    shape: tuple[int, ...] | int = ()

    @property
    def dims(self) -> tuple[int, ...]:
        """`shape` as a tuple."""
        return tuple(np.atleast_1d(self.shape).tolist())

    def __post_init__(self) -> None:
        kind = type(self).__name__
        if not all(isinstance(n, int) and n > 0 for n in self.dims):
            raise ValueError(f"{kind}: shape = {self.shape!r} must hold positive integers.")
        lower, upper = self._constant("lower"), self._constant("upper")
        if lower is not None and upper is not None and np.any(self._is_empty(lower, upper)):
            raise ValueError(f"{kind}: lower = {self.lower} must be below upper = {self.upper}.")

    def _is_empty(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return lower > upper

    def _constant(self, field: str) -> np.ndarray | None:
        """A field's checked value, if it is known now."""
        value = getattr(self, field)
        if callable(value) or isinstance(value, Tracer):
            return None
        array = np.asarray(value)
        where = f"{type(self).__name__}: {field} = {value!r}"
        if array.dtype.kind not in "fiu" or np.isnan(array).any():
            raise TypeError(f"{where} must be a real number or a function that returns one.")
        try:
            return np.broadcast_to(array, self.dims)
        except ValueError:
            raise ValueError(f"{where} does not broadcast to shape = {self.dims}.") from None


@dataclass(frozen=True, eq=False)
class Variable(_Range):
    """An order parameter. `sense` is +1 where f is minimised and -1 where it is maximised."""

    sense: ClassVar[int]
    _: KW_ONLY
    start: Bound | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        start = None if self.start is None else self._constant("start")
        if start is None:
            return
        lower, upper = self._constant("lower"), self._constant("upper")
        if (lower is not None and np.any(start < lower)) or (
            upper is not None and np.any(start > upper)
        ):
            raise ValueError(
                f"{type(self).__name__}: start = {self.start} is outside its range "
                f"[{self.lower}, {self.upper}]."
            )

    def _is_empty(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return lower >= upper


class Min(Variable):
    """An order parameter over which the free energy is minimised.

    Args:
        lower: The lower end of its domain: a number, or a function whose argument names are
            controls or earlier order parameters.
        upper: The upper end, likewise.
        shape: Makes it an array.
        start: Where the first start of the search lies, likewise a number or a function.
    """

    sense = 1


class Max(Variable):
    """An order parameter over which the free energy is maximised. The arguments are `Min`'s."""

    sense = -1


@dataclass(frozen=True, eq=False)
class Control(_Range):
    """The valid closed range of a control.

    Args:
        lower: A number, or a function whose argument names are other controls.
        upper: Likewise.
        shape: Makes the control an array; its last axes then do not count as points.
        reason: Why the range is what it is, for the error message.
    """

    _: KW_ONLY
    reason: str = ""
