"""Fixed rules for an average over independent standard normal variables."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from statmech_jax.core.controls import as_integer

Nodes = tuple[NDArray[np.float64], NDArray[np.float64]]
"""Points of shape (count, dim), and weights of shape (count,) that sum to 1."""

MAX_NUMBERS = 2**26  # in one table of points: 512 MiB


@dataclass(frozen=True)
class Rule(ABC):
    """A hashable recipe for nodes and weights, with other rules to judge its error by.

    Attributes:
        n: The size of the rule.
        probes: How many comparison rules it has. Twice the largest change covers its error.
        sampled: Whether it is random or quasi-random.
    """

    n: int
    probes: ClassVar[int]
    sampled: ClassVar[bool]

    def __post_init__(self) -> None:
        self._require_integer("n", 1)

    def _require_integer(self, name: str, least: int) -> None:
        value = as_integer(f"{name} of {type(self).__name__}", getattr(self, name), least)
        object.__setattr__(self, name, value)

    @abstractmethod
    def nodes(self, dim: int, probe: int = 0) -> Nodes:
        """The rule in `dim` dimensions, or from `probe = 1` on, one of its comparison rules."""

    def stacked(self, dim: int) -> Nodes:
        """The rule and its comparison rules along a first axis, for a traced probe to index.

        The shorter ones are padded with copies of their first point, of weight zero.
        """
        rules = [self.nodes(dim, probe) for probe in range(self.probes + 1)]
        count = max(len(weights) for _, weights in rules)
        padded = [pad(rule, count) for rule in rules]
        return np.stack([p for p, _ in padded]), np.stack([w for _, w in padded])


def pad(nodes: Nodes, count: int) -> Nodes:
    """The same rule with `count` nodes. The added ones repeat a point, so they add no NaN."""
    points, weights = nodes
    extra = count - len(weights)
    return np.concatenate([points, points[:1].repeat(extra, 0)]), np.pad(weights, (0, extra))


@dataclass(frozen=True)
class GaussHermite(Rule):
    """The Gauss–Hermite rule with `n` nodes along each axis.

    It is exact for polynomials of degree below 2n, and poor for sharp integrands.
    """

    probes: ClassVar[int] = 3
    sampled: ClassVar[bool] = False

    def nodes(self, dim: int, probe: int = 0) -> Nodes:
        # A sharp feature errs in opposite directions for odd and even counts, so take both. A
        # kink along an axis or a diagonal errs alike at every count, so turn the last grid.
        finer = max(self.n + 2, round(self.n * 4 ** (1 / dim)))
        count = (self.n, self.n + 1, finer, finer + 1)[min(probe, self.probes)]
        if count**dim * dim > MAX_NUMBERS:
            grid = "a grid" if probe == 0 else "for its error estimate a grid"
            raise ValueError(
                f"{self} in {dim} dimensions needs {grid} of {count}^{dim} nodes, which is too "
                "large for memory. Use fewer nodes, or rule=sm.Sobol(2**16)."
            )
        points, weights = tensor_grid(*hermite(count), dim)
        return (points @ rotation(dim) if probe >= self.probes else points), weights


@lru_cache(maxsize=64)
def hermite(n: int) -> Nodes:
    """The Gauss–Hermite nodes and weights on one axis, less those whose weight underflows."""
    from scipy.special import roots_hermitenorm  # NumPy's nodes are NaN above n = 370

    points, weights = roots_hermitenorm(n)
    keep = weights > 1e-300
    return points[keep], weights[keep] / weights.sum()


def tensor_grid(points: NDArray[np.float64], weights: NDArray[np.float64], dim: int) -> Nodes:
    """The product of `dim` copies of a rule on one axis."""
    index = np.indices((len(points),) * dim, np.int32).reshape(dim, -1).T
    return points[index], weights[index].prod(axis=1)


def rotation(dim: int) -> NDArray[np.float64]:
    """A fixed orthogonal matrix that lines up with no axis and no diagonal."""
    return np.linalg.qr(np.random.default_rng(dim).standard_normal((dim, dim)))[0]


@dataclass(frozen=True)
class SampledRule(Rule):
    """A rule of `n` equally weighted points, whose comparison rules are independent draws.

    The points come in pairs ±z, so that a symmetry of the model survives sampling. An odd `n` is
    rounded up.
    """

    seed: int = 0
    probes: ClassVar[int] = 8
    sampled: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integer("seed", 0)

    @abstractmethod
    def draw(self, count: int, dim: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """One point of each of `count` pairs."""

    def nodes(self, dim: int, probe: int = 0) -> Nodes:
        if self.n * dim > MAX_NUMBERS:
            raise ValueError(
                f"{self} in {dim} dimensions is too large for memory: n can be at most "
                f"{MAX_NUMBERS // dim}."
            )
        rng = np.random.default_rng([self.seed, min(probe, self.probes)])
        half = self.draw((self.n + 1) // 2, dim, rng)
        points = np.stack([half, -half], axis=1).reshape(-1, dim)
        return points, np.full(len(points), 1 / len(points))


@dataclass(frozen=True)
class MonteCarlo(SampledRule):
    """`n` pseudo-random points, in pairs ±z, fixed by `seed`."""

    def draw(self, count: int, dim: int, rng: np.random.Generator) -> NDArray[np.float64]:
        return rng.standard_normal((count, dim))


@dataclass(frozen=True)
class Sobol(SampledRule):
    """`n` scrambled Sobol points, in pairs ±z, fixed by `seed`. A power of 2 is best."""

    def draw(self, count: int, dim: int, rng: np.random.Generator) -> NDArray[np.float64]:
        from scipy.special import ndtri
        from scipy.stats import qmc

        engine = qmc.Sobol(dim, bits=30, rng=rng)
        cube = engine.random_base2(math.ceil(math.log2(count)))[:count] + 2.0**-31
        cube[:, 0] /= 2  # fill one half-space evenly; the mirror images fill the other
        return ndtri(cube)
