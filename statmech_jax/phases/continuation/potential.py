"""The free energy over the coordinates and one or two controls, evaluated from NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from statmech_jax._jax.arrays import Array
from statmech_jax.core.options import Options
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import SAFETY
from statmech_jax.core.solution import Solution, Status
from statmech_jax.phases.continuation.box import Box
from statmech_jax.phases.continuation.coordinates import Coordinates
from statmech_jax.solver.states import status_of

NUDGES, LONGEST_NUDGE = (1e-7, 3e-9), 1e-5  # relative steps whose cubes are far below rounding
GOLDEN, SILVER, LEAST_WEIGHT = 0.618034, 0.4142, 0.3  # irrational steps give unrelated directions
LEAST_ULPS = 8  # a change of a few floats is none
CLEARLY = 10  # times an estimated error: more than that error explains
ON_LIMIT = 1e-12  # how far beyond a limit of a control, relative to its size, a point lies on it

_NONE = np.zeros(0)


@dataclass(eq=False)
class Point:
    """The expansion of f at z. Whoever finds it to be a state fills in the last attributes.

    Attributes:
        active: -1 or +1 for a coordinate pressed against its lower or upper end, else 0.
        level: The refinement of the model's averages.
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
    """

    coordinates: Coordinates
    box: Box
    params: Values
    names: tuple[str, ...]
    compiled: tuple[str, ...]
    options: Options
    gauge: Gauge | None = None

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
    def _wiring(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The kernel's input, z's places in it, and those of the derivatives in its output."""
        n, layout = self.n, self.coordinates.controls
        template = np.concatenate([np.zeros(n), layout.join(self.params), [0, 0]])
        places = np.array([*range(n), *(n + layout.slices[name].start for name in self.names)])
        kept = np.array([*range(n), *(n + self.compiled.index(name) for name in self.names)])
        size = n + len(self.compiled)
        return template, places, 1 + kept, 1 + size + size * kept[:, None] + kept

    def _input(self, z: np.ndarray, level: int, probe: int) -> np.ndarray:
        vector = self._wiring[0].copy()
        vector[self._wiring[1]] = z
        vector[-2:] = level, probe
        return vector

    def evaluate(self, z: np.ndarray, active: np.ndarray, level: int, probe: int = 0) -> Point:
        """The expansion at `z`."""
        out = np.asarray(self.coordinates.expand(self.compiled, self._input(z, level, probe)))
        expansion = float(out[0]), out[self._wiring[2]], out[self._wiring[3]]
        return Point(
            z, active, level, *(self.gauge.apply(z, *expansion) if self.gauge else expansion)
        )

    def observe(self, z: np.ndarray, level: int, probe: int = 0) -> np.ndarray:
        """The results at `z`, in the layout `coordinates.shown`."""
        return np.asarray(self.coordinates.observe(self._input(z, level, probe)))

    def nudge(self, z: np.ndarray, active: np.ndarray, seed: int, length: float) -> np.ndarray:
        """An inward step of relative `length`, in a direction with no symmetry."""
        weights = (
            LEAST_WEIGHT + (GOLDEN * np.arange(1, z.size + 1) * (seed + 1) + SILVER * seed) % 1
        )
        step = self.box.inward(z) * weights * length * self.box.size(z)
        step[: self.n] *= active == 0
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
                    f_noise, abs(near.f - point.f - (near.grad + point.grad) @ step / 2)
                )
        rounding = CLEARLY * (noise + 2 * EPS * abs(point.f) / self.box.width(point.z))
        for probe in range(1, 1 + averages * self.problem.averages.probes):
            other = self.evaluate(point.z, point.active, point.level, probe)
            noise = np.fmax(noise, np.abs(other.grad - point.grad))
            f_noise = np.fmax(f_noise, abs(other.f - point.f))
        point.coarse = bool((noise > rounding).any())
        if (side := self.box.on_bound(point.z)).any():
            gaps = np.where(side < 0, *self.box.gaps) * (side != 0)
            f_noise += np.abs(point.grad[: self.n]) @ gaps
        point.noise, point.f_noise = SAFETY * noise, SAFETY * float(f_noise)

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

    def fields(self, points: Sequence[Point], scalar: bool = False) -> dict[str, Any]:
        """The arguments of a `Solution` that holds `points`, or the only one if `scalar`."""
        shown, status, error = map(np.array, zip(*map(self._report, points), strict=True))
        pick = lambda array: jax.device_put(array[0] if scalar else array)
        values = self.coordinates.shown.split(shown)
        f, hidden_end = values.pop("free_energy"), values.pop("status")
        status[(status == Status.OK) & (hidden_end != 0)] = Status.BOUNDARY
        values |= {name: np.asarray(value)[None] for name, value in self.params.items()}
        values |= {n: np.array([p.z[self.n + i] for p in points]) for i, n in enumerate(self.names)}
        return {
            "free_energy": pick(f),
            "status": pick(status.astype(np.int32)),
            "error": pick(error),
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

    def _report(self, point: Point) -> tuple[np.ndarray, int, float]:
        z, box, layout = point.z, self.box, self.coordinates.shown
        shown = self.observe(z, point.level)
        state = self.problem.state
        perturbed = self.observe(box.move(z, box.inward(z) * point.error), point.level)
        change = np.abs(perturbed - shown) + EPS * np.abs(shown)
        error = max(np.fmax.reduce(change[layout.slices[name]], initial=0.0) for name in state)
        side = box.on_bound(z)
        if side.any():
            end = z.copy()
            end[: self.n] = np.where(
                side < 0, box.ends[0], np.where(side > 0, box.ends[1], z[: self.n])
            )
            exact = self.observe(end, point.level)
            exact = np.where(np.isnan(exact), shown, exact)
            energy = layout.slices["free_energy"]
            exact[energy] = np.where(np.isfinite(exact), exact, shown)[energy]
            shown = exact
            error = (
                error if np.isfinite(end).all() else float(point.error[point.free].max(initial=0))
            )
        return shown, int(status_of(side.any(), self.excess(point) > 1, point.critical)), error
