"""`states`: every state at one point, stable or not."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from statmech_jax._jax.arrays import Array, is_traced, select
from statmech_jax._jax.blocks import take_rows
from statmech_jax.core.controls import why_invalid
from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.refinement import SAFETY, QuadratureLevel
from statmech_jax.core.solution import Solution, Status, has_values
from statmech_jax.solver.drivers.eager import EagerDriver
from statmech_jax.solver.inputs import Call, prepare
from statmech_jax.solver.landscape import Landscape, lanes_first, lanes_last
from statmech_jax.solver.local.joint import JointState, joint_step
from statmech_jax.solver.marginal import with_marginal_state
from statmech_jax.solver.report import warn_unconverged
from statmech_jax.solver.results import measure
from statmech_jax.solver.search.all_states import distinct_rows, states_of
from statmech_jax.solver.search.later_starts import REACHES
from statmech_jax.solver.search.methods import with_own_error
from statmech_jax.solver.search.rounds import WIDEST
from statmech_jax.solver.search.search import Equilibria
from statmech_jax.solver.search.starts import latin_hypercubes
from statmech_jax.solver.solve import assemble
from statmech_jax.solver.states import State, StateTable

SPREAD, BETWEEN = 32, 128  # starts of joint steps: for each reach, and between the stable states


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class StationarySolution(Solution):
    """A `Solution` at one point that need not be the equilibrium.

    Attributes:
        stable: Whether it has the declared curvature, as the equilibrium and metastable states do.
            For equations, whether the damped iteration returns to it. An `UNBOUNDED` end counts.
    """

    stable: bool = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"{'Stable' if self.stable else 'Unstable'} {super().__repr__()}"


def states(
    model: Model, /, *, options: Options | None = None, **controls: Any
) -> list[StationarySolution]:
    """The distinct states of `model` at one point, best first.

    Each is a `Solution` with `.stable`. The first is the equilibrium. The metastable states follow
    in the order of their free energies, and then the unstable stationary points that lie inside
    the domain, unless the unknowns are so many that no dense matrix is built. For equations, an
    unstable fixed point with a singular Jacobian is listed if `start=` or `initial=` is near it.

    Args:
        model: The free energy.
        options: Settings of the search.
        **controls: One value for each control.

    Raises:
        TypeError: A control is missing or unknown, or the call is under `jit`, `grad` or `vmap`.
        ValueError: The controls are a grid, or are not valid.

    Warns:
        ConvergenceWarning: Some states are `INEXACT`, or the first is `AMBIGUOUS`, and with it
            those that nothing ranks below it.

    Examples:
        >>> import statmech_jax as sm
        >>> for state in sm.states(sm.classics.curie_weiss(), T=0.5, h=0.1):
        ...     print(f"{state['m']:.4f}", state.stable)
        0.9730 True
        -0.9303 True
        -0.2029 False
    """
    call = prepare(model, options, controls)
    if is_traced(call.request):
        raise TypeError("states cannot run under jit, grad or vmap: use sm.solve there.")
    if call.shape:
        raise ValueError(
            f"states takes one point, but the controls have the shape {call.shape}. Loop over "
            "them, or follow the states along a control with sm.branches."
        )
    if not call.problem.is_valid(call.controls | call.request.shared):
        raise ValueError(why_invalid(model, jax.tree.map(np.asarray, call.controls)))
    with np.errstate(all="ignore"):
        found, stable = _stationary_points(call)
    warn_unconverged(model, np.bincount(found.status, minlength=len(Status)))
    solutions = (assemble(call, take_rows(found, [i])) for i in range(len(stable)))
    return [
        StationarySolution(**vars(solution), stable=bool(is_stable))
        for solution, is_stable in zip(solutions, stable, strict=True)
    ]


def _stationary_points(call: Call) -> tuple[Equilibria, Bool[np.ndarray, " states"]]:
    """The states of the search and those of joint steps, in their order, and which are stable."""
    known, problem = states_of(call), call.problem
    level, count = int(known.level.max(initial=0)), len(known.point)
    others, is_declared = State.none(np.ones((problem.size, 0))), np.zeros(0, bool)
    if not problem.is_matrix_free:
        others, is_declared = _joint_steps(
            call, _starts(np.asarray(known.table.states.r)), 0, level
        )
    initial = lanes_last(call.request.points.initial)
    if problem.is_equations and (problem.start or initial) and not problem.is_matrix_free:
        others = with_marginal_state(others, partial(_landscape, call, level=level), initial)
        is_declared = np.append(is_declared, False)
    table = StateTable(np.concatenate([known.table.rows, StateTable.of(others).rows]))
    exists = np.array(has_values(table.status))
    if (change := problem.model.reparametrization) and change.successors:
        exists[count:] = False  # only the model knows which of its stationary points are states
    rows = distinct_rows(table, exists)
    table, stable = take_rows(table, rows), np.append(np.ones(count, bool), is_declared)[rows]

    state, f = table.states, problem.outer_sense * table.states.f
    leads = (rows == 0) & (count > 0)
    if problem.is_plain_extremum:
        leads &= ~(f - state.margin > f[stable].min(initial=np.inf))
    order = np.lexsort((f, ~leads, ~stable))
    state, level = _refined(call, take_rows(table, order).states, level)
    results = measure(_landscape(call, len(rows), level), state, np.ones(len(rows), bool))
    status = state.status.astype(np.int32)
    found = Equilibria(lanes_first(results), status, StateTable.of(state), 0 * status + level)
    if name := problem.own_error:
        found = with_own_error(found, found.results.values[name], call.request.tolerance)
    is_rival = stable[order] & (abs(state.f - state.f[:1]) <= state.margin + state.margin[:1])
    is_rival |= (np.arange(len(rows)) == 0) | (stable[order] & (not problem.is_ranked))
    is_ambiguous = is_rival & (known.status == Status.AMBIGUOUS).any()
    return found.ambiguous_where(is_ambiguous), stable[order]


def _starts(known: Float[np.ndarray, "scalars states"]) -> Float[np.ndarray, "scalars starts"]:
    """The centre, positions all over the domain, and some on the lines between known states."""
    size, count = known.shape
    cubes = latin_hypercubes(len(REACHES), SPREAD, size)
    spread = np.sinh(np.array(REACHES)[:, None, None] * (2 * cubes - 1)).reshape(-1, size)
    starts = [np.zeros((size, 1)), spread.T]
    if count > 1:
        share, a, b = latin_hypercubes(1, BETWEEN, 3)[0].T
        a = (a * count).astype(int)
        b = (a + 1 + b * (count - 1)).astype(int) % count
        u = np.log(np.clip(known, *WIDEST))
        starts.append(share * u[:, a] + (1 - share) * u[:, b])
    return np.exp(np.concatenate(starts, 1))


def _joint_steps(call: Call, r: np.ndarray, held: Array | int, level: int) -> tuple[State, Array]:
    """The stationary point that each position leads to, and whether it is stable."""
    sense, landscape = call.problem.sense, _landscape(call, r.shape[1], level)
    start = JointState.start(r, held + 0 * r, call.request.max_steps)
    leaps = np.zeros(r.shape[1], bool)
    last = EagerDriver().iterate(partial(joint_step, sense), start, leaps, landscape)
    return last.found(call.problem, landscape.frame(last.accepted), call.request.tolerance)


def _refined(call: Call, state: State, level: int) -> tuple[State, int]:
    """The states at the first level of the averages that no longer moves them, and that level."""
    averages, tolerance = call.problem.averages, call.request.tolerance
    while (
        averages.probes
        and len(state.f)
        and level < averages.max_level
        and not call.problem.is_matrix_free
    ):
        level += 1
        finer, _ = _joint_steps(call, np.asarray(state.r), state.end, level)
        change = np.where(state.end == 0, SAFETY * abs(finer.r / state.r - 1), 0)
        is_kept = finer.exists & state.exists
        is_loose = is_kept & (change > np.maximum(tolerance, SAFETY * finer.error)).any(0)
        status = np.where(is_loose, Status.INEXACT, finer.status)
        finer = replace(finer, error=np.maximum(finer.error, change), status=status)
        state = select(is_kept, finer, state)
        if not is_loose.any():
            break
    return state, level


def _landscape(call: Call, lanes: int, level: int) -> Landscape:
    """The call's one point in every lane."""
    problem, request = call.problem, call.request
    controls = lanes_last(take_rows(request.points.controls, np.zeros(lanes, int)))
    quadrature = QuadratureLevel(np.int32(level), np.int32(0))
    return Landscape(problem, controls, request.shared | problem.constants, quadrature)
