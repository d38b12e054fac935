"""Bounds on an integrand over a disc, traced once for all the panels and cells that ask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from statmech_jax._jax.batches import in_lanes
from statmech_jax._jax.programs import Program, simplified
from statmech_jax.bounds.balls import Ball, Form
from statmech_jax.bounds.interpreter import Estimate, Gap, bound
from statmech_jax.gaussian.estimates import SAMPLES, Disc, from_samples, is_inner_average, offsets
from statmech_jax.gaussian.switches import is_restated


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


_Parts = list[tuple[Array, ...]]  # for each result, its centre and radius, and its logarithm's


@dataclass(frozen=True)
class Enclosure:
    """The bounds of a program whose last argument is x.

    Attributes:
        on_disc: Those of one lane, and of one of the samples if there are any.
        samples: Their `offsets`.
        gaps: Those that it fills by samples, with no promise that they are smooth.
        is_exact: For each result, whether it is constant from one break to the next.
        grows: Whether a result may grow exponentially, and so outgrow a density.
    """

    on_disc: Callable[[Sequence[Any], Disc], _Parts]
    samples: tuple[np.ndarray, np.ndarray] | None
    gaps: frozenset[Gap]
    is_exact: Sequence[bool]
    grows: bool

    @staticmethod
    def of(program: Program) -> "Enclosure":
        """Read a program, and if it has gaps, read it again with samples."""
        met: list[tuple[Gap, JaxprEqn]] = []
        is_exact: list[bool] = []
        grows: list[bool] = []

        def note(gap: Gap, eqn: JaxprEqn, _: Sequence[Ball], values: Sequence[Array]) -> list[Ball]:
            met.append((gap, eqn))
            return [Ball(value, jnp.full(value.shape, jnp.inf)) for value in values]

        def parts(estimate: Estimate, closed: Sequence[Any], disc: Disc) -> _Parts:
            # A grid only asks whether a peak lies between its nodes.
            x = Ball(disc.centre, disc.radius, form=Form.AFFINE, is_real=disc.centre.ndim > 0)
            found = [*map(Ball.of, bound(program, [*closed, x], estimate))]
            is_exact[:], grows[:] = [b.is_exact for b in found], [b.grows for b in found]
            logarithm = lambda b: b.logarithm[1:] if any(grows) else (b.radius, b.radius)
            return [(b.centre, b.radius, *logarithm(b)) for b in found]

        *closed, x = program.example
        example = closed, Disc(x, x, x, x, jax.ShapeDtypeStruct((), float))
        on_disc, samples = simplified(partial(parts, note), *example), None
        if met:
            samples = offsets(x.shape, any(is_inner_average(eqn) for _, eqn in met))
            sampled = lambda closed, disc: parts(partial(from_samples, disc), closed, disc)
            on_disc = simplified(sampled, *example, axes=[(SAMPLES, len(samples[0]))])
        gaps = frozenset(gap for gap, eqn in met if gap is not Gap.SMOOTH and not is_restated(eqn))
        return Enclosure(on_disc, samples, gaps, is_exact, any(grows))

    def bounds(self, closed: Sequence[Any], disc: Disc) -> list[Bounds]:
        """Those of each result. The rounding comes from a second disc, of the size of a float."""

        def around(centre: Array, radius: Array) -> _Parts:
            return in_lanes(self.on_disc, list(closed), disc._replace(centre=centre, radius=radius))

        def within(radius: Array) -> _Parts:
            if self.samples is None:
                return around(disc.centre, radius)
            centres = disc.centre + self.samples[0] * disc.spread + self.samples[1] * disc.unit
            found = jax.vmap(around, (0, None), axis_name=SAMPLES)(centres, radius)
            return jax.tree.map(lambda a: a[0], found)

        radii = jnp.array([1, 0]).reshape(2, *[1] * disc.radius.ndim) * disc.radius + disc.rounding
        return [
            Bounds(centre[0], radius[0], radius[1], most[0], ~(turn[0] < jnp.inf))
            for centre, radius, turn, most in jax.vmap(within)(radii)
        ]
