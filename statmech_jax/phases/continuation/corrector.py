"""Newton's method for the equations of a curve or of a special point.

The solver's step goes downhill to a stable state. Continuation must also converge to unstable
states, and to folds where a curvature vanishes, so this one finds a root of any index. It is the
one iteration behind `branches`, `phase_diagram` and `Transition.at`, and under a trace it compiles.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from statmech_jax._jax.arrays import Array, cond, while_loop
from statmech_jax.core.precision import EPS
from statmech_jax.core.progress import advance
from statmech_jax.phases.continuation.box import Box, Vector

SHARPEST = 2e-14  # a step, relative to `Box.size`, below which a special point has converged
ROUNDING = 1e-11  # a step that is accepted without a look at the noise, once steps stop shrinking
NOISY = 1e-3  # a step above which no noise is to blame
CONTRACTION = 3  # steps that shrink by less have stalled
DIVERGING = 1e-9  # a step from which on growth is no rounding

Evaluation = TypeVar("Evaluation")


class Linearization(NamedTuple, Generic[Evaluation]):
    """The equations at one point.

    Attributes:
        matrix: Their Jacobian in the unknowns, with a last row for each plane that holds the root.
        evaluation: Whatever else the caller wants to keep.
    """

    residual: Float[Any, " equations"]
    matrix: Float[Any, "unknowns unknowns"]
    evaluation: Evaluation


class Correction(NamedTuple, Generic[Evaluation]):
    """The state of the iteration. At its end, `u` is where `linear` was taken.

    Attributes:
        inverse: That of `linear.matrix`.
        step: Newton's step from `u`.
        length: Its largest component, relative to `Box.size` and beyond rounding.
    """

    u: Vector
    linear: Linearization[Evaluation]
    inverse: Float[Array, "unknowns unknowns"]
    step: Vector
    length: Float[Any, ""]
    steps_left: Int[Any, ""]
    converged: Bool[Any, ""]


def find_root(
    linearize: Callable[[Vector], Linearization[Evaluation]],
    box: Box,
    start: Vector,
    unknowns: Int[np.ndarray, " unknowns"],
    *,
    steps: int | Array,
    accuracy: float = SHARPEST,
    radius: float = np.inf,
    growth: float = np.inf,
    noise: Callable[[Vector, Linearization[Evaluation]], Vector] | None = None,
) -> Correction[Evaluation]:
    """Iterate from `start`, in the components `unknowns`.

    Args:
        linearize: The equations.
        box: The geometry of their arguments.
        start: The first guess.
        unknowns: The indices of the components that may change.
        steps: The most evaluations.
        accuracy: The relative step at which to stop.
        radius: How far the root may lie from `start`.
        growth: How much longer a step may be than the one before.
        noise: The rounding error of the equations. Steps that it explains count as converged.
    """
    xp, width = start.__array_namespace__(), box.width(start)
    spread = np.eye(start.size)[:, unknowns]

    def iterate(before: Correction[Evaluation]) -> Correction[Evaluation]:
        u, linear = before.u, linearize(before.u)
        inverse = scaled_inverse(linear.matrix, width[unknowns])
        response = spread @ inverse[:, : linear.residual.size]
        step = -response @ linear.residual
        left = xp.abs(step) - box.overshoot(u, step)
        floor = accuracy * box.size(u) + 2 * EPS * xp.abs(u)
        length = accuracy * (left / floor).max()
        moved = cond(length <= accuracy, lambda: u, lambda: box.move(u, step))
        stuck = (moved == u).all()
        stalled = (stuck | (before.length < CONTRACTION * length)) & (length < NOISY)
        converged = (length <= accuracy) | (stalled & (length < ROUNDING))
        if noise:
            is_noise = lambda noise=noise: (
                left <= floor + 2 * xp.abs(response) @ noise(u, linear)
            ).all()
            converged = cond(stalled & ~converged, is_noise, lambda: converged)
        diverges = (length > growth * before.length) & (before.length > DIVERGING)
        near = (((moved - start) / width) ** 2).sum() <= radius**2
        goes_on = ~converged & ~stuck & ~diverges & near & (before.steps_left > 1)
        return Correction(
            u=xp.where(goes_on, moved, u),
            linear=linear,
            inverse=inverse,
            step=step,
            length=length,
            steps_left=goes_on * (before.steps_left - 1),
            converged=converged,
        )

    linear: Any = (
        None if xp is np else jax.tree.map(xp.zeros_like, jax.eval_shape(linearize, start))
    )
    first = Correction(
        u=start,
        linear=linear,
        inverse=xp.zeros((len(unknowns), len(unknowns))),
        step=xp.zeros_like(start),
        length=xp.asarray(np.inf),
        steps_left=xp.asarray(steps, int),
        converged=xp.asarray(False),
    )
    advance()
    with np.errstate(all="ignore"):
        return while_loop(lambda now: now.steps_left > 0, iterate, first)


def equilibrated(matrix: Array, width: Array) -> tuple[Array, Array]:
    """The matrix in units of `width`, with each row divided by its largest entry, and those."""
    scaled = matrix * width
    rows = abs(scaled).max(axis=1, initial=0.0)
    return scaled / rows[:, None], rows


def scaled_inverse(matrix: Float[Any, "n n"], width: Vector) -> Float[Any, "n n"]:
    """The inverse of a matrix whose rows differ greatly in size, and NaN if it has none."""
    xp = matrix.__array_namespace__()
    with np.errstate(all="ignore"):
        scaled, rows = equilibrated(matrix, width)
        try:
            inverse = xp.linalg.inv(scaled) * width[:, None] / rows
        except np.linalg.LinAlgError:
            return matrix * np.nan
    return xp.where(xp.isfinite(inverse).all(), inverse, np.nan)


def axis(size: int, index: int | np.integer) -> np.ndarray:
    """The normal that fixes one component of z."""
    normal = np.zeros(size)
    normal[index] = 1.0
    return normal
