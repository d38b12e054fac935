"""The two Runge–Kutta methods of Diffrax that take the steps, and what limits each.

Dormand and Prince's of order 8 serves until the equations turn out to be stiff, and then Kværnø's
implicit one of order 5. A method works on the rows of a path, with its drift as one more.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Float

from statmech_jax.core.precision import EPS
from statmech_jax.paths.flow import Rows, Vector

NEWTON_ACCURACY = 0.03  # of a stage, as a share of the error that the step may have
NEUTRAL = 100 * EPS  # a real part, over the largest eigenvalue, that may be rounding

EXPLICIT = diffrax.Dopri8(scan_kind="lax")
GAMMA = float(diffrax.Kvaerno5.tableau.a_diagonal[1])  # pyright: ignore[reportOptionalSubscript]


def stiffness(stages: Float[Array, "stages rows scalars"]) -> Array:
    """An explicit step's length times the largest eigenvalue of the Jacobian, as it is felt.

    The last two stages are at the same time, so their rates differ by the Jacobian times the
    difference of their states. That is taken in the rows that obey linear equations.
    """
    before, last = EXPLICIT.tableau.a_lower[-2:]
    states = jnp.tensordot(last - np.append(before, 0), stages[:-1, 1:], 1)
    rates = stages[-1, 1:] - stages[-2, 1:]
    return jnp.nanmax(abs(rates).max(1) / abs(states).max(1))


def jacobian(rates: Callable[[Vector], Vector], x: Vector) -> Float[Array, "scalars scalars"]:
    """The Jacobian, with zeros for infinite slopes."""
    slopes = jax.jacfwd(rates)(x)
    return jnp.where(jnp.isfinite(slopes), slopes, 0)


def fastest_growth(jacobian: Float[Array, "scalars scalars"], is_excited: Array) -> Array:
    """The largest |eigenvalue| of a mode that grows, among the scalars that are perturbed at all.

    An implicit step that is longer than its inverse would damp that mode, and stay on a saddle.
    """
    values = jnp.linalg.eigvals(jnp.where(is_excited & is_excited[:, None], jacobian, 0))
    return jnp.where(values.real > NEUTRAL * abs(values).max(), abs(values), 0).max()


def implicit(jacobian: Float[Array, "scalars scalars"], dt: Array, allowed: Rows) -> Any:
    """The method for one step, whose rows may have the errors `allowed`."""
    factors = lu_factor(np.eye(len(jacobian)) - GAMMA * dt * jacobian)
    chord = _Chord(factors=factors, accuracy=NEWTON_ACCURACY * allowed / (GAMMA * dt))
    return diffrax.Kvaerno5(scan_kind="lax", root_finder=chord)


class _Change(NamedTuple):
    """The size of the last correction over the accuracy, and how many there have been."""

    size: Array
    steps: Array


class _Chord(optx.AbstractRootFinder):
    """The chord method for the rates at a stage, with one matrix for all rows.

    Each row has the same Jacobian in itself, and depends on earlier rows alone. So the method
    converges without the other blocks, which Diffrax's own would factorise too.
    """

    factors: tuple[Array, Array]
    accuracy: Rows
    rtol: ClassVar[float] = 0.0  # pyright: ignore[reportIncompatibleVariableOverride]
    atol: ClassVar[float] = 1.0  # pyright: ignore[reportIncompatibleVariableOverride]
    norm: Callable = eqx.field(default=optx.max_norm, static=True)

    def init(self, *_: Any, **__: Any) -> _Change:
        return _Change(jnp.array(np.inf, float), jnp.array(0, int))

    def step(
        self, fn: Callable, y: Array, args: Any, options: Any, state: _Change, tags: Any
    ) -> tuple[Array, _Change, Any]:
        residual, aux = fn(y, args)
        change = lu_solve(self.factors, residual.T).T
        sizes = abs(change[:-1]) / self.accuracy
        # Derivatives that do not exist must not hold up the path.
        size = jnp.maximum(sizes[0].max(), jnp.nan_to_num(sizes).max())
        return y - change, _Change(size, state.steps + 1), aux

    def terminate(
        self, fn: Callable, y: Array, args: Any, options: Any, state: _Change, tags: Any
    ) -> tuple[Array, optx.RESULTS]:
        return (state.size < 1) & (state.steps > 1), optx.RESULTS.successful

    def postprocess(self, fn: Callable, y: Array, aux: Any, *_: Any, **__: Any) -> tuple:
        return y, aux, {}
