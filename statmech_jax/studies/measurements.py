"""The data of a fit and its free controls, checked, as a vector of residuals of a vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from statmech_jax._jax.arrays import is_traced
from statmech_jax.core.controls import as_float, check_names, complete, grid_shape
from statmech_jax.core.domains import arguments
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.problem import trace, value_of
from statmech_jax.core.solution import Solution
from statmech_jax.solver.solve import solve_quietly
from statmech_jax.studies.derivatives import differentiate
from statmech_jax.studies.grid import Arrays
from statmech_jax.studies.layout import require_result, result_shapes


@dataclass(frozen=True)
class Curve:
    """The usable measurements of one result, as flat arrays.

    Attributes:
        entry: Where each one lies in the flattened result.
        point: Where each one lies in the flattened grid.
    """

    values: np.ndarray
    sigma: np.ndarray
    entry: np.ndarray
    point: np.ndarray


@dataclass(frozen=True)
class Trial:
    """The model against the data at one value `theta` of the free controls.

    Attributes:
        residuals: (model - data) / sigma; NaN where the model has no state.
        jacobian: Their derivatives in `theta`.
    """

    theta: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray
    solution: Solution

    @property
    def chi2(self) -> float:
        """The sum of squares, or infinity where the model cannot be fitted from here."""
        with np.errstate(over="ignore"):
            total = float(self.residuals @ self.residuals)
        return total if math.isfinite(total) and np.isfinite(self.jacobian).all() else math.inf


@dataclass(frozen=True)
class Measurements:
    """A least-squares problem.

    Attributes:
        start: The free controls' first values.
        skipped: How many data are missing.
    """

    model: Model
    options: Options | None
    start: Arrays
    fixed: Arrays
    curves: dict[str, Curve]
    skipped: int

    def flatten(self, values: Mapping[str, Any]) -> np.ndarray:
        """Values of the free controls as one vector."""
        return np.concatenate([np.ravel(values[name]) for name in self.start])

    def unflatten(self, theta: Any) -> dict[str, Any]:
        """The inverse of `flatten`."""
        ends = np.cumsum([value.size for value in self.start.values()])
        parts = zip(self.start.items(), ends, strict=True)
        return {name: theta[end - v.size : end].reshape(v.shape) for (name, v), end in parts}

    def __call__(self, theta: np.ndarray) -> Trial:
        pairs = tuple((result, name) for result in self.curves for name in self.start)
        controls = self.fixed | self.unflatten(theta)
        solution, slopes = differentiate(self.model, self.options, controls, pairs)
        residuals, rows = [], []
        for result, curve in self.curves.items():
            value = np.asarray(solution[result]).ravel()[curve.entry]
            residuals.append((value - curve.values) / curve.sigma)
            blocks = [
                np.reshape(np.asarray(slopes[result, n]), (-1, v.size))
                for n, v in self.start.items()
            ]
            rows.append(np.hstack(blocks)[curve.entry] / curve.sigma[:, None])
        jacobian = np.vstack(rows)
        # One datum on a critical point must not stop the fit: the others give the direction.
        singular = ~np.isfinite(jacobian).all(axis=1)
        if 2 * singular.sum() < singular.size:
            jacobian[singular] = 0
        return Trial(theta, np.concatenate(residuals), jacobian, solution)

    def traced_chi2(self, theta: Any) -> Any:
        """The sum of squares as a function that JAX can transform, for optax's line searches."""
        solution = solve_quietly(self.model, self.options, self.fixed | self.unflatten(theta))
        return sum(
            jnp.sum(((solution[result].ravel()[curve.entry] - curve.values) / curve.sigma) ** 2)
            for result, curve in self.curves.items()
        )

    def at_data(self, values: Any) -> np.ndarray:
        """An array over the grid, at each datum."""
        return np.ravel(values)[np.concatenate([curve.point for curve in self.curves.values()])]

    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the free controls' ranges, as far as they do not depend on each other."""
        own = {name: control.dims for name, control in self.model.controls.items()}

        def end(name: str, which: str, sign: int) -> np.ndarray:
            bound, tightest = getattr(self.model.controls[name], which), np.full(own[name], -np.inf)
            if all(n in self.fixed for n in arguments(bound)):
                needs = {n: self.fixed[n] for n in arguments(bound)}
                shape = grid_shape(needs, own)
                spread = {n: np.broadcast_to(v, shape + own[n]) for n, v in needs.items()}
                for i in np.ndindex(shape):
                    value = value_of(bound, {n: v[i] for n, v in spread.items()})
                    tightest = np.fmax(tightest, sign * np.asarray(value, float))
            return sign * tightest

        lower = self.flatten({name: end(name, "lower", 1) for name in self.start})
        return lower, self.flatten({name: end(name, "upper", -1) for name in self.start})


def make_measurements(
    model: Model, data: Any, free: Any, fixed: Any, sigma: Any, options: Options | None
) -> Measurements:
    """Check the arguments of `fit`, and drop the data that are missing."""
    problem, closed = trace(model)
    for name, value, example in (("data", data, "{'m': values}"), ("free", free, "{'J': 1.0}")):
        if not isinstance(value, Mapping) or not value:
            raise TypeError(f"{name} must map at least one name to values, as in {example}.")
    if not isinstance(fixed, Mapping):
        raise TypeError("fixed must map controls to values, as in {'T': temperatures}.")
    if closed or is_traced([dict(data), dict(free), dict(fixed)]):
        raise TypeError("fit cannot run under jit, grad or vmap.")
    check_names(model, free)
    if both := [name for name in free if name in fixed]:
        raise ValueError(f"{both[0]} is both free and fixed: leave it out of one of them.")
    values = complete(model, {**{n: _with_gaps(n, v) for n, v in fixed.items()}, **free})
    own = {name: control.dims for name, control in model.controls.items()}
    start = {name: values.pop(name) for name in free}
    for name, value in start.items():
        if value.shape != own[name] or not np.isfinite(value).all():
            each = f"a finite array of shape {own[name]}" if own[name] else "one finite number"
            raise ValueError(f"free: {name} = {free[name]!r} must be {each}, its starting value.")
    grid = grid_shape(values, own)
    unknown = np.zeros(grid, bool)
    for name, value in values.items():
        unknown |= np.isnan(value).any(axis=tuple(range(-len(own[name]), 0)))
    if isinstance(sigma, Mapping) and set(sigma) != set(data):
        raise ValueError(f"sigma has the names {list(sigma)}, but data has {list(data)}.")

    curves, skipped = {}, 0
    for name in data:
        require_result(problem, name)
        spread = sigma[name] if isinstance(sigma, Mapping) else sigma
        curve, missing = _curve(name, data[name], spread, unknown, result_shapes(problem)[name])
        curves[name], skipped = curve, skipped + missing
    if not any(curve.values.size for curve in curves.values()):
        raise ValueError("data has no value to fit: it is empty, or all of it is missing.")
    return Measurements(model, options, start, values, curves, skipped)


def _with_gaps(name: str, value: Any) -> np.ndarray:
    """`value` as floats, with NaN for `None`."""
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        cells = np.array(value, object)
        value = np.where(np.vectorize(lambda c: c is None, [bool])(cells), np.nan, cells).tolist()
    return as_float(name, value)


def _curve(
    name: str, data: Any, sigma: Any, unknown: np.ndarray, own: tuple[int, ...]
) -> tuple[Curve, int]:
    values = _with_gaps(f"data[{name!r}]", data)
    spread = _with_gaps("sigma", 1.0 if sigma is None else sigma)
    shape = unknown.shape + own
    try:
        # Repeated measurements may add axes, but a datum is never used twice.
        entry = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), values.shape)
    except ValueError:
        raise ValueError(
            f"data[{name!r}] has shape {values.shape}, but the fixed controls give {name} the "
            f"shape {shape}."
        ) from None
    try:
        spread = np.broadcast_to(spread, values.shape)
    except ValueError:
        raise ValueError(
            f"sigma has shape {spread.shape}, but data[{name!r}] has shape {values.shape}."
        ) from None
    point = entry // math.prod(own)
    keep = ~(np.isnan(values) | np.isnan(spread) | unknown.ravel()[point])
    if np.isinf(values[keep]).any():
        raise ValueError(f"data[{name!r}] holds an infinite value. Mark what is missing as NaN.")
    if (bad := spread[keep & ~((spread > 0) & np.isfinite(spread))]).size:
        raise ValueError(f"sigma = {bad[0]} must be positive and finite.")
    return Curve(values[keep], spread[keep], entry[keep], point[keep]), int((~keep).sum())
