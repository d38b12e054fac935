"""A model with its integrands written out at a few fields, so that their values can be watched."""

from statmech_jax._jax.arrays import without_derivatives
from statmech_jax.core.problem import Problem, Values
from statmech_jax.core.rescaling import rescaled
from statmech_jax.core.tracing import trace_afresh

FIELDS = (-1.9, 0.7, 2.3)  # in standard deviations


def sketch_of(problem: Problem, fields: tuple[float, ...] = FIELDS) -> tuple[Problem, Values]:
    """That of a problem whose model has not changed since, and values that override its params."""
    if not problem.averages.present:
        return problem, problem.constants
    build = lambda: rescaled(trace_afresh(problem.model, fields)[0], problem.units)
    sketch = problem.cached((sketch_of, fields), build)
    closed = trace_afresh(problem.model, fields)[1] if sketch._closed else {}
    return sketch, sketch.constants | without_derivatives(closed)
