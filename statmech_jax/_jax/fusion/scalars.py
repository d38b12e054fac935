"""A graph of small arrays, written out as operations on single numbers."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import Primitive

from statmech_jax._jax.fusion.graph import Graph, Operation
from statmech_jax._jax.lifting import product_parameters

MOST = 8000  # operations; beyond that, arrays compile faster
LARGEST = 256  # numbers in the result of one operation, likewise

# fmt: off
_FOLDS = {
    "reduce_sum": lax.add_p, "reduce_prod": lax.mul_p, "reduce_max": lax.max_p,
    "reduce_min": lax.min_p, "reduce_and": lax.and_p, "reduce_or": lax.or_p,
}
# fmt: on


class NotScalar(Exception):
    """The graph is too large, or has an operation that cannot be written out."""


@dataclass(eq=False)
class Scalar:
    """One number: the result of a primitive, a constant `value`, or with neither, an input."""

    dtype: Any
    primitive: Any = None
    params: dict[str, Any] = field(default_factory=dict)
    operands: tuple["Scalar", ...] = ()
    value: Any = None

    @property
    def name(self) -> str:
        """The name of its primitive."""
        return self.primitive.name if self.primitive else ""


class ScalarProgram:
    """The scalars of a graph. Arrays of them have the dtype `object`.

    Attributes:
        arguments: An array for each argument.
        closed: An array for each traced value that the function closes over, with that value.
        outputs: An array for each output.
        order: The operations that the outputs need, each after its operands.

    Raises:
        NotScalar: The graph cannot be written out.
    """

    def __init__(self, graph: Graph, arguments: list[Any]) -> None:
        self._made: dict[Hashable, Scalar] = {}
        self.arguments = [_inputs(argument) for argument in arguments]
        self.closed: list[tuple[np.ndarray, Any]] = []
        self._arrays = {n: [a] for n, a in zip(graph.arguments, self.arguments, strict=True)}
        for node in graph.order:
            shapes = [variable.aval for variable in node.equation.outvars]
            if node.equation.effects or not all(_is_small(shape) for shape in shapes):
                raise NotScalar(node.name)
            operands = [self._read(*value) for value in node.inputs]
            self._arrays[node] = [np.asarray(a, object) for a in self._expand(node, operands)]
            if len(self._made) > MOST:
                raise NotScalar(f"more than {MOST} operations")
        self.outputs = [self._read(*value) for value in graph.outputs]
        operations = [scalar for scalar in self._made.values() if scalar.primitive]
        self.order = needed(operations, (s for array in self.outputs for s in array.flat), ())

    def _read(self, node: Operation, index: int) -> np.ndarray:
        if node not in self._arrays:
            value = node.known[0]
            if not _is_small(jax.typeof(value), MOST):
                raise NotScalar("a large constant")
            if isinstance(value, Tracer):
                self.closed.append((_inputs(value), value))
                self._arrays[node] = [self.closed[-1][0]]
            else:
                self._arrays[node] = [self._constants(np.asarray(value, jax.typeof(value).dtype))]
        return self._arrays[node][index]

    def _constants(self, values: np.ndarray) -> np.ndarray:
        def constant(value: Any) -> Scalar:
            key = value.dtype, value.tobytes()
            return self._made.setdefault(key, Scalar(value.dtype, value=value))

        return np.array([constant(value) for value in values.flat], object).reshape(values.shape)

    def _apply(self, primitive: Any, params: Any, dtype: Any, *operands: Scalar) -> Scalar:
        first, last = operands[0], operands[-1]
        if primitive is lax.convert_element_type_p and first.dtype == dtype:
            return first
        if primitive is lax.convert_element_type_p and first.value is not None:
            if np.can_cast(first.dtype, dtype):
                return self._constants(np.asarray(first.value, dtype)).item()
        elif primitive is lax.select_n_p and first.value is not None and first.dtype == bool:
            return operands[1 + int(first.value)]
        elif primitive is lax.select_n_p and len(set(operands[1:])) == 1:
            return last
        elif primitive is lax.mul_p and first.dtype == dtype and 1 in (first.value, last.value):
            return last if first.value == 1 else first
        key = (primitive, *params.items(), *operands)
        return self._made.setdefault(key, Scalar(dtype, primitive, params, operands))

    def _expand(self, node: Operation, operands: list[np.ndarray]) -> Any:
        """The outputs of one equation."""
        equation, params = node.equation, node.equation.params
        shape, dtype = equation.outvars[0].aval.shape, equation.outvars[0].aval.dtype

        def each(primitive: Any, params: Any, *arrays: Any) -> Any:
            apply = lambda *scalars: self._apply(primitive, params, dtype, *scalars)
            return np.frompyfunc(apply, len(arrays), 1)(*arrays)

        def fold(primitive: Any, array: np.ndarray, axes: Any) -> Any:
            params = product_parameters() if primitive is lax.mul_p else {}
            rows = np.moveaxis(array, axes, range(len(axes))).reshape(-1, *shape)
            return reduce(lambda a, b: each(primitive, params, a, b), rows)

        if node.name in _MOVES:
            moved = _MOVES[node.name](*operands, **params)
            return moved if equation.primitive.multiple_results else [moved]
        if node.name in _FOLDS:
            return [fold(_FOLDS[node.name], operands[0], params["axes"])]
        if node.name == "iota":
            return [self._constants(np.indices(shape, dtype)[params["dimension"]])]
        is_plain = dtype.kind != "b" and all(a.flat[0].dtype == dtype for a in operands)
        if node.name == "dot_general" and is_plain:
            pairs = _paired(*operands, *params["dimension_numbers"])
            return [fold(lax.add_p, each(lax.mul_p, product_parameters(), *pairs), (0,))]
        dtypes = tuple(array.flat[0].dtype for array in operands)
        if _is_elementwise(equation.primitive, tuple(params.items()), dtypes):
            return [each(equation.primitive, params, *operands)]
        raise NotScalar(node.name)


def needed(order: list[Scalar], targets: Iterable[Scalar], known: Any) -> list[Scalar]:
    """The operations between `known` and `targets`, in order."""
    wanted, kept = set(targets), []
    for scalar in reversed(order):
        if scalar in wanted and scalar not in known:
            wanted.update(scalar.operands)
            kept.append(scalar)
    return kept[::-1]


def downstream(order: list[Scalar], sources: Iterable[Scalar]) -> set[Scalar]:
    """`sources`, and the operations that depend on them."""
    reached = set(sources)
    reached.update(s for s in order if any(operand in reached for operand in s.operands))
    return reached


def _is_elementwise(primitive: Primitive, params: tuple, dtypes: tuple[np.dtype, ...]) -> bool:
    """Whether an operation takes numbers and vectors alike, as only an elementwise one does.

    Asking beats a list of names, since each version of JAX brings new operations.
    """
    try:
        return not primitive.multiple_results and _keeps_shapes(primitive, params, dtypes)
    except (TypeError, ValueError, IndexError):  # it refuses one of them, or has unhashable params
        return False


@lru_cache(maxsize=1024)
def _keeps_shapes(primitive: Primitive, params: tuple, dtypes: tuple[np.dtype, ...]) -> bool:
    operands = lambda shape: (jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes)
    apply = lambda *arrays: primitive.bind(*arrays, **dict(params))
    return all(jax.eval_shape(apply, *operands(shape)).shape == shape for shape in ((), (2,)))


def _is_small(shape: Any, most: int = LARGEST) -> bool:
    real = getattr(getattr(shape, "dtype", None), "kind", "") in ("f", "i", "b")
    return real and 0 < math.prod(shape.shape) <= most


def _inputs(like: Any) -> np.ndarray:
    if not _is_small(like, MOST):
        raise NotScalar("a large input")
    scalars = [Scalar(np.dtype(like.dtype)) for _ in range(math.prod(like.shape))]
    return np.array(scalars, object).reshape(like.shape)


def _paired(left: np.ndarray, right: np.ndarray, summed: Any, batch: Any) -> list[np.ndarray]:
    """The factors of `dot_general`, which broadcast to its shape behind one axis of terms."""
    arranged = []
    for array, own_summed, own_batch in zip((left, right), summed, batch, strict=True):
        first = (*own_summed, *own_batch)
        array = np.moveaxis(array, first, range(len(first)))
        arranged.append(array.reshape(-1, *array.shape[len(own_summed) :]))
    (left, right), common = arranged, 1 + len(batch[0])
    return [
        np.expand_dims(left, tuple(range(left.ndim, left.ndim + right.ndim - common))),
        np.expand_dims(right, tuple(range(common, left.ndim))),
    ]


def _broadcast(array: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    array = array.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(array.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(array: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


def _pad(array: np.ndarray, filling: np.ndarray, padding_config: Any) -> np.ndarray:
    if any(low < 0 or high < 0 or between for low, high, between in padding_config):
        raise NotScalar("pad")
    return np.pad(array, [ends[:2] for ends in padding_config], constant_values=filling[()])


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "copy": lambda array: array,
    "pad": _pad,
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(
        range(a.ndim) if dimensions is None else dimensions
    ).reshape(new_sizes),
    "rev": lambda array, dimensions: np.flip(array, dimensions),
    "slice": _slice,
    "split": lambda array, sizes, axis: np.split(array, list(accumulate(sizes))[:-1], axis),
    "squeeze": lambda array, dimensions: array.squeeze(dimensions),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "stop_gradient": lambda array: array,
    "transpose": lambda array, permutation: array.transpose(permutation),
    "unstack": lambda array, axis: list(np.moveaxis(array, axis, 0)),
}
