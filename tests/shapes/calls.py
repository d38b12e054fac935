"""Small calls through each part of the engine. Each returns whether it went well."""

from unittest.mock import patch

import jax
import numpy as np

import statmech_jax as sm
from statmech_jax.solver.drivers import choice
from statmech_jax.solver.neighbours import grid
from tests.recorded import models as printed
from tests.solver import models as hard

MAGNET = sm.classics.curie_weiss()


def converges(model, **controls):
    return bool(sm.solve(model, **controls).converged.all())


def eager_driver():
    return converges(MAGNET, T=[0.5, 0.9, 2], h=0.1)


def fused_driver():
    with patch.object(choice, "WORTH_FUSING", 0):
        return eager_driver()


def local_solve():
    return converges(MAGNET, T=[0.5, 0.9, 2], options=sm.Options(initial={"m": 0.9}))


def fine_grid():
    with patch.object(grid, "FEWEST_OF_A_FORMULA", 0):
        return converges(MAGNET, T=np.linspace(0.5, 2, 2000), h=0.1)


def derivatives():
    m = lambda T: sm.solve(MAGNET, T=T)["m"]
    return bool(jax.grad(m)(0.5) < 0 and jax.hessian(m)(0.5) < 0)


def min_max():
    return converges(hard.two_maxima, tilt=[0.1, -0.1, 0.1], coupling=[0, 0, 0.05])


def ends():
    return converges(hard.corner, a=[0.5, 1.5, 4])


def stationary_variables():
    return converges(printed.conjugated, T=[0.1, 0.5, 1.5], h=-0.1)


def equations():
    return converges(printed.toggle, a=[1, 4, 0.5], b=[1, 0.5, 3])


def matrices():
    return converges(sm.classics.spiked_matrix(), lam=[0.3, 1, 8], S=printed.SPIKES)


def average():
    return converges(sm.classics.sk(), T=[0.5, 1.2, 2], h=0.2)


def replicas():
    return converges(sm.classics.spherical_glass(3, rsb=1), T=[0.2, 0.5, 0.8])


def states():
    return len(sm.states(MAGNET, T=0.5, h=0.1)) == 3


def branches():
    return all(transition.converged for transition in transitions())


def following_a_transition():
    spinodal = transitions()[0]
    return bool(np.isfinite(spinodal.at(T=[0.4, 0.6])).all())


def transitions():
    return sm.branches(MAGNET, "h", (-0.5, 0.4), T=0.5).transitions


def tracing_under_jit():
    """Annotations are checked while a program is traced, so this one need not be compiled."""
    slope = jax.grad(lambda T: sm.solve(sm.classics.sk(), T=T)["q"].sum())
    return jax.eval_shape(slope, np.ones(3)).shape == (3,)
