"""Declarations of order parameters and controls."""

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, wraps
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from statmech_jax.core.matrices import MatrixDomain, as_matrix, asymmetry, least_eigenvalue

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

    def _is_empty(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray | np.bool_:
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
        return self._shaped(array, where)

    def _shaped(self, array: np.ndarray, where: str) -> np.ndarray:
        try:
            return np.broadcast_to(array, self.dims)
        except ValueError:
            raise ValueError(f"{where} does not broadcast to shape = {self.dims}.") from None


@dataclass(frozen=True, eq=False)
class Variable(_Range):
    """An order parameter.

    `sense` is +1 where f is minimised, -1 where it is maximised, and 0 where an equation holds.
    """

    sense: ClassVar[int]
    most_rows: ClassVar[int] = 12  # of a matrix, which then has 78 unknowns
    _: KW_ONLY
    start: Bound | None = None
    matrix: int | None = None

    def __post_init__(self) -> None:
        kind, n, most = type(self).__name__, self.matrix, self.most_rows
        if n is not None:
            if isinstance(n, bool) or not isinstance(n, Integral) or not 1 <= int(n) <= most:
                raise ValueError(f"{kind}: matrix = {n!r} must be an integer in [1, {most}].")
            if self.shape != ():
                raise ValueError(f"{kind}: matrix = {n} sets the shape: leave out shape=.")
        super().__post_init__()
        start = None if self.start is None else self._constant("start")
        if start is not None and np.any(self.is_outside(start)):
            raise ValueError(f"{kind}: start = {self.start} is outside its range {self.described}.")

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of its value."""
        return super().dims if self.matrix is None else (int(self.matrix),) * 2

    @property
    def matrices(self) -> MatrixDomain | None:
        """Its domain, if it is a matrix."""
        if self.matrix is None:
            return None
        ends = (self._constant(field) for field in ("lower", "upper"))
        exist = (end is None or bool(np.isfinite(end).all()) for end in ends)
        return MatrixDomain(int(self.matrix), *exist)

    @property
    def scalar_dims(self) -> tuple[int, ...]:
        """The shape of its independent unknowns."""
        return (self.matrices.size,) if self.matrices else self.dims

    @property
    def described(self) -> str:
        """Its range in a message. A bound that is not known yet counts as none."""
        ends = (self.lower, -math.inf), (self.upper, math.inf)
        known = (none if callable(end) or isinstance(end, Tracer) else end for end, none in ends)
        note = " of positive semidefinite differences" * bool(self.matrix)
        return "[{}, {}]".format(*(np.asarray(end).tolist() for end in known)) + note

    def is_outside(self, value: np.ndarray) -> np.ndarray | np.bool_:
        """Where `value`, which may have axes of points first, lies beyond a constant bound."""
        ends = (1, self._constant("lower")), (-1, self._constant("upper"))
        gaps = (side * (value - end) for side, end in ends if end is not None)
        if self.matrix:
            gaps = (least_eigenvalue(np.nan_to_num(gap)) for gap in gaps if not np.isinf(gap).any())
        return np.any([gap < 0 for gap in gaps], 0)

    def _is_empty(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray | np.bool_:
        if self.matrix is None:
            return lower >= upper
        if np.isfinite([lower, upper]).all():
            return least_eigenvalue(upper - lower) <= 0
        return np.diag(lower >= upper)

    def _shaped(self, array: np.ndarray, where: str) -> np.ndarray:
        if (n := self.matrix) is None:
            return super()._shaped(array, where)
        if array.ndim and (array.shape != self.dims or not np.isfinite(array).all()):
            raise ValueError(f"{where} must be a number or a finite {n} × {n} matrix.")
        if array.ndim and asymmetry(array):
            raise ValueError(f"{where} is not symmetric.")
        return np.asarray(as_matrix(array, n))


class Min(Variable):
    """An order parameter over which the free energy is minimised.

    Args:
        lower: The lower end of its domain: a number, or a function whose argument names are
            controls or earlier order parameters.
        upper: The upper end, likewise.
        shape: Makes it an array.
        start: Where the first start of the search lies, likewise a number or a function.
        matrix: Makes it a symmetric matrix Q with so many rows, up to 12. Then Q − lower and
            upper − Q are positive semidefinite, and a number stands for its multiple of the
            identity.
    """

    sense = 1


class Max(Variable):
    """An order parameter over which the free energy is maximised. The arguments are `Min`'s."""

    sense = -1


class Extr(Variable):
    """An order parameter in which the free energy is stationary. The arguments are `Min`'s.

    Any curvature will do, and its place among the declarations does not matter.
    """

    sense = 0


@dataclass(frozen=True, eq=False)
class Unknown(Variable):
    """An unknown of `sm.equations` or `sm.dynamics`.

    The other arguments are `Min`'s, but a matrix may have 16 rows.

    Args:
        imag: Makes it complex, with these two bounds on its imaginary part, as `(0, jnp.inf)` for
            the upper half-plane. `lower` and `upper` then bound its real part.
    """

    sense = 0
    most_rows = 16  # a path needs no search
    _: KW_ONLY
    imag: tuple[Bound, Bound] | None = None

    def __post_init__(self) -> None:
        if self.imag is None:
            return super().__post_init__()
        if not isinstance(self.imag, tuple | list) or len(self.imag) != 2:
            raise TypeError(f"Unknown: imag = {self.imag!r} must be two bounds, as (0, jnp.inf).")
        if self.matrix is not None:
            raise ValueError("Unknown: matrix= is real, so it excludes imag=. Use shape=.")
        self.parts  # noqa: B018, since they check themselves

    @cached_property
    def parts(self) -> tuple["Unknown", ...]:
        """Those of a complex one: the real and the imaginary."""

        def start(part: Callable[[Any], Any]) -> Bound | None:
            if callable(given := self.start):
                return wraps(given)(lambda **values: part(given(**values)))
            return None if given is None else part(given)

        if self.imag is None:
            return ()
        real = Unknown(self.lower, self.upper, shape=self.shape, start=start(np.real))
        try:
            return real, Unknown(*self.imag, shape=self.shape, start=start(np.imag))
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("Unknown:", "Unknown: in imag,")) from None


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
