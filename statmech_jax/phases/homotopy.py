"""The compiled walk of one transition from its own controls to others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.core.refinement import SAFETY, QuadratureLevel
from statmech_jax.phases.defining import Equations, Origin, Reading

_NEWTON_STEPS, _MOST_STEPS, _SHORTEST = 9, 2000, 1e-9


class Fix(NamedTuple):
    """What Newton's method makes of a guess.

    Attributes:
        step: Its last step, which is about its rounding.
        volume: The determinant of the scaled Jacobian. It vanishes where the transition ends.
        error: That of the control, from rounding and from the comparison rules.
        slack: How large an imperfection may be and still be noise.
    """

    u: Array
    reading: Reading
    step: Array
    volume: Array
    error: Array
    slack: Array


class Arrival(NamedTuple):
    """The transition at the end of a walk, if it was `reached`."""

    reached: Array
    u: Array
    f: Array
    pressed: Array
    level: Array
    inexact: Array


class _Walk(NamedTuple):
    t: Array
    length: Array
    steps: Array
    level: Array
    slope: Array
    fix: Fix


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
    problem = equations.chart.problem
    pairs = [(origin.params[name], goal[name]) for name in goal]
    from_infinity, to_infinity = (
        jnp.array([(jnp.isinf(pair[i]) & (pair[0] != pair[1])).any() for pair in pairs]).any()
        for i in (0, 1)
    )

    def separation(u: Array) -> Array:
        ys, widths = (v[:-1].reshape(len(equations.conditions), -1) for v in (u, origin.width(u)))
        return (ys[-1] - ys[0]) / widths.min(axis=0) if len(ys) == 2 else jnp.ones(1)

    def advance(state: _Walk) -> _Walk:
        old, first = state.fix, state.steps == 0
        t = jnp.where(first, 0.0, jnp.minimum(state.t + state.length, 1.0))
        params = {name: between(origin.params[name], goal[name], t) for name in goal}
        guess = origin.move(old.u, (t - state.t) * state.slope)
        new = _newton(equations, origin, guess, params, state.level)

        size, width, apart = origin.size(new.u), origin.width(new.u), separation(old.u)
        miss = jnp.abs(new.u - guess) / width
        room = 0.05 * jnp.minimum(1.0, 4 * jnp.abs(apart).max())
        noise = (jnp.abs(new.step) - 4 * EPS * jnp.abs(new.u)) / size
        # Rounding changes slowly along the way, so a sudden large step means no convergence.
        usual = jnp.where(first, jnp.inf, 30 * jnp.abs(old.step[-1]) / size[-1])
        allowed = jnp.clip(usual, 0.01 * origin.tolerance, 1e3 * origin.tolerance)
        settled = (noise.max() < jnp.minimum(1e-5, room)) & (noise[-1] < allowed)
        settled &= problem.is_valid(params | {equations.name: new.u[-1]})
        settled &= new.reading.imperfection <= new.slack
        ratio = new.volume / old.volume
        smooth = (miss.max() < room) & (
            (ratio > 0.25) & (ratio < 4) | (new.reading.pressed != old.reading.pressed).any()
        )
        # Working variables may jump where a control becomes infinite, but the transition may not.
        leaps = (from_infinity & (state.t == 0) | to_infinity & (t == 1)) & (state.length < 1e-5)
        same = (new.reading.negative == old.reading.negative).all()
        same &= new.reading.drift / old.reading.drift > 0.3
        same &= separation(new.u) @ apart > 0.3 * (apart @ apart)
        good = settled & (first | same & (smooth | leaps & (miss[-1] < 1e-4)))

        refine = good & (new.error > origin.tolerance * size[-1])
        refine &= state.level < problem.averages.max_level
        slope = jnp.where(first | ~smooth, 0.0, (new.u - old.u) / (t - state.t))
        growth = jnp.where(first, 1.0, jnp.clip(jnp.sqrt(0.4 * room / miss.max()), 0.5, 2.0))
        moved = _Walk(t, state.length * growth, state.steps + 1, state.level, slope, new)
        length = jnp.where(refine, state.length, jnp.where(first, 0.0, (t - state.t) / 3))
        stayed = state._replace(
            length=length, steps=state.steps + ~first, level=state.level + refine
        )
        return jax.tree.map(lambda a, b: jnp.where(good & ~refine, a, b), moved, stayed)

    shapes = jax.eval_shape(lambda: _newton(equations, origin, origin.u, goal, origin.level))
    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)._replace(u=origin.u)
    start = _Walk(
        jnp.zeros(()), jnp.ones(()) / 8, jnp.zeros((), int), origin.level, 0 * origin.u, blank
    )
    going = lambda s: (s.t < 1) & (s.length > _SHORTEST) & (s.steps < _MOST_STEPS)
    end = jax.lax.while_loop(going, advance, start)
    u, reading = end.fix.u, end.fix.reading
    inexact = end.fix.error > 10 * origin.tolerance * origin.size(u)[-1]
    return Arrival(end.t >= 1, u, reading.f, reading.pressed, end.level, inexact)


def _newton(equations: Equations, origin: Origin, u: Array, params: Values, level: Array) -> Fix:
    """Newton's steps and then one look with each comparison rule, in one loop to compile once."""
    probes = equations.chart.problem.averages.probes

    def look(u: Array, probe: Array) -> Fix:
        reading, jacobian = equations.linearise(origin, u, params, QuadratureLevel(level, probe))
        width = origin.width(u)
        rows = jnp.abs(jacobian * width).max(axis=1)
        scaled = jacobian * width / rows[:, None]
        step = -width * jnp.linalg.solve(scaled, reading.residual / rows)
        # A state between a wall and its end is as good as on the wall.
        stuck = (origin.move(u, step) == u) & (jnp.abs(step) < 1e-11 * width)
        step = jnp.where(stuck, 0.0, step)
        return Fix(u, reading, step, jnp.linalg.det(scaled), jnp.abs(step[-1]), 1e-14 * rows[-1])

    def iterate(carry: tuple[Array, Array, Array, Fix]) -> tuple[Array, Array, Array, Fix]:
        count, probe, u, kept = carry
        fix = look(u, probe)
        probed = kept._replace(
            error=jnp.maximum(kept.error, SAFETY * jnp.abs(fix.step - kept.step)[-1]),
            slack=kept.slack + 4 * jnp.abs(fix.reading.imperfection - kept.reading.imperfection),
        )
        kept = jax.tree.map(lambda a, b: jnp.where(probe == 0, a, b), fix, probed)
        unsettled = (jnp.abs(fix.step) > 1e-14 * origin.size(u) + 2 * EPS * jnp.abs(u)).any()
        goes_on = (probe == 0) & unsettled & (count < _NEWTON_STEPS)
        return count + 1, probe + ~goes_on, jnp.where(goes_on, origin.move(u, fix.step), u), kept

    zero = jnp.zeros((), np.int32)
    blank = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(look, u, zero))
    return jax.lax.while_loop(lambda carry: carry[1] <= probes, iterate, (zero, zero, u, blank))[3]
