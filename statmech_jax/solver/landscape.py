"""The free energy and its first two derivatives in the chart's local coordinates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.solver.chart import Frame, join, place, split
from statmech_jax.solver.elimination import UNROLLED


def expand(
    problem: Problem, r: Values, v: Values, params: Values, quadrature: QuadratureLevel
) -> tuple[Array, Any, Any]:
    """f, its gradient and its Hessian in v at one point.

    Small systems get lists of scalars, of which only `hessian[i][j]` with j <= i exist.
    """

    def energy(v: Values) -> Array:
        return problem.evaluate(place(problem, r, params, v)[0], params, quadrature)[0]

    names, n = list(problem.variables), problem.size
    scalars = all(not variable.dims for variable in problem.variables.values())
    if scalars and n <= UNROLLED and not problem.averages.present:
        # One pass for each variable keeps the zeros of the other tangents symbolic, and XLA
        # merges what the passes share. It would not merge the loops of an average.
        both = jax.value_and_grad(energy)
        passes = [jax.jvp(lambda u, k=k: both({**v, k: u}), (v[k],), (1.0,)) for k in names]
        f, gradient = passes[0][0]
        rows = [[passes[i][1][1][k] for k in names[: i + 1]] for i in range(n)]
        return f, [gradient[k] for k in names], rows

    def slope(flat: Array) -> tuple[Array, tuple[Array, Array]]:
        f, gradient = jax.value_and_grad(lambda flat: energy(split(problem, flat)))(flat)
        return gradient, (f, gradient)

    hessian, (f, gradient) = jax.jacfwd(slope, has_aux=True)(join(problem, v))
    if n <= UNROLLED:
        return f, list(gradient), [[hessian[i, j] for j in range(i + 1)] for i in range(n)]
    return f, gradient, hessian


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Landscape:
    """A model over a block of lanes, each with controls of its own.

    Positions have the shape (scalars, lanes). As a pytree it holds the `varying` controls alone,
    which have the lanes last.
    """

    problem: Problem
    varying: Values
    shared: Values
    quadrature: QuadratureLevel

    @classmethod
    def of(
        cls, problem: Problem, varying: Values, shared: Values, quadrature: QuadratureLevel
    ) -> "Landscape":
        """The landscape at controls that have the lanes first."""
        return cls(
            problem, {n: jnp.moveaxis(v, 0, -1) for n, v in varying.items()}, shared, quadrature
        )

    def tree_flatten(self) -> tuple[tuple[Values], Any]:
        return (self.varying,), self

    @classmethod
    def tree_unflatten(cls, whole: "Landscape", leaves: tuple[Values]) -> "Landscape":
        return replace(whole, varying=leaves[0])

    def _map(self, function: Callable[[Values, Values], Any], r: Array) -> Any:
        lane = lambda r, varying: function(r, {**varying, **self.shared})
        return jax.vmap(lane, -1, -1)(split(self.problem, r), self.varying)

    def frame(self, r: Array) -> Frame:
        """The chart at `r`."""
        frames = self._map(lambda r, params: place(self.problem, r, params)[1], r)
        fields = zip(*(frames[name] for name in self.problem.variables), strict=True)
        names = self.problem.variables
        return Frame(*(join(self.problem, dict(zip(names, f, strict=True))) for f in fields))

    def energy(self, r: Array) -> Array:
        """f at `r`."""
        evaluate = self.problem.evaluate
        return self._map(
            lambda r, p: evaluate(place(self.problem, r, p)[0], p, self.quadrature)[0], r
        )

    def expansion(self, r: Array) -> tuple[Array, Any, Any]:
        """`expand` at `r`, with the lanes last."""

        def lane(r: Values, params: Values) -> Any:
            # XLA folds x + 0 y only if y is known to be finite, so the zero costs two flops.
            zero = {name: jnp.zeros(v.dims) for name, v in self.problem.variables.items()}
            return expand(self.problem, r, zero, params, self.quadrature)

        return self._map(lane, r)
