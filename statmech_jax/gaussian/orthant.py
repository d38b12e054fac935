"""`orthant`: the probability that a normal vector is positive, with its derivatives.

Each derivative is a density times such a probability of fewer entries (Plackett, 1954).
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from statmech_jax._jax.derivatives import batch_like, preserve_custom_jvp
from statmech_jax.bounds.interpreter import vouched_for
from statmech_jax.core.precision import EPS
from statmech_jax.gaussian.covariance import ROUNDING, real_array, require_covariance
from statmech_jax.gaussian.estimates import WIDE, witnessed
from statmech_jax.gaussian.normal import density
from statmech_jax.gaussian.polyhedra import OTHERS, angle, corner, residual, wedge
from statmech_jax.gaussian.special import UNDERFLOW, tail
from statmech_jax.gaussian.switches import without_switches

_CERTAIN = 1e100  # mean over deviation, for an entry that has no variance


def orthant(mean: ArrayLike, cov: ArrayLike) -> Array:
    """The probability that all entries of a normal vector are positive.

    It keeps its relative accuracy in the tails, and has derivatives of any order.

    Args:
        mean: Two or three numbers.
        cov: Their covariance matrix, which may be singular.

    Raises:
        ValueError: If `cov` is no covariance. Where it is traced, the result is NaN.

    Examples:
        >>> import statmech_jax as sm
        >>> print(sm.special.orthant([0, 0], [[1, 0.5], [0.5, 1]]).round(10))
        0.3333333333
    """
    m, c = real_array("mean", mean), real_array("cov", cov)
    if m.shape not in ((2,), (3,)):
        raise ValueError(
            f"mean has shape {m.shape}, but must be a vector of 2 or 3 numbers. For one number use "
            "sm.special.tail, and for many vectors jax.vmap."
        )
    if c.shape != 2 * m.shape:
        raise ValueError(f"cov has shape {c.shape}, but this mean needs {2 * m.shape}.")
    require_covariance("cov", cov)
    return _of_moments(m, c)


@jax.jit
def _of_moments(mean: Array, cov: Array) -> Array:
    # An enclosing average takes an inequality for a kink, so there is none outside `_orthant`.
    is_certain = jnp.diag(cov) == 0
    sd = jnp.sqrt(jnp.where(is_certain, 1, jnp.diag(cov)))
    h = jnp.where(is_certain, _CERTAIN * jnp.where(mean == 0, -1, mean), mean / sd)
    i, j = (OTHERS if len(mean) == 3 else OTHERS[2:]).T
    cosines = (cov[i, j] + cov[j, i]) / (2 * sd[i] * sd[j])
    cosines *= jnp.where((is_certain[i] | is_certain[j]) & (cosines != 0), jnp.nan, 1)
    with without_switches():
        turns = jnp.tanh(_steep_directions(*lax.stop_gradient((h, cosines))) / 3)
        with vouched_for():
            value = preserve_custom_jvp(partial(_orthant, True))(h, cosines)
        return witnessed(value, turns, jnp.array(WIDE))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _orthant(checked: bool, h: Array, cosines: Array) -> Array:
    """For unit variances. Of three correlations, each is that of the other two entries."""
    return batch_like(_value(checked, h, cosines), h, cosines)


@partial(jax.jit, static_argnums=0)
def _value(checked: bool, h: Array, cosines: Array) -> Array:
    h = jnp.clip(h, -UNDERFLOW, UNDERFLOW)
    value = jnp.clip(wedge(h, cosines[0]) if len(h) == 2 else corner(h, cosines), 0, 1)
    return jnp.where(_is_possible(cosines), value, jnp.nan) if checked else value


def _is_possible(cosines: Array) -> Array:
    """Whether unit vectors have these scalar products, within rounding."""
    c = cosines / (1 + ROUNDING)
    fits = (jnp.abs(c) <= 1).all()
    if len(c) == 1:
        return fits
    return fits & ((c[0] - c[1] * c[2]) ** 2 <= (1 - c[1] ** 2) * (1 - c[2] ** 2))


@partial(_orthant.defjvp, symbolic_zeros=True)
def _orthant_jvp(checked: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value = preserve_custom_jvp(partial(_orthant, checked))(*primals)
    pairs = zip(_slopes(*primals), tangents, strict=True)
    change = sum((slope * t).sum() for slope, t in pairs if not isinstance(t, SymbolicZero))
    return value, jnp.where(jnp.isnan(value), jnp.nan, 1) * change


def _slopes(h: Array, cosines: Array) -> tuple[Array, Array]:
    """The derivatives in h and in the correlations."""
    h, cosines = _within_reach(h), cosines + lax.stop_gradient(angle(cosines)[0] - cosines)
    sines = _sine(cosines)
    if len(h) == 2:
        p = _within_reach(_conditional(h[::-1], h, cosines))
        return density(h) * tail(-p), density(h[:1]) * density(p[:1]) / sines
    p, inner = _on_faces(h, cosines)
    last = _conditional(p[:, ::-1], p, inner[:, None])
    p, face = _within_reach(p), preserve_custom_jvp(partial(_orthant, False))
    edges = density(h)[:, None] * density(p) / sines[OTHERS[:, ::-1]] * tail(-last)
    # Each edge lies on two faces: take the one that says less about the third entry.
    one, other = edges[[1, 0, 0], [1, 1, 0]], edges[[2, 2, 1], [1, 0, 0]]
    along = jnp.where(sines[OTHERS[:, 1]] > sines[OTHERS[:, 0]], one, other)
    return density(h) * jax.vmap(face)(p, inner[:, None]), along


def _conditional(h: Array, known: Array, cosine: Array) -> Array:
    """h of one entry, given that another is 0."""
    return (h - cosine * known) / _sine(cosine)


def _on_faces(h: Array, cosines: Array) -> tuple[Array, Array]:
    """Given that one of three entries is 0: h of the other two, and their correlation."""
    c = cosines[OTHERS[:, ::-1]]
    s = _sine(c)
    inner = residual(cosines, c[:, 1], c[:, 0], s[:, 0]) / s[:, 1]
    return _conditional(h[OTHERS], h[:, None], c), inner


def _steep_directions(h: Array, cosines: Array) -> Array:
    """Linear forms of the mean, on whose scale the probability is smooth."""
    if len(h) == 2:
        return jnp.append(h, _conditional(h[1], h[0], cosines))
    p, inner = _on_faces(h, cosines)
    return jnp.concatenate([h, p[[0, 0, 1], [0, 1, 1]], _conditional(p[:, 1], p[:, 0], inner)])


def _sine(cosine: Array) -> Array:
    """No less than rounding resolves, so that a diverging derivative is huge but finite."""
    square = (1 - cosine) * (1 + cosine)
    return jnp.sqrt(jnp.where(square < EPS, EPS, square))


def _within_reach(x: Array) -> Array:
    return jnp.where(jnp.abs(x) > UNDERFLOW, UNDERFLOW * jnp.sign(lax.stop_gradient(x)), x)
