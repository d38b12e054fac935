"""A model with its integrands written out at a few fields, so that their values can be watched."""

from statmech_jax.core.problem import Problem
from statmech_jax.core.rescaling import rescaled
from statmech_jax.core.retracing import trace
from statmech_jax.core.tracing import trace_afresh

FIELDS = (-1.9, 0.7, 2.3)  # in standard deviations


def sketch_of(problem: Problem) -> Problem | None:
    """The sketch, if the model is still the one that the problem came from."""

    def build() -> Problem | None:
        current, closed = trace(problem.model)
        if closed or rescaled(current, problem.units) is not problem:
            return None
        return rescaled(trace_afresh(problem.model, sketched=FIELDS)[0], problem.units)

    return problem.cached(sketch_of, build) if problem.averages.present else problem
