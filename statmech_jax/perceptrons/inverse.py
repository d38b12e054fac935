"""From prescribed correlations to the capacity."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from statmech_jax import Max, Model, Options, model
from statmech_jax.extend import Rule, as_integer, reads_only, reparametrize
from statmech_jax.perceptrons import envelope, states
from statmech_jax.perceptrons.inverse_family import family_capacity
from statmech_jax.perceptrons.rays import rays, require_rule
from statmech_jax.perceptrons.region import EDGE, region
from statmech_jax.perceptrons.states import HUGE, Orders

# Nearer to a facet than this, rounding hides the slope across it. Solving on the facet instead
# changes α_c by far less than any sampled rule's error.
_SLIVER = 1e-7


def capacity(K: int, orders: Iterable[int] | None = None, rule: Rule | None = None) -> Model:
    """The most patterns per weight at which K perceptrons can show prescribed correlations.

    Controls: the targets `c1` … of the orders in play. Results: `alpha_c`, the `x` and `mu2` … at
    which `saturation` gives these targets, and the correlations that are left free. At K = 3 with
    the default orders, `c2_estimate` is Eq. 20. The free energy is 1/α_c. `.error` speaks of
    `alpha_c` and the free correlations; x and μ are far less sharp beside the boundary.

    An infeasible target is `INVALID`. One within 1e-12 of the boundary of the feasible region is
    on it, and has the status `BOUNDARY`. There x or μ is infinite, and only derivatives along the
    boundary have a meaning. At the origin α_c is infinite.

    Args:
        K: The number of perceptrons. K = 1 is Gardner and Derrida's problem.
        orders: The prescribed correlations, by default 1 and K.
        rule: How to average over the fields. The default is one integral if no order but 1 and K
            is prescribed, and else the spherical-radial rule.
    """
    K = as_integer("K", K, 1)
    prescribed = states.checked_orders(K, orders)
    require_rule(rule)
    if rule is None and set(prescribed) <= {1, K}:
        return family_capacity(K, prescribed)
    return _dual(K, prescribed, rule)


@cache
def _dual(K: int, orders: Orders, rule: Rule | None) -> Model:
    """1/α_c = max_a E min_n [d²(t, n) + Σ a_m C_m(n)] - Σ a_m binom(K, m) c_m, which is concave."""
    table, feasible, shown = rays(K, rule), region(K, orders), states.reported(K, orders)
    pure, terms = states.correlations(K, orders), states.multiplicities(K, orders)
    on_facet = abs(feasible.offsets[:, None] - feasible.normals @ pure) < 1e-10
    whiten = np.sqrt(terms)  # for free units, these multiples of c_m have unit variance
    normals = feasible.normals / whiten
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    # Where states tie the Hessian is singular, so the start avoids every symmetry.
    skew = 0.05 * np.cos(1.0 + np.arange(len(orders))) / np.sqrt(len(orders))

    def scaled(c: Array) -> tuple[Array, Array]:
        """The unit of a, which vanishes as c² at the origin, and the start in that unit."""
        c = stop_gradient(c) * whiten
        size = jnp.linalg.norm(c)
        return jnp.minimum(size, 1.0) ** 2 / K / whiten, 0.1 * (skew - c / size)

    def targets(given: dict[str, Array]) -> tuple[Array, Array]:
        c = jnp.stack([given[name] for name in feasible.names])
        origin = jnp.all(c == 0)
        return jnp.where(origin, 0.25 * pure[:, 0], c), origin

    @reads_only()
    @reparametrize(
        ("alpha_c", *(f"c{m}" for m in shown if m not in orders)),
        lambda initial, controls: {},
        free_energy="_distance",
        boundary="_edge",
    )
    @model(u=Max(shape=len(orders)), options=Options(starts=1), **feasible.declarations())
    @states.taking("u", *feasible.names)
    def capacity(**given: Array) -> tuple[Array, dict[str, Any]]:
        """The capacity of correlated perceptrons at prescribed correlations."""
        c, origin = targets(given)
        unit, start = scaled(c)
        a = unit * (start + given["u"])
        # On a face of the region only its own states occur, and f is flat along its normals.
        depths = feasible.depths(c)
        active = depths <= _SLIVER
        held = active.astype(float)
        barred = jnp.any(active[:, None] & ~on_facet, axis=0)
        v = (a * terms) @ (pure - c[:, None])
        distance, p = envelope.averages(table, jnp.where(barred, HUGE, v), envelope.declare(table))
        dual = states.at_minimum(jnp.append(1.0, v), jnp.append(distance, p))
        gauge = held @ (normals @ (start + given["u"])) ** 2 / (1 + jnp.sum(held))
        unresolved = jnp.any(active & (depths > EDGE))
        inverse = jnp.where(origin, 0.0, dual)
        found = states.by_name(shown, jnp.where(origin, 0.0, states.correlations(K, shown) @ p))
        multipliers = _multipliers(
            orders, jnp.where(origin, 0.0, a), -(held @ feasible.normals), terms
        )
        # A symmetric target would end on a tie, so it is moved by less than half a sliver.
        nudge = 8 * _SLIVER * jnp.minimum(jnp.linalg.norm(stop_gradient(c)), 1) * (a * terms) @ skew
        return dual + nudge - gauge / (2 * K), {
            "alpha_c": jnp.where(origin, jnp.inf, 1 / dual),
            **{name: jnp.where(unresolved, jnp.nan, value) for name, value in multipliers.items()},
            **found,
            **states.estimate(K, orders, given),
            "_distance": inverse,
            "_edge": jnp.any(depths <= EDGE),
        }

    return capacity


def _multipliers(orders: Orders, a: Array, inward: Array, terms: Any) -> dict[str, Array]:
    """x and μ at a + ∞ · inward, with a_1 = -2x and a_m = 2xμ_m."""
    endless = jnp.where(abs(inward) > 1e-9, inward / terms, 0.0)
    first, first_endless = (a[0], endless[0]) if orders[0] == 1 else (0.0, 0.0)
    above = jnp.where(first_endless != 0, endless, a)
    below = -jnp.where(first_endless != 0, first_endless, first)
    ratio = above / jnp.where(below == 0, 1.0, below)
    dwarfs = (first_endless == 0) & (endless != 0)
    infinite = jnp.where(
        jnp.where(dwarfs, endless, a) * jnp.where(below < 0, -1, 1) < 0, -jnp.inf, jnp.inf
    )
    mu = jnp.where(dwarfs | ((below == 0) & (a != 0)), infinite, ratio)
    x = jnp.where(
        first_endless == 0, 0.0 - first / 2, jnp.where(first_endless < 0, jnp.inf, -jnp.inf)
    )
    return {"x": x, **{f"mu{m}": mu[i] for i, m in enumerate(orders) if m > 1}}
