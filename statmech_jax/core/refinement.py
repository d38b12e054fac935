"""How the solver asks the averages inside a free energy for a finer or a different rule.

The solver traces a model once, with an `Effort` of two traced integers, so one compiled kernel
serves every rule. It solves at `probe = 0`, solves again at each `probe` from 1 to the declared
number, and takes `SAFETY` times the largest change as the error. While that exceeds the
tolerance it raises `level`, as far as the averages allow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

SAFETY = 2.0


class Effort(NamedTuple):
    """Which rule the averages use: int32 scalars that may be traced and batched.

    Attributes:
        level: 0 for the cheapest rule. A rule that the user chose ignores it.
        probe: 0 for the rule itself; from 1 on, one of the rules that it is compared with.
    """

    level: ArrayLike
    probe: ArrayLike


@dataclass(eq=False)
class Demand:
    """What the averages in one trace of a model have declared. No probes means no averages."""

    effort: Effort | None
    max_level: int = 0
    probes: int = 0
    sampled: bool = False
    cost: int = 0

    @property
    def averages(self) -> bool:
        """Whether the model has an average, or declares a cost like that of one."""
        return bool(self.probes or self.cost)


# Unlike a context variable, this is part of the key of JAX's trace caches. Each Demand is a new
# key, so a helper under the user's own jit is traced again and sees the effort too.
_demand = jax.make_user_context(None)


@contextmanager
def tracing(effort: Effort) -> Iterator[Demand]:
    """Hand `effort` to every average traced in this block, and collect what they declare."""
    demand = Demand(effort)
    try:
        with _demand(demand):
            yield demand
    finally:
        demand.effort = None  # the caches keep the Demand, and must not keep its tracers


def request(
    *, max_level: int = 0, probes: int = 1, sampled: bool = False, cost: int = 0
) -> Effort | None:
    """Declare an average, and get the effort to compute it with, or `None` outside the solver.

    Call this while the model is traced, not in a derivative rule, and pass the effort to such a
    rule as an argument. An average must accept a level or a probe above its own last one.

    Args:
        max_level: The last level at which the average gets finer.
        probes: How many comparison rules it needs for an error that covers the truth.
        sampled: Whether it is random or quasi-random, which makes the default tolerance 1e-3.
        cost: About how many nodes it visits, if a loop hides them. Fewer points then share a block.
    """
    demand = _demand.value
    if demand is None:
        return None
    demand.max_level = max(demand.max_level, max_level)
    demand.probes = max(demand.probes, probes)
    demand.sampled |= sampled
    demand.cost = max(demand.cost, cost)
    return demand.effort
