"""Joins calls of one operation that differ only in their operands, so that it is compiled once.

The operation must have its lanes last in all operands and results, or 1 for what they share.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from statmech_jax._jax.programs import Program, apply, trace_program, variables


def merged(
    program: Program, kind: Callable[[JaxprEqn], Hashable | None], fixed: Container[Var]
) -> Program:
    """The program with one call for all of each `kind` that do not depend on each other.

    Their operands must come from the same inputs, apart from those that are `fixed`. Else a
    derivative that only one of them needs could be infinite in another.
    """
    sources = {v: frozenset([v]) for v in program.invars if v not in fixed}
    none: frozenset[Var] = frozenset()
    stages: dict[Var, int] = {}
    groups: dict[tuple[tuple[int, bool], Hashable], list[JaxprEqn]] = defaultdict(list)
    for position, eqn in enumerate(program.eqns):
        given = tuple(sources.get(a, none) if isinstance(a, Var) else none for a in eqn.invars)
        # A stage has the equations that need nothing later, and then the calls that it can make.
        own, stage = kind(eqn), max((stages.get(v, 0) for v in variables(eqn.invars)), default=0)
        is_call = own is not None
        groups[(stage, is_call), (own, given) if is_call else position].append(eqn)
        stages |= dict.fromkeys(eqn.outvars, stage + is_call)
        sources |= dict.fromkeys(eqn.outvars, none.union(*given))
    if len(groups) == len(program.eqns) or any(eqn.effects for eqn in program.eqns):
        return program
    in_order = sorted(groups.items(), key=lambda group: group[0][0])
    return replace(program, eqns=[eqn for _, calls in in_order for eqn in _as_one(calls)])


def _as_one(calls: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
    """The equations that give the results of all calls."""
    if len(calls) == 1:
        return calls
    lanes = [call.outvars[0].aval.shape[-1] for call in calls]  # type: ignore
    operands = list(zip(*(call.invars for call in calls), strict=True))

    def joined(parts: Sequence[Any]) -> Any:
        spread = lambda a, count: jnp.broadcast_to(a, (*a.shape[:-1], count))
        return jnp.concatenate([*map(spread, parts, lanes)], -1)

    def together(operands: list[Sequence[Any]]) -> list[Any]:
        results = apply(calls[0], *map(joined, operands))
        return [*zip(*(jnp.split(a, np.cumsum(lanes[:-1]), -1) for a in results), strict=True)]

    whole = trace_program(together, jax.tree.map(lambda atom: atom.aval, operands))[0]
    outputs = [variable for call in calls for variable in call.outvars]
    return whole.spliced([atom for atoms in operands for atom in atoms], outputs)
