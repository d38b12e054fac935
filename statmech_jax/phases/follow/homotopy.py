"""The compiled walk of one transition from its own controls to others."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from statmech_jax._jax.arrays import Array, select
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import SAFETY, QuadratureLevel
from statmech_jax.phases.branches.equilibrium import TOLERANCES
from statmech_jax.phases.continuation.corrector import Linearization, equilibrated, find_root
from statmech_jax.phases.continuation.stationary import STEPS
from statmech_jax.phases.follow.equations import Equations, Origin, Residuals

FIRST_STEP, SHORTEST, MOST_STEPS = 1 / 8, 1e-9, 2000  # in t, which goes from 0 to 1
MAX_CORRECTION, AIMED_STRAIN = 0.05, 0.4  # of a guess, in the metric, and the share to aim for
MOST_NOISE = 1e-5  # a last Newton step that is larger has not converged
NOISE_GROWTH = 30  # rounding changes slowly along the way, so a sudden rise is no rounding
NOISE_RANGE = (0.01, 1e3)  # in tolerances: a last step that is always, and that is never, accepted
VOLUME_CHANGE = 4  # the most in one step, so that the end of a transition is not stepped over
KEPT = 0.3  # the least share that a step leaves of what vanishes where a transition ends
LEAP, LEAP_CORRECTION = 1e-5, 1e-4  # the step to or from an infinite control, and its correction
ROUNDING = 1e-14  # of the gradient along a null vector, relative to its row of the Jacobian


class Corrected(eqx.Module):
    """What Newton's method makes of a guess.

    Attributes:
        step: Its last step, which is about its rounding.
        volume: The determinant of the scaled Jacobian. It vanishes where the transition ends.
        error: That of the control, from rounding and from the comparison rules.
        slack: How large an imperfection may be and still be noise.
    """

    u: Array
    residuals: Residuals
    step: Array
    volume: Array
    error: Array
    slack: Array


class Arrival(eqx.Module):
    """The transition at the end of a walk, if it was `reached`."""

    reached: Array
    u: Array
    f: Array
    active: Array
    level: Array
    inexact: Array


class _HomotopyState(eqx.Module):
    t: Array
    length: Array
    steps: Array
    level: Array
    slope: Array
    corrected: Corrected


def between(start: Array, end: Array, t: Array) -> Array:
    """A control on its way: geometric if it keeps its sign, and compact if it is ever infinite."""
    same_sign = start * end > 0
    geometric = start * (end / start) ** t
    compact = jnp.tan((1 - t) * jnp.arctan(start) + t * jnp.arctan(end))
    compact = jnp.where(same_sign, 1 / ((1 - t) / start + t / end), compact)
    value = jnp.where(same_sign, geometric, start + t * (end - start))
    value = jnp.where(jnp.isinf(start) | jnp.isinf(end), compact, value)
    return jnp.where((t >= 1) | (start == end), end, jnp.where(t <= 0, start, value))


def walk(equations: Equations, origin: Origin, goal: Values) -> Arrival:
    """Carry the transition to the controls `goal`, for as long as it stays the same transition."""
    problem = equations.coordinates.problem
    pairs = [(origin.params[name], goal[name]) for name in goal]
    from_infinity, to_infinity = (
        jnp.array([(jnp.isinf(pair[i]) & (pair[0] != pair[1])).any() for pair in pairs]).any()
        for i in (0, 1)
    )

    def separation(u: Array) -> Array:
        ys, widths = (v[:-1].reshape(len(equations.conditions), -1) for v in (u, origin.width(u)))
        return (ys[-1] - ys[0]) / widths.min(axis=0) if len(ys) == 2 else jnp.ones(1)

    def advance(state: _HomotopyState) -> _HomotopyState:
        old, first = state.corrected, state.steps == 0
        t = jnp.where(first, 0.0, jnp.minimum(state.t + state.length, 1.0))
        params = {name: between(origin.params[name], goal[name], t) for name in goal}
        guess = origin.box.move(old.u, (t - state.t) * state.slope)
        new = _newton(equations, origin, guess, params, state.level)

        size, width, apart = origin.box.size(new.u), origin.width(new.u), separation(old.u)
        miss = jnp.abs(new.u - guess) / width
        room = MAX_CORRECTION * jnp.minimum(1.0, 4 * jnp.abs(apart).max())
        noise = (jnp.abs(new.step) - 4 * EPS * jnp.abs(new.u)) / size
        usual = jnp.where(first, jnp.inf, NOISE_GROWTH * jnp.abs(old.step[-1]) / size[-1])
        allowed = jnp.clip(usual, *(share * origin.tolerance for share in NOISE_RANGE))
        settled = (noise.max() < jnp.minimum(MOST_NOISE, room)) & (noise[-1] < allowed)
        settled &= problem.is_valid(origin.params | params | {equations.name: new.u[-1]})
        settled &= new.residuals.imperfection <= new.slack
        ratio = new.volume / old.volume
        smooth = (miss.max() < room) & (
            (ratio > 1 / VOLUME_CHANGE) & (ratio < VOLUME_CHANGE)
            | (new.residuals.active != old.residuals.active).any()
        )
        # Working variables may jump where a control becomes infinite, but the transition may not.
        leaps = (from_infinity & (state.t == 0) | to_infinity & (t == 1)) & (state.length < LEAP)
        same = (new.residuals.negative == old.residuals.negative).all()
        same &= new.residuals.drift / old.residuals.drift > KEPT
        same &= separation(new.u) @ apart > KEPT * (apart @ apart)
        good = settled & (first | same & (smooth | leaps & (miss[-1] < LEAP_CORRECTION)))

        refine = good & (new.error > origin.tolerance * size[-1])
        refine &= state.level < problem.averages.max_level
        slope = jnp.where(first | ~smooth, 0.0, (new.u - old.u) / (t - state.t))
        growth = jnp.where(
            first, 1.0, jnp.clip(jnp.sqrt(AIMED_STRAIN * room / miss.max()), 0.5, 2.0)
        )
        moved = _HomotopyState(t, state.length * growth, state.steps + 1, state.level, slope, new)
        length = jnp.where(refine, state.length, jnp.where(first, 0.0, (t - state.t) / 3))
        stayed = replace(
            state, length=length, steps=state.steps + ~first, level=state.level + refine
        )
        return select(good & ~refine, moved, stayed)

    shapes = jax.eval_shape(lambda: _newton(equations, origin, origin.u, goal, origin.level))
    blank = replace(jax.tree.map(jnp.zeros_like, shapes), u=origin.u)
    start = _HomotopyState(
        jnp.zeros(()),
        jnp.full((), FIRST_STEP),
        jnp.zeros((), int),
        origin.level,
        0 * origin.u,
        blank,
    )
    going = lambda s: (s.t < 1) & (s.length > SHORTEST) & (s.steps < MOST_STEPS)
    end = jax.lax.while_loop(going, advance, start)
    u, residuals = end.corrected.u, end.corrected.residuals
    inexact = end.corrected.error > TOLERANCES * origin.tolerance * origin.box.size(u)[-1]
    # The horizons are those of the origin, and f may reach its limit later at other controls.
    allowed = TOLERANCES * origin.tolerance * jnp.maximum(1.0, jnp.abs(residuals.f))
    reached = (end.t >= 1) & (residuals.beyond_horizon <= allowed)
    return Arrival(reached, u, residuals.f, residuals.active, end.level, inexact)


def _newton(
    equations: Equations, origin: Origin, u: Array, params: Values, level: Array
) -> Corrected:
    """Newton's steps and then one look with each comparison rule, in one loop to compile once."""

    def solve(u: Array, probe: Array) -> Corrected:
        def linearize(u: Array) -> Linearization[Residuals]:
            residuals, jacobian = equations.linearize(
                origin, u, params, QuadratureLevel(level, probe)
            )
            return Linearization(residuals.residual, jacobian, residuals)

        steps = jnp.where(probe == 0, 1 + STEPS, 1)
        root = find_root(linearize, origin.box, u, np.arange(u.size), steps=steps)
        scaled, rows = equilibrated(root.linear.matrix, origin.width(root.u))
        # A state between a bound and its end is as good as on the bound.
        step = jnp.where(
            jnp.abs(root.step) <= origin.box.overshoot(root.u, root.step), 0, root.step
        )
        volume = jnp.linalg.det(scaled)
        return Corrected(
            root.u, root.linear.evaluation, step, volume, jnp.abs(step[-1]), ROUNDING * rows[-1]
        )

    def look(probe: Array, kept: Corrected) -> Corrected:
        corrected = solve(kept.u, probe)
        error = jnp.maximum(kept.error, SAFETY * jnp.abs(corrected.step - kept.step)[-1])
        slack = kept.slack + 4 * jnp.abs(
            corrected.residuals.imperfection - kept.residuals.imperfection
        )
        return select(probe == 0, corrected, replace(kept, error=error, slack=slack))

    solve, zero = jax.jit(solve), np.int32(0)  # jitted, so that it is traced once
    blank = replace(jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, u, zero)), u=u)
    return jax.lax.fori_loop(
        zero, np.int32(1 + equations.coordinates.problem.averages.probes), look, blank
    )
