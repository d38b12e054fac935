"""The replica-symmetric free energy at finite β (Eqs. 32-33)."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax import Control, Max, Model, Options, model
from statmech_jax.extend import SAFETY, Rule, as_integer, declare_average, reads_only, reparametrize
from statmech_jax.perceptrons import replicon, series, states
from statmech_jax.perceptrons.rays import SphericalRadial, require_fits, require_rule
from statmech_jax.perceptrons.states import HUGE, Orders

Averages = Callable[[Array, Array, dict[int, Array]], tuple[Array, Array, Array]]
"""E ln Z, the correlations, and the sum of `replicon` with its error.

They come from the fields' spread, β and the μ.
"""
COMPARISONS = 3  # the most comparison rules that the error of the replicon takes


def thermal(K: int, orders: Iterable[int] | None = None, rule: Rule | None = None) -> Model:
    """K perceptrons at the inverse temperature β, in replica symmetry (Eqs. 32-33).

    Controls: `alpha`, `beta`, and `mu2` … for the orders in play, by default 0. Results: the
    overlap `q`, `x` = β(1 - q), the correlations `c1` …, and `replicon`, which is positive where
    replica symmetry is stable and has a `replicon_error` of its own. As β grows, x, the
    correlations and the free energy per weight tend to those of `correlated`.

    Args:
        K: The number of perceptrons.
        orders: The correlations in play, by default 1 and K. Order 1 always is.
        rule: How to average over the fields. For the orders 1 and K the default is a double
            integral, with a tolerance of 1e-6; else it is `SphericalRadial(2**15)`.
    """
    K = as_integer("K", K, 1)
    potentials = tuple(m for m in states.checked_orders(K, orders) if m > 1)
    require_rule(rule)
    exact = rule is None and set(potentials) <= {K}
    return _thermal(K, potentials, None if exact else rule or SphericalRadial(2**15))


@cache
def _thermal(K: int, potentials: Orders, rule: Rule | None) -> Model:
    shown = states.reported(K, potentials)
    averages = _by_series(K, shown) if rule is None else _on_nodes(K, shown, rule)

    @reads_only()
    @reparametrize(
        ("q", *(f"c{m}" for m in shown)),
        lambda initial, _: {"odds": initial["q"] / (1 - initial["q"])} if "q" in initial else {},
        free_energy="_f",
    )
    @model(
        # Beside parity a state of small q and one of large q coexist, so one start is not enough.
        odds=Max(0, start=lambda alpha, beta: 1e-3 + beta * (K * alpha) ** (2 / 3)),
        beta=Control(0, HUGE, reason="correlated(K) is the limit of infinite beta"),
        options=Options(starts=3, tolerance=1e-6 if rule is None and potentials else None),
        **states.cost_controls(potentials),
    )
    @states.taking("odds", "alpha", "beta", **{f"mu{m}": 0.0 for m in potentials})
    def thermal(**given: Array) -> tuple[Array, dict[str, Any]]:
        """Correlated perceptrons at finite temperature (Eqs. 32-33)."""
        odds, beta, mu = given["odds"], given["beta"], {m: given[f"mu{m}"] for m in potentials}
        log_z, c, (squares, error) = averages(jnp.sqrt(odds + 1e-100), beta, mu)
        scaled = (jnp.log1p(odds) - odds) / 2 - given["alpha"] * log_z
        return scaled, {
            "q": jnp.where(odds < 1, odds / (1 + odds), 1 - 1 / (1 + odds)),
            "x": beta / (1 + odds),
            **states.by_name(shown, c),
            "replicon": 1 - given["alpha"] * squares,
            "replicon_error": given["alpha"] * error,
            "_f": jnp.where(beta == 0, 0.0, scaled / jnp.where(beta == 0, 1.0, beta)),
        }

    return thermal


def _by_series(K: int, shown: Orders) -> Averages:
    def averages(spread: Array, beta: Array, mu: dict[int, Array]) -> tuple[Array, Array, Array]:
        given, probe = (spread, beta, mu.get(K)), declare_average().probe
        squares = _with_error(partial(replicon.by_series, K, *given), probe, 1)
        return *series.averages(K, shown, *given, probe), squares

    return averages


def _on_nodes(K: int, shown: Orders, rule: Rule) -> Averages:
    require_fits(K, rule)
    if isinstance(rule, SphericalRadial):
        halves = [rule.cone(K, probe, radii=True) for probe in range(rule.probes + 1)]
        nodes = np.stack([np.r_[t, -t] for t, _ in halves])
        weights = np.stack([np.r_[w, w] / (2 * w.sum()) for _, w in halves])
    else:
        nodes, weights = rule.stacked(K)
    nodes = nodes.swapaxes(1, 2)

    def averages(spread: Array, beta: Array, mu: dict[int, Array]) -> tuple[Array, Array, Array]:
        quadrature = declare_average(probes=rule.probes, sampled=rule.sampled)
        probe = jnp.minimum(quadrature.probe, rule.probes)
        of_rule = lambda i: (spread * jnp.asarray(nodes)[i], jnp.asarray(weights)[i])
        fields, w = of_rule(probe)
        weighted = lambda fields: _log_counts(fields) - beta * states.energies(K, mu)[:, None]
        counts = weighted(fields)
        log_z = jax.nn.logsumexp(counts, axis=0)
        p = jnp.exp(counts - log_z[None]) @ w
        sum_on = partial(replicon.on_nodes, lambda at: jax.nn.logsumexp(weighted(at), axis=0))
        squares = _with_error(lambda i: sum_on(*of_rule(i)), probe, min(rule.probes, COMPARISONS))
        return log_z @ w, jnp.dot(states.correlations(K, shown), p), squares

    return averages


def _with_error(by_rule: Callable[[Array], Array], probe: Array, comparisons: int) -> Array:
    """A sum by the rule `probe`, and its error. Only that of the rule itself is ever shown."""

    def turn(i: Array) -> Array:
        return jax.lax.cond((i == 0) | (probe == 0), by_rule, lambda _: jnp.zeros(()), probe + i)

    sums = jax.lax.map(turn, jnp.arange(1 + comparisons))
    return jnp.stack([sums[0], SAFETY * abs(sums - sums[0]).max() * (probe == 0)])


def _log_counts(fields: Array) -> Array:
    """The logarithm of the probability of each count of negative units, one unit at a time."""
    ups, downs = series.log_sides(fields)
    counts = jnp.stack([ups[0], downs[0]])
    for up, down in zip(ups[1:, None], downs[1:, None], strict=True):
        stays, grows = counts + up, counts + down
        counts = jnp.concatenate([stays[:1], jnp.logaddexp(stays[1:], grows[:-1]), grows[-1:]])
    return counts
