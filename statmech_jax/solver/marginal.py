"""An unstable fixed point with a singular Jacobian, near the start that a model or a call gives.

Newton's method cannot confirm one, and it may lie on an end of its domain, where the chart is
singular too. A symmetric plateau of learning is both. So this takes Gauss–Newton steps of least
length, in the unknowns themselves.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import RESIDUALS, Problem, Values
from statmech_jax.core.refinement import QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver.chart import place, split
from statmech_jax.solver.landscape import Landscape
from statmech_jax.solver.search.starts import declared_start
from statmech_jax.solver.states import State

STEPS = 60  # each halves the distance to a double root
SINGULAR = EPS**0.5  # a singular value or a real part, over the largest, that counts as zero
ROOT = 100 * EPS  # a residual, over the size of its terms
ERROR = 10 * SINGULAR  # what such a residual leaves of a double root
SAME = 100 * ERROR  # the distance of a copy


def with_marginal_state(
    others: State, landscape: Callable[[int], Landscape], initial: Values
) -> State:
    """`others` and one more lane: that fixed point, as `CRITICAL`, or else no state.

    `landscape(lanes)` is the call's one point. Copies that Newton's method has met by luck go.
    """
    r, f, is_found = landscape(1).map(_descend, initial)
    status = np.where(is_found, float(Status.CRITICAL), float(Status.FAILED))
    state = replace(State.none(r), r=r, error=np.full_like(r, ERROR), f=f, status=status)
    both = np.concatenate([others.r, r], 1)
    x = landscape(both.shape[1]).map(_entries, both)
    is_copy = is_found & (abs(x[:, :-1] - x[:, -1:]).max(0) <= SAME * abs(x[:, -1]).max())
    others = replace(others, status=np.where(is_copy, Status.FAILED, others.status))
    return jax.tree.map(lambda *parts: np.concatenate(parts, -1), others, state)


def _entries(problem: Problem, params: Values, _: QuadratureLevel, r: Any) -> Array:
    return problem.entries(place(problem, split(problem, r), params))


def _descend(
    problem: Problem, params: Values, quadrature: QuadratureLevel, initial: Values
) -> tuple[Array, Array, Array]:
    """The position that the steps reach, f there, and whether it is such a fixed point."""
    entries_at = partial(_entries, problem, params, quadrature)

    def linearised(x: Array) -> tuple[Array, tuple[Array, Array]]:
        def residual(x: Array) -> tuple[Array, tuple[Array, Array]]:
            f, observables = problem.evaluate(problem.from_entries(x), params, quadrature)
            return (value := problem.entries(observables[RESIDUALS])), (value, f)

        return jax.jacfwd(residual, has_aux=True)(x)

    def step(x: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        jacobian, (residual, f) = linearised(x)
        jacobian = jnp.nan_to_num(jacobian, posinf=0, neginf=0)
        return x - jnp.linalg.lstsq(jacobian, residual, SINGULAR)[0], (x, jacobian, residual, f)

    first = entries_at(declared_start(problem, params, initial))
    x, jacobian, residual, f = (a[-1] for a in jax.lax.scan(step, first, length=STEPS)[1])
    r, size = declared_start(problem, params, problem.from_entries(x)), abs(x).max()
    rates = -jnp.linalg.eigvals(jacobian)
    fastest = abs(rates).max()
    is_root = abs(residual).max() <= ROOT * abs(jacobian).sum(1).max() * size
    is_inside = abs(entries_at(r) - x).max() <= ERROR * size
    is_marginal = (abs(rates).min() < ERROR * fastest) & (rates.real.max() > ERROR * fastest)
    return jnp.asarray(r), f, is_root & is_inside & is_marginal
