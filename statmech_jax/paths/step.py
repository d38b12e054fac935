"""One step of a path, as a solver for Diffrax's loop.

It is step doubling: a Runge–Kutta method takes the step whole and in two halves. The halves are
kept. Their difference from the whole is the local error, which sets the length of the next step and
joins the drift.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from statmech_jax._jax.arrays import select
from statmech_jax._jax.blocks import take_rows
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Values
from statmech_jax.paths import methods
from statmech_jax.paths.course import Order, Phase, Position
from statmech_jax.paths.crossing import crossing
from statmech_jax.paths.drift import NONLINEAR, drift_motion, slack
from statmech_jax.paths.flow import TARGET, Flow, Rows, Vector
from statmech_jax.paths.jumps import saltation
from statmech_jax.paths.passage import first_passage
from statmech_jax.paths.pulses import hides_a_pulse
from statmech_jax.paths.watch import SAMPLES

LOCAL, TIGHTER = 0.05, 100.0  # a step's error over the tolerance, and how each attempt lowers it
FINEST = 1e-14  # the least relative error that is asked of a step
SMALL = 1e-2  # of an unknown's size: below it, a scalar's error is absolute
DERIVATIVES = 10.0  # the error that a step may leave in derivatives, over that in values
INTERPOLATION = 30.0  # likewise between its ends, where no error is carried on
DRIFT_STABILITY, DRIFT_ACCURACY = 0.3, 1e-4  # relative errors: see `_drift_strain`
INTERPOLANT_ULPS = 200  # its rounding, in units of the change in a step
WITNESS = 4.0  # the error across a jump, over the method's own estimate of it
SHORTEST = 32 * EPS  # a step, over the time, that is taken whatever its error, as across a jump
MOST_TIMES = 16  # in a step of rates that depend on time, whose stages then miss no time's pulse
STIFF, STIFF_STEPS = 2.0, 20  # a `stiffness` that shows it, and in how many steps
EXPLICIT_STEPS = 2000  # cost about as much as the implicit steps of a small model


class Point(NamedTuple):
    """What Diffrax carries and saves. `error` and `size` hold for all of a step."""

    rows: Rows
    error: Vector
    size: Vector


class _Trial(NamedTuple):
    """The whole step and its two halves, along a first axis. The drift is the last row.

    Attributes:
        estimates: The method's own, from its embedded formula.
        pieces: What its interpolant is made from.
    """

    ends: Float[Array, "3 rows scalars"]
    estimates: Float[Array, "3 rows scalars"]
    slopes: Float[Array, "3 rows scalars"]
    pieces: PyTree


class _Halves(diffrax.AbstractLocalInterpolation):
    """The interpolants of the two halves, joined. They end with the `shift` of a `Crossing`."""

    t0: Array  # pyright: ignore[reportIncompatibleVariableOverride]
    t1: Array  # pyright: ignore[reportIncompatibleVariableOverride]
    pieces: PyTree
    shift: Vector
    error: Vector
    size: Vector
    kind: Callable = eqx.field(static=True)

    def piece(self, which: Any, share: Any) -> Rows:
        """The rows at a share of the whole step, 0, or of one of its halves, 1 and 2."""
        curve = self.kind(t0=jnp.zeros(()), t1=jnp.ones(()), **take_rows(self.pieces, which))
        return curve.evaluate(jnp.asarray(share))[:-1]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Point:  # pyright: ignore[reportIncompatibleMethodOverride]
        halves = 2 * (t0 - self.t0) / (self.t1 - self.t0)
        rows = jnp.where(halves > 1, self.piece(2, halves - 1), self.piece(1, halves))
        return Point(rows.at[0].add(halves / 2 * self.shift), self.error, self.size)


class Doubled(diffrax.AbstractAdaptiveSolver):
    """The solver for one path. Its state is a `Position`, and its error is in units of the allowed.

    It takes its equations from `flow`, and ignores the term that Diffrax asks for.
    """

    flow: Flow = eqx.field(static=True)
    phase: Phase = eqx.field(static=True)
    task: Order
    params: Values
    term_structure: ClassVar = diffrax.ODETerm

    @property
    def interpolation_cls(self) -> Callable[..., _Halves]:  # pyright: ignore[reportIncompatibleMethodOverride]
        method = diffrax.Kvaerno5 if self.phase == Phase.IMPLICIT else diffrax.Dopri8
        return lambda **fields: _Halves(**fields, kind=method.interpolation_cls)

    def error_order(self, terms: Any) -> int:
        return 6 if self.phase == Phase.IMPLICIT else 9

    def init(self, *_: Any, **__: Any) -> Position:
        raise NotImplementedError("A course supplies the position.")

    def func(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("A course supplies the first step.")

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> tuple[Point, Point, dict[str, Any], Position, diffrax.RESULTS]:
        # Diffrax traces a step several times, so it is jitted.
        build = lambda: jax.jit(lambda solver, *rest: solver._advance(*rest))
        position, strain, curve = self.flow.problem.cached(Doubled, build)(
            self, solver_state, t0, t1
        )
        goes_on = position.phase == int(self.phase)  # any other result stops the loop
        result = diffrax.RESULTS.where(
            goes_on, diffrax.RESULTS.successful, diffrax.RESULTS.max_steps_reached
        )
        point = Point(jnp.nan_to_num(position.rows), curve["error"], curve["size"])
        error = jax.tree.map(lambda a: jnp.full_like(a, strain), point)
        return point, error, curve, position, result

    def _advance(self, now: Position, t0: Array, t1: Array) -> tuple[Position, Array, dict]:
        """The position after a step, its error over the allowed, and its interpolant."""
        flow, order, rule, dt = self.flow, self.task, self.task.rule(self.flow), t1 - t0
        trial, longest = self._try(now, t0, t1)
        whole, end = trial.ends[0], trial.ends[2]
        rows, change = end[:-1], (end - whole)[:-1]
        # Across a kink the two may agree by chance. The method's own estimate is a second witness.
        witness = abs(trial.estimates[1:, :-1]).sum(0)
        local = change[0] + jnp.copysign(WITNESS * witness[0], change[0])
        interpolant = partial(self.interpolation_cls, t0=t0, t1=t1, error=None, size=None)
        plain = interpolant(pieces=trial.pieces, shift=None)
        between = ((0.25, 1, 0.5), (0.5, 1, 1.0), (0.75, 2, 0.5))
        defect = jnp.stack([abs(plain.piece(0, s) - plain.piece(*h)) for s, *h in between]).max(0)
        inside = (t0 < order.times) & (order.times < t1) & (jnp.diff(order.times, prepend=0) > 0)
        is_read = inside.any() | bool(flow.until)
        errors = jnp.maximum(abs(change) + witness, jnp.where(is_read, defect / INTERPOLATION, 0))
        errors /= (allowed := self._allowed(now, rows))
        is_shortest = dt <= SHORTEST * t0 + np.finfo(float).tiny ** 0.5

        is_accurate, states = (errors[0].max() <= 1) | is_shortest, (now.rows[0], rows[0])
        jump = crossing(flow, (t0, t1), states, whole[-1], local, is_accurate, self.params, rule)
        rows, curve = rows.at[0].add(jump.shift), interpolant(pieces=trial.pieces, shift=jump.shift)
        has_moved = (trial.pieces["k"][:, :, 0] != 0).any((0, 1))
        drift = now.drift.after(flow, whole[-1] + local + jump.drift, rows[0], has_moved)
        error = jnp.maximum(now.drift.error, drift.error) + abs(local) + defect[0] / 4
        error += abs(jump.shift) + INTERPOLANT_ULPS * EPS * abs(rows[0] - now.rows[0])

        power = self.error_order(None)
        # Derivatives that do not exist must not hold up the path.
        strains = [errors[0].max(), jnp.nan_to_num(errors).max(), (dt / longest) ** power]
        times = t0 + dt * np.linspace(0, 1, SAMPLES)
        if flow.problem.model._depends_on_time:
            strains.append((inside.sum() / MOST_TIMES) ** power)
        path, negligible = lambda t: curve.evaluate(t).rows, allowed[0] / order.times[-1]
        samples = times, jax.vmap(path)(times)[:, 0]
        strains.append(4.0**power * hides_a_pulse(flow, *samples, allowed[0], self.params, rule))
        rows += saltation(flow, path, (t0, t1), self.params, rule, negligible)

        phase, stiff_steps = jnp.full_like(now.phase, int(self.phase)), now.stiff_steps
        if self.phase == Phase.EXPLICIT:
            strains.append(self._drift_strain(now, trial, allowed[0]))
            stiff_steps += methods.stiffness(trial.pieces["k"][0]) > STIFF
            is_far = (order.times[-1] - t1) / dt > self._most_explicit_steps(now)
            phase = jnp.where((stiff_steps > STIFF_STEPS) & is_far, int(Phase.IMPLICIT), phase)
        phase = jnp.where(now.steps + 1 >= order.steps, int(Phase.ENDED), phase)
        phase = jnp.where(t1 >= order.times[-1], int(Phase.ARRIVED), phase)

        t = self._exit(curve, times, slack(error, drift.size, order.tolerance))
        phase, t = jnp.where(t < np.inf, int(Phase.ENDED), phase), jnp.minimum(t, t1)
        if flow.until:
            gap = lambda t: flow.gap(t, path(t)[0], self.params, rule)
            root, doubt = first_passage(gap, times, self.params[TARGET])
            strains.append(jnp.maximum(doubt, 0) ** (power / 2))
            rows = jnp.where(root <= t, path(root), rows)
            phase = jnp.where(phase == int(Phase.ARRIVED), int(Phase.ENDED), phase)
            phase, t = jnp.where(root <= t, int(Phase.ARRIVED), phase), jnp.minimum(root, t)

        peaks = jnp.fmax(now.peaks, abs(rows).max(1))
        slopes = trial.slopes[2].at[-1].set(trial.slopes[0, -1])
        slopes = slopes.at[0].set(jnp.where(jump.shift == 0, slopes[0], jump.rates))
        new = Position(t, dt, rows, drift, slopes, peaks, phase, now.steps + 1, stiff_steps)
        strain = jnp.nan_to_num(jnp.stack(strains).max(), nan=np.inf, posinf=np.inf)
        is_stuck = is_shortest & (strain > 1) & (drift.is_lost | (strain == np.inf))
        stuck = now._replace(phase=jnp.full_like(phase, int(Phase.ENDED)))
        dense = {"pieces": trial.pieces, "shift": jump.shift, "error": error, "size": drift.size}
        strain = jnp.where(is_shortest, jnp.minimum(strain, 0.5), strain)
        return select(is_stuck, stuck, new), strain, dense

    def _try(self, now: Position, t0: Array, t1: Array) -> tuple[_Trial, Array]:
        """The three steps, and the longest that the method may take from here."""
        flow, params, rule, x = self.flow, self.params, self.task.rule(self.flow), now.rows[0]
        bias = flow.quadrature_error(lambda rule: flow.motion(t0, x, params, rule), rule.level)

        method, longest, beyond = lambda dt: methods.EXPLICIT, jnp.array(np.inf), None
        if self.phase == Phase.IMPLICIT:
            jacobian = methods.jacobian(lambda x: flow.motion(t0, x, params, rule), x)
            allowed = self._allowed(now, now.rows)
            method = lambda dt: methods.implicit(jacobian, dt, allowed)
            is_excited = (now.rows[1:] != 0).any(0) | (now.drift.vector != 0)
            longest = 1 / methods.fastest_growth(jacobian, is_excited)
            # Past an end the rates go on linearly, as Newton's matrix assumes.
            beyond = lambda t, x: jacobian @ (x - flow.clipped(t, x, params))

        @jax.jit
        def rates(t: Array, rows: Rows, is_whole: Array) -> Rows:
            plain = lambda: flow.motions(t, rows[:-1], params, rule)
            moved = lambda: drift_motion(flow, t, rows[0], rows[-1], params, rule) + bias
            # The drift needs no more accuracy than the whole step gives it.
            both, alone = lambda: (plain(), moved()), lambda: (plain(), jnp.zeros_like(x))
            found = jnp.vstack(jax.lax.cond(is_whole, both, alone))
            return found.at[0].add(beyond(t, rows[0])) if beyond else found

        # An implicit method goes on from its last slopes: fresh ones would hold the rounding of
        # the state, times the stiffness.
        is_explicit = self.phase == Phase.EXPLICIT
        start = jnp.vstack([now.rows, now.drift.vector]), now.slopes

        def take(last: tuple[Rows, Rows], part: tuple[Array, ...]) -> tuple[tuple, tuple]:
            begin, end, which = part
            continues = which == 2
            rows, slopes = select(continues, last, start)
            state = ~continues & is_explicit, slopes
            solver: Any = method(end - begin)
            rows, estimate, pieces, (_, slopes), _ = solver.step(
                diffrax.ODETerm(rates), begin, end, rows, which == 0, state, False
            )
            return (rows, slopes), (rows, estimate, slopes, pieces)

        middle = t0 + (t1 - t0) / 2
        parts = jnp.stack([t0, t0, middle]), jnp.stack([t1, middle, t1]), jnp.arange(3)
        return _Trial(*jax.lax.scan(take, start, parts)[1]), longest

    def _allowed(self, now: Position, rows: Rows) -> Rows:
        """The error that a step from `now` to `rows` may have in each entry.

        It is relative, down to a floor that keeps the rounding of the rates from stalling the
        steps. The first attempt takes that from max(1, size), and the second from the size alone.
        The third has none, for a scalar that matters although it is tiny.
        """
        attempt, size = self.task.attempt, now.drift.size
        relative = jnp.maximum(LOCAL * self.task.tolerance / TIGHTER**attempt, FINEST)
        floor = jnp.maximum(SMALL * relative, FINEST) * jnp.maximum(size, attempt == 0)
        least = jnp.where(attempt == 2, np.finfo(float).tiny ** 0.5, floor)
        values = relative * jnp.maximum(abs(now.rows[0]), abs(rows[0])) + least
        peaks = jnp.fmax(now.peaks, abs(rows).max(1))[1:, None]
        return jnp.vstack([values, DERIVATIVES * relative * peaks + floor])

    def _most_explicit_steps(self, now: Position) -> Array | float:
        """How many more stiff equations may take, before implicit steps are the better way."""
        problem = self.flow.problem
        if not self.flow.may_be_implicit:
            return np.inf
        algebra = problem.size**3 / problem.width  # an implicit step's, over an evaluation
        return jnp.minimum(EXPLICIT_STEPS + algebra, self.task.steps - now.steps)

    def _drift_strain(self, now: Position, trial: _Trial, allowed: Vector) -> Array:
        """The error of the drift in an explicit step, over what it may have.

        As a whole it need only stay stable. But it stands in for a scalar so tiny that the error
        `allowed` would swamp it: the two change alike, and the drift is free of rounding noise.
        """
        x, before, error = abs(now.rows[0]), abs(now.drift.vector), abs(trial.estimates[0, -1])
        drift, size = jnp.maximum(before, abs(trial.ends[0, -1])), now.drift.size
        whole = (error / size).max() / (DRIFT_STABILITY * (drift / size).max())
        # One that fades beside larger scalars of its unknown does not count.
        measure = jnp.where(abs(trial.ends[2, 0]) > x, x, self.flow.sizes(x))
        is_tiny = (DRIFT_ACCURACY * measure < allowed) & (before > 0) & (before < NONLINEAR * x)
        tiny = jnp.where(is_tiny, error / (DRIFT_ACCURACY * drift), 0).max()
        return jnp.maximum(jnp.where(before.any(), whole, 0), tiny)

    def _exit(self, curve: _Halves, times: Array, room: Vector) -> Array:
        """The first of the times at which the path is outside its domain, or infinity."""
        check = lambda t: self.flow.are_inside(t, curve.evaluate(t).rows[0], room, self.params)
        return jnp.where(jax.vmap(check)(times[1:]).all(1), np.inf, times[1:]).min()
