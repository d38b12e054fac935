"""Least squares inside a box, over a model that may have no state."""

import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

from statmech_jax.core.precision import EPS
from statmech_jax.studies.measurements import Measurements, Trial

RANK_TOLERANCE = 1e-8
"""Below this, a singular value of the Jacobian with unit columns is the solver's own error."""

_CHI2 = attrgetter("chi2")
_HALVINGS = 30


@dataclass(frozen=True)
class Descent:
    """The search for the least sum of squares.

    Attributes:
        size: The norm of data / sigma, which sets the rounding of the residuals.
    """

    data: Measurements
    lower: np.ndarray
    upper: np.ndarray
    size: float

    def movable(self, trial: Trial) -> np.ndarray:
        """Which free controls the data do not press against an end of their range."""
        slope = trial.residuals @ trial.jacobian
        low, high = trial.theta <= self.lower, trial.theta >= self.upper
        return ~((low & (slope > 0)) | (high & (slope < 0)))

    def is_within(self, trial: Trial, errors: float, rounding: float) -> bool:
        """Whether a Gauss-Newton step is below so many standard errors, or within rounding."""
        columns = trial.jacobian[:, self.movable(trial)]
        norms = np.linalg.norm(columns, axis=0)
        basis, singular, _ = np.linalg.svd(columns[:, norms > 0] / norms[norms > 0], False)
        step = np.linalg.norm((trial.residuals @ basis)[singular > RANK_TOLERANCE])
        scatter = math.sqrt(trial.chi2 / trial.residuals.size)
        return bool(step <= errors * scatter + rounding * self.size)

    def least_squares(self, trial: Trial, max_steps: int) -> tuple[Trial, int]:
        """SciPy's dogleg method in a box, which unlike its default can end exactly on a bound."""
        free, trials = self.lower < self.upper, [trial]

        def at(values: np.ndarray) -> Trial:
            theta = trial.theta.copy()
            theta[free] = values
            if (theta != trials[-1].theta).any():
                trials.append(self.data(theta))
            return trials[-1]

        def residuals(values: np.ndarray) -> np.ndarray:
            return np.where(at(values).chi2 < math.inf, at(values).residuals, math.inf)

        def stop(values: np.ndarray) -> None:
            if self.is_within(min(trials, key=_CHI2), 1e-6, 1e-14):
                raise StopIteration

        if not self.is_within(trial, 1e-6, 1e-14):
            solver: Any = optimize.least_squares  # whose defaults pass for its types
            solver(
                residuals,
                trial.theta[free],
                lambda values: at(values).jacobian[:, free],
                bounds=(self.lower[free], self.upper[free]),
                method="dogbox",
                x_scale=_magnitude(np.abs(trial.theta), trial)[free],
                ftol=EPS,
                xtol=None,
                gtol=None,
                max_nfev=max_steps + 1,
                callback=stop,
            )
        return min(trials, key=_CHI2), len(trials) - 1

    def run(self, optimizer: Any, trial: Trial, max_steps: int) -> tuple[Trial, int]:
        """An optax optimiser, on controls in units of their starts, at a curvature near 1."""
        start, scale = trial.theta, _magnitude(np.abs(trial.theta), trial)
        unit = 2 * float(np.linalg.norm(trial.jacobian * scale, 2)) ** 2 or 1.0
        optimizer = optax.with_extra_args_support(optimizer)

        def loss(z: Any) -> Any:
            return self.data.traced_chi2(jnp.clip(z * scale, self.lower, self.upper)) / unit

        @jax.jit
        def update(slope: Any, state: Any, z: Any, value: Any) -> Any:
            try:
                return optimizer.update(slope, state, z, value=value, grad=slope, value_fn=loss)
            except (AttributeError, TypeError, ValueError) as error:
                raise TypeError(
                    "optimizer must take its step from one array of parameters, the gradient and "
                    "the loss. optax.lookahead, which keeps two sets of parameters, and those that "
                    "ask for other functions cannot: give the optimiser that they wrap, or "
                    f"optax.adam(0.05). This one said: {error}"
                ) from error

        # Strong types, so that the second step does not compile again.
        strong = lambda leaf: np.asarray(leaf) if jax.typeof(leaf).weak_type else leaf
        state = jax.tree.map(strong, optimizer.init(jnp.asarray(start / scale)))
        best = trial
        for step in range(max_steps):
            if self.is_within(trial, 1e-4, 1e-12):
                return min(trial, best, key=_CHI2), step
            slope = 2 * trial.residuals @ trial.jacobian * scale * self.movable(trial) / unit
            change, state = update(slope, state, trial.theta / scale, trial.chi2 / unit)
            for length in 0.5 ** np.arange(_HALVINGS):
                theta = trial.theta + length * scale * np.asarray(change)
                if (new := self.data(np.clip(theta, self.lower, self.upper))).chi2 < math.inf:
                    break
            else:
                return best, step
            trial, best = new, min(new, best, key=_CHI2)
        return best, max_steps


def _magnitude(value: np.ndarray, trial: Trial) -> np.ndarray:
    """`value`, or where it is zero, the change that would move the model as far as the data."""
    norms = np.linalg.norm(trial.jacobian, axis=0)
    reach = math.sqrt(trial.chi2) / np.where(norms > 0, norms, math.inf)
    return np.where(value > 0, value, np.where(reach > 0, reach, 1.0))
