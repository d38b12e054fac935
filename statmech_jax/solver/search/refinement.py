"""The search for a model with averages, which are checked against other rules and refined.

Each level takes one round to solve and one for each comparison rule. All rounds go through one
loop, so that the fused driver compiles the search once.
"""

from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, cond, if_any, namespace, select_rows, while_loop
from statmech_jax.core.options import TOLERANCE
from statmech_jax.core.precision import EPS
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.refinement import SAFETY, QuadratureLevel
from statmech_jax.core.solution import Status
from statmech_jax.solver.landscape import lanes_first
from statmech_jax.solver.results import no_results
from statmech_jax.solver.search.comparison import stepped
from statmech_jax.solver.search.minmax import Audit
from statmech_jax.solver.search.search import Equilibria, PerPoint, Search, Survey
from statmech_jax.solver.states import SURELY, pick

BLIND_LEVELS = 3  # how far a point without any state is refined
RESOLVED_POSITIONS = (1e-14, 1e14)  # beside an end, only these differ in float64
NOISE_MARGIN = 100  # a result may change by this many errors of its state, which no rule removes
MOST_F_NOISE = 1e-6  # but f is stationary, so no flat direction explains a larger change of it
SMALL_F = 100  # times f: the unit of a result, where that is below 1
LEAST_UNIT = 1e-300
TIED = 1e-12  # a gap in f, relative to f, that no rule resolves
CHANCE = 1e3  # two like errors differ by this much less than their size once in as many points
FAR_OFF = 1e-2  # a change at which a rule may have hidden other states


class _Changes(eqx.Module):
    """The largest changes under the comparison rules so far.

    Attributes:
        v: Of each state's variables.
        f: Of each state's free energy.
        results: Of the equilibrium's results, relative to max(1, |result|).
        small_results: The same, with the size of f in place of 1 if that is smaller.
        errors: Of those that stand for its state, in absolute terms.
    """

    v: Float[Array, "scalars starts points"]
    f: Float[Array, "starts points"]
    results: Float[Array, " points"]
    small_results: Float[Array, " points"]
    errors: Values


class _Round(eqx.Module):
    """The next round: its rule, the points that are still open, and the starts to run there."""

    quadrature: QuadratureLevel
    open: PerPoint
    wanted: Bool[Array, "points starts"]
    resumed: Bool[Array, "points starts"]
    survey: Survey
    changes: _Changes


def search_refining(search: Search) -> Survey:
    """Solve, and raise the level at each point until its equilibrium stands."""
    table, valid, problem = search.empty_table(), search.valid, search.problem
    xp, states = namespace(table), table.states
    zero, none = xp.zeros(len(valid), np.int32), xp.zeros(table.status.shape, bool)
    results = lanes_first(no_results(problem, zero))
    found = Equilibria(results, zero, table.of_start(zero), zero)
    survey = Survey(found, table, zero, none, Audit.before(none), zero)
    changes = _Changes(0 * states.r, 0 * states.r[0], results.f, results.f, results.errors)
    first = _Round(
        quadrature=QuadratureLevel(level=zero[0], probe=zero[0]),
        open=valid,
        wanted=none | valid[:, None],
        resumed=none,
        survey=survey,
        changes=changes,
    )
    return while_loop(lambda now: now.open.any(), partial(_play, search), first).survey


def _play(search: Search, now: _Round) -> _Round:
    """One round: a solve at a new level, or a comparison rule for the states that it found."""
    xp, quadrature, old = namespace(now), now.quadrature, now.survey
    solving = quadrature.probe == 0
    table, wanted = old.table, now.wanted
    # A compiled search solves again, since a second copy of the model would slow its compilation.
    if xp is np and not solving:
        table, wanted = stepped(search, table, quadrature, wanted)
    table = if_any(wanted, lambda: search.run(table, quadrature, wanted, now.resumed), table)
    # A start that was not run again is a copy of one that was.
    is_known = now.wanted | (table.status == Status.UNBOUNDED)
    table = table.with_status(xp.where(is_known, table.status, Status.FAILED))
    fresh = now.open & solving
    # A state that goes on from the level before keeps its checks.
    goes_on = xp.any(now.resumed, 1)
    audit = select_rows(goes_on, old.audit, Audit.before(now.resumed))
    best, distinct, audit = search.choose(table, quadrature, fresh, audit)
    best = xp.where(fresh, best, old.best)
    found = search.measure(table.of_start(best), quadrature, now.open)
    new = Survey(
        found, table, best, distinct, audit, xp.where(goes_on, old.arrivals, table.arrivals)
    )
    larger = lambda a, b: xp.where(solving, 0, xp.maximum(a, b))
    changes = jax.tree.map(larger, now.changes, _compare(search.problem, old, new))
    survey = select_rows(fresh, new, old)
    checked = survey.distinct & now.open[:, None]
    probe = QuadratureLevel(quadrature.level, quadrature.probe + 1)
    following = _Round(probe, now.open, checked, checked, survey, changes)
    is_last = quadrature.probe == search.problem.averages.probes
    return cond(is_last, lambda: _conclude(search, following), lambda: following)


def _compare(problem: Problem, old: Survey, new: Survey) -> _Changes:
    xp, a, b = namespace(new), old.table.states, new.table.states
    seen = lambda s: xp.where((a.end != 0) | (b.end != 0), xp.clip(s.r, *RESOLVED_POSITIONS), s.r)
    v = xp.where((a.end != 0) & (a.end == b.end), 0, xp.abs(seen(b) / seen(a) - 1))
    v = xp.where(a.end != b.end, xp.minimum(v, 1), v)
    before, after = old.equilibria.results, new.equilibria.results

    def change(name: str) -> Array:
        value = before.values[name]
        gap = xp.abs(after.values[name] - value)
        gap = xp.where(xp.isfinite(value), xp.where(xp.isnan(gap), np.inf, gap), 0)
        return xp.where(new.equilibria.status < Status.FAILED, gap.T, np.inf).T

    def largest(names: tuple[str, ...], unit: Array | float) -> Array:
        size = lambda name: xp.fmax(unit, xp.nan_to_num(xp.abs(before.values[name])).T).T
        relative = ((change(name) / size(name)).reshape(len(before.f), -1) for name in names)
        gone = xp.where(new.equilibria.status < Status.FAILED, 0.0, np.inf)
        return xp.stack([gone, *(part.max(1, initial=0) for part in relative)]).max(0)

    state = tuple(name for name in problem.state if name in before.values)
    checked = state if problem.model.reparametrization else problem.results
    return _Changes(
        v=xp.where(b.exists, v, np.inf),
        f=xp.where(b.exists, xp.abs(b.f - a.f), np.inf),
        results=largest(checked, 1),
        small_results=largest(checked, xp.clip(SMALL_F * xp.abs(before.f), LEAST_UNIT, 1)),
        errors={n: change(n) if n in state else 0 * e for n, e in before.errors.items()},
    )


def _error(search: Search, own: Array, change: Array) -> Array:
    """The error of an equilibrium, from its own and from its change under the comparison rules.

    A comparison rule may meet the rule by chance. So the error of a rule that refines itself counts
    for more, as far as the default tolerance.
    """
    xp = namespace(own, change)
    error = xp.maximum(own, SAFETY * change)
    if not search.problem.averages.max_level:
        return error
    doubt = xp.minimum(CHANCE * error, xp.minimum(search.request.tolerance, TOLERANCE))
    return xp.maximum(error, doubt)


def _conclude(search: Search, now: _Round) -> _Round:
    """Close the points that stand, and set up the next level for the others."""
    xp, survey, changes, level = namespace(now), now.survey, now.changes, now.quadrature.level
    tolerance, found = search.request.tolerance, survey.equilibria
    states, distinct = survey.table.states, survey.distinct.T
    is_best = np.arange(len(distinct))[:, None] == survey.best
    of_best = lambda field: pick(field.T, survey.best)

    # No rule can remove a change that is the state's own rounding error.
    noise = xp.where(states.end != 0, 0, states.error)
    moved = ((SAFETY * changes.v > tolerance) & (changes.v > 2 * noise + 4 * EPS)).any(0)
    if search.problem.has_derived_state:
        moved &= ~is_best  # a working variable may be ill-determined where the results are sharp
    floor, f_change = xp.maximum(tolerance, NOISE_MARGIN * noise.max(0)), SAFETY * changes.f
    f_floor = xp.minimum(floor, xp.maximum(tolerance, MOST_F_NOISE))
    f_noise = SURELY * xp.fmax(states.f_error, 0)  # an error of NaN excuses nothing
    shifted = f_change > f_floor * xp.maximum(1, xp.abs(states.f)) + f_noise
    shifted |= ~xp.isfinite(changes.f)  # the state is gone, however large its own errors were
    loose = distinct & (moved | shifted | (is_best & (SAFETY * changes.results > of_best(floor))))

    # Another state matters if its error could make it the equilibrium.
    gap = xp.abs(states.f - of_best(states.f)) - states.f_error - of_best(states.f_error)
    rival = distinct & ~is_best & xp.isfinite(changes.f)
    rival &= (gap > TIED * xp.abs(states.f)) & (gap < f_change + of_best(f_change))
    unsure = ((loose & is_best) | rival).any(0)
    # A small f may be in small units, or near a zero. It gets a finer rule, but no warning.
    drift = of_best((f_change - SURELY * states.f_error) / xp.abs(states.f))
    small = (drift > SMALL_F * of_best(floor)) | (SAFETY * changes.small_results > of_best(floor))
    exists = found.status < Status.FAILED
    blind = (found.status == Status.FAILED) & (level < BLIND_LEVELS)
    if search.problem.is_equations:
        blind &= 2 * states.has_run_away.sum(0) <= search.starts
    more = unsure | (small & exists) | blind | (search.request.refine_all & loose.any(0))
    more &= now.open & (level < search.problem.averages.max_level)

    closing = now.open & ~more
    # A zero curvature comes first among the statuses, unless it is itself an artefact of the rule.
    critical = (states.status == Status.CRITICAL) & ~shifted
    flagged = xp.where(closing & loose & ~critical, Status.INEXACT, states.status)
    own = found.results.errors
    errors = select_rows(closing, jax.tree.map(partial(_error, search), own, changes.errors), own)
    status = xp.where(closing & unsure & ~of_best(critical), np.int32(Status.INEXACT), found.status)
    found = replace(found, results=replace(found.results, errors=errors), status=status)
    survey = replace(survey, equilibria=found, table=survey.table.with_status(flagged.T))

    has_moved_far = (changes.v.max(0) > FAR_OFF) | (shifted & (noise.max(0) > FAR_OFF))
    far_off = (distinct & (is_best | rival) & has_moved_far).any(0)
    afresh = blind | far_off | (drift > FAR_OFF)
    resumed = survey.distinct & (more & ~afresh)[:, None]
    following = QuadratureLevel(level + 1, now.quadrature.probe * 0)
    return _Round(following, more, resumed | (more & afresh)[:, None], resumed, survey, changes)
