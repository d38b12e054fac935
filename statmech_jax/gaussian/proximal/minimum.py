"""The minimum of loss(z) + (z - x)²/(2 step) for one x, with its derivatives of any order.

The minimiser rests on a kink k for as long as x lies between k + step loss'(k-) and
k + step loss'(k+). Comparing x with these thresholds picks a kink or a smooth piece, and shows an
enclosing average straight switches. All that follows is smooth in x, and is marked so.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from statmech_jax._jax.derivatives import batch_like, preserve_custom_jvp
from statmech_jax.bounds.interpreter import vouched_for
from statmech_jax.gaussian.estimates import WIDE, witnessed
from statmech_jax.gaussian.integrand import Closed
from statmech_jax.gaussian.proximal.kinks import displacement
from statmech_jax.gaussian.proximal.loss import Loss
from statmech_jax.gaussian.proximal.outline import Outline
from statmech_jax.gaussian.proximal.root import find_root
from statmech_jax.gaussian.switches import without_switches

_LEAST_STEP = 1e-100  # divides in place of 0, since the chain rule would turn inf into NaN
_MOST_CONCAVE = 1e-3  # -step loss'' at a root; rounding gives up to 1e-4 at a step of 1e12


class Minimum(NamedTuple):
    """The minimiser, the slope (x - z)/step of the loss there, and the least value."""

    z: Array
    slope: Array
    value: Array


class _Site(NamedTuple):
    """A minimum, and where it lies.

    Attributes:
        rests: Whether it rests on a kink.
        offset: From the minimiser to a point at which the loss is smooth and finite.
    """

    minimum: Minimum
    rests: Array
    offset: Array


def minimise(loss: Loss, closed: Closed, outline: Outline, x: Array, step: Array) -> Minimum:
    """The minimum, or NaN with NaN for derivatives if there is none that can be trusted."""
    kinks, anchor, passed = outline.kinks, outline.anchor, np.zeros((0, 2), bool)
    if len(kinks.z):
        with without_switches():
            moved = lambda z, margin: displacement(loss.integrand, z, margin, closed)
            shifts = jax.vmap(preserve_custom_jvp(moved))(kinks.z, kinks.margin)
            kinks = kinks._replace(z=kinks.z + shifts)
            thresholds = _thresholds(loss, closed, outline._replace(kinks=kinks), step)
        passed = x > thresholds
    with without_switches():
        is_valid = (outline.fault == 0) & (step >= 0) & jnp.isfinite(x + step)
        rests = passed[:, 0] & ~passed[:, 1]
        kink = jnp.where(rests & (jnp.cumsum(rests) == 1), kinks.z, 0).sum() if len(rests) else 0.0
        given = jnp.where(is_valid, x, anchor), jnp.where(is_valid, step, 0), closed, kink
        with vouched_for():
            site = preserve_custom_jvp(partial(_minimum, loss))(*given, outline, passed)
        factor = jnp.where(is_valid & ~jnp.isnan(site.minimum.z), 1, jnp.nan)
        if not loss.is_quadratic:  # the map can turn sharply only where the loss does
            point, fixed = lax.stop_gradient((site.minimum.z + site.offset, closed))
            factor = witnessed(factor, loss.integrand.function(point, fixed), jnp.array(WIDE))
        return Minimum(*(factor * part for part in site.minimum))


def _thresholds(loss: Loss, closed: Closed, outline: Outline, step: Array) -> Array:
    """For each kink, the x at which the minimiser arrives on it and the x at which it leaves."""
    kinks, walls = outline.kinks, outline.walls
    unused = ~kinks.used[:, None]
    _, slopes = loss.tangents(jnp.where(walls | unused, outline.anchor, kinks.sides), closed)
    slopes = jnp.where(outline.corners[:, None], slopes, slopes.mean(axis=1, keepdims=True))
    never = jnp.where(unused, np.inf, jnp.where(walls, np.array([-np.inf, np.inf]), 0))
    return kinks.z[:, None] + step * slopes + never


@partial(jax.jit, static_argnums=0)
def _locate(
    loss: Loss, closed: Closed, outline: Outline, passed: Array, x: Array, step: Array
) -> _Site:
    """The minimum on the kink or the piece that the `passed` thresholds pick."""
    kinks, (arrived, left) = outline.kinks, passed.T
    below, above = kinks.sides.T
    # On a kink, the piece shrinks to one point beside it.
    on = arrived & ~left
    beside = jnp.where(outline.walls[:, 1], below, above)
    low = jnp.where(on, beside, above).max(where=arrived, initial=-np.inf)
    high = jnp.where(on, beside, below).min(where=kinks.used & ~left, initial=np.inf)
    point = find_root(loss, x, step, closed, (low, high), outline.anchor)
    touched = kinks.used & ((point == below) | (point == above))
    z = jnp.where(touched.any(), kinks.z.max(where=touched, initial=-np.inf), point)

    value, slope, curvature = loss.parabola(point, closed)
    rests = on.any()
    # A slope of NaN marks a kink that the formula does not show, as that of sqrt(z**2).
    z = jnp.where(~rests & ((step * curvature < -_MOST_CONCAVE) | jnp.isnan(slope)), jnp.nan, z)
    value += jnp.where(touched.any(), slope * (z - point), 0)
    # Of the two forms of the slope, this takes the one that an error in z changes less.
    stiff = rests | (step * curvature > 1)
    slope = jnp.where(stiff, (x - z) / jnp.maximum(step, _LEAST_STEP), slope)
    penalty = jnp.where(rests, x - z, step * slope) * slope / 2
    value = jnp.where(step > 0, value + penalty, loss.tangent(x, closed)[0])
    return _Site(Minimum(z, slope, value), rests, point - z)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimum(
    loss: Loss, x: Array, step: Array, closed: Closed, kink: Array, outline: Outline, passed: Array
) -> _Site:
    return batch_like(_locate(loss, closed, outline, passed, x, step), x, step, closed, kink)


@partial(_minimum.defjvp, symbolic_zeros=True)
def _minimum_jvp(loss: Loss, primals: tuple, tangents: tuple) -> tuple[_Site, _Site]:
    """The implicit function theorem for z and the slope, and the envelope theorem for the value."""
    _, step, closed, *_ = primals
    site = preserve_custom_jvp(partial(_minimum, loss))(*primals)
    z, slope, _ = site.minimum
    point, rests = z + site.offset, site.rests
    _, own_slope, curvature = loss.parabola(point, closed)
    give = jnp.where(rests, 0, 1 / (1 + step * jnp.where(rests, 0, curvature)))
    stiffness = jnp.where(rests, 1 / jnp.where(rests & (step > 0), step, 1), curvature * give)

    live = lambda tangent: not isinstance(tangent, SymbolicZero)
    dx, dstep, dclosed, dkink, *_ = tangents
    changes = []
    if live(dx):
        changes += [(give * dx, stiffness * dx, slope * dx)]
    if live(dstep):
        changes += [tuple(-slope * a * dstep for a in (give, stiffness, slope / 2))]
    if live(dkink):
        changes += [tuple(rests * a * dkink for a in (1.0, -stiffness, own_slope - slope))]
    if pushes := {i: t for i, t in enumerate(dclosed) if live(t)}:
        at = lambda given: loss.tangent(point, tuple(given.get(*c) for c in enumerate(closed)))
        dvalue, dslope = jax.jvp(at, ({i: closed[i] for i in pushes},), (pushes,))[1]
        changes += [(-step * give * dslope, give * dslope, dvalue)]
    still = jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), site)
    moved = Minimum._make(map(sum, zip(*changes, strict=True))) if changes else still.minimum
    return site, still._replace(minimum=moved)
