"""Which driver serves a call with concrete controls.

The fused one takes seconds to compile, and then runs ten to a hundred times faster. So it takes
over once a model has asked for about as much work as the eager one does in those seconds. The
work is counted, never timed, so the same program gives the same digits on every run.
"""

from collections import Counter

from statmech_jax.core.problem import Problem

# The unit of work is one start of a search, which takes the eager driver about 20 µs.
WORTH_FUSING = 2**18
WORK_OF_A_CALL = 2**11  # Python's share, however few the points
LEAST_WORK_OF_A_POINT = 4  # a local solve compiles sooner than a search, and gains more


def is_large(count: int, starts: int) -> bool:
    """Whether a job of `count` points is worth fusing by itself."""
    return _work(count, starts) >= WORTH_FUSING


def should_fuse(problem: Problem, count: int, starts: int) -> bool:
    """Count a call, and say whether the calls so far are worth fusing."""
    done = problem.cached(should_fuse, Counter[int])
    done[starts] += _work(count, starts) + WORK_OF_A_CALL
    return done[starts] >= WORTH_FUSING


def _work(count: int, starts: int) -> int:
    return count * max(starts, LEAST_WORK_OF_A_POINT)
