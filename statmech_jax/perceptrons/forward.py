"""From x and the chemical potentials to the capacity and the correlations (Eqs. 8, 9 and 13)."""

import math
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from statmech_jax import ConvergenceWarning
from statmech_jax.extend import (
    SAFETY,
    QuadratureLevel,
    Rule,
    as_float,
    as_integer,
    grid_shape,
    is_traced,
    require_float64,
)
from statmech_jax.perceptrons import envelope, family, states
from statmech_jax.perceptrons.rays import Rays, rays, require_rule
from statmech_jax.perceptrons.states import HUGE, Orders

_TOLERANCE = {"one integral": 1e-9, "rays": 1e-3}
_BLOCK = 32


@dataclass(frozen=True)
class Saturated:
    """The averages over the minimiser of Eq. 11, by the best method for the case.

    Attributes:
        K: The number of units.
        potentials: The orders m ≥ 2 that have a μ.
        rule: The caller's choice, if any.
        shown: The orders whose correlations are computed.
    """

    K: int
    potentials: Orders
    rule: Rule | None
    shown: Orders

    def __post_init__(self) -> None:
        require_rule(self.rule)
        _ = self.rays  # a grid that is too large is refused now, and not in the first solve

    @property
    def rays(self) -> Rays | None:
        """The table of rays, unless one integral does."""
        exact = self.rule is None and set(self.potentials) <= {self.K}
        return None if exact else rays(self.K, self.rule)

    def declare(self) -> QuadratureLevel:
        """Declare the average to the solver, and get the quadrature that it asks for."""
        table = self.rays
        return (
            QuadratureLevel(0, family.declare(self.K)) if table is None else envelope.declare(table)
        )

    def __call__(
        self, x: Array, mu: Mapping[int, Array], quadrature: QuadratureLevel
    ) -> tuple[Array, Array]:
        """The mean squared move of a pattern, which is 1/α_c, and the shown correlations."""
        K, table, sign = self.K, self.rays, jnp.where(x < 0, -1.0, 1.0)
        if table is not None:
            v = 2 * jnp.minimum(sign * x, HUGE) * states.excitations(K, mu, sign)
            distance, p = envelope.averages(table, v, quadrature)
            return distance, jnp.dot(states.correlations(K, self.shown), p)
        # Reversing every output turns a negative x positive.
        at = family.thresholds(sign * x, sign ** (K + 1) * mu.get(K, 0.0))
        found = family.averages(K, self.shown, at, quadrature.probe)
        return found["distance"], jnp.stack([sign**m * found[f"c{m}"] for m in self.shown])


def saturation(
    K: int, x: ArrayLike, *, rule: Rule | None = None, **mu: ArrayLike
) -> dict[str, Array]:
    """The capacity and the correlations at which the ground state has a given x.

    It is the inverse of `capacity`, and composes with `jit`, `vmap` and derivatives.

    Args:
        K: The number of perceptrons.
        x: β(1 - q). It may be infinite, which gives a pure machine, or negative, as `capacity`
            finds for some targets.
        rule: How to average over t. The default is one integral if only `muK` is in play, and
            else the spherical-radial rule, refined until it has three digits.
        **mu: Any of the chemical potentials `mu2` … `muK`. They broadcast with `x`.

    Returns:
        `alpha_c`, the correlations `c1` … (above K = 12 only `c1`, `c2`, `cK` and those in play),
        and `error`, the largest estimated absolute error among them. All are NaN where an input
        is, and where x = 0 meets an infinite μ, since their product decides.

    Warns:
        ConvergenceWarning: Outside `jit`, where the default rule misses its accuracy.
    """
    require_float64()
    K = as_integer("K", K, 1)
    potentials = states.named_potentials(K, mu)
    given = {"x": as_float("x", x), **{f"mu{m}": value for m, value in potentials.items()}}
    shape = grid_shape(given, dict.fromkeys(given, ()))
    for name, value in given.items():
        if not is_traced(value) and value.size and np.isnan(value).all():
            raise ValueError(f"{name} is NaN.")
    if K > 1 and rule is None:
        potentials.setdefault(K, np.zeros(()))
    in_play = {m: v for m, v in potentials.items() if m == K or is_traced(v) or np.any(v)}
    method = Saturated(K, tuple(in_play), rule, states.reported(K, potentials))
    results, rough = _over_grid(method, shape, given["x"], in_play)
    if rule is None and not is_traced(rough) and np.any(rough):
        warnings.warn(
            f"saturation missed its accuracy at {np.sum(rough)} of {rough.size} points: see "
            "'error'. Sampled directions do worst at a tiny x and where states tie; try "
            "rule=sm.perceptrons.SphericalRadial(2**20).",
            ConvergenceWarning,
            stacklevel=2,
        )
    return {name: results[name] for name in ("alpha_c", *(f"c{m}" for m in method.shown), "error")}


def _over_grid(method: Saturated, shape: tuple[int, ...], *inputs: Any) -> Any:
    """`_at_point` in blocks of one size, so that a new shape compiles nothing."""
    size, traced = math.prod(shape), is_traced(inputs)
    block = 1 if method.rays is not None else max(1, min(size, _BLOCK)) if traced else _BLOCK
    xp, count = jnp if traced else np, max(1, -(-size // block))
    flat = lambda a: xp.pad(xp.broadcast_to(a, shape).ravel(), (0, count * block - size))
    blocks = jax.tree.map(lambda a: flat(a).reshape(count, block), inputs)
    if traced:
        found = _in_blocks(method, blocks)
    else:
        parts = (jax.tree.map(lambda a, i=i: a[i : i + 1], blocks) for i in range(count))
        found = [_in_blocks(method, part) for part in parts]
        xp = jnp if is_traced(found) else np  # inside jit even constants are traced
        found = jax.tree.map(lambda *a: xp.concatenate(a), *found)
    return jax.tree.map(lambda a: jnp.asarray(a.reshape(-1)[:size].reshape(shape)), found)


@partial(jax.jit, static_argnums=0)
def _in_blocks(method: Saturated, blocks: Any) -> Any:
    point = partial(_at_point, method)
    if method.rays is not None:
        return jax.lax.map(lambda a: point(*jax.tree.map(jnp.squeeze, a)), blocks)
    return jax.lax.map(lambda a: jax.vmap(point)(*a), blocks)


def _at_point(method: Saturated, x: Array, mu: dict[int, Array]) -> tuple[dict[str, Array], Array]:
    """The results at one point, and whether they miss the default rule's accuracy."""
    bad = jnp.isnan(x)
    for value in mu.values():
        bad |= jnp.isnan(value) | (jnp.isinf(value) & (x == 0))
    x, mu = jax.tree.map(lambda a: jnp.where(bad, 1.0, a), (x, mu))
    table, fixed = method.rays, stop_gradient((x, mu))
    tolerance = _TOLERANCE["one integral" if table is None else "rays"]

    def results(x: Array, mu: dict[int, Array], level: Any, probe: Any) -> Array:
        distance, c = method(x, mu, QuadratureLevel(level, probe))
        free = x == 0  # nothing is asked of the units
        alpha = 1 / jnp.where(free, 1.0, distance)
        return jnp.append(jnp.where(free, 0.0, alpha), jnp.where(free, c - stop_gradient(c), c))

    def judged(level: Any, values: Array) -> tuple[Any, Array, Array]:
        scale = jnp.ones(values.shape[1]).at[0].set(values[0, 0])
        errors = (
            SAFETY * jnp.max(abs(values[1:] - values[:1]), axis=0)
            + 8 * method.K * sys.float_info.epsilon * scale
        )
        return level, jnp.max(errors), ~jnp.all(errors <= tolerance * scale) & (x != 0)

    if table is None:
        both = jax.vmap(partial(results, x, mu, 0))(np.arange(2))
        values, (_, error, rough) = both[0], judged(0, stop_gradient(both))
    else:
        probes = np.arange(table.probes + 1)
        refine = lambda s: judged(s[0] + 1, jax.lax.map(partial(results, *fixed, s[0] + 1), probes))
        unfinished = lambda s: s[2] & (s[0] < len(table.chunks) - 1)
        level, error, rough = jax.lax.while_loop(unfinished, refine, (-1, 0.0, True))
        values = results(x, mu, level, 0)
    alpha = jnp.where(x == 0, jnp.inf, values[0])
    found = {
        "alpha_c": alpha,
        **states.by_name(method.shown, values[1:]),
        "error": stop_gradient(error),
    }
    return {name: jnp.where(bad, jnp.nan, value) for name, value in found.items()}, rough & ~bad
