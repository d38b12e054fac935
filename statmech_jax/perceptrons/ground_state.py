"""The ground state of the multi-perceptron cost (Eq. 10)."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from statmech_jax import Max, Model, Options, model
from statmech_jax.extend import Rule, as_integer, reads_only, reparametrize
from statmech_jax.perceptrons import states
from statmech_jax.perceptrons.forward import Saturated
from statmech_jax.perceptrons.rays import require_rule
from statmech_jax.perceptrons.rsb import broken_ground_state
from statmech_jax.perceptrons.states import HUGE, Orders


def correlated(
    K: int, orders: Iterable[int] | None = None, rule: Rule | None = None, rsb: int = 0
) -> Model:
    """The ground state of K perceptrons under the cost V = -C_1 + Σ μ_m C_m (Eq. 10).

    C_m is the sum of all products of m outputs. Controls: `alpha`, the patterns per weight, and
    `mu2` … for the orders in play, by default 0. Results: `x` = β(1 - q), the energy per weight
    `g`, which is also the free energy, and the correlations `c1` ….

    Below capacity every pattern has the least V: x is infinite and the status is `BOUNDARY`. If
    several counts of negative units share that V, the energy does not fix the correlations. Those
    at capacity are reported, and `thermal` gives the typical ones.

    Args:
        K: The number of perceptrons.
        orders: The correlations in play, by default 1 and K. Order 1 always is.
        rule: How to average over the fields. The default is one integral for the orders 1 and K,
            and else the spherical-radial rule.
        rsb: 1 for one step of replica symmetry breaking, up to K = 3. It adds the results `q0` and
            `w`, has a tolerance of 1e-3 and brings its own rule. Below capacity, what the energy
            does not fix is NaN.
    """
    K = as_integer("K", K, 1)
    potentials = tuple(m for m in states.checked_orders(K, orders) if m > 1)
    require_rule(rule)
    if not as_integer("rsb", rsb, 0, 1):
        return _symmetric(K, potentials, rule)
    if rule is not None:
        raise ValueError(
            f"rule = {rule} cannot serve the two nested averages of rsb=1: leave it out."
        )
    return broken_ground_state(K, potentials)


@cache
def _symmetric(K: int, potentials: Orders, rule: Rule | None) -> Model:
    shown = states.reported(K, potentials)
    averages = Saturated(K, potentials, rule, shown)
    rows = np.array([shown.index(m) for m in (1, *potentials)])
    terms = states.multiplicities(K, (1, *potentials))

    @reads_only()
    @reparametrize(
        ("x", "g", *(f"c{m}" for m in shown)),
        lambda initial, _: {"y": 0.5 / initial["x"]} if "x" in initial else {},
    )
    @model(
        # g is concave in y = 1/2x. The start is the solution for independent units at large α.
        y=Max(0, start=lambda alpha: (1 + K * alpha / 2) ** (2 / 3)),
        options=Options(starts=1),
        **states.cost_controls(potentials),
    )
    @states.taking("y", "alpha", **{f"mu{m}": 0.0 for m in potentials})
    def correlated(**given: Array) -> tuple[Array, dict[str, Any]]:
        """The replica-symmetric ground state of correlated perceptrons (Eq. 10)."""
        y, alpha, mu = given["y"], given["alpha"], {m: given[f"mu{m}"] for m in potentials}
        x = 0.5 / (y + 1 / HUGE)
        distance, c = averages(x, mu, averages.declare())
        prices = jnp.append(y, terms * jnp.stack([jnp.asarray(-1.0), *mu.values()]))
        g = alpha * states.at_minimum(prices, jnp.append(distance, c[rows])) - y
        return g, {"x": jnp.where(y > 1 / HUGE, x, jnp.inf), "g": g, **states.by_name(shown, c)}

    return correlated
