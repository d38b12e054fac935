"""Which driver serves a call with concrete controls.

The fused one takes seconds to compile, and then runs ten to a hundred times faster. So it gets a
call that would take the eager one about as long. Only the size of that call counts, so its digits
do not depend on earlier ones.

An accelerator takes longer still to compile, and each call to it has a cost. It gets only calls
that can fill it.
"""

from collections.abc import Callable

from statmech_jax._jax.devices import is_forced, on_accelerator
from statmech_jax.core.problem import FORMULA_WIDTH, Problem

# The unit of work is one start of a search, which takes the eager driver about 20 µs.
WORTH_FUSING = 2**18
LEAST_WORK_OF_A_POINT = 4  # a local solve compiles sooner than a search, and gains more
WORTH_A_TRANSFER = 2**15  # in one call, of a model that is compiled whole in any case

Fuses = Callable[[int, int], bool]
"""Whether so many points, with so many starts at each, get the fused driver."""


def is_large(count: int, starts: int) -> bool:
    """Whether a job of `count` points is worth fusing by itself."""
    return _work(count, starts) >= WORTH_FUSING


def chooser(count: int, sweep_size: int | None) -> Fuses:
    """The choice for each part of a call at `count` points. In a sweep, all chunks count."""
    return lambda part, starts: is_large(part * (sweep_size or count) // max(count, 1), starts)


def is_for_accelerator(problem: Problem, count: int, starts: int, fused: bool) -> bool:
    """Whether there is one, and a call is worth it. `fused` is the choice for a CPU."""
    work = _work(count, starts) * max(1, problem.width // FORMULA_WIDTH)
    is_worth = work >= (WORTH_A_TRANSFER if fused else WORTH_FUSING)
    return on_accelerator() and (is_worth or is_forced())


def _work(count: int, starts: int) -> int:
    return count * max(starts, LEAST_WORK_OF_A_POINT)
