"""The primitive for one site in a Gaussian field whose covariance is a Parisi matrix."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from statmech_jax.extend import declare_average
from statmech_jax.replicas import recursion
from statmech_jax.replicas.grid import Bend, Grid, find_bend
from statmech_jax.replicas.matrices import Matrix, refuse, require_matrix
from statmech_jax.replicas.sites import Site

REACH = 24  # of the grid, in standard deviations of the field: its ends disturb a few cells
LEAST_REACH = 2.0  # on a shorter grid, differences would lose their digits
# The comparison rule is about 15% coarser, so its error is several times that of the rule.
PROBE_REACH, PROBE_WIDTH = 2.0, 1.15
ROUNDING = 1e-14  # a negative step in variance, relative to the whole, that stands for zero


class _Top(NamedTuple):
    """The highest function on the grid, with the variances and weights of the levels up to it."""

    phi: Callable[[Array], Array]
    bend: Callable[[Array], Bend]
    t: Array
    m: Array


def channel(phi: Callable[[Array], Array] | Site, covariance: Matrix) -> Array:
    """log E Π_a exp φ(y_a) over the number of replicas, as that goes to 0.

    Args:
        phi: A smooth function of one number, or `Step` or `Abs`.
        covariance: That of the Gaussian fields y_a. Its levels must not fall.
    """
    require_matrix("channel", covariance)
    shared, (t, last) = covariance.hierarchy, covariance.values()
    m, is_frozen = shared.weights, shared.susceptibility is not None
    if not isinstance(phi, Site):
        top = _smooth_top(phi, t, m, last, shared.susceptibility)
    elif is_frozen:
        step = lambda y: _frozen_step(phi, y, m[-1], t[-1] - t[-2], last)
        top = _Top(lambda y: step(y)[0], lambda _: phi.bend(m[-1], t[-1] - t[-2]), t[:-1], m[:-1])
    else:
        top = _Top(lambda y: phi.step(y, last), lambda _: phi.bend(jnp.ones(()), last), t, m)

    if not shared.points:  # for `Statement.at_one_step`
        return top.phi(t).sum()

    probe = declare_average(cost=shared.points**2).probe > 0
    reach = _reach(top, t[-1] + (0 if is_frozen else last)) * jnp.where(probe, PROBE_REACH, 1)
    grid = Grid.around(stop_gradient(top.bend(reach)), reach, shared.points)
    given = top.phi(grid.y), top.t, top.m
    known = recursion.descend(grid, *given, jnp.where(probe, PROBE_WIDTH, 1))
    is_covariance = (jnp.diff(top.t, prepend=0) >= -ROUNDING * abs(top.t[-1])).all()
    total = recursion.average(*given, known) + jnp.where(is_covariance, 0, jnp.nan)
    if shared.sources is None:
        return total

    found, count = recursion.fields(*given, known), min(len(m), len(top.m))
    total += found.by_weight[:count] @ shared.sources.weights[:count]
    slopes, curvatures = (found.mean(a**2)[: len(t)] for a in (found.slope, found.curvature))
    if isinstance(phi, Site) and is_frozen:  # the last level lies within the closed form
        closed = lambda m, chi: _frozen_step(phi, grid.y, m, t[-1] - t[-2], chi)
        (by_weight, by_chi), curvature = jax.jacfwd(closed, (0, 1), has_aux=True)(m[-1], last)
        total += found.law[-1] @ by_weight * shared.sources.weights[-1]
        slopes = jnp.append(slopes, 2 * found.law[-1] @ by_chi)
        curvatures = jnp.append(curvatures, found.law[-1] @ curvature)
    return total + covariance.splitting(-slopes / 2, -curvatures / 2, "local")


def _smooth_top(
    phi: Callable[[Array], Array], t: Array, m: Array, last: Array, chi: object
) -> _Top:
    if not callable(phi) or isinstance(phi, Matrix):
        raise TypeError(f"phi = {phi!r} must be a function of the field, rp.Step or rp.Abs.")
    if chi is not None and not (isinstance(chi, int | float) and chi == 0):
        refuse("a channel of a function at a susceptibility other than 0: give rp.Step or rp.Abs")

    def one(y: Array) -> Array:
        if isinstance(value := phi(y), Matrix) or jnp.ndim(value):
            refuse("a channel whose function returns a matrix or an array, and not one number")
        return jnp.asarray(value, float)

    values = jax.vmap(one)
    bend = lambda reach: find_bend(lambda y: stop_gradient(values(y)), reach)
    if chi is not None:
        return _Top(values, bend, t, m)
    return _Top(values, bend, jnp.append(t, t[-1] + last), jnp.append(m, 1))


def _frozen_step(site: Site, y: Array, m: Array, v: Array, chi: Array) -> tuple[Array, Array]:
    step, mean = site.frozen_step(y, jnp.where(m == 0, 1, m), v, chi), site.frozen_mean(y, v, chi)
    return jax.tree.map(lambda a, b: jnp.where(m == 0, a, b), mean, step)


def _reach(top: _Top, variance: Array) -> Array:
    """How far the field goes: by diffusion, and by its drift toward a larger φ."""
    variance = stop_gradient(variance)
    reach = REACH * jnp.sqrt(abs(variance)) + LEAST_REACH
    ends = top.phi(reach * jnp.array([-0.5, -0.4, 0.4, 0.5]))
    outward = jnp.maximum(ends[0] - ends[1], ends[3] - ends[2]).clip(0) / (0.1 * reach)
    return stop_gradient(reach + 3 * outward * (top.m @ abs(jnp.diff(top.t))))
