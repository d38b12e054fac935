"""The minimum of loss(z) + (z - x)·step⁻¹(z - x)/2 over a vector z, with derivatives of any order.

The minimiser solves z + step ∇loss(z) = x, which needs no inverse of a step that may be singular.
Newton's method finds it, with Armijo's line search.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from statmech_jax._jax.arrays import is_traced, select, without_derivatives
from statmech_jax._jax.batches import largest, total
from statmech_jax._jax.derivatives import batch_like, preserve_custom_jvp
from statmech_jax._jax.small_matrices import is_semidefinite, product, solved
from statmech_jax.bounds.interpreter import vouched_for
from statmech_jax.core.abridged import is_abridged, omitted
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import declare_hazard
from statmech_jax.core.snapshot import snapshot
from statmech_jax.gaussian.covariance import ROUNDING, real_array
from statmech_jax.gaussian.estimates import WIDE, witnessed
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.memory import remembered
from statmech_jax.gaussian.proximal.loss import trace_function
from statmech_jax.gaussian.proximal.minimum import Minimum
from statmech_jax.gaussian.switches import without_switches

_MOST_STEPS = 500  # with those of the line search; down an exponential, a step gains one e-fold
_ARMIJO, _SHRINK = 1e-4, 0.3
_SHORT = 1e-7  # a step, over the size of z, after which Newton's next one is near rounding
_NOISE = 1e-14  # of the derivatives of a loss in which terms of order 1 cancel, as in cross-entropy
_CONCAVE = 1e-9  # a negative curvature, over the largest and the penalty's, that is no rounding


def minimise_vectors(loss: Callable[[Array], Any], x: Any, step: Any) -> Minimum:
    """The minimum for each vector along the last axis of `x`."""
    x, matrix = _checked(x, step)
    if is_abridged():
        given = loss(x.reshape(-1, x.shape[-1])[0]) * (x + matrix.sum(-1))
        z = omitted("z of a vector") * given
        return Minimum(z, z, omitted("value of a vector") * given.sum(-1))
    example = jax.ShapeDtypeStruct(x.shape[-1:], float)
    closed, over_arrays = remembered(
        snapshot(loss, example), partial(_prepare, loss, example.shape)
    )
    found = over_arrays(closed, x, matrix)
    if is_traced(plain := without_derivatives((x, found.value))):
        declare_hazard(
            "sm.prox and sm.moreau of a vector are NaN unless the loss is smooth and convex"
        )
    elif (lost := np.isnan(plain[1]) & np.isfinite(plain[0]).all(-1)).any():
        raise ValueError(
            "loss must be smooth, convex and finite, but is not so between x = "
            f"{np.broadcast_to(plain[0], found.z.shape)[lost][0].tolist()} and its minimiser. "
            "A sum of losses with kinks takes sm.prox without vector=True."
        )
    return found


def _prepare(
    loss: Callable[[Array], Any], shape: tuple[int, ...]
) -> tuple[Closed, Callable[..., Minimum]]:
    f, closed = trace_function(loss, shape)

    def over_arrays(closed: Closed, x: Array, step: Array) -> Minimum:
        one = lambda x, step: (*_minimise(f, closed, x, step),)
        return Minimum(*jnp.vectorize(one, signature="(n),(n,n)->(n),(n),()")(x, step))

    return closed if is_traced(closed) else without_derivatives(closed), jax.jit(over_arrays)


def _checked(x: Any, given: Any) -> tuple[Array, Array]:
    """x, and the step as a symmetric matrix."""
    x, step = real_array("x", x), real_array("step", given)
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"x has shape {x.shape}, but with vector=True it must hold a vector.")
    n = x.shape[-1]
    if step.ndim and step.shape[-2:] != (n, n):
        raise ValueError(
            f"step has shape {step.shape}, but must be a number or a {n} × {n} matrix, since x has "
            f"shape {x.shape}."
        )
    try:
        np.broadcast_shapes(x.shape[:-1], step.shape[:-2])
    except ValueError:
        raise ValueError(
            f"x and step have shapes {x.shape} and {step.shape}, which do not broadcast."
        ) from None
    if is_traced(plain := without_derivatives(given)):
        declare_hazard("sm.prox and sm.moreau are NaN where the step is negative")
    else:
        _require_step(np.asarray(plain, float))
    return x, (step + step.mT) / 2 if step.ndim else step * np.eye(n)


def _require_step(step: np.ndarray) -> None:
    if not step.ndim:
        if not 0 <= step < np.inf:
            raise ValueError(f"step = {step} is outside its range [0, inf).")
        return
    if not np.isfinite(step).all():
        raise ValueError("step must be finite.")
    slack = ROUNDING * abs(step).max((-1, -2))
    if (abs(step - step.mT).max((-1, -2)) > slack).any():
        raise ValueError("step is not symmetric, but must be a positive semidefinite matrix.")
    if ((least := np.linalg.eigvalsh(step)[..., 0]) < -slack).any():
        raise ValueError(
            f"step has the eigenvalue {least.min():.3g}, but must be positive semidefinite."
        )


def _minimise(f: Integrand, closed: Closed, x: Array, step: Array) -> Minimum:
    """For one vector. A monotone map hides no peak, so an average around it may just sample it."""
    with without_switches(), vouched_for():
        found = preserve_custom_jvp(partial(_minimum, f))(x, step, closed)
    factor = witnessed(jnp.ones(()), found.z, jnp.array(WIDE))
    return Minimum(*(factor * part for part in found))


def _tangent(f: Integrand, z: Array, closed: Closed) -> tuple[Array, Array]:
    """The loss and its gradient."""
    return jax.value_and_grad(lambda z: f.function(z, closed)[0])(z)


def _parabola(f: Integrand, z: Array, closed: Closed) -> tuple[Array, Array, Array]:
    """With its Hessian."""
    both = lambda z: ((found := _tangent(f, z, closed))[1], found)
    hessian, (value, slope) = jax.jacfwd(both, has_aux=True)(z)
    return value, slope, hessian


class _Search(NamedTuple):
    """The last accepted point z = x - step y, with the objective there and Newton's step from it.

    Attributes:
        share: How much of that step is tried next.
    """

    z: Array
    y: Array
    objective: Array
    dz: Array
    dy: Array
    decrease: Array
    share: Array
    is_solved: Array
    is_busy: Array


@partial(jax.jit, static_argnums=0)
def _locate(f: Integrand, x: Array, step: Array, closed: Closed) -> Minimum:
    """The minimum, or NaN."""
    size, unit = abs(step).max(), np.eye(len(x))

    def advance(now: _Search) -> _Search:
        z, y = now.z + now.share * now.dz, now.y + now.share * now.dy
        value, slope, hessian = _parabola(f, z, closed)
        objective = value + total(y * (x - z)) / 2
        dz = -solved(product(step, hessian) + unit, z - x + product(step, slope))
        dy = slope + product(hessian, dz) - y
        length, before, scale = total(abs(dz)), total(abs(now.dz)), total(abs(z) + abs(x - z))
        is_short = before <= _SHORT * scale + _NOISE * size
        # Near the minimum the objective is all rounding, but its slope along the step is not.
        is_better = objective <= now.objective - _ARMIJO * now.share * now.decrease
        is_level = objective <= now.objective + _SHORT * (abs(objective) + scale)
        is_better |= is_level & (is_short | (total((slope - y) * now.dz) <= now.decrease / 10))
        is_better &= jnp.isfinite(length + objective)
        is_convex = is_semidefinite(hessian, _CONCAVE * (abs(hessian).max() + 1 / size) + _NOISE)
        # What is left after this step is about length³/before², unless rounding has stalled it.
        is_solved = length * jnp.minimum(length / before, 1) ** 2 <= EPS * scale
        is_solved &= length <= _SHORT * scale
        is_solved |= (length == 0) | (is_short & (before > 0) & (length >= before / 2))
        is_solved &= is_convex
        decrease = total((y - slope) * dz)
        goes_on = is_convex & ~is_solved
        onward = _Search(z, y, objective, dz, dy, decrease, jnp.ones(()), is_solved, goes_on)
        back = now._replace(share=_SHRINK * now.share, is_busy=now.objective < jnp.inf)
        return select(now.is_busy, select(is_better, onward, back), now)

    zero, far = jnp.zeros_like(x), jnp.array(jnp.inf)
    is_valid = is_semidefinite(step, 100 * ROUNDING * size + 1e-300)
    first = _Search(x, zero, far, zero, zero, jnp.zeros(()), jnp.zeros(()), far < 0, is_valid)
    _, last = lax.while_loop(
        lambda state: largest(state[1].is_busy) & (state[0] < _MOST_STEPS),
        lambda state: (state[0] + 1, advance(state[1])),
        (0, first),
    )
    found = Minimum(last.z + last.dz, last.y + last.dy, last.objective - last.decrease / 2)
    return Minimum(*(jnp.where(last.is_solved, part, jnp.nan) for part in found))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimum(f: Integrand, x: Array, step: Array, closed: Closed) -> Minimum:
    return batch_like(_locate(f, x, step, closed), x, step, closed)


@partial(_minimum.defjvp, symbolic_zeros=True)
def _minimum_jvp(f: Integrand, primals: tuple, tangents: tuple) -> tuple[Minimum, Minimum]:
    """The implicit function theorem for z and the slope, and the envelope theorem for the value."""
    (_, step, closed), (dx, dstep, dclosed) = primals, tangents
    found = preserve_custom_jvp(partial(_minimum, f))(*primals)
    z, slope, _ = found
    live = lambda tangent: not isinstance(tangent, SymbolicZero)
    push, dslope, dvalue = jnp.zeros_like(z), jnp.zeros_like(z), jnp.zeros(())
    if pushes := {i: t for i, t in enumerate(dclosed) if live(t)}:
        at = lambda given: _tangent(f, z, tuple(given.get(*c) for c in enumerate(closed)))
        dvalue, dslope = jax.jvp(at, ({i: closed[i] for i in pushes},), (pushes,))[1]
        push -= product(step, dslope)
    if live(dx):
        push, dvalue = push + dx, dvalue + total(slope * dx)
    if live(dstep):
        turned = product(dstep, slope)
        push, dvalue = push - turned, dvalue - total(slope * turned) / 2
    hessian = _parabola(f, z, closed)[2]
    dz = solved(product(step, hessian) + np.eye(len(z)), push)
    return found, Minimum(dz, dslope + product(hessian, dz), dvalue)
