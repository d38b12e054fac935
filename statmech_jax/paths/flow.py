"""A model's equations of motion for one vector, with those of its derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, PyTree

from statmech_jax._jax.blocks import count_rows, map_blocks
from statmech_jax.core.domains import Variable
from statmech_jax.core.model import TIME
from statmech_jax.core.problem import RESIDUALS, RETURNED, Problem, Values
from statmech_jax.core.refinement import SAFETY, QuadratureLevel

Vector = Float[Array, " scalars"]
"""The unknowns, with each entry of a matrix once."""
Rows = Float[Array, "rows scalars"]
"""A `Vector`, followed by its derivatives."""

TARGET = "the target"  # among the parameters: the value at which `until=` stops
MOST_IMPLICIT = 2000  # unknowns
EVALUATED_TOGETHER = 2**16  # numbers in the largest array of many evaluations


def initial_key(name: str) -> str:
    """The name of an initial value among the parameters."""
    return f"initial {name}"


@dataclass(frozen=True)
class Flow:
    """What is to be followed. Its functions take `params`: controls and initial values.

    Attributes:
        is_discrete: Whether it is the iteration x ← F(x).
        until: The result whose passage through `TARGET` ends a path.
        varied: For each order of derivatives, the parameters in which they are taken.
    """

    problem: Problem
    is_discrete: bool = False
    until: str | None = None
    varied: tuple[tuple[str, ...], ...] = ()

    @property
    def may_be_implicit(self) -> bool:
        """Whether it can turn to implicit steps, which form its Jacobian."""
        return not self.is_discrete and self.problem.size <= MOST_IMPLICIT

    def varying(self, names: tuple[str, ...]) -> "Flow":
        """The flow whose rows are these, and then their derivatives in each scalar of `names`."""
        return replace(self, varied=(*self.varied, names))

    @property
    def without_last_order(self) -> "Flow":
        """The inverse of `varying`."""
        return replace(self, varied=self.varied[:-1])

    def last_varied(self, params: Values) -> tuple[Array, Callable[[Array], Values]]:
        """The scalars of the last order in one vector, and the parameters as a function of it."""
        names = self.varied[-1]
        point, unravel = ravel_pytree([params[name] for name in names])
        return point, lambda point: params | dict(zip(names, unravel(point), strict=True))

    def count_rows(self, params: Values) -> int:
        """How many there are, with all orders of derivatives."""
        return math.prod(1 + sum(params[name].size for name in names) for names in self.varied)

    def map(self, function: Callable[[PyTree], PyTree], points: PyTree) -> PyTree:
        """`function` at each of many points, as many at a time as suits the model's size."""
        count = max(count_rows(points), 1)
        blocks = math.ceil(count / max(EVALUATED_TOGETHER // self.problem.width, 1))
        points = jax.tree.map(jnp.asarray, points)
        return map_blocks(jax.vmap(function), points, math.ceil(count / blocks))

    def sizes(self, x: Vector) -> Vector:
        """For each scalar, the largest magnitude in the unknown to which it belongs."""
        largest = {
            n: jnp.full(v.shape, abs(v).max()) for n, v in self.problem.from_entries(x).items()
        }
        return self.problem.entries(largest)

    def at(self, t: Array, params: Values) -> Values:
        """The parameters at a time."""
        return params | {TIME: t} if self.problem.model._depends_on_time else params

    def evaluate(self, t: Array, x: Vector, params: Values, rule: QuadratureLevel) -> Values:
        """The unknowns, the observables and "free_energy". A stage may overshoot, so it clips."""
        values = self.problem.from_entries(self.clipped(t, x, params))
        f, observables = self.problem.evaluate(values, self.at(t, params), rule)
        return values | observables | {"free_energy": f}

    def motion(self, t: Array, x: Vector, params: Values, rule: QuadratureLevel) -> Vector:
        """dx/dt, or in discrete time the next x."""
        found, entries = self.evaluate(t, x, params, rule), self.problem.entries
        return entries(found[RETURNED]) if self.is_discrete else -entries(found[RESIDUALS])

    def gap(self, t: Array, x: Vector, params: Values, rule: QuadratureLevel) -> Array:
        """The result `until`, less its target."""
        return self.evaluate(t, x, params, rule)[str(self.until)] - params[TARGET]

    def start(self, params: Values) -> Rows:
        """The rows at time 0."""
        names, entries = self.problem.variables, self.problem.entries
        first = lambda _, params: entries({n: params[initial_key(n)] for n in names})
        return self._lifted(first, jnp.zeros((self.count_rows(params), self.problem.size)), params)

    def motions(self, t: Array, rows: Rows, params: Values, rule: QuadratureLevel) -> Rows:
        """`motion` of all rows: the equations, and their variational equations."""
        return self._lifted(lambda x, params: self.motion(t, x, params, rule), rows, params)

    def _lifted(
        self, function: Callable[[Vector, Values], Vector], rows: Rows, params: Values
    ) -> Rows:
        if not self.varied:
            return function(rows[0], params)[None]
        lower, (point, moved) = self.without_last_order, self.last_varied(params)
        plain = lambda rows, point: lower._lifted(function, rows, moved(point))
        blocks = rows.reshape(1 + len(point), -1, rows.shape[1])
        along = lambda *tangents: jax.jvp(plain, (blocks[0], point), tangents)
        value, slopes = jax.vmap(along, out_axes=(None, 0))(blocks[1:], np.eye(len(point)))
        return jnp.concatenate([value, *slopes.reshape(1, -1, rows.shape[1])])

    def quadrature_error(self, function: Callable[[QuadratureLevel], Array], level: Array) -> Array:
        """The signed error of `function(rule)`, from its largest change under comparison rules."""
        if not (probes := self.problem.averages.probes):
            return jnp.zeros(())
        under = lambda probe: function(QuadratureLevel(level, probe))
        values = jax.lax.map(under, np.arange(probes + 1, dtype=np.int32))
        changes = jnp.where(values == values[0], 0, values - values[0])
        return SAFETY * jnp.take_along_axis(changes, abs(changes).argmax(0)[None], 0)[0]

    def ends(self, name: str, t: Array, values: Values, params: Values) -> tuple[Array, Array]:
        """The bounds of an unknown."""
        parts = self.problem.lower, self.problem.upper
        lower, upper = (part[name](values, self.at(t, params)) for part in parts)
        return lower, upper

    def are_inside(
        self, t: Array, x: Vector, slack: Vector, params: Values
    ) -> Bool[Array, " unknowns"]:
        """Whether each unknown is finite, and within `slack` of its domain."""
        values, slacks, inside = self.problem.from_entries(x), self.problem.from_entries(slack), []
        for name, variable in self.problem.variables.items():
            value, (lower, upper) = values[name], self.ends(name, t, values, params)
            checks = [jnp.isfinite(value).all()]
            if domain := variable.matrices:
                gaps = [value - lower] * domain.has_lower + [upper - value] * domain.has_upper
                shift = (domain.n * slacks[name].max() + np.finfo(float).tiny) * np.eye(domain.n)
                checks += [jnp.isfinite(jnp.linalg.cholesky(gap + shift)).all() for gap in gaps]
            else:
                checks += [(jnp.maximum(lower - value, value - upper) <= slacks[name]).all()]
            inside.append(jnp.stack(checks).all())
        return jnp.stack(inside)

    def clipped(self, t: Array, x: Vector, params: Values) -> Vector:
        """`x`, with the scalars that an error has taken past an end put on it. Slopes stay."""
        values, variables = self.problem.from_entries(x), self.problem.variables
        if not (names := [name for name, v in variables.items() if _has_scalar_end(v)]):
            return x
        for name in names:
            values[name] = jnp.clip(values[name], *self.ends(name, t, values, params))
        inside = jax.lax.stop_gradient(self.problem.entries(values))
        return inside + (x - jax.lax.stop_gradient(x))


def _has_scalar_end(variable: Variable) -> bool:
    ends = variable.lower, variable.upper
    is_none = lambda end: isinstance(end, float) and math.isinf(end)
    return not (variable.matrix or all(map(is_none, ends)))
