"""Trains real perceptrons on random patterns, to set beside the theory."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from statmech_jax.core.progress import progress_bar
from statmech_jax.extend import as_integer, require_float64
from statmech_jax.perceptrons.decoders import accepted
from statmech_jax.perceptrons.states import correlations, energies, named_potentials, reported
from statmech_jax.studies.simulation import (
    Floats,
    Simulation,
    checked_loads,
    gathered,
    require_room,
)

# From the first step to the last. Patterns that stay far on the wrong side are slowly given up.
_WIDTHS, _PULLS = (0.4, 0.005), (10.0, 3.0)
_RATE = 1.5  # the angle of a step, in units of the width


@dataclass(frozen=True, eq=False, repr=False)
class Training(Simulation):
    """A `Simulation` of perceptrons that were trained.

    Attributes:
        exact: Whether `solved` and `alpha_c` come from an exact test. If not, `solved` is a lower
            bound: weights may exist that the training did not find.
    """

    exact: bool

    def __repr__(self) -> str:
        bounds = "`energy` is an upper bound" + ("" if self.exact else ", `solved` a lower bound")
        return f"{super().__repr__()}\nTraining can miss the best weights: {bounds}."


def simulate(
    K: int,
    /,
    *,
    alpha: ArrayLike,
    N: int,
    decoder: str | Iterable[int] | None = None,
    samples: int = 16,
    steps: int = 2000,
    seed: int = 0,
    progress: bool | None = None,
    **mu: float,
) -> Training:
    """Train K perceptrons of N/K weights each on αN random patterns, under the cost of Eq. 5.

    A pattern is stored if its outputs are in a state of least cost. The results are the
    correlations `c1` …; `stored`, the share of patterns stored; `solved`, the share of samples that
    store all; and `energy`, the cost per pattern.

    Where storing means that all K outputs agree with a given sign, as for one perceptron or the AND
    machine, an exact test decides `solved`, and `alpha_c` is the load at which a sample first
    fails. Elsewhere the problem is not convex, and **training gives only a lower bound** on the
    capacity. Above capacity the energy is always an upper bound.

    Args:
        K: The number of perceptrons.
        alpha: Patterns per weight, or an array of loads. A sample's sets are nested.
        N: The number of weights in all, a multiple of K.
        decoder: As for `machine`, in place of `mu`: a pattern costs 1 unless it is accepted.
        samples: The number of independent pattern sets, whose scatter gives the error bars.
        steps: Of gradient descent on a smoothed cost, whose smoothing is slowly taken away.
        seed: Fixes every random number.
        progress: Whether to show a bar. By default, in terminals and notebooks only.
        **mu: The chemical potentials `mu2` … `muK`, by default 0.
    """
    require_float64()
    loads, K = checked_loads(alpha), as_integer("K", K, 1)
    N, steps = as_integer("N", N, K), as_integer("steps", steps, 1)
    samples, seed = as_integer("samples", samples, 2), as_integer("seed", seed, 0)
    if N % K:
        raise ValueError(f"N = {N} must be a multiple of K = {K}: each unit has N/K weights.")
    sizes = np.rint(loads * N)
    if not sizes.all():
        raise ValueError(f"alpha = {loads.min():g} gives no pattern: it must be at least 1/N.")
    cost, orders = _costs(K, decoder, mu)
    excess = cost - cost.min()
    best = excess <= 1e-12 * np.abs(cost).max()
    exact = bool(best.sum() == 1 and (best[0] or best[-1]))
    # Beyond 4n + 64 patterns, n weights fail with a probability within 1e-18 of 1.
    drawn = max(sizes.max(), 4 * (N // K) + 64 if exact else 0)
    require_room("The patterns", samples * drawn * N, "Use a smaller N, alpha or samples.")

    rng = np.random.default_rng(seed)
    start = rng.standard_normal((samples, K, N // K))
    # Drawn pattern by pattern, so that a load's patterns do not depend on the other loads.
    patterns = np.moveaxis(rng.standard_normal((int(drawn), *start.shape)), 0, 2)
    inputs = jnp.asarray(patterns[:, :, : int(sizes.max())])
    scaled = np.where(best, 0, excess / excess[~best].min(initial=np.inf))
    table, rows = correlations(K, orders), []
    with progress_bar(progress, loads.size + samples * exact, "runs") as bar:
        limits, solutions = np.zeros(samples), np.zeros_like(start)
        for i in range(samples if exact else 0):
            limits[i], solutions[i] = _capacity(patterns[i] if best[0] else -patterns[i])
            bar.update()
        for size in sizes.astype(int).flat:
            solvable = size < limits
            weights = solutions
            if not solvable.all():
                trained = _train(steps, scaled, size, inputs, start)
                weights = np.where(solvable[:, None, None], solutions, trained)
            negative = (np.einsum("skpn,skn->skp", patterns[:, :, :size], weights) <= 0).sum(axis=1)
            shares = (negative[..., None] == np.arange(K + 1)).mean(axis=1)
            row = {f"c{m}": shares @ c for m, c in zip(orders, table, strict=True)}
            row |= {"stored": best[negative].mean(axis=1), "energy": shares @ cost}
            row["solved"] = best[negative].all(axis=1).astype(float)
            rows.append(row | ({"alpha_c": limits / N} if exact else {}))
            bar.update()
    return Training(sizes / N, gathered(rows, loads.shape), exact)


def _costs(
    K: int, decoder: str | Iterable[int] | None, mu: dict[str, float]
) -> tuple[Floats, tuple[int, ...]]:
    """The cost of a pattern by its count of negative units, and the orders to measure."""
    potentials = named_potentials(K, mu)
    if decoder is not None and potentials:
        raise TypeError("Give a decoder or chemical potentials, not both: each sets the cost.")
    for m, value in potentials.items():
        if value.ndim or not np.isfinite(value):
            raise ValueError(
                f"mu{m} = {value} must be one finite number. For a limit, use decoder=."
            )
    cost = energies(K, potentials) if decoder is None else ~accepted(K, decoder)
    return np.asarray(cost, float), reported(K, potentials)


def _separator(patterns: Floats) -> Floats | None:
    """Weights on which all patterns are positive, or `None` if there are none.

    By Gordan's theorem they exist unless the patterns' convex hull holds the origin, and then the
    hull's nearest point serves. Non-negative least squares finds it in finitely many steps.
    """
    from scipy.optimize import nnls

    count, size = patterns.shape
    system = np.vstack([patterns.T, np.ones(count)])
    weights = patterns.T @ nnls(system, np.eye(size + 1)[-1], maxiter=50 * count)[0]
    return weights if (patterns @ weights > 0).all() else None


def _capacity(patterns: Floats) -> tuple[int, Floats]:
    """The least count of patterns that some unit cannot store, and weights for all before it."""
    limit, weights = patterns.shape[1], []
    for unit in patterns:
        stored, found, trial = 1, unit[0], limit - 1
        while stored + 1 < limit:
            if (separator := _separator(unit[:trial])) is None:
                limit = trial
            else:
                stored, found = trial, separator
            trial = (stored + limit) // 2
        weights.append(found)
    return limit, np.array(weights)


@partial(jax.jit, static_argnums=0)
def _train(steps: int, cost: Array, size: int, inputs: Array, start: Array) -> Array:
    """For each sample, the weights of least cost met on the first `size` patterns."""
    counted = jnp.arange(inputs.shape[2]) < size
    unit = lambda w: w / (jnp.linalg.norm(w, axis=-1, keepdims=True) + 1e-300)

    def smoothed(fields: Array, pull: Array) -> Array:
        """The cost if each unit errs at random. `pull` keeps up the draw of a far pattern."""
        odds = jnp.exp(-pull * jnp.minimum(cost, 20))[:, None] * jnp.ones(fields.shape[1])
        for positive in jax.nn.sigmoid(fields):  # sums out one unit after the other
            odds = positive * odds[:-1] + (1 - positive) * odds[1:]
        return -jnp.where(counted, jnp.log(odds[0]), 0).sum()

    def one(inputs: Array, start: Array) -> Array:
        def step(state: tuple[Array, ...], t: Array) -> tuple[tuple[Array, ...], None]:
            w, velocity, kept, least = state
            fields = jnp.einsum("kpn,kn->kp", inputs, w)
            total = jnp.where(counted, cost[(fields <= 0).sum(axis=0)], 0).sum()
            kept, least = jnp.where(total < least, w, kept), jnp.minimum(total, least)
            width, pull = (first * (last / first) ** t for first, last in (_WIDTHS, _PULLS))
            slope = jnp.einsum("kp,kpn->kn", jax.grad(smoothed)(fields / width, pull), inputs)
            slope = unit(slope - w * (w * slope).sum(axis=1, keepdims=True))
            velocity = 0.8 * velocity - _RATE * width * slope
            return (unit(w + velocity), velocity, kept, least), None

        first = (unit(start), jnp.zeros_like(start), start, jnp.array(np.inf))
        return lax.scan(step, first, jnp.linspace(0, 1, steps))[0][2]

    return jax.vmap(one)(inputs, start)
