"""The default rule in two to four dimensions.

An integrand with no kink in sight gets a Gauss–Hermite grid at each level, and one with kinks on
planes a grid of panels. At the last level it gets the first grid that agrees with the next, and if
none does, nested lines. Any other integrand gets those at every level.
"""

from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from statmech_jax._jax.arrays import is_traced, select
from statmech_jax._jax.batches import in_lanes, zeros_unless
from statmech_jax.core.refinement import QuadratureLevel, is_continued, is_traced_for
from statmech_jax.gaussian import grid, planes
from statmech_jax.gaussian.covariance import Normal
from statmech_jax.gaussian.estimates import WIDE
from statmech_jax.gaussian.hermite import Derivatives
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.moments import Moments, Wanted, average
from statmech_jax.gaussian.nested import moves_kinks, on_lines
from statmech_jax.gaussian.switches import SHARP
from statmech_jax.gaussian.tensor_grids import SPACINGS, THIN_SPACING, thin_axes
from statmech_jax.gaussian.visibility import has_far_weight, is_visible
from statmech_jax.gaussian.widening import from_values

ADAPTIVE = 3  # the last level
NESTED = 3  # the most dimensions in which nested lines are affordable
_OUTSIDE = 1e-9  # a negative variance that is no rounding
_AGREED, _PER_ORDER = 1e-12, 4.0  # between two grids, relative to the terms of their sums


class _Rule(Enum):
    HERMITE = auto()
    PANELS = auto()
    LINES = auto()


class _Plan(NamedTuple):
    """What a trace holds.

    Attributes:
        last: The level from which it takes the first grid that agrees with the next.
        has_lines: Whether nested lines follow the grids there.
        is_last: Whether the level is known to be the last. The probes then share their grids.
        continued: See `is_continued`.
    """

    rule: _Rule
    last: int
    has_lines: bool
    is_last: bool
    continued: bool


def average_jointly(
    f: Integrand, mean: Array, cov: Array, closed: Closed, quadrature: QuadratureLevel
) -> tuple[Array, Array]:
    """The average of `f`, which above `NESTED` dimensions must have no kink in sight."""
    rule = _Rule.HERMITE
    if f.has(*SHARP):
        rule = _Rule.PANELS if planes.has_planes(f, len(mean)) else _Rule.LINES
    last = ADAPTIVE - (rule is _Rule.HERMITE and len(mean) <= NESTED)
    has_lines = rule is not _Rule.LINES and len(mean) <= NESTED and is_traced_for(last)
    is_last = not is_traced(quadrature.level) and int(quadrature.level) >= last
    plan = _Plan(rule, last, has_lines, is_last, is_continued() and rule is _Rule.HERMITE)
    in_each = lambda f, wanted, *lanes: in_lanes(partial(_jointly, f, plan, wanted), *lanes)
    return average(in_each, f, mean, cov, closed, quadrature)


def _jointly(
    f: Integrand,
    plan: _Plan,
    wanted: Wanted,
    mean: Array,
    cov: Array,
    closed: Closed,
    quadrature: QuadratureLevel,
) -> tuple[Moments, Array]:
    """A `Quadrature` for one lane."""
    normal = Normal.of(mean, cov, plan.continued)
    arguments = f, wanted, normal, closed, quadrature
    if plan.rule is _Rule.LINES:
        return on_lines(*arguments), jnp.array(WIDE)
    # Through three nested lines, the derivatives of a moving kink take minutes to compile.
    if len(mean) == NESTED and moves_kinks(f, wanted):
        plan = plan._replace(has_lines=False)
    found, is_doubtful = _on_grids(plan, *arguments)
    if plan.has_lines:
        needed = is_doubtful & (quadrature.level >= plan.last)
        level = quadrature.level - 2  # a search on them begins with loose panels
        lines = partial(on_lines, f, wanted, normal, closed, quadrature._replace(level=level))
        found = select(needed, zeros_unless(needed, lines), found)
        is_doubtful &= ~needed
    is_doubtful |= normal.variances.min() < -_OUTSIDE  # no state may lie there
    # A probe cannot know the weight that the grids may have missed, so it shows a large one.
    found[0][0] += jnp.where(is_doubtful & (quadrature.probe != 0), 1 + jnp.abs(found[0][0]), 0)
    return found, jnp.array(WIDE)


class _Climb(NamedTuple):
    """The next grid, the sums on the two before it, and whether those can see the integrand."""

    grid: Array
    coarse: Derivatives
    fine: Derivatives
    sees: Array
    agree: Array


def _on_grids(
    plan: _Plan,
    f: Integrand,
    wanted: Wanted,
    normal: Normal,
    closed: Closed,
    quadrature: QuadratureLevel,
) -> tuple[Moments, Array]:
    """The moments, and whether they are in doubt in a way that a probe might not show."""
    dim, is_probe, is_last = len(normal.mean), quadrature.probe != 0, quadrature.level >= plan.last
    spacings = jnp.asarray(SPACINGS[dim] if plan.rule is _Rule.HERMITE else planes.SPACINGS)
    is_checked, no = is_probe | is_last, jnp.array(False)

    @jax.jit
    def on(index: Array) -> Derivatives:
        if plan.rule is _Rule.HERMITE:
            return grid.on_grid(f, wanted, normal, closed, index)
        panels = partial(planes.average_on_panels, f, normal.mean, index)
        own = QuadratureLevel(jnp.where(is_last, ADAPTIVE, quadrature.level), index % 2)
        return from_values(f.function, wanted, normal, closed, panels, own)

    def sees(index: Array) -> Array:
        is_thin = thin_axes(normal, index) & (plan.rule is _Rule.HERMITE)
        return is_visible(f, normal, closed, jnp.where(is_thin, THIN_SPACING, spacings[index]))

    def climb(now: _Climb) -> _Climb:
        is_seen = now.sees | zeros_unless(is_checked & ~now.sees, lambda: sees(now.grid))
        # A grid that is blind is summed only if nothing follows.
        is_summed = is_seen | ((now.grid >= stop - 2) & ~(is_last & plan.has_lines))
        new = zeros_unless(is_summed, lambda: on(now.grid))
        return _Climb(now.grid + 1, now.fine, new, is_seen, now.sees & _agree(now.fine, new))

    # The solver comes to the last level from the one before, and must not get less than it had.
    again = 0 if plan.is_last else 2 * (plan.last - 1)
    first = jnp.where(is_last, again, 2 * quadrature.level + is_probe)
    stop = jnp.where(is_last, len(spacings), first + 1)
    none = jax.tree.map(jnp.zeros_like, on.eval_shape(first))
    start = _Climb(first, none, none, no, no)
    end = lax.while_loop(lambda now: (now.grid < stop) & ~now.agree, climb, start)
    is_doubtful = jnp.where(is_last & (dim <= NESTED), ~end.agree, ~end.sees) | ~end.fine.complete
    is_doubtful |= zeros_unless(is_checked, lambda: has_far_weight(f, normal, closed))
    if plan.rule is _Rule.PANELS and moves_kinks(f, wanted):
        is_doubtful |= planes.has_tie(f, wanted.live, normal, closed)
    return select(is_last & is_probe, end.coarse, end.fine).values, is_doubtful


def _agree(one: Derivatives, other: Derivatives) -> Array:
    agree = jnp.array(True)
    for depth, sizes in enumerate(other.sizes):
        for k, size in enumerate(sizes):
            gap = jnp.abs(one.values[depth][k] - other.values[depth][k]).reshape(*size.shape, -1)
            agree &= (gap <= _AGREED * _PER_ORDER**k * size[..., None]).all()
            agree &= jnp.isfinite(size).all()
    return agree
