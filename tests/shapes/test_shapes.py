"""The types in the source are true, with their shapes.

The checks must be in place before the package is imported, so the calls run in another process.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from jaxtyping import TypeCheckError

from statmech_jax.solver.chart import frame_at
from statmech_jax.solver.implicit.response import derivative_position
from statmech_jax.solver.states import pick
from tests.shapes import calls, checker


@pytest.fixture(scope="module")
def checked():
    """Calls a function in a process where every annotation is checked."""
    with ProcessPoolExecutor(1, get_context("spawn"), checker.install) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.mark.parametrize(
    "call",
    [
        calls.eager_driver,
        calls.local_solve,
        calls.derivatives,
        calls.fused_driver,
        calls.fine_grid,
        calls.tracing_under_jit,
        calls.min_max,
        calls.ends,
        calls.stationary_variables,
        calls.equations,
        calls.matrices,
        calls.average,
        calls.replicas,
        calls.states,
        calls.branches,
        calls.following_a_transition,
    ],
)
def test_a_call_keeps_to_the_annotations(checked, call):
    assert checked(call)


def test_arguments_that_disagree_in_an_axis_are_refused(checked):
    three_points, starts_for_two = np.zeros((3, 1)), np.zeros(2, int)
    with pytest.raises(TypeCheckError, match="parameter 'start'"):
        checked(pick, three_points, starts_for_two)


def test_so_are_the_fields_of_a_named_tuple(checked):
    r = np.ones((1, 3))
    frame = frame_at(r, np.zeros(1), np.full(1, 2.0))._replace(unit=np.ones((1, 2)))
    with pytest.raises(TypeCheckError, match="parameter 'frame'"):
        checked(derivative_position, r, 0 * r, 0 * r, frame)
