"""Where the search of `sm.solve` does not vouch for the equilibrium of a diagram."""

from dataclasses import replace

import numpy as np

from statmech_jax._jax.devices import to_host
from statmech_jax.core.options import adapts
from statmech_jax.core.solution import Status
from statmech_jax.phases.branches.branch import Branch
from statmech_jax.phases.branches.equilibrium import Equilibrium, Event
from statmech_jax.phases.branches.seeds import Seed, position, search_at
from statmech_jax.phases.branches.tracing import ADJACENT
from statmech_jax.solver.states import SURELY


def doubtful(equilibrium: Equilibrium, seeds: list[Seed]) -> list[float]:
    """The values of the control at which the search is ambiguous, or prefers another state."""
    chosen = (seed for seed in seeds if seed.best and equilibrium.potential.problem.is_ranked)
    return [float(s.controls[0]) for s in chosen if s.ambiguous or _differs(equilibrium, s)]


def audit(equilibrium: Equilibrium, events: list[Event], curves: list[Branch]) -> list[float]:
    """Every doubtful value among the seeds, the transitions and the points of the equilibrium.

    The last are searched only if another value is in doubt. A min–max is always searched at its
    first-order transitions, since a crossing of two inner extrema looks like one.
    """
    potential, values = equilibrium.potential, doubtful(equilibrium, equilibrium.network.seeds)
    check = lambda where: doubtful(equilibrium, search_at(potential, np.unique(where)))
    if np.ptp(potential.problem.sense):
        values += check([event.value for event in events if event.kind == "first_order"])
    if values:
        held = (np.asarray(b[potential.names[0]])[np.asarray(b.equilibrium)] for b in curves)
        values += check(np.concatenate([[event.value for event in events], *held]))
    return values


def marked(branch: Branch, control: str, values: list[float]) -> Branch:
    """`branch`, with its equilibrium `AMBIGUOUS` at `values`."""
    where = np.asarray(branch.equilibrium) & np.isin(np.asarray(branch[control]), values)
    if not where.any():
        return branch
    status = np.where(where, np.int32(Status.AMBIGUOUS), np.asarray(branch.status))
    return replace(branch, status=to_host(status), complete=False)


def _differs(equilibrium: Equilibrium, seed: Seed) -> bool:
    """Whether the equilibrium of the diagram has another f than the seed, within an interval."""
    potential, value, problem = (
        equilibrium.potential,
        seed.controls[0],
        equilibrium.potential.problem,
    )
    pairs = zip(equilibrium.intervals, equilibrium.winners, strict=True)
    arc = next((arc for (a, b), arc in pairs if a < value < b), None)
    if (
        arc is None
        or potential.box.distance(arc.guess(value), position(potential, seed)) < ADJACENT
    ):
        return False
    point = arc.at(value)
    lead = problem.outer_sense * (point.f - seed.f)
    # A search with a given number of starts may well miss a better state that continuation finds.
    lead = abs(lead) if np.ptp(problem.sense) or adapts(potential.options) else lead
    return lead > point.f_noise + SURELY * potential.tolerance * max(1.0, abs(seed.f))
