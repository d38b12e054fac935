"""The spherical-radial rule, and any rule as a table of rays for `envelope` to integrate along."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from statmech_jax import GaussHermite
from statmech_jax.extend import Rule, SampledRule

Nodes = tuple[NDArray[np.float64], NDArray[np.float64]]

MAX_NUMBERS = 2**26  # in one table of nodes: 512 MiB
CHUNK = 1024  # rays in one pass of the kernel, which holds (K + 1)² numbers for each
BEYOND = 1e4  # a squared radius that no pattern reaches
_WEIGHTED_UP_TO = 10  # the weights of the cone's map spread as exp(√K)


@dataclass(frozen=True)
class SphericalRadial(SampledRule):
    """`n` quasi-random directions, fixed by `seed`, with the radius integrated exactly.

    Along a direction the cost of a pattern is the lower envelope of K + 1 lines in |t|², which
    χ² distribution functions integrate. A power of 2 is best for `n`. For any other integrand, as
    in `thermal` or `sm.expect`, the radius is one more quasi-random coordinate.
    """

    probes: ClassVar[int] = 6

    def draw(self, count: int, dim: int, rng: np.random.Generator) -> NDArray[np.float64]:
        from scipy.special import chdtri, ndtri

        cube = _sobol(count, dim + 1, rng)
        t = ndtri(cube[:, 1:])
        return t * np.sqrt(chdtri(dim, cube[:, 0]) / np.sum(t * t, axis=1))[:, None]

    def cone(self, K: int, probe: int, radii: bool = False) -> Nodes:
        """Vectors with ascending entries, one of each pair ±t, and their relative weights.

        The cost is symmetric in the units, so only this cone matters. Mapping onto it smoothly,
        with K - 1 coordinates, is 5 to 25 times as accurate as sorting normal vectors. They have
        unit length, or with `radii` that of normal vectors.
        """
        from scipy.special import betainc, chdtri, ndtri

        count = (self.n + 1) // 2
        cube, ones = _sobol(count, K, np.random.default_rng([self.seed, probe])), np.ones(count)
        if not 1 < K <= _WEIGHTED_UP_TO:
            t = ndtri(np.cumprod(cube ** (1 / np.arange(K, 0, -1)), axis=1))[:, ::-1]
            return (t if radii else t / np.linalg.norm(t, axis=1, keepdims=True)), ones
        grid = np.linspace(0, np.pi / 2, 8193)
        below = betainc((K - 1) / 2, (K - 1) / 2, np.sin(grid / 2) ** 2)
        angle = np.interp(cube[:, :1] / 2, below, grid)  # from the diagonal
        # The gaps between neighbours: uniform on a simplex, scaled to those of a normal sample.
        left = np.cumprod(np.c_[ones, cube[:, 1 : K - 1] ** (1 / np.arange(K - 2, 0, -1))], axis=1)
        gaps = -np.diff(left, append=0, axis=1) * np.exp(ndtri(np.arange(1, K) / K) ** 2 / 2)
        across = np.cumsum(np.c_[0 * ones, gaps], axis=1)
        across -= across.mean(axis=1, keepdims=True)
        length = np.linalg.norm(across, axis=1, keepdims=True)
        t = np.cos(angle) / math.sqrt(K) + np.sin(angle) * across / length
        if radii:
            t *= np.sqrt(chdtri(K, cube[:, -1:]))
        return t, (length[:, 0] / length.mean()) ** (1.0 - K)


def _sobol(count: int, dim: int, rng: np.random.Generator) -> NDArray[np.float64]:
    from scipy.stats import qmc

    engine = qmc.Sobol(dim, bits=30, rng=rng)
    return engine.random_base2(math.ceil(math.log2(count)))[:count] + 2.0**-31


@dataclass(frozen=True, eq=False)
class Rays:
    """A rule and its comparison rules. Each ray stands for its mirror image too.

    Attributes:
        table: Indexed by probe, chunk, row and ray. The rows are t|t| for the K entries of the
            direction, then the weight, and the shell of |t|² over which the ray is integrated.
        shells: Whether the last two rows are there; without them a ray is whole.
        chunks: How many chunks each probe uses at each level.
        sampled: Whether the rule is random or quasi-random.
    """

    table: NDArray[np.float32]
    shells: bool
    chunks: NDArray[np.int32]
    sampled: bool

    @property
    def probes(self) -> int:
        """The number of comparison rules."""
        return len(self.table) - 1


def require_rule(rule: Any) -> None:
    """Refuse anything but a rule or `None`."""
    if rule is not None and not isinstance(rule, Rule):
        raise TypeError(
            f"rule = {rule!r} must be sm.perceptrons.SphericalRadial(n), sm.Sobol(n), "
            "sm.MonteCarlo(n), sm.GaussHermite(n) or None."
        )


def require_fits(K: int, rule: Rule) -> None:
    """Refuse a rule whose nodes would not fit in memory, before any is made."""
    if isinstance(rule, GaussHermite) and rule.n**K * K > MAX_NUMBERS:
        raise ValueError(
            f"{rule} at K = {K} is a grid of {rule.n}^{K} nodes, which is too large for memory. "
            "Use the default rule, sm.perceptrons.SphericalRadial(2**16) or sm.Sobol(2**16)."
        )
    if rule.n * K > MAX_NUMBERS // 2:
        raise ValueError(
            f"{rule} at K = {K} is too large for memory: n can be at most {MAX_NUMBERS // 2 // K}."
        )


@lru_cache(maxsize=8)
def rays(K: int, rule: Rule | None) -> Rays:
    """The rays of a rule. The default is spherical-radial, at sizes that the solver may raise."""
    # The table is a constant of the compiled program, which holds several copies of it.
    most = min(18, 4 * K + 4, int(math.log2(1.5e6 / K)))
    sizes = sorted({2 ** max(12, min(power, most)) for power in (12, 14, 16, 18)})
    chosen = SphericalRadial(sizes[-1]) if rule is None else rule
    require_fits(K, chosen)
    if isinstance(chosen, SphericalRadial):
        parts = [_rows(*chosen.cone(K, p)) for p in range(chosen.probes + 1)]
    elif isinstance(chosen, SampledRule):
        draws = (chosen.nodes(K, p) for p in range(chosen.probes + 1))
        parts = [_in_shells(t[::2], w[::2], round(chosen.n ** (1 / 4))) for t, w in draws]
    else:
        # A tensor grid errs slowly and erratically, so no other grid can vouch for it.
        judge = SphericalRadial(2**13)
        grids = (_sorted_grid(K, chosen), *(judge.cone(K, probe) for probe in range(4)))
        parts = [_rows(*grid) for grid in grids]
    counts = np.array([part.shape[1] for part in parts])
    width = min(CHUNK, counts.max())
    chunks = -(-counts // width)
    table = np.zeros((len(parts), len(parts[0]), chunks.max() * width), np.float32)
    for rows, part in zip(table, parts, strict=True):
        rows[:, : part.shape[1]] = part
    table = table.reshape(*table.shape[:2], -1, width).swapaxes(1, 2).copy()
    levels = [[n // (2 * width)] * len(parts) for n in sizes] if rule is None else [chunks]
    return Rays(table, len(parts[0]) > K + 1, np.array(levels, np.int32), chosen.sampled)


def _rows(directions: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float32]:
    return np.r_[(directions * abs(directions)).T, weights[None]].astype(np.float32)


def _in_shells(t: NDArray[np.float64], weights: NDArray[np.float64], shells: int) -> Any:
    """Spread each node along its ray, over the one of `shells` equally likely shells it is in.

    On bare nodes the average is piecewise linear in the costs, so all its second derivatives are
    zero. Spreading adds no bias, gives them their right mean, and fades as the grid grows.
    """
    from scipy.special import chdtri

    edges = np.minimum(chdtri(t.shape[1], np.linspace(1, 0, shells + 1)), BEYOND)
    squared = np.sum(t * t, axis=1)
    shell = np.searchsorted(edges[1:-1], squared)
    rows = _rows(np.sort(t, axis=1) / np.sqrt(squared)[:, None], weights)
    return np.r_[rows, edges[None, shell], edges[None, shell + 1]]


def _sorted_grid(K: int, rule: Rule) -> Nodes:
    """The directions of a tensor grid's ascending nodes, weighted for all their permutations.

    Each stands for its whole ray: a grid has so few distinct radii that in shells its derivatives
    would barely converge.
    """
    t, weights = rule.nodes(K)
    keep = np.all(t[:, 1:] >= t[:, :-1], axis=1) & (weights > 1e-30)
    t, weights, run = t[keep], weights[keep], np.ones(keep.sum())
    for k in range(1, K):
        run = np.where(t[:, k] == t[:, k - 1], run + 1, 1)
        weights = weights * (k + 1) / run
    # Nodes on an axis or a diagonal would tie between states.
    t = np.sort(t + 1e-4 * np.random.default_rng(0).standard_normal(t.shape), axis=1)
    return t / np.linalg.norm(t, axis=1, keepdims=True), weights
