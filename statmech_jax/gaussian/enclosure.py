"""Bounds on an integrand over a disc, with samples in place of what has no bound.

Where the interpreter leaves a `Gap`, the radius is the spread of that value over a few real points.
What goes into the gap must still be bounded, so the rest of the program keeps its guarantee.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from statmech_jax._jax.batches import in_lanes
from statmech_jax._jax.programs import Program, label, simplified
from statmech_jax.bounds.balls import Ball, Form, Logarithm
from statmech_jax.bounds.interpreter import Estimate, Gap, bound
from statmech_jax.gaussian.switches import is_restated

WIDE = 100.0  # in place of the finest panel of an average that has needed no narrow one
_SAMPLES = "samples"  # the name of their axis
_OVERGROWN = 1e8  # a bound over the values seen, which shows a peak between the samples
_RIDGE = 0.15  # an inner panel so narrow that no single peak needs it on two distant lines
_TINY = 1e-300


class Disc(NamedTuple):
    """Where bounds are wanted, with the lanes last.

    Attributes:
        rounding: That of a point near the centre.
        spread: The samples lie this far from the centre, on both sides of each axis.
        unit: The standard deviation of a scalar x, or 0 if inner averages need no watching.
    """

    centre: Array
    radius: Array
    rounding: Array
    spread: Array
    unit: Array


class Bounds(NamedTuple):
    """One result of a program, on a `Disc`.

    Attributes:
        rounding: A bound on its rounding error at the centre.
        logarithm: Of its largest modulus on the disc, if the program `grows`.
        may_vanish: Whether it may have a zero there, likewise. This holds where it overflows too.
    """

    centre: Array
    radius: Array
    rounding: Array
    logarithm: Array
    may_vanish: Array


@dataclass(frozen=True)
class Enclosure:
    """The bounds of a program whose last argument is x.

    Attributes:
        gaps: Those that it fills by samples. A proximal map's root is known to be smooth.
        is_exact: For each result, whether it is constant from one break to the next.
        grows: Whether a result may grow exponentially, and so outgrow a density.
    """

    bounds: Callable[[Sequence[Any], Disc], list[Bounds]]
    gaps: frozenset[Gap]
    is_exact: Sequence[bool]
    grows: bool

    @staticmethod
    def of(program: Program) -> "Enclosure":
        """Read a program."""
        met: list[tuple[Gap, JaxprEqn]] = []
        results: list[Ball] = []

        def note(gap: Gap, eqn: JaxprEqn, _: Sequence[Ball], values: Sequence[Array]) -> list[Ball]:
            met.append((gap, eqn))
            return [Ball(value, jnp.full(value.shape, jnp.inf)) for value in values]

        def balls(estimate: Estimate, closed: Sequence[Any], disc: Disc) -> list[tuple[Array, ...]]:
            # A grid only asks whether a peak lies between its nodes.
            x = Ball(disc.centre, disc.radius, form=Form.AFFINE, is_real=disc.centre.ndim > 0)
            found = [*map(Ball.of, bound(program, [*closed, x], estimate))]
            results[:] = found
            grows = any(ball.grows for ball in found)
            logs = [
                b.logarithm if grows else Logarithm(b.radius, b.radius, b.radius) for b in found
            ]
            return [(b.centre, b.radius, *ln[1:]) for b, ln in zip(found, logs, strict=True)]

        *closed, x = program.example
        example = closed, Disc(x, x, x, x, jax.ShapeDtypeStruct((), float))
        on_disc = simplified(partial(balls, note), *example)
        axes = np.eye(x.size).reshape(-1, *x.shape, 1)
        # The centre, both sides of each axis, and two distant lines, in spreads and in units.
        near, far = (
            np.concatenate([0 * axes[:1], axes, -axes]),
            np.zeros((1 + 2 * x.size, *x.shape, 1)),
        )
        if not x.shape and any(_is_inner_average(eqn) for _, eqn in met):
            near, far = np.vstack([near, [[0], [0]]]), np.vstack([far, [[-1], [1]]])
        if met:
            sampled = lambda closed, disc: balls(partial(_from_samples, disc), closed, disc)
            on_disc = simplified(sampled, *example, axes=[(_SAMPLES, len(near))])

        def bounds(closed: Sequence[Any], disc: Disc) -> list[Bounds]:
            def around(centre: Array, radius: Array) -> list[tuple[Array, ...]]:
                return in_lanes(on_disc, list(closed), disc._replace(centre=centre, radius=radius))

            def within(radius: Array) -> list[tuple[Array, ...]]:
                if not met:
                    return around(disc.centre, radius)
                centres = disc.centre + near * disc.spread + far * disc.unit
                found = jax.vmap(around, (0, None), axis_name=_SAMPLES)(centres, radius)
                return jax.tree.map(lambda a: a[0], found)

            radii = np.array([1, 0]).reshape(2, *[1] * disc.radius.ndim) * disc.radius
            found = jax.vmap(within)(radii + disc.rounding)
            return [
                Bounds(c[0], r[0], r[1], most[0], ~(turn[0] < jnp.inf))
                for c, r, turn, most in found
            ]

        gaps = frozenset(gap for gap, eqn in met if gap is not Gap.SMOOTH and not is_restated(eqn))
        is_exact, grows = [b.is_exact for b in results], any(b.grows for b in results)
        results.clear()
        return Enclosure(bounds, gaps, is_exact, grows)


def _is_inner_average(eqn: JaxprEqn) -> bool:
    return label(eqn) == "_witnessed" and not is_restated(eqn)


def _from_samples(
    disc: Disc, gap: Gap, eqn: JaxprEqn, sources: Sequence[Ball], values: Sequence[Array]
) -> list[Ball]:
    """An `Estimate`, in each member of a batch of samples. The first member is the centre."""
    is_near = lax.axis_index(_SAMPLES) <= 2 * disc.centre.size
    stretch = jnp.where(disc.spread > 0, disc.radius / disc.spread, 0).sum()

    def spread(value: Array) -> Array:
        if jnp.iscomplexobj(value):
            return spread(value.real) + spread(value.imag)
        highest = lambda v: lax.pmax(jnp.where(is_near, v, -jnp.inf), _SAMPLES)
        return jnp.maximum(highest(value) - value, highest(-value) + value)

    is_bounded = jnp.array(True)
    for a in sources:
        is_tame = a.radius <= _OVERGROWN * (1 + abs(a.centre) + spread(a.centre))
        is_bounded &= (is_tame | ~jnp.isfinite(a.centre)).all()
    if _is_inner_average(eqn) and not disc.centre.ndim:
        is_bounded &= _has_no_peak_between_lines(disc, sources[-1].centre, is_near)
    nothing = jnp.where(is_bounded, 0, jnp.inf)

    def logarithm(value: Array) -> Logarithm:
        centre, is_flipped = jnp.log(abs(value) + _TINY), spread(1.0 * (value.real < 0)) > 0
        radius = jnp.where(is_flipped, jnp.inf, stretch * spread(centre) + nothing)
        return Logarithm(centre, radius, centre + radius)

    return [Ball(v, stretch * spread(v) + nothing, partial(logarithm, v)) for v in values]


def _has_no_peak_between_lines(disc: Disc, finest: Array, is_near: Array) -> Array:
    """An inner average needs a panel about as narrow as its line is near to a peak in the plane.

    So the outer panel must be no wider, unless the inner one is as narrow on a distant line too.
    That is a ridge, which every line crosses.
    """
    least = lambda among: lax.pmin(jnp.where(among, finest, WIDE), _SAMPLES)
    is_ridge = (finest < _RIDGE) & (least(~is_near) < _RIDGE)
    return (is_ridge | (disc.spread <= least(is_near) * disc.unit) | (disc.unit == 0)).all()


def witnessed(value: Array, witness: Array, finest: Array) -> Array:
    """A quadrature's `value`, as an average around it should see it.

    Args:
        value: It is returned as it is.
        witness: Something that has the kinks of `value`, and is no smoother.
        finest: The narrowest panel that the quadrature needed, in standard deviations.
    """
    return value * _witnessed(*lax.stop_gradient((witness, finest)))


@jax.custom_jvp
def _witnessed(witness: Array, finest: Array) -> Array:
    return jnp.ones(())


_witnessed.defjvp(
    lambda x, _: (_witnessed(*x), SymbolicZero(jax.typeof(jnp.ones(())))), symbolic_zeros=True
)
