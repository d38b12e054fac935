"""The time of a whole diagram, and of one branch beside JaxCont."""

import math

import jax
import jax.numpy as jnp
import jaxcont
import numpy as np
from jax import Array

import statmech_jax as sm
from benchmarks.measure import Row, timed

K, LIMITS = 5, (40.0, 100.0)
FOLD, CROSSING, BRANCH_POINT = 44.337802964304025, 45.913720210018646, 62.214562413788244


def committee(R: Array, S: Array, C: Array, alpha: Array) -> Array:
    """The site-symmetric erf committee machine as printed, so that both libraries get one f."""
    h = lambda c: 2 / math.pi * jnp.arcsin(c / 2)
    eps_g = h(1.0) - h(R) + (K - 1) * (h(C) / 2 - h(S))
    entropy = jnp.log(1 + (K - 1) * C - (R + (K - 1) * S) ** 2)
    entropy += (K - 1) * jnp.log(1 - C - (R - S) ** 2)
    return alpha * eps_g - entropy / (2 * K)


def run(quick: bool) -> list[Row]:
    """The rows of this benchmark. Each first call includes its compilation."""
    repeats = 2 if quick else 5
    reach = lambda R: jnp.sqrt((1 - R**2) / (K - 1))  # a unit vector has R² + (K - 1)S² ≤ 1
    model = sm.model(
        R=sm.Min(-1, 1),
        S=sm.Min(lambda R: -reach(R), reach),
        C=sm.Min(
            lambda R, S: ((R + (K - 1) * S) ** 2 - 1) / (K - 1), lambda R, S: 1 - (R - S) ** 2
        ),
    )(committee)
    ours = timed(lambda: sm.branches(model, "alpha", LIMITS), repeats)
    found = [transition.value for transition in ours.result.transitions]
    np.testing.assert_allclose(found, [FOLD, CROSSING, BRANCH_POINT], rtol=1e-9)

    # JaxCont follows one curve from a given state: the specialised one, through its fold.
    start = sm.solve(model, alpha=LIMITS[1])
    gradient = jax.grad(lambda u, alpha: committee(*u, alpha))
    problem = jaxcont.bif_problem(
        lambda u, p, _: gradient(u, p * LIMITS[1]),
        u0=jnp.stack([start[n] for n in "RSC"]),
        p0=1.0,
    )
    # Its control is scaled to order one: in alpha itself it jumps to another branch at the fold.
    settings = jaxcont.ContinuationPar(ds=0.02, ds_max=0.05, max_steps=20, newton_tol=1e-10)
    follow = lambda: jaxcont.continuation(
        problem, p_span=(1.0, LIMITS[0] / LIMITS[1]), settings=settings, events=[jaxcont.Fold()]
    )
    theirs = timed(follow, repeats)
    miss = min(abs(float(event.p) * LIMITS[1] - FOLD) for event in theirs.result.events) / FOLD
    assert miss < 1e-6, f"JaxCont's fold is off by {miss:.1e}"

    hard = lambda: sm.branches(sm.scm.site_symmetric(), "alpha", (1, 20), K=10)
    relu = timed(hard, repeats)
    assert [t.kind for t in relu.result.transitions] == ["spinodal", "first_order", "spinodal"]

    whole = f"{len(ours.result.branches)} branches and {len(found)} transitions, from f alone"
    part = f"one branch and its fold (to {miss:.0e}), from a given state"
    return [
        Row("three-variable diagram, warm", ours.warm, "s", at_most=1, detail=whole),
        Row("three-variable diagram, first call", ours.first, "s", at_most=15),
        Row("JaxCont on one of its branches, warm", theirs.warm, "s", detail=part),
        Row("JaxCont on one of its branches, first call", theirs.first, "s"),
        Row("ReLU committee diagram at K = 10, warm", relu.warm, "s", at_most=1),
        Row("ReLU committee diagram at K = 10, first call", relu.first, "s", at_most=15),
    ]
