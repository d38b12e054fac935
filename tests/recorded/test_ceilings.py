"""The work that a solve takes, in counts that are the same on every machine.

Each ceiling lies 10 to 15% above the larger count of the oldest and the newest JAX. Lower it when
the count falls.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import statmech_jax as sm
from statmech_jax._jax.programs import simplified
from statmech_jax.core.problem import shapes_of
from statmech_jax.core.refinement import CHEAPEST
from statmech_jax.core.retracing import trace
from statmech_jax.gaussian.moments import moments_p
from statmech_jax.solver.chart import split
from statmech_jax.solver.drivers import choice
from statmech_jax.solver.landscape import Landscape, expand

pytestmark = pytest.mark.optimized  # to share what is compiled for the record


@sm.model(q=sm.Max(0, 1))
def two_fields(q, T):
    site = lambda z: sm.special.log2cosh((jnp.sqrt(q) * z[0] + jnp.tanh(z[1])) / T)
    return -((1 - q) ** 2) / (4 * T) - T * sm.expect(site, mean=jnp.zeros(2))


MODELS = {
    "curie_weiss": sm.classics.curie_weiss(),
    "sk": sm.classics.sk(),
    "logistic": sm.classics.classification("logistic"),
    "hinge": sm.classics.classification("hinge"),
    "two_fields": two_fields,
}
CURVES = {
    "curie_weiss": {"T": np.linspace(0.2, 2, 20), "h": 0.1},
    "sk": {"T": np.linspace(0.2, 2, 20), "h": 0.1},
    "logistic": {"alpha": np.linspace(0.5, 8, 20), "lam": 0.01},
    "hinge": {"alpha": np.linspace(0.5, 8, 20), "lam": 0.01},
}


def operations(jaxpr):
    """The number of equations, with those in loops, branches, calls and averages counted once."""
    return sum(1 + sum(map(operations, inside(eqn))) for eqn in jaxpr.eqns)


def inside(eqn):
    if eqn.primitive is not moments_p:
        return jaxprs_in_params(eqn.params)
    arguments = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
    return [jax.make_jaxpr(eqn.params["task"].run)(*arguments).jaxpr]


@pytest.mark.parametrize(
    ("name", "rules", "ceiling"),
    [
        ("curie_weiss", "all", 125),
        ("sk", "all", 1620),
        ("logistic", "all", 2670),
        ("hinge", "all", 2680),
        ("two_fields", "cheapest", 1680),
        ("two_fields", "all", 6150),
    ],
)
def test_the_operations_in_a_hessian(name, rules, ceiling):
    problem, _ = trace(MODELS[name])
    problem = problem.for_level(0) if rules == "cheapest" else problem
    controls, r = shapes_of(problem.model.controls), split(problem, np.ones(problem.size))
    hessian = simplified(problem.bind(expand), controls, CHEAPEST, r)  # as it is compiled
    assert operations(jax.make_jaxpr(hessian)(controls, CHEAPEST, r).jaxpr) <= ceiling


def test_operations_are_counted_inside_loops_and_calls():
    step = jax.jit(lambda x, _: (jax.lax.sin(jax.lax.cos(x)), None))
    loop = jax.make_jaxpr(lambda x: jax.lax.scan(step, x, length=10))(np.ones(1))
    assert operations(loop.jaxpr) == len(["scan", "jit", "cos", "sin"])


@pytest.mark.parametrize(
    ("name", "ceiling"), [("curie_weiss", 252), ("sk", 240), ("logistic", 15), ("hinge", 100)]
)
def test_the_hessians_for_a_point_of_a_curve(name, ceiling, monkeypatch):
    lanes, expansion = [], Landscape.expansion

    def counted(landscape, r):
        lanes.append(r.shape[-1])
        return expansion(landscape, r)

    monkeypatch.setattr(Landscape, "expansion", counted)
    monkeypatch.setattr(choice, "WORTH_FUSING", math.inf)  # a compiled loop would count only once
    sol = sm.solve(MODELS[name], **CURVES[name])
    assert sol.converged.all()
    assert 1 <= sum(lanes) / sol.status.size <= ceiling
