"""The K + 1 pure states, named by their count n of negative units, and the orders in play."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from statmech_jax import Control
from statmech_jax.extend import as_float, as_integer, preserve_custom_jvp

Orders = tuple[int, ...]

ALL_REPORTED_UP_TO = 12
HUGE = 1e30  # stands for an infinite x or mu, so that inf * 0 never arises


def checked_orders(K: int, orders: Iterable[int] | int | None) -> Orders:
    """The orders in play, sorted: by default 1 and K."""
    given = (1, K) if orders is None else orders if isinstance(orders, Iterable) else (orders,)
    found = {as_integer("An entry of orders", m, 1, K) for m in given}
    if not found:
        raise ValueError(f"orders is empty: name at least one correlation from 1 to K = {K}.")
    return tuple(sorted(found))


def named_potentials(K: int, given: Mapping[str, Any]) -> dict[int, Any]:
    """The keyword arguments mu2 … muK as float arrays, by order."""
    known = {1: "there is none", 2: "there is only mu2"}.get(K, f"they are mu2 to mu{K}")
    found = {}
    for name, value in given.items():
        match = re.fullmatch(r"mu([1-9][0-9]*)", name)
        if match is None or not 2 <= int(match[1]) <= K:
            raise TypeError(f"{name!r} is not a chemical potential: at K = {K} {known}.")
        found[int(match[1])] = as_float(name, value)
    return dict(sorted(found.items()))


def reported(K: int, orders: Iterable[int] = ()) -> Orders:
    """The orders whose correlations are computed."""
    unasked = range(1, K + 1) if K <= ALL_REPORTED_UP_TO else (1, 2, K)
    return tuple(sorted({*unasked, *orders}))


def polynomials(K: int, orders: Orders) -> NDArray[np.float64]:
    """C_m(n), the elementary symmetric polynomials of the outputs: a row for each order m."""
    n = np.arange(K + 1.0)
    rows = [np.ones(K + 1), K - 2 * n]
    for m in range(1, max(min(m, K - m) for m in orders)):
        rows.append(((K - 2 * n) * rows[m] - (K - m + 1) * rows[m - 1]) / (m + 1))
    return np.stack([rows[m] if 2 * m <= K else (1 - 2 * (n % 2)) * rows[K - m] for m in orders])


def multiplicities(K: int, orders: Orders) -> NDArray[np.float64]:
    """binom(K, m), the number of terms of C_m."""
    return np.array([float(math.comb(K, m)) for m in orders])


def correlations(K: int, orders: Orders) -> NDArray[np.float64]:
    """c_m in each pure state: a row for each order m."""
    return polynomials(K, orders) / multiplicities(K, orders)[:, None]


def energies(K: int, mu: Mapping[int, Array]) -> Array:
    """V of Eq. 5 in each pure state, at one point."""
    return jnp.stack([jnp.asarray(-1.0), *mu.values()]) @ polynomials(K, (1, *mu))


def excitations(K: int, mu: Mapping[int, Array], sign: Any = 1.0) -> Array:
    """sign * V above its least value, at one point. States that tie within rounding get 0."""
    table = polynomials(K, (1, *mu))
    weights = sign * jnp.clip(jnp.stack([jnp.asarray(-1.0), *mu.values()]), -HUGE, HUGE)[:, None]
    # Each term is measured from its own minimum, or a huge one would swallow the others.
    least = jnp.where(weights > 0, table.min(1, keepdims=True), table.max(1, keepdims=True))
    total = jnp.sum(weights * (table - least), axis=0)
    excess = total - total[jnp.argmin(total)]
    return jnp.where(excess < 1e-14 * total, excess - jax.lax.stop_gradient(excess), excess)


def by_name(orders: Orders, values: Any) -> dict[str, Any]:
    """Correlations under their names c1, c2, …."""
    return {f"c{m}": values[i] for i, m in enumerate(orders)}


def cost_controls(potentials: Orders) -> dict[str, Any]:
    """The ranges of α and of the chemical potentials, which must be finite."""
    reason = "the energy would be infinite; saturation takes that limit"
    mu = {f"mu{m}": Control(-HUGE, HUGE, reason=reason) for m in potentials}
    return {"alpha": Control(0, HUGE), **mu}


def taking(*names: str, **defaults: float) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a function of `**keywords` the signature that `sm.model` reads its names from."""

    def decorate(function: Any) -> Any:
        given = {**dict.fromkeys(names, inspect.Parameter.empty), **defaults}
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(n, keyword, default=d) for n, d in given.items()]
        function.__signature__ = inspect.Signature(parameters)
        return function

    return decorate


def at_minimum(weights: Array, averages: Array) -> Array:
    """Σ weights * averages, for averages over the state that minimises this very sum.

    Their own change then cancels, so that a Hessian takes only their first derivatives.
    """
    return preserve_custom_jvp(_at_minimum)(weights, averages)


@jax.custom_jvp
def _at_minimum(weights: Array, averages: Array) -> Array:
    return jnp.sum(weights * averages)


@_at_minimum.defjvp
def _at_minimum_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return at_minimum(*primals), jnp.sum(tangents[0] * primals[1])


def estimate(K: int, orders: Orders, c: Mapping[str, Array]) -> dict[str, Array]:
    """Eq. 20, the c2 of greatest entropy, where it applies. It is not the saddle point's c2."""
    if (K, orders) != (3, (1, 3)):
        return {}
    square = c["c1"] * (c["c1"] + c["c3"])
    return {"c2_estimate": square / (0.5 + jnp.sqrt(0.25 + square))}
