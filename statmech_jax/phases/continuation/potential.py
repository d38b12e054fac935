"""The free energy over the coordinates and one or two controls, evaluated from NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.devices import to_host
from statmech_jax.core.matrices import LEAST_GAP
from statmech_jax.core.options import Options
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import FREE_ENERGY, Problem, Values
from statmech_jax.core.refinement import SAFETY
from statmech_jax.core.solution import Solution, Status
from statmech_jax.phases.continuation.box import BOUND_AT_INFINITY, Box
from statmech_jax.phases.continuation.coordinates import Coordinates
from statmech_jax.phases.continuation.horizon import Horizons
from statmech_jax.phases.continuation.limits import change_to_end, conjugate_slopes, response
from statmech_jax.solver.states import status_of

NUDGES, LONGEST_NUDGE = (1e-7, 3e-9), 1e-5  # relative steps whose cubes are far below rounding
GOLDEN, SILVER, LEAST_WEIGHT = 0.618034, 0.4142, 0.3  # irrational steps give unrelated directions
LEAST_ULPS = 8  # a change of a few floats is none
CLEARLY = 10  # times an estimated error: more than that error explains
ON_LIMIT = 1e-12  # how far beyond a limit of a control, relative to its size, a point lies on it
VISIBLE_DROP = 1e-12  # of f across a gap, relative to max(1, |f|), from which on it is extrapolated
DRAGGED = 1e-3  # the least power of a gap with which a coordinate grows, if it has no limit
INWARD, CUBIC = 1e-4, (4, -6, 4, -1)  # the spacing of some points on a line, and their weights at 0

_NONE = np.zeros(0)


@dataclass(eq=False)
class Point:
    """The expansion of f at z. Whoever finds it to be a state fills in the last attributes.

    Attributes:
        grad: The gradient of f, or for equations their residual. `hess` is its Jacobian.
        f_grad: The gradient of f in either case.
        active: -1 or +1 for a coordinate pressed against its lower or upper end, else 0.
        level: The refinement of the model's averages.
        extrapolation: What has been added to f for the gap of each held coordinate, if anything.
        tangent: The direction of its branch, of unit length in the metric.
        error: How far each component of z may be from that branch.
        noise: The uncertainty of the gradient, from rounding and quadrature.
        f_noise: That of f.
        coarse: Whether quadrature and not rounding sets the noise, so that a finer rule helps.
        critical: Whether the Hessian is singular here.
    """

    z: Float[np.ndarray, " components"]
    active: Int[np.ndarray, " coordinates"]
    level: int
    f: float
    grad: Float[np.ndarray, " components"]
    hess: Float[np.ndarray, "components components"]
    f_grad: Float[np.ndarray, " components"]
    extrapolation: np.ndarray | float = 0.0
    tangent: np.ndarray = field(default_factory=lambda: _NONE)
    error: np.ndarray = field(default_factory=lambda: _NONE)
    noise: np.ndarray = field(default_factory=lambda: _NONE)
    f_noise: float = 0.0
    coarse: bool = False
    critical: bool = False

    @property
    def free(self) -> np.ndarray:
        """The indices of the coordinates that are not held at a bound."""
        return np.flatnonzero(self.active == 0)

    @property
    def value(self) -> float:
        """The last control."""
        return float(self.z[-1])

    @property
    def slope(self) -> float:
        """That of f in the last control along the branch, on which f need not be stationary."""
        drift = (self.f_grad - self.grad)[:-1] @ self.tangent[:-1] if self.tangent.size else 0.0
        return float(self.f_grad[-1] + (drift and self.tangent[-1] and drift / self.tangent[-1]))

    def heading(self, tangent: np.ndarray) -> "Point":
        """The same state with another tangent."""
        return replace(self, tangent=tangent)


class Gauge(NamedTuple):
    """A well about one point of each orbit of a continuous symmetry. It adds nothing there.

    Attributes:
        stiffness: Its curvature in each coordinate, zero in most.
        anchor: Where it lies.
    """

    stiffness: Float[np.ndarray, " coordinates"]
    anchor: Float[np.ndarray, " coordinates"]

    def apply(self, z: Array, f: Any, grad: Array, hess: Array) -> tuple[Any, Any, Any]:
        """The expansion of f at `z` with the well added."""
        xp = z.__array_namespace__()
        padding = (0, z.size - self.anchor.size)
        stiffness, offset = xp.pad(self.stiffness, padding), z - xp.pad(self.anchor, padding)
        offset = xp.where(stiffness != 0, offset, 0.0)
        return f + stiffness @ offset**2 / 2, grad + stiffness * offset, hess + xp.diag(stiffness)


@dataclass(frozen=True, eq=False)
class Potential:
    """A model with all controls fixed but `names`.

    Attributes:
        params: Every control; the values of those in `names` do not matter.
        compiled: The controls that the kernel differentiates, so that the slices of a plane can
            share its kernel.
        gauge: What lifts the flat directions of a continuous symmetry, if there are any.
        unbounded: The coordinates that are infinite in some state of the search.
    """

    coordinates: Coordinates
    box: Box
    params: Values
    names: tuple[str, ...]
    compiled: tuple[str, ...]
    options: Options
    gauge: Gauge | None = None
    unbounded: np.ndarray | bool = False

    @property
    def problem(self) -> Problem:
        """The model."""
        return self.coordinates.problem

    @cached_property
    def n(self) -> int:
        """The number of coordinates."""
        return self.box.n

    @cached_property
    def tolerance(self) -> float:
        """The relative accuracy that counts as converged."""
        return self.problem.tolerance(self.options)

    @cached_property
    def _wiring(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
        """The kernel's input, z's places in it, and those of the derivatives in its output.

        The gradient of f of equations lies the last number of places behind their residual.
        """
        n, layout = self.n, self.coordinates.controls
        template = np.concatenate([np.zeros(n), layout.join(self.params), [0, 0]])
        places = np.array([*range(n), *(n + layout.slices[name].start for name in self.names)])
        kept = np.array([*range(n), *(n + self.compiled.index(name) for name in self.names)])
        size = n + len(self.compiled)
        return template, places, 1 + kept, 1 + size + size * kept[:, None] + kept, size + size**2

    def _input(self, z: np.ndarray, level: int, probe: int) -> np.ndarray:
        vector = self._wiring[0].copy()
        vector[self._wiring[1]] = z
        vector[-2:] = level, probe
        return vector

    def evaluate(self, z: np.ndarray, active: np.ndarray, level: int, probe: int = 0) -> Point:
        """The expansion at `z`. With coordinates held on bounds, f is its limit at their ends."""
        placed, box = self.on_horizon(z, level), self.box
        f, grad, hess, f_grad = self._expand(placed, level, probe)
        if placed is not z:
            # A relative step from the bound stands for the same relative step from the horizon.
            unit, far = np.ones(z.size), np.flatnonzero(box.at_infinity(z))
            unit[far] = (placed[far] - box.origin[far]) / z[far]
            grad, hess = grad * unit, hess * unit * unit[:, None]
            grad = np.asarray(conjugate_slopes(box.to_end(z), box.at_infinity(z), grad, hess))
        point = Point(z, active, level, f, grad, hess, f_grad if f_grad.size else grad)
        if active.any():
            to_end = box.to_end(z) * (active != 0)
            if abs(grad[: self.n] @ to_end) > VISIBLE_DROP * max(1.0, abs(f)):
                change = np.asarray(change_to_end(to_end, grad, hess, point.free, box.width(z)))
                point.extrapolation, point.f = change, f + change.sum()
        return point

    def derivatives(self, z: np.ndarray, level: int, probe: int = 0) -> tuple[Any, Any, Any]:
        """f, its gradient and its Hessian, exactly at `z`."""
        return self._expand(z, level, probe)[:3]

    def _expand(self, z: np.ndarray, level: int, probe: int) -> tuple[Any, Any, Any, Any]:
        """`derivatives`, and the gradient of f if it is not among them."""
        _, _, vector, matrix, behind = self._wiring
        at = lambda z: np.asarray(
            self.coordinates.expand(self.compiled, self._input(z, level, probe))
        )
        out = at(z)
        if not np.isfinite(out).all() and (margin := self.coordinates.margin(z)) < INWARD:
            # A formula that ends at the bound of a matrix is continued from inside, by a cubic.
            step = self.coordinates.inside(z, max(INWARD, -margin)) - z
            out = np.dot(CUBIC, [at(z + k * step) for k in range(1, 1 + len(CUBIC))])
        f_grad = out[vector + behind] if self.problem.is_equations else _NONE
        expansion = float(out[0]), out[vector], out[matrix]
        f, grad, hess = self.gauge.apply(z, *expansion) if self.gauge else expansion
        return f, grad, hess, f_grad

    def on_horizon(self, z: np.ndarray, level: int) -> np.ndarray:
        """Where the model is evaluated for `z`: that very array, unless some of it is infinite."""
        if max(map(abs, z[: self.n].tolist())) != BOUND_AT_INFINITY:
            return z
        return self._horizons.place(z, partial(self.derivatives, level=level))

    @cached_property
    def _horizons(self) -> Horizons:
        return Horizons(self.box)

    def observe(self, z: np.ndarray, level: int, probe: int = 0) -> np.ndarray:
        """The results at `z`, in the layout `coordinates.shown`."""
        placed = self.on_horizon(z, level)
        if self.coordinates.margin(z) < 0:
            placed = self.coordinates.inside(placed, 0.0)
        return np.asarray(self.coordinates.observe(self._input(placed, level, probe)))

    def nudge(self, z: np.ndarray, active: np.ndarray, seed: int, length: float) -> np.ndarray:
        """An inward step of relative `length`, in a direction with no symmetry."""
        weights = (
            LEAST_WEIGHT + (GOLDEN * np.arange(1, z.size + 1) * (seed + 1) + SILVER * seed) % 1
        )
        step = self.box.inward(z) * weights * length * self.box.size(z)
        step[: self.n] *= (active == 0) & ~self.box.at_infinity(z)
        return self.box.move(z, step)

    def measure_noise(self, point: Point, averages: bool = True) -> None:
        """Fill in the noise of `point`, from what the trapezoid rule leaves over tiny steps."""
        noise, f_noise = np.zeros_like(point.grad), 2 * EPS * abs(point.f)
        for seed, length in enumerate(NUDGES):
            near = self.evaluate(
                self.nudge(point.z, point.active, seed, length), point.active, point.level
            )
            step = near.z - point.z
            # What rounds in a coordinate's last digits does not blur f, but its expansion.
            step_is_fine = np.abs(step) <= LONGEST_NUDGE * self.box.size(point.z)
            if step_is_fine.all():
                left = near.grad - point.grad - (near.hess + point.hess) @ step / 2
                noise = np.fmax(noise, np.abs(left))
                f_noise = np.fmax(
                    f_noise, abs(near.f - point.f - (near.f_grad + point.f_grad) @ step / 2)
                )
        rounding = CLEARLY * (noise + 2 * EPS * abs(point.f) / self.box.width(point.z))
        for probe in range(1, 1 + averages * self.problem.averages.probes):
            other = self.evaluate(point.z, point.active, point.level, probe)
            noise = np.fmax(noise, np.abs(other.grad - point.grad))
            f_noise = np.fmax(f_noise, abs(other.f - point.f))
        point.coarse = bool((noise > rounding).any())
        if self.box.on_bound(point.z).any():
            f_noise += self._limit_error(point)
        point.noise, point.f_noise = SAFETY * noise, SAFETY * float(f_noise)

    def _limit_error(self, point: Point) -> float:
        """How far f may be from its limit at the ends."""
        box, z, n, free = self.box, point.z, self.n, point.free
        is_extrapolated = np.asarray(point.extrapolation) != 0
        left = np.where(box.at_infinity(z), z[:n], box.to_end(z) * ~is_extrapolated)
        error = float(np.abs(point.grad[:n]) @ np.abs(left))
        if not is_extrapolated.any():
            return error
        # The same extrapolation from twice as far, where the free coordinates have followed.
        to_end, inner = box.to_end(z) * is_extrapolated, z.copy()
        inner[:n] -= to_end
        if free.size:
            size = np.copysign(box.size(z)[:n], z[:n] - box.origin)[free]
            power = -response(point.hess, free, box.width(z))[:, :n] @ to_end / size
            inner[free] += size * (2**power - 1)
        other = self.evaluate(inner, 0 * point.active, point.level)
        change = change_to_end(2 * to_end, other.grad, other.hess, free, box.width(z)).sum()
        return error + float(np.fmin(CLEARLY * abs(other.f + change - point.f), abs(change)))

    def is_limit(self, point: Point) -> bool:
        """Whether f is extrapolated, or taken on a horizon."""
        return bool(np.any(point.extrapolation) or self.box.at_infinity(point.z).any())

    def is_of_lower_rank(self, point: Point) -> bool | np.bool_:
        """Whether a matrix lies on one of its bounds, within its error."""
        error = CLEARLY * point.error[: self.n].max()
        return self.coordinates.margin(point.z) <= LEAST_GAP + error

    def may_coarsen(self, point: Point) -> bool:
        """Whether a state's error can vouch for a cheaper rule. That of a held one is zero."""
        return point.level > 0 and not self.is_limit(point)

    def excess(self, point: Point) -> float:
        """The error of a state in units of the tolerance."""
        allowed = self.tolerance * self.box.size(point.z) + LEAST_ULPS * EPS * np.abs(point.z)
        return float((point.error / allowed).max())

    def bound_multiplier(self, point: Point) -> np.ndarray:
        """How hard each held coordinate is pressed against its end; negative if it would leave."""
        return -self.coordinates.sense * point.active * point.grad[: self.n]

    def slice(self, fixed: Mapping[str, float]) -> "Potential":
        """The potential with some of its controls fixed too."""
        kept = [i for i, name in enumerate(self.names) if name not in fixed]
        return replace(
            self,
            box=self.box.with_limits(self.box.limits[:, kept]),
            params=self.params | {name: np.asarray(value) for name, value in fixed.items()},
            names=tuple(self.names[i] for i in kept),
        )

    def fields(
        self, points: Sequence[Point], scalar: bool = False, best: Any = True
    ) -> dict[str, Any]:
        """The arguments of a `Solution` that holds `points`, or the only one if `scalar`.

        A model's own error is that of its answer, and so counts only at the `best` points.
        """
        shown, status, error = map(np.array, zip(*map(self._report, points), strict=True))
        pick = lambda array: to_host(array[0] if scalar else array)
        values = self.coordinates.shown.split(shown)
        f, hidden_end = values.pop("free_energy"), values.pop("status")
        own_error = np.where(best, values.pop("error"), 0)
        errors = self.coordinates.shown.split(np.fmax(error, own_error[:, None]))
        errors = {name: errors[name] for name in self.problem.state}
        error = np.max([e.reshape(len(e), -1).max(1, initial=0) for e in errors.values()], 0)
        status[(status < Status.INEXACT) & (own_error > self.tolerance)] = Status.INEXACT
        status[(status == Status.OK) & (hidden_end != 0)] = Status.BOUNDARY
        values |= {name: np.asarray(value)[None] for name, value in self.params.items()}
        values |= {n: np.array([p.z[self.n + i] for p in points]) for i, n in enumerate(self.names)}
        return {
            "free_energy": pick(f),
            "status": pick(status.astype(np.int32)),
            "error": pick(error),
            "_errors": {name: pick(error) for name, error in errors.items()},
            "_values": {
                name: pick(np.broadcast_to(value, (len(points), *value.shape[1:])))
                for name, value in values.items()
            },
            "_results": self.problem.results,
            "_controls": tuple(self.params),
        }

    def solution(self, point: Point) -> Solution:
        """One state as a scalar `Solution`."""
        return Solution(**self.fields([point], scalar=True))

    def _report(self, point: Point) -> tuple[np.ndarray, int, np.ndarray]:
        z, box, layout = point.z, self.box, self.coordinates.shown
        shown = self.observe(z, point.level)
        perturbed = self.observe(box.move(z, box.inward(z) * point.error), point.level)
        change = np.abs(perturbed - shown) + EPS * np.abs(shown)
        error = np.fmax(change, 0)
        side = box.on_bound(z)
        if side.any():
            side = side + self.dragged(point)
            end = z.copy()
            end[: self.n] = np.where(
                side < 0, box.ends[0], np.where(side > 0, box.ends[1], z[: self.n])
            )
            energy = layout.slices[FREE_ENERGY]
            near = shown[energy] + np.sum(point.extrapolation) * self.problem.unit(FREE_ENERGY, {})
            exact = self.observe(end, point.level)
            shown = np.where(np.isnan(exact), shown, exact)
            shown[energy] = np.where(np.isfinite(exact[energy]), exact[energy], near)
            if not np.isfinite(end).all():
                point = replace(point, error=np.where(np.isfinite(end), point.error, 0))
                error = np.full_like(error, point.error[point.free].max(initial=0))
        on_end = side.any() or self.is_of_lower_rank(point)
        return shown, int(status_of(on_end, self.excess(point) > 1, point.critical)), error

    def dragged(self, point: Point) -> np.ndarray:
        """-1 or +1 for each coordinate that those on bounds take along to an infinite end."""
        box, z, n = self.box, point.z, self.n
        sides, inside = np.zeros(n, int), np.flatnonzero(box.on_bound(z) == 0)
        if np.isinf(box.ends[:, inside]).any() and not point.critical:
            onward = np.where(box.at_infinity(z), z[:n], box.to_end(z))
            move = response(point.hess, inside, box.width(z))[:, :n] @ onward
            end = np.where(move < 0, *box.ends[:, inside])
            grows = np.isinf(end) & (np.abs(move) > DRAGGED * box.size(z)[inside])
            sides[inside[grows]] = np.sign(move[grows])
        return sides
