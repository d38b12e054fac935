"""Many paths, each followed again with finer steps and rules until it meets the tolerance.

The loops are Python's for concrete paths, so that the implicit method is compiled only when some
path needs it. Under `jit` and `vmap` they are compiled.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import NamedTuple

import jax
import numpy as np
from jax.core import eval_context
from jaxtyping import Bool, PyTree

from statmech_jax._jax.arrays import (
    Array,
    Index,
    fori_loop,
    is_traced,
    namespace,
    select_rows,
    while_loop,
    without_derivatives,
)
from statmech_jax._jax.blocks import (
    cores,
    count_rows,
    map_blocks,
    map_on_cores,
    pad_rows,
    power_of_two_below,
    take_rows,
    update_rows,
)
from statmech_jax._jax.compilation import Kernel, Optimization
from statmech_jax._jax.devices import on_accelerator
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.progress import advance
from statmech_jax.paths.course import Course, Order, Phase, Readings, begin
from statmech_jax.paths.flow import Flow
from statmech_jax.paths.iteration import iterated

ATTEMPTS = 3  # or more, if the averages have more levels
MORE_STEPS, SPARE_STEPS = 4, 500  # a later attempt may take this multiple of the last, and these
LOST_STEPS = 4000  # and these after a path was lost, whose steps then said little
LANE_NUMBERS, MOST_LANES = 2**13, 64  # of the paths that take their steps together
FEWEST_TIMES = 8  # concrete paths are padded to a power of two of times, to share their code


class _Attempts(NamedTuple):
    """The best readings so far, and the steps that each path may take next: none if it is done."""

    readings: Readings
    steps: Array


def compiled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit` for a function of a flow and arrays. Its code is freed with the model."""

    def call(flow: Flow, *arguments: PyTree) -> PyTree:
        build = lambda: jax.jit(flow.problem.bind(lambda _, *rest: function(flow, *rest)))
        return flow.problem.cached((function, flow), build)(*arguments)

    return wraps(function)(call)


def follow(flow: Flow, orders: Order, shared: Values) -> Readings:
    """The readings of paths, whose orders lie along a first axis."""
    if is_traced((orders, shared)):
        return compiled(_follow)(flow, orders, shared)
    orders, shared = without_derivatives((orders, shared))
    count = orders.times.shape[1]
    if not (flow.until or flow.is_discrete):
        padded = max(2 * power_of_two_below(count - 1), FEWEST_TIMES)
        orders = orders._replace(times=pad_rows(orders.times.T, padded).T)
    with np.errstate(invalid="ignore"):
        return take_rows(_follow(flow, orders, shared), np.s_[:, :count])


def _follow(flow: Flow, orders: Order, shared: Values) -> Readings:
    xp, problem = namespace(orders, shared), flow.problem
    start = each_path(flow, begin, orders, shared)
    lanes = _lanes(flow, start.position.rows.shape[1], count_rows(orders))

    def attempt(number: Index, best: _Attempts) -> _Attempts:
        now = replace(flow, problem=problem.for_level(number)) if isinstance(number, int) else flow
        order = orders._replace(attempt=orders.attempt + number, steps=best.steps)
        phase = xp.where(best.steps > 0, start.position.phase, int(Phase.ENDED))
        courses = Course(order, start.position._replace(phase=phase), start.readings)
        for phase in (Phase.EXPLICIT, Phase.IMPLICIT)[: 1 + flow.may_be_implicit]:
            is_due = lambda courses, phase=phase: courses.position.phase == int(phase)
            further = partial(_further, now, phase, lanes, shared, is_due)
            courses = while_loop(lambda c, is_due=is_due: is_due(c).any(), further, courses)
        old, new = best.readings, courses.readings
        readings = select_rows((new.excess < old.excess) | xp.isnan(old.excess), new, old)
        is_lost = courses.position.drift.is_lost
        steps = MORE_STEPS * courses.position.steps + SPARE_STEPS + LOST_STEPS * is_lost
        # A path that was lost may have ended only for that reason.
        is_in_doubt = xp.isnan(readings.excess) & is_lost[:, None]
        is_wanted = ((readings.excess > 1) | is_in_doubt).any(1) & (best.steps > 0)
        return _Attempts(readings, xp.where(is_wanted, xp.minimum(steps, orders.steps), 0))

    attempts = max(1 if flow.is_discrete else ATTEMPTS, problem.averages.max_level + 1)
    return fori_loop(0, attempts, attempt, _Attempts(start.readings, orders.steps)).readings


def _further(
    flow: Flow,
    phase: Phase,
    lanes: int,
    shared: Values,
    is_due: Callable[[Course], Bool[Array, " paths"]],
    courses: Course,
) -> Course:
    """The courses that are in this phase, a leg further."""
    if is_traced(courses):
        one = flow.problem.bind(_of_block, flow, _leg, (phase,))
        return map_blocks(lambda block: one(block, shared), courses, lanes)
    # On a CPU, full optimisation takes twice as long to compile, and runs no faster.
    optimization = Optimization.FULL if on_accelerator() else Optimization.SOME
    build = lambda: Kernel(flow.problem.bind(_of_block, flow, _leg, (phase,)), optimization)
    kernel = flow.problem.cached((_further, flow, phase, optimization), build)
    shared = shared | flow.problem.constants

    def run(some: Course) -> Course:
        def block(part: slice) -> Course:
            done = kernel(pad_rows(take_rows(some, part), lanes), shared)
            is_over = (np.asarray(done.position.phase) >= Phase.ARRIVED)[: part.stop - part.start]
            advance(int((is_over & (some.order.attempt[part] == 0)).sum()))
            return done

        return map_on_cores(block, count_rows(some), least=lanes, most=lanes)

    return update_rows(run, courses, is_due(courses))


def _leg(flow: Flow, phase: Phase, course: Course, shared: Values) -> Course:
    if flow.is_discrete:
        return iterated(flow, course, shared)
    with eval_context():  # Diffrax loads here, and must not keep values of this trace
        from statmech_jax.paths.leg import leg
    return leg(flow, phase, course, shared)


def each_path(flow: Flow, function: Callable[..., PyTree], paths: PyTree, shared: Values) -> PyTree:
    """A cheap `function(flow, path, shared)` of every path."""
    if is_traced((paths, shared)):
        return flow.problem.bind(_of_block, flow, function, ())(paths, shared)
    kernel, count = flow.problem.kernel(_of_block, flow, function, ()), count_rows(paths)
    block = partial(lambda shared, block: kernel(block, shared), shared | flow.problem.constants)
    return map_blocks(block, paths, min(2 * power_of_two_below(count - 1), 16 * MOST_LANES))


def _of_block(
    _: Problem, flow: Flow, function: Callable, static: tuple, block: PyTree, shared: Values
) -> PyTree:
    one = lambda path: function(flow, *static, path, shared)
    if count_rows(block) == 1:  # whose loops then need no masks
        return jax.tree.map(lambda a: a[None], one(take_rows(block, 0)))
    return jax.vmap(one)(block)


def _lanes(flow: Flow, rows: int, count: int) -> int:
    """How many paths take their steps together."""
    most = power_of_two_below(min(LANE_NUMBERS / (rows * flow.problem.width), MOST_LANES))
    if count <= most:  # few sizes, so that small calls share their code
        return min(most, 8 ** math.ceil(math.log2(max(count, 1)) / 3))
    workers = min(cores(), count // most)
    return math.ceil(count / (workers * math.ceil(count / (workers * most))))
