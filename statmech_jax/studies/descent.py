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
_VANISHED = 1e-3  # the share of its start from which a control may step onto zero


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

    def is_done(self, trial: Trial) -> bool:
        """Whether a further step would gain nothing."""
        return self.is_within(trial, 1e-6, 1e-14)

    def least_squares(self, trial: Trial, max_steps: int) -> tuple[Trial, int]:
        """The minimum, and the number of trials that it took.

        A model may saturate, and a long step would then end where it has no slope to lead back. So
        each round stays within half the size of each control, or of its start if it has no sign.
        """
        floor = np.abs(trial.theta) * np.where((self.lower < 0) & (self.upper > 0), 1, _VANISHED)
        steps = 0
        while steps < max_steps and not self.is_done(trial):
            reach = _magnitude(np.maximum(np.abs(trial.theta), floor), trial) / 2
            trials = self._dogleg(trial, reach, max_steps - steps)
            best, steps = min(trials, key=_CHI2), steps + len(trials) - 1
            if not best.chi2 < trial.chi2 * (1 - 1e-13):
                return best, steps
            trial = best
        return trial, steps

    def _dogleg(self, first: Trial, reach: np.ndarray, max_steps: int) -> list[Trial]:
        """All trials of SciPy's method for a box, which unlike its default can end on a bound."""
        free, trials = self.lower < self.upper, [first]
        low, high = ((end - first.theta) / reach for end in (self.lower, self.upper))

        def at(moves: np.ndarray) -> Trial:
            z = np.zeros(free.size)
            z[free] = moves
            inside = np.clip(first.theta + z * reach, self.lower, self.upper)
            theta = np.where(z <= low, self.lower, np.where(z >= high, self.upper, inside))
            if (theta != trials[-1].theta).any():
                trials.append(self.data(theta))
            return trials[-1]

        def residuals(moves: np.ndarray) -> np.ndarray:
            trial = at(moves)
            return np.where(trial.chi2 < math.inf, trial.residuals, math.inf)

        def stop(moves: np.ndarray) -> None:
            if abs(moves).max() >= 1 or self.is_done(min(trials, key=_CHI2)):
                raise StopIteration

        solver: Any = optimize.least_squares  # whose defaults pass for its types
        solver(
            residuals,
            np.zeros(free.sum()),
            lambda moves: (at(moves).jacobian * reach)[:, free],
            bounds=(np.maximum(low, -1)[free], np.minimum(high, 1)[free]),
            method="dogbox",
            ftol=EPS,
            xtol=None,
            gtol=None,
            max_nfev=max_steps + 1,
            callback=stop,
        )
        return trials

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
