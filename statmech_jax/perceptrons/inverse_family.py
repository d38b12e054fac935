"""The capacity at prescribed c1 and cK, to full accuracy up to the boundary and the origin.

The concave dual has a cusp at |μ| = 1 and flattens exponentially toward the boundary. Its maximum
is therefore found as the zero of two residuals: logarithms of distances to the boundary, which
are nearly linear in the working variables everywhere.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import erf_inv, stop_gradient
from jax.scipy.special import erf, erfc

from statmech_jax import Max, Model, Options, model
from statmech_jax.extend import preserve_custom_jvp, reads_only, reparametrize
from statmech_jax.perceptrons import family, states
from statmech_jax.perceptrons.family import FAR, Thresholds
from statmech_jax.perceptrons.region import EDGE, region
from statmech_jax.perceptrons.states import Orders

_ROOT2 = math.sqrt(2)
_SLOPE = 1.6  # of the logistic function that stands in for the normal distribution function


class _Target(NamedTuple):
    """A target reflected to c1 > 0, and moved off the places where the residuals are infinite.

    Attributes:
        sign: That of c1.
        slack: Half the slack of Eq. 14; without cK, 1 - c1.
        slanted: Whether the slack is 0, so that x is infinite.
        flat: The sign of cK where |cK| = 1, so that μ is infinite; else 0.
    """

    sign: Array
    c1: Array
    cK: Array
    slack: Array
    slanted: Array
    flat: Array


def _target(K: int, c1: Array, cK: Array | None) -> _Target:
    sign = jnp.where(c1 < 0, -1.0, 1.0)
    c1 = sign * c1
    if cK is None:
        cK, slack, width = jnp.zeros(()), 1 - c1, 1.0
    else:
        cK = sign**K * cK
        slack, width = (K * (1 - c1) - (1 - cK)) / 2, math.hypot(K, 1) / 2
    slanted, flat = slack <= EDGE * width, jnp.where(1 - abs(cK) <= EDGE, jnp.sign(cK), 0.0)
    slack = jnp.where(slanted, 1.0, slack)
    # Solving just beside c1 = 0 keeps the slopes there, and changes no result by more than 1e-14.
    least = 1e-14 * abs(cK) * jnp.minimum(slack, 1) + 1e-40
    c1 += stop_gradient(jnp.maximum(least - c1, 0))
    return _Target(sign, c1, jnp.where(flat != 0, 0.5 * flat, cK), slack, slanted, flat)


def _guess(K: int, target: _Target) -> tuple[Array, Array, Array]:
    """r and z at the start, and the slope of z there. They are exact on the line of Eq. 14."""
    _, c1, cK, slack, slanted, _ = stop_gradient(target)
    r = _ROOT2 * erf_inv(c1 / (c1 + jnp.minimum(slack, 1) * (1 - c1) + 1e-15 + slack / 4))
    share = c1 / (c1 + jnp.minimum(slack, 1))
    r = jnp.where(slanted, FAR, jnp.maximum(r, jnp.sqrt(share * abs(cK) / (2 * K))))
    independent = jnp.where(slanted, 1.0, c1**K)
    s = jnp.where(cK > independent, -1.0, 1.0)
    # H(b) / H(-r) is roughly the K-th root of the share of wrong parities that stay.
    shrink = jnp.expm1(jnp.log1p(s * (cK - independent) / (1 + s * independent)) / K)
    below = erf(r / _ROOT2)
    b = _ROOT2 * erf_inv(jnp.clip(-below - shrink * (1 + below), 2e-16 - 1, 1 - 2e-16))
    z = s * K * (jax.nn.softplus(_SLOPE * b) - jax.nn.softplus(-_SLOPE * r))
    return r, z, jnp.hypot(z, jnp.minimum(c1, abs(1 - c1) + 1e-12))


def _thresholds(K: int, r: Array, z: Array, flat: Array) -> Thresholds:
    """z runs over the whole line with μ, and |z|/K is about -ln of H(b) / H(-r)."""
    s = jnp.where(z < 0, -1.0, 1.0)
    b = jnp.log1p(jnp.expm1(s * z / K) * (1 + jnp.exp(_SLOPE * r))) / _SLOPE - r
    return Thresholds(r, jnp.where(flat != 0, FAR, b), jnp.where(flat != 0, -flat, s))


def _residuals(K: int, target: _Target, c1: Array, slack: Array, found: dict[str, Array]) -> Any:
    def outward(c1: Array, slack: Array) -> Array:
        return jnp.log(jnp.log1p(c1 / slack))

    def upward(cK: Array, even: Array, odd: Array) -> Array:
        middle = abs(cK) < 0.5
        half_logit = jnp.where(
            middle, jnp.arctanh(jnp.where(middle, cK, 0.0)), jnp.log(even / odd) / 2
        )
        return jnp.arcsinh(half_logit / stop_gradient(target.c1 + abs(target.cK)))

    held = target.flat != 0
    even, odd = (jnp.where(held, 1.0, found[name]) for name in ("even", "odd"))
    c1, slack = (jnp.where(target.slanted, 1.0, value) for value in (c1, slack))
    return (
        outward(c1, slack) - outward(target.c1, target.slack),
        upward(found[f"c{K}"], even, odd) - upward(target.cK, 1 + target.cK, 1 - target.cK),
    )


@jax.custom_jvp
def _misfit(u: Array, residuals: Array, jacobian: Array) -> Array:
    """-|residuals|²/2 with Gauss and Newton's Hessian, which is exact at a zero."""
    return -jnp.sum(residuals**2) / 2


@_misfit.defjvp
def _misfit_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    _, residuals, jacobian = primals
    return preserve_custom_jvp(_misfit)(*primals), -jnp.sum(
        residuals[:, None] * jacobian * tangents[0][None]
    )


def _least_squares(residuals: Callable[[Array], Any], u: Array) -> tuple[Array, Any]:
    def with_values(u: Array) -> tuple[Array, Any]:
        values, extra = residuals(u)
        return values, (values, extra)

    jacobian, (values, extra) = jax.jacfwd(with_values, has_aux=True)(u)
    return preserve_custom_jvp(_misfit)(u, values, stop_gradient(jacobian)), extra


@cache
def family_capacity(K: int, orders: Orders) -> Model:
    """`capacity` for orders among 1 and K."""
    feasible, shown = region(K, orders), states.reported(K)
    coupled = K > 1 and K in orders

    @reads_only()
    @reparametrize(
        ("alpha_c", *(f"c{m}" for m in shown if m not in orders)),
        lambda initial, controls: {},
        free_energy="_distance",
        boundary="_edge",
    )
    @model(ratio=Max(0), shift=Max(), options=Options(starts=1), **feasible.declarations())
    @states.taking("ratio", "shift", *feasible.names)
    def capacity(**given: Array) -> tuple[Array, dict[str, Any]]:
        """The capacity of correlated perceptrons at prescribed c1 and cK."""
        c1, cK = given.get("c1", jnp.zeros(())), given[f"c{K}"] if coupled else None
        target, probe = _target(K, c1, cK), family.declare(K)
        r0, z0, unit = _guess(K, target)

        def residuals(u: Array) -> tuple[Array, Any]:
            r = r0 * jnp.where(target.slanted, 1.0, u[0])
            # z is linear in u[1] across the narrow range around μ = 0, and exponential outside it.
            grown = jnp.exp(u[1])
            z = ((z0 + unit) * grown + (z0 - unit) / grown) / 2
            at = _thresholds(K, r, z if coupled else 0 * r, target.flat)
            found = family.averages(K, shown, at, probe)
            slack = found["slack"] if coupled else erfc(r / _ROOT2)
            first, second = _residuals(K, target, found["c1"], slack, found)
            held = target.flat != 0 if coupled else True
            both = jnp.where(target.slanted, u[0] - 1, first), jnp.where(held, u[1], second)
            return jnp.stack(both), (at, found)

        f, (at, found) = _least_squares(residuals, jnp.stack([given["ratio"], given["shift"]]))
        origin = (c1 == 0) & (True if cK is None else cK == 0)
        x = jnp.where(
            target.slanted,
            jnp.inf,
            at.r**2 / 4 - stop_gradient(jnp.where(c1 == 0, at.r**2 / 4, 0.0)),
        )
        mu = at.s * jnp.where(target.slanted, 1.0, 1 + at.b * abs(at.b) / at.r**2)
        endless = ((target.flat != 0) & ~target.slanted) | (c1 == 0)
        mu = jnp.where(endless, jnp.where(at.s < 0, -jnp.inf, jnp.inf), mu)
        # The slopes of 1/α_c are the multipliers, which are far sharper than those of its integral.
        moved = jnp.stack([target.sign * c1, target.sign**K * cK if cK is not None else 0 * c1])
        slopes = [K * at.r**2 / 2, -at.s * (at.r**2 + at.b * abs(at.b)) / 2]
        distance = states.at_minimum(
            jnp.append(1.0, moved - stop_gradient(moved)), jnp.stack([found["distance"], *slopes])
        )
        odd_sign = target.sign ** (K + 1)
        signed = lambda sign, value: jnp.where(sign < 0, -value, value)
        return f, {
            "alpha_c": jnp.where(origin, jnp.inf, 1 / jnp.where(origin, 1.0, distance)),
            "x": signed(target.sign, x) if 1 in orders else 0.0,
            **({f"mu{K}": jnp.where(origin, 0.0, signed(odd_sign, mu))} if coupled else {}),
            **{f"c{m}": target.sign**m * found[f"c{m}"] for m in shown},
            **states.estimate(K, orders, given),
            "_distance": jnp.where(origin, 0.0, distance),
            "_edge": target.slanted | (target.flat != 0),
        }

    return capacity
