"""States under conditions and of equal free energy, solved together from NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from statmech_jax.core.precision import EPS
from statmech_jax.phases.conditions import Condition
from statmech_jax.phases.landscape import Landscape, Point
from statmech_jax.phases.newton import axis, inverse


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

    land: Landscape
    conditions: tuple[Condition, ...]
    across: np.ndarray
    extra: Callable[[Point], float] | None = None

    @property
    def unknowns(self) -> np.ndarray:
        """The indices in u of what is not held."""
        held = [h for condition in self.conditions for h in condition.held]
        return np.flatnonzero(np.array(held + [0] * len(self.land.names)) == 0)

    def join(self, zs: Sequence[np.ndarray]) -> np.ndarray:
        """u from each state's z."""
        return np.concatenate([*(z[: self.land.n] for z in zs), zs[0][self.land.n :]])

    def split(self, u: np.ndarray) -> list[np.ndarray]:
        """Each state's z."""
        n, count = self.land.n, len(self.conditions)
        return [np.concatenate([u[i * n : (i + 1) * n], u[count * n :]]) for i in range(count)]

    def each(self, function: Callable[..., np.ndarray], *us: np.ndarray) -> np.ndarray:
        """A function of z, such as `Box.width`, applied to u."""
        return self.join([function(*zs) for zs in zip(*map(self.split, us), strict=True)])

    def residual(self, u: np.ndarray, level: int, probe: int = 0) -> tuple[np.ndarray, list[Point]]:
        """The equations at `u`, and the states."""
        pairs = zip(self.split(u), self.conditions, strict=True)
        points = [self.land.evaluate(z, np.array(c.held), level, probe) for z, c in pairs]
        try:
            parts = [
                c.equations(p.grad, p.hess, self.across)
                for p, c in zip(points, self.conditions, strict=True)
            ]
        except np.linalg.LinAlgError:
            return np.full(self.unknowns.size, np.nan), points
        parts.append([p.f - points[0].f for p in points[1:]])
        parts.append([self.extra(points[0])] if self.extra else [])
        return np.concatenate(parts), points

    def jacobian(
        self, u: np.ndarray, level: int, base: np.ndarray, points: list[Point]
    ) -> np.ndarray:
        """Exact for plain states, and else by differences, which only slows convergence."""
        box, n, unknowns = self.land.box, self.land.n, self.unknowns
        if self.extra is None and all(c.kind == "state" for c in self.conditions):
            rows, energies = [], []
            for i, point in enumerate(points):
                spread = np.zeros((point.free.size + 1, u.size))
                places = np.r_[i * n : (i + 1) * n, len(points) * n : u.size]
                spread[:, places] = np.vstack([point.hess[point.free], point.grad])
                rows.append(spread[:-1])
                energies.append(spread[-1])
            return np.vstack([*rows, *(e - energies[0] for e in energies[1:])])[:, unknowns]
        length = (1e-5 if self.extra else 1e-7) * self.each(box.size, u) + 8 * EPS * np.abs(u)
        steps, columns = self.each(box.inward, u) * length, []
        for i in unknowns:
            moved = u + steps[i] * axis(u.size, i)
            columns.append((self.residual(moved, level)[0] - base) / (moved[i] - u[i]))
        return np.array(columns).T

    def solve(
        self, u: np.ndarray, level: int, normal: np.ndarray | None = None, radius: float = 0.3
    ) -> Root | None:
        """The root within `radius` of `u`, on the plane with `normal` if an equation is lacking."""
        box, unknowns, start, last = self.land.box, self.unknowns, u, np.inf
        width = self.each(box.width, u)
        for _ in range(16):
            base, points = self.residual(u, level)
            if not np.isfinite(base).all():
                return None
            jacobian = self.jacobian(u, level, base, points)
            square = jacobian if normal is None else np.vstack([jacobian, normal[unknowns]])
            if (inv := inverse(square, width[unknowns])) is None:
                return None
            step, error, tangent = np.zeros((3, u.size))
            step[unknowns], tangent[unknowns] = -inv[:, : base.size] @ base, inv[:, -1]
            floor = 2e-14 * self.each(box.size, u) + 2 * EPS * np.abs(u)
            left = np.abs(step) - self.each(box.overshoot, u, step)
            size = (left / floor).max()
            moved = self.each(box.move, u, step)
            stuck = np.array_equal(moved, u)
            if size <= 1 or ((stuck or last / 3 < size) and size < 1e10):
                rounding, quadrature = self._noise(u, level, base, jacobian)
                error[unknowns] = np.abs(inv[:, : base.size]) @ rounding
                if size < 500 or (left <= floor + 2 * error).all():
                    error += np.abs(step)
                    error[unknowns] += (
                        np.abs(inv[:, : base.size] @ quadrature).max(axis=1, initial=0) * 2
                    )
                    for point, part in zip(points, self.split(error), strict=True):
                        point.error = part
                    tangent /= np.linalg.norm(tangent / width)
                    return Root(u, points, error, jacobian, tangent)
            if stuck or np.linalg.norm((moved - start) / width) > radius:
                return None
            u, last = moved, size
        return None

    def refine(self, root: Root, normal: np.ndarray | None = None) -> Root:
        """`root` on the cheapest rule that meets the tolerance, or the finest."""
        land, k = self.land, len(self.across)
        while (level := root.points[0].level) < land.chart.problem.averages.max_level:
            if (root.error[-k:] <= land.tolerance * land.box.size(root.points[0].z)[-k:]).all():
                break
            for point in root.points:
                land.measure_noise(point)
            if not any(point.coarse for point in root.points):
                break
            if (finer := self.solve(root.u, level + 1, normal)) is None:
                break
            root = finer
        return root

    def _noise(
        self, u: np.ndarray, level: int, base: np.ndarray, jacobian: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rounding in the equations, and in columns their changes under other rules."""
        rounding = np.zeros_like(base)
        for seed in range(3):
            pairs = zip(self.split(u), self.conditions, strict=True)
            near = self.join([self.land.nudge(z, np.array(c.held), seed, 1e-11) for z, c in pairs])
            left = self.residual(near, level)[0] - base - jacobian @ (near - u)[self.unknowns]
            rounding = np.fmax(rounding, 2 * np.abs(left))
        probes = range(1, 1 + self.land.chart.problem.averages.probes)
        changes = [self.residual(u, level, probe)[0] - base for probe in probes]
        return rounding, np.reshape(changes, (len(probes), base.size)).T


def is_perfect(system: System, root: Root) -> bool:
    """Whether curves cross at the root of a "branch" condition, and do not just pass close."""
    land, condition, point = system.land, system.conditions[0], root.points[0]
    pivots, rest = np.array(condition.pivots), condition.rest
    land.measure_noise(point)
    width = system.each(land.box.width, root.u)[system.unknowns]
    # The rounding of a gradient that the third derivatives would build up over a unit step.
    floor = 2 * EPS * np.abs(root.jacobian[rest.size + pivots.size] * width).max()
    allowed = point.noise[pivots] + np.abs(point.hess[pivots]) @ (
        point.error + EPS * np.abs(point.z)
    )
    allowed += floor * land.box.size(point.z)[pivots]
    return bool((np.abs(point.grad[pivots]) <= 4 * allowed).all())


def polish(land: Landscape, point: Point, condition: Condition, radius: float) -> Point:
    """A special point with the error of its own equations, on a fine enough rule."""
    system = System(land, (condition,), np.ones(1))
    root = system.solve(point.z, point.level, radius=radius)
    if root is None:
        return point
    better = system.refine(root).points[0]
    land.measure_noise(better)
    return replace(better, tangent=point.tangent, critical=point.critical)
