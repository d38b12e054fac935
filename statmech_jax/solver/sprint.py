"""A local solve without the safeguards, for the points that need none.

It takes capped Newton steps, checks the state with one probe, and gives up at the first sign of
trouble. The points that it leaves `FAILED` go through the full search from their start. It is
several times quicker to compile and to run.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax._jax.fusion.fuse import at_once, fused
from statmech_jax._jax.fusion.packing import while_loop
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import CHEAPEST, Problem, Values
from statmech_jax.core.solution import Status
from statmech_jax.solver import results
from statmech_jax.solver.accuracy import FIRST_OFFSET, SINGLE, is_close
from statmech_jax.solver.blocks import Plan, blockwise
from statmech_jax.solver.chart import place, reach, scaled, senses
from statmech_jax.solver.elimination import eliminate, substitute
from statmech_jax.solver.landscape import expand
from statmech_jax.solver.newton import ARRIVED, CAP, NOISE, SHORT
from statmech_jax.solver.results import Results
from statmech_jax.solver.search import Request
from statmech_jax.solver.starts import first_start
from statmech_jax.solver.states import State

# A block waits for its slowest lane, so a hopeless one must give up early.
STEPS, LONG_STEPS = 20, 9
RUN, LOOK, DONE, LEFT = 0.0, 1.0, 2.0, 3.0


class _Run(NamedTuple):
    r: list[Array]
    f: Array
    long_steps: Array
    mode: Array
    miss: Array


def sprint(
    problem: Problem, plan: Plan, request: Request, count: Array
) -> tuple[Results, Array, Array]:
    """The results, the status and the packed state at each point."""
    tolerance, steps = request.settings[0], jnp.minimum(request.settings[1], STEPS)

    def start(varying: Values, initial: Values, present: Array) -> _Run:
        params, zero = varying | request.shared, jnp.zeros(())
        mode = jnp.where(present & problem.is_valid(params), RUN, float(Status.INVALID))
        r = list(first_start(problem, params, initial).values())
        return _Run(r, zero + senses(problem)[0] * jnp.inf, zero, mode, zero)

    def finish(run: _Run, varying: Values) -> tuple[Results, Array, Array]:
        params, r = varying | request.shared, [a / (1 + FIRST_OFFSET) for a in run.r]
        frames = place(problem, dict(zip(problem.variables, r, strict=True)), params)[1]
        error = jnp.stack(
            [jnp.maximum(SINGLE * run.miss, 2 * frame.grain) for frame in frames.values()]
        )
        status = jnp.where(run.mode == DONE, Status.OK, jnp.maximum(run.mode, Status.FAILED))
        zero = jnp.zeros(problem.size)
        state = State(jnp.stack(r), error, zero, zero, run.f, 4 * EPS * jnp.abs(run.f), status)
        found = results.measure(problem, state, params, CHEAPEST)
        found = jax.tree.map(lambda a: jnp.where(run.mode == DONE, a, jnp.nan), found)
        return found, status.astype(jnp.int32), state.packed()

    def block(varying: Values, initial: Values, present: Array) -> tuple[Results, Array, Array]:
        varying, initial = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), (varying, initial))
        first = at_once(jax.vmap(start, -1, -1), varying, initial, present)
        step = lambda run, varying: _step(problem, run, varying | request.shared, tolerance)
        trip = fused(jax.vmap(step, -1, -1), first, varying)
        run, _ = while_loop(
            lambda carry: (carry[1] <= steps) & jnp.any(carry[0].mode < DONE),
            lambda carry: (trip(carry[0]), carry[1] + 1),
            (first, 0),
        )
        found = at_once(jax.vmap(finish, -1, -1), run, varying)
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), found)

    present = jnp.arange(plan.points) < count
    return blockwise(block, (request.varying, request.initial, present), present, plan.block)


def _step(problem: Problem, run: _Run, params: Values, tolerance: Array) -> _Run:
    sense, r = senses(problem), dict(zip(problem.variables, run.r, strict=True))
    frames = list(place(problem, r, params)[1].values())
    f, gradient, hessian = expand(problem, r, dict.fromkeys(r, 0.0), params, CHEAPEST)

    def pivoting(i: int, slope: Array, pivot: Array, size: Array) -> tuple[Array, list[Array]]:
        curvature = jnp.abs(pivot) + jnp.maximum(sense[i] * frames[i].bend * slope, 0)
        inverse = sense[i] / curvature
        own = -slope * inverse
        # Leave a stationary point of the wrong curvature, as the safeguarded step does.
        own = jnp.where((sense[i] * pivot < 0) & (jnp.abs(own) < NOISE), 0.25, own)
        return inverse, [own, sense[i] * pivot > 1e3 * EPS * size]

    multipliers, records = eliminate(gradient, hessian, pivoting)
    step = substitute(multipliers, [own for own, _ in records])
    largest = _most([jnp.abs(v) for v in step])
    miss = _most([jnp.abs(v + FIRST_OFFSET) for v in step])
    clean = jnp.isfinite(f)
    for v, frame, (_, firm) in zip(step, frames, records, strict=True):
        clean &= firm & is_close(jnp.abs(v + FIRST_OFFSET), tolerance, frame.grain)
        clean &= frame.grain < FIRST_OFFSET / 100

    sound = jnp.isfinite(f + largest) & (run.long_steps < LONG_STEPS)
    if (sense == sense[0]).all():
        sound &= sense[0] * (f - run.f) <= 1e-12 * jnp.abs(f)
    running, arrived = run.mode == RUN, largest < ARRIVED
    cap = jnp.where(run.long_steps < 2, CAP, jnp.where(run.long_steps < 4, 8, 80))
    moved = [
        scaled(a, jnp.sign(v) * reach(v, frame.tilt, cap)) * jnp.where(arrived, 1 + FIRST_OFFSET, 1)
        for a, v, frame in zip(run.r, step, frames, strict=True)
    ]
    onward = jnp.where(sound, jnp.where(arrived, LOOK, RUN), LEFT)
    verdict = jnp.where(run.mode == LOOK, jnp.where(clean, DONE, LEFT), run.mode)
    return _Run(
        [jnp.where(running & sound, new, old) for new, old in zip(moved, run.r, strict=True)],
        jnp.where(running & (largest < SHORT), sense[0] * jnp.inf, f),
        run.long_steps + (largest > 0.4),
        jnp.where(running, onward, verdict),
        miss,
    )


def _most(values: list[Array]) -> Array:
    return values[0] if len(values) == 1 else jnp.maximum(values[0], _most(values[1:]))
