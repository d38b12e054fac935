"""One step of replica symmetry breaking at zero temperature, as models for the solver.

Clusters of solutions have the overlap q0 with each other, and q1 → 1 within. Parisi's m vanishes
with 1 - q1, and w is their ratio.
"""

import math
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import erf

from statmech_jax import Control, Max, Min, Model, Options, model
from statmech_jax.extend import declare_average, reads_only, reparametrize
from statmech_jax.perceptrons import cells, pivots, states
from statmech_jax.perceptrons.decoders import Accepted, lone_gaps, wide_gaps
from statmech_jax.perceptrons.quadrature import panels
from statmech_jax.perceptrons.states import HUGE, Orders

LARGEST_MACHINE, LARGEST_GROUND_STATE = 5, 3
_SIZES = tuple(range(2, LARGEST_MACHINE + 1))
_MACHINE = Options(starts=1, tolerance=1e-4)


def _probe() -> Any:
    return declare_average(cost=2**16).probe


def _inside(q0: Array) -> Array:
    """q0, kept off 0, where √q0 has no slope. Results change as the square of the shift."""
    return q0 + 1e-6 * (1 - q0)


def _entropy(w: Array, q0: Array) -> Array:
    """What the weights' measure charges for the clusters."""
    spread = w * (1 - q0)
    return (jnp.log1p(spread) + w * q0 / (1 + spread)) / 2


def _capacity(w: Array, q0: Array, energy: Array, c: Array) -> tuple[Array, dict[str, Array]]:
    alpha = _entropy(w, _inside(q0)) / energy
    return alpha, {"alpha_c": alpha, "c": c, "w": w, "q0": q0}


_shown = reparametrize(("alpha_c", "c"))
_CLUSTERS: dict[str, Any] = {"w": Min(0, start=20.0), "q0": Min(0, 1, start=0.6)}


@reads_only()
@_shown
@model(
    **_CLUSTERS,
    roles=Control(shape=(5, LARGEST_MACHINE + 1)),
    pure=Control(shape=(LARGEST_MACHINE, LARGEST_MACHINE + 1)),
    options=_MACHINE,
)
def _pivoted(w: Array, q0: Array, K: Array, roles: Array, pure: Array) -> Any:
    """Any machine without a wide gap. Its size and decoder are controls, to compile only once."""
    probe, q = _probe(), _inside(q0)
    outer = pivots.outer_rule(_SIZES, K.astype(np.int32) - _SIZES[0], probe)
    terms = pivots.machine_terms(pivots.Field(jnp.sqrt(q) * outer.z[None], 1 - q, w), roles, probe)
    return _capacity(w, q0, *pivots.averages(terms, outer, pure))


@cache
def _gridded(K: int) -> Model:
    @reads_only()
    @_shown
    @model(**_CLUSTERS, costs=Control(shape=K + 1), options=_MACHINE)
    def machine(w: Array, q0: Array, costs: Array) -> Any:
        pure = states.correlations(K, states.reported(K))
        found = cells.averages(costs, cells.REACH, 1e-9, w, _inside(q0), pure, _probe())
        return _capacity(w, q0, *found)

    return machine


@reads_only()
@reparametrize(("alpha_c",))
@model(w=Min(0, start=lambda K: 10 * K**2), options=Options(starts=1))
def _parity(w: Array, K: Array) -> Any:
    """Parity from K = 3 on, where the clusters are orthogonal: the least |t| decides."""
    edges = jnp.array([0, 1.5, 4, 9]) / stop_gradient(jnp.sqrt(1 + w))
    u, du = panels(edges, 18, declare_average().probe)
    exponent = (K - 1) * jnp.log1p(-erf(u / math.sqrt(2))) - (1 + w) * u * u / 2
    mended = K * jnp.sum(du * jnp.exp(exponent)) / math.sqrt(2 * math.pi)
    alpha = _entropy(w, jnp.zeros(())) / -jnp.log(0.5 + mended)
    return alpha, {"alpha_c": alpha, "w": w, "q0": 0.0}


def machine_problem(allowed: Accepted) -> tuple[Model, dict[str, Any]]:
    """The model and the controls whose free energy is a decoder's one-step capacity."""
    K = len(allowed) - 1
    if K >= 3 and np.all(allowed[1:] != allowed[:-1]):
        return _parity, {"K": K}
    if K > LARGEST_MACHINE:
        raise ValueError(
            f"K = {K} is outside its range [1, {LARGEST_MACHINE}] for rsb=1: only parity has a "
            "one-step solution at any K."
        )
    if wide_gaps(allowed):
        return _gridded(K), {"costs": np.where(allowed, 0.0, HUGE)}
    return _pivoted, _roles(allowed)


def _roles(allowed: Accepted) -> dict[str, Any]:
    """The controls of `_pivoted`."""
    K = len(allowed) - 1
    n, lone, counts = np.arange(K + 1), lone_gaps(allowed), np.flatnonzero(allowed)
    roles = [
        allowed,
        np.r_[lone[1:], False],
        np.r_[False, lone[:-1]],
        n == counts[-1],
        n == counts[0],
    ]
    pure, spare = states.correlations(K, states.reported(K)), LARGEST_MACHINE - K
    roles, pure = np.pad(roles, ((0, 0), (0, spare))), np.pad(pure, (0, spare))
    return {"K": K, "roles": roles, "pure": pure}


@cache
def broken_ground_state(K: int, potentials: Orders) -> Model:
    """`correlated` with one step of breaking."""
    if K > LARGEST_GROUND_STATE:
        raise ValueError(f"K = {K} is outside its range [1, {LARGEST_GROUND_STATE}] for rsb=1.")
    shown = states.reported(K)
    pure = states.correlations(K, shown)

    def averages(x: Array, mu: dict[int, Array], excess: Array, w: Array, q: Array) -> Any:
        probe, costs = _probe(), 2 * x * w * excess
        if set(potentials) <= {K}:
            outer = pivots.outer_rule((K,), 0, probe)
            field = pivots.Field(jnp.sqrt(q) * outer.z[None], 1 - q, w)
            terms = pivots.family_terms(field, x, mu.get(K, 0 * x), jnp.exp(-costs / 2), probe)
            return pivots.averages(terms, outer, pure)
        reach = ((1.2 * jnp.max(costs)) ** -4 + cells.REACH**-8) ** -0.125
        return cells.averages(costs, reach, jnp.where(probe == 0, 0.3, 0.45), w, q, pure, probe)

    def seed(initial: dict[str, Array], _: Any) -> dict[str, Array]:
        return {n: v for n, v in initial.items() if n == "q0"} | (
            {"y": 0.5 / initial["x"]} if "x" in initial else {}
        )

    @reads_only()
    @reparametrize(("x", "g", "q0", *(f"c{m}" for m in shown)), seed, free_energy="g")
    @model(
        y=Max(0, start=lambda alpha: 1 + K * alpha),
        w=Max(0, start=lambda alpha: 15 + 2 * K * alpha),
        q0=Max(0, 1, start=0.7),
        options=Options(starts=1, tolerance=1e-3),
        **states.cost_controls(potentials),
    )
    @states.taking("y", "w", "q0", "alpha", **{f"mu{m}": 0.0 for m in potentials})
    def correlated(**given: Array) -> tuple[Array, dict[str, Any]]:
        """The ground state of correlated perceptrons with one step of replica symmetry breaking."""
        y, w, q0, alpha = (given[name] for name in ("y", "w", "q0", "alpha"))
        mu, x, q = {m: given[f"mu{m}"] for m in potentials}, 0.5 / (y + 1 / HUGE), _inside(q0)
        excess, entropy = states.excitations(K, mu), _entropy(w, q)
        energy, c = averages(x, mu, excess, w, q)
        overload = alpha * energy / entropy - 1
        above = 2 * y / w * entropy * overload
        # Where the energy would lie below its least value, it is flat in w and q0. The overload
        # leads uphill from there to the ground state or, below capacity, to y = 0.
        guide = overload * (1 + y) * (1 + (jnp.log(w / 20) ** 2 + jnp.log(3 - 3 * q0) ** 2) / 8)
        loaded, lowest = overload > 0, jnp.argmin(excess)
        least = states.energies(K, mu)[lowest]
        at_least = jnp.asarray(pure)[:, lowest]
        fixed = jnp.all((excess > 0)[None] | (abs(pure - at_least[:, None]) < 1e-12), axis=1)
        return jnp.where(loaded, above, guide), {
            "x": jnp.where(loaded, x, jnp.inf),
            "g": alpha * least + jnp.where(loaded, above, 0.0),
            **states.by_name(shown, jnp.where(loaded, c, jnp.where(fixed, at_least, jnp.nan))),
            "q0": jnp.where(loaded, q0, jnp.nan),
            "w": jnp.where(loaded, w, jnp.nan),
        }

    return correlated
