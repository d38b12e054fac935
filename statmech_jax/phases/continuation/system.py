"""States under conditions and of equal free energy, solved together from NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import SAFETY
from statmech_jax.phases.continuation.box import Box, Vector
from statmech_jax.phases.continuation.conditions import Condition
from statmech_jax.phases.continuation.corrector import Linearization, axis, find_root
from statmech_jax.phases.continuation.potential import LEAST_ULPS, Point, Potential

STEPS, RADIUS = 16, 0.3  # of Newton's method; a root further away is another one
DIFFERENCE, LANDAU_DIFFERENCE = 1e-7, 1e-5  # relative steps; a fitted coefficient is noisier
NUDGES, NUDGE = 3, 1e-11  # steps so short that all they show is rounding


@dataclass(eq=False)
class Root:
    """A solution of a `System`.

    Attributes:
        u: The coordinates of each state, followed by the controls.
        error: The uncertainty of each of those.
        jacobian: That of the equations in the unknowns.
        tangent: The direction in which `u` moves as the plane does, if it was solved on one.
    """

    u: np.ndarray
    points: list[Point]
    error: np.ndarray
    jacobian: np.ndarray
    tangent: np.ndarray


@dataclass(frozen=True, eq=False)
class System:
    """States of equal free energy, each under a condition.

    Attributes:
        across: See `Condition.equations`.
        extra: One more equation, of the first state.
    """

    potential: Potential
    conditions: tuple[Condition, ...]
    across: np.ndarray
    extra: Callable[[Point], float] | None = None

    @property
    def unknowns(self) -> np.ndarray:
        """The indices in u of what is not held at a bound."""
        active = [h for condition in self.conditions for h in condition.active]
        return np.flatnonzero(np.array(active + [0] * len(self.potential.names)) == 0)

    def join(self, zs: Sequence[np.ndarray]) -> np.ndarray:
        """u from each state's z."""
        return np.concatenate([*(z[: self.potential.n] for z in zs), zs[0][self.potential.n :]])

    def split(self, u: np.ndarray) -> list[np.ndarray]:
        """Each state's z."""
        n, count = self.potential.n, len(self.conditions)
        return [np.concatenate([u[i * n : (i + 1) * n], u[count * n :]]) for i in range(count)]

    @property
    def box(self) -> Box:
        """The geometry of u."""
        return self.potential.box.repeated(len(self.conditions))

    def residual(self, u: np.ndarray, level: int, probe: int = 0) -> tuple[np.ndarray, list[Point]]:
        """The equations at `u`, and the states."""
        pairs = zip(self.split(u), self.conditions, strict=True)
        points = [self.potential.evaluate(z, np.array(c.active), level, probe) for z, c in pairs]
        try:
            parts = [
                c.equations(p.grad, p.hess, self.across)
                for p, c in zip(points, self.conditions, strict=True)
            ]
        except np.linalg.LinAlgError:
            return np.full(self.unknowns.size, np.nan), points
        more = [p.f - points[0].f for p in points[1:]] + (
            [self.extra(points[0])] if self.extra else []
        )
        return np.concatenate([*parts, more]), points

    def jacobian(
        self, u: np.ndarray, level: int, base: np.ndarray, points: list[Point]
    ) -> np.ndarray:
        """Exact for plain states, and else by differences, which only slows convergence."""
        box, n, unknowns = self.box, self.potential.n, self.unknowns
        if self.extra is None and all(c.kind == "state" for c in self.conditions):
            rows, energies = [], []
            for i, point in enumerate(points):
                spread = np.zeros((point.free.size + 1, u.size))
                places = np.r_[i * n : (i + 1) * n, len(points) * n : u.size]
                spread[:, places] = np.vstack([point.hess[point.free], point.f_grad])
                rows.append(spread[:-1])
                energies.append(spread[-1])
            return np.vstack([*rows, *(e - energies[0] for e in energies[1:])])[:, unknowns]
        length = LANDAU_DIFFERENCE if self.extra else DIFFERENCE
        steps, columns = difference_steps(box, u, length), []
        for i in unknowns:
            moved = u + steps[i] * axis(u.size, i)
            columns.append((self.residual(moved, level)[0] - base) / (moved[i] - u[i]))
        return np.array(columns).T

    def solve(
        self, u: np.ndarray, level: int, normal: np.ndarray | None = None, radius: float = RADIUS
    ) -> Root | None:
        """The root within `radius` of `u`, on the plane with `normal` if an equation is lacking."""
        unknowns = self.unknowns

        def linearize(u: np.ndarray) -> Linearization[list[Point]]:
            base, points = self.residual(u, level)
            if not np.isfinite(base).all():
                return Linearization(base, np.full((unknowns.size,) * 2, np.nan), points)
            jacobian = self.jacobian(u, level, base, points)
            matrix = jacobian if normal is None else np.vstack([jacobian, normal[unknowns]])
            return Linearization(base, matrix, points)

        found = find_root(
            linearize, self.box, u, unknowns, steps=STEPS, radius=radius, noise=self._rounding
        )
        if not found.converged:
            return None
        base, matrix, points = found.linear
        response, error, tangent = (
            found.inverse[:, : base.size],
            np.abs(found.step),
            np.zeros(u.size),
        )
        probes = range(1, 1 + self.potential.problem.averages.probes)
        changes = [np.abs(response @ (self.residual(found.u, level, k)[0] - base)) for k in probes]
        error[unknowns] += np.abs(response) @ self._rounding(found.u, found.linear)
        error[unknowns] += SAFETY * np.max(changes, axis=0, initial=0)
        for point, part in zip(points, self.split(error), strict=True):
            point.error = part
        tangent[unknowns] = found.inverse[:, -1]
        tangent /= np.linalg.norm(tangent / self.box.width(u))
        return Root(found.u, points, error, matrix[: base.size], tangent)

    def refine(self, root: Root, normal: np.ndarray | None = None) -> Root:
        """`root` on the cheapest rule that meets the tolerance, or the finest."""
        potential, k = self.potential, len(self.across)
        while (level := root.points[0].level) < potential.problem.averages.max_level:
            if (
                root.error[-k:] <= potential.tolerance * potential.box.size(root.points[0].z)[-k:]
            ).all():
                break
            for point in root.points:
                potential.measure_noise(point)
            if not any(point.coarse for point in root.points):
                break
            if (finer := self.solve(root.u, level + 1, normal)) is None:
                break
            root = finer
        return root

    def _rounding(self, u: np.ndarray, linear: Linearization[list[Point]]) -> np.ndarray:
        """The rounding in the equations, from what their linear model leaves over tiny steps."""
        base, matrix, points = linear
        rounding = np.zeros_like(base)
        for seed in range(NUDGES):
            near = self.join([self.potential.nudge(p.z, p.active, seed, NUDGE) for p in points])
            expected = base + matrix[: base.size] @ (near - u)[self.unknowns]
            rounding = np.fmax(
                rounding, 2 * np.abs(self.residual(near, points[0].level)[0] - expected)
            )
        return rounding


def difference_steps(box: Box, u: Vector, length: float = DIFFERENCE) -> Vector:
    """An inward step in each component, for a Jacobian by differences."""
    return box.inward(u) * (length * box.size(u) + LEAST_ULPS * EPS * abs(u))


def is_perfect(system: System, root: Root) -> bool:
    """Whether curves cross at the root of a "branch" condition, and do not just pass close."""
    potential, condition, point = system.potential, system.conditions[0], root.points[0]
    pivots, rest = np.array(condition.pivots), condition.rest
    potential.measure_noise(point)
    width = system.box.width(root.u)[system.unknowns]
    # The rounding of a gradient that the third derivatives would build up over a unit step.
    floor = 2 * EPS * np.abs(root.jacobian[rest.size + pivots.size] * width).max()
    allowed = point.noise[pivots] + np.abs(point.hess[pivots]) @ (
        point.error + EPS * np.abs(point.z)
    )
    allowed += floor * potential.box.size(point.z)[pivots]
    return bool((np.abs(point.grad[pivots]) <= 4 * allowed).all())


def polish(potential: Potential, point: Point, condition: Condition, radius: float) -> Point:
    """A special point with the error of its own equations, on a fine enough rule."""
    system = System(potential, (condition,), np.ones(1))
    root = system.solve(point.z, point.level, radius=radius)
    if root is None:
        return point
    better = system.refine(root).points[0]
    potential.measure_noise(better)
    return replace(better, tangent=point.tangent, critical=point.critical)
