"""Poisson's law, summed outward from its mode for as long as the terms have weight."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from statmech_jax._jax.batches import in_lanes
from statmech_jax.core.abridged import is_abridged, omitted
from statmech_jax.core.precision import EPS
from statmech_jax.core.refinement import QuadratureLevel, declare_average, sketched_at
from statmech_jax.gaussian.accuracy import TINY, Accuracy
from statmech_jax.gaussian.estimates import WIDE
from statmech_jax.gaussian.integrand import Closed, Integrand
from statmech_jax.gaussian.integrate import scaled
from statmech_jax.gaussian.laws.law import Function, Law, parameter, required
from statmech_jax.gaussian.moments import Moments, Wanted, average, by_closed
from statmech_jax.gaussian.nested import depth, nestable

_BLOCK = 8  # terms on each side, in one turn
_MOST_RATE = 1e9  # which takes a million terms
_LEAST_RATE = 1e-100  # in place of 0, at which the derivatives of a power are 0 times infinity
_BY_SERIES = 16  # from here on Stirling's series has all digits


class Poisson(Law):
    """The law of a count with the mean `rate`, from 0 to 1e9. `fn` gets the count as a float."""

    rate: Any

    def __init__(self, rate: ArrayLike = 1.0) -> None:
        self.rate = required(
            parameter(self, "rate", rate),
            lambda rate: rate <= _MOST_RATE,
            lambda rate: f"Poisson: rate = {rate} is outside its range [0, {_MOST_RATE:g}].",
            f"rate of Poisson is above {_MOST_RATE:g}",
        )

    def _average(self, fn: Function) -> Any:
        rate = jnp.asarray(self.rate) + _LEAST_RATE
        if is_abridged():
            return scaled(omitted("sum"), fn(rate))
        if sketched_at():
            counts = abs(rate + jnp.sqrt(rate) * np.array(sketched_at()))
            return jax.tree.map(lambda values: jnp.mean(values, 0), jax.vmap(fn)(counts))
        settings = lax.stop_gradient(rate), declare_average(max_level=2, cost=64 ** (depth() + 1))
        total = lambda f, closed: average(_summed, f, jnp.zeros(1), jnp.eye(1), closed, settings)
        term = lambda k: scaled(_probability(k, rate), fn(k))
        return nestable(total, term, [jnp.floor(settings[0])], "The function given to sm.average")


def _probability(k: Array, rate: Array) -> Array:
    """For a large count this is the deviance, in which k ln(rate) and ln k! have cancelled."""
    is_few = k < _BY_SERIES
    few, many = jnp.where(is_few, k, 0), jnp.maximum(k, _BY_SERIES)
    direct = rate**few * jnp.exp(-rate - gammaln(few + 1))
    u = 1 / many
    stirling = u / 12 - u**3 / 360 + u**5 / 1260 - u**7 / 1680 + u**9 / 1188
    is_near = rate > many / 2
    ratio = jnp.where(is_near, jnp.log1p(jnp.where(is_near, rate - many, 0) * u), jnp.log(rate * u))
    deviance = many * ratio + (many - rate)
    return jnp.where(is_few, direct, jnp.exp(deviance - stirling) / jnp.sqrt(2 * math.pi * many))


class _Sum(NamedTuple):
    """For each depth the sums of the terms, of their moduli, and of those of the last turn."""

    turn: Array
    total: list[Array]
    mass: list[Array]
    last: list[Array]
    goes_on: Array


def _summed(
    f: Integrand, wanted: Wanted, mean: Array, cov: Array, closed: Closed, settings: Any
) -> tuple[Moments, Array]:
    """A `Quadrature`."""
    return in_lanes(partial(_in_one_lane, f, wanted), closed, *settings)


def _in_one_lane(
    f: Integrand, wanted: Wanted, closed: Closed, rate: Array, quadrature: QuadratureLevel
) -> tuple[Moments, Array]:
    """A formula may overflow where the law has no weight. The last terms then count as error."""
    terms = jax.vmap(lambda k: by_closed(partial(f.function, k), wanted, closed), 0, -1)
    mode, floor = jnp.floor(rate), Accuracy.of(quadrature).floor

    def turn(now: _Sum) -> _Sum:
        steps = _BLOCK * now.turn + np.arange(_BLOCK)
        k = jnp.concatenate([mode + steps, mode - 1 - steps])
        chance = jnp.where(k >= 0, _probability(k, rate), 0)
        found = terms(jnp.where(k >= 0, k, mode))
        is_lost = (now.turn > 0) & (chance.max() < EPS**2) & ~jnp.isfinite(found[0]).all()
        found = [jnp.where((k >= 0) & ~is_lost, a, 0) for a in found]
        own = [abs(a).sum(-1) for a in found]
        mass = [*map(jnp.add, now.mass, own)]
        lingers = jnp.array([(a >= EPS * b).any() for a, b in zip(own[:1], mass, strict=False)])
        return _Sum(
            turn=now.turn + 1,
            total=[a + b.sum(-1) for a, b in zip(now.total, found, strict=True)],
            mass=mass,
            last=[
                jnp.where(is_lost | (chance.max() < TINY), *a)
                for a in zip(now.last, own, strict=True)
            ],
            goes_on=~is_lost & (chance.max() > jnp.where(lingers.any(), TINY, floor)),
        )

    zeros = [jnp.zeros(a.shape[:-1]) for a in jax.eval_shape(terms, np.zeros(1))]
    start = _Sum(jnp.array(0), zeros, zeros, zeros, jnp.array(True))
    end = lax.while_loop(lambda now: now.goes_on, turn, start)
    doubt = jnp.where(end.turn > 2, end.last[0], 0) + (quadrature.probe > 0) * 8 * EPS * end.mass[0]
    found = [end.total[0] + jnp.where(quadrature.probe != 0, doubt, 0), *end.total[1:]]
    return [[a] for a in found], jnp.array(WIDE)
