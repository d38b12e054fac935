"""A model as a function of one flat vector, on a box with fixed ends."""

import math
from collections.abc import Callable, Hashable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from statmech_jax._jax.arrays import Array
from statmech_jax._jax.programs import simplified
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.stationarity import residual

AT_ZERO, FLAT = 1e-20, 1e-10  # a distance from 0, and derivatives relative to f, that are none


class Layout:
    """Where named arrays lie in a flat vector."""

    def __init__(self, dims: Mapping[str, tuple[int, ...]]) -> None:
        self.dims = dict(dims)
        edges = np.cumsum([0, *(math.prod(d) for d in dims.values())]).tolist()
        self.slices = {n: slice(a, b) for n, a, b in zip(dims, edges, edges[1:], strict=False)}
        self.size = edges[-1]

    def split(self, flat: Array) -> Values:
        """The arrays in the last axis of `flat`."""
        return {
            n: flat[..., s].reshape(flat.shape[:-1] + self.dims[n]) for n, s in self.slices.items()
        }

    def join(self, values: Values, xp: ModuleType = np) -> Array:
        """The flat vector of one point."""
        return xp.concatenate([xp.ravel(values[n]) for n in self.dims])


class Coordinates:
    """Coordinates y in which no end of a domain moves.

    A variable with constant ends is its own coordinate. One with a dependent end is measured from
    that end, as a fraction of its range if that is finite. Each coordinate depends on outer
    variables only, so the nested curvatures of a stationary point keep their signs.

    A matrix has the entries of X, as `core.matrices` defines it. Those serve as long as its
    equations hold on a bound too. One that is pressed against a bound is *folded*, so that it
    leaves the bound at an ordinary branch point.

    Attributes:
        sense: For each coordinate, +1 if f is minimised over it and -1 if maximised.
        shown: The layout of `results`.
        bounded: The matrices that have a bound.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        variables = problem.variables
        self.variables = Layout({n: v.scalar_dims for n, v in variables.items()})
        self.controls = Layout({n: c.dims for n, c in problem.model.controls.items()})
        dims = problem.dims
        self.shown = Layout(
            {n: dims[n] for n in problem.results} | {"free_energy": (), "status": (), "error": ()}
        )
        self.sense = problem.sense
        self.bounded = {n: domain for n, domain in problem.matrices.items() if domain.is_bounded}
        self._moving = {n for n, v in variables.items() if callable(v.lower) or callable(v.upper)}
        self._moving |= {n for n, v in variables.items() if v.matrix}

    @staticmethod
    def of(problem: Problem) -> "Coordinates":
        """The coordinates of `problem`, made once."""
        return problem.cached(Coordinates, lambda: Coordinates(problem))

    def order_parameters(self, y: Array, params: Values) -> Values:
        """The working variables at the coordinates `y`."""
        x: Values = {}
        for name, value in self.variables.split(y).items():
            if domain := self.problem.matrices.get(name):
                unit = domain.unit(value) if domain.is_folded else domain.symmetric(value)
                value = domain.from_unit(unit, *self._bounds(name, x, params))
            elif name in self._moving:
                origin, unit, _, _ = self._frame(name, x, params)
                value = origin + unit * value
            x[name] = value
        return x

    def results(self, y: Array, params: Values, quadrature: QuadratureLevel) -> Array:
        """What a solution shows, flat. "status" marks a hidden end, and "error" is the model's."""
        x = self.order_parameters(y, params)
        f, observables = self.problem.evaluate(x, params, quadrature)
        change, outputs = self.problem.model.reparametrization, x | observables
        values = self.problem.shown(f, outputs, params)
        values["status"] = outputs[change.boundary] if change and change.boundary else 0.0
        values["error"] = outputs[self.problem.own_error] if self.problem.own_error else 0.0
        return self.shown.join(values, jnp)

    def derivatives(
        self, y: Array, params: Values, names: tuple[str, ...], quadrature: QuadratureLevel
    ) -> tuple[Array, Array, Array]:
        """f, its gradient and its Hessian in the coordinates followed by the controls `names`.

        For equations, the `residual` with a zero for each control, and its Jacobian.
        """
        return self._derivatives(y, params, names, quadrature)[:3]

    def _derivatives(
        self, y: Array, params: Values, names: tuple[str, ...], quadrature: QuadratureLevel
    ) -> tuple[Any, ...]:
        """`derivatives`, and for equations the gradient of f too."""
        moved = lambda z: params | {n: z[y.size + i] for i, n in enumerate(names)}

        def energy(z: Array) -> Array:
            x = self.order_parameters(z[: y.size], moved(z))
            return self.problem.evaluate(x, moved(z), quadrature)[0]

        def gradient(z: Array) -> tuple[Array, tuple[Array, Array]]:
            f, grad = jax.value_and_grad(simplified(energy, z))(z)
            return grad, (f, grad)

        def equations(z: Array) -> tuple[tuple[Array, Array], ...]:
            place = lambda y: self.order_parameters(y, moved(z))
            values, f = residual(
                self.problem, place, jnp.asarray(z[: y.size]), moved(z), quadrature
            )
            return ((f, jnp.pad(values, (0, len(names)))),) * 2

        z = jnp.concatenate([y, jnp.stack([params[n] for n in names])])
        if self.problem.is_equations:
            (f_grad, jacobian), (f, values) = jax.jacfwd(simplified(equations, z), has_aux=True)(z)
            return f, values, jacobian, f_grad
        hess, (f, grad) = jax.jacfwd(gradient, has_aux=True)(z)
        push = jnp.pad(self._push(y, f, grad[: y.size], hess), (0, len(names)))
        return f, grad + push, hess.T + jnp.diag(push)

    def _push(self, y: Array, f: Array, grad: Array, hess: Array) -> Array:
        """A slope and curvature that hold a variable on a regular end at 0 where f is flat."""
        if not (is_regular := self.problem.regular_ends).any():
            return np.zeros(y.size)
        is_flat = abs(grad) + abs(jnp.diag(hess)[: y.size]) <= FLAT * abs(f)
        return jnp.where(is_regular & is_flat & (abs(y) < AT_ZERO), self.sense, 0)

    def margin(self, z: np.ndarray) -> float:
        """The least distance of an eigenvalue from a bound of its matrix, negative beyond it."""
        least = np.inf
        for name, domain in self.bounded.items():
            values = self._spectrum(name, z)[0]
            # Beyond these, a folded matrix only repeats itself.
            lower = -1.0 if domain.is_folded and domain.is_interval else 0.0
            least = min(least, values.min() - lower, domain.largest - values.max())
        return float(least)

    def inside(self, z: np.ndarray, gap: float) -> np.ndarray:
        """The nearest z with a `margin` of `gap`. A folded matrix is inside wherever it is."""
        z = z.copy()
        for name, domain in self.problem.factorised.items():
            values, vectors = self._spectrum(name, z)
            unit = vectors * values.clip(gap, domain.largest - gap) @ vectors.T
            z[self.variables.slices[name]] = domain.entries(unit)
        return z

    def _spectrum(self, name: str, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        entries = np.nan_to_num(z[self.variables.slices[name]])
        return np.linalg.eigh(self.problem.matrices[name].symmetric(entries))

    def expand(self, names: tuple[str, ...], vector: np.ndarray) -> np.ndarray:
        """`_derivatives`, flat, at (y, controls, level, probe).

        One array each way keeps a call at a few tens of microseconds.
        """
        return self._call(Coordinates._flat_derivatives, vector, names)

    def observe(self, vector: np.ndarray) -> np.ndarray:
        """`results`, called as `expand` is."""
        return self._call(Coordinates.results, vector)

    def is_valid(self, params: Values) -> bool:
        """Whether concrete controls are within their ranges."""
        vector = np.concatenate([np.zeros(self.variables.size), self.controls.join(params), [0, 0]])
        return bool(self._call(Coordinates._is_valid, vector))

    def locate(self, x: np.ndarray, controls: Array) -> np.ndarray:
        """Rows of coordinates, lower ends, upper ends and origins, for flat working variables.

        The origin, in units of the coordinate, tells how finely float64 resolves an end.
        """
        if not self._moving:
            return np.asarray(self._locate(x, {}))
        return self._call(Coordinates._locate, np.concatenate([x, controls, [0, 0]]))

    def _locate(self, flat: Array, params: Values, *_: object) -> Array:
        xp, values, rows = flat.__array_namespace__(), self.variables.split(flat), []
        values |= {name: d.symmetric(values[name]) for name, d in self.problem.matrices.items()}
        for name, value in values.items():
            if domain := self.problem.matrices.get(name):
                unit = domain.to_unit(value, *self._bounds(name, values, params))
                y = domain.scalars(unit) if domain.is_folded else domain.entries(unit)
                row = (y, *(xp.full_like(y, end) for end in (-np.inf, np.inf, 0)))
            elif name in self._moving:
                origin, unit, lower, upper = self._frame(name, values, params)
                row = ((value - origin) / unit, lower, upper, origin / unit)
            else:
                row = (value, *self._bounds(name, values, params), xp.zeros_like(value))
            rows.append(xp.stack(row).reshape(4, -1))
        return xp.concatenate(rows, axis=1)

    def _flat_derivatives(
        self, y: Array, params: Values, quadrature: QuadratureLevel, names: tuple[str, ...]
    ) -> Array:
        return jnp.concatenate([a.ravel() for a in self._derivatives(y, params, names, quadrature)])

    def _is_valid(self, y: Array, params: Values, _: QuadratureLevel) -> Array:
        return self.problem.is_valid(params)

    def _bounds(self, name: str, x: Values, params: Values) -> tuple[Array, Array]:
        return self.problem.lower[name](x, params), self.problem.upper[name](x, params)

    def _frame(self, name: str, x: Values, params: Values) -> tuple[Array, Array, Array, Array]:
        """The origin and the unit of a variable's coordinate, and that coordinate's ends."""
        lower, upper = self._bounds(name, x, params)
        has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
        lower, upper = jnp.where(has_lower, lower, 0.0), jnp.where(has_upper, upper, 0.0)
        return (
            jnp.where(has_lower, lower, upper),
            jnp.where(has_lower & has_upper, upper - lower, 1.0),
            jnp.where(has_lower, 0.0, -jnp.inf),
            jnp.where(has_upper, jnp.where(has_lower, 1.0, 0.0), jnp.inf),
        )

    def _call(
        self, method: Callable[..., Array], vector: np.ndarray, *static: Hashable
    ) -> np.ndarray:
        """`method(self, y, params, quadrature, *static)`, compiled for the level in `vector`."""
        kernel = self.problem.for_level(int(vector[-2])).kernel(_on_vector, method, static)
        return np.asarray(kernel(vector, self.problem.constants))


def _on_vector(
    problem: Problem, method: Callable[..., Array], static: tuple, vector: Array, constants: Values
) -> Array:
    coordinates, n = Coordinates.of(problem), problem.size
    params, quadrature = coordinates.controls.split(vector[n:-2]), vector[-2:].astype(np.int32)
    return method(
        coordinates, vector[:n], params | constants, QuadratureLevel(*quadrature), *static
    )
