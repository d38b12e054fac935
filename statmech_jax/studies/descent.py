"""Least squares with optax, inside a box, over a model that may have no state."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from statmech_jax.studies.measurements import Measurements, Trial

RANK_TOLERANCE = 1e-8
"""Below this, a singular value of the Jacobian with unit columns is the solver's own error."""

_MEMORY = 6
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

    def lbfgs(self, trial: Trial, max_steps: int) -> tuple[Trial, int]:
        """L-BFGS, restarted every few steps in coordinates in which the problem is round."""
        start, signed, steps = trial.theta, (self.lower <= 0) & (self.upper >= 0), 0
        while steps < max_steps and not self.is_within(trial, 1e-6, 1e-14):
            before = trial
            # A control moves by about its own size, or that of its start if it passes through zero.
            scale = _magnitude(np.maximum(np.abs(trial.theta), np.abs(start) * signed), trial)
            for share in (1.0, 1e-3):
                basis = self._round(trial, share * scale)
                trial, taken = self._cycle(trial, basis, min(_MEMORY, max_steps - steps))
                steps += taken
                if trial.chi2 < before.chi2 * (1 - 1e-13):
                    break
            else:
                break
        return trial, steps

    def _round(self, trial: Trial, scale: np.ndarray) -> np.ndarray:
        """Directions in which the damped Gauss-Newton matrix is the identity."""
        free = self.movable(trial)
        while True:
            scaled = trial.jacobian * scale * free
            # Damping by the slope keeps a step within half of `scale`, and vanishes at a minimum.
            damping = math.sqrt(2 * np.linalg.norm(trial.residuals @ scaled)) or 1.0
            triangle = np.linalg.qr(np.vstack([scaled, damping * np.eye(free.size)]), "r")
            basis = (scale * free)[:, None] * np.linalg.inv(triangle)
            step = -basis @ (trial.residuals @ trial.jacobian @ basis)
            out = ((trial.theta <= self.lower) & (step < 0)) | (
                (trial.theta >= self.upper) & (step > 0)
            )
            if not out.any():
                return basis
            free = free & ~out

    def _cycle(self, trial: Trial, basis: np.ndarray, max_steps: int) -> tuple[Trial, int]:
        first, update = _lbfgs(trial.theta.size)
        state, z = first, np.zeros(trial.theta.size)
        slope = trial.residuals @ trial.jacobian @ basis
        for step in range(max_steps):
            direction, state = update(slope, state, z)
            direction = -np.asarray(direction)
            found = self._backtrack(trial, basis @ direction) if slope @ direction < 0 else None
            if found is None:
                return trial, step
            trial, length = found
            z, slope = z + length * direction, trial.residuals @ trial.jacobian @ basis
            at_end = ((trial.theta <= self.lower) | (trial.theta >= self.upper)) & basis.any(axis=1)
            if at_end.any() or self.is_within(trial, 1e-6, 1e-14):
                return trial, step + 1
        return trial, max_steps

    def _backtrack(self, trial: Trial, step: np.ndarray) -> tuple[Trial, float] | None:
        """A line search outside jit: those of optax would compile the solver for each fit."""
        for length in 0.5 ** np.arange(_HALVINGS):
            theta = np.clip(trial.theta + length * step, self.lower, self.upper)
            expected = 2 * trial.residuals @ trial.jacobian @ (theta - trial.theta)
            if -1e-15 * trial.chi2 <= expected <= 0:
                return None
            if expected < 0 and (new := self.data(theta)).chi2 <= trial.chi2 + 1e-4 * expected:
                return new, length
        return None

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
                return min(trial, best, key=lambda t: t.chi2), step
            slope = 2 * trial.residuals @ trial.jacobian * scale * self.movable(trial) / unit
            change, state = update(slope, state, trial.theta / scale, trial.chi2 / unit)
            for length in 0.5 ** np.arange(_HALVINGS):
                theta = trial.theta + length * scale * np.asarray(change)
                if (new := self.data(np.clip(theta, self.lower, self.upper))).chi2 < math.inf:
                    break
            else:
                return best, step
            trial, best = new, min(new, best, key=lambda t: t.chi2)
        return best, max_steps


def _magnitude(value: np.ndarray, trial: Trial) -> np.ndarray:
    """`value`, or where it is zero, the change that would move the model as far as the data."""
    norms = np.linalg.norm(trial.jacobian, axis=0)
    reach = math.sqrt(trial.chi2) / np.where(norms > 0, norms, math.inf)
    return np.where(value > 0, value, np.where(reach > 0, reach, 1.0))


@cache
def _lbfgs(size: int) -> tuple[Any, Callable[..., Any]]:
    method = optax.scale_by_lbfgs(_MEMORY, scale_init_precond=False)
    return jax.tree.map(np.asarray, method.init(jnp.zeros(size))), jax.jit(method.update)
