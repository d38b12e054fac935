"""The equations of a transition in JAX, for `Transition.at`, with their implicit derivative."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.phases.chart import Chart
from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.landscape import Gauge, Landscape

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(4)


class Origin(NamedTuple):
    """The numbers of one transition. They are arguments, so that its like share one compilation.

    Attributes:
        u: The coordinates of each state, followed by the control.
        floor: The least size of each component of u.
        target: The value that a result takes on a "level".
    """

    u: Any
    level: Any
    params: Values
    ends: Any
    walls: Any
    singular: Any
    floor: Any
    gauge: Gauge
    target: Any
    tolerance: Any

    @staticmethod
    def of(land: Landscape, zs: list[np.ndarray], level: int, target: float) -> "Origin":
        """The origin at the states `zs` of a landscape with one control."""
        box, n = land.box, land.n
        ends, walls, singular = (np.tile(a, len(zs)) for a in (box.ends, box.walls, box.singular))
        scale = np.where(np.isinf(box.ends).all(axis=0), 1.0, 0.05) * box.scale
        floor = np.append(np.tile(scale, len(zs)), box.size(zs[0])[-1] - abs(zs[0][-1]))
        return Origin(
            np.concatenate([*(z[:n] for z in zs), zs[0][n:]]),
            np.int32(level),
            land.params,
            ends,
            walls,
            singular,
            floor,
            land.gauge or Gauge(np.zeros(n), np.zeros(n)),
            np.float64(target),
            np.float64(land.tolerance),
        )

    def reach(self, u: Array) -> tuple[Array, Array, Array]:
        """As `Box.reach`, with the sign of a step away from the nearer end."""
        below, above = u[:-1] - self.ends[0], self.ends[1] - u[:-1]
        distance, upper = jnp.minimum(below, above), above < below
        distance = jnp.where(jnp.isinf(distance), jnp.abs(u[:-1]), distance)
        return distance, jnp.where(upper, -1.0, 1.0), jnp.where(upper, *self.singular[::-1])

    def size(self, u: Array) -> Array:
        """What the accuracy of each component is relative to."""
        distance, _, singular = self.reach(u)
        sizes = jnp.where(singular, distance, jnp.maximum(distance, self.floor[:-1]))
        return jnp.append(sizes, jnp.abs(u[-1]) + self.floor[-1])

    def width(self, u: Array) -> Array:
        """What the length of a step is relative to."""
        return jnp.append(self.reach(u)[0], jnp.abs(u[-1])) + 4 * self.floor

    def move(self, u: Array, step: Array) -> Array:
        """As `Box.move`."""
        distance, sign, singular = self.reach(u)
        away = sign * step[:-1]
        ratio = jnp.clip(away / jnp.where(singular, distance, 1.0), -30, 30)
        change = jnp.minimum(distance * jnp.expm1(ratio), jnp.abs(away) + 2 * self.floor[:-1])
        y = u[:-1] + jnp.where(singular, sign * change, step[:-1])
        return jnp.append(jnp.clip(y, *self.walls), u[-1] + step[-1])


class Reading(NamedTuple):
    """The equations at one u, and what tells whether their root is still the same transition.

    Attributes:
        pressed: The coordinates that are held on a wall.
        negative: The number of negative curvatures in each block of each state.
        imperfection: The gradient along the null vectors at a branch point, which must vanish.
        drift: Its slope in the control at a fold, else 1. A fold's equations also hold at a
            branch point, where this is zero.
    """

    residual: Array
    f: Array
    pressed: Array
    negative: Array
    imperfection: Array
    drift: Array


@dataclass(frozen=True, eq=False)
class Equations:
    """The defining equations of one kind of transition of one model in the control `name`.

    Which coordinates are held is decided anew at each u, as states reach and leave their walls.
    """

    chart: Chart
    name: str
    conditions: tuple[Condition, ...]

    @cached_property
    def _loose(self) -> Condition:
        """The first condition, with every coordinate free."""
        return self.conditions[0].holding(np.zeros(self.chart.sense.size, int))

    def read(
        self,
        origin: Origin,
        u: Array,
        params: Values,
        quadrature: QuadratureLevel,
        pressed: Array,
        decide: Any,
    ) -> Reading:
        """The reading with the coordinates `pressed` held, or if `decide` those that press now."""
        condition, sense = self._loose, self.chart.sense
        n, count, pivots = sense.size, len(self.conditions), np.array(condition.pivots, int)
        params, ys = params | {self.name: u[-1]}, u[:-1].reshape(count, n)

        def expand(y: Array) -> tuple[Array, Array, Array]:
            expansion = self.chart.derivatives(y, params, (self.name,), quadrature)
            return origin.gauge.apply(jnp.append(y, u[-1]), *expansion, jnp)

        chord = ys[-1] - ys[0]
        between = ys[0] + chord * (1 + _NODES[: 4 * (count - 1), None]) / 2
        fs, grads, hessians = jax.vmap(expand)(jnp.concatenate([ys, between]))
        size = origin.size(u)[:-1].reshape(count, n)
        side = (u[:-1] >= origin.walls[1]).astype(float) - (u[:-1] <= origin.walls[0])
        pressure = -sense * side.reshape(count, n) * grads[:count, :n]
        stiffness = jnp.abs(jnp.diagonal(hessians[:count], axis1=1, axis2=2)[:, :n]) * size
        now = (pressure > 1e-13 * stiffness).at[0, pivots].set(condition.kind == "wall")
        pressed = jnp.where(decide, now, pressed)
        upper = u[:-1] - origin.walls[0] > origin.walls[1] - u[:-1]
        wall = jnp.where(upper, *origin.walls[::-1]).reshape(count, n)

        parts, negative, drift = [], [], jnp.ones(())
        for i in range(count):
            held, unit = jnp.append(pressed[i], False), jnp.diag(np.append(sense, 0.0))
            grad = jnp.where(held, jnp.append(sense * (ys[i] - wall[i]), 0.0), grads[i])
            hess = jnp.where(held | held[:, None], unit, hessians[i])
            if condition.kind == "wall":
                parts += [grad[:n], grads[i, pivots[:1]]]
            else:
                parts.append(condition.equations(grad, hess, np.ones(1), jnp))
            if condition.kind == "fold" and len(condition.block) == n:
                drift = condition.reduce(hess, jnp)[0, n]
            negative += self._negative(jax.lax.stop_gradient(hess), origin.width(u)[i * n :][:n])
        if count == 2:
            # Between close states the gradient's integral keeps digits that the values cancel.
            integral = _WEIGHTS @ grads[2:, :n] @ chord / 2
            near = jnp.all(jnp.abs(chord) <= 0.02 * size.min(axis=0))
            parts.append(jnp.where(near, integral, fs[1] - fs[0])[None])
        elif condition.kind == "level":
            result = self.chart.results(ys[0], params, quadrature)[condition.result]
            parts.append(result[None] - origin.target)
        imperfection = jnp.abs(grads[0, pivots] / size[0, pivots]).sum() * (
            condition.kind == "branch"
        )
        f, reparametrization = fs[0], self.chart.problem.model.reparametrization
        if reparametrization and reparametrization.free_energy:
            f = self.chart.shown.split(self.chart.results(ys[0], params, quadrature))["free_energy"]
        return Reading(jnp.concatenate(parts), f, pressed, jnp.array(negative), imperfection, drift)

    def linearise(
        self, origin: Origin, u: Array, params: Values, quadrature: QuadratureLevel
    ) -> tuple[Reading, Array]:
        """The reading at `u` and its Jacobian, without compiling a third derivative."""
        nothing = jnp.zeros((len(self.conditions), self.chart.sense.size), bool)
        if self._loose.kind not in ("fold", "branch"):

            def residual(u: Array) -> tuple[Array, Reading]:
                reading = self.read(origin, u, params, quadrature, nothing, True)
                return reading.residual, reading

            return jax.jacfwd(residual, has_aux=True)(u)[::-1]

        def shifted(pressed: Array, step: Array) -> tuple[Array, Reading]:
            reading = self.read(origin, u + step, params, quadrature, pressed, ~step.any())
            return reading.pressed, reading

        steps = jnp.append(origin.reach(u)[1], 1.0) * (1e-7 * origin.size(u) + 8 * EPS * jnp.abs(u))
        steps = (u + steps) - u
        readings = jax.lax.scan(shifted, nothing, jnp.vstack([0 * steps, jnp.diag(steps)]))[1]
        jacobian = (readings.residual[1:] - readings.residual[0]).T / steps
        return jax.tree.map(lambda stack: stack[0], readings), jacobian

    def attach(
        self, origin: Origin, moving: Values, fixed: Values, u: Array, pressed: Array, level: Array
    ) -> Array:
        """The root `u`, with its derivatives of any order in the controls `moving`."""

        def residual(u: Array, moving: Values, rest: Any) -> Array:
            origin, fixed, pressed, level = rest
            quadrature = QuadratureLevel(level, np.int32(0))
            return self.read(origin, u, fixed | moving, quadrature, pressed, False).residual

        @jax.custom_jvp
        def root(moving: Values, u: Array, rest: Any) -> Array:
            return u

        @root.defjvp
        def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
            (moving, _, rest), u = primals, root(*primals)
            jacobian = jax.jacfwd(residual)(u, moving, rest)
            push = jax.jvp(lambda moving: residual(u, moving, rest), (moving,), (tangents[0],))[1]
            rows = jax.lax.stop_gradient(jnp.abs(jacobian * rest[0].width(u)).max(axis=1))
            return u, -jnp.linalg.solve(jacobian / rows[:, None], push / rows)

        return root(moving, u, (origin, fixed, pressed, level))

    def _negative(self, hess: Array, width: Array) -> list[Array]:
        sense, counts = self.chart.sense, []
        soft = self._loose.pivots if self._loose.kind != "wall" else ()
        for start in np.flatnonzero(np.diff(sense, prepend=0)):
            block = np.array([i for i in range(start, sense.size) if i not in soft], int)
            matrix = hess[np.ix_(block, block)] * jnp.outer(width[block], width[block])
            if block.size > 1:
                for _ in range(2):
                    rows = jnp.sqrt(jnp.abs(matrix).max(axis=1))
                    matrix = matrix / jnp.outer(rows, rows)
                matrix = jnp.linalg.eigvalsh(jax.lax.stop_gradient(matrix))
            counts.append((matrix < 0).sum())
        return counts
