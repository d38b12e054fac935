"""The data of a fit and its free controls, as a vector of residuals of a vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from statmech_jax.core.controls import grid_shape
from statmech_jax.core.domains import arguments
from statmech_jax.core.labels import Labels
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.problem import value_of
from statmech_jax.core.solution import Solution, has_state
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.solve import solve_quietly
from statmech_jax.studies.derivatives import differentiate
from statmech_jax.studies.grid import Arrays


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
        labels: Those of the grid of the fixed controls.
    """

    model: Model
    options: Options | None
    start: Arrays
    fixed: Arrays
    curves: dict[str, Curve]
    skipped: int
    labels: Labels | None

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
            value = np.where(has_state(np.ravel(solution.status))[curve.point], value, np.nan)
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
        solution = solve_quietly(
            prepare(self.model, self.options, self.fixed | self.unflatten(theta))
        )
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
