"""The problems on which the solver is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

import statmech_jax as sm


def equation_17(R: Any, Q: Any, r: Any, alpha: Any, K: Any, gamma: Any, log: Any = jnp.log) -> Any:
    """The committee machine's Eq. 17 as printed. SymPy passes its own logarithm."""
    f = alpha * K * (Q / 8 - R / 4 - r / (4 * np.pi)) - log(Q - R**2) / 2
    f -= K * gamma / 2 * log(r - R**2 / K)
    return f - (K * (1 - gamma) - 1) / 2 * log(1 - r - (Q - R**2) / K)


def three_variables() -> sm.Model:
    """Eq. 17 with its dependent bounds. Each call makes a new model."""

    @sm.model(
        R=sm.Min(lambda K: -jnp.sqrt(K), lambda K: jnp.sqrt(K)),
        Q=sm.Min(lambda R: R**2, lambda K: K),
        r=sm.Min(lambda R, K: R**2 / K, lambda R, Q, K: 1 - (Q - R**2) / K),
    )
    def three_variables(R: Any, Q: Any, r: Any, alpha: Any, K: Any, gamma: Any) -> Any:
        return equation_17(R, Q, r, alpha, K, gamma)

    return three_variables


def spin_glass(plain: bool = False) -> sm.Model:
    """SK through `sm.expect`, or for a peer, as a plain sum over the default rule's 64 nodes."""
    nodes = (np.arange(64) - 31.5) * 18 / 64
    weights = np.exp(-(nodes**2) / 2)

    @sm.model(m=sm.Min(-1, 1, start=0.7), q=sm.Max(0, 1, start=0.6))
    def spin_glass(m: Any, q: Any, T: Any, J0: Any) -> Any:
        site = lambda x: sm.special.log2cosh(x / T)
        if plain:
            average = site(J0 * m + jnp.sqrt(q) * nodes) @ (weights / weights.sum())
        else:
            average = sm.expect(site, mean=J0 * m, var=q)
        return J0 * m**2 / 2 - (1 - q) ** 2 / (4 * T) - T * average

    return spin_glass


def magnet(species: int) -> Callable[[Any, Any], Any]:
    """The free energy of a magnet with random couplings and fields, in m and T."""
    rng = np.random.default_rng(species)
    J, h = (
        np.triu(rng.normal(size=(species, species)), 1) / np.sqrt(species),
        rng.normal(size=species) / 10,
    )
    J = J + J.T + np.diag(rng.random(species))

    def magnet(m: Any, T: Any) -> Any:
        mixing = sm.special.xlogx((1 + m) / 2) + sm.special.xlogx((1 - m) / 2)
        return -m @ J @ m / 2 - h @ m + T * mixing.sum()

    return magnet


@dataclass(frozen=True)
class Workload:
    """A model along one control.

    Attributes:
        result: What the answers are compared in.
        for_peers: The model as a peer would write it, if that differs.
    """

    name: str
    model: sm.Model
    along: str
    span: tuple[float, float]
    fixed: dict[str, float]
    result: str
    for_peers: sm.Model | None = None

    def controls(self, points: int) -> dict[str, Any]:
        """The controls for a grid of this many points."""
        return {self.along: np.linspace(*self.span, points), **self.fixed}


def headline() -> Workload:
    """The three-variable model of the headline figures."""
    fixed = {"K": 10.0, "gamma": 0.1}
    return Workload("Eq. 17", three_variables(), "alpha", (0.5, 20), fixed, "r")


def others() -> list[Workload]:
    """The built-in models without averages."""
    sizes = {"N": 1e6, "K": 1e3, "M": 1e3}
    return [
        Workload("aggregated", sm.scm.aggregated(), "alpha", (0.5, 20), sizes, "eps_g"),
        Workload("site-symmetric", sm.scm.site_symmetric(), "alpha", (1, 12), {"K": 5.0}, "eps_g"),
        Workload("Potts", sm.classics.potts(), "T", (0.2, 0.5), {}, "s"),
    ]


def species(count: int) -> Workload:
    """A magnet from its paramagnet down to where it has dozens of states."""
    model = sm.model(m=sm.Min(-1, 1, shape=count))(magnet(count))
    return Workload(f"a magnet of {count} species", model, "T", (0.1, 2), {}, "m")


def with_average() -> Workload:
    """SK in its ferromagnetic phase, where 64 nodes give ten digits."""
    return Workload("SK", spin_glass(), "T", (0.9, 1.4), {"J0": 1.6}, "m", spin_glass(plain=True))


def random_field() -> Workload:
    """A magnet in a normal random field, in its ordered phase."""
    nodes = (np.arange(64) - 31.5) * 18 / 64
    weights = np.exp(-(nodes**2) / 2)

    def model(average: Callable[..., Any]) -> sm.Model:
        @sm.model(m=sm.Min(-1, 1, start=0.7))
        def random_field(m: Any, T: Any, h: Any, width: Any) -> Any:
            return m**2 / 2 - T * average(lambda x: sm.special.log2cosh(x / T), m + h, width)

        return random_field

    ours = model(lambda site, mean, width: sm.expect(site, mean, width**2))
    plain = model(lambda site, mean, width: site(mean + width * nodes) @ weights / weights.sum())
    return Workload("random field", ours, "T", (0.4, 0.8), {"h": 0.05, "width": 0.3}, "m", plain)
