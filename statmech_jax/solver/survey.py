"""Every state that the search finds, not just the equilibrium."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from statmech_jax.core.model import Model
from statmech_jax.core.options import Options
from statmech_jax.core.problem import Values
from statmech_jax.core.solution import Status
from statmech_jax.solver.dispatch import search_now
from statmech_jax.solver.inputs import prepare
from statmech_jax.solver.results import variables
from statmech_jax.solver.states import State


class States(NamedTuple):
    """What every start found, as NumPy arrays with the starts after the axes of the grid.

    Attributes:
        x: The working variables.
        level: The level of the averages.
        distinct: A mask with one start for each state.
        best: The start that found the equilibrium, for each point.
    """

    x: Values
    free_energy: np.ndarray
    status: np.ndarray
    level: np.ndarray
    distinct: np.ndarray
    best: np.ndarray


def all_states(model: Model, options: Options | None, controls: Mapping[str, Any]) -> States:
    """The admissible states that the search finds at concrete controls, metastable ones too."""
    problem, _, request, starts, shape = prepare(model, options, controls, every=True)
    keep = lambda located, rest: (located.status, located.level, *rest)
    status, level, table, best, distinct = search_now(
        problem, request, starts, math.prod(shape), keep
    )
    invalid = (status == Status.INVALID)[:, None]
    table = table.copy()
    table[..., -1] = status = np.where(invalid, int(Status.INVALID), table[..., -1]).astype(
        np.int32
    )

    def at_point(rows: Any, varying: Values, shared: Values) -> Values:
        return jax.vmap(lambda row: variables(problem, State.unpacked(row), varying | shared))(rows)

    place = problem.cached("variables", lambda: jax.jit(jax.vmap(at_point, (0, 0, None))))
    parts = []
    for first in range(0, max(len(table), 1), 64):  # a fixed size, to compile once
        index = np.minimum(np.arange(first, first + 64), len(table) - 1)
        parts.append(
            place(*jax.tree.map(lambda a, i=index: a[i], (table, request.varying)), request.shared)
        )
    x = jax.tree.map(lambda *a: np.concatenate(a)[: len(table)], *parts)
    f = np.where(status < Status.FAILED, table[..., -3], np.nan)
    states = States(
        x, f, status, np.broadcast_to(level[:, None], f.shape), distinct & ~invalid, best
    )
    return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), states)
