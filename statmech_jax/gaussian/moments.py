"""A normal average as one operation of JAX, with one derivative rule for any dimension and order.

By Price's theorem d/dcov = ½ d²/dmean², so every derivative is a moment: a derivative in the mean
of the average of a derivative in closed-over values. The rule asks a quadrature for more moments,
and combines them. So no choice of nodes is ever differentiated, a loop may have any length in
reverse mode too, and nothing needs the root of a covariance that may be singular.

The quadrature itself is traced only when the program is lowered, once the moments and the batch are
known. Its arguments and results have their lanes last.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from statmech_jax._jax.arrays import Tree
from statmech_jax._jax.batches import count_lanes
from statmech_jax._jax.compilation import without_collections
from statmech_jax._jax.contents import contents
from statmech_jax.core.refinement import AVERAGE
from statmech_jax.gaussian.integrand import Closed, Integrand


class Wanted(NamedTuple):
    """Which moments a quadrature must give.

    Attributes:
        live: The closed-over values to differentiate in. Their entries make one vector.
        orders: For no derivative in that vector, for one, and so on: the highest order in the mean.
    """

    live: tuple[int, ...] = ()
    orders: tuple[int, ...] = (0,)


Moments = list[list[Array]]
"""Entry [n][k] has the outputs first, then n axes for the live vector, then k for the mean."""

Quadrature = Callable[[Integrand, Wanted, Array, Array, Closed, Any], tuple[Moments, Array]]
"""Of a vector mean, its covariance, the closed-over values and its own settings.

It also gives a number that has no derivative: the `finest` of `witnessed`.
"""


def average(
    quadrature: Quadrature, f: Integrand, mean: Array, cov: Array, closed: Closed, settings: Any
) -> tuple[Array, Array]:
    """The quadrature's value, with its derivatives, and its second result."""
    leaves, tree = jax.tree.flatten((mean, cov, closed, settings))
    task = _Task(quadrature, f, Wanted(), tree)
    value, finest = moments_p.bind(*(jnp.asarray(a)[..., None] for a in leaves), task=task)
    return value[:, 0], finest[0]


def by_closed(
    function: Callable[[Closed], Tree],
    wanted: Wanted,
    closed: Closed,
    part: Callable[[int, Any], Any] = lambda depth, tree: tree,
    axis: int = -1,
) -> list[Tree]:
    """A function and its derivatives in the live vector, each along a new `axis`, in one pass.

    Of each, only `part(depth of the next, derivative)` is differentiated further. The closed-over
    values may have lanes.
    """

    def up_to(depth: int, live: list[Array]) -> list[Tree]:
        if not depth:
            given = dict(zip(wanted.live, live, strict=True))
            return [function(tuple(given.get(*item) for item in enumerate(closed)))]
        last = lambda live: (part(depth, (lower := up_to(depth - 1, live))[-1]), lower)
        push = lambda along: jax.jvp(last, (live,), (along,), has_aux=True)[1:]
        ends = np.cumsum([len(value) for value in live])
        bases = np.split(np.eye(ends[-1]), ends[:-1], axis=1)
        spread = lambda e, v: jnp.broadcast_to(e[..., *[None] * (v.ndim - 1)], (len(e), *v.shape))
        slopes, lower = jax.vmap(push, 0, (axis, None))([*map(spread, bases, live)])
        return [*lower, slopes]

    return up_to(len(wanted.orders) - 1, [closed[i] for i in wanted.live])


@dataclass(frozen=True)
class _Task:
    """The parameter of the operation. Its results are the moments in order, and then `finest`."""

    quadrature: Quadrature
    f: Integrand
    wanted: Wanted
    arguments: Any

    @property
    def entries(self) -> list[tuple[int, int]]:
        return [(n, k) for n, order in enumerate(self.wanted.orders) for k in range(order + 1)]

    @property
    def kind(self) -> Hashable:
        """Tasks of one kind compute the same function, with the same derivatives."""
        return self.quadrature, contents(self.f.program), self.wanted, self.arguments

    @without_collections()
    def run(self, *leaves: Array) -> list[Array]:
        if not count_lanes(leaves) * self.f.outputs:
            return [jnp.zeros(result.shape) for result in _shapes(*leaves, task=self)]
        found = self.quadrature(self.f, self.wanted, *self.arguments.unflatten(leaves))
        return jax.tree.leaves(found)

    def __repr__(self) -> str:
        return repr(self.wanted)


def _shapes(*leaves: Any, task: _Task) -> list[ShapedArray]:
    mean, _, closed, _ = task.arguments.unflatten(leaves)
    size, lanes = sum(closed[i].shape[0] for i in task.wanted.live), count_lanes(leaves)
    shapes = [(task.f.outputs, *[size] * n, *mean.shape[:1] * k) for n, k in task.entries]
    return [ShapedArray((*shape, lanes), np.float64) for shape in (*shapes, ())]


def _batched(leaves: Sequence[Array], axes: Sequence[int | None], task: _Task) -> tuple:
    """A batch makes more lanes."""
    pairs = zip(leaves, axes, strict=True)
    split = [a[..., None, :] if axis is None else jnp.moveaxis(a, axis, -2) for a, axis in pairs]
    both = jnp.broadcast_shapes(*(a.shape[-2:] for a in split))

    def merged(a: Array) -> Array:
        a = a if a.shape[-2:] == (1, 1) else jnp.broadcast_to(a, a.shape[:-2] + both)
        return a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1])

    found = moments_p.bind(*map(merged, split), task=task)
    return [a.reshape(a.shape[:-1] + both) for a in found], [a.ndim - 1 for a in found]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], task: _Task) -> tuple:
    wanted, closed = task.wanted, task.arguments.unflatten(primals)[2]
    dmean, dcov, dclosed, _ = task.arguments.unflatten(tangents)
    is_live = lambda tangent: not isinstance(tangent, ad.Zero)
    shifts = {k: t / k for k, t in ((1, dmean), (2, dcov)) if is_live(t)}
    pushes = {i: t for i, t in enumerate(dclosed) if is_live(t)}
    orders = [order + max(shifts, default=0) for order in wanted.orders]
    if pushes:
        orders = [*map(max, [*orders, 0], [0, *wanted.orders])]
    more = replace(task, wanted=Wanted(tuple(sorted({*wanted.live, *pushes})), tuple(orders)))
    *results, finest = moments_p.bind(*primals, task=more)
    found = dict(zip(more.entries, results, strict=True))
    owner = np.repeat(more.wanted.live, [len(closed[i]) for i in more.wanted.live])

    def among(values: Any, tensor: Array, axes: range) -> Array:
        index = np.flatnonzero(np.isin(owner, list(values)))
        for axis in axes if len(index) < len(owner) else ():
            tensor = jnp.take(tensor, index, axis)
        return tensor

    def change(n: int, k: int) -> Array:
        terms = [(found[n, k + s] * t).sum(range(-1 - s, -1)) for s, t in shifts.items()]
        for i, t in pushes.items():
            slopes = jnp.moveaxis(among([i], found[n + 1, k], range(1, 2)), 1, -2)
            terms.append((slopes * t).sum(-2))
        return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(found[n, k])

    def table(entry: Callable[[int, int], Array]) -> list[Array]:
        return [among(wanted.live, entry(n, k), range(1, 1 + n)) for n, k in task.entries]

    still = ad.Zero(jax.typeof(finest).to_tangent_aval())
    return [*table(lambda n, k: found[n, k]), finest], [*table(change), still]


moments_p = Primitive(AVERAGE)
moments_p.multiple_results = True
moments_p.def_abstract_eval(_shapes)
moments_p.def_impl(lambda *leaves, task: jax.jit(task.run)(*leaves))
mlir.register_lowering(moments_p, mlir.lower_fun(lambda *leaves, task: task.run(*leaves)))
batching.primitive_batchers[moments_p] = _batched
ad.primitive_jvps[moments_p] = _jvp
