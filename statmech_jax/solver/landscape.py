"""The model on a block of lanes: the only place where the method meets a free energy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from statmech_jax._jax.arrays import Array, namespace
from statmech_jax._jax.blocks import power_of_two_below
from statmech_jax._jax.programs import simplified
from statmech_jax._jax.rows import Rows, map_lanes, over_blocks
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.stationarity import residual
from statmech_jax.solver.chart import (
    Frame,
    PerLane,
    PerScalar,
    domains,
    frame_at,
    join,
    place,
    split,
)
from statmech_jax.solver.factors import with_coarse_factors

UNROLLED = 6  # scalars; up to here a Hessian is kept entry by entry, so that XLA can fuse a step
# A compiled model evaluates a block of lanes at once, and idle ones cost as much as busy ones.
MOST_LANES, MOST_NUMBERS = 128, 2**13
MOST_NUMBERS_WITH_AVERAGES = 2**9  # their arrays are those of one turn of a loop
BLOCKS_IN_A_CALL = 16  # a call costs as much as a block or two


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Operator:
    """A Hessian or a Jacobian that is known only by its products with vectors, in each lane."""

    landscape: "Landscape"
    r: PerScalar

    def __call__(self, v: PerScalar) -> PerScalar:
        return self.landscape.map(_product, self.r, v)


class Expansion(NamedTuple):
    """f, its gradient and its Hessian in v.

    Up to `UNROLLED` scalars without a matrix, the last two are lists, with `hessian[i][j]` for
    j <= i only. For equations they are the `residual` and its Jacobian, as arrays, and
    `f_gradient` is that of f. Many unknowns have an empty `hessian`, and an `operator` for it.
    """

    f: PerLane
    gradient: list[PerLane] | PerScalar
    hessian: list[list[PerLane]] | Float[Array, "scalars scalars *lanes"]
    f_gradient: PerScalar | None = None
    operator: Operator | None = None


def expand(
    problem: Problem,
    params: Values,
    quadrature: QuadratureLevel,
    r: Values,
    v: Values | None = None,
    end: Values | None = None,
) -> Expansion:
    """The expansion at one point, at the local coordinates `v` or at 0, or on some ends."""
    names, n = list(problem.variables), problem.size
    here = v or split(problem, np.zeros(n))
    if problem.is_matrix_free:
        at = partial(equations_at, problem, params, quadrature, r, end=end)
        gradient, f = at(flat := join(problem, here))
        f_gradient = jax.grad(lambda v: at(v)[1])(flat) if problem.is_equations else None
        return Expansion(f, gradient, [], f_gradient)
    if problem.is_equations:
        both = simplified(partial(residual_at, problem, params, quadrature, r), np.zeros(n))
        twice = lambda v: (both(v),) * 2
        (jacobian, f_gradient), (values, f) = jax.jacfwd(twice, has_aux=True)(join(problem, here))
        return Expansion(f, values, jacobian, f_gradient)
    energy = simplified(
        lambda v: problem.evaluate(place(problem, r, params, v, end), params, quadrature)[0], here
    )
    if is_unrolled(problem) and not problem.averages.present:
        # One pass for each variable keeps the zeros of the other tangents symbolic, and XLA
        # merges what the passes share. It would not merge the loops of an average.
        both = simplified(jax.value_and_grad(energy), here)
        passes = [
            jax.jvp(lambda u, k=k: both(here | {k: u}), (here[k],), (np.ones(()),)) for k in names
        ]
        f, gradient = passes[0][0]
        rows = [[passes[i][1][1][k] for k in names[: i + 1]] for i in range(n)]
        return Expansion(f, [gradient[k] for k in names], rows)

    def slope(flat: Array) -> tuple[Array, tuple[Array, Array]]:
        f, gradient = jax.value_and_grad(lambda flat: energy(split(problem, flat)))(flat)
        return gradient, (f, gradient)

    hessian, (f, gradient) = jax.jacfwd(slope, has_aux=True)(join(problem, here))
    if n > UNROLLED or problem.matrices:
        return Expansion(f, gradient, hessian)
    return Expansion(f, list(gradient), [[hessian[i, j] for j in range(i + 1)] for i in range(n)])


def residual_at(
    problem: Problem, params: Values, quadrature: QuadratureLevel, r: Values, v: PerScalar
) -> tuple[PerScalar, Array]:
    """The `residual` of equations in local coordinates, and f."""
    at = lambda v: place(problem, r, params, split(problem, v))
    return residual(problem, at, jnp.asarray(v), params, quadrature)


def equations_at(
    problem: Problem,
    params: Values,
    quadrature: QuadratureLevel,
    r: Values,
    v: PerScalar,
    end: Values | None = None,
) -> tuple[PerScalar, Array]:
    """The gradient or the `residual` in local coordinates, and f."""
    if problem.is_equations:
        return residual_at(problem, params, quadrature, r, v)
    x = lambda v: place(problem, r, params, split(problem, v), end)
    return jax.value_and_grad(lambda v: problem.evaluate(x(v), params, quadrature)[0])(v)[::-1]


def _product(
    problem: Problem, params: Values, quadrature: QuadratureLevel, r: PerScalar, v: PerScalar
) -> PerScalar:
    equations = lambda u: equations_at(problem, params, quadrature, split(problem, r), u)[0]
    return jax.jvp(equations, (jnp.zeros_like(v),), (v,))[1]


def is_unrolled(problem: Problem) -> bool:
    """Whether the variables are a few scalars of a free energy."""
    is_small = problem.size <= UNROLLED and not any(v.dims for v in problem.variables.values())
    return is_small and not problem.is_equations


@dataclass(frozen=True)
class Landscape:
    """A model over lanes that each have controls of their own.

    With NumPy arrays its methods call the compiled model, and with traced ones they trace it.

    Attributes:
        varying: The controls of each lane, with the lanes last.
        shared: What all lanes share.
    """

    problem: Problem
    varying: Values
    shared: Values
    quadrature: QuadratureLevel

    def take(self, lanes: Array) -> "Landscape":
        """The landscape of some of the lanes."""
        return replace(self, varying={name: v[..., lanes] for name, v in self.varying.items()})

    def map(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """`function(problem, params, quadrature, *arguments)` in each lane, with the lanes last."""
        lanes = self.varying, arguments
        if namespace(lanes) is jnp:
            return _in_lanes(self.problem, function, self.shared, self.quadrature, lanes)
        problem = self.problem.for_level(int(np.asarray(self.quadrature.level)))
        kernel = partial(problem.kernel(_in_blocks, function), self.shared, self.quadrature)
        blocks = 1 if problem.is_matrix_free else BLOCKS_IN_A_CALL
        return map_lanes(kernel, lanes, blocks * lanes_in_a_block(problem))

    def expansion(self, r: PerScalar) -> Expansion:
        """f and its derivatives at `r`."""
        if self.shares_one_kernel(r):
            found = self.on_ends(r, np.zeros_like(r))
        else:
            found = self.map(expand, split(self.problem, r))
        return found._replace(operator=Operator(self, r)) if self.problem.is_matrix_free else found

    def shares_one_kernel(self, r: PerScalar) -> bool:
        """Whether f alone is better taken from `on_ends`, which spares a second compilation."""
        return self.problem.has_quadrature and not self.problem.is_equations and namespace(r) is np

    def on_ends(self, r: PerScalar, end: PerScalar) -> Expansion:
        """The expansion with the variables that `end` marks exactly on their ends."""
        return self.map(expand, split(self.problem, r), None, split(self.problem, end))

    def frame(self, r: PerScalar) -> Frame:
        """The chart at `r`."""
        problem, parts = self.problem, split(self.problem, r)
        moving = self.map(_moving_domains, parts) if problem.has_moving_ends else {}

        def ends(name: str) -> list[Array]:
            domain, parts = problem.matrices.get(name), (problem.lower, problem.upper)
            constant = lambda i: (domain.ends[i] if domain else parts[i][name]({}, {}))[..., None]
            return [moving[name, i] if (name, i) in moving else constant(i) for i in (0, 1)]

        frames = [frame_at(part, *ends(name)) for name, part in parts.items()]
        whole = lambda *rows: join(problem, dict(zip(parts, rows, strict=True)))
        frame = jax.tree.map(whole, *frames)
        return with_coarse_factors(problem, r, frame) if problem.factorised else frame


def lanes_first(tree: PyTree) -> PyTree:
    """Move the last axis to the front."""
    return jax.tree.map(lambda a: a.transpose(-1, *range(a.ndim - 1)), tree)


def lanes_last(tree: PyTree) -> PyTree:
    """Move the first axis to the back."""
    last = lambda a: a.transpose(*range(1, a.ndim), 0)
    return jax.tree.map(last, tree)


def _in_lanes(
    problem: Problem,
    function: Callable[..., PyTree],
    shared: Values,
    quadrature: QuadratureLevel,
    lanes: tuple[Values, tuple[PyTree, ...]],
) -> PyTree:
    lane = lambda varying, arguments: function(problem, varying | shared, quadrature, *arguments)
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), lanes)
    return jax.vmap(simplified(lane, *one), -1, -1)(*lanes)


def _in_blocks(
    problem: Problem,
    function: Callable[..., PyTree],
    shared: Values,
    quadrature: QuadratureLevel,
    rows: Rows,
    count: Array,
) -> Rows:
    block = partial(_in_lanes, problem, function, shared, quadrature)
    return over_blocks(block, lanes_in_a_block(problem), rows, count)


def _moving_domains(
    problem: Problem, params: Values, _: QuadratureLevel, r: Values
) -> dict[tuple[str, int], Array]:
    """The ends that are not constants."""
    return {
        (name, side): jnp.asarray(end)
        for name, ends in domains(problem, r, params).items()
        for side, end in enumerate(ends)
        if not isinstance(end, np.ndarray)
    }


def lanes_in_a_block(problem: Problem) -> int:
    """How many lanes the compiled model evaluates together."""
    numbers = MOST_NUMBERS_WITH_AVERAGES if problem.averages.present else MOST_NUMBERS
    return min(MOST_LANES, power_of_two_below(numbers / problem.width))
