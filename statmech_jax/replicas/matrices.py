"""Parisi matrices, their entrywise arithmetic, and the two primitives that are formulas."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ALLOWED = (
    "A Parisi matrix takes entrywise + - * / **, q.map(fn), and rp.pairs, rp.logdet and rp.channel."
)
_UFUNCS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.power: operator.pow,
}
SERIES = 1e-5  # below it, three terms give log(1 + x)/x


class Splitting(NamedTuple):
    """Second derivatives in a split of each level, as matrices over the declared ones.

    Attributes:
        entrywise: What the curvature of entrywise functions gives.
        spectral: What `logdet` gives for a split of its own matrix.
        local: Likewise `channel`.
    """

    entrywise: Array
    spectral: Array
    local: Array


class Sources(NamedTuple):
    """Zeros, in which f has the derivatives that say whether a state is stable.

    Attributes:
        levels: The derivative in these is that of f in each level, over the level's mass.
        splitting: The derivative in these is the `Splitting` of f.
        weights: They add to the weights.
        diagonal: They add to the diagonal of each conjugate.
    """

    levels: Array
    splitting: Splitting
    weights: Array
    diagonal: Array


class Hierarchy(NamedTuple):
    """What the matrices of one evaluation share.

    Attributes:
        levels: A row for each of the k + 1 levels, and a column for the overlap and for each
            conjugate.
        weights: The k values of m.
        susceptibility: The limit of (1 - q_k)/T at T = 0, and else `None`.
        points: The size of a channel's grid, or 0 if a channel should only show what it is given.
    """

    levels: Array
    weights: Array
    susceptibility: Any
    points: int
    sources: Sources | None = None

    @property
    def moved_weights(self) -> Array:
        """The weights with their sources."""
        return self.weights + self.sources.weights if self.sources else self.weights


def _entrywise(operation: Callable[[Any, Any], Any], symbol: str) -> Callable[..., "Matrix"]:
    def method(self: "Matrix", other: Any) -> "Matrix":
        if isinstance(other, Matrix):
            return Matrix(self.hierarchy, lambda x: operation(self.entry(x), other.entry(x)))
        if np.ndim(other):
            refuse(f"{symbol} with an array of shape {np.shape(other)}")
        return self.map(lambda entry: operation(entry, other))

    return method


def _refusing(operation: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(operation)


def refuse(operation: str) -> NoReturn:
    """Raise the error for what a statement cannot hold."""
    raise TypeError(f"The primitives cannot express {operation}. {ALLOWED}")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A Parisi matrix, as an entrywise function of the declared ones and of the identity."""

    hierarchy: Hierarchy
    entry: Callable[[Array], Array]

    def map(self, function: Callable[[Array], Any]) -> "Matrix":
        """The matrix with `function` of each entry."""
        return Matrix(self.hierarchy, lambda x: function(self.entry(x)))

    @property
    def identity(self) -> "Matrix":
        """The identity matrix, as in `rp.logdet(q.identity - q / T)`."""
        return Matrix(self.hierarchy, lambda x: x[-1])

    __add__ = __radd__ = _entrywise(operator.add, "+")
    __mul__ = __rmul__ = _entrywise(operator.mul, "*")
    __sub__, __rsub__ = _entrywise(operator.sub, "-"), _entrywise(lambda a, b: b - a, "-")
    __truediv__ = _entrywise(operator.truediv, "/")
    __rtruediv__ = _entrywise(lambda a, b: b / a, "/")
    __rpow__, _power = _entrywise(lambda a, b: b**a, "**"), _entrywise(operator.pow, "**")
    __matmul__ = __rmatmul__ = _refusing("the matrix product @")
    __getitem__ = _refusing("indexing, q[...]")
    __iter__ = __len__ = _refusing("iteration over a matrix")
    __lt__ = __le__ = __gt__ = __ge__ = _refusing("a comparison of a matrix")
    __bool__ = __float__ = _refusing("the conversion of a matrix to a number, as by `if` or `math`")
    __array__ = _refusing("the conversion of a matrix to an array")

    def __pow__(self, power: Any) -> "Matrix":
        # A whole power has finite derivatives at 0.
        return self._power(int(power) if isinstance(power, float) and power % 1 == 0 else power)

    def __neg__(self) -> "Matrix":
        return self.map(operator.neg)

    def __pos__(self) -> "Matrix":
        return self

    def __abs__(self) -> "Matrix":
        return self.map(abs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> "Matrix":
        if ufunc not in _UFUNCS or method != "__call__":
            refuse(f"numpy.{ufunc.__name__} of a matrix")
        return _entrywise(lambda b, a: _UFUNCS[ufunc](a, b), ufunc.__name__)(self, inputs[0])

    def __repr__(self) -> str:
        return "<Parisi matrix>"

    def values(self) -> tuple[Array, Array]:
        """The entry at each level, and the diagonal's excess over the last: at T = 0, over T."""
        shared, rows = self.hierarchy, self._rows()
        levels = jax.vmap(self._scalar)(rows)
        is_overlap = np.arange(rows.shape[1]) == 0
        count = rows.shape[1] - 2
        conjugates = shared.sources.diagonal if shared.sources and count else jnp.zeros(count)
        rise = jnp.pad(conjugates, 1).at[-1].set(1)
        if shared.susceptibility is None:
            return levels, self._scalar(jnp.where(is_overlap, 1, rows[-1] + rise)) - levels[-1]
        rise = jnp.where(is_overlap, shared.susceptibility, rise)
        return levels, jax.jvp(self._scalar, (rows[-1],), (rise,))[1]

    def splitting(self, by_level: Array, by_split: Array, kind: str | None) -> Array:
        """The source's term for a primitive of this matrix, which is zero.

        Args:
            by_level: The primitive's derivative in each level of this matrix, over its mass.
            by_split: Its second derivative in a split of each.
            kind: The field of `Splitting` to which that adds.
        """
        assert self.hierarchy.sources
        source, rows = self.hierarchy.sources.splitting, self._rows()
        slope = jax.vmap(jax.grad(self._scalar))(rows)[:, :-1]
        bend = jax.vmap(jax.hessian(self._scalar))(rows)[:, :-1, :-1]
        total = jnp.einsum("iab,i,iab", source.entrywise, by_level, bend)
        total += jnp.einsum("ia,i,ia", self.hierarchy.sources.levels, by_level, slope)
        if kind:
            total += jnp.einsum("iab,i,ia,ib", getattr(source, kind), by_split, slope, slope)
        return total

    def _rows(self) -> Array:
        return jnp.pad(self.hierarchy.levels, ((0, 0), (0, 1)))

    def _scalar(self, row: Array) -> Array:
        entry = jnp.asarray(self.entry(row), float)
        if entry.ndim:
            refuse(f"a map of each entry to an array of shape {entry.shape}")
        return entry


def require_matrix(primitive: str, value: Any) -> None:
    """Refuse anything but a Parisi matrix."""
    if not isinstance(value, Matrix):
        raise TypeError(
            f"{primitive} takes a Parisi matrix, not {type(value).__name__}: an argument that is "
            "declared as rp.Overlap() or rp.Conjugate(), or an entrywise function of such."
        )


def pairs(matrix: Matrix) -> Array:
    """The sum of all entries of a matrix over the number of replicas, as that goes to 0."""
    require_matrix("pairs", matrix)
    levels, last = matrix.values()
    total = matrix.hierarchy.moved_weights @ jnp.diff(levels) + last
    if matrix.hierarchy.sources is None:
        return total
    return total + matrix.splitting(-jnp.ones_like(levels), levels, None)


def logdet(matrix: Matrix) -> Array:
    """The logarithm of the determinant over the number of replicas, as that goes to 0."""
    require_matrix("logdet", matrix)
    (levels, last), shared = matrix.values(), matrix.hierarchy
    rises = jnp.diff(levels)
    eigenvalues = last + jax.lax.cumsum(jnp.append(shared.moved_weights * rises, 0), reverse=True)
    ratio = rises / eigenvalues[1:]
    total = levels[0] / eigenvalues[0] + ratio @ _log1p_over(shared.moved_weights * ratio)
    total += jnp.log(last) if shared.susceptibility is None else jnp.where(last > 0, 0, jnp.nan)
    if shared.sources is None:
        return total
    terms = jnp.append(levels[0] / eigenvalues[0] ** 2, ratio / eigenvalues[:-1])
    return total + matrix.splitting(jnp.cumsum(terms), 1 / eigenvalues**2, "spectral")


def _log1p_over(x: Array) -> Array:
    is_small = abs(x) < SERIES
    safe = jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 - x / 2 + x**2 / 3 - x**3 / 4, jnp.log1p(safe) / safe)
