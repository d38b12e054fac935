"""The default rule on a line: it marches outward from the mean on both sides, panel by panel.

The bounds of `panels` hold for the integrand. Its derivatives have the same singularities but other
sizes, so each panel's sums are checked too, by their highest Legendre coefficients (null rules).

A moment has two forms. E[f He_k]/sd^k holds for any f and is the less harmed by a sharp one, but
is all rounding at a small variance. E[f⁽ᵏ⁾], with a term for each break, is taken wherever the two
agree within that rounding.
"""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from statmech_jax._jax.arrays import select
from statmech_jax._jax.batches import count_lanes
from statmech_jax._jax.fusion.sharing import shared
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import ConvergenceWarning
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.moments import Moments, Wanted, average
from statmech_jax.gaussian.normal import BULK, REACH
from statmech_jax.gaussian.panels import TINY, Accuracy, Front, Panel, next_panel
from statmech_jax.gaussian.rays import Rays, of_both_sides, on_both_sides
from statmech_jax.gaussian.sums import PanelSums, Sums, over_power
from statmech_jax.gaussian.switches import Kind, is_restated

_UNBOUNDED = 100.0  # times the tolerance, for a null rule that no bound backs and that so overrates
_NOISE = 1e-8  # an error, over the mass, that is put down to rounding once it stops falling
_LOOSEST, _SEARCH = 1e-3, 1e-6  # tolerances
_FORCED = 30.0  # the error of a panel on a singularity, over what its null rules show
_JUMP_WIDTH, _JUMP_SIZE = 1e-7, 1e-6  # a panel that holds a jump, and its height over the mass


class _March(NamedTuple):
    """The state on one ray. Rows are as in `Sums`.

    Attributes:
        doubt: For each row, the error that no finer panel has removed.
        rounding: That of each output.
        rejected: The error over the mass of the last panel, if that was rejected.
        jumps: The rows in which a jump has turned up away from any break.
    """

    front: Front
    sums: Sums
    doubt: Array
    rounding: Array
    rejected: Array
    rejections: Array
    jumps: Array


def average_on_line(
    f: Integrand, mean: Array, var: Array, closed: Closed, quadrature: QuadratureLevel
) -> tuple[Array, Array]:
    """The average of `f` over a scalar x, and the finest panel that its bounds asked for."""
    return average(_on_line, f, mean[None], var[None, None], closed, quadrature)


def _on_line(
    f: Integrand,
    wanted: Wanted,
    mean: Array,
    cov: Array,
    closed: Closed,
    quadrature: QuadratureLevel,
) -> tuple[Moments, Array]:
    """A `Quadrature`. A comparison rule adds to each moment the error that it could not remove."""
    # Not quite 0, so that a kink at the mean still shows its diverging derivatives.
    sd = jnp.sqrt(jnp.where(cov[0, 0] == 0, 1e-140, cov[0, 0]))
    rays = Rays.of(mean[0], sd, closed, count_lanes((mean, cov, closed, quadrature)))
    rule, accuracy = PanelSums(f, wanted), Accuracy.of(quadrature)
    tolerance = accuracy.tolerance * (_UNBOUNDED if rule.is_strict else 1)
    tolerance = jnp.minimum(tolerance, _LOOSEST)
    last = _march(rule, rays, *on_both_sides((accuracy, tolerance)))

    lost = jnp.where(last.front.t == jnp.inf, last.front.height, 0)
    sums, doubt, rounding, lost = of_both_sides((last.sums, last.doubt, last.rounding, lost))
    share = jnp.minimum(sums.mass / rule.of_outputs(sums.mass + TINY), 1 / EPS)
    doubt += rule.of_outputs(lost) * jnp.where(rule.depth_of == 0, 1, share)
    doubt += (rule.depth_of == 0) * (rule.of_outputs(rounding) / 2 + 8 * EPS * sums.mass)
    if rule.may_jump and _moves_a_loop(f, wanted.live):
        jumps = of_both_sides(last.jumps) & (rule.depth_of < rule.depth_of.max())
        lax.cond(jumps.any(), lambda: jax.debug.callback(_warn_of_a_jump), lambda: None)
        is_spoilt = rule.of_outputs(jumps) & (rule.depth_of > 0)
        doubt += jnp.where(is_spoilt, sums.mass + rule.of_outputs(sums.mass), 0)
    # A derivative of ln cosh x is tiny near 0, but its rounding is that of 1.
    noise = rule.of_outputs(rounding) * (1 + share) + EPS * (sums.mass + (not rule.may_jump))
    doubt = jnp.where(quadrature.probe != 0, doubt, 0)
    moments = _better_form(sums, sd, 8 * noise + tolerance * sums.mass, doubt)
    return rule.tensors(moments), jnp.minimum(*jnp.split(last.front.finest, 2))


def _march(rule: PanelSums, rays: Rays, accuracy: Accuracy, tolerance: Array) -> _March:
    """Choose a panel and sum it, until all rays have ended."""
    f, count = rule.f, len(rays.side)
    front, sums = Front.first(accuracy, f.outputs, count), rule.zeros(count)
    rows, zero = sums.mass, front.t
    start = _March(front, sums, rows, front.height, zero + jnp.inf, zero, rows != 0)

    def add_where_open(now: _March, panel: Panel) -> _March:
        return select(panel.width > 0, _add(rule, rays, accuracy, tolerance, now, panel), now)

    add = shared(add_where_open, start, Panel.none(front))

    def step(state: tuple[_March, Array]) -> tuple[_March, Array]:
        now = state[0]
        mass = now.sums.mass[: f.outputs] + now.rounding / accuracy.tolerance
        front, panel = next_panel(f, rays, accuracy, now.front, mass)
        is_open = (panel.width > 0).any()  # the last turn only passes over the tails
        return lax.cond(is_open, add, lambda now, _: now, now._replace(front=front), panel), is_open

    return lax.while_loop(lambda state: state[1], step, (start, jnp.array(True)))[0]


def _add(
    rule: PanelSums, rays: Rays, accuracy: Accuracy, tolerance: Array, now: _March, panel: Panel
) -> _March:
    """The state after a panel has been summed, and accepted or rejected."""
    front, (sums, null) = now.front, rule.on(rays, now.front, panel)
    own, mass = sums.mass + TINY, now.sums.mass + sums.mass + TINY
    # Where the integrand is known to be analytic, the coefficients go on falling as they have.
    error = null if rule.is_strict else null * jnp.clip(null / own, accuracy.fall, 1)
    # An edge on a break is itself known only to rounding.
    blur = jnp.minimum((front.behind.margin + panel.ahead.margin) / 8, panel.width * (front.t > 0))
    rounding = panel.width * panel.rounding + blur * front.height
    share = jnp.minimum(rounding / own[: len(rounding)], 1e-6)
    noise = 16 * (rule.of_outputs(rounding) + (rule.of_outputs(share) + EPS) * own)
    # A derivative that cancels to nothing is left with the rounding of the others.
    noise += (rule.depth_of > 0) * 64 * EPS * own.max(0)
    # A higher derivative needs fewer digits, and a search can do with those of the integrand.
    counts = (error > noise) & ((rule.depth_of == 0) | (tolerance < _SEARCH) | rule.is_strict)
    relative = jnp.where(counts, error / mass * 0.1**rule.depth_of, 0).max(0)
    impatience = jnp.maximum(now.rejections - accuracy.trials / 50, 0)
    excess = relative / tolerance * jnp.exp(-impatience / 8)
    is_noise = (relative > now.rejected) & (relative < _NOISE) & (not rule.may_jump)
    is_narrowest = panel.is_forced | (panel.width <= 8 * rays.resolution(front.t))
    accepts = ~(excess > 1) | is_noise | is_narrowest

    is_doubtful = (impatience > 0) | is_noise | rule.is_strict
    doubt = jnp.where(is_narrowest, _FORCED * null, jnp.where(is_doubtful, error, 0))
    grows = ~panel.was_narrowed & (now.rejected == jnp.inf) & (panel.ahead.margin == 0)
    growth = jnp.where(grows, jnp.where(excess < 1e-6, 3, jnp.where(excess < 1e-2, 2, 1.25)), 1)
    has_values = jnp.isfinite(sums.mass[: len(rounding)]).any(0)
    t = jnp.where(has_values, front.t + panel.width, jnp.inf)
    is_past = t > BULK - 1e-12
    width = jnp.where(is_past & (front.t < BULK), REACH, growth * front.width)
    t = jnp.where(is_past, jnp.maximum(t, BULK), t)
    is_jump = (panel.width < _JUMP_WIDTH) & (null > _JUMP_SIZE * panel.width * mass)
    accepted = _March(
        front=front._replace(t=t, behind=panel.ahead, width=width),
        sums=jax.tree.map(jnp.add, now.sums, sums),
        doubt=now.doubt + doubt,
        rounding=now.rounding + rounding,
        rejected=jnp.full_like(t, jnp.inf),
        rejections=now.rejections,
        jumps=now.jumps | is_jump,
    )
    narrower = front._replace(width=panel.width * jnp.where(excess < 1e3, 0.6, 0.35))
    again = now._replace(front=narrower, rejected=relative, rejections=now.rejections + 1)
    return select(accepts, accepted, again)


def _better_form(sums: Sums, sd: Array, error: Array, doubt: Array) -> list[Array]:
    """The rows of each order, from the `error` and the `doubt` of the order 0."""
    found = [sums.by_parts[0] / sums.weight + doubt]
    for k, (direct, by_parts) in enumerate(zip(sums.direct, sums.by_parts[1:], strict=True), 1):
        direct, by_parts = direct / sums.weight, over_power(by_parts / sums.weight, sd, k)
        growth = 2**k * math.sqrt(math.factorial(k))
        slack, shift = (growth * over_power(a[: len(direct)], sd, k) for a in (error, doubt))
        agree = jnp.isfinite(direct) & (abs(direct - by_parts) <= slack)
        found.append(jnp.where(agree | ~jnp.isfinite(by_parts), direct, by_parts + shift))
    return found


def _moves_a_loop(f: Integrand, live: tuple[int, ...]) -> bool:
    """Whether a value that is differentiated goes into a loop, or into a hidden switch."""
    is_loop = lambda eqn: eqn.primitive.name in ("while", "scan") and not is_restated(eqn)
    holds_one = lambda eqn: any(map(is_loop, replace(f.program, eqns=[eqn]).walk()))
    loops = [eqn for eqn in f.program.eqns if holds_one(eqn) and not is_restated(eqn)]
    feeds = replace(f.program, outvars=[atom for eqn in loops for atom in eqn.invars])
    is_fed = any(feeds.reached([i in live for i in range(len(f.program.invars))]))
    return is_fed or not f.movers(Kind.HIDDEN).isdisjoint(live)


def _warn_of_a_jump() -> None:
    warnings.warn(
        "The integrand of sm.expect has a jump or a kink inside a loop, such as a root that jumps "
        "as x moves. If that moves with a value which the integrand closes over, derivatives in "
        "the value miss what the movement adds. Move the value into mean= or var=, or choose "
        "between the pieces with jnp.where, outside the loop.",
        ConvergenceWarning,
        stacklevel=2,
    )
