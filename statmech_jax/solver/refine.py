"""The search for a model with averages, which are checked against other rules and refined.

Each level takes one round to solve and one for each comparison rule. All rounds go through one
loop, so that the kernel is compiled once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import CHEAPEST
from statmech_jax.core.refinement import SAFETY, QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver.results import Results, state_names
from statmech_jax.solver.search import Outcome, Search, row_of, rowwise
from statmech_jax.solver.states import State

BLIND_LEVELS = 2  # how far a point without any state is refined


class _Changes(NamedTuple):
    """The largest changes under the comparison rules so far.

    Attributes:
        v: Of each state's variables: (scalars, starts, points).
        f: Of each state's free energy.
        results: Of the equilibrium's results, relative to max(1, |result|).
        faint: The same, with the size of f in place of 1 if that is smaller.
        error: Of those that stand for its state, in absolute terms.
    """

    v: Array
    f: Array
    results: Array
    faint: Array
    error: Array


class _Round(NamedTuple):
    quadrature: QuadratureLevel
    open: Array
    todo: Array
    resume: Array
    outcome: Outcome
    changes: _Changes


def search_refining(search: Search) -> Outcome:
    """Solve, and raise the level at each point until its equilibrium stands."""
    problem, valid, table = search.problem, search.valid, search.empty_table()
    points, starts = table.shape[:2]

    def one(now: _Round) -> _Round:
        quadrature, old = now.quadrature, now.outcome
        solving = quadrature.probe == 0
        table = search.run(old.table, quadrature, now.todo, now.resume)
        fresh = now.open & solving
        # A start that was not run again is a copy of one that was.
        table = table.at[..., -1].set(jnp.where(now.todo, table[..., -1], Status.FAILED))
        best, distinct = search.select(table, quadrature, fresh)
        best = jnp.where(fresh, best, old.best)
        state = row_of(table, best)
        found = search.measure(state, quadrature, now.open)
        status = state[:, -1].astype(jnp.int32)
        new = Outcome(found, status, state, old.level * 0 + quadrature.level, table, best, distinct)
        outcome = jax.tree.map(lambda a, b: rowwise(fresh, a, b), new, old)
        changes = jax.tree.map(
            lambda a, b: jnp.where(solving, 0, jnp.maximum(a, b)),
            now.changes,
            _compare(search, old, new),
        )
        checking = outcome.distinct & now.open[:, None]
        probe = QuadratureLevel(quadrature.level, quadrature.probe + 1)
        following = _Round(probe, now.open, checking, checking, outcome, changes)
        last = quadrature.probe == problem.averages.probes
        return jax.lax.cond(last, lambda: _conclude(search, following), lambda: following)

    shapes = jax.eval_shape(lambda: search.measure(table[:, 0], CHEAPEST, valid))
    found = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)
    zero, none = jnp.zeros(points, jnp.int32), jnp.zeros((points, starts), bool)
    outcome = Outcome(found, zero + int(Status.INVALID), table[:, 0], zero, table, zero, none)
    grid = jnp.zeros((starts, points))
    changes = _Changes(jnp.zeros((problem.size, starts, points)), grid, *[grid[0]] * 3)
    first = _Round(
        QuadratureLevel(zero[0], zero[0]), valid, none | valid[:, None], none, outcome, changes
    )
    return jax.lax.while_loop(lambda now: jnp.any(now.open), one, first).outcome


def _compare(search: Search, old: Outcome, new: Outcome) -> _Changes:
    a, b = State.unpacked(old.table.T), State.unpacked(new.table.T)
    # Beside an end, only a distance that float64 resolves in the domain is a change.
    seen = lambda s: jnp.where((a.end != 0) | (b.end != 0), jnp.clip(s.r, 1e-14, 1e14), s.r)
    v = jnp.where((a.end != 0) & (a.end == b.end), 0, jnp.abs(seen(b) / seen(a) - 1))
    v = jnp.where((a.end != b.end), jnp.minimum(v, 1), v)

    def change(name: str, unit: Any) -> Array:
        before, after = old.results.values[name], new.results.values[name]
        size = 1 if unit is None else jnp.maximum(unit, jnp.abs(before).T).T
        gap = jnp.abs(after - before) / size
        gap = jnp.where(~jnp.isfinite(before), 0, jnp.where(jnp.isnan(gap), jnp.inf, gap))
        return gap.reshape(len(gap), -1).max(1, initial=0)

    problem, none = search.problem, jnp.zeros(len(old.status))
    state = [name for name in state_names(problem) if name in old.results.values]
    checked = state if problem.model.reparametrization else problem.results
    stands = new.status < Status.FAILED

    def largest(names: Any, unit: Any) -> Array:
        return jnp.where(
            stands, jnp.stack([none, *(change(n, unit) for n in names)]).max(0), jnp.inf
        )

    return _Changes(
        jnp.where(b.exists, v, jnp.inf),
        jnp.where(b.exists, jnp.abs(b.f - a.f), jnp.inf),
        largest(checked, 1),
        largest(checked, jnp.clip(100 * jnp.abs(old.results.f), 1e-300, 1)),
        largest(state, None),
    )


def _conclude(search: Search, now: _Round) -> _Round:
    """Close the points that stand, and set up the next level for the others."""
    outcome, changes, level = now.outcome, now.changes, jnp.asarray(now.quadrature.level)
    tolerance, _, every = search.request.settings
    states, distinct = State.unpacked(outcome.table.T), outcome.distinct.T
    is_best = jnp.arange(len(distinct))[:, None] == outcome.best
    of_best = lambda field: row_of(field.T, outcome.best)

    # No rule can remove a change that is the state's own rounding error.
    noise = jnp.where(states.end != 0, 0, states.error)
    moved = jnp.any((SAFETY * changes.v > tolerance) & (changes.v > 2 * noise + 4 * EPS), 0)
    if search.problem.model.reparametrization:
        # A working variable may be ill-determined where the results are sharp.
        moved &= ~is_best
    floor = jnp.maximum(tolerance, 100 * noise.max(0))
    shifted = SAFETY * changes.f > floor * jnp.maximum(1, jnp.abs(states.f)) + 1e3 * states.blur
    shifted |= ~jnp.isfinite(changes.f)  # the state is gone, however large its own errors were
    loose = distinct & (moved | shifted)
    loose |= distinct & is_best & (SAFETY * changes.results > of_best(floor))

    # Another state matters if its error could make it the equilibrium.
    gap = jnp.abs(states.f - of_best(states.f)) - states.blur - of_best(states.blur)
    rival = distinct & ~is_best & (gap > 0) & (gap < SAFETY * (changes.f + of_best(changes.f)))
    rival &= jnp.isfinite(changes.f)
    rival &= gap > 1e-12 * jnp.abs(states.f)
    unsure = jnp.any((loose & is_best) | rival, 0)
    # A small f may be in small units, or near a zero. It gets a finer rule, but no warning.
    drift = (SAFETY * changes.f - 1e3 * states.blur) / jnp.abs(states.f)
    small = (of_best(drift) > 100 * of_best(floor)) | (SAFETY * changes.faint > of_best(floor))
    small &= outcome.status < Status.FAILED
    blind = (outcome.status == Status.FAILED) & (level < BLIND_LEVELS)
    more = unsure | small | blind | ((every > 0) & jnp.any(loose, 0))
    more &= now.open & (level < search.problem.averages.max_level)

    closing = now.open & ~more
    # A zero pivot comes first among the statuses, unless it is itself an artefact of the rule.
    critical = (states.status == Status.CRITICAL) & ~shifted
    flagged = jnp.where(closing & loose & ~critical, Status.INEXACT, states.status)
    table = outcome.table.at[..., -1].set(flagged.T)
    found = outcome.results
    error = jnp.where(closing, jnp.maximum(found.error, SAFETY * changes.error), found.error)
    status = jnp.where(closing & unsure & ~of_best(critical), int(Status.INEXACT), outcome.status)
    outcome = outcome._replace(
        results=Results(found.f, found.values, error), status=status, table=table
    )

    # A rule that is far off may have hidden states, so the whole search is repeated.
    afresh = blind | jnp.any(distinct & (is_best | rival) & (changes.v.max(0) > 1e-2), 0)
    afresh |= of_best(drift) > 1e-2
    resume = outcome.distinct & more[:, None] & ~afresh[:, None]
    todo = resume | (more & afresh)[:, None]
    return _Round(
        QuadratureLevel(level + 1, now.quadrature.probe * 0), more, todo, resume, outcome, changes
    )
