"""`prox` and `moreau`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from statmech_jax._jax.arrays import is_traced, without_derivatives
from statmech_jax._jax.compilation import Kernel, Optimization
from statmech_jax.core.abridged import in_full, is_abridged, omitted
from statmech_jax.core.precision import require_float64
from statmech_jax.core.refinement import declare_hazard
from statmech_jax.core.snapshot import NUMBER, snapshot
from statmech_jax.gaussian.integrand import Closed
from statmech_jax.gaussian.memory import remembered
from statmech_jax.gaussian.proximal.kinks import usual_room
from statmech_jax.gaussian.proximal.loss import Loss, trace_loss
from statmech_jax.gaussian.proximal.minimum import Minimum, minimise
from statmech_jax.gaussian.proximal.outline import Fault, Outline, find_outline
from statmech_jax.gaussian.proximal.vector import minimise_vectors
from statmech_jax.gaussian.switches import without_switches

# Samples on each side of a centre. A fixed loss is examined once, and a traced one at each use.
RUNGS, TRACED_RUNGS = 2000, 120
PARABOLA_RUNGS = 4  # with straight switches, the sides of the kinks show all but the outer pieces
SPARE_ROOM = 32  # for the kinks of a fixed loss, where room that stays empty costs nothing

_FAULTS = {
    Fault.NOWHERE_FINITE: "loss must be finite on an interval, but none was found. If it is a "
    "narrow one, write jnp.where(inside, ..., jnp.inf).",
    Fault.TOO_MANY_KINKS: "loss has more kinks than can be followed. Write it with one "
    "jnp.maximum or jnp.where for each.",
    Fault.JUMP: "loss must be convex, but it jumps at z = {:.6g}.",
    Fault.CONCAVE: "loss must be convex, but its slope falls near z = {:.3g}.",
    Fault.GAP: "loss must be convex, but it is not finite at z = {:.3g}, between places where "
    "it is.",
}


def prox(
    loss: Callable[[Array], Any], x: ArrayLike, step: ArrayLike, *, vector: bool = False
) -> Array:
    """The z that minimises loss(z) + (z - x)²/(2 step).

    It composes with `jit`, `vmap` and derivatives of any order, also in what `loss` closes over,
    and `expect` finds its kinks. Where `jit`, `vmap` or a model hides the values, bad input gives
    NaN in place of an error.

    Args:
        loss: A convex function of one number. It may have kinks, and be `inf` outside an interval.
        x: A number or an array.
        step: At least 0. It broadcasts with `x`.
        vector: If true, `loss` is a smooth convex function of a vector, which lies along the last
            axis of `x`. `step` is then a number or a positive semidefinite matrix, and the penalty
            is (z - x)·step⁻¹(z - x)/2.

    Raises:
        ValueError: `loss` is not convex, or `step` is negative.

    Examples:
        >>> import jax.numpy as jnp
        >>> import statmech_jax as sm
        >>> print(sm.prox(jnp.abs, jnp.array([-3.0, 0.5, 2.0]), 1.0))
        [-2.  0.  1.]
    """
    return _solve(loss, x, step, vector).z


def moreau(
    loss: Callable[[Array], Any], x: ArrayLike, step: ArrayLike, *, vector: bool = False
) -> Array:
    """The Moreau envelope: the minimum over z of loss(z) + (z - x)²/(2 step).

    It takes the arguments of `prox`. Its slope in x is (x - prox)/step, with all its digits at any
    step. At `step = 0` it is the loss.

    Examples:
        >>> import jax.numpy as jnp
        >>> import statmech_jax as sm
        >>> print(sm.moreau(jnp.abs, jnp.array([0.5, 2.0]), 1.0))
        [0.125 1.5  ]
    """
    return _solve(loss, x, step, vector).value


class _Prepared(NamedTuple):
    """A loss, with `minimise` over arrays for traced arguments and for concrete ones."""

    closed: Closed
    outline: Outline
    traced: Callable[..., Minimum]
    concrete: Kernel


def _solve(
    function: Callable[[Array], Any], x: ArrayLike, step: ArrayLike, vector: bool
) -> Minimum:
    require_float64()
    if not callable(function):
        raise TypeError(f"loss = {function!r} must be a function, as in sm.prox(jnp.abs, x, 1.0).")
    if vector not in (True, False):
        raise TypeError(f"vector = {vector!r} must be True or False.")
    if vector:
        return minimise_vectors(function, x, step)
    x, step = _checked(x, step)
    if is_abridged() and (is_traced((x, step)) or not snapshot(function, NUMBER)):
        given = function(jnp.sum(x)) * x * step
        return Minimum(*(omitted(name) * given for name in Minimum._fields))
    with in_full():
        closed, outline, traced, concrete = remembered(
            snapshot(function, NUMBER), lambda: _prepare(function)
        )
        arguments = closed, outline, x, step
        found = (traced if is_traced(arguments) else concrete)(*arguments)
    if not is_traced(plain := without_derivatives((arguments, found.z))):
        _require_roots(*np.broadcast_arrays(*plain[0][2:], plain[1]))
    return found


def _checked(x: Any, step: Any) -> tuple[Any, Any]:
    def real(name: str, value: Any) -> Any:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{name} = {value!r} must be a real number or an array of them.")
        return array.astype(float)

    x, step = real("x", x), real("step", step)
    try:
        np.broadcast_shapes(x.shape, step.shape)
    except ValueError:
        raise ValueError(
            f"x and step have shapes {x.shape} and {step.shape}, which do not broadcast."
        ) from None
    if is_traced(plain := without_derivatives(step)):
        declare_hazard("sm.prox and sm.moreau are NaN where the step is negative")
    elif (bad := (plain < 0) | (plain == np.inf)).any():
        raise ValueError(f"step = {plain[bad][0]} is outside its range [0, inf).")
    return x, step


def _require_roots(x: np.ndarray, step: np.ndarray, z: np.ndarray) -> None:
    if (lost := np.isnan(z) & np.isfinite(x + step)).any():
        raise ValueError(
            f"loss is not convex, or is NaN, near the minimum for x = {x[lost][0]} and step = "
            f"{step[lost][0]}. Write a kink with jnp.abs, avoid an overflow with jnp.logaddexp, "
            "and mark the ends of a domain with jnp.where(inside, ..., jnp.inf)."
        )


def _prepare(function: Callable[[Array], Any]) -> _Prepared:
    loss, closed = trace_loss(function)
    closed = closed if is_traced(closed) else without_derivatives(closed)

    def over_arrays(closed: Closed, outline: Outline, x: Array, step: Array) -> Minimum:
        return Minimum(
            *jnp.vectorize(lambda *point: (*minimise(loss, closed, outline, *point),))(x, step)
        )

    programs = jax.jit(over_arrays), Kernel(over_arrays, Optimization.SOME)
    return _Prepared(closed, _outline(loss, closed), *programs)


def _outline(loss: Loss, closed: Closed) -> Outline:
    room, fixed = usual_room(loss), without_derivatives(closed)
    if is_traced(fixed):
        declare_hazard("sm.prox and sm.moreau are NaN where the loss is not convex")
        with without_switches():
            # An average computes what stands behind `stop_gradient` once for all its nodes.
            is_plain = loss.is_quadratic and (not room or loss.integrand.is_straight)
            rungs = PARABOLA_RUNGS if is_plain else TRACED_RUNGS
            return lax.stop_gradient(jax.jit(partial(find_outline, loss, rungs, room))(fixed))
    find = partial(find_outline, loss, RUNGS, room and room + SPARE_ROOM)
    outline = jax.tree.map(np.asarray, Kernel(find, Optimization.NONE)(fixed))
    if outline.fault:
        raise ValueError(_FAULTS[Fault(int(outline.fault))].format(outline.fault_at))
    return outline.trimmed()
